"""Parsers for single options.

Each takes the option's name and a value as people write it, in Python or in YAML. It returns the value in one form, or
raises a ValueError that names the option. For example, `dtype("reduce_dtype", "BF16")` is `torch.bfloat16`.
"""

import enum
import re
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from typing import Any

import torch
from torch.distributed.device_mesh import DeviceMesh

from . import fsdp1

# Matches the names of mesh dimensions for tensor, pipeline, context, sequence and expert parallelism.
_OTHER_PARALLELISM = re.compile(r"(?<![a-z])(e?tp|pp|cp|ep|sp|mp|moe)(?![a-z])|tensor|pipe|context|expert|seq|model")
_CAMEL_CASE_BOUNDARY = re.compile(r"(?<=[a-z])(?=[A-Z])")
_SIZE = re.compile(r"(?P<number>(?:\d+\.?\d*|\.\d+)(?:e\+?\d\d?)?)\s*(?:(?P<prefix>[kmgt])(?P<binary>i?))?b?")
_PREFIX_POWERS = {None: 0, "k": 1, "m": 2, "g": 3, "t": 4}
_DTYPES = {
    **dict.fromkeys(("bf16", "bfloat16"), torch.bfloat16),
    **dict.fromkeys(("fp16", "float16", "half"), torch.float16),
    **dict.fromkeys(("fp32", "float32", "float"), torch.float32),
    **dict.fromkeys(("fp64", "float64", "double"), torch.float64),
}


@dataclass
class MixedPrecisionPolicy:
    """The dtypes that training uses, other than that of the master weights. A dtype may be a name, such as "bf16".

    Args:
        param_dtype: The dtype in which weights are gathered and used. None follows the Trainer's `precision`.
        reduce_dtype: The dtype in which gradients are summed and averaged. None is the master weights' dtype.
        buffer_dtype: The dtype to which floating-point buffers are cast. None leaves them alone.
        keep_low_precision_grads: Store gradient shards in the compute dtype, which saves 2 bytes a parameter.
        cast_all: Gather every weight in the compute dtype, as stock FSDP does. Faster, but not DDP's numbers.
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
    text = str(value).strip().lower()
    if text == "auto":
        return "auto"
    match = _SIZE.fullmatch(text)
    if not match:
        raise ValueError(f"{key}={value!r} is not allowed. Give a number of bytes, a size such as '4GiB', or 'auto'.")
    base = 1024 if match["binary"] else 1000
    bytes_per_unit = base ** _PREFIX_POWERS[match["prefix"]]
    return int(float(match["number"]) * bytes_per_unit)


def precision_policy(key: str, value: Any) -> MixedPrecisionPolicy:
    if value is None:
        return MixedPrecisionPolicy()
    if isinstance(value, Mapping):
        return MixedPrecisionPolicy(**value)
    if isinstance(value, fsdp1.MixedPrecision):
        # In FSDP1, reduce_dtype defaults to param_dtype.
        reduce_dtype = value.reduce_dtype or value.param_dtype
        return MixedPrecisionPolicy(value.param_dtype, reduce_dtype, value.buffer_dtype, value.keep_low_precision_grads)
    if not isinstance(value, MixedPrecisionPolicy):
        raise ValueError(f"{key}={value!r} is not allowed. Give a MixedPrecisionPolicy, or None.")
    return value


def mesh_shape(value: Any, sharding_strategy: str) -> tuple[int, int] | None:
    """(replicas, shards)."""
    if value is None:
        return None
    shape = _shape_of(value) if isinstance(value, DeviceMesh) else value
    is_pair = isinstance(shape, (list, tuple)) and len(shape) == 2
    if not (is_pair and all(type(count) is int and count > 0 for count in shape)):
        raise ValueError(f"device_mesh={value!r} is not allowed. Give (replicas, shards), or a DeviceMesh.")
    replicas, shards = shape
    if sharding_strategy == "NO_SHARD" or (replicas > 1 and "HYBRID" not in sharding_strategy):
        raise ValueError(
            f"device_mesh={value!r} does not fit sharding_strategy={sharding_strategy!r}. Choose 'HYBRID_SHARD' or "
            "'_HYBRID_SHARD_ZERO2', or remove device_mesh."
        )
    return replicas, shards


def _shape_of(mesh: DeviceMesh) -> tuple[int, ...]:
    """Only the shape of a user's mesh is kept, so a mesh that says more than its shape is refused."""
    for name in mesh.mesh_dim_names or ():
        snake_case = _CAMEL_CASE_BOUNDARY.sub("_", name).lower()
        if _OTHER_PARALLELISM.search(snake_case):
            raise ValueError(
                f"device_mesh={mesh!r} is not allowed. Its dimension {name!r} asks for tensor, pipeline, context "
                "or expert parallelism, and fsdp_ext only shards and replicates. Give (replicas, shards)."
            )
    if mesh.mesh.flatten().tolist() != list(range(mesh.size())):
        raise ValueError(f"device_mesh={mesh!r} is not allowed. Its ranks must be in ascending order from 0.")
    return (1, *mesh.shape) if mesh.ndim == 1 else mesh.shape
