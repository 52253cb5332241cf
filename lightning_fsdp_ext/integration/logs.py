"""`self.log` where some ranks have no batch, and so do not make the call.

With `sync_dist=True`, Lightning reduces a value over all ranks: at once if it is logged `on_step`, and at the end of
the epoch if it is logged `on_epoch`. A rank that lacks the value logs a *neutral* one, which changes no result. Without
`sync_dist`, a rank that lacks the value shows another rank's, since loggers and callbacks on any rank may read it.
Invariant: all ranks know the same names, and a rank's result for an epoch counts no batch twice.

For example, ranks 0 and 1 log the losses 2 and 4 with `sync_dist=True`, and rank 2 has run dry. It logs their mean, 3,
with a batch size of 0. So the step's mean is 3 on all ranks, and the epoch's mean counts only real batches.
"""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from lightning_fsdp_ext.engine import ControlGroup, cues

from .._lightning import Trainer

ACTION = "log"
_OPTIONS = ("prog_bar", "logger", "on_step", "on_epoch", "enable_graph", "add_dataloader_idx", "metric_attribute")


class Entry(NamedTuple):
    """One logged name, with all that another rank needs to log it too."""

    hook: str
    name: str
    options: dict[str, Any]
    reduction: str
    sync_dist: bool
    dtype: torch.dtype | None  # None for a torchmetrics Metric


def reduces_now(value: object, options: dict[str, Any]) -> bool:
    """Whether Lightning's `log` with these options makes a collective of all ranks."""
    is_synced = options["sync_dist"] and not options["rank_zero_only"] and options["sync_dist_group"] is None
    return is_synced and options["on_step"] and isinstance(value, Tensor)


def cue(hook: str, name: str, value: Tensor, options: dict[str, Any]) -> cues.Cue:
    """This reads the value on the host, but only in a step in which some rank follows."""
    function = options["reduce_fx"]
    reduction = function.lower().replace("avg", "mean") if isinstance(function, str) else function.__name__
    dtype = value.dtype
    if dtype not in (torch.float32, torch.float64):  # Lightning converts it likewise.
        dtype = torch.promote_types(torch.get_default_dtype(), torch.float32)
    entry = Entry(hook, name, {key: options[key] for key in _OPTIONS}, reduction, True, dtype)
    return cues.Cue(ACTION, entry, (float(value.detach()),))


class TrainingLogs:
    """Fills this rank's gaps in the results of the training loop."""

    def __init__(self, trainer: Trainer, control: ControlGroup) -> None:
        self._trainer = trainer
        self._control = control
        # The keys of the results that this rank's own code has logged.
        self._in_batch: set[str] = set()
        self._in_epoch: set[str] = set()

    def start_epoch(self) -> None:
        self._in_epoch.clear()

    def start_batch(self) -> None:
        self._in_batch.clear()

    def note(self, hook: str, name: str) -> None:
        key = f"{hook}.{name}"
        self._in_batch.add(key)
        self._in_epoch.add(key)

    def log_neutral(self, entry: Entry, others: Sequence[float] = ()) -> None:
        """`others` are the values that the other ranks are reducing right now."""
        neutral = {"mean": sum(others) / max(len(others), 1), "sum": 0.0, "min": math.inf, "max": -math.inf}
        self._log(entry, neutral[entry.reduction], batch_size=0)

    def share_step(self, source: int, has_trained: bool) -> None:
        """Ranks that have not trained on this batch show the step's values of `source`, where those are not reduced."""
        offered = {}
        if self._control.rank == source:
            for key, result in self._results.valid_items():
                value = result._forward_cache
                if key in self._in_batch and result.meta.on_step and _is_local(result) and isinstance(value, Tensor):
                    offered[key] = _entry(result), value.detach().cpu()
        for key, (entry, value) in self._control.all_reduce(offered, _merged).items():
            if not (has_trained or key in self._in_batch):
                self.log_neutral(entry)
                self._results[key]._forward_cache = value.to(self._trainer.strategy.root_device)

    def align_epoch(self) -> None:
        """Give all ranks the same entries in the same order, since Lightning is about to reduce them one by one."""
        results = self._results
        own = {}
        for key, result in results.valid_items():
            if key in self._in_epoch and result.meta.on_epoch and _is_on_all_ranks(result):
                own[key] = _entry(result), _local_epoch_value(result)
        for key, (entry, value) in self._control.all_reduce(own, _merged).items():
            if key not in own and value is not None:
                self._log(entry, value, batch_size=1)
            elif key not in results or results[key].has_reset:
                self.log_neutral(entry)
            result = results.pop(key)
            results[key] = result
            if result.is_tensor and result.meta.is_mean_reduction:
                # Lightning averages the ranks' sample counts as integers, which is exact only if they are equal.
                result.cumulated_batch_size = result.cumulated_batch_size.to(result.value.dtype)

    @property
    def _results(self) -> Any:
        return self._trainer.fit_loop.epoch_loop._results

    def _log(self, entry: Entry, number: float, batch_size: int) -> None:
        """A Metric is logged as it is, in place of `number`."""
        value: Any
        if entry.dtype is None:
            value = self._trainer.lightning_module.get_submodule(entry.options["metric_attribute"])
        else:
            value = torch.tensor(number, dtype=entry.dtype, device=self._trainer.strategy.root_device)
        results = self._results
        type(results).log(  # The instance's method would count this as the rank's own.
            results,
            entry.hook,
            entry.name,
            value,
            **entry.options,
            reduce_fx=entry.reduction,
            batch_size=batch_size,
            sync_dist=entry.sync_dist,
            sync_dist_fn=self._trainer.strategy.reduce,
            sync_dist_group=None,
            rank_zero_only=False,
        )


def _merged(first: dict[str, Any], second: dict[str, Any]) -> dict[str, Any]:
    """The lower rank's values count, and its keys come first."""
    return first | second | first


def _is_on_all_ranks(result: Any) -> bool:
    return not result.meta.sync.rank_zero_only and result.meta.sync.group is None


def _is_local(result: Any) -> bool:
    """Whether each rank has its own value for a step."""
    return _is_on_all_ranks(result) and not (result.is_tensor and result.meta.sync.should)


def _local_epoch_value(result: Any) -> float | None:
    """None for a value that is reduced over the ranks, as a Metric's is."""
    if not (result.is_tensor and _is_local(result)):
        return None
    value = result.value.detach()
    return float(value / result.cumulated_batch_size if result.meta.is_mean_reduction else value)


def _entry(result: Any) -> Entry:
    meta = result.meta
    options = {key: getattr(meta, key) for key in _OPTIONS}
    dtype = result.value.dtype if result.is_tensor else None
    return Entry(meta.fx, meta.name, options, meta.reduce_fx.__name__, meta.sync.should, dtype)
