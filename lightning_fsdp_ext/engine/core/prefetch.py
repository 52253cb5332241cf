"""Gathers each unit when it is needed, and the next one ahead of time, so that gathers overlap with compute.

The order of units is learned and never assumed, so the first step prefetches nothing. A wrong prediction wastes one
gather, and changes no number. For example, the last forward needed A, B and then C. When this one needs B, A is
resharded, the gather of C is launched, and only then does the call wait for B, whose gather was launched with A.

A unit stays until another is needed. So a unit of several small blocks is gathered once for all of them, and the last
unit of forward is usually still there for backward.
"""

from collections.abc import Hashable
from typing import NamedTuple

import torch

from ..comm.mesh import Mesh
from ..comm.transport import DONE
from ..compat.torch_private import NO_BACKWARD, backward_id, in_backward
from ..settings import Settings
from .keep import Event, KeepPolicy, Moment
from .unit import Unit

_LOOKAHEAD = 16  # units


class _Position(NamedTuple):
    in_backward: bool
    previous: Unit | None  # It tells apart two visits to one unit, as to a tied embedding.
    unit: Unit


class Prefetcher:
    def __init__(self, units: list[Unit], keep: KeepPolicy, mesh: Mesh, settings: Settings) -> None:
        self.ends_window = True  # as of the latest armed backward. Forecasts follow earlier passes of the same kind
        self.final_reduce = DONE  # of the last backward, which may still be in flight in the next forward
        self._units = units
        self._keep = keep
        self._mesh = mesh
        self._settings = settings
        self._is_on_side_stream = mesh.backend.is_on_side_stream

        # What earlier passes did.
        self._next: dict[_Position, Unit | None] = {}
        self._forward_end: _Position | None = None  # the last position of the latest pass, if that was a forward
        self._backward_start: dict[_Position | None, Unit] = {}  # by the end of the forward before it

        # The present pass.
        self._position: _Position | None = None  # None between passes
        self._in_backward = False  # Between passes, this tells of the last one.
        self._latest_backward = NO_BACKWARD  # the id of the one that needed a unit last
        self._ready: Unit | None = None  # the unit that was needed last, if nothing has been asked for since
        self._ready_in = NO_BACKWARD  # the id of the backward that needed it
        self._units_passed = 0
        self._carried_over: set[Unit] = set()  # the units that were gathered already as this forward began
        self._state_at_start: Hashable = None  # What was gathered then decides the requests, and so their forecasts.

    def need(self, unit: Unit) -> None:
        """Have the unit's weights ready for the current stream."""
        running_backward = backward_id()
        # Backward asks again for each weight that it unpacks.
        if unit is not self._ready or running_backward != self._ready_in or unit.absent:
            self._make_ready(unit, running_backward)
        if self._is_on_side_stream():
            unit.share_with_current_stream()

    def _make_ready(self, unit: Unit, running_backward: int) -> None:
        backward = running_backward != NO_BACKWARD
        if backward and running_backward != self._latest_backward:
            self._latest_backward = running_backward
            self._mesh.phases.after_backward(self.reshard_all)
        if unit.is_on_demand:  # It has no place in the order, or the next pass would prefetch it.
            self._ask_for_gather(unit)
        elif self._position is None or unit is not self._position.unit or backward != self._in_backward:
            upcoming = self._advance(unit, backward)
            self._ask_for_gather(unit)
            if self._settings.backward_prefetch == "pre" if backward else self._settings.forward_prefetch:
                for other in upcoming:
                    self._ask_for_gather(other)
        elif unit.absent:  # A write has dropped it.
            self._ask_for_gather(unit)
        unit.wait_for_gather()
        self._ready = None if unit.is_on_demand else unit
        self._ready_in = running_backward

    def before_backward(self) -> None:
        """Memory peaks now, so keep only what backward needed first last time. That may not be forward's last unit."""
        if self._in_backward:
            return
        self.end_pass()
        self._keep.between_batches.clear()  # The forward did not come by those.
        first = self._backward_start.get(self._forward_end)
        if first is None:
            return
        second = self._next.get(_Position(True, None, first))
        self._keep.review(Moment(Event.BACKWARD_START, first, upcoming=[second] if second else []))
        if self._settings.backward_prefetch == "pre":
            self._ask_for_gather(first)

    def after_gradients(self, finished: Unit) -> None:
        """The unit's backward is over, and its reduce is about to start. BACKWARD_POST prefetches here."""
        if finished.is_on_demand:
            finished.reshard()
        position = self._position
        if self._settings.backward_prefetch != "post" or position is None or not position.in_backward:
            return
        if position.unit.flats[0].shard is not finished.flats[0].shard:  # A tied head has its embedding's shard.
            return
        self._keep.review(Moment(Event.RELEASE), only=position.unit)
        if upcoming := self._next.get(position):
            self._ask_for_gather(upcoming)

    def end_pass(self) -> None:
        """Note that nothing followed the current unit."""
        if self._position:
            self._next[self._position] = None
            self._forward_end = None if self._in_backward else self._position
        self._position = None
        self._ready = None

    def reshard_all(self) -> None:
        """End the pass, and reshard all units but those that the policy keeps for a later one."""
        self.end_pass()
        self._keep.review(Moment(Event.RELEASE))

    def _advance(self, unit: Unit, backward: bool) -> list[Unit]:
        """Record the order, reshard what is no longer wanted, and return the units to prefetch."""
        if backward != self._in_backward:
            self.end_pass()
        if self._position is None:
            self._start_pass(unit, backward)
            previous = None
        else:
            self._next[self._position] = unit
            self._units_passed += 1
            previous = self._position.unit
        if not backward and self._units_passed == len(self._units) // 2:
            self.final_reduce.wait()  # Its buffers must be gone before memory peaks.
        self._position = _Position(backward, previous, unit)
        upcoming = self._upcoming(self._position)
        self._keep.review(Moment(Event.BACKWARD if backward else Event.FORWARD, unit, previous, upcoming))
        return upcoming

    def _start_pass(self, first: Unit, backward: bool) -> None:
        self._in_backward = backward
        self._units_passed = 0
        carried_over = self._keep.carried_over
        self._state_at_start = hash(frozenset((unit, unit.absent) for unit in carried_over))
        self._carried_over = set()
        if backward:
            self._backward_start[self._forward_end] = first
            return
        self._keep.start_forward()
        present = {unit for unit in carried_over if unit.present_bytes}
        if len(present) < len(self._units):  # Otherwise there is nothing to look for beyond them.
            self._carried_over = present

    def _upcoming(self, position: _Position) -> list[Unit]:
        """What came next last time. It looks past units that are there already, whose compute can hide a gather."""
        units: list[Unit] = []
        while len(units) < _LOOKAHEAD and (unit := self._next.get(position)):
            units.append(unit)
            if not (unit in self._carried_over and unit.present_bytes):
                break
            position = _Position(position.in_backward, position.unit, unit)
        return units

    def _ask_for_gather(self, unit: Unit) -> None:
        self._ready = None
        self._keep.note_use(unit)
        if request := unit.gather_request():
            kind_of_pass = ("backward", self.ends_window) if in_backward() else ("forward", torch.is_grad_enabled())
            context = kind_of_pass, self._state_at_start
            self._mesh.schedule.launch(request, backward=self._in_backward, context=context)
