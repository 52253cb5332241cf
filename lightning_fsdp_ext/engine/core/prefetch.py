"""Which units are gathered, and which to fetch next.

A unit stays until another is needed. So a merged unit serves all its blocks, and the last unit of forward is usually
still there for backward.
"""

from collections.abc import Hashable

import torch

from ..comm.mesh import Mesh
from ..comm.transport import DONE
from ..compat.torch_private import in_backward
from ..settings import Settings
from .keep import Valley
from .unit import Unit

# Whether in backward, the unit before, and the unit. The one before tells apart two visits, as to a tied embedding.
_Position = tuple[bool, Unit | None, Unit]
_LOOKAHEAD = 16


class Residency:
    def __init__(self, units: list[Unit], mesh: Mesh, settings: Settings) -> None:
        self.stale = False  # some parameter was converted and has left its flat buffer, so gathering is of no use
        self.ends_window = True  # as of the latest armed backward. Forecasts follow earlier passes of the same kind
        self.units = units
        self.final_reduce = DONE  # of the last backward
        self.in_budget = _within_budget(units, 0 if settings.gather_budget == "auto" else settings.gather_budget)
        self.valley = Valley(len(units), held_at_peak=not settings.reshard_after_forward)
        self._mesh = mesh
        self._settings = settings
        self._gathered: dict[Unit, None] = {}
        self._in_backward = self._holds_last_two = False
        self._passed = 0  # units, in this pass
        self._at_hand: Hashable = None  # what was gathered as the pass began, which decides its requests
        self._resident: set[Unit] = set()  # of those, the ones that this forward has yet to let go
        self._current: Unit | None = None
        self._position: _Position | None = None
        self._next: dict[_Position, Unit | None] = {}
        self._forward_end: _Position | None = None
        self._backward_start: dict[_Position | None, Unit] = {}  # by the end of its forward

    def need(self, unit: Unit) -> None:
        """Have the unit's weights ready."""
        if backward := in_backward():
            self._mesh.phases.after_backward(self.reshard_all)
        if unit is not self._current or backward != self._in_backward:
            upcoming = self._advance(unit, backward)
            self._ask_for_gather(unit)
            prefetch = self._settings.backward_prefetch == "pre" if backward else self._settings.forward_prefetch
            for other in upcoming if prefetch else ():
                self._ask_for_gather(other)
        elif unit.all_gather_request():
            self._ask_for_gather(unit)
        unit.wait_for_all_gather()
        unit.share_with_current_stream()

    def before_backward(self) -> None:
        """Memory peaks now, so keep only what backward needed first last time. That may not be forward's last unit."""
        if self._in_backward:
            return
        self.end_pass()
        self.valley.clear()  # the forward did not come by
        if first := self._backward_start.get(self._forward_end):
            wanted = first, self._next.get((True, None, first))
            for unit in list(self._gathered) if self._settings.reshard_after_forward else ():
                if unit not in wanted:
                    self._reshard(unit)
            if self._settings.backward_prefetch == "pre":
                self._ask_for_gather(first)

    def after_gradients(self, finished: Unit) -> None:
        """The backward of this unit is over, and its reduce is about to start."""
        if self._settings.backward_prefetch == "post" and self._in_backward and self._position:
            unit = self._position[2]
            if unit.weights[0].shard is not finished.weights[0].shard:  # a tied head shares its embedding's
                return
            upcoming = self._next.get(self._position)
            self._reshard(unit)
            if upcoming:
                self._ask_for_gather(upcoming)

    def set_budget(self, nbytes: int) -> None:
        before, self.in_budget = self.in_budget, _within_budget(self.units, nbytes)
        for unit in self.in_budget - before:
            self._gathered.pop(unit, None)
            self.valley.kept.pop(unit, None)
        for unit in before - self.in_budget:
            self._gathered[unit] = None
            self._reshard(unit)

    def end_pass(self) -> None:
        """Note that nothing followed the current unit."""
        if self._position:
            self._next[self._position] = None
            self._forward_end = None if self._in_backward else self._position
        self._position = self._current = None

    def reshard_all(self) -> None:
        """Reshard all but the units within the budget, and those that can wait in the valley."""
        self.end_pass()
        for unit in list(self._gathered):
            self._reshard(unit)

    def _advance(self, unit: Unit, backward: bool) -> list[Unit]:
        """Record the order, reshard what is no longer wanted, and return the units to prefetch."""
        if backward != self._in_backward:
            self.end_pass()
        if self._position:
            self._next[self._position] = unit
        else:
            if backward:
                self._backward_start[self._forward_end] = unit
            else:
                self.valley.close()
                self._holds_last_two = bool(self.valley.kept) and not self.valley.credit
            resident = {u for u in (*self.in_budget, *self.valley.kept) if u.present_bytes and not backward}
            self._resident = resident if len(resident) < len(self.units) else set()
            self._at_hand = hash(frozenset((u, u.all_gather_request()) for u in (*self.in_budget, *self.valley.kept)))
        self._passed = self._passed + 1 if self._position else 0
        if not backward and self._passed == len(self.units) // 2:
            self.final_reduce.wait()  # its buffers must be gone before memory peaks
        previous, self._current, self._in_backward = self._current, unit, backward
        self._position = backward, previous, unit
        kept = upcoming = self._upcoming(self._position)
        if self._settings.reshard_after_forward:
            unwanted = list(self._gathered)
        else:
            unwanted = [previous] if backward and previous else []
        # The backward of a small last unit is too short to hide a gather of the one before it. And the valley has no
        # room for that one, unless the loss is the peak: if it is not, holding it now costs nothing.
        if (
            not (upcoming or backward)
            and previous
            and (self._holds_last_two or 8 * unit.gathered_bytes < previous.gathered_bytes)
        ):
            kept = [previous]
        for other in unwanted:
            if other is not unit and other not in kept:
                self._reshard(other)
        return upcoming

    def _upcoming(self, position: _Position) -> list[Unit]:
        """What came next last time. It looks past units that were there already, whose compute can hide a gather."""
        units: list[Unit] = []
        while len(units) < _LOOKAHEAD and (unit := self._next.get(position)):
            units.append(unit)
            if unit not in self._resident:
                break
            position = position[0], position[2], unit
        return units

    def _ask_for_gather(self, unit: Unit) -> None:
        if unit not in self.in_budget:
            self._gathered[unit] = None
            self.valley.kept.pop(unit, None)
        if request := unit.all_gather_request():
            kind = (self.ends_window,) if in_backward() else torch.is_grad_enabled()
            context = kind, self._at_hand
            self._mesh.schedule.launch(request, backward=self._in_backward, context=context)  # Unit._gather

    def _reshard(self, unit: Unit) -> None:
        if unit in self._gathered and not unit.running:
            del self._gathered[unit]
            self._resident.discard(unit)
            self.valley.reshard(unit)


def _within_budget(units: list[Unit], budget: int) -> set[Unit]:
    """The units that may stay gathered. Backward needs the last ones soonest."""
    kept = set()
    for unit in reversed(units):
        if unit.gathered_bytes <= budget:
            budget -= unit.gathered_bytes
            kept.add(unit)
    return kept
