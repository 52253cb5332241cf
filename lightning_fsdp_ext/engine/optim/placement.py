"""Moves the part of an optimizer's state that is sharded, or should be. Lightning moves the rest, as under DDP."""

import itertools
from typing import Any

import torch
from torch import Tensor
from torch.optim import Optimizer
from torch.utils.weak import WeakIdKeyDictionary

from ..compat.torch_private import tree_leaves, version
from ..errors import warn
from ..tensor.contents import Deferred
from ..tensor.local_shards import has_local_shard, is_sharded_like, mesh_of, shard_like
from ..tensor.rebind import move_to_host
from ..tensor.sharded import ShardedTensor

_LOADED = WeakIdKeyDictionary()  # whole tensors that torch would have taken as an optimizer's state, uncopied


@torch.inference_mode(False)
def follow_parameters(optimizer: Optimizer, was_loaded: bool) -> None:
    """State that was loaded, or made on another device than its parameter's, moves there as pieces, never whole."""
    sharded = [param for param in optimizer.state if isinstance(param, ShardedTensor) and has_local_shard(param)]
    for param in sharded:
        values = optimizer.state[param]
        for key, value in values.items() if isinstance(values, dict) else ():
            is_ordinary = type(value) in (Tensor, ShardedTensor) or isinstance(value, Deferred)
            if not is_ordinary or value.shape != param.shape:
                continue
            if value.device != param.device or (was_loaded and not is_sharded_like(value, param)):
                values[key] = shard_like(value, param)
    if sharded:
        mesh_of(sharded[0]).schedule.number_newcomers()


def move_shards_to_host(optimizer: Optimizer) -> None:
    for value in tree_leaves(list(optimizer.state.values())):
        move_to_host(value)


def shard_loaded_state(optimizer: Optimizer, state_dict: dict[str, Any]) -> dict[str, Any]:
    """Keep only this rank's piece of whatever has its parameter's shape, before torch moves it to the device."""
    keys = [key for group in state_dict["param_groups"] for key in group["params"]]
    members = (param for group in optimizer.param_groups for param in group["params"])
    params = dict(zip(keys, members, strict=False))  # torch reports a mismatch itself

    def spec(value: Any, param: Tensor | None) -> Any:
        ordinary = type(value) in (Tensor, ShardedTensor) or isinstance(value, Deferred)
        if not (ordinary and isinstance(param, ShardedTensor) and value.shape == param.shape):
            return value
        if is_sharded_like(value, param):
            return value
        if type(value) is Tensor and (value.dtype, value.device) == (param.dtype, param.device):
            if _LOADED.get(value) == version(value):
                warn(
                    "This optimizer state was loaded before. Under DDP the steps since then would have changed it, but "
                    "sharded state is a copy. Load a copy.deepcopy of it to get these numbers under DDP too."
                )
            _LOADED[value] = version(value)
        return shard_like(value, param)

    state = {
        key: {name: spec(value, params.get(key)) for name, value in values.items()}
        if isinstance(values, dict)
        else values
        for key, values in state_dict["state"].items()
    }
    for param in itertools.islice(filter(has_local_shard, params.values()), 1):
        mesh_of(param).schedule.number_newcomers()
    return {**state_dict, "state": state}
