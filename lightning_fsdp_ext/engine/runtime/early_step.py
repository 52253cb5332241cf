"""Updates each unit while backward goes on, as soon as its gradients are reduced."""

import zlib
from collections.abc import Callable, Iterable
from functools import partial

import torch
from torch import Tensor

from ..params.bucket import Bucket
from ..params.sharded_bucket import ShardedBucket
from ..tensor.origin import Origin
from ..tensor.sharded import origin_of


class EarlyStep:
    """`step_in_backward`, which also frees those gradients. It lasts for one call of an optimizer's closure."""

    is_armed = True
    is_refused = False
    _ERROR = (
        "step_in_backward has updated {}, but the step uses it again, in a hook, a second backward or a reentrant "
        "checkpoint. Use one backward with use_reentrant=False, or turn step_in_backward off."
    )

    def __init__(self, update: Callable[[list[Tensor]], None]) -> None:
        self._update = update
        self._updated: set[Bucket] = set()
        self._guarded: list[Origin] = []

    def step(self, bucket: ShardedBucket) -> None:
        """Only if every rank is done with it. Where ranks differ, it waits for the ordinary step."""
        mesh, present = bucket.mesh, bucket.present()
        if mesh.schedule.try_rendezvous(f"the update of {bucket.name} #{bucket.number}:{zlib.crc32(bytes(present)):x}"):
            with mesh.backend.on_engine_stream(), mesh.schedule.committed:
                bucket.wait_for_reduce()  # it may have served another since
                bucket.publish(iter(present))
                bucket.average()
                bucket.sync.wait()
                mesh.writes.is_torn = True
                with torch.no_grad():
                    self._update([slot.param for slot in bucket.slots if slot.param.grad is not None])
                self._after_update(bucket)

    def refuse_updated(self, buckets: Iterable[Bucket]) -> None:
        if bucket := next(filter(self._updated.__contains__, buckets), None):
            self._refuse(bucket.name)

    def end(self) -> None:
        for origin in self._guarded:
            origin.on_use = None

    def _after_update(self, bucket: ShardedBucket) -> None:
        for each in bucket.gradients:
            each.drop()
        self._guard(bucket)

    def _guard(self, bucket: ShardedBucket) -> None:
        self._updated.add(bucket)
        for slot in bucket.slots:
            if slot.param.requires_grad and (origin := origin_of(slot.param)):
                origin.on_use = partial(self._refuse, slot.name)
                self._guarded.append(origin)

    def _refuse(self, name: str) -> None:
        raise RuntimeError(self._ERROR.format(name))


class HostStep(EarlyStep):
    """The host's update of offloaded shards, which nobody asked for: it keeps gradients, and takes no chances."""

    is_armed = False  # until the Trainer's own backward, which is the closure's last
    _ERROR = (
        "Under cpu_offload, {} was updated while backward went on, but this step uses it again, as the first did "
        "not. Define on_after_backward in the module or a callback, which makes the update wait for backward."
    )

    def step(self, bucket: ShardedBucket) -> None:
        if not bucket.promised:
            super().step(bucket)

    def _after_update(self, bucket: ShardedBucket) -> None:
        self._guard(bucket)


class Rehearsal(HostStep):
    """A run's first step updates nothing early. It finds out whether any weight would be used after its update."""

    def step(self, bucket: ShardedBucket) -> None:
        if not bucket.promised:
            self._guard(bucket)

    def _refuse(self, name: str) -> None:
        self.is_refused = True
