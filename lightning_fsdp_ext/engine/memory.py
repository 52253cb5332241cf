"""Tensors over memory that exists already, and who uses it."""

from collections.abc import Callable

import torch
from torch import Tensor, UntypedStorage
from torch._C._dynamo.guards import _reinterpret_tensor  # type: ignore[attr-defined]

# `buffer.as_strided(shape, strides, offset).data` in a third of the time: no view, and a version counter of its own.
# Some versions of torch refuse a torch.Size here.
alias: Callable[[Tensor, tuple[int, ...], tuple[int, ...], int], Tensor] = _reinterpret_tensor


def users(storage: UntypedStorage) -> int:
    """How many tensors use the storage."""
    return torch._C._storage_Use_Count(storage._cdata) - 1
