"""Ranks that skip a batch or run dry, under the Trainer.

Both come to the same thing: a rank has no loss for a batch that the others train on. It follows them through the rest
of their `training_step` (see `following.py`), and then returns a loss of zero that reaches no parameter. Invariant:
outside `training_step`, all ranks run the same hooks, backwards and updates.

For example, rank 1 catches an OutOfMemoryError and returns None, while rank 0 goes on and logs its loss with
`sync_dist=True`. Rank 1 serves rank 0's gathers, takes part in that log, and then adds zeros to the backward. Under
manual optimization the backward and the update are inside `training_step`, so it follows through those too.
"""

from collections.abc import Callable, Mapping
from functools import partial
from typing import Any

from torch.optim import Optimizer

from lightning_fsdp_ext.engine import Pause, World, cues, models_of, sync_points, torch_private

from .._lightning import DataLoaderIterFetcher, Trainer
from . import logs
from .following import STEP, Following, zero_loss
from .overrides import Overrides
from .padding import PaddedFetcher, agree_on_length


class _NoOutputs(dict[str, Any]):
    """What the batch hooks get as `outputs` on a rank that had no loss."""

    def __missing__(self, key: str) -> Any:
        raise KeyError(
            f"The outputs have no {key!r}, since this rank has skipped the batch or run out of batches. They hold only "
            f"a loss of 0. Let the hook check `{key!r} in outputs`."
        )


