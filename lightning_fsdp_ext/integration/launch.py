"""What starts and stops the processes: spawned workers, and signals."""

import signal
import threading
from collections.abc import Callable, Sequence
from contextlib import nullcontext
from types import FrameType
from typing import Any

from lightning_fsdp_ext.checkpoint.restore import loading_weights
from lightning_fsdp_ext.engine.comm.schedule import Schedule
from lightning_fsdp_ext.engine.summon import summon_full_params

from .._lightning import MultiProcessingLauncher, Trainer, TrainerFn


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

    def __init__(self, schedule: Schedule, signals: Sequence[int]) -> None:
        self._schedule = schedule
        self._handlers: dict[int, Callable[..., Any]] = {}
        schedule.alarm = schedule.agreed_alarm = 0
        for number in signals if threading.current_thread() is threading.main_thread() else ():
            if callable(handler := signal.getsignal(number)):
                self._handlers[number] = handler
                signal.signal(number, self._note)

    def run(self) -> None:
        """Call this where all ranks were last at the same rendezvous."""
        schedule = self._schedule
        if number := schedule.agreed_alarm:
            schedule.agreed_alarm = 0
            if schedule.alarm == number:
                schedule.alarm = 0
            if number in self._handlers:
                self._handlers[number](number, None)

    def _note(self, number: int, frame: FrameType | None) -> None:
        self._schedule.alarm = number
