"""Trials: steps that may run out of memory on any rank, and are taken back afterwards.

A rank that runs out of memory leaves the others in the middle of a step. It drops its work and goes to the sync point
at the end of the trial, where it launches what it still owes and serves requests. The others run on to their next
required sync point, where the names differ, so they raise too. Invariant: the ranks have launched the same collectives
by the time they meet. A failure that would break this ends the run, as it does outside a trial.

For example, rank 1 fails in the backward of block 3. Rank 0 finishes its backward with rank 1 serving, and raises at
"the end of backward". Both then forget the step, and learn that the work does not fit.
"""

import enum
import gc
from collections.abc import Callable, Iterable

import torch
from torch import Tensor

from .comm import sync_points
from .comm.schedule import RanksDisagree
from .compat.device import HOST
from .guard.failures import Health
from .model import running_models
from .tensor.local_shards import has_local_shard, local_shard_of, local_shard_to_write
from .tensor.storage import update_followers
from .world import World


class _Outcome(enum.IntEnum):
    """The greatest over the ranks counts."""

    FINISHED = 0
    LEFT_ALONE = 1  # Another rank did not come to a sync point.
    OUT_OF_MEMORY = 2


def fits(world: World, work: Callable[[], object], is_out_of_memory: Callable[[Exception], bool]) -> bool:
    """Run `work` on all ranks, and return whether it had enough memory on each. No gradients are left afterwards."""
    outcome = _Outcome.FINISHED
    disagreement = ""  # only the text, since an exception would keep the step's activations alive
    try:
        with world.failures.in_trial():
            work()
    except RanksDisagree as error:
        outcome = _Outcome.LEFT_ALONE
        disagreement = str(error)
    except Exception as error:
        if not (is_out_of_memory(error) and world.failures.can_go_on):
            raise
        outcome = _Outcome.OUT_OF_MEMORY
    if outcome is not _Outcome.FINISHED:
        gc.collect()
    for model in running_models():  # Serving the others needs memory.
        model.runtime.reshard()
    spread = None
    while spread is None:
        try:
            spread = world.schedule.sync(sync_points.TRIAL_END, outcome)
        except RanksDisagree as error:  # That has stopped the others, which now come here.
            disagreement = disagreement or str(error)
    if spread.greatest == _Outcome.LEFT_ALONE:
        raise RanksDisagree(disagreement)
    for model in running_models():
        model.forget_step()
    if spread.greatest == _Outcome.OUT_OF_MEMORY:
        world.forget_checks()
    return spread.greatest == _Outcome.FINISHED


class HostCopy:
    """This rank's part of some tensors, in host memory. Nothing is gathered, and no device memory is taken."""

    def __init__(self, world: World, tensors: Iterable[Tensor]) -> None:
        self._world = world
        self._sharded: list[tuple[Tensor, Tensor]] = []
        self._whole: list[tuple[Tensor, Tensor]] = []
        for mesh in world.meshes.values():
            mesh.wait()
        for tensor in dict.fromkeys(tensors):
            if has_local_shard(tensor):
                self._sharded.append((tensor, local_shard_of(tensor).to(HOST, copy=True)))
            else:
                self._whole.append((tensor, tensor.detach().to(HOST, copy=True)))

    @torch.no_grad()
    def write_back(self) -> None:
        """All ranks call this together."""
        with self._world.writes.together(sync_points.TAKING_BACK):
            for tensor, values in self._sharded:
                local_shard_to_write(tensor).copy_(values)  # type: ignore[arg-type]
        update_followers(self._world.writes)
        for tensor, values in self._whole:
            if not torch.equal(tensor.to(HOST), values):  # A constant, such as an expanded mask, may refuse writes.
                tensor.copy_(values)
        self._world.failures.recover_from(Health.HALF_WRITTEN)
