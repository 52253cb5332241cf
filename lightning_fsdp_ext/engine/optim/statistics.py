"""Statistics of gradients, from this rank's pieces and a fixed number of small collectives. Nothing is gathered.

A plain tensor is taken to be the same on every rank, so the same code serves DDP and one device.
"""

import math
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.distributed import ReduceOp

from ..comm.transport import Transport
from ..runtime.model import models_of
from ..tensor.pieces import full_tensor, has_piece, mesh_of, own_piece
from ..torch_compat import foreach_norm

BINS = 64
# A CPU's float32 norm loses digits over longer runs. Elsewhere the limit keeps temporaries small and counts exact.
_CPU_CHUNK, _CHUNK = 2**18, 2**24


class Histogram(NamedTuple):
    """Counts in equal bins from a gradient's least value to its greatest."""

    counts: list[float]
    sum: float


class Statistics(NamedTuple):
    """Of the gradient of one parameter, or of several together."""

    numel: int
    nonzero: int
    norm: float
    weight_norm: float
    least: float  # this and the next are infinite if any element is NaN
    greatest: float
    histogram: Histogram | None = None

    @property
    def is_finite(self) -> bool:
        return math.isfinite(self.least) and math.isfinite(self.greatest)

    @property
    def largest(self) -> float:
        return math.nan if math.isnan(self.norm) else max(abs(self.least), abs(self.greatest))


def merge(parts: Iterable[Statistics]) -> Statistics:
    numel, nonzero, norms, weight_norms, least, greatest, _ = zip(*parts, strict=True)
    norm, weight_norm = (math.sqrt(sum(value * value for value in values)) for values in (norms, weight_norms))
    return Statistics(sum(numel), sum(nonzero), norm, weight_norm, min(least), max(greatest))


def looks_finite(module: nn.Module, params: Mapping[str, Tensor]) -> bool:
    """One pass and one collective. Huge gradients overflow the sum, so confirm a False with `measure`."""
    grads = _Pieces(list(_gradients(module, params).values()))
    return bool(grads.combine(grads.squares(), ReduceOp.SUM).isfinite().all())


def measure(
    module: nn.Module, params: Mapping[str, Tensor], scale: float = 1.0, histograms: bool = False
) -> dict[str, Statistics]:
    """For those of the module's `params` that have a gradient, which is divided by `scale`. All ranks must call it."""
    named = _gradients(module, params)
    grads, weights = _Pieces(list(named.values())), _Pieces([params[name] for name in named])
    squares, nonzero = grads.combine(torch.stack([grads.squares(), grads.nonzero()], 1), ReduceOp.SUM).unbind(1)
    weight_norms = weights.combine(weights.squares(), ReduceOp.SUM).sqrt()
    extremes = grads.combine(grads.extremes(), ReduceOp.MAX) * torch.tensor([-1, 1])
    shapes: list[Histogram | None] = [None] * len(named)
    if histograms:
        table = grads.combine(grads.histograms(extremes.tolist()), ReduceOp.SUM)
        shapes = [
            Histogram(row[:BINS], total)
            for row, total in zip(table.tolist(), (table[:, BINS] / scale).tolist(), strict=True)
        ]
    columns = nonzero.long(), squares.sqrt() / scale, weight_norms, *(extremes / scale).unbind(1)
    rows = zip((grad.numel() for grad in named.values()), *(column.tolist() for column in columns), shapes, strict=True)
    return dict(zip(named, map(Statistics._make, rows), strict=True))


def _gradients(module: nn.Module, params: Mapping[str, Tensor]) -> dict[str, Tensor]:
    grads = {name: param.grad for name, param in params.items() if param.grad is not None and param.numel()}
    if models := models_of(module):
        remedy = "Every rank must measure the same gradients, so set one to None on all ranks or on none."
        models[0].world.schedule.rendezvous(f"the statistics of {len(grads)} gradients", remedy=remedy)
    for model in models:
        model.finish_reduce()
        model.mesh.wait()
    return grads


