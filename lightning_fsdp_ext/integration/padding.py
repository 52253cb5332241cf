"""Makes an epoch equally long on all ranks, by padding the ranks that run dry.

Lightning counts steps, runs schedulers, validates and saves by its own rank's batches. So a dry rank goes on through
the loop with a *filler* batch, which the batch hooks get and `training_step` does not. Invariant: all ranks see the
same number of batches, and the same batch is the last on each.

For example, rank 0 has 2 batches and rank 1 has 4. From its second batch on, rank 0 asks whether the others are at
their last batch too. It asks with no patience, so rank 1 pays nothing, and answers only once it is short too.
"""

import copy
import io
import math
import pickle
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from operator import itemgetter
from typing import Any

import torch

from lightning_fsdp_ext.engine import Request, Schedule, sync_points

_NOTHING = object()


def agree_on_length(schedule: Schedule, loop: Any, set_up_data: Callable[[], None]) -> None:
    """Wraps the fit loop's `setup_data`. What Lightning derives from the loader's length is the longest rank's."""
    trainer = loop.trainer
    earlier_fetcher = loop._data_fetcher
    module = trainer.lightning_module
    allows_empty = module.allow_zero_length_dataloader_with_multiple_devices
    module.allow_zero_length_dataloader_with_multiple_devices = True  # Lightning then only warns of an empty loader.
    refusal = None
    try:
        set_up_data()
    except ValueError as error:  # Lightning refuses a `val_check_interval` that exceeds this rank's batches.
        is_too_long = isinstance(trainer.val_check_interval, int) and trainer.val_check_interval > loop.max_batches
        if loop._data_fetcher is earlier_fetcher or not is_too_long:
            raise
        refusal = error
    finally:
        module.allow_zero_length_dataloader_with_multiple_devices = allows_empty
    if loop._data_fetcher is earlier_fetcher or math.isinf(loop.max_batches):
        return
    spread = schedule.sync(sync_points.BATCH_COUNT, loop.max_batches)
    if refusal and trainer.val_check_interval > spread.greatest:
        raise refusal
    if not spread.is_equal:
        own = (loop.max_batches, trainer.val_check_batch, loop._last_train_dl_reload_epoch)
        longest = schedule.control.all_reduce(own, partial(max, key=itemgetter(0)))
        loop.max_batches, trainer.val_check_batch, loop._last_train_dl_reload_epoch = longest


class PaddedFetcher:
    """Stands in for Lightning's data fetcher while the loop runs a batch. All ranks create it together."""

    def __init__(self, schedule: Schedule) -> None:
        self.done = False  # No rank has a batch after this one.
        self.is_filler = False
        self._schedule = schedule
        self._fetcher: Any = None
        self._longest: float = 0
        self._is_known_last = False  # from the length of the longest rank's loader
        self._latest: Any = _NOTHING  # this rank's latest real batch
        self._lending = schedule.registry.register(self._lend, "a batch for a rank that has had none")

    def stand_in_for(self, fetcher: Any, longest: float, batches_done: int) -> "PaddedFetcher":
        self._fetcher = fetcher
        self._longest = longest
        self._is_known_last = batches_done + 1 == longest
        return self

    def forget(self) -> None:
        self.is_filler = False
        self._fetcher = None
        self._latest = _NOTHING

    @property
    def length(self) -> int | None:
        return self._fetcher.length

    def __next__(self) -> tuple[Any, int, int]:
        batch = self._next_own()
        is_dry = batch is _NOTHING
        has_batch = not is_dry and batch is not None  # A collate function may yield None for a batch of bad samples.
        has_more = not (is_dry or self._fetcher.done)
        must_ask = not (has_batch and (has_more or self._is_known_last))
        self.done = self._is_known_last
        self.is_filler = False
        if has_batch:
            self._latest = _unshared(batch)
        if must_ask and self._schedule.try_sync(sync_points.SHORT_OF_BATCHES):
            any_batch, any_more, any_fetched = self._schedule.control.all_reduce_max([has_batch, has_more, not is_dry])
            self.done = self._is_known_last or not any_more
            if not any_fetched:
                raise StopIteration
            if not any_batch:  # Lightning skips this batch, and does so on all ranks.
                return None, 0, 0
        if not has_batch:
            self.is_filler = True
            batch = self._filler()
        return batch, 0, 0  # The training loop ignores the two indices.

    def _next_own(self) -> Any:
        fetcher = self._fetcher
        # After a resume, Lightning starts the loader again and counts the earlier batches as fetched.
        if fetcher.length is not None and fetcher.length < self._longest and fetcher.fetched >= fetcher.length:
            return _NOTHING
        batch, _, _ = next(fetcher, (_NOTHING, 0, 0))
        return batch

    def _filler(self) -> Any:
        """Hooks may look into the batch, so it must be like a real one."""
        if self._latest is _NOTHING:
            self._latest = self._schedule.launch(Request(self._lending))
        return _unshared(self._latest)

    def _lend(self, is_wanted: bool, variant: int) -> Any:
        control = self._schedule.control
        (lender,) = control.all_reduce_max([-1 if self._latest is _NOTHING else control.rank])
        data = control.all_reduce(_pickled(self._latest) if control.rank == lender else b"", max)
        return torch.load(io.BytesIO(data), "cpu", weights_only=False) if data and is_wanted else ()


def _unshared(batch: Any) -> Any:
    """A hook that moves the batch may replace or remove its entries."""
    return copy.copy(batch) if isinstance(batch, (dict, list)) else batch


def _pickled(batch: Any) -> bytes:
    """Empty if it cannot be pickled."""
    stream = io.BytesIO()
    with suppress(pickle.PicklingError, TypeError, AttributeError):
        torch.save(batch, stream)
        return stream.getvalue()
    return b""
