"""Clipping beside a fused optimizer, which Lightning's mixed precision plugin refuses.

Such an optimizer unscales gradients in its own step, after clipping would have seen them scaled. But with bf16 there is
no scale, and a loss scaler that has unscaled them already leaves the optimizer only the decision to skip a step.
"""

from collections.abc import Callable
from functools import partial
from typing import Any

from torch.amp.grad_scaler import OptState

from lightning_fsdp_ext.engine import torch_private

from .._lightning import LightningModule, Precision


def allow(plugin: Precision, module: LightningModule) -> None:
    """On the instance, since checkpoints name the plugin's class, and that may be the user's own."""
    undo(plugin)
    # Under manual optimization only the user knows whether more scaled gradients are to come.
    if getattr(plugin, "scaler", None) is None or module.automatic_optimization:
        vars(plugin).setdefault("clip_gradients", partial(_clip, plugin))


def undo(plugin: Precision) -> None:
    if getattr(vars(plugin).get("clip_gradients"), "func", None) is _clip:
        del vars(plugin)["clip_gradients"]


def unscaling(closure: Callable[[], Any], optimizer: Any, module: LightningModule) -> Callable[[], Any]:
    """Where the Trainer will clip, unscale before `on_before_optimizer_step`, as for any other optimizer."""
    trainer = module.trainer
    hook = getattr(module.configure_gradient_clipping, "__func__", None)
    stock = hook is LightningModule.configure_gradient_clipping
    scales = (
        trainer.scaler and trainer.scaler.is_enabled() and getattr(optimizer, torch_private.UNSCALES_IN_STEP, False)
    )
    if scales and module.automatic_optimization:
        # After a step that returned no loss, Lightning clips but never updates the scaler, which would stay unscaled.
        torch_private.scaler_states(trainer.scaler).pop(id(optimizer), None)
    if not (scales and stock and trainer.gradient_clip_val):
        return closure

    def unscaled_closure() -> Any:
        loss = closure()
        if loss is not None:
            _unscale(trainer.scaler, optimizer)
        return loss

    return unscaled_closure


def _clip(plugin: Precision, optimizer: Any, clip_val: float = 0.0, *args: Any, **kwargs: Any) -> None:
    clip = partial(type(plugin).clip_gradients, plugin, optimizer, clip_val, *args, **kwargs)
    if not (clip_val > 0 and getattr(optimizer, torch_private.UNSCALES_IN_STEP, False)):
        return clip()
    if scaler := getattr(plugin, "scaler", None):
        _unscale(scaler, optimizer)
    setattr(optimizer, torch_private.UNSCALES_IN_STEP, False)
    try:
        clip()
    finally:
        setattr(optimizer, torch_private.UNSCALES_IN_STEP, True)


def _unscale(scaler: Any, optimizer: Any) -> None:
    # The scaler has no scale yet, and the optimizer no gradient, if the step returned no loss.
    has_gradients = any(param.grad is not None for group in optimizer.param_groups for param in group["params"])
    if (
        scaler.is_enabled()
        and has_gradients
        and torch_private.scaler_states(scaler)[id(optimizer)]["stage"] is OptState.READY
    ):
        scaler.unscale_(optimizer)
