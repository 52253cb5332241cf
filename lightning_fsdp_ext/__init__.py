"""Sharded training for PyTorch Lightning. Importing the package registers `strategy="fsdp_ext"`."""

from lightning_fsdp_ext.checkpoint.export import load_checkpoint
from lightning_fsdp_ext.config.options import MixedPrecisionPolicy
from lightning_fsdp_ext.engine.summon import summon_full_params, unshard

from . import _moved
from ._lightning import StrategyRegistry as _registry
from .integration.strategy import FSDPExtStrategy

__all__ = ["FSDPExtStrategy", "MixedPrecisionPolicy", "load_checkpoint", "summon_full_params", "unshard"]

FSDPExtStrategy.register_strategies(_registry)
_moved.keep_importable(__name__)
