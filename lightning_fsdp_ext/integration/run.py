"""A module's sharded run, as the Trainer's strategy and Fabric's both drive it.

DDP's wrapper does more than average gradients. It broadcasts buffers before certain forwards, and decides which
backward is averaged. Our module is sharded in place and has no such wrapper, so a `Run` does these things when DDP
would. Lightning's hooks reach the engine's objects through this file.

All ranks create a run together, and end it together. A training batch goes like this:

    if run.is_stale:
        run.shard_again()                   # the user has called unshard(), or changed the dtype
    with run.batch(syncs_buffers=True):     # broadcasts buffers if they are due
        loss = module(inputs)
    run.note_forward(through_wrapper=True)  # buffers are due again, unless this was under no_sync()
    with run.armed():
        loss.backward()                     # is averaged, as under DDP
"""

import weakref
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext
from datetime import timedelta
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from lightning_fsdp_ext.checkpoint.team import open_world
from lightning_fsdp_ext.diagnostics import memory, report
from lightning_fsdp_ext.diagnostics.advice import Adviser
from lightning_fsdp_ext.engine import (
    Arming,
    Averaging,
    Pause,
    Schedule,
    Settings,
    ShardedModel,
    World,
    live_models,
    models_of,
    move_model_to_host,
    shard,
    sync_points,
)
from lightning_fsdp_ext.engine import step as optim

from .._lightning import rank_zero_info, rank_zero_warn


class Run:
    """Lasts for one Trainer call, or for as long as the module that `fabric.setup()` returns."""

    def __init__(
        self,
        module: nn.Module,
        make_settings: Callable[[nn.Module], Settings],
        device: torch.device,
        timeout: timedelta | None,
        adviser: Adviser,
        owners: Sequence["Run"] = (),
    ) -> None:
        """Shards the module. `owners` are earlier runs that share parameters with it, and go on averaging those."""
        self.module = module
        self.buffers_are_due = True  # DDP broadcasts buffers before its first forward
        self._make_settings = make_settings
        self._device = device
        self._timeout = timeout
        self._adviser = adviser
        self._owners = owners
        self.engine = self._shard()

    # Sharding.

    @property
    def is_stale(self) -> bool:
        """Whether the module must be sharded again before it trains."""
        return self.engine.stale

    @property
    def is_unsharded(self) -> bool:
        """Whether the user has called `unshard()`, or another run has taken the module over."""
        return self.engine.detached

    def shard_again(self) -> None:
        self.engine = self._shard()

    def owns_parameters_of(self, other: nn.Module) -> bool:
        return other is not self.module and not self.is_unsharded and self.engine.owns_any(other.parameters())

    def _shard(self) -> ShardedModel:
        owned_elsewhere = {param for owner in self._owners for param in owner.engine.names}
        settings = self._make_settings(self.module)
        return shard(self.module, World.get(self._timeout), self._device, settings, owned_elsewhere)

    # The start-up report.

    def report_layout(self, sharding_strategy: str, notices: Sequence[str]) -> None:
        for text in (report.table(self.engine, sharding_strategy), *notices):
            rank_zero_info(text)
        if warning := report.imbalance(self.engine):
            rank_zero_warn(warning)

    def report_warnings(self) -> None:
        for warning in self.engine.warnings:
            rank_zero_warn(warning)

    # Batches.

    @contextmanager
    def batch(self, syncs_buffers: bool, advises: bool = True, buffer_source: int = 0) -> Iterator[None]:
        """Around a training or evaluation step, or a call of Fabric's module."""
        if self.buffers_are_due and syncs_buffers:
            self.engine.sync_buffers(buffer_source)
        with self.engine.batch():
            memory.LEDGER.start_batch(self.engine)
            if advises:
                for advice in self._adviser.in_batch(self.engine):
                    rank_zero_info(advice)
            yield

    def note_forward(self, through_wrapper: bool) -> None:
        """DDP broadcasts buffers before a forward if its wrapper's previous forward prepared an averaged backward."""
        self.buffers_are_due = through_wrapper and torch.is_grad_enabled() and self.engine.reducer.ends_window

    def expect_next_batch(self, is_expected: bool) -> None:
        """Weights stay gathered after a backward only if another training batch follows."""
        self.engine.runtime.keep.between_batches.is_followed = is_expected

    def free_kept_weights(self) -> None:
        """Free the weights that were kept between micro-batches."""
        self.engine.free_kept_weights()

    # Which backward is averaged.

    @property
    def trains(self) -> bool:
        return self.engine.settings.trains

    def armed(self) -> AbstractContextManager[None]:
        """Every backward inside this is averaged, or accumulated if it is also inside `no_sync`."""
        return self.engine.arming.held()

    def arm_backward_of(self, output: Any) -> None:
        """What DDP's wrapper does at the end of its forward."""
        for run in (self, *self._owners):
            run.engine.arming.after_forward(output)

    def expect_backward(self, loss: Tensor) -> None:
        self.engine.expect_backward(loss)

    @contextmanager
    def no_sync(self) -> Iterator[None]:
        """Around the micro-batches before an accumulation window's last."""
        with ExitStack() as stack:
            for run in (self, *self._owners):
                stack.enter_context(run.engine.no_sync())
            yield

    # The end.

    @property
    def schedule(self) -> Schedule:
        return self.engine.world.schedule

    @property
    def is_on_gpu(self) -> bool:
        return self.engine.mesh.backend.is_gpu

    def finish_together(self) -> None:
        """Wait for the other ranks, and free the gathered weights. After a failure, no rank waits for another."""
        engine = self.engine
        if engine.world.failures.has_raised:
            return
        engine.mesh.checks.poll(wait=True)
        with engine.world.monitor.without_timeout():  # rank zero may be exporting the model in a last hook
            engine.world.schedule.sync(sync_points.RUN_END, pause=Pause.BETWEEN_BATCHES)
        engine.runtime.reshard()
        if self.is_on_gpu:  # the gradients are about to move to the host
            engine.finish_reduce()

    def release(self) -> None:
        """From now on the ranks need not act together. The parameters stay sharded."""
        self.engine.release()
        self._adviser.stop(self.engine)

    def release_when_collected(self, holder: object) -> weakref.finalize:
        """Release the present engine once `holder` is garbage. A released rank still serves the others' gathers."""
        finalizer = weakref.finalize(holder, self.engine.release)
        finalizer.atexit = False
        return finalizer

    def move_to_host(self) -> None:
        move_model_to_host(self.module, self.engine)


