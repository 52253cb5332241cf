"""Guesses about Lightning and its stock strategies, where they leave no honest hook. Lightning is not imported here.

Each function decides by a name: of a caller, a class, a barrier, a file or an argument. A wrong guess costs memory,
time or a clear message, and never changes a number. For example, if Fabric renames `_move_model_to_device`, then
`fabric.setup()` moves the whole model to the GPU before it is sharded. `tests/internal/test_private_names.py` fails
when a release of Lightning drops one of its names.
"""

import inspect
import sys
from pathlib import Path
from typing import Any

# The names that the Trainer gives to two calls of `strategy.barrier`.
BARRIER_BEFORE_LOOP = "run-stage"  # the checkpoint has been restored, and the signal handlers are set
BARRIER_AFTER_SAVE = "Trainer.save_checkpoint"

_REQUEUE_PREFIX = "hpc_ckpt_"
_FOREIGN_PRECISION_PLUGINS = ("TransformerEnginePrecision", "DeepSpeedPrecision", "XLAPrecision")
# The arguments of those wrap functions of FSDP1 that select modules by class or by the user's own test.
_SELECTING_ARGUMENTS = {"transformer_layer_cls", "module_classes", "lambda_fn"}


def is_moved_by_fabric_setup() -> bool:
    """Whether `fabric.setup()` is moving the module, and not the user's own `fabric.to_device()`.

    Call this directly from `strategy.module_to_device`. Both routes reach that method with the same arguments.
    """
    frame = sys._getframe(3)  # 0 is this function, 1 is `module_to_device`, and 2 is `Fabric.to_device`
    return frame.f_code.co_name == "_move_model_to_device"


def is_requeue_checkpoint(path: str | Path) -> bool:
    """Whether Lightning saves this checkpoint because SLURM is about to requeue the job."""
    return Path(path).name.startswith(_REQUEUE_PREFIX)


def needs_another_strategy(precision_plugin: object) -> bool:
    """Whether the plugin replaces layers or drives another runtime. Other packages ship plugins of the same names."""
    return any(base.__name__ in _FOREIGN_PRECISION_PLUGINS for base in type(precision_plugin).__mro__)


def selects_by_size(wrap_policy: Any) -> bool:
    """Whether the stock FSDPStrategy's wrap policy is torch's size-based function, or a user's function like it."""
    function = getattr(wrap_policy, "func", wrap_policy)  # looks inside a `functools.partial`
    if not inspect.isfunction(function):
        return False
    arguments = inspect.signature(function).parameters
    return "recurse" in arguments and _SELECTING_ARGUMENTS.isdisjoint(arguments)
