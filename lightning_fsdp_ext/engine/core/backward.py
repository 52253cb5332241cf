"""Follows a backward pass: collects gradients, starts each reduce as early as it can, and publishes `.grad`.

[Note: the course of a backward]
1. `start`: the ranks meet, and each bucket takes up the gradients as the user left them.
2. `add`: the autograd node of a call's unsharded parameters hands over their gradients, in the compute dtype. Those of
   other uses, as in a loss, and those that the user's tensor hooks must see, come by step 3 instead.
3. `arrived`: a hook on the parameter's accumulation node says that the graph has no more for it. The hook takes any
   gradient away, so that autograd never stores a whole one.
4. `_all_arrived`: a bucket's parameters are all done, or autograd says that the rest never will be. Its reduce starts.
5. `_end`: autograd's final callback reduces what is left. The ranks meet again to learn which parameters got a gradient
   on any of them, and those get a `.grad`.

A reduce adds to the gradient shard, so reducing too early is never wrong. For example, a weight that is used both
inside and outside a reentrant checkpoint arrives twice, and its unit is reduced twice.

A recompute can leave parameters unsharded until backward ends, and reading an attribute of those runs Python. So steps
2, 3 and 5 turn `__torch_function__` off.
"""

import weakref
import zlib
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from itertools import chain, compress
from typing import Any, NamedTuple

from torch import Tensor
from torch.autograd.graph import get_gradient_edge
from torch.utils.hooks import RemovableHandle

from ..comm import sync_points
from ..comm.requests import Request
from ..comm.transport import DONE
from ..compat.torch_private import (
    NO_BACKWARD,
    backward_id,
    backward_will_run,
    post_accumulate_hooks,
    without_torch_function,
)
from ..errors import Unsupported, warn
from ..state import Averaging
from ..tensor.storage import drop_pointers_to_gradients
from .activations import SavedActivations
from .arming import Arming
from .bucket import Bucket, ReplicatedBucket
from .early_step import EarlyStep
from .flat import Flat, Holder
from .param import Param
from .runtime import Runtime
from .unit import Unit


class _Finished(NamedTuple):
    unit: Unit
    is_final: bool  # A nested backward, as in reentrant checkpointing, cannot tell whether the outer one has more.


