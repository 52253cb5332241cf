"""`step_in_backward`: updates each unit as soon as its gradients are reduced, and frees them."""

import zlib
from collections.abc import Callable, Iterable

import torch
from torch import Tensor

from ..params.bucket import Bucket
from ..params.sharded_bucket import ShardedBucket


class EarlyStep:
    """Lasts for one call of an optimizer's closure."""

    def __init__(self, update: Callable[[list[Tensor]], None]) -> None:
        self.ready: ShardedBucket | None = None  # its reduce has started, and this rank has no more for it
        self._update = update
        self._updated: set[Bucket] = set()

    def step(self, bucket: ShardedBucket) -> None:
        """Only if every rank is done with it. Where ranks differ, it waits for the ordinary step."""
        mesh, present = bucket.mesh, bucket.present()
        if mesh.schedule.try_rendezvous(f"the update of {bucket.name} #{bucket.number}:{zlib.crc32(bytes(present)):x}"):
            bucket.wait_for_reduce()  # it may have served another since
            bucket.publish(iter(present))
            bucket.average()
            if mesh.replicas:
                mesh.replicas.wait()
            with torch.no_grad():
                self._update([slot.param for slot in bucket.slots if slot.param.grad is not None])
            for each in bucket.gradients:
                each.drop()
            self._updated.add(bucket)

    def refuse_updated(self, buckets: Iterable[Bucket]) -> None:
        if bucket := next(filter(self._updated.__contains__, buckets), None):
            raise RuntimeError(
                f"step_in_backward has updated {bucket.name}, but the step uses it again, in a second backward or a "
                "reentrant checkpoint. Use one backward with use_reentrant=False, or turn step_in_backward off."
            )
