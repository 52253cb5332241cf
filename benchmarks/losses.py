"""The check that the contenders did the same training, without which their figures mean nothing."""

import math

from benchmarks.contenders import CONTENDERS
from benchmarks.measure import Run
from benchmarks.workloads import Precision

# Room for sums taken in another order, and no more.
TOLERANCES = {"32-true": 1e-4, "bf16-mixed": 1e-2}


class LossMismatch(Exception):
    pass


def check_losses(runs: list[Run], default: Precision = "32-true") -> list[list[str]]:
    """Compares every step on every rank, among contenders of one precision and lossiness. Returns those groups."""
    groups: dict[tuple[str, str | None], list[Run]] = {}
    for run in runs:
        if not all(map(math.isfinite, run.losses)):
            raise LossMismatch(f"{run.contender} has a loss that is not finite on rank {run.rank}: {run.losses}")
        contender = CONTENDERS[run.contender]
        precision = contender.precision or default
        group = groups.setdefault((precision, contender.lossy), [])
        group.append(run)
        reference = next(other for other in group if other.rank == run.rank)
        for step, (loss, expected) in enumerate(zip(run.losses, reference.losses, strict=True)):
            if not math.isclose(loss, expected, rel_tol=TOLERANCES[precision]):
                raise LossMismatch(
                    f"losses differ at step {step} on rank {run.rank}: "
                    f"{run.contender} has {loss:.6f} and {reference.contender} has {expected:.6f}"
                )
    return [list(dict.fromkeys(run.contender for run in group)) for group in groups.values()]
