"""The same names for `pytorch_lightning` and `lightning_fabric`. Importing this registers the strategies there.

That package is a second copy of Lightning with classes of its own. The modules that subclass them take those classes
from `._lightning`, so loading the same files once more under this package binds them to the other copy.
"""

# ruff: noqa: E402

import os

__path__.append(os.path.dirname(__path__[0]))

from lightning_fsdp_ext import (
    MixedPrecisionPolicy,
    Unsupported,
    _moved,
    from_pretrained,
    load_checkpoint,
    summon_full_params,
    unshard,
)

from . import fabric, pickled  # type: ignore[attr-defined]  # noqa: F401
from ._lightning import STRATEGY_REGISTRY as _fabric_registry
from ._lightning import StrategyRegistry as _registry
from .integration.strategy import FSDPExtStrategy  # type: ignore[import-not-found]

__all__ = [
    "FSDPExtStrategy",
    "MixedPrecisionPolicy",
    "Unsupported",
    "from_pretrained",
    "load_checkpoint",
    "summon_full_params",
    "unshard",
]

FSDPExtStrategy.__module__ = __name__  # the name in pickles and saved configurations
FSDPExtStrategy.register_strategies(_registry)
fabric.FSDPExtStrategy.register_strategies(_fabric_registry)
_moved.keep_importable(__name__, _moved.LIGHTNING_MODULES)
