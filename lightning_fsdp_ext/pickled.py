"""The lasting names of the internal classes and functions that end up in users' pickles. Do not import them.

A pickle names each class by its module, so moving a class would break stored files. Everything of ours that a pickled
module, callback, plugin or strategy can hold is therefore named after this module, wherever it is defined. For example,
the hooks of a sharded module are pickled as `lightning_fsdp_ext.pickled.Inert`. When such a class moves or is renamed,
change its import here. Never remove or rename an entry of `__all__`.
"""

from lightning_fsdp_ext.config.options import MixedPrecisionPolicy
from lightning_fsdp_ext.diagnostics.heat_map import HeatMap
from lightning_fsdp_ext.diagnostics.statistics import Histogram, Statistics
from lightning_fsdp_ext.engine import Inert

from .integration.averaging import JointUpdate, set_up_average
from .integration.checkpointing import link_checkpoint
from .integration.clipping import clip_gradients
from .integration.fabric import PlainModule, SyncControl
from .integration.launch import SpawnLauncher
from .integration.resume import Point
from .integration.run import no_sync
from .integration.wrapper import clip_grad_norm_

__all__ = [
    "HeatMap",  # in a GradientMonitor
    "Histogram",  # in a GradientMonitor
    "Inert",  # the hooks of a module that was sharded
    "JointUpdate",  # in an average of weights
    "PlainModule",  # the wrapper of Fabric's module
    "Point",  # in an ExactResume
    "SpawnLauncher",  # in the Trainer's strategy
    "Statistics",  # in a GradientMonitor
    "SyncControl",  # in Fabric's strategy
    "clip_grad_norm_",  # on a module that an earlier release pickled during fit
    "clip_gradients",  # on a precision plugin during fit
    "link_checkpoint",  # on a ModelCheckpoint during fit
    "no_sync",  # on a module that an earlier release pickled during fit
    "set_up_average",  # on a WeightAveraging, until its setup
]

for _name in __all__:
    _value = globals()[_name]
    # `lightning_fsdp_ext.pl` loads this file again, and must rename only what it has its own copy of.
    if _value.__module__.startswith(f"{__package__}."):
        _value.__module__ = __name__
        _value.__qualname__ = _name

# This class keeps the name that all releases have written, which `_moved.py` makes importable. Checkpoints hold it
# among their hyperparameters, and `torch.serialization.add_safe_globals` allows a class under only one name.
MixedPrecisionPolicy.__module__ = "lightning_fsdp_ext.options"
