"""What the engine is asked to do, already checked. Modules are given by name, so settings keep no model alive."""

from dataclasses import dataclass
from typing import Literal

import torch


@dataclass(frozen=True)
class Settings:
    # How the model is divided.
    units: tuple[str, ...] | None = None  # None chooses the units automatically.
    checkpointed: tuple[str, ...] = ()
    recomputes_as_needed: bool = False  # The checkpointed modules recompute only where their activations do not fit.
    ignored: tuple[str, ...] = ()
    replicate: bool = False  # NO_SHARD: every parameter stays whole.
    shards: int | None = None  # The size of a shard group. None is the world.
    node_size: int | None = None  # The ranks on each node. None is the world.
    expert_parallel: bool = False
    needs_experts: bool = True  # Whether `expert_parallel` refuses a module that has none.

    # What stays gathered, and what is prefetched.
    reshard_after_forward: bool = True
    forward_prefetch: bool = True
    backward_prefetch: Literal["pre", "post"] | None = "pre"
    gather_budget: int | Literal["auto"] = 0  # bytes

    # Gradients and updates.
    accumulate_locally: bool = False
    arms_itself: bool = True  # Every backward is averaged. A strategy arms only those that DDP would average.
    trains: bool = True  # False where the Trainer only evaluates, so that nothing needs the ranks' weights to agree.
    broadcast_buffers: bool = True  # Whether all ranks get rank zero's buffers as the module is sharded.
    offload: bool = False
    step_in_backward: bool = False
    clip_value: float | None = None  # For gradients that are stepped and freed before the Trainer would clip them.

    # Dtypes. None is the parameter's own.
    compute_dtype: torch.dtype | None = None  # Autocast's dtype. The weights that autocast casts are gathered in it.
    cast_all: bool = False  # The other weights are gathered in the compute dtype too.
    reduce_dtype: torch.dtype | None = None  # Gradients are summed over the ranks in it.
    gradient_dtype: torch.dtype | None = None  # Gradient shards are stored in it.
    buffer_dtype: torch.dtype | None = None
