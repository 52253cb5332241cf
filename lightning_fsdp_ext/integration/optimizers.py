"""Optimizers under Lightning: where their state lives, and what rules out a step in backward."""

from typing import Any

import torch
from torch.optim import Optimizer

from lightning_fsdp_ext.engine import HOST, placement
from lightning_fsdp_ext.engine import optimizers as known

from .._lightning import Callback, LightningModule, Trainer, optimizer_to_device

_HOOKS_BEFORE_UPDATE = ("on_after_backward", "on_before_optimizer_step", "configure_gradient_clipping")


def move_to_device(optimizer: Optimizer, device: torch.device, was_loaded: bool = False) -> None:
    """DDPStrategy moves the state to the device at the start of a run, and after a resume."""
    placement.follow_parameters(optimizer, was_loaded)
    optimizer_to_device(optimizer, device)


def move_to_host(optimizer: Optimizer) -> None:
    """DDPStrategy moves the state to the host at the end of a run."""
    placement.move_shards_to_host(optimizer)
    optimizer_to_device(optimizer, HOST)


def check_step_in_backward(trainer: Trainer) -> None:
    if causes := against_step_in_backward(trainer):
        raise ValueError(f"step_in_backward=True cannot combine with {'; '.join(causes)}. Remove one or the other.")


def against_step_in_backward(trainer: Trainer) -> list[str]:
    """A step in backward frees each gradient at once. These things need them all between backward and update."""
    module = trainer.lightning_module
    causes = _overridden_hooks(module, LightningModule)
    for callback in trainer.callbacks:  # type: ignore[attr-defined]
        causes += _overridden_hooks(callback, Callback)
    causes += [
        f"the optimizer {type(optimizer).__name__}, which has step hooks or is not known to be elementwise"
        for optimizer in trainer.optimizers
        if not known.can_step_in_parts(optimizer)
    ]
    if trainer.gradient_clip_val and trainer.gradient_clip_algorithm != "value":
        causes.append("clipping by norm")
    if trainer.scaler is not None:
        causes.append("the loss scaler of '16-mixed'")
    if not module.automatic_optimization:
        causes.append("manual optimization")
    return causes


def _overridden_hooks(instance: Any, base: type) -> list[str]:
    overridden = []
    for name in _HOOKS_BEFORE_UPDATE:
        hook = getattr(instance, name, None)
        function = getattr(hook, "__func__", hook)  # a hook that was set on the instance is no bound method
        if function is not getattr(base, name, None):
            overridden.append(f"{type(instance).__name__}.{name}")
    return overridden
