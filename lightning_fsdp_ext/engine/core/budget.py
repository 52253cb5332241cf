"""`gather_budget="auto"`: spends the device's spare memory on sending less.

It goes to weights that stay gathered. Where all do, the rest goes to whole gradients inside accumulation windows.
"""

import time

import torch

from ..compat.device import backend_of
from ..state import HELD
from .backward import Reducer
from .sharded_bucket import ShardedBucket

_MARGIN = 0.1  # of the memory, for fragmentation and for what comes between two looks
_GPU_INTERVAL, _CPU_INTERVAL = 0.002, 0.1  # seconds between looks, in which a few layers can fill the memory


class Room:
    """The most that this rank could have kept at the fullest moment so far. The host knows it without the device."""

    def __init__(self, device: torch.device, node_size: int) -> None:
        self.spare = 2**60
        self._backend = backend_of(device)
        self._node_size = node_size
        self._peak = self._kept = self._capacity = 0
        self._backend.reset_peak()  # an earlier run may have filled the GPU

    def measure_card(self) -> None:
        """Other processes and NCCL take their share of it at any time."""
        self._capacity = int((1 - _MARGIN) * self._backend.capacity())

    def look(self, kept: int) -> None:
        if self._backend.is_gpu:
            used = self._backend.usage()
            spare = self._capacity - used.current + kept
            if used.peak != self._peak:  # it came between the last look and this one
                spare = min(spare, self._capacity - used.peak + max(kept, self._kept))
            self._peak, self._kept = used.peak, kept
        else:
            spare = int(self._backend.free_bytes() - _MARGIN * self._backend.capacity()) // self._node_size + kept
        self.spare = max(0, min(self.spare, spare))


class AutoBudget:
    def __init__(self, reducer: Reducer, node_size: int) -> None:
        self.is_measured = False
        # Local accumulation sums in another order, so with it the last bits depend on free memory and on the step.
        self.may_hold_gradients = True
        self._reducer, self._residency = reducer, reducer.residency
        self._room = Room(reducer.mesh.device, node_size)
        self._always_local = reducer.accumulates_locally
        self._buckets = {b: _whole_gradient_bytes(b) for b in reducer.buckets if isinstance(b, ShardedBucket)}
        self._weights = sum(unit.gathered_bytes for unit in self._residency.units)
        self._interval = _GPU_INTERVAL if reducer.mesh.backend.is_gpu else _CPU_INTERVAL
        self._budget, self._looked = 0, 0.0

    def before_batch(self, is_measured: bool) -> None:
        """Take the budget that suits all ranks. Until the needs of a batch are known, only evaluation takes some."""
        self._room.measure_card()
        self._look()
        own = self._room.spare if is_measured else 0 if torch.is_grad_enabled() else self._room.spare // 2
        if (least := self._reducer.mesh.schedule.try_minimum("the choice of a gather budget", own)) is not None:
            self.is_measured = is_measured
            gradients_fit = least >= self._weights + sum(self._buckets.values())
            self._reducer.accumulates_locally = self._always_local or (self.may_hold_gradients and gradients_fit)
            self._set(least)

    def in_forward(self) -> None:
        """A batch may be larger than any before. This rank gives room back at once, and the others next time."""
        if time.monotonic() - self._looked > self._interval:
            self._look()
            self._set(min(self._budget, self._room.spare))

    def _look(self) -> None:
        kept = sum(unit.present_bytes for unit in self._residency.in_budget)
        if not self._always_local:
            kept += sum(nbytes for bucket, nbytes in self._buckets.items() if bucket.sync.state is HELD)
        self._room.look(kept)
        self._looked = time.monotonic()

    def _set(self, budget: int) -> None:
        if (budget := min(budget, self._weights)) != self._budget:
            self._budget = budget
            self._residency.set_budget(budget)


def _whole_gradient_bytes(bucket: ShardedBucket) -> int:
    return sum(flat.layout.size * flat.dtypes.reduce.itemsize for flat in bucket.flats if flat.is_trainable)
