"""Lightning's WeightAveraging and StochasticWeightAveraging callbacks on a sharded model.

Both copy the whole module before it is sharded, and later update the copy parameter by parameter. We keep that copy off
the GPU until the model is sharded, and then give each of its parameters the shard spec of the model's. An update is
then rank-local. For example, on 8 ranks the average of a 4 GB model takes 0.5 GB on each, and needs no collective.
"""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from lightning_fsdp_ext.checkpoint.lazy import make_blank
from lightning_fsdp_ext.engine import (
    HOST,
    Deferred,
    ShardedTensor,
    become,
    make_room,
    shard_like,
    swap_contents,
)

from .._lightning import LightningModule, Trainer, TrainerFn, callbacks
from . import run


def start_on_host(trainer: Trainer) -> None:
    """Before the callbacks' `setup`, in which they copy the module. WeightAveraging would move its copy to the GPU."""
    if trainer.state.fn != TrainerFn.FITTING:
        return
    for callback in trainer.callbacks:  # type: ignore[attr-defined]
        if isinstance(callback, (callbacks.WeightAveraging, callbacks.StochasticWeightAveraging)):
            make_room(trainer.lightning_module, trainer.strategy.root_device, for_a_copy=True)
        if isinstance(callback, callbacks.WeightAveraging):
            vars(callback).setdefault("setup", partial(set_up_average, callback))


def set_up_average(callback: Any, trainer: Trainer, module: LightningModule, stage: str) -> None:
    """Stands in for one call of `WeightAveraging.setup`, so that the copy is made on the host."""
    del vars(callback)["setup"]
    _make_meta_tensors_blank(module)
    if type(module).configure_model is not LightningModule.configure_model:  # the callback calls it before it copies
        _after_next_configure_model(module, _make_meta_tensors_blank)
    device = callback._device
    callback._device = HOST
    try:
        callback.setup(trainer, module, stage)
    finally:
        callback._device = device


def _make_meta_tensors_blank(module: nn.Module) -> None:
    """A meta tensor refuses to move to another device. A blank tensor has no values either, but can move."""
    for tensor in (*module.parameters(), *module.buffers()):
        if tensor.device.type == "meta":
            make_blank(tensor)


def _after_next_configure_model(module: LightningModule, action: Callable[[nn.Module], None]) -> None:
    configure = module.configure_model
    users_override = vars(module).get("configure_model")

    def configure_then_act() -> None:
        del vars(module)["configure_model"]
        if users_override is not None:
            vars(module)["configure_model"] = users_override
        configure()
        action(module)

    vars(module)["configure_model"] = configure_then_act


def shard_averages(trainer: Trainer, module: LightningModule) -> None:
    """After the model has been sharded."""
    for callback in trainer.callbacks:  # type: ignore[attr-defined]
        if isinstance(callback, callbacks.WeightAveraging) and callback._average_model:
            average = callback._average_model
            wanted = torch.device(callback._device or module.device)
            device = torch.empty(0, device=wanted).device  # turns "cuda" into "cuda:1", for the comparison below
            _shard_copy(average.module, module, device)
            average.to(device)
            if device != module.device:
                _update_together(average)
        elif isinstance(callback, callbacks.StochasticWeightAveraging) and callback._average_model:
            copy = callback._average_model
            _shard_copy(copy, module, device=None)  # the callback moves its copy when the averaging starts
            if next(copy.parameters(), module).device != module.device:
                _update_together(callback)


def _shard_copy(copy: nn.Module, module: nn.Module, device: torch.device | None) -> None:
    """The tensors are paired by position, as the callbacks pair them."""
    pairs = (
        *zip(copy.parameters(), module.parameters(), strict=False),
        *zip(copy.buffers(), module.buffers(), strict=False),
    )
    for copied, original in pairs:
        if copied.shape == original.shape:
            _shard_tensor(copied, original, device)


@torch.inference_mode(False)
def _shard_tensor(copied: Tensor, original: Tensor, device: torch.device | None) -> None:
    """A copy that has no values takes the original's. Without a `device`, the copy stays where its values are."""
    is_empty = copied.device.type == "meta" or (isinstance(copied, Deferred) and copied.is_empty)
    values = original if is_empty else copied
    if isinstance(original, ShardedTensor):
        swap_contents(copied, shard_like(values, original, device or values.device))
    elif is_empty or isinstance(copied, Deferred):
        become(copied, values.detach().clone())


def _update_together(averager: Any) -> None:
    averager.update_parameters = JointUpdate(averager.update_parameters)


class JointUpdate(partial[None]):
    """An update of an average that is on another device than the model.

    The update copies each weight to the average's device. Such a copy is normally unsharded, since one rank may be
    making it alone. Inside a write that all ranks make together, each rank copies only its local shard.
    """

    def __call__(self, /, *args: Any, **kwargs: Any) -> None:
        with run.averaging_weights():
            super().__call__(*args, **kwargs)
