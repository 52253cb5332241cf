"""Gradient clipping with a fused optimizer, which Lightning's mixed precision plugin refuses.

A fused optimizer unscales gradients inside its own step, so clipping would see them scaled. We unscale first, which
leaves the optimizer only the decision to skip a step, and hide its `UNSCALES_IN_STEP` flag while the plugin clips. For
example, `AdamW(fused=True)` with "16-mixed" and `gradient_clip_val=1.0` runs: unscale, clip, step. Under bf16 there is
no scale, and only the flag is hidden.
"""

from collections.abc import Callable
from functools import partial
from typing import Any

from torch.amp.grad_scaler import OptState

from lightning_fsdp_ext.engine import torch_private

from .._lightning import LightningModule, Precision


def allow(plugin: Precision, module: LightningModule) -> None:
    """Override the method on the instance, since checkpoints name the plugin's class, which may be the user's own."""
    undo(plugin)
    # Under manual optimization, only the user knows whether more scaled gradients are to come.
    if getattr(plugin, "scaler", None) is None or module.automatic_optimization:
        vars(plugin).setdefault("clip_gradients", partial(clip_gradients, plugin))


def undo(plugin: Precision) -> None:
    override = vars(plugin).get("clip_gradients")
    if isinstance(override, partial) and override.func is clip_gradients:
        del vars(plugin)["clip_gradients"]


def unscaling(closure: Callable[[], Any], optimizer: Any, module: LightningModule) -> Callable[[], Any]:
    """If the Trainer will clip, a closure that unscales before `on_before_optimizer_step`, as for other optimizers."""
    trainer = module.trainer
    scaler = trainer.scaler
    if not (scaler and scaler.is_enabled() and _unscales_in_step(optimizer)):
        return closure
    if module.automatic_optimization:
        # After a step that returned no loss, Lightning clips but never updates the scaler. The scaler would go on
        # believing that this optimizer's gradients are unscaled.
        torch_private.scaler_states(scaler).pop(id(optimizer), None)
    clipping_hook = getattr(module.configure_gradient_clipping, "__func__", None)
    trainer_clips = trainer.gradient_clip_val and clipping_hook is LightningModule.configure_gradient_clipping
    if not trainer_clips:
        return closure

    def unscaled_closure() -> Any:
        loss = closure()
        if loss is not None:
            _unscale_once(scaler, optimizer)
        return loss

    return unscaled_closure


def clip_gradients(plugin: Precision, optimizer: Any, clip_val: float = 0.0, *args: Any, **kwargs: Any) -> None:
    """The plugin's own method, made to accept a fused optimizer."""
    clip = partial(type(plugin).clip_gradients, plugin, optimizer, clip_val, *args, **kwargs)
    if not (clip_val > 0 and _unscales_in_step(optimizer)):
        clip()
        return
    if scaler := getattr(plugin, "scaler", None):
        _unscale_once(scaler, optimizer)
    setattr(optimizer, torch_private.UNSCALES_IN_STEP, False)
    try:
        clip()
    finally:
        setattr(optimizer, torch_private.UNSCALES_IN_STEP, True)


def _unscales_in_step(optimizer: Any) -> bool:
    return getattr(optimizer, torch_private.UNSCALES_IN_STEP, False)


def _unscale_once(scaler: Any, optimizer: Any) -> None:
    # If the step returned no loss, the optimizer has no gradient and the scaler may have no scale yet.
    has_gradients = any(param.grad is not None for group in optimizer.param_groups for param in group["params"])
    if not (scaler.is_enabled() and has_gradients):
        return
    stage = torch_private.scaler_states(scaler)[id(optimizer)]["stage"]
    if stage is OptState.READY:
        scaler.unscale_(optimizer)
