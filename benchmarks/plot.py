"""Measurements as pictures."""

from pathlib import Path

from matplotlib.axes import Axes
from matplotlib.figure import Figure

from benchmarks import report
from benchmarks.contenders import CONTENDERS
from benchmarks.launch import Machine
from benchmarks.measure import Run
from benchmarks.workloads import Workload

OURS, OTHERS = "#1f6fb4", "#a0a4a8"


def draw(folder: Path, workload: Workload, machine: Machine, timed: list[Run], weighed: list[Run]) -> None:
    """Writes one picture, named after the workload: bars for one measure, and a curve for both."""
    times = {name: 1e3 * seconds for name, (seconds, _) in report.step_times(timed).items()}
    peaks = {name: peak / report.MIB for name, peak in report.peaks(weighed).items()}
    time_label, peak_label = "median step (ms)", report.peak_label(machine)
    height = 3.6 if times and peaks else 1.1 + 0.3 * len(times or peaks)
    figure = Figure(figsize=(7.5, height), layout="constrained")
    axes = figure.subplots()
    if times and peaks:
        _curve(axes, peaks, times)
        axes.set(xlabel=peak_label, ylabel=time_label)
    elif times:
        _bars(axes, times, time_label)
    else:
        _bars(axes, peaks, peak_label)
        limit = report.memory_limit(workload, machine) / report.MIB
        axes.axvline(limit, color="black", linestyle=":", label=report.limit_label(machine))
        figure.legend(loc="outside lower right", frameon=False)
    figure.suptitle(f"{workload.name}: {workload.parameter_count() / 1e6:.1f} M parameters, {report.ranks(machine)}")
    axes.spines[["top", "right"]].set_visible(False)
    folder.mkdir(parents=True, exist_ok=True)
    figure.savefig(folder / f"{workload.name}.png", dpi=100)


def _bars(axes: Axes, values: dict[str, float], label: str) -> None:
    colors = [OURS if name.startswith("ours") else OTHERS for name in values]
    bars = axes.barh([CONTENDERS[name].label for name in values], list(values.values()), color=colors)
    axes.bar_label(bars, fmt="%.0f", padding=3, bbox={"facecolor": "white", "edgecolor": "none", "pad": 1})
    axes.invert_yaxis()
    axes.margins(x=0.1, y=0.02)
    axes.set_xlabel(label)


def _curve(axes: Axes, peaks: dict[str, float], times: dict[str, float]) -> None:
    budgets = {name: share for name in times if (share := CONTENDERS[name].budget) is not None}
    axes.plot([peaks[name] for name in budgets], [times[name] for name in budgets], "o-", color=OURS)
    others = [name for name in times if name not in budgets]
    axes.plot([peaks[name] for name in others], [times[name] for name in others], "s", color=OTHERS)
    for name in times:
        text = f"budget {min(budgets[name], 1):.0%}" if name in budgets else CONTENDERS[name].label
        axes.annotate(text, (peaks[name], times[name]), (0, 8), textcoords="offset points", ha="center", size="small")
    axes.margins(x=0.1)
    axes.set_ylim(0, 1.2 * max(times.values()))
