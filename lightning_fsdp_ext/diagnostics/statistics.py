"""The figures that the monitor logs for each gradient, from a fixed number of small collectives."""

import math
from collections.abc import Iterable, Mapping
from typing import NamedTuple

import torch
from torch import Tensor, nn
from torch.distributed import ReduceOp

from lightning_fsdp_ext.engine import models_of, sync_points

from .local_values import LocalValues, on_host

BINS = 64


class Histogram(NamedTuple):
    """Counts in equal bins from a gradient's least value to its greatest."""

    counts: list[float]
    sum: float


class Statistics(NamedTuple):
    """The statistics of one parameter's gradient, or of several gradients together."""

    numel: int
    nonzero: int
    norm: float
    weight_norm: float
    least: float  # `least` and `greatest` are infinite if any element is NaN.
    greatest: float
    histogram: Histogram | None = None

    @property
    def is_finite(self) -> bool:
        return math.isfinite(self.least) and math.isfinite(self.greatest)

    @property
    def largest(self) -> float:
        return math.nan if math.isnan(self.norm) else max(abs(self.least), abs(self.greatest))


def merge(parts: Iterable[Statistics]) -> Statistics:
    parts = list(parts)
    return Statistics(
        numel=sum(part.numel for part in parts),
        nonzero=sum(part.nonzero for part in parts),
        norm=math.sqrt(sum(part.norm * part.norm for part in parts)),
        weight_norm=math.sqrt(sum(part.weight_norm * part.weight_norm for part in parts)),
        least=min(part.least for part in parts),
        greatest=max(part.greatest for part in parts),
    )


def looks_finite(module: nn.Module, params: Mapping[str, Tensor]) -> bool:
    """One pass and one collective. Huge gradients overflow the sum, so confirm a False with `measure`."""
    grads = LocalValues(list(_gradients(module, params).values()))
    squared_norms = grads.all_reduce(grads.squared_norms(), ReduceOp.SUM)
    return bool(squared_norms.isfinite().all())


def measure(
    module: nn.Module, params: Mapping[str, Tensor], scale: float = 1.0, histograms: bool = False
) -> dict[str, Statistics]:
    """The statistics of each gradient of these `params`, divided by `scale`. All ranks must call this."""
    named = _gradients(module, params)
    grads = LocalValues(list(named.values()))
    weights = LocalValues([params[name] for name in named])
    local_sums = torch.stack([grads.squared_norms(), _nonzero(grads)], dim=1)
    squared_norms, nonzero = grads.all_reduce(local_sums, ReduceOp.SUM).unbind(1)
    weight_norms = weights.all_reduce(weights.squared_norms(), ReduceOp.SUM).sqrt()
    ranges = _ranges(grads)
    least, greatest = (ranges / scale).unbind(1)
    rows = zip(
        [grad.numel() for grad in named.values()],
        nonzero.long().tolist(),
        (squared_norms.sqrt() / scale).tolist(),
        weight_norms.tolist(),
        least.tolist(),
        greatest.tolist(),
        _histograms(grads, ranges.tolist(), scale) if histograms else [None] * len(named),
        strict=True,
    )
    return {name: Statistics(*row) for name, row in zip(named, rows, strict=True)}


def _gradients(module: nn.Module, params: Mapping[str, Tensor]) -> dict[str, Tensor]:
    """The gradients of those `params` that have one, with every reduce complete. All ranks must call it."""
    grads = {name: param.grad for name, param in params.items() if param.grad is not None and param.numel()}
    if models := models_of(module):
        models[0].world.schedule.sync(sync_points.STATISTICS.of(len(grads)))
    for model in models:
        model.finish_reduce()
        model.mesh.wait()
    return grads


def _nonzero(values: LocalValues) -> Tensor:
    return values.sum_by_tensor(on_host([chunk.count_nonzero() for chunk in values.chunks]))


def _ranges(values: LocalValues) -> Tensor:
    """The least and the greatest element of each tensor, over all ranks."""
    negate_least = torch.tensor([-1, 1])  # One maximum then finds both ends.
    # On a CPU, the infinity norm takes ten times as long as `aminmax`.
    ends = on_host([end for chunk in values.chunks for end in chunk.aminmax()]).view(-1, 2) * negate_least
    ends = ends.masked_fill(ends.isnan(), math.inf)  # A collective's maximum may drop a NaN.
    table = torch.full((values.tensor_count, 2), -math.inf, dtype=torch.float64)
    table[list(values.implicit_zeros)] = 0
    table.scatter_reduce_(0, values.chunk_rows[:, None].expand(-1, 2), ends, "amax")
    return values.all_reduce(table, ReduceOp.MAX) * negate_least


def _histograms(values: LocalValues, ranges: list[list[float]], scale: float) -> list[Histogram]:
    """The histogram of each tensor, over all ranks."""
    chunks = zip(values.chunk_rows.tolist(), values.chunks, strict=True)
    per_chunk = [_counts_and_sum(chunk, *ranges[row]) for row, chunk in chunks]
    table = values.sum_by_tensor(on_host(per_chunk).view(-1, BINS + 1))
    for row, count in values.implicit_zeros.items():
        table[row] += count * _counts_and_sum(torch.zeros(1, dtype=torch.float64), *ranges[row])
    values.all_reduce(table, ReduceOp.SUM)
    counts = table[:, :BINS].tolist()
    sums = (table[:, BINS] / scale).tolist()
    return [Histogram(*row) for row in zip(counts, sums, strict=True)]


def _counts_and_sum(values: Tensor, least: float, greatest: float) -> Tensor:
    """`BINS` counts and then the sum. A tensor that is constant or not finite has all its elements in the last bin."""
    values = values.to(torch.promote_types(values.dtype, torch.float32))
    if 0 < greatest - least < math.inf:
        counts = values.histc(BINS, least, greatest)
    else:
        counts = values.new_zeros(BINS)
        counts[-1] = values.numel()
    return torch.cat([counts, values.sum()[None]])
