"""Every name that the package takes from Lightning, private ones included."""

from lightning.fabric.plugins import CheckpointIO, ClusterEnvironment
from lightning.fabric.plugins.collectives.torch_collective import default_pg_timeout
from lightning.fabric.utilities.init import _EmptyInit as EmptyInit
from lightning.pytorch import Callback, LightningModule, Trainer, callbacks
from lightning.pytorch.accelerators import Accelerator
from lightning.pytorch.plugins import precision
from lightning.pytorch.plugins.precision import Precision
from lightning.pytorch.strategies import DDPStrategy, StrategyRegistry
from lightning.pytorch.trainer.states import TrainerFn
from lightning.pytorch.utilities import rank_zero_info, rank_zero_warn

__all__ = [
    "Accelerator", "Callback", "CheckpointIO", "ClusterEnvironment", "DDPStrategy", "EmptyInit", "LightningModule",
    "Precision", "StrategyRegistry", "Trainer", "TrainerFn", "callbacks", "default_pg_timeout", "precision",
    "rank_zero_info", "rank_zero_warn",
]  # fmt: skip