class _Pieces:
    """What this rank holds of some tensors. Each result is a float64 table on the host, with a row for each tensor."""

    def __init__(self, tensors: Sequence[Tensor]) -> None:
        self._size = len(tensors)
        self._chunks: list[Tensor] = []
        self._sharded: dict[Transport, list[int]] = {}
        self._unstored: dict[int, int] = {}  # the zeros that a sparse tensor leaves out
        rows = []
        for row, tensor in enumerate(tensors):
            if has_piece(tensor):
                self._sharded.setdefault(mesh_of(tensor).shards, []).append(row)
                values = own_piece(tensor)
            elif tensor.is_sparse:
                values = tensor.detach().coalesce().values().reshape(-1)
                if values.numel() < tensor.numel():
                    self._unstored[row] = tensor.numel() - values.numel()
            else:
                values = full_tensor(tensor).reshape(-1)
            if values.numel():
                chunks = (values.abs() if values.is_complex() else values).split(
                    _CPU_CHUNK if values.is_cpu else _CHUNK
                )
                self._chunks += chunks
                rows += [row] * len(chunks)
        self._rows = torch.tensor(rows, dtype=torch.int64)

    def squares(self) -> Tensor:
        wide = torch.float64 if any(chunk.dtype == torch.float64 for chunk in self._chunks) else torch.float32
        norms = foreach_norm(self._chunks, 2, dtype=wide) if self._chunks else []
        return self._summed(_on_host(norms).square())

    def nonzero(self) -> Tensor:
        return self._summed(_on_host([chunk.count_nonzero() for chunk in self._chunks]))

    def extremes(self) -> Tensor:
        """Minus the least value, and the greatest. On a CPU, the infinity norm takes ten times as long."""
        ends = _on_host([end for chunk in self._chunks for end in chunk.aminmax()]).view(-1, 2) * torch.tensor([-1, 1])
        table = torch.full((self._size, 2), -math.inf, dtype=torch.float64)
        table[list(self._unstored)] = 0
        # A collective's maximum may drop a NaN.
        return table.scatter_reduce_(
            0, self._rows[:, None].expand(-1, 2), ends.masked_fill(ends.isnan(), math.inf), "amax"
        )

    def histograms(self, ranges: list[list[float]]) -> Tensor:
        """The counts and then the sum. A tensor that is constant or not finite has all its elements in the last bin."""
        pairs = zip(self._rows.tolist(), self._chunks, strict=True)
        results = [_histogram(chunk, *ranges[row]) for row, chunk in pairs]
        table = self._summed(_on_host(results).view(-1, BINS + 1))
        for row, count in self._unstored.items():
            table[row] += count * _histogram(torch.zeros(1, dtype=torch.float64), *ranges[row])
        return table

    def combine(self, table: Tensor, op: Any) -> Tensor:
        """Complete the rows of sharded tensors with the other ranks' rows."""
        for transport, rows in self._sharded.items():
            if transport.size > 1:
                part = table[rows].to(transport.device)
                transport.all_reduce(part, op)
                table[rows] = part.cpu()
        return table

    def _summed(self, values: Tensor) -> Tensor:
        return values.new_zeros(self._size, *values.shape[1:]).index_add_(0, self._rows, values)


def _histogram(values: Tensor, least: float, greatest: float) -> Tensor:
    values = values.to(torch.promote_types(values.dtype, torch.float32))
    if 0 < greatest - least < math.inf:
        counts = values.histc(BINS, least, greatest)
    else:
        counts = values.new_zeros(BINS)
        counts[-1] = values.numel()
    return torch.cat([counts, values.sum()[None]])


def _on_host(values: Sequence[Tensor]) -> Tensor:
    """Stack small tensors as float64, with one copy from each device."""
    by_device: dict[torch.device, list[int]] = {}
    for index, value in enumerate(values):
        by_device.setdefault(value.device, []).append(index)
    result = torch.empty(len(values), *(values[0].shape if values else ()), dtype=torch.float64)
    for indices in by_device.values():
        result[indices] = torch.stack([values[index] for index in indices]).cpu().double()
    return result
