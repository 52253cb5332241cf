"""`self.log(sync_dist=True)` where some ranks have no batch, and so do not make the call.

Lightning reduces such a value over all ranks: at once if it is logged `on_step`, and at the end of the epoch if it is
logged `on_epoch`. A rank that lacks the value logs a *neutral* one, which changes no result. Invariant: every rank ends
up with the result over the ranks that did log it.

For example, ranks 0 and 1 log the losses 2 and 4, and rank 2 has run dry. It logs their mean, 3, with a batch size of
0. So the step's mean is 3 on all ranks, and the epoch's mean counts only real batches.
"""

import math
from collections.abc import Callable, Sequence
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


def log_neutral(trainer: Trainer, entry: Entry, others: Sequence[float] = ()) -> None:
    """`others` are the values that the other ranks are reducing right now."""
    value: Any
    if entry.dtype is None:
        value = trainer.lightning_module.get_submodule(entry.options["metric_attribute"])
    else:
        neutral = {"mean": sum(others) / max(len(others), 1), "sum": 0.0, "min": math.inf, "max": -math.inf}
        value = torch.tensor(neutral[entry.reduction], dtype=entry.dtype, device=trainer.strategy.root_device)
    log: Callable[..., None] = trainer.fit_loop.epoch_loop._results.log
    log(
        entry.hook,
        entry.name,
        value,
        **entry.options,
        reduce_fx=entry.reduction,
        batch_size=0,
        sync_dist=entry.sync_dist,
        sync_dist_fn=trainer.strategy.reduce,
        sync_dist_group=None,
        rank_zero_only=False,
    )


def align_epoch(trainer: Trainer, control: ControlGroup) -> None:
    """Give all ranks the same entries in the same order, since Lightning is about to reduce them one by one."""
    results = trainer.fit_loop.epoch_loop._results
    own = {key: _entry(result) for key, result in results.valid_items() if _is_reduced_at_epoch_end(result)}
    for key, entry in control.all_reduce(own, lambda first, second: first | second).items():
        if key not in own:
            log_neutral(trainer, entry)
        result = results.pop(key)
        results[key] = result
        if result.is_tensor and result.meta.is_mean_reduction:
            # Lightning averages the ranks' sample counts as integers, which is exact only if they are equal.
            result.cumulated_batch_size = result.cumulated_batch_size.to(result.value.dtype)


def _is_reduced_at_epoch_end(result: Any) -> bool:
    sync = result.meta.sync
    is_synced = sync.should and not sync.rank_zero_only and sync.group is None
    return result.meta.on_epoch and (is_synced or not result.is_tensor)


def _entry(result: Any) -> Entry:
    meta = result.meta
    options = {key: getattr(meta, key) for key in _OPTIONS}
    dtype = result.value.dtype if result.is_tensor else None
    return Entry(meta.fx, meta.name, options, meta.reduce_fx.__name__, meta.sync.should, dtype)
