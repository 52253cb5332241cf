"""Divides the free memory between activations and gathered weights, for `activation_checkpointing_policy="as_needed"`.

Each call of a block *holds* the tensors that it has saved for backward, and can drop them at any later time. Backward
then recomputes them. So the planner need not foresee a step. It *looks* at the free memory after each block's forward,
at the start of backward, and before each block's backward. The invariant: after a look there is room for the *rise*,
the most by which memory grows before the next look, or else nothing is left to give up. The gather budget is given up
first, since a recompute costs more than a gather. Then the oldest blocks drop their tensors.

For example, ten blocks hold 1 GiB each, the loss rises by 2 GiB, and 9 GiB are free. The look after the eighth block
finds 1 GiB free, so the first block drops its tensors. The next two looks each drop one more.

[Note: measuring a rise]
A rise is measured with the allocator's peak statistic. The first two steps drop everything, and the second is measured,
since the first prefetches nothing. A batch of another size gets an estimate that errs on the high side. If that makes
a block drop its tensors, the rest of the batch is measured too, so the next batch of that size drops no more than it
must. No decision here can change a number, so ranks need not agree.

A rank may skip its batch before the loss, whose rise is often the greatest. So the rises of a forward count only once
backward comes to a block, and so does the step. A rank that skips its second step measures its third.
"""

import enum
import math
import weakref
from collections.abc import Hashable
from typing import TYPE_CHECKING, Any, NamedTuple

from torch import Tensor

from ..compat.device import Backend
from ..compat.torch_private import write_count
from .keep import KeepPolicy
from .unit import Unit

if TYPE_CHECKING:
    from .budget import AutoBudget

_WARM_UP_STEPS = 2
_SKIPS_TO_MEASURE_AGAIN = 2
# Of a GPU's memory, beside what the allocator reports as lost to fragmentation. It costs at most one block's recompute.
_MARGIN = 0.01
_HOST_MARGIN = 0.1  # of the host's memory, which other programs share
_HOST_RISE = 3  # times a block's saved bytes. torch does not count host memory, so a rise there cannot be measured.
_SIZE_STEP = 1.05  # Sizes within this factor share a measurement.


class Size(NamedTuple):
    """How large a batch is, as one block's call shows it."""

    saved_bytes: int
    output_bytes: int

    @property
    def grade(self) -> int:
        """Equal for sizes that are close."""
        return round(math.log(1 + sum(self), _SIZE_STEP))


class BlockCall:
    """What one call of a block has saved. Its autograd graph keeps this object alive."""

    def __init__(self, block: Hashable, inputs: list[Tensor]) -> None:
        self.block = block
        self.size = Size(0, 0)
        # Each tensor with its version, by the token that autograd has in its place. It goes when autograd is done.
        self.held: weakref.WeakKeyDictionary[Any, tuple[Tensor, int]] = weakref.WeakKeyDictionary()
        self.is_dropped = False
        self.freed_bytes = 0  # by dropping, until backward comes to the block
        self._inputs = [(tensor.detach(), write_count(tensor)) for tensor in inputs]

    @property
    def can_run_again(self) -> bool:
        """False once an input has been changed in place, as by a block that starts with `ReLU(inplace=True)`."""
        return all(write_count(tensor) == writes for tensor, writes in self._inputs)

    def drop(self) -> None:
        self.held.clear()
        self.is_dropped = True


class _Look(enum.Enum):
    AFTER_FORWARD = enum.auto()
    BACKWARD_START = enum.auto()
    BEFORE_BACKWARD = enum.auto()


class _Rise(NamedTuple):
    size: Size
    nbytes: int
    gathered_bytes: int  # at the look

    def at(self, size: Size) -> float:
        """A bound for another size, if memory grows no faster than the block's own tensors.

        Gathered weights that were freed meanwhile have hidden a part of the measured rise, and that part grows too.
        """
        growth = max(1, *(now / max(1, then) for now, then in zip(size, self.size, strict=True)))
        return growth * (self.nbytes + self.gathered_bytes) - self.gathered_bytes


