"""The sharding engine, in plain torch. `docs/architecture.md` follows a step through it.

Code outside the engine imports these names, and no others.
"""

from .comm import cues, sync_points
from .comm.control import ControlGroup
from .comm.pretend import pose_as_rank_zero
from .comm.requests import Request
from .comm.schedule import Schedule
from .comm.transport import Transport
from .compat import compiler, optimizers, signals, torch_private, transformers
from .compat import lightning as lightning_compat
from .compat.device import HOST, Backend, Usage, backend_of, can_fork, check_supported, has_gpu, is_out_of_memory
from .core.arming import Arming
from .core.backward import Reducer
from .core.bucket import Bucket
from .core.flat import Flat
from .core.forward import Inert
from .core.planner import MemoryPlanner
from .core.unit import Unit
from .errors import Unsupported
from .experts import Traffic, traffic_of
from .guard.failures import Health
from .guard.signals import Alarms, Pause
from .layout import extent, memory_order
from .model import ShardedModel, live_models, models_of, running_models
from .optim import placement, step
from .plan import quantised
from .plan.materialize import make_room, spill
from .plan.policy import SEQUENCES, is_callable, uncompiled
from .settings import Settings
from .sharding import move_model_to_host, patch_torch, shard
from .state import STEPPING, Averaging
from .summon import summon_full_params, unshard
from .tensor import ops
from .tensor.contents import Deferred, as_plain, become, swap_contents
from .tensor.local_shards import (
    full_tensor,
    has_local_shard,
    identity,
    is_derived,
    is_gradient,
    local_shard_of,
    mesh_of,
    shard_like,
    span_of,
    weight_name,
)
from .tensor.sharded import ShardedTensor
from .trial import HostCopy, fits
from .world import World

__all__ = [
    "HOST",
    "SEQUENCES",
    "STEPPING",
    "Alarms",
    "Arming",
    "Averaging",
    "Backend",
    "Bucket",
    "ControlGroup",
    "Deferred",
    "Flat",
    "Health",
    "HostCopy",
    "Inert",
    "MemoryPlanner",
    "Pause",
    "Reducer",
    "Request",
    "Schedule",
    "Settings",
    "ShardedModel",
    "ShardedTensor",
    "Traffic",
    "Transport",
    "Unit",
    "Unsupported",
    "Usage",
    "World",
    "as_plain",
    "backend_of",
    "become",
    "can_fork",
    "check_supported",
    "compiler",
    "cues",
    "extent",
    "fits",
    "full_tensor",
    "has_gpu",
    "has_local_shard",
    "identity",
    "is_callable",
    "is_derived",
    "is_gradient",
    "is_out_of_memory",
    "lightning_compat",
    "live_models",
    "local_shard_of",
    "make_room",
    "memory_order",
    "mesh_of",
    "models_of",
    "move_model_to_host",
    "ops",
    "optimizers",
    "patch_torch",
    "placement",
    "pose_as_rank_zero",
    "quantised",
    "running_models",
    "shard",
    "shard_like",
    "signals",
    "span_of",
    "spill",
    "step",
    "summon_full_params",
    "swap_contents",
    "sync_points",
    "torch_private",
    "traffic_of",
    "transformers",
    "uncompiled",
    "unshard",
    "weight_name",
]
