"""What else a Trainer brings: callbacks that copy the module, and things that cannot combine with the strategy."""

from contextlib import nullcontext
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from lightning_fsdp_ext.checkpoint.lazy import make_blank
from lightning_fsdp_ext.engine import (
    HOST,
    Deferred,
    ShardedTensor,
    become,
    live_models,
    make_room,
    placement,
    shard_like,
    swap_contents,
)
from lightning_fsdp_ext.engine import optimizers as known

from .._lightning import Callback, LightningModule, Trainer, callbacks, optimizer_to_device


def place_optimizer(optimizer: Optimizer, device: torch.device, was_loaded: bool = False) -> None:
    """As DDP does at the start of a run and after a resume."""
    placement.follow_parameters(optimizer, was_loaded)
    optimizer_to_device(optimizer, device)


def move_optimizer_to_host(optimizer: Optimizer) -> None:
    """As DDP does at the end of a run."""
    placement.move_shards_to_host(optimizer)
    optimizer_to_device(optimizer, HOST)


def refuse_with_step_in_backward(trainer: Trainer) -> None:
    if causes := _needing_all_gradients(trainer):
        raise ValueError(f"step_in_backward=True cannot combine with {'; '.join(causes)}. Remove one or the other.")


def _needing_all_gradients(trainer: Trainer) -> list[str]:
    """What looks at the gradients, or the weights, between backward and the update."""
    module = trainer.lightning_module
    causes = [
        f"{type(owner).__name__}.{hook}"
        for owner, base in ((module, LightningModule), *((callback, Callback) for callback in trainer.callbacks))  # type: ignore[attr-defined]
        for hook in ("on_after_backward", "on_before_optimizer_step", "configure_gradient_clipping")
        if getattr(getattr(owner, hook, None), "__func__", getattr(owner, hook, None)) is not getattr(base, hook, None)
    ]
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


def let_averages_start_on_host(trainer: Trainer) -> None:
    """Both averaging callbacks copy the whole module. WeightAveraging also moves that copy to the GPU."""
    for callback in trainer.callbacks if trainer.state.fn == "fit" else ():  # type: ignore[attr-defined]
        if isinstance(callback, (callbacks.WeightAveraging, callbacks.StochasticWeightAveraging)):
            make_room(trainer.lightning_module, trainer.strategy.root_device, for_a_copy=True)
        if isinstance(callback, callbacks.WeightAveraging):
            vars(callback).setdefault("setup", partial(_set_up_average, callback))


def _set_up_average(callback: Any, trainer: Trainer, module: LightningModule, stage: str) -> None:
    """A meta tensor would refuse to move, so it becomes blank. `shard_averages` later places the copy."""
    del vars(callback)["setup"]
    configure, own = module.configure_model, vars(module).get("configure_model")

    def make_all_blank() -> None:
        for tensor in (*module.parameters(), *module.buffers()):
            if tensor.device.type == "meta":
                make_blank(tensor)

    def configure_then_blank() -> None:
        vars(module).pop("configure_model") if own is None else vars(module).update(configure_model=own)
        configure()
        make_all_blank()

    make_all_blank()
    if type(module).configure_model is not LightningModule.configure_model:  # the callback then calls it first
        vars(module)["configure_model"] = configure_then_blank
    device, callback._device = callback._device, HOST
    try:
        callback.setup(trainer, module, stage)
    finally:
        callback._device = device


def shard_averages(trainer: Trainer, module: LightningModule) -> None:
    """Cut each averaged copy like the model, so that averaging is local and takes 1/N of the memory."""
    for callback in trainer.callbacks:  # type: ignore[attr-defined]
        if isinstance(callback, callbacks.WeightAveraging) and (average := callback._average_model):
            device = torch.device(callback._device or module.device)
            device = torch.empty(0, device=device).device  # with its index
            _follow_all(average.module, module, device)
            average.to(device)
            if device != module.device:
                _update_together(average)
        elif isinstance(callback, callbacks.StochasticWeightAveraging) and (copy := callback._average_model):
            _follow_all(copy, module, None)  # the callback moves it when the averaging starts
            if next(copy.parameters(), module).device != module.device:
                _update_together(callback)


def _follow_all(copy: nn.Module, module: nn.Module, device: torch.device | None) -> None:
    pairs = (
        *zip(copy.parameters(), module.parameters(), strict=False),
        *zip(copy.buffers(), module.buffers(), strict=False),
    )
    for own, tensor in pairs:
        if own.shape == tensor.shape:
            _follow(own, tensor, device)


@torch.inference_mode(False)
def _follow(copy: Tensor, tensor: Tensor, device: torch.device | None) -> None:
    """A copy that has no values takes the model's. Without a `device`, it stays where its values are."""
    is_empty = copy.device.type == "meta" or (isinstance(copy, Deferred) and copy.is_empty)
    source = tensor if is_empty else copy
    if isinstance(tensor, ShardedTensor):
        swap_contents(copy, shard_like(source, tensor, device or source.device))
    elif is_empty or isinstance(copy, Deferred):
        become(copy, source.detach().clone())


def _update_together(owner: Any) -> None:
    """An update copies each weight to the average's device. Done by all ranks as one write, that copy is a piece."""
    owner.update_parameters = _Together(owner.update_parameters)


class _Together(partial[None]):
    def __call__(self, /, *args: Any, **kwargs: Any) -> None:
        models = live_models()
        with models[0].world.writes.together("an update of averaged weights") if models else nullcontext():
            super().__call__(*args, **kwargs)
