"""All that a strategy's arguments say about sharding, in one frozen object.

Users write one option in many forms. A `Config` holds only checked values, each in one form, so no later code parses
anything. For example, `gather_budget="4GiB"` becomes 4294967296, and `ShardingStrategy.NO_SHARD` becomes "NO_SHARD".

To add an option, add a field with a default, so that older pickles still open. Then add its row to `_PARSERS`, pass it
on in `settings`, and add it to the constructors of both strategies.
"""

from collections.abc import Callable
from dataclasses import dataclass, fields
from functools import partial
from typing import Any, Literal

import torch
from torch import nn

from lightning_fsdp_ext.engine import Settings, check_supported

from . import fsdp1, options, stock
from .dtypes import PrecisionMode, dtypes
from .options import MixedPrecisionPolicy
from .selection import Selection

_BACKWARD_PREFETCH: dict[str | None, Any] = {"BACKWARD_PRE": "pre", "BACKWARD_POST": "post", None: None}


def _selection(key: str, value: Any) -> Selection:
    return value if isinstance(value, Selection) else Selection(key, value)


def _unit_selection(key: str, value: Any) -> Selection:
    return _selection(key, "auto" if value is None else value)


def _flag_or(default: bool | None, key: str, value: Any) -> bool | None:
    return default if value is None else options.flag(key, value)


def _cpu_offload(key: str, value: Any) -> bool | None:
    if isinstance(value, fsdp1.CPUOffload):
        value = value.offload_params
    return _flag_or(False, key, value)


# Each parser takes a field's name and any form that users write. It returns the field's one form, or raises.
_PARSERS: dict[str, Callable[[str, Any], Any]] = {
    "auto_wrap_policy": _unit_selection,
    "activation_checkpointing_policy": _selection,
    "ignored_modules": _selection,
    "forward_prefetch": options.flag,
    "step_in_backward": options.flag,
    "expert_parallel": options.flag,
    "broadcast_buffers": partial(_flag_or, True),
    "forward_sync_buffers": partial(_flag_or, None),
    "sharding_strategy": partial(options.mode, allowed=fsdp1.SHARDING_STRATEGIES),
    "mixed_precision": options.precision_policy,
    "backward_prefetch": partial(options.mode, allowed=_BACKWARD_PREFETCH),
    "accumulation": partial(options.mode, allowed=("sharded", "local")),
    "gather_budget": options.size,
    "cpu_offload": _cpu_offload,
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
    expert_parallel: bool = False

    def __post_init__(self) -> None:
        values = vars(self)  # a frozen dataclass refuses assignments
        for key, parse in _PARSERS.items():
            values[key] = parse(key, values[key])
        values["device_mesh"] = options.mesh_shape(self.device_mesh, self.sharding_strategy)
        if self.sharding_strategy == "NO_SHARD":
            self._refuse_options_for_shards()

    def as_arguments(self) -> dict[str, Any]:
        """The strategy's arguments that give this config again. They are of public types only."""
        values = {field.name: getattr(self, field.name) for field in fields(self)}
        return {key: value.argument if isinstance(value, Selection) else value for key, value in values.items()}

    @property
    def syncs_buffers(self) -> bool:
        """Whether rank zero's buffers are broadcast before steps, and not only at the start."""
        return self.broadcast_buffers if self.forward_sync_buffers is None else self.forward_sync_buffers

    def check_machine(self, device: torch.device, ranks: int) -> None:
        check_supported(device)
        if self.device_mesh is None:
            return
        replicas, shards = self.device_mesh
        if replicas * shards != ranks:
            raise ValueError(
                f"device_mesh={self.device_mesh} does not fit: replicas x shards must be all {ranks} ranks."
            )

    def settings(self, root: nn.Module, precision: PrecisionMode, node_size: int, clip_value: float | None) -> Settings:
        """What the engine is to do with this module."""
        return Settings(
            units=self._unit_names(root),
            checkpointed=self.activation_checkpointing_policy.names(root),
            recomputes_as_needed=self.activation_checkpointing_policy.is_as_needed,
            ignored=self.ignored_modules.names(root, may_be_empty=True),
            replicate=self.sharding_strategy == "NO_SHARD",
            shards=self._shard_group_size(node_size),
            node_size=node_size,
            expert_parallel=self.expert_parallel,
            reshard_after_forward=self.sharding_strategy in ("FULL_SHARD", "HYBRID_SHARD"),
            forward_prefetch=self.forward_prefetch,
            backward_prefetch=_BACKWARD_PREFETCH[self.backward_prefetch],
            accumulate_locally=self.accumulation == "local",
            arms_itself=False,
            # Given `forward_sync_buffers`, DDP broadcasts at the start whatever `broadcast_buffers` says.
            broadcast_buffers=self.broadcast_buffers or self.forward_sync_buffers is not None,
            gather_budget=self.gather_budget,
            offload=self.cpu_offload,
            step_in_backward=self.step_in_backward,
            clip_value=clip_value if self.step_in_backward else None,
            **dtypes(precision, self.mixed_precision),
        )

    def _unit_names(self, root: nn.Module) -> tuple[str, ...] | None:
        """The modules that `wrap()` has marked or that the policy selects. None lets the engine choose."""
        names = stock.wrapped(root)
        if not self.auto_wrap_policy.is_auto:
            names += self.auto_wrap_policy.names(root)
        return names or None

    def _shard_group_size(self, node_size: int) -> int | None:
        """None shards over the whole world."""
        if self.device_mesh:
            return self.device_mesh[1]
        return node_size if "HYBRID" in self.sharding_strategy else None

    def _refuse_options_for_shards(self) -> None:
        options_for_shards = {
            "keep_low_precision_grads": self.mixed_precision.keep_low_precision_grads,
            "cast_all": self.mixed_precision.cast_all,
            "cpu_offload": self.cpu_offload,
            "gather_budget": self.gather_budget,
            "step_in_backward": self.step_in_backward,
            "expert_parallel": self.expert_parallel,
        }
        for key, value in options_for_shards.items():
            if value:
                raise ValueError(
                    f"{key} applies to shards, and sharding_strategy='NO_SHARD' has none. Use 'SHARD_GRAD_OP'."
                )
