"""Where shards are stored: on the device that computes, or offloaded to the host."""

from typing import NamedTuple

import torch
from torch import Tensor

from ..comm.copier import Transfer
from ..comm.mesh import Mesh
from ..units.gradient_sync import GradientSync


class ShardMemory(NamedTuple):
    mesh: Mesh
    offloaded: bool

    def new_shard(self, numel: int, dtype: torch.dtype) -> Tensor:
        if not self.offloaded:
            return self.mesh.shards.empty(numel, dtype)
        with torch.inference_mode(False):
            return torch.empty(numel, dtype=dtype, device="cpu", pin_memory=self.mesh.device.type != "cpu")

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
        replicas, copier = self.mesh.replicas, self.mesh.copier
        assert replicas is not None
        if self.serves_as(shard, dtype):
            sync.averaging = replicas.all_reduce_mean(shard)
            return
        staged = replicas.empty(len(shard), dtype)
        copier.upload([Transfer(staged, shard)]) if self.offloaded else staged.copy_(shard)
        stream = copier.stream if self.offloaded else None
        sync.averaging = replicas.all_reduce_mean(staged, stream, lambda: self.store([Transfer(shard, staged)], sync))
