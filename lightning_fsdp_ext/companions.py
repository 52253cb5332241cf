"""Lightning's callbacks that copy or rebuild the module before the strategy sees it."""

import torch
from torch import nn

from lightning_fsdp_ext.engine.tensor import ShardedTensor, cut_like, exchange

from ._lightning import Trainer, callbacks


def refuse_unsupported(trainer: Trainer) -> None:
    if any(isinstance(callback, callbacks.ModelPruning) for callback in trainer.callbacks):  # type: ignore[attr-defined]
        raise ValueError(
            "ModelPruning replaces parameters during training, which fsdp_ext cannot follow. Prune with "
            "torch.nn.utils.prune before fit, or after unshard(model)."
        )


def shard_averages(trainer: Trainer, module: nn.Module) -> None:
    """Cut each averaged copy like the model, so that averaging is local and takes 1/N of the memory."""
    for callback in trainer.callbacks:  # type: ignore[attr-defined]
        if isinstance(callback, (callbacks.WeightAveraging, callbacks.StochasticWeightAveraging)):
            average = callback._average_model
            for copy, param in zip(average.parameters() if average else (), module.parameters(), strict=False):
                if isinstance(param, ShardedTensor) and copy.shape == param.shape:
                    with torch.inference_mode(False):
                        exchange(copy, cut_like(copy, param, copy.device))
