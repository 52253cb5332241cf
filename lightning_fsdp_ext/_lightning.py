"""Every name that the package takes from Lightning, private ones included."""

# ruff: noqa: F401

from lightning.fabric import Fabric
from lightning.fabric.accelerators import Accelerator as FabricAccelerator
from lightning.fabric.loggers import Logger
from lightning.fabric.plugins import CheckpointIO, ClusterEnvironment
from lightning.fabric.plugins import precision as fabric_precision
from lightning.fabric.plugins.collectives.torch_collective import default_pg_timeout
from lightning.fabric.plugins.environments import LightningEnvironment
from lightning.fabric.strategies import STRATEGY_REGISTRY
from lightning.fabric.strategies import DDPStrategy as FabricDDPStrategy
from lightning.fabric.strategies.strategy import _BackwardSyncControl as BackwardSyncControl
from lightning.fabric.utilities.cloud_io import get_filesystem
from lightning.fabric.utilities.data import _set_sampler_epoch as set_sampler_epoch
from lightning.fabric.utilities.data import sized_len
from lightning.fabric.utilities.optimizer import _optimizer_to_device as optimizer_to_device
from lightning.pytorch import Callback, LightningModule, Trainer, callbacks, loops
from lightning.pytorch.accelerators import Accelerator
from lightning.pytorch.loggers import TensorBoardLogger
from lightning.pytorch.loggers.logger import DummyLogger
from lightning.pytorch.loops.fetchers import _DataLoaderIterDataFetcher as DataLoaderIterFetcher
from lightning.pytorch.plugins import AsyncCheckpointIO, TorchCheckpointIO, precision
from lightning.pytorch.plugins.precision import Precision
from lightning.pytorch.profilers import PassThroughProfiler
from lightning.pytorch.strategies import DDPStrategy, StrategyRegistry
from lightning.pytorch.strategies.launchers import _MultiProcessingLauncher as MultiProcessingLauncher
from lightning.pytorch.trainer.states import TrainerFn
from lightning.pytorch.utilities import rank_zero_info, rank_zero_warn
from lightning.pytorch.utilities.exceptions import MisconfigurationException, SIGTERMException
from lightning.pytorch.utilities.memory import is_oom_error
from lightning.pytorch.utilities.parsing import lightning_hasattr, lightning_setattr
