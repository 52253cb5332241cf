"""Keeps the names that earlier releases wrote into pickles and saved configurations importable.

Releases aced870 and 3fdcd3d named classes by their private modules. The table lists every such name, whether or not
its module still exists, and gives its lasting name. So the table is complete, and moving a module needs no new row.
For example, `engine.runtime.hooks` is gone, so an empty module takes its place, whose `Inert` is `pickled.Inert`.
"""

import importlib
import sys
from operator import attrgetter
from types import ModuleType

# (old module, old name): the lasting name. None marks an object of which at most the attributes are read, by
# `integration/unpickling.py`. All names are relative to the package.
OLD_NAMES: dict[tuple[str, str], str | None] = {
    # Both releases.
    ("options", "MixedPrecisionPolicy"): "MixedPrecisionPolicy",
    ("checkpoint.team", "Backlog"): None,
    # aced870.
    ("strategy", "FSDPExtStrategy"): "FSDPExtStrategy",
    ("selection", "Selection"): None,
    ("launch", "SpawnLauncher"): "pickled.SpawnLauncher",
    ("stock", "clip_grad_norm_"): "pickled.clip_grad_norm_",
    ("stock", "no_sync"): "pickled.no_sync",
    ("heat_map", "HeatMap"): "pickled.HeatMap",
    ("engine.statistics", "Histogram"): "pickled.Histogram",
    ("engine.statistics", "Statistics"): "pickled.Statistics",
    ("engine.hooks", "Inert"): "pickled.Inert",
    # Versions between the two.
    ("companions", "_Together"): "pickled.JointUpdate",
    # 3fdcd3d.
    ("integration.strategy", "FSDPExtStrategy"): "FSDPExtStrategy",
    ("integration.launch", "SpawnLauncher"): "pickled.SpawnLauncher",
    ("integration.fabric", "_Plain"): "pickled.PlainModule",
    ("integration.fabric", "_SyncControl"): "pickled.SyncControl",
    ("integration.checkpointing", "_link"): "pickled.link_checkpoint",
    ("integration.clipping", "_clip"): "pickled.clip_gradients",
    ("integration.companions", "_Together"): "pickled.JointUpdate",
    ("integration.companions", "_set_up_average"): "pickled.set_up_average",
    ("integration.resume", "Point"): "pickled.Point",
    ("config.config", "Config"): None,
    ("config.selection", "Selection"): None,
    ("config.stock", "clip_grad_norm_"): "pickled.clip_grad_norm_",
    ("config.stock", "no_sync"): "pickled.no_sync",
    ("checkpoint.checkpointer", "Checkpointer"): None,
    ("diagnostics.advice", "Adviser"): None,
    ("diagnostics.heat_map", "HeatMap"): "pickled.HeatMap",
    ("diagnostics.statistics", "Histogram"): "pickled.Histogram",
    ("diagnostics.statistics", "Statistics"): "pickled.Statistics",
    ("engine.runtime.hooks", "Inert"): "pickled.Inert",
}
# The old modules of which `lightning_fsdp_ext.pl` had its own copies.
LIGHTNING_MODULES = ("strategy", "launch", "companions", "integration.")


class Attributes:
    """Stands in for a class that is gone, so that an old instance unpickles as its attributes."""


def keep_importable(package: str, prefixes: tuple[str, ...] = ("",)) -> None:
    """Provide the old names of those modules that start with one of `prefixes`."""
    for (old_module, old_name), lasting_name in OLD_NAMES.items():
        if not old_module.startswith(prefixes):
            continue
        value = attrgetter(lasting_name)(sys.modules[package]) if lasting_name else Attributes
        module = _import_or_create(f"{package}.{old_module}")
        vars(module).setdefault(old_name, value)


def _import_or_create(name: str) -> ModuleType:
    parent = name.rpartition(".")[0]
    if parent not in sys.modules:
        _import_or_create(parent)
    try:
        return importlib.import_module(name)
    except ModuleNotFoundError as error:
        if error.name != name:  # the module exists, and something that it imports does not
            raise
    module = ModuleType(name)
    module.__path__ = []  # so that it can be the parent of another old module
    sys.modules[name] = module
    return module
