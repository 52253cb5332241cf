"""ExactResume.

Lightning guesses from a checkpoint's counters where its loop was, and has no hook around the making of an iterator or
the fetch of a batch. So the callback wraps those steps of the loops, notes each point from which training can go on,
and leads a resumed run back there.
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

# What comes next at a point.
EPOCH, FETCH, VALIDATION, BATCH_END, EPOCH_END = "epoch", "fetch", "validation", "end of batch", "end of epoch"
_SMALL = 2**20  # bytes of a buffer that is copied at the start of each accumulation window


@dataclass(frozen=True)
class Point:
    next: str
    step: int
    epochs: dict[str, Any]  # Lightning's counters
    batches: dict[str, Any]
    logging_step: int
    reloaded: float  # the epoch in which the loaders were made
    random: Any  # states, by their moments: now, the making of the epoch's iterator, its first fetch, and others
    loaders: list[Any] | None
    buffers: dict[str, torch.Tensor]
    metrics: dict[str, torch.Tensor]  # for schedulers that follow one
    misses_hook: bool  # the module's on_train_batch_end was still to come, and matters


class ExactResume(Callback):
    """Saves each rank's random state and place in the data, so that a resumed run equals an uninterrupted one."""

    def __init__(self) -> None:
        self._trainer: Any = None
        self._point: Point | None = None  # the latest from which training can go on
        self._before_validation: Point | None = None
        self._pending: Point | None = None  # from a checkpoint
        self._loading: Point | None = None
        self._random: dict[str, Any] = {}
        self._behind: tuple[Any, Any] = None, None  # the loaders' states and the random state, before the last fetch
        self._ranks = 0  # that saved the checkpoint
        self._before_hook: object = None
        self._is_running = self._is_validated = self._hook_matters = False

    def setup(self, trainer: Trainer, pl_module: LightningModule, stage: str) -> None:
        if stage == "fit":
            self._trainer, self._point, self._pending, self._is_running = trainer, None, None, False
            for loop, name, wrapper in self._wrappers():
                vars(loop)[name] = partial(wrapper, getattr(type(loop), name).__get__(loop))

    def teardown(self, trainer: Trainer, pl_module: LightningModule, stage: str) -> None:
        for loop, name, _ in self._wrappers() if self._trainer else ():
            vars(loop).pop(name, None)
        for each in places.wrapped_samplers(self._loaders) if self._point and self._trainer else ():
            vars(each).pop("reset", None)
        self._trainer = None

    def on_train_batch_start(self, trainer: Trainer, pl_module: LightningModule, *args: Any) -> None:
        """Not once for the run, since a model that is sharded again gets a new budget."""
        for model in live_models():
            if model.root() is pl_module and model.forward.budget:
                model.forward.budget.may_hold_gradients = False

    # Saving.

    def on_train_batch_end(self, trainer: Trainer, pl_module: LightningModule, *args: Any) -> None:
        """ModelCheckpoint saves after this hook and before the module's, which a resumed run cannot repeat."""
        if type(pl_module).on_train_batch_end is not LightningModule.on_train_batch_end:
            self._before_hook = _traces(pl_module, self._random_state())

    def on_validation_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self._is_validated = True

    def on_train_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self._point, self._is_running = self._now(), False

    def on_save_checkpoint(self, trainer: Trainer, pl_module: LightningModule, checkpoint: dict[str, Any]) -> None:
        now, before = self._pending or self._now(), self._before_validation
        points = [now, before] if now and before and before.step == now.step and before is not now else [now]
        own = Own([[_saved(point) for point in points if point]])
        if isinstance(trainer.strategy, CheckpointingStrategy):
            checkpoint[EACH_RANK] = own
        elif trainer.world_size == 1:
            checkpoint[EACH_RANK] = list(own)
        elif not trainer.interrupted:  # the other ranks may never come
            checkpoint[EACH_RANK] = [None] * trainer.world_size
            dist.all_gather_object(checkpoint[EACH_RANK], own[0])

    def _now(self) -> Point | None:
        """Gradients are not saved, so inside an accumulation window it is the window's start."""
        if not (self._is_running and (point := self._point)):
            return self._point
        trainer, epochs = self._trainer, self._trainer.fit_loop.epoch_progress.current
        if point.next != EPOCH and epochs.processed == epochs.started and self._batch_loop._num_ready_batches_reached():
            return self._note(EPOCH_END if epochs.completed < epochs.processed else EPOCH)
        if trainer.global_step != point.step:
            return self._note(VALIDATION)
        return self._note(BATCH_END) if point.next == VALIDATION and self._is_validated else point

    def _note(self, upcoming: str) -> Point:
        trainer, batches = self._trainer, self._batch_loop.batch_progress.state_dict()
        for counts in (batches["total"], batches["current"]):
            counts.update(dict.fromkeys(counts, counts["ready"]))
        random = {**self._random, "now": self._random_state()}
        if self._trainer.fit_loop._data_fetcher.length is None and upcoming != EPOCH and not batches["is_last_batch"]:
            loaders, random["loaders"] = self._behind  # Lightning holds one batch of such loaders ahead
        else:
            loaders, random["loaders"] = places.loader_states(self._loaders), random["now"]
        small = ((name, b) for name, b in trainer.lightning_module.named_buffers() if b.numel() * b.itemsize <= _SMALL)
        follows = any(config.reduce_on_plateau for config in trainer.lr_scheduler_configs)
        return Point(
            upcoming,
            trainer.global_step,
            trainer.fit_loop.epoch_progress.state_dict(),
            batches,
            self._batch_loop._batches_that_stepped,
            trainer.fit_loop._last_train_dl_reload_epoch,
            random,
            loaders,
            {name: b.clone() for name, b in small} if upcoming == FETCH and trainer.accumulate_grad_batches > 1 else {},
            dict(trainer._logger_connector._callback_metrics) if follows else {},
            self._hook_matters and self._before_hook is not None,
        )

    # Resuming.

    def on_load_checkpoint(self, trainer: Trainer, pl_module: LightningModule, checkpoint: dict[str, Any]) -> None:
        ranks = checkpoint.get(EACH_RANK)
        if trainer.state.fn != "fit" or not (ranks and all(ranks)):
            if trainer.state.fn == "fit" and checkpoint.get("global_step"):
                rank_zero_warn("The checkpoint has no random state or place in the data, so this resume is not exact.")
            return
        # Where a signal found some ranks still validating, all do that again.
        is_level = len({points[0]["next"] for points in ranks}) == 1
        saved = ranks[trainer.global_rank % len(ranks)][0 if is_level else -1]
        self._pending, self._ranks = Point(**{**saved, "random": places.unpacked(saved["random"])}), len(ranks)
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
                loop.on_iteration_done()  # so that none thinks that it is restarting
            fit_loop.epoch_progress.load_state_dict(point.epochs)
            self._trainer._logger_connector._callback_metrics.update(point.metrics)
            if point.next == EPOCH_END:
                self._batch_loop.update_lr_schedulers("epoch", update_plateau_schedulers=True)
                fit_loop.epoch_progress.increment_completed()
                self._pending = replace(point, next=EPOCH, epochs=fit_loop.epoch_progress.state_dict())

    def _return_to(self, point: Point, fetcher: Any) -> None:
        """In the middle of an epoch."""
        trainer, progress = self._trainer, self._batch_loop.batch_progress
        progress.load_state_dict(point.batches)
        done, is_exact = progress.current.ready, self._ranks == trainer.world_size
        if not is_exact:
            window = trainer.accumulate_grad_batches
            done = min(done * self._ranks // trainer.world_size // window * window, trainer.num_training_batches)
            done = trainer.num_training_batches if progress.is_last_batch and fetcher.length else done
            progress.current.load_state_dict(dict.fromkeys(point.batches["current"], done))
        elif any(getattr(loader, "persistent_workers", False) for loader in self._loaders):
            rank_zero_warn("This resume is not exact if the dataset draws random numbers in persistent workers.")
        if is_exact and point.loaders is not None and done:
            self._load_loaders(point, None if progress.is_last_batch else fetcher)
        else:
            self._set_random_state(point, "iterator")
            iter(fetcher)
            self._set_random_state(point, "first")
            places.skip(fetcher, 0 if progress.is_last_batch else done)
        fetcher.fetched = done + len(getattr(fetcher, "batches", ()))
        self._random = dict(point.random)
        self._behind = point.loaders, point.random["loaders"]
        self._set_random_state(point, "now")
        buffers = dict(trainer.lightning_module.named_buffers())
        for name in point.buffers.keys() & buffers.keys() if is_exact else ():
            buffers[name].copy_(point.buffers[name])

    def _load_loaders(self, point: Point, fetcher: Any = None) -> None:
        """They take up a state when they make an iterator."""
        for loader, state in zip(self._loaders, point.loaders or (), strict=False):
            loader.load_state_dict(state)
        self._set_random_state(point, "loaders")
        self._loading = point
        for each in [fetcher] if fetcher else self._loaders:
            iter(each)
        self._loading = None

    def _draw_order(self, key: str, reset: Callable[[], None]) -> None:
        """A stateful loader knows how far it has come in that order, and not the order."""
        if self._loading and key in self._loading.random:
            self._set_random_state(self._loading, key)
        self._random[key] = self._random_state()
        reset()

    # Around the loops' own steps.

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
        if self._pending:
            self._trainer.fit_loop._combined_loader_states_to_load = []
        load_rank_zeros_states()
        for index, each in enumerate(places.wrapped_samplers(self._loaders)):
            each.reset = partial(self._draw_order, f"order {index}", type(each).reset.__get__(each))
        self._random["iterator"] = self._random_state()

    def _start_epoch(self, start: Callable[[], None]) -> None:
        fit_loop, point = self._trainer.fit_loop, self._pending
        if point:
            fit_loop._last_train_dl_reload_epoch = point.reloaded
            self._batch_loop._batches_that_stepped = point.logging_step
        if point and point.next != EPOCH:
            for loader in self._loaders:
                set_sampler_epoch(loader, fit_loop.epoch_progress.current.processed)
            return
        if point:
            self._pending = None
            self._batch_loop.batch_progress.load_state_dict(point.batches)
            if self._ranks == self._trainer.world_size and point.loaders and self._trainer.current_epoch:
                self._load_loaders(point)  # a sampler or a dataset may carry its state from epoch to epoch
            if not self._trainer.current_epoch:  # whose iterator Lightning has made already
                self._set_random_state(point, "iterator")
                iter(fit_loop._data_fetcher)
                self._random["iterator"] = point.random["iterator"]
            self._set_random_state(point, "now")
        self._point = self._note(EPOCH)
        start()

    def _start_batches(self, start: Callable[[Any], None], fetcher: Any) -> None:
        point, self._pending = self._pending, None
        is_new = self._trainer.current_epoch > 0 and not (
            self._trainer.fit_loop.is_resuming or self._batch_loop.restarting
        )
        if is_new:
            self._random["iterator"] = self._random_state()
        start(fetcher)
        if point:
            self._return_to(point, fetcher)
        else:
            self._random["first"] = self._random_state()
            self._behind = None, self._random["first"]
        self._point = self._note(point.next if point else FETCH)
        if point and point.next != FETCH:
            self._batch_loop._skip_next_val = point.next == BATCH_END
            self._batch_loop.on_advance_end(fetcher)

    def _run_batch(self, run: Callable[[Any], None], fetcher: Any) -> None:
        if fetcher.length is None:
            self._behind = places.loader_states(self._loaders), self._random_state()
        run(fetcher)

    def _end_batch(self, end: Callable[[Any], None], fetcher: Any) -> None:
        loop, point = self._batch_loop, self._point
        before, self._before_hook = self._before_hook, None
        if before is not None and before != _traces(self._trainer.lightning_module, self._random_state()):
            self._hook_matters = True
        is_clean = point is None or point.step != self._trainer.global_step or point.next != FETCH
        self._is_validated = loop._skip_next_val
        if is_clean and loop._should_check_val_fx(fetcher):
            self._point = self._before_validation = self._note(VALIDATION)
        try:
            end(fetcher)
        except SIGTERMException:
            if is_clean and not self._trainer.validating:  # it is the step's last act
                self._point = self._note(FETCH)
            raise
        if is_clean:
            self._point = self._note(FETCH)

    @property
    def _batch_loop(self) -> Any:
        return self._trainer.fit_loop.epoch_loop

    @property
    def _loaders(self) -> list[Any]:
        return self._trainer.fit_loop._combined_loader.flattened

    def _random_state(self) -> list[Any]:
        return places.random_state(self._trainer.strategy.root_device, self._loaders)

    def _set_random_state(self, point: Point, when: str) -> None:
        if self._ranks == self._trainer.world_size:
            places.set_random_state(point.random[when], self._trainer.strategy.root_device, self._loaders)


def _traces(module: LightningModule, random_state: list[Any]) -> object:
    """Differs after a write to the module's tensors, or a draw from any generator that a checkpoint restores."""
    tensors = [*module.parameters(), *module.buffers()]
    writes = sum(torch_private.version(tensor) for tensor in tensors if not tensor.is_inference())
    return writes, places.comparable(random_state)


def _saved(point: Point) -> dict[str, Any]:
    on_host = {key: {name: value.cpu() for name, value in vars(point)[key].items()} for key in ("buffers", "metrics")}
    return {**vars(point), **on_host, "random": places.packed(point.random)}
