"""Counts on the CPU the bytes that tensors would take on a GPU, for the `plan` command on a machine that has none.

torch keeps no statistics of host memory. So the meter sees each operator, and follows every new storage until it is
freed. For example, `y = x @ w` adds the bytes of `y`, and `y.t()` adds none. What a kernel allocates and frees by
itself is not seen.
"""

import weakref
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

from lightning_fsdp_ext.engine import Usage, torch_private

_PLAIN = (Tensor, nn.Parameter)
_ALIGNMENT = 512  # CUDA's allocator rounds each size up to this.


class HostMeter(torch_private.DispatchMode):
    supports_higher_order_operators = True

    def __init__(self, is_host_work: Callable[[], bool]) -> None:
        """`is_host_work()` says whether the running operator would be on the host even with a GPU."""
        super().__init__()
        self._is_host_work = is_host_work
        self._sizes: dict[weakref.ref[torch.UntypedStorage], int] = {}
        self._current = 0
        self._peak = 0

    def restart(self, nbytes: int) -> None:
        """Forget all that exists, such as a dataset, except for `nbytes` that stay."""
        self._sizes = {}
        self._current = nbytes
        self._peak = nbytes

    def usage(self) -> Usage:
        return Usage(self._current, self._peak)

    def reset_peak(self) -> None:
        self._peak = self._current

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if any(kind not in _PLAIN for kind in types):
            return NotImplemented  # The subclass goes first, and its operators on plain tensors come here.
        result = func(*args, **(kwargs or {}))
        if not self._is_host_work():
            given = _storages_in((args, kwargs))
            for storage in _storages_in(result) - given:
                self._follow(storage)
        return result

    def _follow(self, storage: torch.UntypedStorage) -> None:
        reference = weakref.ref(storage, self._forget)
        if reference in self._sizes:
            return
        self._sizes[reference] = -(-storage.nbytes() // _ALIGNMENT) * _ALIGNMENT
        self._current += self._sizes[reference]
        self._peak = max(self._peak, self._current)

    def _forget(self, reference: "weakref.ref[torch.UntypedStorage]") -> None:
        self._current -= self._sizes.pop(reference, 0)


def _storages_in(value: Any) -> set[torch.UntypedStorage]:
    tensors = (leaf for leaf in torch_private.tree_leaves(value) if type(leaf) in _PLAIN)
    return {tensor.untyped_storage() for tensor in tensors if tensor.is_cpu and tensor.layout is torch.strided}
