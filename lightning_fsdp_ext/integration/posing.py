"""Makes every Trainer and Fabric in this process rank 0 of many, for the `plan` command. The script stays unchanged.

The patches are never undone, since the process ends with its rehearsal. The invariant: such a Trainer or Fabric starts
no process, and writes nothing outside a scratch folder. For example, `Trainer(devices=8, num_nodes=4)` gets one device,
while its strategy and its samplers still see 32 ranks. And `WandbLogger(...)` gives a logger that drops everything.
"""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from functools import partial, wraps
from typing import Any, NoReturn

import torch
from torch.nn.modules.module import register_module_parameter_registration_hook
from torch.utils.weak import WeakIdKeyDictionary

from lightning_fsdp_ext.diagnostics.rehearsal import STEPS, Rehearsal
from lightning_fsdp_ext.engine import has_gpu, transformers

from .._lightning import Callback, DummyLogger, Fabric, LightningEnvironment, Logger, Trainer
from . import placing
from .finder import BatchSizeFinder
from .run import Run
from .shared import SharedStrategy

_EVALUATION_BATCHES = 2
_USUAL_NODE_SIZE = 8
_OTHER_STRATEGIES = "fsdp", "deepspeed", "xla"  # Lightning may refuse to build these here, with errors that mislead.


@dataclass
class Pose:
    rehearsal: Rehearsal
    ranks: int
    arguments: dict[str, Any]  # of the strategy, in place of the script's own
    scratch: str


def install(pose: Pose) -> None:
    _replace(Trainer, "__init__", _init_trainer, pose)
    _replace(Fabric, "__init__", _init, pose)
    _replace(Run, "__init__", _init_run, pose)
    _replace(placing, "on_device", _on_device, pose)
    # Python then skips the logger's own constructor, which may connect to a server.
    Logger.__new__ = staticmethod(partial(_new_logger, pose))  # type: ignore[method-assign,assignment]


def _replace(owner: Any, name: str, replacement: Callable[..., Any], pose: Pose) -> None:
    """The signature stays, since LightningCLI reads it."""
    original = getattr(owner, name)

    @wraps(original)
    def call(*args: Any, **kwargs: Any) -> Any:
        return replacement(pose, original, *args, **kwargs)

    setattr(owner, name, call)


def _init_trainer(pose: Pose, init: Callable[..., None], trainer: Any, **options: Any) -> None:
    options.update(default_root_dir=pose.scratch, profiler=None)
    if not has_gpu():
        options.update(sync_batchnorm=False)  # It refuses CPU tensors.
    _init(pose, init, trainer, **options)
    kept = [callback for callback in trainer.callbacks if not isinstance(callback, BatchSizeFinder)]
    if len(kept) < len(trainer.callbacks):  # The rehearsal would end in the middle of its search.
        pose.rehearsal.outcome.notes.append("BatchSizeFinder has not run, so the batch size is the script's own.")
    trainer.callbacks = [_Stop(pose.rehearsal), *kept]


def _init(pose: Pose, init: Callable[..., None], runner: Any, **options: Any) -> None:
    """`runner` is a Trainer or a Fabric."""
    given = options.get("strategy")
    if isinstance(given, str) and given.startswith(_OTHER_STRATEGIES) and not given.startswith("fsdp_ext"):
        _refuse_strategy(pose, f"strategy={given!r}")
    node_size = _node_size(pose.ranks, options.get("devices", "auto"), options.get("num_nodes", 1))
    placement: dict[str, Any] = {"devices": 1, "num_nodes": pose.ranks}
    if not has_gpu() and getattr(given, "accelerator", None) is None:
        placement["accelerator"] = "cpu"
    init(runner, **{**options, **placement})

    if not isinstance(runner.strategy, SharedStrategy):
        _refuse_strategy(pose, type(runner.strategy).__name__)
    strategy: Any = runner.strategy
    device = strategy.parallel_devices[0]
    strategy.parallel_devices = [device] * node_size
    strategy.num_nodes = pose.ranks // node_size
    vars(strategy).update(_launcher=None)
    strategy.cluster_environment = LightningEnvironment()  # A cluster's own would tell of the job that we run in.
    strategy.cluster_environment.set_world_size(pose.ranks)
    strategy._config = replace(strategy._config, **pose.arguments)
    pose.rehearsal.outcome.nodes = strategy.num_nodes
    pose.rehearsal.saves_shards = strategy.state_dict_type == "sharded"
    pose.rehearsal.use_device(device)


