"""`step_in_backward`: updates each unit while backward goes on, and frees its gradients at once.

Gradient shards then exist for a few units at a time. The invariant is that nothing uses a weight after its update, in
the same step: DDP would show the old values there, so such a use raises. For example, when backward leaves block 3,
the reduce of block 4 has had time to finish. So block 4 is updated, and its gradients are set to None.
"""

import zlib
from collections.abc import Callable, Iterable

import torch
from torch import Tensor

from ..comm import sync_points
from ..guard.failures import Health
from .bucket import Bucket
from .param import used_after_update
from .unit import Unit


class EarlyStep:
    """It lasts for one call of an optimizer's closure."""

    def __init__(self, update: Callable[[list[Tensor]], None]) -> None:
        self._update = update
        self._updated: set[Bucket] = set()

    def step(self, unit: Unit) -> None:
        """Update the unit if every rank is done with it. Where ranks differ, it waits for the ordinary step."""
        mesh, have_gradients = unit.mesh, unit.have_gradients()
        subject = f"{unit.name} #{unit.number}:{zlib.crc32(bytes(have_gradients)):x}"
        if not mesh.schedule.try_sync(sync_points.EARLY_STEP.of(subject)):
            return
        with mesh.backend.on_engine_stream(), mesh.failures.committed:
            unit.wait_for_reduce()  # The sync point may have served another reduce of this unit.
            unit.publish(have_gradients)
            unit.average()
            unit.wait()
            mesh.failures.worsen(Health.HALF_WRITTEN)
            with torch.no_grad():
                self._update([param.tensor for param in unit.params if param.tensor.grad is not None])
            for flat in unit.flats:
                flat.clear_gradients()
        self._updated.add(unit)
        for param in unit.params:
            param.is_updated = param.tensor.requires_grad

    def refuse_updated(self, buckets: Iterable[Bucket]) -> None:
        for bucket in buckets:
            if bucket in self._updated:
                raise used_after_update(bucket.name)

    def end(self) -> None:
        for bucket in self._updated:
            for param in bucket.params:
                param.is_updated = False
