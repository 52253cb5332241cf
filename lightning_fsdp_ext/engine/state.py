"""The states of a step: the phase of this rank, the kind of its backward, and how far gradients have come."""

import weakref
from collections.abc import Callable
from contextlib import AbstractContextManager
from enum import Enum
from functools import partial
from typing import Any, NamedTuple

from .compat.torch_private import (
    backward_id,
    call_after_backward,
    in_backward,
    outside_custom_function,
    without_functorch,
)


class Phase(Enum):
    IDLE = "idle"  # callbacks and the user's own code, which any rank may run alone
    FORWARD = "forward"  # a step or a module's call. Plain tensors hold this rank's own data
    BACKWARD = "backward"  # likewise, while autograd runs
    STEPPING = "stepping"  # after a rendezvous, all ranks write their shards alike: an optimizer's step, or a load
    SUMMONED = "summoned"  # idle inside summon_full_params, where some parameters are whole


IDLE, FORWARD, BACKWARD, STEPPING, SUMMONED = Phase
# Phases nest. NEXT_PHASE[current][beginning] is the phase until the one that begins has ended.
NEXT_PHASE = {
    IDLE: {FORWARD: FORWARD, BACKWARD: BACKWARD, STEPPING: STEPPING, SUMMONED: SUMMONED},
    SUMMONED: {FORWARD: FORWARD, BACKWARD: BACKWARD, STEPPING: STEPPING, SUMMONED: SUMMONED},
    FORWARD: {FORWARD: FORWARD, BACKWARD: BACKWARD, STEPPING: STEPPING, SUMMONED: FORWARD},
    BACKWARD: {FORWARD: BACKWARD, BACKWARD: BACKWARD, STEPPING: STEPPING, SUMMONED: BACKWARD},  # as in a recompute
    STEPPING: {FORWARD: FORWARD, BACKWARD: STEPPING, STEPPING: STEPPING, SUMMONED: STEPPING},
}


class BackwardPass:
    """The outermost running backward. Autograd owns it as a final callback, and drops it unused after an exception."""

    def __init__(self) -> None:
        self.id = backward_id()
        self.due: dict[Callable[[], object], None] = {}  # called in order at its end
        call_after_backward(self)

    def __call__(self) -> None:
        try:
            with without_functorch():
                for callback in list(self.due):
                    callback()
        finally:
            self.due.clear()


class Phases:
    """One for all models of a process. Nothing here is thread-local, since CUDA runs backward on another thread."""

    def __init__(self) -> None:
        self._open: list[list[Any]] = [[IDLE]]  # each with what it keeps alive
        self._backward: Callable[[], BackwardPass | None] = lambda: None

    @property
    def current(self) -> Phase:
        """Anybody may start a backward, so autograd is asked about that one."""
        phase = self._open[-1][0]
        return NEXT_PHASE[phase][BACKWARD] if in_backward() else phase

    @property
    def computing(self) -> bool:
        """Whether plain tensors hold this rank's own data."""
        phase = self.current
        return phase is FORWARD or phase is BACKWARD or (phase is not STEPPING and not outside_custom_function())

    def begin(self, phase: Phase) -> AbstractContextManager[None]:
        return self._holding(NEXT_PHASE[self.current][phase])

    def pause_stepping(self) -> AbstractContextManager[None]:
        """Go back to the phase before, as an optimizer's closure does."""
        return self._holding(next(phase for phase, *_ in reversed(self._open) if phase is not STEPPING))

    @property
    def running_pass(self) -> BackwardPass | None:
        """The running backward, from when it first reaches the engine."""
        running = self._backward()
        return running if running and running.due else None

    def after_backward(self, callback: Callable[[], object]) -> None:
        """Call this once, at the end of the running backward."""
        if not (running := self.running_pass):
            running = BackwardPass()
            self._backward = weakref.ref(running)
        running.due[callback] = None

    def keep(self, value: object) -> None:
        """Keep this alive until the innermost call or step ends, or else the running backward."""
        if in_backward() and self._open[-1][0] is not BACKWARD:
            self.after_backward(partial(id, value))
        else:
            self._open[-1].append(value)

    def keeping(self, *values: object) -> AbstractContextManager[None]:
        return self._holding(self._open[-1][0], *values)

    @property
    def keeps_any(self) -> bool:
        return len(self._open[-1]) > 1

    def kept(self) -> list[Any]:
        return [value for box in self._open for value in box[1:]]

    def _holding(self, phase: Phase, *kept: object) -> AbstractContextManager[None]:
        return _Open(self._open, [phase, *kept])


class _Open(NamedTuple):
    boxes: list[list[Any]]
    box: list[Any]

    def __enter__(self) -> None:
        self.boxes.append(self.box)

    def __exit__(self, *error: object) -> None:
        self.boxes[:] = [other for other in self.boxes if other is not self.box]  # an interrupt ends them out of order


class Averaging(Enum):
    """When DDP would average the gradients of an armed backward."""

    NOW = "now"
    ACCUMULATING = "accumulating"  # with those of the accumulation window's last backward
    NO_SYNC = "no_sync"  # later, because the program called the wrapper's `no_sync()`, perhaps to get a rank's own


class GradientState(Enum):
    """Of the flat buffers in one bucket. All ranks agree on it, whatever gradients each of them got."""

    COMPLETE = "complete"  # `.grad` is the average over all ranks, or will be once the reduce in flight lands
    COLLECTING = "collecting"  # a backward is delivering them, or was until it raised
    HELD = "held"  # an accumulation window keeps each rank's own, not yet reduced
    UNAVERAGED = "unaveraged"  # reduced over the shards, but replicas still differ


COMPLETE, COLLECTING, HELD, UNAVERAGED = GradientState
NEXT_GRADIENT_STATES = {
    COMPLETE: {COMPLETE, COLLECTING},
    COLLECTING: {COLLECTING, HELD, UNAVERAGED, COMPLETE},  # the last under step_in_backward
    HELD: {COLLECTING, UNAVERAGED},
    UNAVERAGED: {COLLECTING, COMPLETE},
}
