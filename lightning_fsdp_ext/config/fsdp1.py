"""The names that the package takes from torch's FSDP1, with stand-ins for a torch that has removed it.

The strategy accepts FSDP1's option objects, so that a program for the stock FSDPStrategy runs unchanged. It needs
none of them, and no other module imports them. Without FSDP1, `strategy.sharding_strategy.name` is still "FULL_SHARD",
and the constructor's type hints are still classes, which LightningCLI needs in order to parse YAML.
"""

import enum
import importlib
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

SHARDING_STRATEGIES = ("FULL_SHARD", "SHARD_GRAD_OP", "NO_SHARD", "HYBRID_SHARD", "_HYBRID_SHARD_ZERO2")


def _from_torch(module: str, name: str, stand_in: Any) -> Any:
    try:
        return getattr(importlib.import_module(f"torch.distributed.{module}"), name)
    except (ImportError, AttributeError):
        return stand_in


@dataclass
class _CPUOffload:
    offload_params: bool = False


class _Removed:
    """Stands for a class that only users instantiate, so that no argument is an instance of it."""


class _RemovedPolicy(_Removed):
    pass


def _without_wrapping(**options: Any) -> AbstractContextManager[None]:
    return nullcontext()


if TYPE_CHECKING:
    from torch.distributed.fsdp import BackwardPrefetch, CPUOffload, MixedPrecision, ShardingStrategy
else:
    BackwardPrefetch = _from_torch(
        "fsdp", "BackwardPrefetch", enum.Enum("BackwardPrefetch", ["BACKWARD_PRE", "BACKWARD_POST"])
    )
    CPUOffload = _from_torch("fsdp", "CPUOffload", _CPUOffload)
    MixedPrecision = _from_torch("fsdp", "MixedPrecision", _Removed)
    ShardingStrategy = _from_torch("fsdp", "ShardingStrategy", enum.Enum("ShardingStrategy", SHARDING_STRATEGIES))

# The base class of torch's wrap policies has no public name.
WrapPolicy: Any = _from_torch("fsdp.wrap", "CustomPolicy", _RemovedPolicy).__base__
enable_wrap = _from_torch("fsdp.wrap", "enable_wrap", _without_wrapping)

__all__ = [
    "SHARDING_STRATEGIES",
    "BackwardPrefetch",
    "CPUOffload",
    "MixedPrecision",
    "ShardingStrategy",
    "WrapPolicy",
    "enable_wrap",
]
