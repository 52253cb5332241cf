"""Pinned host memory for offloaded shards.

torch rounds each pinned allocation up to a power of two, so shards that are allocated one by one lock up to twice their
size. Here several shards share a slab whose size is a power of two already.
"""

from collections.abc import Hashable, Mapping

import torch
from torch import Tensor

from ..compat.device import Backend

_DOUBLINGS = 5  # a slab of 32 times the largest shard's rounded size has little room left over


class Slabs:
    """Each slab is allocated when one of its shards is first asked for, and lives as long as this object."""

    def __init__(self, backend: Backend, sizes: Mapping[Hashable, int]) -> None:
        """`sizes` has the bytes of each shard."""
        self._backend = backend
        self._sizes: list[int] = []
        self._places: dict[Hashable, tuple[int, slice]] = {}  # the slab's index, and the range in it
        self._slabs: dict[int, Tensor] = {}
        for index, members in enumerate(pack(sizes)):
            end = 0
            for key in members:
                self._places[key] = index, slice(end, end + sizes[key])
                end += sizes[key]
            self._sizes.append(end)

    def __contains__(self, key: Hashable) -> bool:
        return key in self._places

    def shard(self, key: Hashable, dtype: torch.dtype) -> Tensor:
        index, span = self._places[key]
        with torch.inference_mode(False):
            if index not in self._slabs:
                self._slabs[index] = self._backend.empty_on_host(self._sizes[index], torch.uint8)
            return self._slabs[index][span].view(dtype).data


def pack(sizes: Mapping[Hashable, int]) -> list[list[Hashable]]:
    """The shards of each slab. Each next slab has the size that the remaining shards fill best."""
    left = sorted(sizes, key=sizes.__getitem__, reverse=True)
    slabs = []
    while left:
        smallest = 1 << (sizes[left[0]] - 1).bit_length()
        candidates = [_fill(smallest << doublings, left, sizes) for doublings in range(_DOUBLINGS + 1)]
        _, members = max(candidates, key=lambda candidate: candidate[0])
        slabs.append(members)
        taken = set(members)
        left = [key for key in left if key not in taken]
    return slabs


def _fill(capacity: int, keys: list[Hashable], sizes: Mapping[Hashable, int]) -> tuple[float, list[Hashable]]:
    """The share of a slab that is used, and by which shards."""
    members, used = [], 0
    for key in keys:
        if used + sizes[key] <= capacity:
            members.append(key)
            used += sizes[key]
    return used / capacity, members
