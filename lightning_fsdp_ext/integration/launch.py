"""Starting the ranks: the default process group, and spawned workers."""

import weakref
from collections.abc import Callable
from contextlib import nullcontext
from datetime import timedelta
from typing import Any

import torch.distributed as dist

from lightning_fsdp_ext.checkpoint.restore import loading_weights
from lightning_fsdp_ext.engine import summon_full_params, torch_private

from .._lightning import MultiProcessingLauncher, Trainer, TrainerFn
from . import run

_LEAST_START_TIMEOUT = timedelta(minutes=2)  # the other processes must import torch, however short the time-out
_LIGHTNINGS_GROUPS: "weakref.WeakSet[Any]" = weakref.WeakSet()  # default groups that the user did not create


def start_world(strategy: Any, start: Callable[[], None], is_ending: Callable[[], bool] = lambda: False) -> None:
    """Call `start`, which is Lightning's own setup of the default group, and then apply the strategy's time-out.

    Lightning reuses a default group that exists already. One from an earlier run would keep that run's time-out, so it
    gets the new one. A group that the user created keeps its own.
    """
    is_new = not dist.is_initialized()
    timeout = strategy._timeout
    if timeout:
        strategy._timeout = max(timeout, _LEAST_START_TIMEOUT)
    try:
        start()
    finally:
        strategy._timeout = timeout
    if is_new:
        _LIGHTNINGS_GROUPS.add(dist.group.WORLD)
    if timeout and dist.group.WORLD in _LIGHTNINGS_GROUPS:
        torch_private.set_timeout(timeout, dist.group.WORLD)
    run.watch_for_failures(timeout, is_ending)


class SpawnLauncher(MultiProcessingLauncher):
    """Brings the unsharded weights back to the parent process, from the first rank of its node."""

    def _collect_rank_zero_results(self, trainer: Trainer, results: Any) -> Any:
        sends_weights = self._strategy.local_rank == 0 and trainer.state.fn == TrainerFn.FITTING
        module = trainer.lightning_module
        with summon_full_params(module, writeback=False, offload_to_cpu=True) if sends_weights else nullcontext():
            output = super()._collect_rank_zero_results(trainer, results)
        self._strategy.barrier()  # the other ranks serve the sender's gathers while they wait here
        return output

    def _recover_results_in_main_process(self, worker_output: Any, trainer: Trainer) -> None:
        if worker_output.weights_path is not None:
            trainer.lightning_module.configure_model()  # or the weights of layers built there would be dropped
        with loading_weights(trainer.lightning_module):  # lets the weights load into meta tensors too
            super()._recover_results_in_main_process(worker_output, trainer)
