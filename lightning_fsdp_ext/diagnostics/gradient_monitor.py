"""A callback that logs gradient statistics, on sharded models, under DDP and on one device."""

import os
import warnings
from typing import Any

import torch
from torch import Tensor, nn
from torch.amp.grad_scaler import OptState
from torch.optim import Optimizer

from lightning_fsdp_ext.config import options
from lightning_fsdp_ext.config.selection import repeated_blocks
from lightning_fsdp_ext.diagnostics import statistics
from lightning_fsdp_ext.diagnostics.heat_map import HeatMap, require_matplotlib
from lightning_fsdp_ext.diagnostics.statistics import Statistics
from lightning_fsdp_ext.engine import torch_private

from .._lightning import Callback, LightningModule, TensorBoardLogger, Trainer, get_filesystem, rank_zero_warn

_OTHER_SHARDING = ("FSDPStrategy", "XLAFSDPStrategy", "DeepSpeedStrategy", "ModelParallelStrategy")
_NAMES_SHOWN = 20


class GradientMonitor(Callback):
    """Logs the norm, largest magnitude, fraction of zeros and ratio to the weights' norm of the gradients.

    Values are unscaled and taken before clipping. They are computed on the shards, and nothing is gathered.

    Args:
        every_n_steps: How often to log. The Trainer's `log_every_n_steps` has no say.
        per: Beside the total, log each "parameter" or each "block".
        on_non_finite: "warn" or "raise" at any step with a NaN or infinite gradient. "ignore" skips that check.
        histograms: Also send a histogram of each parameter's gradient to the TensorBoardLogger.
        heat_map: When training ends, draw blocks against steps in gradient_flow.png in the Trainer's `log_dir`.
    """

    def __init__(
        self,
        every_n_steps: int = 50,
        *,
        per: str = "parameter",
        on_non_finite: str = "warn",
        histograms: bool = False,
        heat_map: bool = False,
    ) -> None:
        if type(every_n_steps) is not int or every_n_steps < 1:
            raise ValueError(f"every_n_steps={every_n_steps!r} is not allowed. Give a whole number of at least 1.")
        self._every = every_n_steps
        self._per_block = options.mode("per", per, ("parameter", "block")) == "block"
        self._on_non_finite = options.mode("on_non_finite", on_non_finite, ("warn", "raise", "ignore"))
        self._histograms = options.flag("histograms", histograms)
        self._draws = options.flag("heat_map", heat_map)
        if heat_map:
            require_matplotlib()
        self._reset(0)

    def _reset(self, step: int) -> None:
        self._periods = step // self._every  # how many periods of `every_n_steps` have been logged
        self._measured: dict[str, Statistics] = {}  # in this batch, by all optimizers
        self._unclipped: dict[str, Statistics] = {}  # measured right after backward, under manual optimization
        self._reported: set[str] = set()  # parameters whose lasting fault has been warned of
        self._picture = HeatMap()
        self._picture_path: str | None = None

    def setup(self, trainer: Trainer, pl_module: LightningModule, stage: str) -> None:
        if stage != "fit":
            return
        if any(base.__name__ in _OTHER_SHARDING for base in type(trainer.strategy).__mro__):
            raise ValueError(
                f"GradientMonitor cannot read the shards of {type(trainer.strategy).__name__}. Use "
                "strategy='fsdp_ext', 'ddp' or one device."
            )
        if self._histograms and not _boards(trainer) and not _is_dry_run(trainer):
            raise ValueError("histograms=True needs a TensorBoardLogger among the Trainer's loggers.")

    def on_train_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self._reset(_step(trainer))
        if self._draws and not _is_dry_run(trainer):
            # Reading log_dir is a collective, which could not be done after an exception.
            self._picture_path = os.path.join(trainer.log_dir or trainer.default_root_dir, "gradient_flow.png")

    def on_after_backward(self, trainer: Trainer, pl_module: LightningModule) -> None:
        # Under manual optimization the module clips before it steps, so the step's hook would be too late.
        if not pl_module.automatic_optimization and self._is_due(trainer):
            params = dict(pl_module.named_parameters())
            self._unclipped = statistics.measure(pl_module, params, _scale(trainer), self._histograms)

    def on_before_optimizer_step(self, trainer: Trainer, pl_module: LightningModule, optimizer: Optimizer) -> None:
        is_due = self._is_due(trainer)
        if not is_due and self._on_non_finite == "ignore":
            return
        # Another optimizer's gradients may be stale, or not yet unscaled.
        params = _stepped(pl_module, optimizer)
        if not is_due and statistics.looks_finite(pl_module, params):
            self._reported.difference_update(params)
            return
        with_grad = [name for name, param in params.items() if name in self._unclipped and param.grad is not None]
        found = {name: self._unclipped[name] for name in with_grad}
        if not found:
            found = statistics.measure(pl_module, params, _scale(trainer, optimizer), self._histograms)
        faults = [name for name, values in found.items() if not values.is_finite]
        # A GradScaler expects overflows, and skips this step. Once its scale is below 1, scaling is not the cause.
        if faults and _scaler(trainer) and _scale(trainer) >= 1:
            return
        must_raise = bool(faults) and self._on_non_finite == "raise"
        if is_due or must_raise:
            self._measured |= {name: values for name, values in found.items() if name not in self._measured}
        has_new_faults = not self._reported.issuperset(faults)
        self._reported = self._reported.difference(params).union(faults)
        if must_raise:
            self._log(trainer, pl_module)
            raise FloatingPointError(_describe(faults, trainer))
        if has_new_faults and self._on_non_finite == "warn":
            warnings.warn(_describe(faults, trainer), RuntimeWarning, stacklevel=1)

    def on_train_batch_end(self, trainer: Trainer, pl_module: LightningModule, *args: Any, **kwargs: Any) -> None:
        self._unclipped = {}
        if self._measured:
            self._log(trainer, pl_module)

    def on_train_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        if self._picture_path and not self._picture.columns:
            rank_zero_warn(f"No heat map was drawn, since no step was logged with every_n_steps={self._every}.")
        self._draw(trainer)

    def on_exception(self, trainer: Trainer, pl_module: LightningModule, exception: BaseException) -> None:
        try:
            self._draw(trainer)
        except OSError as error:  # This error must not hide why training stopped.
            rank_zero_warn(f"The heat map could not be written: {error}")

    def _is_due(self, trainer: Trainer) -> bool:
        """True on the last step of each period. If that step makes no update, the next one that does is due."""
        return (_step(trainer) + 1) // self._every > self._periods

    def _log(self, trainer: Trainer, module: LightningModule) -> None:
        step = _step(trainer)
        measured = self._measured
        self._measured = {}
        self._periods = (step + 1) // self._every
        blocks = _by_block(module, measured) if self._per_block or self._draws else {}
        scalars = _scalars("total", statistics.merge(measured.values()))
        parts = blocks if self._per_block else measured
        for name, values in parts.items():
            label = "total_" if name == "total" else name  # A part named "total" must not replace the total.
            scalars |= _scalars(label, values)
        # Not module.log(), which costs more than the statistics and obeys log_every_n_steps.
        tensors = torch.tensor(list(scalars.values()), dtype=torch.float32).unbind()
        trainer.callback_metrics.update(zip(scalars, tensors, strict=True))
        for logger in trainer.loggers:
            logger.log_metrics(dict(scalars), step=step)
        if self._picture_path:
            self._picture.add(step, {name: values.norm for name, values in blocks.items()})
        if self._histograms and trainer.is_global_zero:
            for board in _boards(trainer):
                for name, values in measured.items():
                    _add_histogram(board.experiment, f"grad_histogram/{name}", values, step)

    def _draw(self, trainer: Trainer) -> None:
        path = self._picture_path
        self._picture_path = None
        if path and self._picture.columns and trainer.is_global_zero:
            filesystem = get_filesystem(path)
            filesystem.makedirs(os.path.dirname(path), exist_ok=True)
            with filesystem.open(path, "wb") as file:
                self._picture.draw(file)


