"""`BatchSizeFinder`: the largest batch size that fits on every rank.

Each size gets a trial of a few real steps, which all ranks run together (see `engine/trial.py`). Invariant: a trial
leaves nothing behind. It runs on loops of its own, so the Trainer's counters never move, and a `Rollback` takes back
its updates and its random draws.

For example, 32 samples fit on both ranks and 64 only on rank 0. Both ranks try 2, 4, ..., 64, both learn that the last
trial failed, and both train with 32 as if the script had said so.
"""

import copy
import enum
import gc
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any, cast

import torch

from lightning_fsdp_ext.engine import Health, World, backend_of, fits

from .._lightning import (
    DummyLogger,
    LightningModule,
    MisconfigurationException,
    PassThroughProfiler,
    Trainer,
    TrainerFn,
    callbacks,
    is_oom_error,
    lightning_hasattr,
    lightning_setattr,
    loops,
    rank_zero_info,
    rank_zero_warn,
    set_sampler_epoch,
    sized_len,
)
from .overrides import Overrides
from .rollback import Rollback
from .strategy import FSDPExtStrategy


class _Verdict(enum.Enum):
    TOO_LARGE = "is too large"
    FITS = "fits"
    FITS_ALL_DATA = "fits, and an epoch is one batch"


class BatchSizeFinder(callbacks.BatchSizeFinder):
    """Sets the largest batch size that fits on every rank. Under another strategy it is Lightning's finder.

    Args:
        mode: "power" doubles the size until it does not fit. "binsearch" then searches between the last two sizes.
        steps_per_trial: The optimizer steps, or the evaluation batches, with which each size is tried.
        init_val: The first size to try.
        max_trials: The search ends after this many sizes have fitted.
        batch_arg_name: The attribute of the module, the datamodule or their hparams that holds the batch size.
        margin: The share by which "binsearch" lowers its result.
        max_val: The largest size to try.
    """

    def setup(self, trainer: Trainer, pl_module: LightningModule, stage: str | None = None) -> None:
        if not isinstance(trainer.strategy, FSDPExtStrategy):
            super().setup(trainer, pl_module, stage)
            return
        for name in ("steps_per_trial", "init_val", "max_trials", "max_val"):
            value = getattr(self, f"_{name}")
            if not isinstance(value, int) or value < 1:
                raise ValueError(f"BatchSizeFinder({name}={value!r}) is not allowed. Give a positive integer.")
        if not _main_loop(trainer)._data_source.is_module():
            raise MisconfigurationException(
                "BatchSizeFinder cannot change a dataloader that was passed to the Trainer. Make it in your "
                f"LightningModule or LightningDataModule, from the attribute {self._batch_arg_name}."
            )
        if not lightning_hasattr(pl_module, self._batch_arg_name):
            raise MisconfigurationException(
                f"BatchSizeFinder finds no attribute {self._batch_arg_name} in the module, the datamodule or their "
                "hparams. Add it, or set batch_arg_name."
            )

    def scale_batch_size(self, trainer: Trainer, pl_module: LightningModule) -> None:
        """Search now. All ranks must call this together, before a loop or an epoch starts."""
        if not isinstance(trainer.strategy, FSDPExtStrategy):
            super().scale_batch_size(trainer, pl_module)
            return
        if trainer.fast_dev_run:  # type: ignore[attr-defined]
            rank_zero_warn("BatchSizeFinder does not search, since fast_dev_run is on.")
            self.optimal_batch_size = None
            return
        with _Trials(trainer, self._batch_arg_name, self._steps_per_trial) as trials:
            size = self._search(trials.judge)
            trials.settle_on(size)
        self.optimal_batch_size = size
        rank_zero_info(f"fsdp_ext: {self._batch_arg_name} is now {size} on each rank.")

    def _search(self, judge: Callable[[int], _Verdict]) -> int:
        largest_fit = 0
        smallest_failure = None
        successes = 0
        size = min(self._init_val, self._max_val)
        while True:
            verdict = judge(size)
            rank_zero_info(f"fsdp_ext: {self._batch_arg_name} {size} {verdict.value}.")
            if verdict is _Verdict.TOO_LARGE:
                smallest_failure = size
            else:
                largest_fit = size
                successes += 1
            if verdict is _Verdict.FITS_ALL_DATA or largest_fit == self._max_val or successes == self._max_trials:
                break
            if smallest_failure is None:
                size = min(2 * size, self._max_val)
            elif smallest_failure == largest_fit + 1 or (largest_fit and self._mode == "power"):
                break
            else:
                size = (largest_fit + smallest_failure) // 2
        if not largest_fit:
            raise torch.OutOfMemoryError(
                f"Even with {self._batch_arg_name}=1, some rank runs out of memory or skips half of its batches, or "
                "no rank gets a batch. To save memory, use more ranks, activation_checkpointing_policy or cpu_offload."
            )
        return max(1, int(largest_fit * (1 - self._margin))) if self._mode == "binsearch" else largest_fit


