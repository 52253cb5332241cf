"""Measurements as Markdown."""

import os
import platform
import re
from pathlib import Path
from statistics import median

import lightning
import torch

from benchmarks.contenders import CONTENDERS, FLOOR
from benchmarks.launch import Machine
from benchmarks.measure import Run
from benchmarks.workloads import Workload

# A weight, its gradient and AdamW's two moments, in fp32.
BYTES_PER_PARAMETER = 16
MIB = 2**20


def hardware(machine: Machine) -> str:
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count()
    if machine.accelerator == "cuda":
        ranks = f"{machine.ranks} x {torch.cuda.get_device_name()} over NCCL"
    else:
        ranks = f"{machine.ranks} x CPU over gloo"
    return (
        f"Hardware: {_processor()}, {cores} cores. Ranks: {ranks}, one thread each.\n"
        f"Software: {platform.system()}, Python {platform.python_version()}, torch {torch.__version__}, "
        f"Lightning {lightning.__version__}."
    )


def heading(workload: Workload) -> str:
    return (
        f"### {workload.name}\n\n"
        f"Width {workload.width}, {workload.layers} layers, vocabulary {workload.vocabulary}, "
        f"{workload.batch_size} x {workload.context} tokens per rank, "
        f"{workload.parameter_count() / 1e6:.1f} M parameters, {workload.adamw} AdamW."
    )


def time_table(runs: list[Run]) -> str:
    """The median of all timed steps on the slowest rank, and how far that rank's rounds spread."""
    medians, spreads = {}, {}
    for name, own in _by_contender(runs).items():
        ranks = [[run.step_seconds for run in own if run.rank == rank] for rank in {run.rank for run in own}]
        medians[name], rounds = max((median(s for steps in rounds for s in steps), rounds) for rounds in ranks)
        spreads[name] = f"{1e3 * min(map(median, rounds)):.1f} to {1e3 * max(map(median, rounds)):.1f}"
    rows = [
        [CONTENDERS[name].label, f"{1e3 * seconds:.1f}", _ratio(seconds, medians.get(FLOOR)), spreads[name]]
        for name, seconds in medians.items()
    ]
    return _table(["contender", "median step (ms)", "x floor", "medians of rounds (ms)"], rows)


def memory_table(runs: list[Run], workload: Workload, machine: Machine) -> str:
    """The highest peak of any rank."""
    limit = BYTES_PER_PARAMETER * workload.parameter_count() / machine.ranks
    peaks: dict[str, float] = {f"limit: {BYTES_PER_PARAMETER} bytes a parameter / {machine.ranks}": limit}
    for name, own in _by_contender(runs).items():
        peaks[CONTENDERS[name].label] = max(run.peak_bytes for run in own)
    ddp = peaks.get(CONTENDERS["ddp"].label)
    rows = [[label, f"{peak / MIB:.0f}", _ratio(peak, limit), _ratio(peak, ddp)] for label, peak in peaks.items()]
    measure = "peak allocated" if machine.accelerator == "cuda" else "peak growth of resident memory"
    return _table(["contender", f"{measure} (MiB per rank)", "x limit", "x DDP"], rows)


def loss_summary(groups: list[list[str]]) -> str:
    lines = [f"Losses equal at every step: {', '.join(group)}." for group in groups if len(group) > 1]
    if alone := [group[0] for group in groups if len(group) == 1]:
        lines.append(f"Losses compared with no other contender's: {', '.join(alone)}.")
    return "\n".join(lines)


def _by_contender(runs: list[Run]) -> dict[str, list[Run]]:
    return {name: own for name in CONTENDERS if (own := [run for run in runs if run.contender == name])}


def _ratio(value: float, base: float | None) -> str:
    return f"{value / base:.2f}" if base else "-"


def _table(header: list[str], rows: list[list[str]]) -> str:
    rule = ["---"] + ["---:"] * (len(header) - 1)
    return "\n".join(f"| {' | '.join(row)} |" for row in (header, rule, *rows))


def _processor() -> str:
    cpuinfo = Path("/proc/cpuinfo")
    found = re.search(r"^model name\s*: (.+)$", cpuinfo.read_text(), re.MULTILINE) if cpuinfo.exists() else None
    return found[1] if found else platform.processor() or platform.machine()
