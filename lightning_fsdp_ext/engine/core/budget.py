"""`gather_budget="auto"`: spends the device's free memory on sending less.

The memory goes to weights that stay gathered. Where all do, the rest goes to whole gradients inside accumulation
windows. The budget is the least that any rank could have spared at its fullest moment so far, so it only ever shrinks.

For example, a GPU of 80 GiB peaks at 50 in the first steps. After a margin of 8, the budget is 22. If a longer batch
then takes 60, that rank reshards 10 GiB of units in the middle of its forward, and the others follow at the next batch.

Where blocks recompute as needed, `planner.py` also asks the budget to leave room for their activations.
"""

import time
import weakref

import torch

from ..comm import sync_points
from ..compat.device import backend_of
from ..state import HELD
from .backward import Reducer
from .runtime import Runtime
from .unit import Unit

_MARGIN = 0.1  # of the memory, for fragmentation and for what is allocated between two looks
# Seconds between looks. On a GPU, a few layers can fill the memory in that time.
_GPU_INTERVAL = 0.002
_CPU_INTERVAL = 0.1


class SpareMemory:
    """The most that this rank could have kept at its fullest moment so far. It never waits for the device."""

    def __init__(self, device: torch.device, node_size: int) -> None:
        self.nbytes = 2**60
        self._backend = backend_of(device)
        self._node_size = node_size
        self._capacity = 0
        self._last_peak = 0
        self._last_kept = 0
        self._backend.reset_peak()  # An earlier run may have filled the GPU.

    def measure_capacity(self) -> None:
        """Other processes and NCCL take their share of a GPU at any time."""
        self._capacity = int((1 - _MARGIN) * self._backend.capacity())

    def look(self, kept: int) -> None:
        """`kept` is what the budget takes now."""
        spare = self._spare_on_gpu(kept) if self._backend.counts_memory else self._spare_on_host(kept)
        self.nbytes = max(0, min(self.nbytes, spare))

    def leave_room(self, kept: int, needed: int) -> None:
        """Memory is about to grow by `needed` bytes."""
        if self._backend.counts_memory:
            spare = self._capacity - self._backend.usage().current + kept
        else:
            spare = self._spare_on_host(kept)
        self.nbytes = max(0, min(self.nbytes, spare - needed))

    def _spare_on_gpu(self, kept: int) -> int:
        used = self._backend.usage()
        spare = self._capacity - used.current + kept
        if used.peak != self._last_peak:  # The peak came between the last look and this one.
            spare = min(spare, self._capacity - used.peak + max(kept, self._last_kept))
        self._last_peak = used.peak
        self._last_kept = kept
        return spare

    def _spare_on_host(self, kept: int) -> int:
        free_on_node = int(self._backend.free_bytes() - _MARGIN * self._backend.capacity())
        return free_on_node // self._node_size + kept


class AutoBudget:
    def __init__(self, runtime: Runtime, reducer: Reducer, node_size: int) -> None:
        self.is_measured = False
        # Local accumulation sums in another order, so with it the last bits depend on free memory and on the step.
        # And a rank cannot give whole gradients back when a long batch needs their memory for its activations.
        self.may_hold_gradients = runtime.planner is None
        self._runtime = runtime
        self._reducer = reducer
        self._spare = SpareMemory(runtime.mesh.device, node_size)
        self._weight_bytes = sum(unit.gathered_bytes for unit in runtime.routine_units)
        self._gradient_bytes = {unit: _whole_gradient_bytes(unit) for unit in runtime.reduced_units}
        self._interval = _GPU_INTERVAL if runtime.mesh.backend.is_gpu else _CPU_INTERVAL
        self._budget = 0
        self._time_of_look = 0.0
        if runtime.planner:
            runtime.planner.budget = weakref.ref(self)

    def before_batch(self, is_measured: bool) -> None:
        """Take the budget that suits all ranks. `is_measured` says that a whole step has shown its needs."""
        self._spare.measure_capacity()
        self._look()
        if is_measured:
            offer = self._spare.nbytes
        elif torch.is_grad_enabled():
            offer = 0
        else:
            offer = self._spare.nbytes // 2  # An evaluation saves no activations, so half is safe.
        spread = self._runtime.mesh.schedule.try_sync(sync_points.GATHER_BUDGET, offer)
        if spread is None:
            return
        self.is_measured = is_measured
        gradients_fit = spread.least >= self._weight_bytes + sum(self._gradient_bytes.values())
        holds_gradients = self.may_hold_gradients and gradients_fit
        self._reducer.accumulates_locally = self._runtime.settings.accumulate_locally or holds_gradients
        self._set(spread.least)

    def in_forward(self) -> None:
        """A batch may be larger than any before. This rank may shrink its budget alone, since the others serve it."""
        if time.monotonic() - self._time_of_look > self._interval:
            self._look()
            self._set(min(self._budget, self._spare.nbytes))

    def leave_room(self, needed: int) -> None:
        """Shrink this rank's budget until `needed` more bytes would fit."""
        self._spare.leave_room(self._kept_bytes(), needed)
        self._set(min(self._budget, self._spare.nbytes))

    def _look(self) -> None:
        self._spare.look(self._kept_bytes())
        self._time_of_look = time.monotonic()

    def _kept_bytes(self) -> int:
        kept = sum(unit.present_bytes for unit in self._runtime.keep.in_budget)
        if not self._runtime.settings.accumulate_locally:
            kept += sum(nbytes for unit, nbytes in self._gradient_bytes.items() if unit.state is HELD)
        return kept

    def _set(self, budget: int) -> None:
        budget = min(budget, self._weight_bytes)
        if budget != self._budget:
            self._budget = budget
            self._runtime.keep.set_budget(budget)


def _whole_gradient_bytes(unit: Unit) -> int:
    return sum(flat.layout.size * flat.dtypes.reduce.itemsize for flat in unit.flats if flat.is_trainable)