# For code that has only the module, and no run: `trainer.model`, and callbacks that may be pickled.


def arm_backward_of(module: nn.Module, output: Any) -> None:
    for model in models_of(module):
        model.arming.after_forward(output)


def no_sync(module: nn.Module) -> AbstractContextManager[None]:
    """The user's own `no_sync()`, in which gradients stay rank-local as under DDP."""
    return _arming(module).putting_off(Averaging.NO_SYNC)


def syncs_gradients(module: nn.Module) -> bool:
    return _arming(module).wanted is Averaging.NOW


def set_syncs_gradients(module: nn.Module, syncs: bool) -> None:
    _arming(module).wanted = Averaging.NOW if syncs else Averaging.NO_SYNC


def _arming(module: nn.Module) -> Arming:
    return models_of(module)[0].arming


def averaging_weights() -> AbstractContextManager[Any]:
    """Around an update of averaged weights, which all ranks run. Its writes then share one sync point."""
    models = live_models()
    return models[0].world.writes.together(sync_points.AVERAGING_WEIGHTS) if models else nullcontext()


# The world, which outlives a run.


def adapt_optimizer(optimizer: Optimizer, could_step_in_backward: bool = False) -> None:
    optim.adapt(optimizer, World.get())
    memory.LEDGER.add_optimizer(optimizer, could_step_in_backward)


def watch_for_failures(timeout: timedelta | None, is_ending: Callable[[], bool]) -> None:
    """From now on, a rank that fails stops the others, which would otherwise wait for it until the time-out."""
    world = World.get(timeout)
    world.failures.explain = memory.explain
    if world.size > 1:
        world.failures.start(world.groups.abort, is_ending)


def announce_failure(exception: BaseException) -> None:
    if world := open_world():
        world.failures.has_raised = True
        world.failures.explain(exception)
        world.failures.announce(exception)


def stop_watching_for_failures() -> bool:
    """Returns whether the device can be used. After a failure, it may be stuck in a collective."""
    world = open_world()
    if world is None:
        return True
    is_device_usable = not world.failures.has_raised or world.unblock_device()
    world.failures.stop()
    return is_device_usable
