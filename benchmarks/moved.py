"""The bytes that a rank sends to the others in one step of fsdp_ext. Unlike a time, this is the same on any machine."""

from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any, NamedTuple
from unittest import mock

import torch

from benchmarks import report
from benchmarks.contenders import CONTENDERS
from benchmarks.measure import fit
from benchmarks.workloads import Workload
from lightning_fsdp_ext.engine.comm.transport import Transport

WARMUP = 2  # steps


class Moved(NamedTuple):
    contender: str
    weights: int
    gradients: int
    tokens: int  # with their results, the gradients of both, and their routing


def count(device: torch.device, workload: Workload, names: list[str]) -> list[Moved]:
    """The difference between two fits, of which one has a step more. That leaves out their start and their end."""
    rows = []
    for name in names:
        with _counting() as shorter:
            fit(device, workload, name, WARMUP, warmup=0)
        with _counting() as longer:
            fit(device, workload, name, WARMUP + 1, warmup=0)
        step = longer - shorter
        rows.append(Moved(name, step["all_gather"], step["reduce_scatter"] + step["all_to_all"], step["exchange"]))
    return rows


@contextmanager
def _counting() -> Iterator[Counter[str]]:
    sent: Counter[str] = Counter()

    def counted(name: str) -> Callable[..., Any]:
        launch = getattr(Transport, name)

        def method(group: Transport, result: torch.Tensor, source: torch.Tensor, *more: Any) -> Any:
            if name == "exchange":
                _, sizes = more[0]
                sent[name] += (sum(sizes) - sizes[group.rank]) * source.itemsize
            else:  # All but this rank's part of the larger buffer.
                sent[name] += max(result.nbytes, source.nbytes) * (group.size - 1) // group.size
            return launch(group, result, source, *more)

        return method

    methods = {name: counted(name) for name in ("all_gather", "reduce_scatter", "all_to_all", "exchange")}
    with mock.patch.multiple(Transport, **methods):  # type: ignore[call-overload]
        yield sent


def table(rows: list[Moved]) -> str:
    """For each contender, the rank that sends the most."""
    lines = []
    for name in dict.fromkeys(row.contender for row in rows):
        sizes = max(((row.weights, row.gradients, row.tokens) for row in rows if row.contender == name), key=sum)
        lines.append([CONTENDERS[name].label, *(f"{size / report.MIB:.1f}" for size in (*sizes, sum(sizes)))])
    return report.table(["sent by a rank in a step (MiB)", "weights", "gradients", "tokens", "total"], lines)
