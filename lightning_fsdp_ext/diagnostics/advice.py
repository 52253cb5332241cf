"""What the strategy says once steps have run: the gather budget that it chose, and whether the network is too slow.

Timing a step must not make the host wait for the GPU. So waits are timed with events, which are read a step later.
For example, steps 3 to 5 are timed, and step 7 compares the ranks' results. If every rank has waited for over a third
of that time, the strategy says so once. Otherwise it looks again 200 steps later.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch

from lightning_fsdp_ext.engine import ShardedModel, backend_of, sync_points

from .report import expert_traffic, size

_WARM_UP_STEPS = 3  # These learn the order of the units and choose the budget, so they are not typical.
_MEASURED_STEPS = 3
_PERIOD_STEPS = 200
_TOLERATED_SHARE = 1 / 3  # of the time, spent waiting for communication


class Stopwatch:
    """Times the waits for communication, with events on the stream that waits."""

    def __init__(self, device: torch.device) -> None:
        self._device = device
        self._waits: list[tuple[Any, Any]] = []
        self._start = self._now()
        self._end = self._start

    @contextmanager
    def waiting(self) -> Iterator[None]:
        start = self._now()
        yield
        self._waits.append((start, self._now()))

    def stop(self) -> None:
        self._end = self._now()

    def share(self) -> float:
        """The fraction of the time that was spent waiting. 0 if the device has not reached every event yet."""
        spans = [(self._start, self._end), *self._waits]
        if not all(end.query() for _, end in spans):
            return 0
        total, *waits = (start.elapsed_time(end) for start, end in spans)
        return sum(waits) / total if total else 0

    def _now(self) -> Any:
        return backend_of(self._device).mark(timing=True)


class Adviser:
    """Gives each piece of advice once."""

    def __init__(self) -> None:
        self._told_budget = False
        self._told_waiting = False
        self._told_tokens = False
        self._accumulates = False  # whether the run has been seen to accumulate gradients
        self._step = -1  # the optimizer step of the batch before
        self._watch: Stopwatch | None = None

    def in_batch(self, model: ShardedModel) -> Iterator[str]:
        """All ranks call this as a batch starts."""
        budget = model.budget
        self._accumulates |= not model.reducer.ends_window
        if budget and budget.is_measured and not self._told_budget:
            self._told_budget = True
            yield _budget(model)
        if model.settings.expert_parallel and model.trains and model.steps and not self._told_tokens:
            self._told_tokens = True
            yield from _tokens(model)
        if self._told_waiting or model.world.size == 1 or model.steps == self._step:
            return
        self._step = model.steps
        step_in_period = (model.steps - _WARM_UP_STEPS) % _PERIOD_STEPS
        if step_in_period == 0:
            self._watch = Stopwatch(model.mesh.device)
            _time_waits(model, self._watch)
        elif self._watch and step_in_period == _MEASURED_STEPS:
            self._watch.stop()
            _time_waits(model, None)
        elif self._watch and step_in_period > _MEASURED_STEPS:
            # Ranks also wait for the slowest among them. That rank waits only for the network, so the minimum counts.
            own_percent = int(100 * self._watch.share())
            spread = model.mesh.schedule.try_sync(sync_points.WAITING_TIMES, own_percent)
            percent = spread.least if spread else 0
            self._watch = None
            if percent > 100 * _TOLERATED_SHARE:
                self._told_waiting = True
                remedy = _remedy(model, self._accumulates)
                yield f"fsdp_ext: the ranks wait for communication {percent}% of the time. {remedy}"

    def stop(self, model: ShardedModel) -> None:
        self._watch = None
        self._step = -1
        _time_waits(model, None)


def _time_waits(model: ShardedModel, watch: Stopwatch | None) -> None:
    for transport in model.mesh.transports:
        transport.timer = watch.waiting if watch else None


def _budget(model: ShardedModel) -> str:
    kept = model.runtime.keep.in_budget
    units = model.runtime.routine_units
    kept_bytes = sum(unit.gathered_bytes for unit in kept)
    text = f"fsdp_ext: gather_budget='auto' keeps {len(kept)} of {len(units)} units gathered, in {size(kept_bytes)}."
    chose_local_accumulation = model.reducer.accumulates_locally and not model.settings.accumulate_locally
    if chose_local_accumulation and model.trains:
        text += " There is enough free memory to accumulate gradients locally too."
    return text


def _tokens(model: ShardedModel) -> Iterator[str]:
    layers = [layer for layer in expert_traffic(model) if layer.latest]
    if not layers:
        return
    tokens = sum(layer.latest for layer in layers)
    weights = sum(layer.weights for layer in layers)
    text = (
        f"fsdp_ext: expert_parallel sent {size(tokens)} of tokens for a batch, in place of {size(weights)} of weights."
    )
    yield text if tokens < weights else f"{text} With batches of this size, the run sends less without it."


def _remedy(model: ShardedModel, accumulates: bool) -> str:
    """The options that this run does not use yet, and that would reduce its communication."""
    settings = model.settings
    remedies = []
    if settings.gather_budget != "auto" and len(model.runtime.keep.in_budget) < len(model.runtime.routine_units):
        remedies.append("gather_budget='auto' gathers less often, if memory is to spare")
    if settings.node_size and 1 < settings.node_size < model.mesh.shard_group.size:
        remedies.append("sharding_strategy='HYBRID_SHARD' keeps gathers inside a node")
    if accumulates and not (settings.replicate or model.reducer.accumulates_locally):
        remedies.append("accumulation='local' reduces once for each window")
    flats = [flat for bucket in model.runtime.buckets for flat in bucket.flats]
    if not settings.replicate and all(flat.dtypes.compute.itemsize > torch.bfloat16.itemsize for flat in flats):
        remedies.append("precision='bf16-mixed' sends half the bytes")
    if not remedies:
        return "A larger batch, or accumulate_grad_batches, computes more for the same traffic."
    return "; ".join(remedies) + "."
