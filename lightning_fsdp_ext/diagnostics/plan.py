"""The answer of the `plan` command: a run's peak, whether it fits, and the options that would make it fit.

Every peak is measured, by running the script again with those options. For example, a run that peaks at 90 GiB is tried
with each option alone. If none brings it under 80, they are tried together, starting with those that saved most.
"""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from .memory import spelled
from .rehearsal import Outcome
from .report import size

# Runs the script with these arguments in place of its strategy's own, for a GPU with this memory.
Rehearse = Callable[[dict[str, Any], int | None], Outcome]

_LEFT_OUT_ON_GPU = (
    "The peak counts tensors, as torch.cuda.max_memory_allocated() does. It leaves out CUDA's context, NCCL's buffers, "
    "fragmentation, and any later batch that is larger."
)
_LEFT_OUT_ON_CPU = (
    "No GPU was used, so the peak counts the tensors of the CPU's kernels. It leaves out CUDA's context, NCCL's "
    "buffers, fragmentation, kernels' workspaces, what torch.compile saves, tensors that the script itself moves to "
    "the GPU before training, and any later batch that is larger. Attention, dropout and autocast save other tensors "
    "on a GPU. The host's figure for the start includes the shards."
)


class ScriptError(Exception):
    """The script cannot run as one rank of many."""


class Option(NamedTuple):
    arguments: dict[str, Any]
    peak_bytes: int | None  # None if the run has failed
    fits: bool = False
    failure: str | None = None


@dataclass
class Plan:
    ranks: int
    outcome: Outcome
    memory: int | None
    options: list[Option] = field(default_factory=list)

    @property
    def fits(self) -> bool | None:
        """None if no size was given, or the run failed on a GPU that is smaller than that."""
        if self.memory is None:
            return None
        if self.outcome.ran_out_of_memory:
            return False if self.memory <= (self.outcome.capacity or 0) else None
        return self.outcome.peak_bytes <= self.memory

    @property
    def notes(self) -> list[str]:
        return [*self.outcome.notes, _LEFT_OUT_ON_CPU if self.outcome.device == "cpu" else _LEFT_OUT_ON_GPU]

    def as_json(self) -> dict[str, Any]:
        outcome = self.outcome
        return {
            "ranks": self.ranks,
            "nodes": outcome.nodes,
            "device": outcome.device,
            "steps": outcome.steps,
            "peak_bytes": outcome.peak_bytes,
            "ran_out_of_memory": outcome.ran_out_of_memory,
            "breakdown": outcome.peak._asdict(),
            "host_bytes": {"start": outcome.host_bytes_at_start, "save": outcome.host_bytes_for_save},
            "traffic_bytes": outcome.traffic._asdict(),
            "memory_bytes": self.memory,
            "fits": self.fits,
            "options": [option._asdict() for option in self.options],
            "notes": self.notes,
        }

    def as_text(self) -> str:
        outcome = self.outcome
        traffic = outcome.traffic
        peak = size(outcome.peak_bytes)
        if outcome.ran_out_of_memory:
            peak = f"more than {peak}, where this GPU ran out of memory"
        lines = [
            f"Rank 0 of {self.ranks}, with {self.ranks // outcome.nodes} on each node, measured on {outcome.device}",
            f"Peak on one GPU: {peak}",
            *outcome.peak.lines(),
            f"Host memory: {size(outcome.host_bytes_at_start)} for each rank to start, and "
            f"{size(outcome.host_bytes_for_save)} more on rank 0 for a save",
            f"Traffic of a step: {size(traffic.gathered)} gathered, {size(traffic.reduced)} reduced",
        ]
        return "\n".join([*lines, *self._verdict(), "", *self.notes])

    def _verdict(self) -> list[str]:
        if self.memory is None:
            return []
        memory = size(self.memory)
        if self.fits:
            return ["", f"It fits in {memory}, with {size(self.memory - self.outcome.peak_bytes)} to spare."]
        if self.fits is None:
            hint = "For an estimate from the CPU, set CUDA_VISIBLE_DEVICES to the empty string."
            return ["", f"This GPU is too small to tell whether it fits in {memory}. {hint}"]
        lines = ["", f"It does not fit in {memory}."]
        fitting = [_line(option) for option in self.options if option.fits]
        others = [_line(option) for option in self.options if not option.fits]
        if fitting:
            lines += ["It fits with any one line of these arguments for FSDPExtStrategy:", *fitting]
        else:
            lines.append("No option makes it fit. Use a smaller batch with more accumulation, or more ranks.")
        if others:
            lines += ["These are not enough:", *others]
        return lines


def _line(option: Option) -> str:
    result = option.failure if option.peak_bytes is None else f"peak {size(option.peak_bytes)}"
    return f"  {spelled(option.arguments)}: {result}"


def make_plan(ranks: int, memory: int | None, rehearse: Rehearse) -> Plan:
    outcome = rehearse({}, memory)
    if memory is None and outcome.ran_out_of_memory:
        memory = outcome.capacity
    plan = Plan(ranks, outcome, memory)
    if memory is not None and plan.fits is False:
        plan.options = _options(outcome.remedies, memory, rehearse)
    return plan


def _options(remedies: list[dict[str, Any]], memory: int, rehearse: Rehearse) -> list[Option]:
    refused = []

    def attempt(arguments: dict[str, Any]) -> Option:
        try:
            outcome = rehearse(arguments, memory)
        except ScriptError as error:
            refused.append(arguments)
            return Option(arguments, None, failure=str(error))
        if outcome.ran_out_of_memory:
            return Option(arguments, None, failure="ran out of memory on this GPU")
        return Option(arguments, outcome.peak_bytes, fits=outcome.peak_bytes <= memory)

    options = [attempt(arguments) for arguments in remedies]
    usable = [option for option in options if option.arguments not in refused]
    if any(option.fits for option in options) or not usable:
        return options
    best, *others = sorted(usable, key=lambda option: option.peak_bytes or float("inf"))
    together = best.arguments
    for other in others:
        options.append(attempt({**together, **other.arguments}))
        if options[-1].fits:
            break
        if options[-1].arguments not in refused:
            together = options[-1].arguments
    return options
