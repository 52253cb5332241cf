"""Updates each unit while backward goes on, as soon as its gradients are reduced."""

import zlib
from collections.abc import Callable, Iterable
from functools import partial

import torch
from torch import Tensor

from ..errors import Unsupported
from ..tensor.owner import Owner
from ..tensor.sharded import owner_of
from .bucket import Bucket
from .sharded_bucket import ShardedBucket


class EarlyStep:
    """`step_in_backward`, which also frees those gradients. It lasts for one call of an optimizer's closure."""

    def __init__(self, update: Callable[[list[Tensor]], None]) -> None:
        self._update = update
        self._updated: set[Bucket] = set()
        self._guarded: list[Owner] = []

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
        for owner in self._guarded:
            owner.on_use = None

    def _after_update(self, bucket: ShardedBucket) -> None:
        for each in bucket.gradients:
            each.drop()
        self._updated.add(bucket)
        for slot in bucket.slots:
            if slot.param.requires_grad and (owner := owner_of(slot.param)):
                owner.on_use = partial(self._refuse, slot.name)
                self._guarded.append(owner)

    def _refuse(self, name: str) -> None:
        raise Unsupported(
            f"step_in_backward has updated {name}, but the step uses it again, in a hook, a second backward or a "
            "reentrant checkpoint. Use one backward with use_reentrant=False, or turn step_in_backward off."
        )
