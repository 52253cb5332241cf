"""Which units are gathered, and which to fetch next.

A unit stays until another is needed. So a merged unit serves all its blocks, and the last unit of forward is still
there for backward.
"""

from collections.abc import Hashable

from .schedule import Schedule
from .settings import Settings
from .unit import Unit


class Residency:
    def __init__(self, units: list[Unit], schedule: Schedule, settings: Settings) -> None:
        self._schedule = schedule
        self._settings = settings
        self._pinned = _within_budget(units, settings.gather_budget)
        self._gathered: dict[Unit, None] = {}
        self._backward = False
        self._cold = False  # this pass must gather units within the budget, which makes for other forecasts
        self._current: Unit | None = None
        # The unit before the current one tells apart two visits, such as to a tied embedding and head.
        self._position: tuple[bool, Unit | None, Unit] | None = None
        self._next: dict[tuple[bool, Unit | None, Unit], Unit | None] = {}

    def need(self, unit: Unit, backward: bool, context: Hashable) -> None:
        """Have the unit's weights ready. `context` names the kind of pass, for the schedule's forecasts."""
        if unit is not self._current or backward != self._backward:
            upcoming = self._advance(unit, backward)
            self._gather(unit, context)
            prefetch = self._settings.backward_prefetch == "pre" if backward else self._settings.forward_prefetch
            if upcoming and prefetch:
                self._gather(upcoming, context)
        for flat in unit.flats:
            if flat.buffer is None:
                self._gather(unit, context)
            flat.wait_for_gather()

    def after_gradients(self, unit: Unit, context: Hashable) -> None:
        """The unit's backward is over, and its reduce is about to start."""
        if self._settings.backward_prefetch == "post" and self._backward and unit is self._current and self._position:
            upcoming = self._next.get(self._position)
            self._release(unit)
            if upcoming:
                self._gather(upcoming, context)

    def end_pass(self) -> None:
        """Note that nothing followed the current unit."""
        if self._position:
            self._next[self._position] = None
        self._position = self._current = None

    def release_all(self) -> None:
        """Release all but the units within the budget."""
        self.end_pass()
        for unit in list(self._gathered):
            self._release(unit)

    def _advance(self, unit: Unit, backward: bool) -> Unit | None:
        """Record the order, release what is no longer wanted, and return the unit that came next last time."""
        if backward != self._backward:
            self.end_pass()
        if self._position:
            self._next[self._position] = unit
        else:
            self._cold = any(flat.buffer is None for pinned in self._pinned for flat in pinned.flats)
        previous, self._current, self._backward = self._current, unit, backward
        self._position = backward, previous, unit
        upcoming = self._next.get(self._position)
        if self._settings.release_after_forward:
            unwanted = list(self._gathered)
        else:
            unwanted = [previous] if backward and previous else []
        # At the end of forward there is nothing to prefetch, and backward's second unit is at hand.
        kept = upcoming or (None if backward else previous)
        for other in unwanted:
            if other is not unit and other is not kept:
                self._release(other)
        return upcoming

    def _gather(self, unit: Unit, context: Hashable) -> None:
        if unit not in self._pinned:
            self._gathered[unit] = None
        for flat in unit.flats:
            if flat.buffer is None:
                self._schedule.ask(flat.gather_request, backward=self._backward, context=(context, self._cold))

    def _release(self, unit: Unit) -> None:
        if unit in self._gathered and not unit.running:
            del self._gathered[unit]
            for flat in unit.flats:
                flat.release()


def _within_budget(units: list[Unit], budget: int) -> set[Unit]:
    """The units that may stay gathered. Backward needs the last ones soonest."""
    pinned = set()
    for unit in reversed(units):
        if unit.gathered_bytes <= budget:
            budget -= unit.gathered_bytes
            pinned.add(unit)
    return pinned
