"""`ExactResume`: a resumed run that equals an uninterrupted one.

Lightning guesses from a checkpoint's counters where its loop was, and has no hook around the making of an iterator or
the fetch of a batch. So the callback wraps those steps of the loops, and notes each `Point` from which training can go
on. A checkpoint holds each rank's latest point. No point lies inside an accumulation window, because gradients are not
saved.

For example, a run with windows of 4 batches is saved after 10 batches, so its point is the fetch after 8. The resumed
run sets the random state that the epoch's iterator was made with, makes the iterator, skips 8 batches, and then sets
the random state of the point.
"""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import torch
import torch.distributed as dist

from lightning_fsdp_ext.checkpoint.checkpointer import EACH_RANK, Own
from lightning_fsdp_ext.engine import live_models, torch_private

from .._lightning import Callback, LightningModule, SIGTERMException, Trainer, rank_zero_warn, set_sampler_epoch
from . import places
from .checkpointing import CheckpointingStrategy

# What comes next at a point. Checkpoints store these strings.
EPOCH = "epoch"
FETCH = "fetch"
VALIDATION = "validation"
BATCH_END = "end of batch"
EPOCH_END = "end of epoch"

_MAX_BUFFER_BYTES = 2**20  # Buffers up to this size are copied at the start of each accumulation window.


@dataclass(frozen=True)
class Point:
    """A place in the run from which training can go on. Checkpoints store these fields by name.

    `random` holds the random state of several moments:
    - "now": at this point.
    - "iterator": before the epoch's iterator was made.
    - "first": before the epoch's first fetch.
    - "loaders": when the states in `loaders` were taken.
    - "order N": before the Nth wrapped sampler drew the epoch's order.
    """

    next: str
    step: int
    epochs: dict[str, Any]  # Lightning's epoch counters
    batches: dict[str, Any]  # Lightning's batch counters
    logging_step: int
    reloaded: float  # the epoch in which the loaders were made
    random: dict[str, places.RandomState]
    loaders: list[Any] | None  # the states of the loaders, if all are stateful
    buffers: dict[str, torch.Tensor]  # as they were before the accumulation window changed them
    metrics: dict[str, torch.Tensor]  # for schedulers that monitor a metric
    misses_hook: bool  # the module's on_train_batch_end was still to come, and is known to have an effect


