"""The engine's states: the stage of a model's life, the phase of this rank, and how far gradients have come."""

import weakref
from collections.abc import Callable
from contextlib import AbstractContextManager
from enum import Enum
from functools import partial
from typing import Any

from .compat.torch_private import (
    backward_id,
    call_after_backward,
    in_backward,
    outside_custom_function,
    without_functorch,
)


class Stage(Enum):
    """The life cycle of a sharded model. A *run* is one Trainer call, or the life of a module that Fabric set up.

    RUNNING ---release---> RELEASED
       |                      |            From any stage, `detach` leads to DETACHED.
    invalidate            invalidate
       v                      v
     STALE ----release----> IDLE
    """

    RUNNING = "running"
    STALE = "stale"  # A parameter has left its flat buffer, as after `half()`. The next step shards the model again.
    RELEASED = "released"  # The run is over. Units are still gathered, but ranks may go their own ways.
    IDLE = "idle"  # The run is over and the flat buffers are out of use, as after the move to the host.
    DETACHED = "detached"  # The hooks are off the module, which was unsharded or sharded again.


class Lifecycle:
    """Holds a model's stage. Sharded tensors refer to it, since they can outlive their model."""

    def __init__(self) -> None:
        self._move_to(Stage.RUNNING)

    def release(self) -> None:
        if self.is_in_run:
            self._move_to(Stage.RELEASED if self.can_gather else Stage.IDLE)

    def invalidate(self) -> None:
        if self.can_gather:
            self._move_to(Stage.STALE if self.is_in_run else Stage.IDLE)

    def detach(self) -> None:
        self._move_to(Stage.DETACHED)

    def _move_to(self, stage: Stage) -> None:
        self.stage = stage
        self.is_in_run = stage in (Stage.RUNNING, Stage.STALE)
        self.can_gather = stage in (Stage.RUNNING, Stage.RELEASED)  # The flat buffers hold the present values.


class Phase(Enum):
    """What this rank is doing. It decides what an operation on a sharded tensor may assume about the other ranks."""

    IDLE = "idle"  # Callbacks and the user's own code, which any rank may run alone.
    FORWARD = "forward"  # A step or a module's call. Plain tensors hold this rank's own data.
    BACKWARD = "backward"  # Autograd runs. Plain tensors hold this rank's own data here too.
    STEPPING = "stepping"  # After a sync point, all ranks write their shards alike: an optimizer's step, or a load.
    SUMMONED = "summoned"  # Idle inside summon_full_params, where some parameters are whole.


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
    """The outermost running backward.

    Autograd holds the only strong reference, as a final callback. After an exception autograd drops the callback
    unused, so a backward that has raised is seen to be over with no clean-up of ours.
    """

    def __init__(self) -> None:
        self.id = backward_id()
        self.callbacks: dict[Callable[[], object], None] = {}  # called in order at its end
        call_after_backward(self)

    def __call__(self) -> None:
        try:
            with without_functorch():
                for callback in list(self.callbacks):
                    callback()
        finally:
            self.callbacks.clear()


class _Scope:
    """A context that holds a phase, and keeps values alive until it ends."""

    __slots__ = ("_stack", "kept", "phase")

    def __init__(self, stack: "list[_Scope]", phase: Phase, kept: list[Any]) -> None:
        self._stack = stack
        self.phase = phase
        self.kept = kept

    def __enter__(self) -> None:
        self._stack.append(self)

    def __exit__(self, *error: object) -> None:
        self._stack.remove(self)  # An interrupt can end scopes out of order, so this may not be the last.


class Phases:
    """One for all models of a process. Nothing here is thread-local, since CUDA runs backward on another thread."""

    def __init__(self) -> None:
        self._scopes: list[_Scope] = []
        self._scopes.append(_Scope(self._scopes, IDLE, []))
        self._backward: Callable[[], BackwardPass | None] = lambda: None

    @property
    def current(self) -> Phase:
        phase = self._scopes[-1].phase
        # Anybody may start a backward, without telling the engine. So autograd is asked.
        return NEXT_PHASE[phase][BACKWARD] if in_backward() else phase

    @property
    def computing(self) -> bool:
        """Whether plain tensors hold this rank's own data, as activations do."""
        phase = self.current
        if phase is FORWARD or phase is BACKWARD:
            return True
        return phase is not STEPPING and not outside_custom_function()

    def begin(self, phase: Phase) -> AbstractContextManager[None]:
        return _Scope(self._scopes, NEXT_PHASE[self.current][phase], [])

    def pause_stepping(self) -> AbstractContextManager[None]:
        """Go back to the phase before STEPPING, as an optimizer's closure does."""
        before = next(scope.phase for scope in reversed(self._scopes) if scope.phase is not STEPPING)
        return _Scope(self._scopes, before, [])

    @property
    def running_pass(self) -> BackwardPass | None:
        """The running backward, from the first call of `after_backward` in it."""
        running = self._backward()
        return running if running and running.callbacks else None

    def after_backward(self, callback: Callable[[], object]) -> None:
        """Call this once, at the end of the running backward."""
        running = self.running_pass
        if running is None:
            running = BackwardPass()
            self._backward = weakref.ref(running)
        running.callbacks[callback] = None

    def keep(self, value: object) -> None:
        """Keep a value alive until the innermost call or step ends, or else until the running backward does."""
        innermost = self._scopes[-1]
        if in_backward() and innermost.phase is not BACKWARD:
            self.after_backward(partial(id, value))  # The callback does nothing but refer to the value.
        else:
            innermost.kept.append(value)

    def keeping(self, *values: object) -> AbstractContextManager[None]:
        """A scope in the same phase, for these values."""
        return _Scope(self._scopes, self._scopes[-1].phase, list(values))

    @property
    def keeps_any(self) -> bool:
        """Whether the innermost scope keeps a value."""
        return bool(self._scopes[-1].kept)

    def kept(self) -> list[Any]:
        return [value for scope in self._scopes for value in scope.kept]


class Averaging(Enum):
    """When DDP would average the gradients of an armed backward."""

    NOW = "now"
    ACCUMULATING = "accumulating"  # With those of the accumulation window's last backward.
    NO_SYNC = "no_sync"  # Later, because the program called the wrapper's `no_sync()`, perhaps to get a rank's own.


class GradientState(Enum):
    """How far the gradients of one bucket have come. All ranks agree on it, whatever gradients each of them got."""

    COMPLETE = "complete"  # `.grad` is the average over all ranks, or will be once the reduce in flight has finished.
    COLLECTING = "collecting"  # A backward is delivering gradients, or was until it raised.
    HELD = "held"  # An accumulation window keeps each rank's own gradients, not yet reduced.
    UNAVERAGED = "unaveraged"  # They are reduced over the shard group, but not yet over the replicate group.


COMPLETE, COLLECTING, HELD, UNAVERAGED = GradientState
NEXT_GRADIENT_STATES = {
    COMPLETE: {COMPLETE, COLLECTING},
    COLLECTING: {COLLECTING, HELD, UNAVERAGED, COMPLETE},  # The last comes under step_in_backward.
    HELD: {COLLECTING, UNAVERAGED},
    UNAVERAGED: {COLLECTING, COMPLETE},
}