class Reducer:
    """No state here is thread-local, since CUDA runs backward on another thread."""

    def __init__(self, runtime: Runtime) -> None:
        self.runtime = runtime
        self.mesh = runtime.mesh
        self.arming = Arming(runtime.settings.arms_itself)
        self.accumulates_locally = runtime.settings.accumulate_locally  # A gather budget may choose that too.
        self.early_step: EarlyStep | None = None
        self.hooks: list[RemovableHandle] = []
        self._leaves_final_reduce = False  # in flight, for the update to overlap with
        self._has_warned_of_thawing = False

        # The running backward, or else the latest one that was armed.
        self._averaging = Averaging.NOW
        self._reached: set[Bucket] = set()
        self._awaited: dict[Bucket, set[Param]] = {}  # for each bucket that it has reached, what is yet to arrive
        self._current: Bucket | None = None  # the bucket that got the latest gradient
        self._current_in = NO_BACKWARD  # the id of the backward in which it did
        self._reducing: Unit | None = None  # the unit whose reduce was launched last
        self._finished: list[_Finished] = []

        for bucket in runtime.buckets:
            for param in bucket.params:
                self._listen(param)

    @property
    def is_running(self) -> bool:
        """Whether an armed backward has started, and not ended."""
        running = self.mesh.phases.running_pass
        return running is not None and self._end in running.callbacks

    @property
    def ends_window(self) -> bool:
        """False for the micro-batches before an accumulation window's last."""
        return (self._averaging if self.is_running else self.arming.wanted) is Averaging.NOW

    @property
    def takes_gradients(self) -> bool:
        """Whether the running backward is armed. If not, autograd stores this rank's own gradients as usual."""
        return self.runtime.lifecycle.is_in_run and self.arming.current is not None

    def activations_to_count(self) -> SavedActivations | None:
        """Where a forward is to note what it saves, if its backward may keep weights in the memory that this frees."""
        keep = self.runtime.keep
        activations = keep.between_batches.activations
        if not isinstance(activations, SavedActivations) or keep.keeps_all:
            return None
        return activations if keep.between_batches.may_keep_any(self.ends_window) else None

    # Around an optimizer's step.

    @contextmanager
    def overlapping_update(self, early_step: EarlyStep | None) -> Iterator[None]:
        """Around a closure. With `early_step` the update overlaps with backward, and else with its last reduce."""
        self.early_step = early_step
        self._leaves_final_reduce = early_step is None
        try:
            yield
        finally:
            self.early_step = None
            self._leaves_final_reduce = False
            if early_step:
                early_step.end()

    def still_reducing(self) -> list[Tensor]:
        """The parameters whose gradients cannot be read without a wait."""
        last = self._reducing
        return [param.tensor for param in last.params] if last and last.reducing.is_pending else []

    def free_cleared_gradients(self) -> None:
        """Free the shards of gradients that were set to None, once no other rank can be about to read them."""
        self._refuse_replaced_gradients()
        flats = (flat for unit in self.runtime.reduced_units for flat in unit.flats)
        cleared = [flat for flat in flats if flat.gradient_shard is not None and flat.are_gradients_cleared]
        if not cleared:
            return
        which = zlib.crc32(repr([flat.params[0].name for flat in cleared]).encode())
        if self.mesh.schedule.try_sync(sync_points.FREEING_GRADIENTS.of(f"{which:x}")):
            self.mesh.wait()
            for flat in cleared:
                flat.clear_gradients()

    # 1. The start.

    def start(self) -> None:
        """Wait for the other ranks before the first gradient is taken, and arrange for `_end`."""
        if self.is_running:
            return
        runtime = self.runtime
        self._averaging = self.arming.current or Averaging.NOW
        runtime.prefetcher.ends_window = self._averaging is Averaging.NOW
        self._refuse_replaced_gradients()
        cleared = {flat for unit in runtime.reduced_units for flat in unit.flats if flat.are_gradients_cleared}
        trainable = self._agree_on_start(cleared)
        drop_pointers_to_gradients(self.mesh.writes)
        self.mesh.phases.after_backward(runtime.prefetcher.reshard_all)
        self.mesh.phases.after_backward(self._end)
        self._reached = set()
        self._awaited = {}
        self._current = None
        self._reducing = None
        self._finished = []
        with self.mesh.backend.on_engine_stream(), self.mesh.failures.committed:
            for bucket in runtime.buckets:
                bucket.start_backward(trainable, cleared)
        runtime.keep.between_batches.stop_taking()  # The last backward may have raised.
        runtime.prefetcher.before_backward()
        runtime.keep.between_batches.start_backward(self.ends_window, trainable)
        if runtime.planner:
            runtime.planner.start_backward(self.ends_window)

    def _refuse_replaced_gradients(self) -> None:
        for unit in self.runtime.reduced_units:
            unit.refuse_replaced_gradients()

    def _agree_on_start(self, cleared: set[Flat]) -> set[Flat]:
        """The sync point at the start of backward. It returns the flat buffers that are trainable on any rank."""
        schedule = self.mesh.schedule
        params: list[Param] = []
        holders: list[Holder] = []
        for unit in self.runtime.reduced_units:
            for flat in unit.flats:
                params += flat.params
                holders += [Holder.NOWHERE] * len(flat.params) if flat in cleared else map(Holder.of, flat.params)
        flats = [flat for bucket in self.runtime.buckets for flat in bucket.flats]
        are_trainable: Sequence[int] = [flat.is_trainable for flat in flats]
        checksum = zlib.crc32(bytes([*holders, *are_trainable]))
        are_equal = schedule.sync(sync_points.BACKWARD_START.by(self), checksum).is_equal
        if not are_equal:
            are_trainable = schedule.control.all_reduce_max(are_trainable)
        self._agree_on_holders(params, holders, are_equal)
        return set(compress(flats, are_trainable))

    def _agree_on_holders(self, params: list[Param], holders: list[Holder], are_equal: bool) -> None:
        """Afterwards each `.grad` is sharded on all ranks, or on none."""
        if are_equal and not (self.shows_own_gradients and Holder.SHARDS in holders):
            return
        schedule = self.mesh.schedule
        is_sharded = [holder is Holder.SHARDS for holder in holders]
        must_be_whole: Sequence[int] = is_sharded
        if not self.shows_own_gradients and params:
            must_be_whole = schedule.control.all_reduce_max([not each for each in is_sharded])
            self._refuse_clearing_alone(params)
        for param, must in zip(params, must_be_whole, strict=True):
            if must:
                param.flats[0].make_gradient_rank_local(param)
        schedule.sync(sync_points.WHOLE_GRADIENTS)

    @property
    def shows_own_gradients(self) -> bool:
        """Only where the user chose local accumulation does `.grad` show it. A gather budget's choice is hidden."""
        return self.runtime.settings.accumulate_locally and self._averaging is not Averaging.NOW

    def _refuse_clearing_alone(self, params: list[Param]) -> None:
        """In a window, a rank that clears a gradient means to drop its own share, which the others hold by now."""
        anywhere = self.mesh.schedule.control.all_reduce_max
        is_cleared = anywhere([param.tensor.grad is None for param in params])
        is_kept = anywhere([param.tensor.grad is not None for param in params])
        is_in_window = anywhere([param.window.averaged_early is not None for param in params])
        for param, *conditions in zip(params, is_cleared, is_kept, is_in_window, strict=True):
            if all(conditions):
                raise param.window.refusal(f"Only some ranks have cleared the gradient of {param.name}")

    # 2 and 3. Gradients arrive.

    def add(self, unit: Unit, grads: list[tuple[Param, Tensor]]) -> None:
        """Take the gradients of one call's weights. Other uses of those weights may have more to come."""
        self.turn_to(unit)
        self._take(unit, grads)
        unit.expected_gradients -= len(grads)
        if unit.is_halfway:
            self._ask_for_reduce(unit)

    def is_at(self, bucket: Bucket) -> bool:
        """Whether the running backward gave its latest gradient to this bucket, and so is armed and has started."""
        return bucket is self._current and backward_id() == self._current_in

    def arrived(self, param: Param, grad: Tensor | None) -> None:
        """Autograd has no more for this sharded parameter in the current graph. The reducer must be at its unit."""
        tensor = param.tensor
        if post_accumulate_hooks(tensor):
            raise Unsupported(
                f"{param.name} has a post-accumulate-grad hook, but a sharded parameter never accumulates this rank's "
                "own gradient. Use register_hook for that gradient, or on_after_backward for the averaged one."
            )
        if grad is not None and tensor.requires_grad:
            self._take(param.bucket, [(param, grad)])
        self._tick_off(param)

    def accumulated(self, param: Param, bucket: ReplicatedBucket) -> None:
        """The same for a replicated parameter, whose gradient autograd has stored."""
        bucket.has_unreduced = True
        if param.tensor.grad is not None:
            self.mesh.backend.adopt(param.tensor.grad)
        self._tick_off(param)

    def _tick_off(self, param: Param) -> None:
        if not param.was_trainable and param.tensor.requires_grad:
            self._warn_of_thawing(param)
        awaited = self._awaited[param.bucket]
        awaited.discard(param)
        if not awaited:
            self._all_arrived(param.bucket)

    def _listen(self, param: Param) -> None:
        tensor = param.tensor
        if not (tensor.is_floating_point() or tensor.is_complex()):
            return
        is_trainable = tensor.requires_grad
        param.node = get_gradient_edge(tensor.requires_grad_()).node  # A frozen parameter may be thawed later.
        tensor.requires_grad_(is_trainable)
        # The tensor holds the node, so a strong reference from its hook would keep the model alive.
        if isinstance(param.bucket, Unit):
            self.hooks.append(param.node.register_prehook(partial(_before_accumulation, weakref.ref(self), param)))
        else:
            self.hooks.append(param.node.register_hook(partial(_after_accumulation, weakref.ref(self), param)))

    def _take(self, bucket: Bucket, grads: list[tuple[Param, Tensor]]) -> None:
        backend, for_long = self.mesh.backend, not self._reduces(bucket)
        if backend.is_on_side_stream():  # Autograd makes a gradient on the stream on which its forward ran.
            for _, grad in grads:
                backend.adopt(grad)
        with backend.on_engine_stream():
            for param, grad in grads:
                param.flats[0].add_gradient(param, grad, for_long)

    def turn_to(self, bucket: Bucket) -> None:
        """A gradient is about to arrive in this bucket."""
        self.start()
        self._reached.add(bucket)
        if self.early_step:
            self.early_step.refuse_updated([bucket])
        # Unused parameters never arrive. Once backward moves on, their unit does not wait for them.
        for other, awaited in list(self._awaited.items()):
            if other is not bucket and isinstance(other, Unit) and not any(map(will_accumulate, awaited)):
                self._all_arrived(other)
        if bucket not in self._awaited:
            self._awaited[bucket] = {param for param in bucket.params if param.tensor.requires_grad}
        self._current = bucket
        self._current_in = backward_id()

    def _warn_of_thawing(self, param: Param) -> None:
        if self._has_warned_of_thawing or self.mesh.world_group.size == 1:
            return
        self._has_warned_of_thawing = True
        warn(
            f"{param.name} was frozen when the Trainer call began. Its gradient is averaged now, which DDP would "
            "not do: there the ranks' weights would drift apart. To get these numbers under DDP too, start with it "
            "trainable, and freeze it in on_fit_start."
        )

    # 4. Reduces.

    def _all_arrived(self, bucket: Bucket) -> None:
        del self._awaited[bucket]
        self._current = None
        if not isinstance(bucket, Unit):
            self._ask_for_reduce(bucket)
            return
        self.runtime.prefetcher.after_gradients(bucket)
        self._ask_for_reduce(bucket)
        outermost = self.mesh.phases.running_pass
        if self.ends_window and outermost:
            self._finished.append(_Finished(bucket, is_final=backward_id() == outermost.id))
            self._follow_up()

    def _follow_up(self) -> None:
        """Average an earlier unit over the replicate group, and update a still earlier one under step_in_backward.

        Each of these waits for the work before it. So it trails that work by one unit, whose backward keeps the device
        busy meanwhile. With offloading the host waits too, and it trails by two.
        """
        finished = self._finished
        lag = 2 if self.runtime.settings.offload else 1
        if self.mesh.replicate_group:
            if len(finished) > lag:
                self._launch(finished[-1 - lag].unit.average_request())
            lag *= 2
        if self.early_step and len(finished) > lag:
            unit, is_final = finished[-1 - lag]
            has_had_more = unit in self._awaited or any(later.unit is unit for later in finished[-lag:])
            if is_final and not has_had_more:
                self.early_step.step(unit)

    def _reduces(self, bucket: Bucket) -> bool:
        """Replicated gradients wait for the window's end, as under DDP, since reducing them sooner frees nothing."""
        return (isinstance(bucket, Unit) and not self.accumulates_locally) or self.ends_window

    def _ask_for_reduce(self, bucket: Bucket) -> None:
        request = bucket.reduce_request() if self._reduces(bucket) else None
        if request is None:
            return
        if isinstance(bucket, Unit):
            # The previous reduce has overlapped with this unit's backward. Waiting frees its buffers for this one's.
            if self._reducing:
                self._reducing.wait_for_reduce()
            self._reducing = bucket
        self._launch(request)

    def _launch(self, request: Request) -> None:
        context = self.ends_window, len(self.runtime.keep.in_budget)
        self.mesh.schedule.launch(request, backward=True, context=context)

    # 5. The end.

    def _end(self) -> None:
        runtime, mesh = self.runtime, self.mesh
        between_batches = runtime.keep.between_batches
        with mesh.backend.on_engine_stream(), mesh.failures.committed, without_torch_function():
            self.arming.after_backward()
            for bucket in reversed(runtime.buckets):
                self._ask_for_reduce(bucket)
            own_flags = [bucket.have_gradients() for bucket in runtime.buckets]
            *have_gradients, lacked_units = self._on_any_rank([*own_flags, between_batches.lacks()])
            # Inside a window, a forward that finds its weights gathered can run beside the final reduce.
            next_forward_overlaps = bool(between_batches.kept) and not self.ends_window
            if mesh.replicate_group or not (self._leaves_final_reduce or next_forward_overlaps):
                mesh.wait()
            for bucket, flags in zip(runtime.buckets, have_gradients, strict=True):
                self._end_for(bucket, flags)
            runtime.prefetcher.final_reduce = self._reducing.reducing if self._reducing else DONE
            between_batches.end_backward(lacked_units)
            if mesh.replicate_group:
                mesh.wait()

    def _on_any_rank(self, lists: list[list[bool]]) -> Sequence[Sequence[int]]:
        """The sync point at the end of backward. Each flag of the result is set if it is set on any rank."""
        flags = list(chain.from_iterable(lists))
        if self.mesh.schedule.sync(sync_points.BACKWARD_END, zlib.crc32(bytes(flags))).is_equal:
            return lists
        merged = iter(self.mesh.schedule.control.all_reduce_max(flags))
        return [[next(merged) for _ in each] for each in lists]

    def _end_for(self, bucket: Bucket, have_gradients: Sequence[int]) -> None:
        bucket.expected_gradients = 0
        if self.shows_own_gradients or (isinstance(bucket, ReplicatedBucket) and not self.ends_window):
            bucket.end_backward_unreduced()
            return
        bucket.publish(have_gradients)
        bucket.end_backward(self._reduces(bucket), self.ends_window)
        if self.ends_window:
            bucket.window.averaged_early = None
        elif bucket in self._reached:
            bucket.window.averaged_early = self._averaging


