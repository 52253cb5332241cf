"""The one policy that decides which units stay gathered.

Gathered weights cost memory, and gathering them again costs traffic. Whenever the step moves on, the prefetcher
describes the `Moment`, and `KeepPolicy.decide` is asked about each unit that is gathered: keep this unit now? No answer
can change a number, or make ranks hang. A unit that was resharded is gathered again when it is needed, a write drops
any gathered copy, and a rank that lacks a unit is served by those that have it. The one invariant is that a unit stays
while a call is using it.

For example, under FULL_SHARD forward moves from block A to block B, and expects C next. B and C are needed, so they
stay. No rule keeps A, so it is resharded.

To add a rule, put a condition into `decide`, below the one on `running_calls`, and return for how long it holds. This
one would keep small units from their forward until backward is done with them:

    if unit.gathered_bytes < 2**20 and moment.event in (Event.FORWARD, Event.BACKWARD_START):
        return Keep.UNTIL_RELEASE
"""

import enum
from collections.abc import Collection
from typing import NamedTuple

from ..compat.device import Backend
from ..settings import Settings
from .between_batches import BetweenBatches
from .unit import Unit

_SMALL = 1 / 8  # A unit with less than this share of its neighbour's bytes cannot hide that neighbour's gather.


class Event(enum.Enum):
    FORWARD = enum.auto()  # Forward has come to another unit.
    BACKWARD_START = enum.auto()  # The loss is computed, and memory is at its peak.
    BACKWARD = enum.auto()  # Backward has come to another unit.
    # The unit is of no more use for now. All units are released when a backward, a validation or a run ends. One is
    # released when it leaves the gather budget, or under BACKWARD_POST when its gradients are complete.
    RELEASE = enum.auto()


class Moment(NamedTuple):
    event: Event
    current: Unit | None = None  # the unit that the pass has come to
    previous: Unit | None = None  # the unit before it in this pass
    upcoming: Collection[Unit] = ()  # the units that came next last time, which are about to be prefetched


class Keep(enum.Enum):
    """For how long a unit stays. It is asked about again after that, or at the first moment after its next use."""

    NO = enum.auto()
    FOR_NOW = enum.auto()  # until the next moment
    UNTIL_RELEASE = enum.auto()  # The moments in between do not ask about it, which saves the host that work.
    UNTIL_NEXT_USE = enum.auto()  # also across steps. A write, such as an update, still drops what it changes


class KeepPolicy:
    def __init__(self, units: list[Unit], backend: Backend, settings: Settings) -> None:
        """`units` are in the order of the module tree, which need not be that of forward. Tied heads come last."""
        self._pending: dict[Unit, Keep] = {}  # the gathered units that are yet to be asked about again
        held_at_peak = not settings.reshard_after_forward
        self.between_batches = BetweenBatches(units, self._pending, backend, held_at_peak)
        self.in_budget = _within_budget(units, 0 if settings.gather_budget == "auto" else settings.gather_budget)
        self._units = units
        self._reshard_after_forward = settings.reshard_after_forward
        self._has_spare_memory_at_loss = False

    def decide(self, unit: Unit, moment: Moment) -> Keep:
        if unit in self.in_budget:
            return Keep.UNTIL_NEXT_USE
        if unit.running_calls or unit is moment.current or unit in moment.upcoming:
            return Keep.FOR_NOW
        if self._waits_for_its_backward(unit, moment):
            return Keep.UNTIL_RELEASE
        if self._is_second_to_last(unit, moment):
            return Keep.FOR_NOW
        # This rule comes last, since it books memory, and drops those flat buffers of the unit that cannot stay.
        if self.between_batches.takes(unit):
            return Keep.UNTIL_NEXT_USE
        return Keep.NO

    def _waits_for_its_backward(self, unit: Unit, moment: Moment) -> bool:
        """SHARD_GRAD_OP keeps a unit from its forward until backward has moved past it."""
        if self._reshard_after_forward or moment.event is Event.RELEASE:
            return False
        return not (moment.event is Event.BACKWARD and unit is moment.previous)

    def _is_second_to_last(self, unit: Unit, moment: Moment) -> bool:
        """Backward needs this unit right after the last one.

        If the last unit is small, its backward ends before a prefetch could, and the GPU would sit idle. And where
        memory does not peak at the loss, holding the unit through the loss costs nothing.
        """
        last = moment.current
        if moment.event is not Event.FORWARD or moment.upcoming or unit is not moment.previous or last is None:
            return False
        return self._has_spare_memory_at_loss or last.gathered_bytes < _SMALL * unit.gathered_bytes

    # What the prefetcher tells it.

    def start_forward(self) -> None:
        between = self.between_batches
        between.start_forward()
        # That measure of the loss exists only where the last backward has kept weights.
        self._has_spare_memory_at_loss = bool(between.kept) and not between.loss_excess

    def note_use(self, unit: Unit) -> None:
        """The unit is gathered, or is about to be."""
        self._pending[unit] = Keep.FOR_NOW
        self.between_batches.kept.pop(unit, None)

    def review(self, moment: Moment, only: Unit | None = None) -> None:
        """Ask about the units whose time is up, or about one, and reshard those that nothing keeps."""
        is_release = moment.event is Event.RELEASE
        due = [unit for unit, keep in self._pending.items() if is_release or keep is Keep.FOR_NOW]
        for unit in due:
            if only is not None and unit is not only:
                continue
            keep = self.decide(unit, moment)
            if keep is Keep.FOR_NOW or keep is Keep.UNTIL_RELEASE:
                self._pending[unit] = keep
            else:
                del self._pending[unit]
            if keep is Keep.NO:
                unit.reshard()

    # The gather budget.

    @property
    def carried_over(self) -> list[Unit]:
        """The units that may still be gathered from an earlier pass."""
        return [*self.in_budget, *self.between_batches.kept]

    @property
    def keeps_all(self) -> bool:
        return len(self.in_budget) == len(self._units)

    def set_budget(self, nbytes: int) -> None:
        before = self.in_budget
        self.in_budget = _within_budget(self._units, nbytes)
        for unit in self.in_budget - before:
            self.between_batches.kept.pop(unit, None)
        for unit in before - self.in_budget:
            self._pending[unit] = Keep.FOR_NOW
            self.review(Moment(Event.RELEASE), only=unit)


def _within_budget(units: list[Unit], budget: int) -> set[Unit]:
    """The units that `gather_budget` keeps. It takes the last ones first, since backward needs those soonest."""
    kept = set()
    for unit in reversed(units):
        if unit.gathered_bytes <= budget:
            budget -= unit.gathered_bytes
            kept.add(unit)
    return kept
