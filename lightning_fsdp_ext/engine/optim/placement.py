"""Keeps an optimizer's state sharded when it is loaded or moved.

torch and Lightning would put each state tensor on its parameter's device in full, which costs the memory that sharding
saves. Invariant: state that has the shape of a sharded parameter reaches that device as a local shard. For example,
loading Adam's state keeps this rank's range of `exp_avg`, and leaves the scalar `step` to torch, as under DDP.
"""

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

# The version of each full tensor when it was last loaded as state. Under DDP, torch would use it without a copy.
_LOADED = WeakIdKeyDictionary()


@torch.inference_mode(False)
def follow_parameters(optimizer: Optimizer, was_loaded: bool) -> None:
    """Shard the state that was just loaded, or that is on another device than its parameter, like that parameter."""
    sharded = [param for param in optimizer.state if isinstance(param, ShardedTensor) and has_local_shard(param)]
    for param in sharded:
        state = optimizer.state[param]
        if not isinstance(state, dict):
            continue
        for name, value in state.items():
            if not _is_per_element_state(value, param):
                continue
            if value.device != param.device or (was_loaded and not is_sharded_like(value, param)):
                state[name] = shard_like(value, param)
    _register_new_state(sharded)


def move_shards_to_host(optimizer: Optimizer) -> None:
    for value in tree_leaves(list(optimizer.state.values())):
        move_to_host(value)


def shard_loaded_state(optimizer: Optimizer, state_dict: dict[str, Any]) -> dict[str, Any]:
    """A state dict for `load_state_dict`, with only this rank's shard of whatever has its parameter's shape."""
    keys = [key for group in state_dict["param_groups"] for key in group["params"]]
    params = [param for group in optimizer.param_groups for param in group["params"]]
    param_by_key = dict(zip(keys, params, strict=False))  # torch reports a mismatch itself.
    states = dict(state_dict["state"])
    for key, state in states.items():
        param = param_by_key.get(key)
        if isinstance(state, dict) and isinstance(param, ShardedTensor):
            states[key] = {name: _shard_loaded_value(value, param) for name, value in state.items()}
    _register_new_state([param for param in param_by_key.values() if has_local_shard(param)])
    return {**state_dict, "state": states}


def _shard_loaded_value(value: Any, param: ShardedTensor) -> Any:
    if not _is_per_element_state(value, param) or is_sharded_like(value, param):
        return value
    torch_would_adopt = type(value) is Tensor and value.dtype == param.dtype and value.device == param.device
    if torch_would_adopt:
        if _LOADED.get(value) == version(value):
            warn(
                "This optimizer state was loaded before. Under DDP the steps since then would have changed it, but "
                "sharded state is a copy. Load a copy.deepcopy of it to get these numbers under DDP too."
            )
        _LOADED[value] = version(value)
    return shard_like(value, param)


def _is_per_element_state(value: Any, param: Tensor) -> bool:
    """Other libraries' tensor subclasses, such as quantised state, have layouts of their own and are left alone."""
    is_ordinary = type(value) in (Tensor, ShardedTensor) or isinstance(value, Deferred)
    return is_ordinary and value.shape == param.shape


def _register_new_state(sharded_params: list[Any]) -> None:
    """Have the ranks agree on the new sharded tensors, so that any one rank can later gather them alone."""
    if sharded_params:
        mesh_of(sharded_params[0]).schedule.number_new_tensors()
