"""All that a strategy's arguments say about sharding, in one frozen and checked object."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any, Literal

import torch
from torch import nn
from torch.distributed.fsdp import CPUOffload

from lightning_fsdp_ext.engine import Settings, check_supported

from . import options, stock
from .dtypes import PrecisionMode, dtypes
from .options import MixedPrecisionPolicy
from .selection import Selection

_PREFETCH: dict[str | None, Any] = {"BACKWARD_PRE": "pre", "BACKWARD_POST": "post", None: None}


def _selection(key: str, value: Any) -> Selection:
    if isinstance(value, Selection):
        return value
    return Selection(key, "auto" if value is None and key == "auto_wrap_policy" else value)


def _offload(key: str, value: Any) -> bool:
    value = value.offload_params if isinstance(value, CPUOffload) else value
    return value is not None and options.flag(key, value)


# Each takes a field's name and any form that users write, and returns the field's own form or raises.
_CHECKS: dict[str, Callable[[str, Any], Any]] = {
    **dict.fromkeys(("auto_wrap_policy", "activation_checkpointing_policy", "ignored_modules"), _selection),
    **dict.fromkeys(("forward_prefetch", "step_in_backward"), options.flag),
    "broadcast_buffers": lambda key, value: value is None or options.flag(key, value),
    "forward_sync_buffers": lambda key, value: None if value is None else options.flag(key, value),
    "sharding_strategy": partial(options.mode, allowed=options.SHARDING_STRATEGIES),
    "mixed_precision": lambda _, value: options.precision_policy(value),
    "backward_prefetch": partial(options.mode, allowed=_PREFETCH),
    "accumulation": partial(options.mode, allowed=("sharded", "local")),
    "gather_budget": options.size,
    "cpu_offload": _offload,
    "state_dict_type": partial(options.mode, allowed=("full", "sharded")),
}


@dataclass(frozen=True)
class Config:
    """The fields are FSDPExtStrategy's arguments of the same names, and take all the forms that those do."""

    auto_wrap_policy: Selection
    activation_checkpointing_policy: Selection
    ignored_modules: Selection
    sharding_strategy: str
    device_mesh: tuple[int, int] | None
    mixed_precision: MixedPrecisionPolicy
    backward_prefetch: str | None
    forward_prefetch: bool
    accumulation: str
    gather_budget: int | Literal["auto"]
    step_in_backward: bool
    cpu_offload: bool
    state_dict_type: str
    broadcast_buffers: bool = True
    forward_sync_buffers: bool | None = None

    @classmethod
    def of(cls, **arguments: Any) -> "Config":
        """Also takes the arguments that exist only for programs written for the stock strategy."""
        return cls(**stock.translated(arguments))

    def __post_init__(self) -> None:
        vars(self).update({key: check(key, getattr(self, key)) for key, check in _CHECKS.items()})
        vars(self)["device_mesh"] = options.mesh_shape(self.device_mesh, self.sharding_strategy)
        values = vars(self.mixed_precision) | vars(self)
        for key in ("keep_low_precision_grads", "cast_all", "cpu_offload", "gather_budget", "step_in_backward"):
            if self.sharding_strategy == "NO_SHARD" and values.get(key):
                raise ValueError(
                    f"{key} applies to shards, and sharding_strategy='NO_SHARD' has none. Use 'SHARD_GRAD_OP'."
                )

    @property
    def syncs_buffers(self) -> bool:
        """Whether rank zero's buffers are broadcast before steps, and not only at the start."""
        return self.broadcast_buffers if self.forward_sync_buffers is None else self.forward_sync_buffers

    def check_machine(self, device: torch.device, ranks: int) -> None:
        check_supported(device)
        if (mesh := self.device_mesh) and mesh[0] * mesh[1] != ranks:
            raise ValueError(f"device_mesh={mesh} does not fit: replicas x shards must be all {ranks} ranks.")

    def settings(self, root: nn.Module, precision: PrecisionMode, node_size: int, clip_value: float | None) -> Settings:
        """What the engine is to do with this module."""
        units, hybrid = self.auto_wrap_policy, "HYBRID" in self.sharding_strategy
        return Settings(
            units=stock.wrapped(root) + (() if units.is_auto else units.names(root)) or None,
            checkpointed=self.activation_checkpointing_policy.names(root),
            ignored=self.ignored_modules.names(root, may_be_empty=True),
            replicate=self.sharding_strategy == "NO_SHARD",
            shards=self.device_mesh[1] if self.device_mesh else node_size if hybrid else None,
            node_size=node_size,
            reshard_after_forward=self.sharding_strategy in ("FULL_SHARD", "HYBRID_SHARD"),
            forward_prefetch=self.forward_prefetch,
            backward_prefetch=_PREFETCH[self.backward_prefetch],
            accumulate_locally=self.accumulation == "local",
            arms_itself=False,
            broadcast_buffers=self.broadcast_buffers or self.forward_sync_buffers is not None,
            gather_budget=self.gather_budget,
            offload=self.cpu_offload,
            step_in_backward=self.step_in_backward,
            clip_value=clip_value if self.step_in_backward else None,
            **dtypes(precision, self.mixed_precision),
        )
