"""Statistics of many tensors at once, from this rank's pieces and one small collective each. Nothing is gathered.

A plain tensor is taken to be the same on every rank, so the same code serves DDP and one device.
"""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from lightning_fsdp_ext.engine import Transport, full_tensor, has_local_shard, local_shard_of, mesh_of, torch_private

# A CPU's float32 norm loses digits over longer runs. Elsewhere the limit keeps temporaries small and counts exact.
_CPU_CHUNK, _CHUNK = 2**18, 2**24


class Pieces:
    """What this rank holds of some tensors. Each result is a float64 table on the host, with a row for each tensor."""

    def __init__(self, tensors: Sequence[Tensor]) -> None:
        self.size = len(tensors)
        self.chunks: list[Tensor] = []
        self._sharded: dict[Transport, list[int]] = {}
        self.unstored: dict[int, int] = {}  # the zeros that a sparse tensor leaves out
        rows = []
        for row, tensor in enumerate(tensors):
            if has_local_shard(tensor):
                self._sharded.setdefault(mesh_of(tensor).shard_group, []).append(row)
                values = local_shard_of(tensor)
            elif tensor.is_sparse:
                values = tensor.detach().coalesce().values().reshape(-1)
                if values.numel() < tensor.numel():
                    self.unstored[row] = tensor.numel() - values.numel()
            else:
                values = full_tensor(tensor).reshape(-1)
            if values.numel():
                values = values.abs() if values.is_complex() else values
                chunks = values.split(_CPU_CHUNK if values.is_cpu else _CHUNK)
                self.chunks += chunks
                rows += [row] * len(chunks)
        self.rows = torch.tensor(rows, dtype=torch.int64)

    def squares(self) -> Tensor:
        wide = torch.float64 if any(chunk.dtype == torch.float64 for chunk in self.chunks) else torch.float32
        norms = torch_private.foreach_norm(self.chunks, 2, dtype=wide) if self.chunks else []
        return self.summed(on_host(norms).square())

    def combine(self, table: Tensor, op: Any) -> Tensor:
        """Complete the rows of sharded tensors with the other ranks' rows."""
        for transport, rows in self._sharded.items():
            if transport.size > 1:
                part = table[rows].to(transport.device)
                transport.all_reduce(part, op)
                table[rows] = part.cpu()
        return table

    def summed(self, values: Tensor) -> Tensor:
        return values.new_zeros(self.size, *values.shape[1:]).index_add_(0, self.rows, values)


def on_host(values: Sequence[Tensor]) -> Tensor:
    """Stack small tensors as float64, with one copy from each device."""
    by_device: dict[torch.device, list[int]] = {}
    for index, value in enumerate(values):
        by_device.setdefault(value.device, []).append(index)
    result = torch.empty(len(values), *(values[0].shape if values else ()), dtype=torch.float64)
    for indices in by_device.values():
        result[indices] = torch.stack([values[index] for index in indices]).cpu().double()
    return result
