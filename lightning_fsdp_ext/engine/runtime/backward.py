"""Follows a backward pass: collects gradients, starts each reduce as early as it can, and publishes `.grad`.

Autograd delivers every gradient, however the weight was used, to the parameter's accumulation node. A hook there takes
it. So tensor hooks see this rank's whole gradient, and `torch.autograd.grad` reduces nothing.
"""

import weakref
import zlib
from collections.abc import Callable, Hashable, Iterable, Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.autograd.graph import get_gradient_edge
from torch.utils.hooks import RemovableHandle

from ..comm.world import World
from ..params.bucket import Bucket, ReplicatedBucket
from ..params.flat import Slot
from ..params.sharded import ShardedBucket
from ..params.unit import Unit
from ..settings import Settings
from ..torch_compat import backward_id, backward_will_run, call_after_backward, in_backward, post_accumulate_hooks
from .residency import Residency

_EQUAL_COUNTS = "Every rank must call backward the same number of times; on a rank with nothing to learn, use loss * 0."


class Backward:
    """No state here is thread-local, since CUDA runs backward on another thread."""

    def __init__(self, buckets: list[Bucket], residency: Residency, world: World, settings: Settings) -> None:
        self.buckets = buckets
        self.residency = residency
        self.sync = True  # False for the micro-batches before an accumulation window's last
        self.update: Callable[[list[Tensor]], None] | None = None  # steps parameters, under step_in_backward
        self.new_step = False  # no unit was needed since the step began
        self._may_linger = False
        self._sharded = [bucket for bucket in buckets if isinstance(bucket, ShardedBucket)]
        self._world = world
        self._local = settings.accumulate_locally
        self._gradients = {s: each for b in self._sharded for each in b.gradients for s in each.flat.slots}
        self._callback: Callable[[], object] = lambda: None  # alive for as long as the outermost backward is
        self._open = False
        self._awaited: dict[Bucket, set[Slot]] = {}
        self._last: Bucket | None = None
        self._reducing: ShardedBucket | None = None
        self._finished: list[ShardedBucket] = []  # reduced, and this rank has no more for them
        self._updated: set[ShardedBucket] = set()
        self._task = -1
        self._handles: list[RemovableHandle] = []
        for number, bucket in enumerate(self.buckets):
            for index, slot in enumerate(bucket.slots):
                self._listen(bucket, slot, partial(_on_gradient, weakref.ref(self), number, index))

    @property
    def is_open(self) -> bool:
        """Whether a backward that accumulates gradients is running."""
        return self._open and self._callback() is not None

    def detach(self) -> None:
        for handle in self._handles:
            handle.remove()

    def need(self, unit: Unit) -> None:
        backward = in_backward()
        if backward:
            self._begin()
        elif self.new_step:
            self.new_step = False
            self._free_cleared()
        self.residency.need(unit, backward, self._context(backward))

    def open(self) -> None:
        """Meet the other ranks before the first gradient is taken."""
        self._begin()
        if self._open:
            return
        cleared = _digest([slot.param.grad is None for slot in self._gradients])
        spread = self._world.schedule.rendezvous("the start of backward", cleared, remedy=_EQUAL_COUNTS)
        if spread.least != spread.greatest:
            raise RuntimeError("Some ranks cleared gradients that others kept. Call zero_grad() alike on all ranks.")
        self._open, self._last, self._reducing = True, None, None
        self._awaited.clear()
        self._finished.clear()
        for bucket in self.buckets:
            bucket.open()
        self.residency.before_backward(self._context(True))

    def _free_cleared(self) -> None:
        """Free the shards of gradients that were set to None, once no other rank can be about to read them."""
        every = (each for bucket in self._sharded for each in bucket.gradients)
        cleared = [each for each in every if each.shard is not None and each.are_cleared]
        name = f"freeing the gradients of {len(cleared)} flat buffers"
        if cleared and self._world.schedule.try_rendezvous(name):
            self.buckets[0].mesh.wait()
            for each in cleared:
                each.drop()

    @contextmanager
    def updating(self, update: Callable[[list[Tensor]], None]) -> Iterator[None]:
        """Around an optimizer's closure: step each unit as soon as its gradient is reduced."""
        self.update = update
        try:
            yield
        finally:
            self.update = None
            self._updated.clear()

    @contextmanager
    def lingering(self) -> Iterator[None]:
        """Around an optimizer's closure: leave the last reduce in flight, for the other units' update to overlap."""
        self._may_linger = True
        try:
            yield
        finally:
            self._may_linger = False

    def still_reducing(self) -> list[Tensor]:
        """The parameters whose gradients cannot be read without a wait."""
        last = self._reducing
        return [slot.param for slot in last.slots] if last and last.reducing.is_pending else []

    def refuse_updated(self, buckets: Iterable[Bucket]) -> None:
        if self._updated and (bucket := next(filter(self._updated.__contains__, buckets), None)):
            raise RuntimeError(
                f"step_in_backward has updated {bucket.name}, but the step uses it again, in a second backward or a "
                "reentrant checkpoint. Use one backward with use_reentrant=False, or turn step_in_backward off."
            )

    def add(self, bucket: ShardedBucket, grads: list[tuple[Slot, Tensor]]) -> None:
        """Take the gradients of one call's gathered weights. Other uses of those weights may have more to come."""
        self._turn_to(bucket)
        for_long = not self._reduces(bucket)
        for slot, grad in grads:
            self._gradients[slot].add(slot, grad, for_long)
        bucket.promised -= len(grads)
        if bucket.is_halfway:
            self._reduce(bucket)

    def arrived(self, bucket: Bucket, slot: Slot, grad: Tensor | None) -> None:
        """Autograd has no more for this parameter in the current graph."""
        if bucket is not self._last or not self.is_open:
            self._turn_to(bucket)
        if isinstance(bucket, ReplicatedBucket):
            bucket.holding = True
        elif post_accumulate_hooks(slot.param):
            raise RuntimeError(
                f"{slot.name} has a post-accumulate-grad hook, but a sharded parameter never accumulates this rank's "
                "own gradient. Use register_hook for that gradient, or on_after_backward for the averaged one."
            )
        elif grad is not None and slot.param.requires_grad:
            self._gradients[slot].add(slot, grad, not self._reduces(bucket))
        awaited = self._awaited[bucket]
        awaited.discard(slot)
        if not awaited:
            self._complete(bucket)

    def _listen(self, bucket: Bucket, slot: Slot, hook: Callable[..., Any]) -> None:
        param = slot.param
        if not (param.is_floating_point() or param.is_complex()):
            return
        trainable = param.requires_grad
        slot.node = get_gradient_edge(param.requires_grad_()).node  # a frozen parameter may be thawed later
        param.requires_grad_(trainable)
        # A sharded parameter's gradient is taken before autograd stores it, and a replicated one's is noted after.
        register = slot.node.register_prehook if isinstance(bucket, ShardedBucket) else slot.node.register_hook
        self._handles.append(register(hook))

    def _context(self, backward: bool) -> Hashable:
        return (self.sync,) if backward else torch.is_grad_enabled()

    def _begin(self) -> None:
        """Arrange for the end of the outermost backward. After an exception autograd drops the callback unused."""
        if self._callback() is None:
            callback = partial(self._end)
            self._callback, self._open = weakref.ref(callback), False
            self._task = backward_id()
            call_after_backward(callback)

    def _turn_to(self, bucket: Bucket) -> None:
        self.open()
        self.refuse_updated([bucket])
        # Unused parameters never arrive. Once backward moves on, their unit does not wait for them.
        for other, awaited in list(self._awaited.items()):
            if other is not bucket and isinstance(other, ShardedBucket) and not any(map(will_accumulate, awaited)):
                self._complete(other)
        if bucket not in self._awaited:
            self._awaited[bucket] = {slot for slot in bucket.slots if slot.param.requires_grad}
        self._last = bucket

    def _complete(self, bucket: Bucket) -> None:
        del self._awaited[bucket]
        self._last = None
        if not isinstance(bucket, ShardedBucket):
            self._reduce(bucket)
            return
        self.residency.after_gradients(bucket.flats[0], self._context(True))
        self._reduce(bucket)
        if self.update and self.sync:
            for earlier in self._finished:
                if earlier is not bucket:
                    self._update_early(earlier)
            # A nested backward, as in reentrant checkpointing, cannot tell whether the outer one has more to come.
            self._finished = [bucket] if backward_id() == self._task else []

    def _reduces(self, bucket: Bucket) -> bool:
        """Replicated gradients wait for the window's end, as under DDP: reducing them sooner frees nothing."""
        return self.sync or (isinstance(bucket, ShardedBucket) and not self._local)

    def _reduce(self, bucket: Bucket) -> None:
        request = bucket.reduce_request() if self._reduces(bucket) else None
        if request is None:
            return
        if isinstance(bucket, ShardedBucket):
            # The last reduce has had this unit's backward to overlap with, and its buffers make room for this one's.
            if self._reducing:
                self._reducing.wait_for_reduce()
            self._reducing = bucket
        self._world.schedule.launch(request, backward=True, context=self._context(True))

    def _update_early(self, bucket: ShardedBucket) -> None:
        """Step a unit that every rank is done with. Where ranks differ, it waits for the ordinary step."""
        if not self.update or bucket in self._awaited:
            return
        present = bucket.present()
        if self._world.schedule.try_rendezvous(f"the update of {bucket.name} #{bucket.number}:{_digest(present):x}"):
            bucket.wait_for_reduce()  # it may have served another since
            bucket.publish(iter(present))
            bucket.average()
            if bucket.mesh.replicas:
                bucket.mesh.replicas.wait()
            with torch.no_grad():
                self.update([slot.param for slot in bucket.slots if slot.param.grad is not None])
            bucket.drop()
            self._updated.add(bucket)

    def _end(self) -> None:
        try:
            self.residency.reshard_all()
            if self._open:
                self._close()
        finally:
            self._callback, self._open = lambda: None, False
            for bucket in self._sharded:
                bucket.promised = 0

    def _close(self) -> None:
        for bucket in reversed(self.buckets):
            self._reduce(bucket)
        present = [flag for bucket in self.buckets for flag in bucket.present()]
        spread = self._world.schedule.rendezvous("the end of backward", _digest(present), remedy=_EQUAL_COUNTS)
        anywhere = iter(present if spread.least == spread.greatest else self._world.control.all_reduce_max(present))
        mesh = self.buckets[0].mesh
        if mesh.replicas or not self._may_linger:
            mesh.wait()
        for bucket in self.buckets:
            bucket.publish(anywhere)
            bucket.unreduced &= not self._reduces(bucket)
            if bucket.unaveraged and self.sync:
                bucket.average()
            bucket.unaveraged &= not self.sync and mesh.replicas is not None
        if mesh.replicas:
            mesh.wait()


def will_accumulate(slot: Slot) -> bool:
    """Whether the running backward is going to deliver this parameter's gradient to `.grad`."""
    try:
        return backward_will_run(slot.node)
    except RuntimeError:  # torch.autograd.grad asks for this very parameter
        return False


def _on_gradient(owner: "weakref.ref[Backward]", number: int, index: int, *grads: Any) -> tuple[None] | None:
    backward = owner()
    if backward is None:
        return None
    bucket = backward.buckets[number]
    backward.arrived(bucket, bucket.slots[index], grads[-1][0])
    return (None,) if len(grads) == 1 else None  # only the hook before accumulation has a single argument


def _digest(flags: Iterable[bool]) -> int:
    return zlib.crc32(bytes(flags))
