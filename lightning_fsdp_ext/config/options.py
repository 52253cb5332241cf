"""The strategy's arguments as people write them, checked and put in one form."""

import enum
import re
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from typing import Any

import torch
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.fsdp import MixedPrecision

SHARDING_STRATEGIES = ("FULL_SHARD", "SHARD_GRAD_OP", "NO_SHARD", "HYBRID_SHARD", "_HYBRID_SHARD_ZERO2")
_OTHER_PARALLELISM = re.compile(r"(?<![a-z])(e?tp|pp|cp|ep|sp|mp|moe)(?![a-z])|tensor|pipe|context|expert|seq|model")
_DTYPES = {
    **dict.fromkeys(("bf16", "bfloat16"), torch.bfloat16),
    **dict.fromkeys(("fp16", "float16", "half"), torch.float16),
    **dict.fromkeys(("fp32", "float32", "float"), torch.float32),
    **dict.fromkeys(("fp64", "float64", "double"), torch.float64),
}


@dataclass
class MixedPrecisionPolicy:
    """The dtypes of training beside the master weights'. A dtype may be a name, such as "bf16".

    Args:
        param_dtype: The dtype in which weights are gathered and used. None follows the Trainer's `precision`.
        reduce_dtype: The dtype in which gradients are summed and averaged. None is the master weights' dtype.
        buffer_dtype: The dtype to which floating-point buffers are cast. None leaves them alone.
        keep_low_precision_grads: Store gradient shards in the low dtype, which saves 2 bytes a parameter.
        cast_all: Gather every weight in the low dtype, as stock FSDP does. It is faster, and not DDP's numbers.
    """

    param_dtype: str | torch.dtype | None = None
    reduce_dtype: str | torch.dtype | None = None
    buffer_dtype: str | torch.dtype | None = None
    keep_low_precision_grads: bool = False
    cast_all: bool = False

    def __post_init__(self) -> None:
        self.param_dtype = dtype("param_dtype", self.param_dtype)
        self.reduce_dtype = dtype("reduce_dtype", self.reduce_dtype)
        self.buffer_dtype = dtype("buffer_dtype", self.buffer_dtype)
        flag("keep_low_precision_grads", self.keep_low_precision_grads)
        flag("cast_all", self.cast_all)


# Released checkpoints hold this name, and `torch.serialization.add_safe_globals` allows a class by its name.
MixedPrecisionPolicy.__module__ = "lightning_fsdp_ext.options"


def mode(key: str, value: Any, allowed: Iterable[str | None]) -> Any:
    """One of `allowed`, given in any letter case or as one of torch's enums."""
    allowed = tuple(allowed)
    name = value.name if isinstance(value, enum.Enum) else value
    if name is None or isinstance(name, str):
        for option in allowed:
            if str(option).lower() == str(name).strip().lower():
                return option
    raise ValueError(f"{key}={value!r} is not allowed. Choose from {', '.join(map(repr, allowed))}.")


def flag(key: str, value: Any) -> bool:
    if not isinstance(value, bool):
        raise ValueError(f"{key}={value!r} is not allowed. Choose from True, False.")
    return value


def dtype(key: str, value: Any) -> torch.dtype | None:
    name = str(value).strip().lower().removeprefix("torch.")
    if name == "none":  # YAML reads Python's None as text
        return None
    if name not in _DTYPES:
        raise ValueError(f"{key}={value!r} is not allowed. Choose from {', '.join(_DTYPES)}, or None.")
    return _DTYPES[name]


def size(key: str, value: Any) -> int | str:
    """A number of bytes, which may have a unit, or "auto"."""
    if str(value).strip().lower() == "auto":
        return "auto"
    match = re.fullmatch(r"((?:\d+\.?\d*|\.\d+)(?:e\+?\d\d?)?)\s*(?:([kmgt])(i?))?b?", str(value).strip().lower())
    if not match:
        raise ValueError(f"{key}={value!r} is not allowed. Give a number of bytes, a size such as '4GiB', or 'auto'.")
    number, prefix, binary = match.groups()
    return int(float(number) * (1024 if binary else 1000) ** " kmgt".index(prefix or " "))


def precision_policy(value: Any) -> MixedPrecisionPolicy:
    if value is None:
        return MixedPrecisionPolicy()
    if isinstance(value, Mapping):
        return MixedPrecisionPolicy(**value)
    if isinstance(value, MixedPrecision):
        # torch's reduce_dtype follows its param_dtype.
        reduce_dtype = value.reduce_dtype or value.param_dtype
        return MixedPrecisionPolicy(value.param_dtype, reduce_dtype, value.buffer_dtype, value.keep_low_precision_grads)
    if not isinstance(value, MixedPrecisionPolicy):
        raise ValueError(f"mixed_precision={value!r} is not allowed. Give a MixedPrecisionPolicy, or None.")
    return value


def mesh_shape(value: Any, sharding_strategy: str) -> tuple[int, int] | None:
    """(replicas, shards)."""
    if value is None:
        return None
    shape = value
    if isinstance(value, DeviceMesh):
        for name in value.mesh_dim_names or ():
            if _OTHER_PARALLELISM.search(re.sub(r"(?<=[a-z])(?=[A-Z])", "_", name).lower()):
                raise ValueError(
                    f"device_mesh={value!r} is not allowed. Its dimension {name!r} asks for tensor, pipeline, context "
                    "or expert parallelism, and fsdp_ext only shards and replicates. Give (replicas, shards)."
                )
        if value.mesh.flatten().tolist() != list(range(value.size())):
            raise ValueError(f"device_mesh={value!r} is not allowed. Its ranks must be in ascending order from 0.")
        shape = (1, *value.shape) if value.ndim == 1 else value.shape
    if not (isinstance(shape, (list, tuple)) and len(shape) == 2 and all(type(n) is int and n > 0 for n in shape)):
        raise ValueError(f"device_mesh={value!r} is not allowed. Give (replicas, shards), or a DeviceMesh.")
    if sharding_strategy == "NO_SHARD" or (shape[0] > 1 and "HYBRID" not in sharding_strategy):
        raise ValueError(
            f"device_mesh={value!r} does not fit sharding_strategy={sharding_strategy!r}. Choose 'HYBRID_SHARD' or "
            "'_HYBRID_SHARD_ZERO2', or remove device_mesh."
        )
    return shape[0], shape[1]