def _step(trainer: Trainer) -> int:
    """The step under which Lightning logs. Unlike global_step, it counts a batch once however many optimizers step."""
    return trainer.fit_loop.epoch_loop._batches_that_stepped


def _is_dry_run(trainer: Trainer) -> bool:
    """Under `fast_dev_run`, Lightning swaps the loggers for a dummy, and writes no files."""
    return bool(trainer.fast_dev_run)  # type: ignore[attr-defined]


def _stepped(module: nn.Module, optimizer: Optimizer) -> dict[str, Tensor]:
    members = {id(param) for group in optimizer.param_groups for param in group["params"]}
    return {name: param for name, param in module.named_parameters() if id(param) in members}


def _scaler(trainer: Trainer) -> Any:
    scaler = getattr(trainer.precision_plugin, "scaler", None)
    return scaler if scaler is not None and scaler.is_enabled() else None


def _scale(trainer: Trainer, optimizer: Optimizer | None = None) -> float:
    """The loss scale. Given an optimizer, the scale still on its gradients: a fused one unscales only as it steps."""
    scaler = _scaler(trainer)
    if scaler is None:
        return 1.0
    stage = torch_private.scaler_states(scaler).get(id(optimizer), {}).get("stage")
    return 1.0 if stage is OptState.UNSCALED else scaler.get_scale()


def _by_block(module: nn.Module, measured: dict[str, Statistics]) -> dict[str, Statistics]:
    """A parameter outside the repeated blocks counts for the layer that holds it, or else stands alone."""
    names = {part: name for name, part in module.named_modules()}
    layers = [part for part, name in names.items() if name and next(part.children(), None) is None]
    parts = [*layers, *repeated_blocks(module)]
    blocks = {name: names[part] for part in parts for name, _ in part.named_parameters(names[part])}
    groups: dict[str, list[Statistics]] = {}
    for name, _ in module.named_parameters():
        if name in measured:
            groups.setdefault(blocks.get(name, name), []).append(measured[name])
    return {name: statistics.merge(members) for name, members in groups.items()}


def _scalars(name: str, values: Statistics) -> dict[str, float]:
    scalars = {
        f"grad_norm/{name}": values.norm,
        f"grad_max/{name}": values.largest,
        f"grad_zeros/{name}": 1 - values.nonzero / values.numel,
    }
    if values.weight_norm:  # a bias often starts at zero, and an infinite ratio would look like a fault
        scalars[f"grad_to_weight/{name}"] = values.norm / values.weight_norm
    return scalars


def _boards(trainer: Trainer) -> list[TensorBoardLogger]:
    return [logger for logger in trainer.loggers if isinstance(logger, TensorBoardLogger)]


def _add_histogram(writer: Any, tag: str, values: Statistics, step: int) -> None:
    if values.histogram and values.is_finite:
        counts, total = values.histogram
        limits = torch.linspace(values.least, values.greatest, len(counts) + 1, dtype=torch.float64)[1:].tolist()
        squares = values.norm * values.norm
        writer.add_histogram_raw(tag, values.least, values.greatest, values.numel, total, squares, limits, counts, step)


def _describe(faults: list[str], trainer: Trainer) -> str:
    more = f" and {len(faults) - _NAMES_SHOWN} more" if len(faults) > _NAMES_SHOWN else ""
    return f"Gradients are not finite at step {_step(trainer)}: {', '.join(faults[:_NAMES_SHOWN])}{more}."
