"""Follows a backward pass: collects gradients, starts each reduce as early as it can, and publishes `.grad`.

A call's gradients come from its aliases' autograd node to `add`. Those of other uses, and those that tensor hooks must
see, come through the parameter's accumulation node. A hook there calls `arrived` either way, and takes the gradient.
"""

import weakref
import zlib
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager
from functools import partial
from typing import Any

from torch import Tensor
from torch.autograd.graph import get_gradient_edge
from torch.utils.hooks import RemovableHandle

from ..comm.mesh import Mesh
from ..comm.transport import DONE
from ..compat.torch_private import backward_id, backward_will_run, post_accumulate_hooks
from ..errors import Unsupported, warn
from ..settings import Settings
from ..state import Averaging
from .arming import Arming
from .bucket import Bucket, ReplicatedBucket
from .early_step import EarlyStep
from .flat import Slot
from .gradients import Holder
from .keep import Activations
from .prefetch import Residency
from .sharded_bucket import ShardedBucket

_EQUAL_COUNTS = "Every rank must call backward the same number of times; on a rank with nothing to learn, use loss * 0."


class Reducer:
    """No state here is thread-local, since CUDA runs backward on another thread."""

    def __init__(self, buckets: list[Bucket], residency: Residency, mesh: Mesh, settings: Settings) -> None:
        self.buckets = buckets
        self.residency = residency
        self.mesh = mesh
        self.arming = Arming(settings.arms_itself)
        self.averaging = Averaging.NOW  # of the running backward, or else of the latest one that was armed
        self.released = False  # after a Trainer call, a backward is this rank's own, as under DDP
        self.early_step: EarlyStep | None = None
        self.handles: list[RemovableHandle] = []
        self.accumulates_locally = settings.accumulate_locally  # a gather budget may choose that too
        self._shows_own = settings.accumulate_locally  # only if the user chose it does `.grad` show it
        self._reached: set[Bucket] = set()  # by the running backward
        self.is_followed = True  # by another step's forward, with nothing between that needs room
        self._lag = 1 + settings.offload  # units by which work on a gradient trails the launch of what it waits for
        self._since_update, self._accumulates_by_hand = 0, False
        self._leave_final_reduce = False  # in flight, for the update to overlap with
        self._sharded = [bucket for bucket in buckets if isinstance(bucket, ShardedBucket)]
        self._gradients = {s: each for b in self._sharded for each in b.gradients for s in each.flat.slots}
        self._awaited: dict[Bucket, set[Slot]] = {}  # for each bucket that backward has reached, what is to come
        self._last: Bucket | None = None  # the one that got the latest gradient
        self._reducing: ShardedBucket | None = None
        self._done: list[tuple[ShardedBucket, bool]] = []  # in order, each with whether no more can come for it
        self._has_frozen = not all(flat.is_trainable for bucket in self._sharded for flat in bucket.flats)
        for number, bucket in enumerate(self.buckets):
            for index, slot in enumerate(bucket.slots):
                self._listen(bucket, slot, partial(_on_gradient, weakref.ref(self), number, index))

    @property
    def is_open(self) -> bool:
        running = self.mesh.phases.running_pass
        return running is not None and self._close in running.due

    @property
    def ends_window(self) -> bool:
        """False for the micro-batches before an accumulation window's last."""
        return (self.averaging if self.is_open else self.arming.wanted) is Averaging.NOW

    @property
    def takes_gradients(self) -> bool:
        """Whether the running backward is armed. If not, autograd stores this rank's own gradients as usual."""
        return not self.released and self.arming.current is not None

    def open(self) -> None:
        """Wait for the other ranks before the first gradient is taken, and arrange for `_close`."""
        if self.is_open:
            return
        self.averaging = self.arming.current or Averaging.NOW
        self.residency.ends_window = self.averaging is Averaging.NOW
        self._refuse_replaced_gradients()
        self._agree_on_holders()
        self._reached = set()
        self.mesh.phases.after_backward(self.residency.reshard_all)
        self.mesh.phases.after_backward(self._close)
        self._awaited, self._last, self._reducing, self._done = {}, None, None, []
        with self.mesh.backend.on_engine_stream(), self.mesh.schedule.committed:
            for bucket in self.buckets:
                bucket.open()
        self.residency.valley.close()
        self.residency.before_backward()
        self._open_valley()

    def activations(self) -> Activations | None:
        """Where to count what a forward saves, if any weights might take its room."""
        residency, lasting = self.residency, self._has_frozen or self._accumulates_by_hand or not self.ends_window
        return residency.valley.activations if lasting and len(residency.in_budget) < len(residency.units) else None

    def before_update(self) -> None:
        self._since_update = 0
        for bucket in self._sharded if self._accumulates_by_hand else ():
            for flat, weights in zip(bucket.flats, bucket.unit.weights, strict=True):
                if flat.is_trainable and bucket.unit in self.residency.valley.kept:
                    bucket.unit.reshard(weights)

    def free_cleared(self) -> None:
        """Free the shards of gradients that were set to None, once no other rank can be about to read them."""
        every = (each for bucket in self._sharded for each in bucket.gradients)
        self._refuse_replaced_gradients()
        cleared = [each for each in every if each.shard is not None and each.are_cleared]
        if cleared and self.mesh.schedule.try_rendezvous(f"freeing the gradients of {len(cleared)} flat buffers"):
            self.mesh.wait()
            for each in cleared:
                each.drop()

    def no_sync(self) -> AbstractContextManager[None]:
        """Around the micro-batches before an accumulation window's last."""
        return self.arming.putting_off(Averaging.ACCUMULATING)

    @contextmanager
    def overlapping_step(self, early_step: EarlyStep | None) -> Iterator[None]:
        """Around an optimizer's closure. Its update overlaps with all of backward, or else with the final reduce."""
        self.early_step, self._leave_final_reduce = early_step, early_step is None
        try:
            yield
        finally:
            self.early_step, self._leave_final_reduce = None, False
            if early_step:
                early_step.end()

    def still_reducing(self) -> list[Tensor]:
        """The parameters whose gradients cannot be read without a wait."""
        last = self._reducing
        return [slot.param for slot in last.slots] if last and last.sync.handle.is_pending else []

    def add(self, bucket: ShardedBucket, grads: list[tuple[Slot, Tensor]]) -> None:
        """Take the gradients of one call's gathered weights. Other uses of those weights may have more to come."""
        self._turn_to(bucket)
        for_long = not self._reduces(bucket)
        for slot, grad in grads:
            self._take(slot, grad, for_long)
        bucket.promised -= len(grads)
        if bucket.is_halfway:
            self._ask_for_reduce(bucket)

    def arrived(self, bucket: Bucket, slot: Slot, grad: Tensor | None) -> None:
        """Autograd has no more for this parameter in the current graph."""
        if bucket is not self._last or not self.is_open:
            self._turn_to(bucket)
        if slot.was_frozen and slot.param.requires_grad:
            self._warn_of_thawing(slot)
        if isinstance(bucket, ReplicatedBucket):
            bucket.has_unreduced = True
            if slot.param.grad is not None:
                self.mesh.backend.adopt(slot.param.grad)
        elif post_accumulate_hooks(slot.param):
            raise Unsupported(
                f"{slot.name} has a post-accumulate-grad hook, but a sharded parameter never accumulates this rank's "
                "own gradient. Use register_hook for that gradient, or on_after_backward for the averaged one."
            )
        elif grad is not None and slot.param.requires_grad:
            self._take(slot, grad, for_long=not self._reduces(bucket))
        awaited = self._awaited[bucket]
        awaited.discard(slot)
        if not awaited:
            self._all_arrived(bucket)

    def _refuse_replaced_gradients(self) -> None:
        for bucket in self._sharded:
            bucket.refuse_replaced_gradients()

    def _agree_on_holders(self) -> None:
        """The rendezvous at the start of backward. Afterwards a gradient is in the shards on all ranks, or on none."""
        schedule = self.mesh.schedule
        holders = [each.holder(slot) for slot, each in self._gradients.items()]
        spread = schedule.rendezvous("the start of backward", zlib.crc32(bytes(holders)), remedy=_EQUAL_COUNTS)
        is_sharded = [holder is Holder.SHARDS for holder in holders]
        if self._shows_own and self.averaging is not Averaging.NOW:
            leaving = is_sharded
            if spread.least == spread.greatest and not any(leaving):
                return
        elif spread.least != spread.greatest:
            elsewhere = schedule.control.all_reduce_max([not each for each in is_sharded])
            leaving = [here and bool(there) for here, there in zip(is_sharded, elsewhere, strict=True)]
            self._refuse_clearing_alone()
        else:
            return
        for (slot, gradients), leaves in zip(self._gradients.items(), leaving, strict=True):
            if leaves:
                gradients.make_own(slot)
        schedule.rendezvous("the start of backward, with whole gradients")

    def _refuse_clearing_alone(self) -> None:
        """In a window, a rank that clears a gradient means to drop its own share, which the others hold by now."""
        entries = [(bucket, slot) for bucket in self._sharded for slot in bucket.slots]
        is_cleared = [slot.param.grad is None for _, slot in entries]
        is_early = [bucket.sync.early is not None for bucket, _ in entries]
        flags = [*is_cleared, *(not each for each in is_cleared), *is_early]
        anywhere, count = self.mesh.schedule.control.all_reduce_max(flags), len(entries)
        for index, (bucket, slot) in enumerate(entries):
            if all(anywhere[index::count]):
                raise bucket.sync.refusal(f"Only some ranks have cleared the gradient of {slot.name}")

    def leave_to_autograd(self, slot: Slot) -> None:
        """A backward that is not armed is about to add this rank's own gradient to `.grad`."""
        if not self.released and slot in self._gradients:
            self._gradients[slot].make_own(slot)

    def _take(self, slot: Slot, grad: Tensor, for_long: bool) -> None:
        """Autograd makes a gradient on the stream on which its forward ran."""
        self.mesh.backend.adopt(grad)
        with self.mesh.backend.on_engine_stream():
            self._gradients[slot].add(slot, grad, for_long)

    def _open_valley(self) -> None:
        self._since_update += self.ends_window
        self._accumulates_by_hand |= self._since_update > 1  # so any backward may be inside a window
        frozen, trainable, sizes = set[Tensor](), set[Tensor](), [0]
        for bucket in self._sharded:
            sizes.append(0)
            for flat, weights in zip(bucket.flats, bucket.unit.weights, strict=True):
                (trainable if flat.is_trainable else frozen).add(weights.shard)
                sizes[-1] += weights.shard.nbytes if weights.shard in trainable else 0
        self._has_frozen = bool(frozen)
        # Beyond what the peak holds: a larger unit, its whole gradient and its reduce, and then gradient shards and an
        # optimizer's temporaries. Inside a window, the next micro-batch's peak has those shards too.
        reserve = 2 * self.mesh.shard_group.size * (max(sizes) - sizes[-1]) + 2 * sum(sizes) * self.ends_window
        gathered = [0, *(unit.gathered_bytes for unit in self.residency.units)]
        reserve += max(gathered) - gathered[-1]
        if self.is_followed:
            in_window = self._accumulates_by_hand or not self.ends_window
            self.residency.valley.open(frozen | trainable if in_window else frozen, reserve)

    def _warn_of_thawing(self, thawed: Slot) -> None:
        for slot in (slot for bucket in self.buckets for slot in bucket.slots):
            slot.was_frozen = False
        if self.mesh.world_group.size > 1:
            warn(
                f"{thawed.name} was frozen when the Trainer call began. Its gradient is averaged now, which DDP would "
                "not do: there the ranks' weights would drift apart. To get these numbers under DDP too, start with it "
                "trainable, and freeze it in on_fit_start."
            )

    def release(self) -> None:
        self.released = True
        # While a node holds its parameter, the collector cannot see a cycle through that parameter's hooks.
        for slot in (slot for bucket in self.buckets for slot in bucket.slots):
            slot.node = None

    def _listen(self, bucket: Bucket, slot: Slot, hook: Callable[..., Any]) -> None:
        param = slot.param
        if not (param.is_floating_point() or param.is_complex()):
            return
        trainable = param.requires_grad
        slot.node = get_gradient_edge(param.requires_grad_()).node  # a frozen parameter may be thawed later
        param.requires_grad_(trainable)
        # A sharded parameter's gradient is taken before autograd stores it, and a replicated one's is noted after.
        register = slot.node.register_prehook if isinstance(bucket, ShardedBucket) else slot.node.register_hook
        self.handles.append(register(hook))

    def _turn_to(self, bucket: Bucket) -> None:
        self.open()
        self._reached.add(bucket)
        if self.early_step:
            self.early_step.refuse_updated([bucket])
        # Unused parameters never arrive. Once backward moves on, their unit does not wait for them.
        for other, awaited in list(self._awaited.items()):
            if other is not bucket and isinstance(other, ShardedBucket) and not any(map(will_accumulate, awaited)):
                self._all_arrived(other)
        if bucket not in self._awaited:
            self._awaited[bucket] = {slot for slot in bucket.slots if slot.param.requires_grad}
        self._last = bucket

    def _all_arrived(self, bucket: Bucket) -> None:
        del self._awaited[bucket]
        self._last = None
        if not isinstance(bucket, ShardedBucket):
            self._ask_for_reduce(bucket)
            return
        self.residency.after_gradients(bucket.unit)
        self._ask_for_reduce(bucket)
        if self.ends_window and (outermost := self.mesh.phases.running_pass):
            # A nested backward, as in reentrant checkpointing, cannot tell whether the outer one has more to come.
            self._done.append((bucket, backward_id() == outermost.id))
            self._follow_up()

    def _follow_up(self) -> None:
        """Average and update the units whose turn it is, each as late as lets the device go on meanwhile."""
        done, lag = self._done, self._lag
        if self.mesh.replicate_group and len(done) > lag:
            self._launch(done[-1 - lag][0].average_request)  # ShardedBucket._average
        lag *= 2 if self.mesh.replicate_group else 1
        if (early := self.early_step) and len(done) > lag:
            bucket, is_final = done[-1 - lag]
            if is_final and bucket not in self._awaited and all(later is not bucket for later, _ in done[-lag:]):
                early.step(bucket)

    def _reduces(self, bucket: Bucket) -> bool:
        """Replicated gradients wait for the window's end, as under DDP: reducing them sooner frees nothing."""
        return self.ends_window or (isinstance(bucket, ShardedBucket) and not self.accumulates_locally)

    def _ask_for_reduce(self, bucket: Bucket) -> None:
        request = bucket.reduce_request() if self._reduces(bucket) else None
        if request is None:
            return
        if isinstance(bucket, ShardedBucket):
            # The previous reduce has overlapped with this unit's backward, and its buffers make room for this one's.
            if self._reducing:
                self._reducing.wait_for_reduce()
            self._reducing = bucket
        self._launch(request)  # Bucket._reduce

    def _launch(self, request: int) -> None:
        self.mesh.schedule.launch(request, backward=True, context=(self.ends_window, len(self.residency.in_budget)))

    def _close(self) -> None:
        with self.mesh.backend.on_engine_stream(), self.mesh.schedule.committed:
            self._finish_backward()

    def _finish_backward(self) -> None:
        """Reduce what is left, and learn which parameters got a gradient on any rank, and which units all have kept."""
        mesh = self.mesh
        self.arming.after_backward()
        for bucket in reversed(self.buckets):
            self._ask_for_reduce(bucket)
        units, valley = self.residency.units, self.residency.valley
        present = [flag for bucket in self.buckets for flag in bucket.present()]
        present += [unit not in valley.kept for unit in units]
        spread = mesh.schedule.rendezvous("the end of backward", zlib.crc32(bytes(present)), remedy=_EQUAL_COUNTS)
        anywhere = iter(present if spread.least == spread.greatest else mesh.schedule.control.all_reduce_max(present))
        # Inside a window, a forward that finds its weights in the valley can run beside the final reduce.
        if mesh.replicate_group or not (self._leave_final_reduce or (valley.kept and not self.ends_window)):
            mesh.wait()
        for bucket in self.buckets:
            if not self.ends_window and (self._shows_own or isinstance(bucket, ReplicatedBucket)):
                bucket.show_own(anywhere)
                continue
            bucket.publish(anywhere)
            bucket.close(self._reduces(bucket), self.ends_window)
            if self.ends_window:
                bucket.sync.early = None
            elif bucket in self._reached:
                bucket.sync.early = self.averaging
        self.residency.final_reduce = self._reducing.sync.handle if self._reducing else DONE
        valley.agree(units, anywhere)
        for bucket in self._sharded:
            bucket.promised = 0
        if mesh.replicate_group:
            mesh.wait()


def will_accumulate(slot: Slot) -> bool:
    """Whether the running backward is going to deliver this parameter's gradient to `.grad`."""
    try:
        return backward_will_run(slot.node)
    except RuntimeError:  # torch.autograd.grad asks for this very parameter
        return False


def _on_gradient(owner: "weakref.ref[Reducer]", number: int, index: int, *grads: Any) -> tuple[None] | None:
    reducer = owner()
    if reducer is None:
        return None
    bucket = reducer.buckets[number]
    if not reducer.takes_gradients:
        reducer.leave_to_autograd(bucket.slots[index])
        return None
    reducer.arrived(bucket, bucket.slots[index], grads[-1][0])
    return (None,) if len(grads) == 1 else None  # the pre-hook has one argument, and leaves autograd nothing to store