class _Rises:
    """The rises that have followed one look at one block, for batches of several sizes."""

    def __init__(self) -> None:
        self.by_grade: dict[int, _Rise] = {}

    def add(self, rise: _Rise) -> None:
        known = self.by_grade.get(rise.size.grade)
        if known is None or known.at(rise.size) < rise.nbytes:
            self.by_grade[rise.size.grade] = rise

    def estimate(self, size: Size) -> float:
        grade = size.grade
        if grade in self.by_grade:
            return self.by_grade[grade].at(size)
        below = max((each for each in self.by_grade if each < grade), default=None)
        above = min((each for each in self.by_grade if each > grade), default=None)
        if below is None or above is None:
            (nearest,) = {below, above} - {None}
            return self.by_grade[nearest].at(size)  # type: ignore[index]
        # A peak is convex in the size of the batch, so it lies under the line between two measurements.
        smaller = self.by_grade[below]
        larger = self.by_grade[above]
        share = (sum(size) - sum(smaller.size)) / (sum(larger.size) - sum(smaller.size))
        return (1 - share) * smaller.nbytes + share * larger.at(size)


class _Measurement(NamedTuple):
    look: _Look
    block: Hashable
    rise: _Rise


class MemoryPlanner:
    def __init__(self, units: list[Unit], keep: KeepPolicy, backend: Backend, node_size: int) -> None:
        self.budget: weakref.ref[AutoBudget] | None = None  # It is weak, since the budget refers to the runtime.
        self.is_short = False  # The latest look found too little room, even with all given up.
        self._units = units
        self._keep = keep
        self._backend = backend
        self._node_size = node_size
        self._capacity = 0
        self._margin_bytes = 0
        self._steps = 0  # in which backward has come to a block
        self._has_reached_block = False  # in the present step
        self._has_window_ended = False
        self._forwards_without_backward = 0  # in a row
        self._calls: list[weakref.ref[BlockCall]] = []  # oldest first
        self._rises: dict[_Look, dict[Hashable, _Rises]] = {look: {} for look in _Look}

        # The present batch.
        self._is_measuring = False
        self._open: _Measurement | None = None  # from the latest look on
        self._bytes_at_look = 0
        self._is_in_forward = False  # A block has run, and no backward has started since.
        self._pending: dict[Hashable, _Measurement] = {}  # until backward comes to a block

    # The looks.

    def before_batch(self) -> None:
        self._capacity = self._backend.capacity()
        self._calls = [reference for reference in self._calls if reference()]
        if self._is_in_forward and self._calls:  # Under Fabric, one loss may come from several calls of the model.
            return
        self._close()
        self._pending.clear()
        self._is_in_forward = False
        if self._has_window_ended:
            if self._has_reached_block:
                self._steps += 1
            self._has_reached_block = False
            self._has_window_ended = False
        # The program may be catching an OutOfMemoryError in a loss that has grown, and would then skip every batch.
        if self._forwards_without_backward >= _SKIPS_TO_MEASURE_AGAIN:
            self._steps = min(self._steps, _WARM_UP_STEPS - 1)
        self._is_measuring = self._backend.counts_memory and self._steps == _WARM_UP_STEPS - 1
        self.is_short = False

    def after_forward(self, call: BlockCall) -> None:
        self._close(unheld_bytes=call.size.saved_bytes if call.is_dropped else 0)
        self._calls.append(weakref.ref(call))
        if not self._is_in_forward:
            self._forwards_without_backward += 1
        self._is_in_forward = True
        self._margin_bytes = min(int(_MARGIN * self._capacity), call.size.saved_bytes)
        self._make_room(_Look.AFTER_FORWARD, call)
        self._start_measuring(_Look.AFTER_FORWARD, call)

    def start_backward(self, ends_window: bool) -> None:
        """The last step's gradients have just been freed, and the backward of the loss comes next."""
        self._has_window_ended |= ends_window
        self._is_in_forward = False
        self._close()
        if calls := self._live_calls():
            self._make_room(_Look.BACKWARD_START, calls[-1])
            self._start_measuring(_Look.BACKWARD_START, calls[-1])

    def before_backward(self, call: BlockCall) -> None:
        """Backward has come to the block. Call `after_recompute` once the block has its tensors."""
        self._has_reached_block = True
        self._forwards_without_backward = 0
        self._is_in_forward = False
        self._close()
        while self._pending:
            self._record(self._pending.popitem()[1])
        call.freed_bytes = 0
        self._make_room(_Look.BEFORE_BACKWARD, call)

    def after_recompute(self, call: BlockCall) -> None:
        self._start_measuring(_Look.BEFORE_BACKWARD, call)

    def give_up_all(self) -> None:
        """An allocation has failed."""
        self._give_up(math.inf, budget_needs=self._capacity)

    # Making room.

    def _make_room(self, look: _Look, call: BlockCall) -> None:
        is_needed_now = look is _Look.BEFORE_BACKWARD
        spared = call if is_needed_now else None
        if self._backend.counts_memory and self._steps < _WARM_UP_STEPS:
            self._drop_until(math.inf, spared)
            return
        needed = self._estimate(look, call)
        if is_needed_now and call.is_dropped:
            needed += call.size.saved_bytes
        if not self._give_up(needed, budget_needs=needed, spared=spared) or not self._backend.counts_memory:
            return
        known = self._rises[look].get(call.block)
        if known is None or call.size.grade not in known.by_grade:
            self._is_measuring = True

    def _estimate(self, look: _Look, call: BlockCall) -> float:
        by_block = self._rises[look]
        if call.block in by_block:
            return by_block[call.block].estimate(call.size)
        # The measured batches have skipped this block, or this is the host.
        return max((rises.estimate(call.size) for rises in by_block.values()), default=_HOST_RISE * sum(call.size))

    def _give_up(self, needed: float, budget_needs: float, spared: BlockCall | None = None) -> bool:
        """Free memory until `needed` bytes are free. Returns whether the gather budget was too little for that."""
        self._shrink_budget(budget_needs)
        # What a drop frees may count as fragmentation until it is used again, so that is read only once.
        needed += self._backend.usage().fragmented if self._backend.counts_memory else 0
        self.is_short = False
        if self._free_bytes() >= needed:
            return False
        self._keep.between_batches.clear()
        self._drop_until(needed, spared)
        self.is_short = self._free_bytes() < needed
        return True

    def _drop_until(self, needed: float, spared: BlockCall | None) -> None:
        free = self._free_bytes()
        for call in self._live_calls():
            if free >= needed:
                return
            if call is not spared and not call.is_dropped and call.held and call.can_run_again:
                call.drop()
                call.freed_bytes = max(0, self._free_bytes() - free)
                free += call.freed_bytes

    def _shrink_budget(self, needed: float) -> None:
        """Gathered weights get only the memory that would be spare if no block had dropped anything."""
        budget = self.budget() if self.budget else None
        if budget:
            budget.leave_room(int(needed) + sum(call.freed_bytes for call in self._live_calls()))

    def _free_bytes(self) -> int:
        if self._backend.counts_memory:
            return self._capacity - self._margin_bytes - self._backend.usage().current
        return int(self._backend.free_bytes() - _HOST_MARGIN * self._capacity) // self._node_size

    def _live_calls(self) -> list[BlockCall]:
        return [call for reference in self._calls if (call := reference())]

    # See [Note: measuring a rise].

    def _start_measuring(self, look: _Look, call: BlockCall) -> None:
        if not self._is_measuring:
            return
        self._backend.reset_peak()
        self._bytes_at_look = self._backend.usage().current
        gathered_bytes = sum(unit.present_bytes for unit in self._units if unit not in self._keep.in_budget)
        self._open = _Measurement(look, call.block, _Rise(call.size, 0, gathered_bytes))

    def _close(self, unheld_bytes: int = 0) -> None:
        """`unheld_bytes` were saved since the last look and dropped at once. Another batch may hold them."""
        measurement = self._open
        self._open = None
        if measurement is None:
            return
        usage = self._backend.usage()
        self._shrink_budget(usage.peak - usage.current)
        nbytes = max(0, usage.peak - self._bytes_at_look) + unheld_bytes
        measurement = _at_least(measurement, nbytes)
        if measurement.look is _Look.BEFORE_BACKWARD:
            self._record(measurement)
            return
        if measurement.look is _Look.AFTER_FORWARD:
            # Any block may be the last of a forward. So each must leave room for all later rises, up to the loss's.
            self._pending = {key: _at_least(each, nbytes) for key, each in self._pending.items()}
        self._pending.setdefault((measurement.look, measurement.block, measurement.rise.size), measurement)

    def _record(self, measurement: _Measurement) -> None:
        self._rises[measurement.look].setdefault(measurement.block, _Rises()).add(measurement.rise)


def _at_least(measurement: _Measurement, nbytes: int) -> _Measurement:
    rise = measurement.rise
    return measurement._replace(rise=rise._replace(nbytes=max(rise.nbytes, nbytes)))
