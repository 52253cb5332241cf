"""Measurements as Markdown."""

import os
import platform
import re
from dataclasses import replace
from itertools import chain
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
    return (
        f"Hardware: {_processor()}, {cores} cores. Ranks: {ranks(machine)}, one thread each.\n"
        f"Software: {platform.system()}, Python {platform.python_version()}, torch {torch.__version__}, "
        f"Lightning {lightning.__version__}."
    )


def ranks(machine: Machine) -> str:
    kind = f"{torch.cuda.get_device_name()} over NCCL" if machine.accelerator == "cuda" else "CPU over gloo"
    return f"{machine.ranks} x {kind}"


def heading(workload: Workload) -> str:
    facts = [
        f"Width {workload.width}, {workload.layers} layers, vocabulary {workload.vocabulary}",
        f"{workload.batch_size} x {workload.context} tokens per rank",
        f"{workload.parameter_count() / 1e6:.1f} M parameters",
    ]
    if workload.experts:
        facts.append(f"{workload.experts} experts in each block")
    if workload.lora_rank:
        facts.append(f"frozen but for adapters of rank {workload.lora_rank}")
    if workload.micro_batches > 1:
        facts.append(f"{workload.micro_batches} such micro-batches in a step")
    if workload.precision != "32-true":
        facts.append(f"{workload.precision} (FSDP1 reduces in bf16, and the others in fp32 unless they say so)")
    decoding = f"{workload.new_tokens} tokens decoded greedily in a step, with no cache of keys and values"
    facts.append(decoding if workload.new_tokens else "Muon" if workload.muon else f"{workload.adamw} AdamW")
    return f"### {workload.name}\n\n{', '.join(facts)}."


def step_times(runs: list[Run]) -> dict[str, tuple[float, list[float]]]:
    """The median of all timed steps on the slowest rank, and the median of each of that rank's rounds."""
    times = {}
    for name, own in _by_contender(runs).items():
        by_rank = [[run.step_seconds for run in own if run.rank == rank] for rank in {run.rank for run in own}]
        times[name] = max((median(chain(*rounds)), list(map(median, rounds))) for rounds in by_rank)
    return times


def peaks(runs: list[Run]) -> dict[str, int]:
    """The highest peak of any rank."""
    return {name: max(run.peak_bytes for run in own) for name, own in _by_contender(runs).items()}


def memory_limit(workload: Workload, machine: Machine) -> float:
    return BYTES_PER_PARAMETER * workload.parameter_count() / machine.ranks


def limit_label(machine: Machine) -> str:
    return f"limit: {BYTES_PER_PARAMETER} bytes a parameter / {machine.ranks}"


def peak_label(machine: Machine) -> str:
    return f"{'peak allocated' if machine.accelerator == 'cuda' else 'peak growth of resident memory'} (MiB per rank)"


def time_table(runs: list[Run]) -> str:
    times = step_times(runs)
    base = FLOOR if FLOOR in times else next(iter(times))
    rows = [
        [
            CONTENDERS[name].label,
            f"{1e3 * seconds:.1f}",
            _ratio(seconds, times[base][0]),
            f"{1e3 * min(rounds):.1f} to {1e3 * max(rounds):.1f}",
        ]
        for name, (seconds, rounds) in times.items()
    ]
    ratio = "x floor" if base == FLOOR else "x first row"
    return table(["contender", "median step (ms)", ratio, "medians of rounds (ms)"], rows)


def host_table(runs: list[Run]) -> str:
    """A step on a GPU takes the longer of its kernels and this."""
    times = step_times([replace(run, step_seconds=list(run.host_seconds)) for run in runs])
    rows = [[CONTENDERS[name].label, f"{1e3 * seconds:.1f}"] for name, (seconds, _) in times.items()]
    return table(["contender", "processor time of the host (ms)"], rows)


def memory_table(runs: list[Run], workload: Workload, machine: Machine) -> str:
    limit, highest = memory_limit(workload, machine), peaks(runs)
    sizes = {limit_label(machine): limit, **{CONTENDERS[name].label: peak for name, peak in highest.items()}}
    ddp = highest.get("ddp")
    rows = [[label, f"{size / MIB:.0f}", _ratio(size, limit), _ratio(size, ddp)] for label, size in sizes.items()]
    return table(["contender", peak_label(machine), "x limit", "x DDP"], rows)


def loss_summary(groups: list[list[str]], workload: Workload) -> str:
    what = "Tokens and their logits" if workload.new_tokens else "Losses"
    lines = [f"{what} equal at every step: {', '.join(group)}." for group in groups if len(group) > 1]
    if alone := [group[0] for group in groups if len(group) == 1]:
        lines.append(f"{what} compared with no other contender's: {', '.join(alone)}.")
    return "\n".join(lines)


def _by_contender(runs: list[Run]) -> dict[str, list[Run]]:
    return {name: own for name in CONTENDERS if (own := [run for run in runs if run.contender == name])}


def _ratio(value: float, base: float | None) -> str:
    return f"{value / base:.2f}" if base else "-"


def table(header: list[str], rows: list[list[str]]) -> str:
    rule = ["---"] + ["---:"] * (len(header) - 1)
    return "\n".join(f"| {' | '.join(row)} |" for row in (header, rule, *rows))


def _processor() -> str:
    cpuinfo = Path("/proc/cpuinfo")
    found = re.search(r"^model name\s*: (.+)$", cpuinfo.read_text(), re.MULTILINE) if cpuinfo.exists() else None
    return found[1] if found else platform.processor() or platform.machine()
