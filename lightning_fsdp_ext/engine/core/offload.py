"""Where shards are stored: on the device that computes, or offloaded to the host.

Offloaded shards are pinned, so that copies to and from a GPU do not block the host. torch rounds each pinned allocation
up to a power of two, so shards that are allocated one by one would lock up to twice their size. So they share *slabs*
whose sizes are close to a power of two. For example, ten shards of 100 MiB lock one slab of 1,024 MiB, and not 1,280.
"""

from collections.abc import Hashable, Mapping
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ..comm.copier import Transfer
from ..comm.mesh import Mesh
from ..comm.transport import DONE, Handle
from ..compat.device import Backend

_DOUBLINGS = 5  # A slab of 32 times the largest shard's rounded size has little left over.
_ALIGNMENT = 64  # bytes, so that a shard of any dtype can follow another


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


class ShardMemory(NamedTuple):
    mesh: Mesh
    offloaded: bool
    slabs: Slabs | None = None  # for the offloaded shards that last

    def with_slabs(self, sizes: Mapping[Any, int]) -> "ShardMemory":
        """The shards with these keys and bytes get lasting places, if they are pinned."""
        if not (self.offloaded and self.mesh.backend.is_gpu):
            return self
        aligned = {key: nbytes + -nbytes % _ALIGNMENT for key, nbytes in sizes.items()}
        return self._replace(slabs=Slabs(self.mesh.backend, aligned))

    def new_shard(self, key: Hashable, numel: int, dtype: torch.dtype) -> Tensor:
        if not self.offloaded:
            return self.mesh.shard_group.empty(numel, dtype)
        if self.slabs is not None and key in self.slabs:
            return self.slabs.shard(key, dtype)[:numel]
        return self.mesh.backend.empty_on_host(numel, dtype)

    def can_send(self, shard: Tensor, dtype: torch.dtype) -> bool:
        """Whether a collective in `dtype` can use the shard itself, with no copy."""
        return shard.dtype == dtype and not self.offloaded

    def load(self, target: Tensor, shard: Tensor) -> Any:
        """Copy a shard to the device. Returns the stream of that copy, or None for the current one."""
        if not self.offloaded:
            target.copy_(shard)
            return None
        self.mesh.copier.upload([Transfer(target, shard)])
        return self.mesh.copier.stream

    def store(self, transfers: list[Transfer]) -> Handle:
        """Put values from the device into shards."""
        if self.offloaded:
            return self.mesh.copier.download(transfers)
        for target, source, adds in transfers:
            if adds:
                target.add_(source)
            else:
                target.copy_(source)
        return DONE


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
    members = []
    used = 0
    for key in keys:
        if used + sizes[key] <= capacity:
            members.append(key)
            used += sizes[key]
    return used / capacity, members
