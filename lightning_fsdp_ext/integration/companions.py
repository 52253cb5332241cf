"""What else a Trainer brings: callbacks that copy the module, and things that cannot combine with the strategy."""

from contextlib import nullcontext
from functools import partial
from typing import Any

import torch

from lightning_fsdp_ext.engine.optim import step as optim
from lightning_fsdp_ext.engine.runtime.model import live_models
from lightning_fsdp_ext.engine.tensor.contents import swap_contents
from lightning_fsdp_ext.engine.tensor.pieces import cut_like
from lightning_fsdp_ext.engine.tensor.sharded import ShardedTensor

from .._lightning import Callback, LightningModule, Trainer, callbacks


def refuse_with_step_in_backward(trainer: Trainer) -> None:
    if causes := _needing_all_gradients(trainer):
        raise ValueError(f"step_in_backward=True cannot combine with {'; '.join(causes)}. Remove one or the other.")


def allows_early_updates(trainer: Trainer) -> bool:
    """Whether none of the user's code runs between backward and the update."""
    owners = trainer.lightning_module, trainer.precision_plugin, trainer.strategy
    hooks = [getattr(owner, name, None) for owner in owners for name in ("backward", "post_backward", "optimizer_step")]
    packages = {getattr(hook, "__module__", "").partition(".")[0] for hook in hooks if hook}
    is_stock = packages <= {"lightning", "pytorch_lightning", "lightning_fabric", "lightning_fsdp_ext"}
    return is_stock and not trainer.gradient_clip_val and not _needing_all_gradients(trainer)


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
        if not optim.can_step_in_parts(optimizer)
    ]
    if trainer.gradient_clip_val and trainer.gradient_clip_algorithm != "value":
        causes.append("clipping by norm")
    if trainer.scaler is not None:
        causes.append("the loss scaler of '16-mixed'")
    if not module.automatic_optimization:
        causes.append("manual optimization")
    return causes


def shard_averages(trainer: Trainer, module: LightningModule) -> None:
    """Cut each averaged copy like the model, so that averaging is local and takes 1/N of the memory."""
    for callback in trainer.callbacks:  # type: ignore[attr-defined]
        if isinstance(callback, (callbacks.WeightAveraging, callbacks.StochasticWeightAveraging)):
            average = callback._average_model
            for copy, param in zip(average.parameters() if average else (), module.parameters(), strict=False):
                if isinstance(param, ShardedTensor) and copy.shape == param.shape:
                    with torch.inference_mode(False):
                        swap_contents(copy, cut_like(copy, param, copy.device))
            if average and next(average.parameters(), module).device != module.device:
                # Both copy each weight to the average's device. Done by all ranks as one write, that copy is a piece.
                owner: Any = average if isinstance(callback, callbacks.WeightAveraging) else callback
                owner.update_parameters = _Together(owner.update_parameters)


class _Together(partial[None]):
    def __call__(self, /, *args: Any, **kwargs: Any) -> None:
        models = live_models()
        with models[0].world.writes.together("an update of averaged weights") if models else nullcontext():
            super().__call__(*args, **kwargs)
