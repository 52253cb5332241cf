"""The full format: an ordinary Lightning file, with every sharded tensor in it made whole."""

import copy
import io
import pickle
from collections.abc import Callable
from typing import Any

from torch import Tensor

from lightning_fsdp_ext.engine.tensor import ShardedTensor, as_plain, whole


def consolidate(checkpoint: dict[str, Any], keep: bool) -> dict[str, Any]:
    """Gather one tensor at a time, on all ranks. A rank that is to `keep` them holds them in host memory."""
    gathered: dict[object, Tensor] = {}

    def on_host(tensor: ShardedTensor) -> Tensor:
        key = tensor._store, tensor.shape, tensor.stride(), tensor.storage_offset(), tensor.dtype
        if key not in gathered:  # tied weights are saved once
            values = whole(tensor)
            gathered[key] = values.cpu() if keep else values.new_empty(0)
        return as_plain(tensor, gathered[key].detach())

    return replace_sharded(checkpoint, on_host)


def replace_sharded(value: Any, replace: Callable[[ShardedTensor], Any]) -> Any:
    """A copy of `value` with its sharded tensors replaced, in whatever objects they lie. It shares plain tensors."""
    memo: dict[int, Any] = {}
    found: list[Tensor] = []  # keeps their ids in use

    class Finder(pickle.Pickler):
        def persistent_id(self, item: Any) -> int | None:
            if not isinstance(item, Tensor):
                return None
            if id(item) not in memo:
                found.append(item)
                memo[id(item)] = replace(item) if isinstance(item, ShardedTensor) else item
            return 0

    Finder(io.BytesIO()).dump(value)
    return copy.deepcopy(value, memo)
