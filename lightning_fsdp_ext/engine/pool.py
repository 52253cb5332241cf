"""Buffers for whole units, reused from step to step."""

from collections.abc import Callable

import torch
from torch import Tensor, UntypedStorage
from torch._C._dynamo.guards import _reinterpret_tensor  # type: ignore[attr-defined]

# `buffer.as_strided(shape, strides, offset).data` in a third of the time: no view, and a version counter of its own.
# Some versions of torch refuse a torch.Size here.
alias: Callable[[Tensor, tuple[int, ...], tuple[int, ...], int], Tensor] = _reinterpret_tensor

_SLACK = 3  # a small request must not occupy the buffer that a large one is about to need


class Pool:
    """Grows during the first step to what a step needs at once, and allocates nothing after that."""

    def __init__(self, device: torch.device) -> None:
        self.device = device
        self.allocations = 0
        self._free: list[UntypedStorage] = []

    def take(self, numel: int, dtype: torch.dtype) -> Tensor:
        """An uninitialised buffer, to be given back."""
        # A weight can escape its forward, as an output or on a ctx. Its buffer then belongs to whoever holds it.
        self._free = [storage for storage in self._free if not users(storage)]
        nbytes = numel * dtype.itemsize
        fitting = [storage for storage in self._free if nbytes <= storage.nbytes() <= _SLACK * nbytes]
        with torch.inference_mode(False):
            if not fitting:
                # The new buffer will serve for those that it could stand in for.
                self._free = [
                    storage for storage in self._free if not nbytes <= _SLACK * storage.nbytes() < _SLACK * nbytes
                ]
                self.allocations += 1
                return torch.empty(numel, dtype=dtype, device=self.device)
            storage = min(fitting, key=UntypedStorage.nbytes)
            self._free.remove(storage)
            return torch.empty(0, dtype=dtype, device=self.device).set_(storage, 0, (numel,), (1,))

    def give(self, buffer: Tensor) -> None:
        """Take back a buffer that no collective is using. `buffer` is left empty."""
        storage = buffer.untyped_storage()
        buffer.set_()  # type: ignore[call-overload]
        self._free.append(storage)

    def clear(self) -> None:
        self._free.clear()


def users(storage: UntypedStorage) -> int:
    """How many tensors use the storage."""
    return torch._C._storage_Use_Count(storage._cdata) - 1
