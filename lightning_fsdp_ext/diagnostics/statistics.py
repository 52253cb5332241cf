"""The figures that the monitor logs for each gradient, from a fixed number of small collectives."""

import math
from collections.abc import Iterable, Mapping
from typing import NamedTuple

import torch
from torch import Tensor, nn
from torch.distributed import ReduceOp

from lightning_fsdp_ext.engine import models_of

from .pieces import Pieces, on_host

BINS = 64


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
    grads = Pieces(list(_gradients(module, params).values()))
    return bool(grads.combine(grads.squares(), ReduceOp.SUM).isfinite().all())


def measure(
    module: nn.Module, params: Mapping[str, Tensor], scale: float = 1.0, histograms: bool = False
) -> dict[str, Statistics]:
    """For those of the module's `params` that have a gradient, which is divided by `scale`. All ranks must call it."""
    named = _gradients(module, params)
    grads, weights = Pieces(list(named.values())), Pieces([params[name] for name in named])
    squares, nonzero = grads.combine(torch.stack([grads.squares(), _nonzero(grads)], 1), ReduceOp.SUM).unbind(1)
    weight_norms = weights.combine(weights.squares(), ReduceOp.SUM).sqrt()
    extremes = grads.combine(_extremes(grads), ReduceOp.MAX) * torch.tensor([-1, 1])
    shapes: list[Histogram | None] = [None] * len(named)
    if histograms:
        table = grads.combine(_histograms(grads, extremes.tolist()), ReduceOp.SUM)
        shapes = [
            Histogram(row[:BINS], total)
            for row, total in zip(table.tolist(), (table[:, BINS] / scale).tolist(), strict=True)
        ]
    columns = nonzero.long(), squares.sqrt() / scale, weight_norms, *(extremes / scale).unbind(1)
    rows = zip((grad.numel() for grad in named.values()), *(column.tolist() for column in columns), shapes, strict=True)
    return dict(zip(named, map(Statistics._make, rows), strict=True))


def _gradients(module: nn.Module, params: Mapping[str, Tensor]) -> dict[str, Tensor]:
    """The gradients of those `params` that have one, with every reduce complete. All ranks must call it."""
    grads = {name: param.grad for name, param in params.items() if param.grad is not None and param.numel()}
    if models := models_of(module):
        remedy = "Every rank must measure the same gradients, so set one to None on all ranks or on none."
        models[0].world.schedule.rendezvous(f"the statistics of {len(grads)} gradients", remedy=remedy)
    for model in models:
        model.finish_reduce()
        model.mesh.wait()
    return grads


def _nonzero(pieces: Pieces) -> Tensor:
    return pieces.summed(on_host([chunk.count_nonzero() for chunk in pieces.chunks]))


def _extremes(pieces: Pieces) -> Tensor:
    """Minus the least value, and the greatest. On a CPU, the infinity norm takes ten times as long."""
    ends = on_host([end for chunk in pieces.chunks for end in chunk.aminmax()]).view(-1, 2) * torch.tensor([-1, 1])
    table = torch.full((pieces.size, 2), -math.inf, dtype=torch.float64)
    table[list(pieces.unstored)] = 0
    # A collective's maximum may drop a NaN.
    return table.scatter_reduce_(
        0, pieces.rows[:, None].expand(-1, 2), ends.masked_fill(ends.isnan(), math.inf), "amax"
    )


def _histograms(pieces: Pieces, ranges: list[list[float]]) -> Tensor:
    """The counts and then the sum. A tensor that is constant or not finite has all its elements in the last bin."""
    pairs = zip(pieces.rows.tolist(), pieces.chunks, strict=True)
    results = [_histogram(chunk, *ranges[row]) for row, chunk in pairs]
    table = pieces.summed(on_host(results).view(-1, BINS + 1))
    for row, count in pieces.unstored.items():
        table[row] += count * _histogram(torch.zeros(1, dtype=torch.float64), *ranges[row])
    return table


def _histogram(values: Tensor, least: float, greatest: float) -> Tensor:
    values = values.to(torch.promote_types(values.dtype, torch.float32))
    if 0 < greatest - least < math.inf:
        counts = values.histc(BINS, least, greatest)
    else:
        counts = values.new_zeros(BINS)
        counts[-1] = values.numel()
    return torch.cat([counts, values.sum()[None]])
