"""What the engine is asked to do, already checked. Modules are given by name, so settings keep no model alive."""

from dataclasses import dataclass
from typing import Literal

import torch


@dataclass(frozen=True)
class Settings:
    units: tuple[str, ...] | None = None  # None chooses them automatically
    checkpointed: tuple[str, ...] = ()
    ignored: tuple[str, ...] = ()
    replicate: bool = False
    shards: int | None = None  # ranks that share one copy of the model; None is all
    node_size: int | None = None  # ranks on each node; None is all
    reshard_after_forward: bool = True
    forward_prefetch: bool = True
    backward_prefetch: Literal["pre", "post"] | None = "pre"
    accumulate_locally: bool = False
    arms_itself: bool = True  # every backward is averaged. A strategy arms those that DDP would average instead
    trains: bool = True  # False where the Trainer only evaluates, so that nothing needs the ranks' weights to agree
    broadcast_buffers: bool = True  # rank zero's, as the module is sharded
    gather_budget: int | Literal["auto"] = 0
    offload: bool = False
    step_in_backward: bool = False
    clip_value: float | None = None  # for gradients that are stepped and freed before the Trainer would clip them
    compute_dtype: torch.dtype | None = None  # autocast's dtype, in which the weights that it casts are gathered
    cast_all: bool = False  # the other weights are too
    reduce_dtype: torch.dtype | None = None
    gradient_dtype: torch.dtype | None = None
    buffer_dtype: torch.dtype | None = None
