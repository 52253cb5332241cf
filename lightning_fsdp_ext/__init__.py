"""Sharded training for PyTorch Lightning. Importing the package registers `strategy="fsdp_ext"`."""

from lightning_fsdp_ext.checkpoint.export import load_checkpoint
from lightning_fsdp_ext.checkpoint.hugging_face import from_pretrained
from lightning_fsdp_ext.config.options import MixedPrecisionPolicy
from lightning_fsdp_ext.engine import Unsupported, summon_full_params, unshard

from . import _moved, fabric, pickled  # noqa: F401
from ._lightning import STRATEGY_REGISTRY as _fabric_registry
from ._lightning import StrategyRegistry as _registry
from .integration.strategy import FSDPExtStrategy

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
_moved.keep_importable(__name__)
