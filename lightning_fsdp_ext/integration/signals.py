"""Runs Lightning's signal handlers between batches, on all ranks together.

The handlers broadcast and save checkpoints. In the middle of a step, that would leave the ranks waiting for each other.
So a signal only sets a flag, which the next sync point spreads, and every rank runs the handler at the same sync point
between batches. For example, SIGTERM reaches rank 1 during backward. Both ranks finish the step, and both then stop.
"""

import signal
import threading
from collections.abc import Callable
from types import FrameType
from typing import Any

from lightning_fsdp_ext.engine import Alarms, Pause, Schedule, sync_points

from .._lightning import SIGTERMException, Trainer


class DeferredSignals:
    """Replaces Lightning's handlers. Lightning itself puts the original handlers back when the run ends."""

    def __init__(self, schedule: Schedule, trainer: Trainer, requeue: int | None) -> None:
        """`requeue` is the signal with which SLURM announces that it will requeue the job."""
        self._schedule = schedule
        self._trainer = trainer
        if requeue == signal.SIGTERM:  # Lightning's handler for SIGTERM then includes the requeue
            requeue = None
        # One entry for each of the schedule's alarms. SIGTERM is handled last, since it ends the run.
        self._signals = [requeue, signal.SIGTERM]
        self._handlers: dict[int, Callable[..., Any]] = {}
        self._alarms = Alarms(handler=self._run_handlers)
        schedule.alarms = self._alarms
        if threading.current_thread() is threading.main_thread():  # no other thread may set a handler
            self._replace_handlers()

    def before_batch(self) -> None:
        trainer = self._trainer
        # Lightning broadcasts before each training batch, and the sync point of that broadcast spreads any signal.
        has_just_synced = trainer.training and trainer.world_size > 1
        if has_just_synced and not self._alarms.is_set_anywhere:
            return
        pause = Pause.BETWEEN_BATCHES if trainer.training or trainer.predicting else Pause.IN_EVALUATION
        self._schedule.try_sync(sync_points.BATCH_START, pause=pause)

    def close(self) -> None:
        self._schedule.alarms = Alarms()

    def _replace_handlers(self) -> None:
        for number in filter(None, self._signals):
            handler = signal.getsignal(number)
            if callable(handler):
                self._handlers[number] = handler
                signal.signal(number, self._note_signal)

    def _note_signal(self, number: int, frame: FrameType | None) -> None:
        self._alarms.pending[self._signals.index(number)] = True

    def _run_handlers(self, alarms: list[bool], pause: Pause) -> None:
        for index, number in enumerate(self._signals):
            if not alarms[index]:
                continue
            try:
                if number in self._handlers:
                    self._handlers[number](number, None)
            finally:
                # Cleared only now, since this rank's own copy of the signal may arrive while the handler runs.
                self._alarms.pending[index] = False
        # In evaluation, Lightning would raise this only on the ranks that have batches left.
        if pause is Pause.IN_EVALUATION and self._trainer.received_sigterm:
            raise SIGTERMException