class UnevenBatches(Following):
    """Lasts for one `fit` on several ranks."""

    def __init__(self, trainer: Trainer, world: World, syncs_buffers: bool) -> None:
        super().__init__(world, trainer.strategy.root_device)
        self.skipped = 0  # batches for which this rank's `training_step` has returned no loss
        self.has_run_backward = False  # in the latest `training_step`
        self.has_no_rank_a_loss = False  # from the latest `training_step`
        self._has_trained = False  # in the latest `training_step`
        self._trainer = trainer
        self._logs = logs.TrainingLogs(trainer, world.control)
        self._schedule = world.schedule
        self._syncs_buffers = syncs_buffers
        self._fetcher = PaddedFetcher(world.schedule)
        self._overrides = Overrides()
        self._wrap_data(trainer.fit_loop, self._overrides)  # `estimated_stepping_batches` may ask before `start`.

    def start(self) -> None:
        """This comes after the callbacks' `setup`, so that these overrides enclose those of `ExactResume`."""
        self._wrap_batches(self._trainer.fit_loop, self._overrides)
        if not self._is_automatic:
            self._overrides.add(self._trainer.precision_plugin, "clip_gradients", self._clip)

    def wrap(self, fit_loop: Any, overrides: Overrides) -> None:
        """For a loop other than the Trainer's own."""
        self._wrap_data(fit_loop, overrides)
        self._wrap_batches(fit_loop, overrides)

    def close(self) -> None:
        self._overrides.undo()

    def _wrap_data(self, fit_loop: Any, overrides: Overrides) -> None:
        overrides.add(fit_loop, "setup_data", partial(agree_on_length, self._schedule, fit_loop))

    def _wrap_batches(self, fit_loop: Any, overrides: Overrides) -> None:
        epoch_loop = fit_loop.epoch_loop
        overrides.add(epoch_loop, "run", self._run_epoch)
        overrides.add(epoch_loop, "advance", self._run_batch)
        overrides.add(epoch_loop.automatic_optimization, "run", self._optimize)
        overrides.add(epoch_loop.manual_optimization, "run", self._optimize)
        overrides.add(epoch_loop._results, "log", self._log)

    @property
    def _is_automatic(self) -> bool:
        return self._trainer.lightning_module.automatic_optimization

    # The step.

    def training_step(self, step: Callable[[], Any]) -> Any:
        self.has_led = False
        self.has_run_backward = False
        self.has_no_rank_a_loss = False
        self.lead()
        try:
            output = None if self._fetcher.is_filler else step()
            # A manual step often returns None after it has trained.
            self._has_trained = output is not None or (self.has_run_backward and not self._is_automatic)
            if not (self._has_trained or self._fetcher.is_filler):
                self.skipped += 1
            if self._is_automatic:
                return output if self._has_trained else self._stand_in_loss()
            if (self.has_led or not self._has_trained) and self._follow_in_step():
                self.catch_up(is_source=self.has_led)
            return output
        finally:
            self.stop_leading()

    def _stand_in_loss(self) -> Any:
        self.has_no_rank_a_loss = self._follow_in_step()
        return zero_loss(self._device)

    def _follow_in_step(self) -> bool:
        with self._trainer.precision_plugin.train_step_context():  # It may set the dtype of what Lightning logs.
            return self.follow()

    # Wrappers of Lightning's methods. Each takes the original method as its first argument.

    def _run_epoch(self, run: Callable[[Any], None], fetcher: Any) -> None:
        followed = self._schedule.times_followed
        self._logs.start_epoch()
        try:
            run(fetcher)
        finally:
            self._fetcher.forget()
        self._schedule.sync(sync_points.EPOCH_END, pause=Pause.IF_ASKED)
        if self._schedule.times_followed != followed:
            self._logs.align_epoch()

    def _run_batch(self, advance: Callable[[Any], None], fetcher: Any) -> None:
        if not isinstance(fetcher, DataLoaderIterFetcher):  # With that one, `training_step` does its own fetching.
            batches_done = self._trainer.fit_loop.epoch_loop.batch_progress.current.ready
            fetcher = self._fetcher.stand_in_for(fetcher, self._trainer.num_training_batches, batches_done)
        self._logs.start_batch()
        self.lead()  # A follower may be waiting while this rank is still in a hook before `training_step`.
        try:
            advance(fetcher)
        finally:
            self.stop_leading()

    def _optimize(self, optimize: Callable[..., Any], *args: Any) -> Any:
        followed = self._schedule.times_followed
        output = optimize(*args)
        if self._schedule.times_followed == followed:
            return output
        self._share_results()
        return output if self._has_trained else _NoOutputs(output)

    def _share_results(self) -> None:
        """After a step in which some rank followed, the first rank that has trained stands in for it."""
        control = self._world.control
        nobody = control.size
        source = self._schedule.sync(sync_points.UNEVEN_STEP_END, control.rank if self._has_trained else nobody).least
        if source == nobody:
            return
        self._logs.share_step(source, self._has_trained)
        # The next broadcast spreads rank zero's buffers, so they would never change again once it has run dry.
        is_rank_zero_dry = control.broadcast(self._fetcher.is_filler)
        if is_rank_zero_dry and self._syncs_buffers:
            for model in models_of(self._trainer.lightning_module):
                model.sync_buffers(source)

    @torch_private.never_compiled
    def _log(self, log: Callable[..., None], hook: str, name: str, value: Any, **options: Any) -> None:
        self._logs.note(hook, name)
        if not logs.reduces_now(value, options):
            log(hook, name, value, **options)
            return
        with self.acting(partial(logs.cue, hook, name, value, options)):
            log(hook, name, value, **options)

    def _clip(self, clip: Callable[..., None], optimizer: Any, *args: Any, **kwargs: Any) -> None:
        unwrapped = optimizer if optimizer in self._trainer.optimizers else optimizer.optimizer
        with self.clipping(unwrapped, "clip", *args, **kwargs):
            clip(optimizer, *args, **kwargs)

    # What `Following` needs.

    def _take(self, cue: cues.Cue) -> None:
        if cue.action == logs.ACTION:
            self._logs.log_neutral(cue.details, cue.values)
        else:
            super()._take(cue)

    def _known_optimizers(self) -> Mapping[int, Optimizer]:
        return dict(enumerate(self._trainer.optimizers))

    def _schedulers(self) -> list[Any]:
        return [config.scheduler for config in self._trainer.lr_scheduler_configs]

    def _loss_scaler(self) -> Any:
        return self._trainer.scaler

    def _repeat(self, action: str, optimizer: int, *args: Any, **kwargs: Any) -> None:
        if action == STEP:  # Lightning's wrapper of the optimizer counts `global_step`.
            self._trainer.strategy._lightning_optimizers[optimizer].step()
        else:
            self._trainer.precision_plugin.clip_gradients(self._trainer.optimizers[optimizer], *args, **kwargs)
