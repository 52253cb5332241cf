"""Gradient norms, blocks against steps, as one picture."""

import math
from collections.abc import Mapping
from importlib.util import find_spec
from typing import IO

import torch

MAX_COLUMNS = 512  # about as many as the picture has pixels for
_MAX_LABELS = 100
_FAULT_COLOUR = "red"
_ZERO_COLOUR = "lightgrey"


def require_matplotlib() -> None:
    if find_spec("matplotlib") is None:
        raise ModuleNotFoundError('heat_map=True needs matplotlib. Install it with: pip install ".[plot]"')


class HeatMap:
    """Keeps at most `MAX_COLUMNS` columns. In a long run each holds the largest norms of several steps, so spikes stay.

    For example, the 513th step merges the 512 columns in pairs, and from then on each column takes two steps.
    """

    def __init__(self) -> None:
        self.columns: list[tuple[int, dict[str, float]]] = []  # the last step in each, and its norms
        self._stride = 1  # steps in each column
        self._added = 0  # steps in all

    def add(self, step: int, norms: Mapping[str, float]) -> None:
        column = {name: norm if math.isfinite(norm) else math.inf for name, norm in norms.items()}
        if self._added % self._stride != 0:  # The last column is not full yet.
            _, unfinished = self.columns.pop()
            column = _larger(unfinished, column)
        elif len(self.columns) == MAX_COLUMNS:
            pairs = zip(self.columns[::2], self.columns[1::2], strict=True)
            self.columns = [(last, _larger(first, second)) for (_, first), (last, second) in pairs]
            self._stride *= 2
        self.columns.append((step, column))
        self._added += 1

    def draw(self, file: IO[bytes]) -> None:
        """Write a PNG. This stays clear of pyplot, so it needs no display and leaves the user's figures alone."""
        from matplotlib.colors import ListedColormap, LogNorm
        from matplotlib.figure import Figure
        from matplotlib.patches import Patch
        from matplotlib.ticker import MaxNLocator

        names = list(dict.fromkeys(name for _, column in self.columns for name in column))
        rows = [[column.get(name, math.nan) for _, column in self.columns] for name in names]
        norms = torch.tensor(rows, dtype=torch.float64)
        steps = [step for step, _ in self.columns]
        first_width = steps[1] - steps[0] if len(steps) > 1 else 1
        step_edges = [edge + 0.5 for edge in (steps[0] - first_width, *steps)]
        edges = (step_edges, range(len(names) + 1))
        labelled = range(0, len(names), math.ceil(len(names) / _MAX_LABELS))

        label_inches = 0.08 * max(map(len, names))
        row_inches = 0.22 * len(labelled)
        width = 7.5 + label_inches
        height = max(2.5, 1.3 + row_inches)
        figure = Figure(figsize=(width, height), layout="constrained")
        axes = figure.subplots()
        ordinary = norms.isfinite() & (norms > 0)
        if ordinary.any():
            mesh = axes.pcolormesh(*edges, norms.where(ordinary, math.nan).numpy(), norm=LogNorm(), cmap="viridis")
            figure.colorbar(mesh, label="gradient norm")
        legend = []
        # A logarithmic scale has no place for these values, so each gets a colour of its own.
        for label, colour, cells in (("zero", _ZERO_COLOUR, norms == 0), ("not finite", _FAULT_COLOUR, norms.isinf())):
            if cells.any():
                axes.pcolormesh(*edges, cells.float().where(cells, math.nan).numpy(), cmap=ListedColormap([colour]))
                legend.append(Patch(color=colour, label=label))
        if legend:
            figure.legend(handles=legend, loc="outside lower right", ncols=2, frameon=False)
        # A name may hold dollar signs or underscores, which are not formulas.
        labels = [names[row] for row in labelled]
        axes.set_yticks([row + 0.5 for row in labelled], labels, parse_math=False, usetex=False)
        axes.invert_yaxis()
        axes.xaxis.set_major_locator(MaxNLocator("auto", integer=True, steps=[1, 2, 5, 10]))
        axes.set(xlabel="step", title="Gradient flow")
        figure.savefig(file, format="png", dpi=100)


def _larger(first: dict[str, float], second: dict[str, float]) -> dict[str, float]:
    return {name: max(first.get(name, 0), second.get(name, 0)) for name in {**first, **second}}
