"""What the strategy says once steps have run: the budget that it chose, and whether the ranks wait for the wire."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch

from lightning_fsdp_ext.engine import ShardedModel, backend_of

from .report import size

_FIRST, _MEASURED, _PERIOD = 3, 3, 200  # steps. The first ones learn the order, and choose the budget
_SHARE = 1 / 3


class Stopwatch:
    """Times waits with events on the stream that waits. They are read a step later, when the device has passed them."""

    def __init__(self, device: torch.device) -> None:
        self._device = device
        self._waits: list[tuple[Any, Any]] = []
        self._start = self._end = self._now()

    @contextmanager
    def waiting(self) -> Iterator[None]:
        start = self._now()
        yield
        self._waits.append((start, self._now()))

    def stop(self) -> None:
        self._end = self._now()

    def share(self) -> float:
        spans = [(self._start, self._end), *self._waits]
        if not all(end.query() for _, end in spans):
            return 0
        total, *waits = (start.elapsed_time(end) for start, end in spans)
        return sum(waits) / total if total else 0

    def _now(self) -> Any:
        return backend_of(self._device).mark(timing=True)


class Adviser:
    """It says each thing once."""

    def __init__(self) -> None:
        self._told_budget = self._told_waiting = self._accumulates = False
        self._step = -1
        self._watch: Stopwatch | None = None

    def in_batch(self, model: ShardedModel) -> Iterator[str]:
        """All ranks call this as a batch starts."""
        budget = model.forward.budget
        self._accumulates |= not model.reducer.ends_window
        if budget and budget.is_measured and not self._told_budget:
            self._told_budget = True
            yield _budget(model)
        if self._told_waiting or model.world.size == 1 or model.steps == self._step:
            return
        self._step = model.steps
        if (turn := (model.steps - _FIRST) % _PERIOD) == 0:
            self._watch = Stopwatch(model.mesh.device)
            _time_waits(model, self._watch)
        elif self._watch and turn == _MEASURED:
            self._watch.stop()
            _time_waits(model, None)
        elif self._watch and turn > _MEASURED:
            # Ranks also wait for the slowest among them, but that one waits only for the wire.
            percent = model.mesh.schedule.try_minimum("a look at the waits", int(100 * self._watch.share())) or 0
            self._watch = None
            if percent > 100 * _SHARE:
                self._told_waiting, remedy = True, _remedy(model, self._accumulates)
                yield f"fsdp_ext: the ranks wait for communication {percent}% of the time. {remedy}"

    def stop(self, model: ShardedModel) -> None:
        self._watch, self._step = None, -1
        _time_waits(model, None)


def _time_waits(model: ShardedModel, watch: Stopwatch | None) -> None:
    for transport in filter(None, (model.mesh.shard_group, model.mesh.replicate_group, model.mesh.world_group)):
        transport.timer = watch.waiting if watch else None


def _budget(model: ShardedModel) -> str:
    kept, units = model.residency.in_budget, model.residency.units
    text = f"fsdp_ext: gather_budget='auto' keeps {len(kept)} of {len(units)} units gathered"
    text += f", in {size(sum(unit.gathered_bytes for unit in kept))}."
    is_extra = model.reducer.accumulates_locally and not model.settings.accumulate_locally
    return text + " There is room to accumulate gradients locally too." * (is_extra and model.trains)


def _remedy(model: ShardedModel, accumulates: bool) -> str:
    settings, mesh = model.settings, model.mesh
    flats = [flat for bucket in model.parts.buckets for flat in bucket.flats]
    remedies = {
        "gather_budget='auto' gathers less often, if memory is to spare": (
            settings.gather_budget != "auto" and len(model.residency.in_budget) < len(model.residency.units)
        ),
        "sharding_strategy='HYBRID_SHARD' keeps gathers inside a node": (
            1 < (settings.node_size or mesh.shard_group.size) < mesh.shard_group.size
        ),
        "accumulation='local' reduces once for each window": (
            accumulates and not (settings.replicate or model.reducer.accumulates_locally)
        ),
        "precision='bf16-mixed' sends half the bytes": (
            not settings.replicate and all(flat.dtypes.compute.itemsize > 2 for flat in flats)
        ),
    }
    helpful = [remedy for remedy, applies in remedies.items() if applies]
    return (
        "; ".join(helpful or ["A larger batch, or accumulate_grad_batches, computes more for the same traffic"]) + "."
    )