def will_accumulate(param: Param) -> bool:
    """Whether the running backward is going to deliver this parameter's gradient to `.grad`."""
    try:
        return backward_will_run(param.node)
    except RuntimeError:  # torch.autograd.grad asks for this very parameter.
        return False


def _before_accumulation(owner: "weakref.ref[Reducer]", param: Param, grads: Any) -> tuple[None] | None:
    """For a sharded parameter. It returns the gradient that autograd is to store, or None to leave that as it is."""
    reducer = owner()
    if reducer is None or not reducer.runtime.lifecycle.is_in_run:
        return None
    if not reducer.is_at(param.bucket):
        if not reducer.takes_gradients:  # Autograd is about to add this rank's own gradient to `.grad`.
            param.flats[0].make_gradient_rank_local(param)
            return None
        reducer.turn_to(param.bucket)
    (grad,) = grads
    with without_torch_function():
        reducer.arrived(param, grad)
    return None if grad is None else (None,)


def _after_accumulation(owner: "weakref.ref[Reducer]", param: Any, *grads: Any) -> None:
    """For a replicated parameter, whose gradient autograd has stored."""
    reducer = owner()
    if reducer is not None and reducer.takes_gradients:
        if not reducer.is_at(param.bucket):
            reducer.turn_to(param.bucket)
        reducer.accumulated(param, param.bucket)