class ExactResume(Callback):
    """Saves each rank's random state and place in the data, so that a resumed run equals an uninterrupted one."""

    def __init__(self) -> None:
        self._trainer: Any = None
        self._is_running = False  # between the start and the end of training

        # For saving.
        self._point: Point | None = None  # the latest point
        self._before_validation: Point | None = None
        self._is_validated = False  # whether the validation after the current batch is over
        self._random: dict[str, Any] = {}  # the random states of this epoch's moments so far
        self._behind: tuple[Any, Any] = (None, None)  # the loaders' states and the random state before the last fetch
        self._before_hook: object = None  # the `_fingerprint` from just before the module's on_train_batch_end
        self._hook_matters = False  # whether that hook has ever changed the fingerprint

        # For resuming.
        self._pending: Point | None = None  # a checkpoint's point that the loop has not reached yet
        self._loading: Point | None = None  # the point whose states the loaders are taking up right now
        self._ranks = 0  # the world size that saved the checkpoint

    def setup(self, trainer: Trainer, pl_module: LightningModule, stage: str) -> None:
        if stage == "fit":
            self._trainer = trainer
            self._point = None
            self._pending = None
            self._is_running = False
            for loop, name, wrapper in self._wrappers():
                original = getattr(type(loop), name).__get__(loop)
                vars(loop)[name] = partial(wrapper, original)

    def teardown(self, trainer: Trainer, pl_module: LightningModule, stage: str) -> None:
        if not self._trainer:
            return
        for loop, name, _ in self._wrappers():
            vars(loop).pop(name, None)
        if self._point:  # Otherwise no epoch has started, and there may be no loaders.
            for sampler in places.wrapped_samplers(self._loaders):
                vars(sampler).pop("reset", None)
        self._trainer = None

    def on_train_batch_start(self, trainer: Trainer, pl_module: LightningModule, *args: Any) -> None:
        """Stop the budget from choosing local accumulation, which rounds differently and depends on free memory.

        This runs for each batch, since a model that is sharded again gets a new budget.
        """
        for model in live_models():
            if model.root() is pl_module and model.budget:
                model.budget.may_hold_gradients = False

    # Saving.

    def on_train_batch_end(self, trainer: Trainer, pl_module: LightningModule, *args: Any) -> None:
        """ModelCheckpoint saves after this hook and before the module's, which a resumed run cannot repeat."""
        if type(pl_module).on_train_batch_end is not LightningModule.on_train_batch_end:
            self._before_hook = _fingerprint(pl_module, self._random_state())

    def on_validation_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self._is_validated = True

    def on_train_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self._point = self._now()
        self._is_running = False

    def on_save_checkpoint(self, trainer: Trainer, pl_module: LightningModule, checkpoint: dict[str, Any]) -> None:
        points = []
        if now := self._pending or self._now():
            points.append(now)
            # Other ranks may still be validating at this step. All ranks then resume from before the validation.
            before = self._before_validation
            if before and before is not now and before.step == now.step:
                points.append(before)
        own = Own([[_saved(point) for point in points]])
        if isinstance(trainer.strategy, CheckpointingStrategy):
            checkpoint[EACH_RANK] = own
        elif trainer.world_size == 1:
            checkpoint[EACH_RANK] = list(own)
        elif not trainer.interrupted:  # After an interruption, the other ranks may never join this collective.
            checkpoint[EACH_RANK] = [None] * trainer.world_size
            dist.all_gather_object(checkpoint[EACH_RANK], own[0])

    def _now(self) -> Point | None:
        """The point to save now. Inside an accumulation window, that is the window's start."""
        point = self._point
        if point is None or not self._is_running:
            return point
        epochs = self._trainer.fit_loop.epoch_progress.current
        is_epoch_processed = point.next != EPOCH and epochs.processed == epochs.started
        if is_epoch_processed and self._batch_loop._num_ready_batches_reached():
            return self._make_point(EPOCH_END if epochs.completed < epochs.processed else EPOCH)
        if self._trainer.global_step != point.step:
            return self._make_point(VALIDATION)
        if point.next == VALIDATION and self._is_validated:
            return self._make_point(BATCH_END)
        return point

    def _make_point(self, upcoming: str) -> Point:
        trainer = self._trainer
        batches = self._batch_loop.batch_progress.state_dict()
        for counts in (batches["total"], batches["current"]):  # At a point, every batch that has begun counts as done.
            counts.update(dict.fromkeys(counts, counts["ready"]))
        random = {**self._random, "now": self._random_state()}
        # For a loader with no length, Lightning has already fetched the next batch.
        is_ahead = trainer.fit_loop._data_fetcher.length is None and upcoming != EPOCH and not batches["is_last_batch"]
        if is_ahead:
            loaders, random["loaders"] = self._behind
        else:
            loaders = places.loader_states(self._loaders)
            random["loaders"] = random["now"]
        starts_window = upcoming == FETCH and trainer.accumulate_grad_batches > 1
        monitors_metric = any(config.reduce_on_plateau for config in trainer.lr_scheduler_configs)
        return Point(
            next=upcoming,
            step=trainer.global_step,
            epochs=trainer.fit_loop.epoch_progress.state_dict(),
            batches=batches,
            logging_step=self._batch_loop._batches_that_stepped,
            reloaded=trainer.fit_loop._last_train_dl_reload_epoch,
            random=random,
            loaders=loaders,
            buffers=_small_buffers(trainer.lightning_module) if starts_window else {},
            metrics=dict(trainer._logger_connector._callback_metrics) if monitors_metric else {},
            misses_hook=self._hook_matters and self._before_hook is not None,
        )

    # Resuming.

    def on_load_checkpoint(self, trainer: Trainer, pl_module: LightningModule, checkpoint: dict[str, Any]) -> None:
        if trainer.state.fn != "fit":
            return
        ranks = checkpoint.get(EACH_RANK)  # for each rank, its latest point and perhaps the one before validation
        if not (ranks and all(ranks)):
            if checkpoint.get("global_step"):
                rank_zero_warn("The checkpoint has no random state or place in the data, so this resume is not exact.")
            return
        # If a signal found some ranks still validating, all ranks validate again.
        ranks_agree = len({points[0]["next"] for points in ranks}) == 1
        own_points = ranks[trainer.global_rank % len(ranks)]
        saved = own_points[0] if ranks_agree else own_points[-1]
        self._pending = Point(**{**saved, "random": places.unpacked(saved["random"])})
        self._ranks = len(ranks)
        if self._pending.misses_hook:
            rank_zero_warn(
                "This resume is not exact: the module's on_train_batch_end changes weights or draws random numbers, "
                "and the checkpoint was saved just before it. Move that code to a callback."
            )
        if len(ranks) != trainer.world_size:
            rank_zero_warn(
                f"The checkpoint was saved by {len(ranks)} ranks, and the world size is now {trainer.world_size}, so "
                "this resume is not exact: the random state is not restored, batches are divided otherwise, and the "
                "epoch goes on after about as many samples as it had seen."
            )

    def on_train_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self._is_running = True
        if point := self._pending:
            fit_loop = self._trainer.fit_loop
            for loop in (fit_loop, self._batch_loop, self._batch_loop.val_loop):
                loop.on_iteration_done()  # This turns off Lightning's own restart logic.
            fit_loop.epoch_progress.load_state_dict(point.epochs)
            self._trainer._logger_connector._callback_metrics.update(point.metrics)
            if point.next == EPOCH_END:
                self._batch_loop.update_lr_schedulers("epoch", update_plateau_schedulers=True)
                fit_loop.epoch_progress.increment_completed()
                self._pending = replace(point, next=EPOCH, epochs=fit_loop.epoch_progress.state_dict())

    def _return_to(self, point: Point, fetcher: Any) -> None:
        """Bring the counters, the loaders, the random state and the buffers to a point in the middle of an epoch."""
        progress = self._batch_loop.batch_progress
        progress.load_state_dict(point.batches)
        done = progress.current.ready
        if not self._is_same_world_size:
            done = self._rescaled(done, fetcher)
            progress.current.load_state_dict(dict.fromkeys(point.batches["current"], done))
        elif any(getattr(loader, "persistent_workers", False) for loader in self._loaders):
            rank_zero_warn("This resume is not exact if the dataset draws random numbers in persistent workers.")
        if self._is_same_world_size and point.loaders is not None and done:
            self._load_loaders(point, None if progress.is_last_batch else fetcher)
        else:
            self._set_random_state(point, "iterator")
            iter(fetcher)
            self._set_random_state(point, "first")
            places.skip(fetcher, 0 if progress.is_last_batch else done)
        prefetched = len(getattr(fetcher, "batches", ()))
        fetcher.fetched = done + prefetched
        self._random = dict(point.random)
        self._behind = (point.loaders, point.random["loaders"])
        self._set_random_state(point, "now")
        if self._is_same_world_size:
            buffers = dict(self._trainer.lightning_module.named_buffers())
            for name in point.buffers.keys() & buffers.keys():
                buffers[name].copy_(point.buffers[name])

    def _rescaled(self, done: int, fetcher: Any) -> int:
        """After a change of world size: how many batches, in whole windows, hold about as many samples as `done`."""
        trainer = self._trainer
        if self._batch_loop.batch_progress.is_last_batch and fetcher.length:
            return trainer.num_training_batches
        batches_per_rank = done * self._ranks // trainer.world_size
        windows = batches_per_rank // trainer.accumulate_grad_batches
        return min(windows * trainer.accumulate_grad_batches, trainer.num_training_batches)

    def _load_loaders(self, point: Point, fetcher: Any = None) -> None:
        """Restore stateful loaders. They take up a loaded state only when they make an iterator."""
        for loader, state in zip(self._loaders, point.loaders or (), strict=False):
            loader.load_state_dict(state)
        self._set_random_state(point, "loaders")
        self._loading = point
        if fetcher:
            iter(fetcher)
        else:
            for loader in self._loaders:
                iter(loader)
        self._loading = None

    def _draw_order(self, key: str, reset: Callable[[], None]) -> None:
        """Wraps a sampler's `reset`. A stateful loader saves its position in the epoch's order, but not the order."""
        if self._loading and key in self._loading.random:
            self._set_random_state(self._loading, key)
        self._random[key] = self._random_state()
        reset()

    # Wrappers of the loops' methods. Each takes the original method as its first argument.

    def _wrappers(self) -> list[tuple[Any, str, Callable[..., None]]]:
        fit_loop = self._trainer.fit_loop
        return [
            (fit_loop, "_load_combined_loader_states", self._before_first_iterator),
            (fit_loop, "on_advance_start", self._start_epoch),
            (self._batch_loop, "on_run_start", self._start_batches),
            (self._batch_loop, "advance", self._run_batch),
            (self._batch_loop, "on_advance_end", self._end_batch),
        ]

    def _before_first_iterator(self, load_rank_zeros_states: Callable[[], None]) -> None:
        if self._pending:  # Lightning would give rank zero's loader states to every rank.
            self._trainer.fit_loop._combined_loader_states_to_load = []
        load_rank_zeros_states()
        for index, sampler in enumerate(places.wrapped_samplers(self._loaders)):
            original = type(sampler).reset.__get__(sampler)
            sampler.reset = partial(self._draw_order, f"order {index}", original)
        self._random["iterator"] = self._random_state()

    def _start_epoch(self, start: Callable[[], None]) -> None:
        fit_loop = self._trainer.fit_loop
        if point := self._pending:
            fit_loop._last_train_dl_reload_epoch = point.reloaded
            self._batch_loop._batches_that_stepped = point.logging_step
            if point.next != EPOCH:  # The epoch started before the save, so its hooks must not run again.
                for loader in self._loaders:
                    set_sampler_epoch(loader, fit_loop.epoch_progress.current.processed)
                return
            self._pending = None
            self._return_to_epoch_start(point)
        self._point = self._make_point(EPOCH)
        start()

    def _return_to_epoch_start(self, point: Point) -> None:
        self._batch_loop.batch_progress.load_state_dict(point.batches)
        if self._trainer.current_epoch == 0:  # Lightning has already made the first epoch's iterator.
            self._set_random_state(point, "iterator")
            iter(self._trainer.fit_loop._data_fetcher)
            self._random["iterator"] = point.random["iterator"]
        elif self._is_same_world_size and point.loaders:
            self._load_loaders(point)  # A sampler or a dataset may carry its state from epoch to epoch.
        self._set_random_state(point, "now")

    def _start_batches(self, start: Callable[[Any], None], fetcher: Any) -> None:
        point = self._pending
        self._pending = None
        is_restart = self._trainer.fit_loop.is_resuming or self._batch_loop.restarting
        makes_iterator = self._trainer.current_epoch > 0 and not is_restart
        if makes_iterator:
            self._random["iterator"] = self._random_state()
        start(fetcher)
        if point:
            self._return_to(point, fetcher)
        else:
            self._random["first"] = self._random_state()
            self._behind = (None, self._random["first"])
        self._point = self._make_point(point.next if point else FETCH)
        if point and point.next != FETCH:  # The end of the saved batch is still to come.
            self._batch_loop._skip_next_val = point.next == BATCH_END
            self._batch_loop.on_advance_end(fetcher)

    def _run_batch(self, run: Callable[[Any], None], fetcher: Any) -> None:
        # A loader that has run dry would start a new epoch from the state that it has by now.
        if fetcher.length is None and not self._trainer.fit_loop._data_fetcher.done:
            self._behind = (places.loader_states(self._loaders), self._random_state())
        run(fetcher)

    def _end_batch(self, end: Callable[[Any], None], fetcher: Any) -> None:
        before = self._before_hook
        self._before_hook = None
        if before is not None and before != _fingerprint(self._trainer.lightning_module, self._random_state()):
            self._hook_matters = True
        loop = self._batch_loop
        point = self._point
        is_mid_window = point is not None and point.next == FETCH and point.step == self._trainer.global_step
        self._is_validated = loop._skip_next_val
        if not is_mid_window and loop._should_check_val_fx(fetcher):
            self._before_validation = self._make_point(VALIDATION)
            self._point = self._before_validation
        try:
            end(fetcher)
        except SIGTERMException:
            # Outside validation, Lightning raises this as the last thing in `end`, so the batch is complete.
            if not is_mid_window and not self._trainer.validating:
                self._point = self._make_point(FETCH)
            raise
        if not is_mid_window:
            self._point = self._make_point(FETCH)

    @property
    def _batch_loop(self) -> Any:
        return self._trainer.fit_loop.epoch_loop

    @property
    def _loaders(self) -> list[Any]:
        return self._trainer.fit_loop._combined_loader.flattened

    @property
    def _is_same_world_size(self) -> bool:
        return self._ranks == self._trainer.world_size

    def _random_state(self) -> places.RandomState:
        return places.random_state(self._trainer.strategy.root_device, self._loaders)

    def _set_random_state(self, point: Point, moment: str) -> None:
        if self._is_same_world_size:
            places.set_random_state(point.random[moment], self._trainer.strategy.root_device, self._loaders)


def _fingerprint(module: LightningModule, random_state: places.RandomState) -> object:
    """Changes with a write to the module's tensors, or a draw from any generator that a checkpoint restores."""
    tensors = [*module.parameters(), *module.buffers()]
    writes = sum(torch_private.version(tensor) for tensor in tensors if not tensor.is_inference())
    return writes, places.comparable(random_state)


def _small_buffers(module: LightningModule) -> dict[str, torch.Tensor]:
    buffers = module.named_buffers()
    return {name: buffer.clone() for name, buffer in buffers if buffer.numel() * buffer.itemsize <= _MAX_BUFFER_BYTES}


def _saved(point: Point) -> dict[str, Any]:
    return {
        **vars(point),
        "buffers": {name: buffer.cpu() for name, buffer in point.buffers.items()},
        "metrics": {name: metric.cpu() for name, metric in point.metrics.items()},
        "random": places.packed(point.random),
    }