def _refuse_strategy(pose: Pose, what: str) -> NoReturn:
    pose.rehearsal.end(f"The script uses {what}. Give it strategy='fsdp_ext', and run plan again.")


def _node_size(ranks: int, devices: Any, nodes: int) -> int:
    """That of the script, if it has several nodes or large ones. It must divide the ranks."""
    if isinstance(devices, (list, tuple)):
        devices = len(devices)
    is_count = str(devices).isdigit() and int(devices) > 0
    if is_count:
        largest = int(devices) if nodes > 1 else max(int(devices), _USUAL_NODE_SIZE)
    else:
        largest = max(1, ranks // nodes) if nodes > 1 else _USUAL_NODE_SIZE
    return next(count for count in range(min(largest, ranks), 0, -1) if ranks % count == 0)


def _init_run(pose: Pose, init: Callable[..., None], run: Run, *args: Any, **kwargs: Any) -> None:
    init(run, *args, **kwargs)
    transformers.replace_saving(run.module, pose.rehearsal.skip_save)
    pose.rehearsal.after_sharding()


@contextmanager
def _on_device(pose: Pose, on_device: Callable[..., Any], device: torch.device) -> Iterator[None]:
    built = WeakIdKeyDictionary()
    noting = register_module_parameter_registration_hook(lambda module, name, param: built.update({param: None}))
    with noting, on_device(device):
        yield
    pose.rehearsal.note_built(list(built))


class _Stop(Callback):
    """Ends `fit` after a few steps, with one short validation, which may need more memory than training."""

    def __init__(self, rehearsal: Rehearsal) -> None:
        self._rehearsal = rehearsal
        self._step_before_batch = 0

    def setup(self, trainer: Trainer, pl_module: Any, stage: str) -> None:
        for name in ("limit_val_batches", "limit_test_batches", "limit_predict_batches"):
            limit = getattr(trainer, name)
            is_fraction = isinstance(limit, float) and limit > 0
            setattr(trainer, name, _EVALUATION_BATCHES if is_fraction else min(limit, _EVALUATION_BATCHES))

    def on_train_batch_start(self, trainer: Trainer, *args: Any) -> None:
        self._step_before_batch = trainer.global_step

    def on_train_batch_end(self, trainer: Trainer, *args: Any) -> None:
        has_stepped = trainer.global_step > self._step_before_batch
        if has_stepped and self._rehearsal.outcome.steps == STEPS - 1 and _comes_to_validation(trainer):
            trainer.should_stop = True  # Lightning validates before it stops.
            trainer.check_val_every_n_epoch = 1
            trainer.fit_loop.min_epochs = 0
            trainer.fit_loop.epoch_loop.min_steps = None

    def on_train_end(self, trainer: Trainer, pl_module: Any) -> None:
        if self._rehearsal.has_run_batch:
            self._rehearsal.finish()

    def on_exception(self, trainer: Trainer, pl_module: Any, exception: BaseException) -> None:
        """The model is still on the GPU now."""
        if isinstance(exception, torch.OutOfMemoryError):
            self._rehearsal.finish_out_of_memory()


def _comes_to_validation(trainer: Trainer) -> bool:
    """`max_steps` may end a run before its first validation."""
    if trainer.max_steps < 0 or not isinstance(trainer.val_check_batch, int):
        return True
    return trainer.max_steps * trainer.accumulate_grad_batches >= trainer.val_check_batch


def _new_logger(pose: Pose, *args: Any, **kwargs: Any) -> "_SilentLogger":
    logger = object.__new__(_SilentLogger)
    DummyLogger.__init__(logger)
    logger.folder = pose.scratch
    return logger


class _SilentLogger(DummyLogger):
    folder: str

    @property
    def save_dir(self) -> str:
        return self.folder

    log_dir = save_dir
    root_dir = save_dir