class _Trials:
    """A context for the trials of one search."""

    def __init__(self, trainer: Trainer, name: str, steps: int) -> None:
        self._trainer = trainer
        self._strategy = cast(Any, trainer.strategy)
        self._run = self._strategy._run
        self._world: World = self._run.engine.world
        self._name = name
        self._steps = steps
        self._buffers_are_due = self._run.buffers_are_due
        self._rollback = Rollback(trainer, self._world)
        self._overrides = Overrides()

    def __enter__(self) -> "_Trials":
        self._overrides.add(self._strategy, "process_dataloader", self._note_loader)
        return self

    def __exit__(self, *error: object) -> None:
        self._overrides.undo()

    def judge(self, size: int) -> _Verdict:
        """The answer is the same on all ranks."""
        trainer, uneven = self._trainer, self._strategy._uneven
        lightning_setattr(trainer.lightning_module, self._name, size)
        skipped_before = uneven.skipped if uneven else 0
        try:
            with self._on_new_loop() as loop:
                has_fitted = fits(self._world, lambda: self._run_steps(loop), _is_out_of_memory)
                lengths = _lengths(loop)
                # A `training_step` that catches the error and skips its batch hides the failure.
                skipped = uneven.skipped - skipped_before if uneven else 0
                is_skipping = skipped > 0 and 2 * skipped >= loop.total_batch_idx + 1
        except BaseException:
            self._world.failures.worsen(Health.HALF_WRITTEN)  # No checkpoint may hold a trial's weights.
            raise
        flags = [is_skipping, lengths != {0}, not lengths <= {0, 1}]
        any_skipping, any_batches, any_more_batches = self._world.control.all_reduce_max(flags)
        self._take_back()
        if not has_fitted or any_skipping or not any_batches:
            return _Verdict.TOO_LARGE
        return _Verdict.FITS if any_more_batches else _Verdict.FITS_ALL_DATA

    def settle_on(self, size: int) -> None:
        """Set the size, and make again the loaders that the Trainer has made with the old one."""
        trainer = self._trainer
        lightning_setattr(trainer.lightning_module, self._name, size)
        if self._run.engine.budget:  # It only ever shrinks, and has seen the trials that filled the memory.
            self._run.shard_again()
        loop = _main_loop(trainer)
        if trainer.state.fn == TrainerFn.FITTING:
            loop.epoch_loop.val_loop._combined_loader = None
            if loop._combined_loader is not None:
                loop._combined_loader = None
                loop.setup_data()
                for loader in loop._combined_loader.flattened:
                    set_sampler_epoch(loader, loop.epoch_progress.current.processed)
        else:
            loop.setup_data()
            loop.reset()
        self._rollback.restore_random_state()

    def _note_loader(self, process: Callable[[Any], Any], loader: Any) -> Any:
        self._rollback.add_loader(loader)
        return process(loader)

    def _take_back(self) -> None:
        self._rollback.restore()
        self._run.buffers_are_due = self._buffers_are_due
        gc.collect()
        backend_of(self._strategy.root_device).empty_cache()  # Blocks of one trial's sizes would fragment the next.

    def _run_steps(self, loop: Any) -> None:
        trainer = self._trainer
        try:
            loop.run()
            if trainer.state.fn == TrainerFn.FITTING and trainer.enable_validation and loop.max_batches:
                trainer.lightning_module.on_validation_model_zero_grad()
                trainer.validating = True
                loop.epoch_loop.val_loop.run()
        finally:
            if trainer._results is not None:  # A rank that has failed needs the batch's memory to serve the others.
                trainer._results.batch = None

    @contextmanager
    def _on_new_loop(self) -> Iterator[Any]:
        """Give the Trainer a loop of a few steps, with no callbacks, loggers or profiler."""
        trainer: Any = self._trainer
        attributes = dict(vars(trainer))
        hook = trainer.lightning_module._current_fx_name
        overrides = Overrides()
        loop = self._new_fit_loop(overrides) if trainer.state.fn == TrainerFn.FITTING else self._new_evaluation_loop()
        loop._data_source = _main_loop(trainer)._data_source
        try:
            setattr(trainer, _LOOP_NAMES[trainer.state.fn], loop)
            trainer.state = copy.copy(trainer.state)
            trainer.callbacks = []
            trainer.loggers = [DummyLogger()] if trainer.loggers else []
            trainer.log_every_n_steps = 0
            trainer.profiler = PassThroughProfiler()
            trainer._logger_connector = type(trainer._logger_connector)(trainer)
            trainer.val_check_interval = 1.0
            if isinstance(trainer.limit_train_batches, float) and trainer.limit_train_batches:
                trainer.limit_train_batches = 1.0  # Lightning refuses a share that comes to less than one batch.
            for limit in ("limit_val_batches", "limit_test_batches", "limit_predict_batches"):
                setattr(trainer, limit, self._steps if getattr(trainer, limit) else 0)
            yield loop
            loop.teardown()
        finally:
            overrides.undo()
            trainer.lightning_module._current_fx_name = hook
            for name in vars(trainer).keys() - attributes.keys():
                delattr(trainer, name)
            vars(trainer).update(attributes)

    def _new_fit_loop(self, overrides: Overrides) -> Any:
        trainer = self._trainer
        epoch = trainer.current_epoch  # The module may train other layers, or on longer samples, in a later epoch.
        steps = max(self._steps, 2)  # Only from the second step on does an optimizer's state add to the peak.
        loop = loops._FitLoop(trainer, max_epochs=epoch + steps)
        counts = loop.epoch_progress.current
        counts.load_state_dict(dict.fromkeys(counts.state_dict(), epoch))
        loop.epoch_loop.max_steps = steps * len(trainer.optimizers)
        loop.epoch_loop.val_loop._data_source = trainer.fit_loop.epoch_loop.val_loop._data_source
        # A scheduler may have too few steps for a trial, or follow a metric that a callback logs.
        overrides.add(loop.epoch_loop, "update_lr_schedulers", lambda *args, **kwargs: None)
        if self._strategy._uneven:
            self._strategy._uneven.wrap(loop, overrides)
        return loop

    def _new_evaluation_loop(self) -> Any:
        trainer: Any = self._trainer
        inference_mode = _main_loop(trainer).inference_mode
        if trainer.state.fn == TrainerFn.PREDICTING:
            return loops._PredictionLoop(trainer, inference_mode)
        return loops._EvaluationLoop(trainer, trainer.state.fn, trainer.state.stage, False, inference_mode)


_LOOP_NAMES = {
    TrainerFn.FITTING: "fit_loop",
    TrainerFn.VALIDATING: "validate_loop",
    TrainerFn.TESTING: "test_loop",
    TrainerFn.PREDICTING: "predict_loop",
}


def _main_loop(trainer: Trainer) -> Any:
    assert trainer.state.fn is not None
    return getattr(trainer, _LOOP_NAMES[trainer.state.fn])


def _lengths(loop: Any) -> set[int | None]:
    """The numbers of batches in the loop's loaders. None stands for a loader that does not say."""
    loaders = loop._combined_loader
    return set() if loaders is None else set(map(sized_len, loaders.flattened))


def _is_out_of_memory(error: Exception) -> bool:
    """Lightning's test also knows the errors that cuDNN and the host's allocator raise."""
    return isinstance(error, (torch.OutOfMemoryError, MemoryError)) or is_oom_error(error)
