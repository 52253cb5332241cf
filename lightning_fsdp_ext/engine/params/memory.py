"""Where shards are stored: on the device that computes, or offloaded to the host."""

from typing import NamedTuple

import torch
from torch import Tensor

from ..comm.mesh import Mesh


class ShardMemory(NamedTuple):
    """Copies to and from an offloaded shard all block, so the host never touches one that is in flight."""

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

    def average_over_replicas(self, shard: Tensor) -> None:
        replicas = self.mesh.replicas
        assert replicas is not None
        staged = shard.to(self.mesh.device, copy=self.offloaded)
        handle = replicas.all_reduce_mean(staged)
        if self.offloaded:
            handle.wait()
            shard.copy_(staged)
