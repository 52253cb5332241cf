"""What starts and stops the processes: spawned workers, and signals."""

import signal
import threading
import weakref
from collections.abc import Callable
from contextlib import nullcontext
from datetime import timedelta
from types import FrameType
from typing import Any

import torch.distributed as dist

from lightning_fsdp_ext.checkpoint.restore import loading_weights
from lightning_fsdp_ext.engine import Pause, Schedule, World, summon_full_params, torch_private

from .._lightning import MultiProcessingLauncher, SIGTERMException, Trainer, TrainerFn

_START = timedelta(minutes=2)  # for the other processes to import torch, however short the time-out
_STARTED: "weakref.WeakSet[Any]" = weakref.WeakSet()  # default groups that are Lightning's, and not the user's


def start_world(strategy: Any, start: Callable[[], None], is_ending: Callable[[], bool] = lambda: False) -> None:
    """`start` makes the default group unless there is one, which would keep the time-out of an earlier run."""
    is_new, timeout = not dist.is_initialized(), strategy._timeout
    strategy._timeout = timeout and max(timeout, _START)
    try:
        start()
    finally:
        strategy._timeout = timeout
    if is_new:
        _STARTED.add(dist.group.WORLD)
    if timeout and dist.group.WORLD in _STARTED:
        torch_private.set_timeout(timeout, dist.group.WORLD)
    if (world := World.get(timeout)).size > 1:
        world.monitor.failures.start(world.groups.abort, is_ending)


class SpawnLauncher(MultiProcessingLauncher):
    """Brings whole weights back to the parent process."""

    def _collect_rank_zero_results(self, trainer: Trainer, results: Any) -> Any:
        sends = self._strategy.local_rank == 0 and trainer.state.fn == TrainerFn.FITTING
        module = trainer.lightning_module
        with summon_full_params(module, writeback=False, offload_to_cpu=True) if sends else nullcontext():
            output = super()._collect_rank_zero_results(trainer, results)
        self._strategy.barrier()  # the other ranks serve those reads here
        return output

    def _recover_results_in_main_process(self, worker_output: Any, trainer: Trainer) -> None:
        if worker_output.weights_path is not None:
            trainer.lightning_module.configure_model()  # or the weights of layers built there would be dropped
        with loading_weights(trainer.lightning_module):  # also into meta tensors
            super()._recover_results_in_main_process(worker_output, trainer)


class DeferredSignals:
    """Runs Lightning's handlers between batches, on all ranks together.

    They broadcast and save checkpoints, which in the middle of a step would leave the ranks waiting for each other.
    Lightning puts the original handlers back when the run ends.
    """

    def __init__(self, schedule: Schedule, trainer: Trainer, requeue: int | None) -> None:
        self._schedule, self._trainer = schedule, trainer
        # In this order, since the second ends the run. Where both are SIGTERM, its handler includes the requeue.
        self._signals = [None if requeue == signal.SIGTERM else requeue, signal.SIGTERM]
        self._handlers: dict[int, Callable[..., Any]] = {}
        schedule.alarms, schedule.is_alarmed, schedule.on_alarms = [False, False], False, self._act
        for number in filter(None, self._signals) if threading.current_thread() is threading.main_thread() else ():
            if callable(handler := signal.getsignal(number)):
                self._handlers[number] = handler
                signal.signal(number, self._note)

    def before_batch(self) -> None:
        schedule, trainer = self._schedule, self._trainer
        # Before a training batch, Lightning's own broadcast has just spread the word.
        if not trainer.training or schedule.is_alarmed or trainer.world_size == 1:
            pause = Pause.BETWEEN_BATCHES if trainer.training or trainer.predicting else Pause.IN_EVALUATION
            schedule.try_rendezvous("the start of a batch", patience=0, pause=pause)

    def close(self) -> None:
        self._schedule.alarms, self._schedule.on_alarms = [False, False], lambda alarms, pause: None

    def _note(self, number: int, frame: FrameType | None) -> None:
        self._schedule.alarms[self._signals.index(number)] = True

    def _act(self, alarms: list[bool], pause: Pause) -> None:
        for index, number in enumerate(self._signals):
            if alarms[index]:
                try:
                    if number in self._handlers:
                        self._handlers[number](number, None)
                finally:
                    self._schedule.alarms[index] = False  # also if this rank's own copy of the signal came meanwhile
        # Lightning would raise this only on the ranks that have batches left.
        if pause is Pause.IN_EVALUATION and self._trainer.received_sigterm:
            raise SIGTERMException
