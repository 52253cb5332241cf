"""The names of the `_lightning` module above, from the other copy of Lightning."""

# ruff: noqa: F401

from lightning_fabric import Fabric
from lightning_fabric.accelerators import Accelerator as FabricAccelerator
from lightning_fabric.loggers import Logger
from lightning_fabric.plugins import CheckpointIO, ClusterEnvironment
from lightning_fabric.plugins import precision as fabric_precision
from lightning_fabric.plugins.collectives.torch_collective import default_pg_timeout
from lightning_fabric.plugins.environments import LightningEnvironment
from lightning_fabric.strategies import STRATEGY_REGISTRY
from lightning_fabric.strategies import DDPStrategy as FabricDDPStrategy
from lightning_fabric.strategies.strategy import _BackwardSyncControl as BackwardSyncControl
from lightning_fabric.utilities.cloud_io import get_filesystem
from lightning_fabric.utilities.data import _set_sampler_epoch as set_sampler_epoch
from lightning_fabric.utilities.data import sized_len
from lightning_fabric.utilities.optimizer import _optimizer_to_device as optimizer_to_device
from pytorch_lightning import Callback, LightningModule, Trainer, callbacks, loops
from pytorch_lightning.accelerators import Accelerator
from pytorch_lightning.loggers import TensorBoardLogger
from pytorch_lightning.loggers.logger import DummyLogger
from pytorch_lightning.loops.fetchers import _DataLoaderIterDataFetcher as DataLoaderIterFetcher
from pytorch_lightning.plugins import AsyncCheckpointIO, TorchCheckpointIO, precision
from pytorch_lightning.plugins.precision import Precision
from pytorch_lightning.profilers import PassThroughProfiler
from pytorch_lightning.strategies import DDPStrategy, StrategyRegistry
from pytorch_lightning.strategies.launchers import _MultiProcessingLauncher as MultiProcessingLauncher
from pytorch_lightning.trainer.states import TrainerFn
from pytorch_lightning.utilities import rank_zero_info, rank_zero_warn
from pytorch_lightning.utilities.exceptions import MisconfigurationException, SIGTERMException
from pytorch_lightning.utilities.memory import is_oom_error
from pytorch_lightning.utilities.parsing import lightning_hasattr, lightning_setattr
