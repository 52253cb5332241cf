"""Reductions over many tensors at once, computed on local shards. No sharded tensor is gathered.

Each rank reduces the values that it holds to a table with a row for each tensor, and one small all-reduce completes
the rows of the sharded tensors. For example, the norms of 300 gradients cost one all-reduce of 300 numbers. A plain
tensor is taken to be the same on every rank, so the same code serves DDP and one device.
"""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from lightning_fsdp_ext.engine import Transport, full_tensor, has_local_shard, local_shard_of, mesh_of, torch_private

_CPU_CHUNK_NUMEL = 2**18  # A CPU's float32 norm loses digits over more elements.
_GPU_CHUNK_NUMEL = 2**24  # This keeps intermediate tensors small, and counts exact in float32.


class LocalValues:
    """The values that this rank holds of some tensors, in flat chunks. Results are float64 tables on the host."""

    def __init__(self, tensors: Sequence[Tensor]) -> None:
        self.tensor_count = len(tensors)
        self.chunks: list[Tensor] = []
        self.implicit_zeros: dict[int, int] = {}  # for the row of a sparse tensor, how many zeros it does not store
        self._sharded_rows: dict[Transport, list[int]] = {}  # by shard group
        chunk_rows = []
        for row, tensor in enumerate(tensors):
            if has_local_shard(tensor):
                self._sharded_rows.setdefault(mesh_of(tensor).shard_group, []).append(row)
                values = local_shard_of(tensor)
            elif tensor.is_sparse:
                values = tensor.detach().coalesce().values().reshape(-1)
                if values.numel() < tensor.numel():
                    self.implicit_zeros[row] = tensor.numel() - values.numel()
            else:
                values = full_tensor(tensor).reshape(-1)
            if not values.numel():
                continue
            if values.is_complex():
                values = values.abs()
            chunks = values.split(_CPU_CHUNK_NUMEL if values.is_cpu else _GPU_CHUNK_NUMEL)
            self.chunks += chunks
            chunk_rows += [row] * len(chunks)
        self.chunk_rows = torch.tensor(chunk_rows, dtype=torch.int64)  # the row that each chunk belongs to

    def squared_norms(self) -> Tensor:
        dtype = torch.float64 if any(chunk.dtype == torch.float64 for chunk in self.chunks) else torch.float32
        norms = torch_private.foreach_norm(self.chunks, 2, dtype=dtype) if self.chunks else []
        return self.sum_by_tensor(on_host(norms).square())

    def sum_by_tensor(self, per_chunk: Tensor) -> Tensor:
        """From a table with a row for each chunk to one with a row for each tensor."""
        table = per_chunk.new_zeros(self.tensor_count, *per_chunk.shape[1:])
        return table.index_add_(0, self.chunk_rows, per_chunk)

    def all_reduce(self, table: Tensor, op: Any) -> Tensor:
        """Reduce the rows of sharded tensors over their shard groups, in place."""
        for shard_group, rows in self._sharded_rows.items():
            if shard_group.size > 1:
                part = table[rows].to(shard_group.device)
                shard_group.all_reduce(part, op)
                table[rows] = part.cpu()
        return table


def on_host(values: Sequence[Tensor]) -> Tensor:
    """Stack small tensors as float64, with one copy from each device."""
    by_device: dict[torch.device, list[int]] = {}
    for index, value in enumerate(values):
        by_device.setdefault(value.device, []).append(index)
    row_shape = values[0].shape if values else ()
    result = torch.empty(len(values), *row_shape, dtype=torch.float64)
    for indices in by_device.values():
        result[indices] = torch.stack([values[index] for index in indices]).cpu().double()
    return result
