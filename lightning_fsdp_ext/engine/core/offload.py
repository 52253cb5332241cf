"""Where shards are stored: on the device that computes, or offloaded to the host."""

from collections.abc import Hashable
from typing import NamedTuple

import torch
from torch import Tensor

from ..comm.copier import Transfer
from ..comm.mesh import Mesh
from .flat import FlatBuffer
from .gradient_sync import GradientSync
from .slabs import Slabs


class ShardMemory(NamedTuple):
    mesh: Mesh
    offloaded: bool
    slabs: Slabs | None = None  # for the offloaded shards that last

    def new_shard(self, flat: FlatBuffer, dtype: torch.dtype) -> Tensor:
        if not self.offloaded:
            return self.mesh.shard_group.empty(flat.layout.shard_size, dtype)
        if self.slabs is not None and flat in self.slabs:
            return self.slabs.shard(flat, dtype)
        return self.mesh.backend.empty_on_host(flat.layout.shard_size, dtype)

    def with_slabs(self, dtypes: dict[FlatBuffer, torch.dtype]) -> "ShardMemory":
        """The shards of these flat buffers, in these dtypes, get lasting places if they are pinned."""
        if not (self.offloaded and self.mesh.backend.is_gpu):
            return self
        sizes: dict[Hashable, int] = {flat: flat.layout.shard_size * dtype.itemsize for flat, dtype in dtypes.items()}
        return self._replace(slabs=Slabs(self.mesh.backend, sizes))

    def serves_as(self, shard: Tensor, dtype: torch.dtype) -> bool:
        """Whether a collective in `dtype` can use the shard itself, with no copy."""
        return shard.dtype == dtype and not self.offloaded

    def store(self, transfers: list[Transfer], sync: GradientSync) -> None:
        """Put values from the device into gradient shards."""
        if self.offloaded:
            sync.download = self.mesh.copier.download(transfers)
            return
        for target, source, adds in transfers:
            target.add_(source) if adds else target.copy_(source)

    def average_over_replicas(self, shard: Tensor, dtype: torch.dtype, sync: GradientSync) -> None:
        replicate_group, copier = self.mesh.replicate_group, self.mesh.copier
        assert replicate_group is not None
        if self.serves_as(shard, dtype):
            sync.averaging = replicate_group.all_reduce_mean(shard)
            return
        staged = replicate_group.empty(len(shard), dtype)
        copier.upload([Transfer(staged, shard)]) if self.offloaded else staged.copy_(shard)
        stream = copier.stream if self.offloaded else None
        sync.averaging = replicate_group.all_reduce_mean(
            staged, stream, lambda: self.store([Transfer(shard, staged)], sync)
        )
