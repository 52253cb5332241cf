"""The table of operations: how each of torch's operators treats a sharded tensor, and the reductions' arithmetic."""

import enum
import math
from collections.abc import Callable, Sequence
from functools import cache
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.distributed import ReduceOp

from ..comm.transport import Transport
from ..compat.torch_private import (
    FOREACH,
    FUSED_STEPS,
    TO_COPY,
    UNSCALE,
    OpOverload,
    foreach_norm,
    overload_name,
    schema_of,
)


class Kind(enum.Enum):
    COMPOSITE = enum.auto()  # made of other operators; seen only where autograd is bypassed
    VIEW = enum.auto()  # new sizes and strides over the same storage
    RESHAPE = enum.auto()  # changes sizes or strides in place, which is refused
    FACTORY = enum.auto()  # takes only the dtype and device
    ELEMENTWISE = enum.auto()  # on the piece
    REDUCTION = enum.auto()  # on the piece, then one small all-reduce
    WHOLE = enum.auto()  # gather, compute, and write back


class Op(NamedTuple):
    kind: Kind
    name: str
    arguments: tuple[str, ...]
    written: tuple[str, ...]
    returned: tuple[str, ...]  # the written arguments that it returns
    on_lists: bool


_ELEMENTWISE = {
    *(TO_COPY, "clone", "copy", "fill", "zero", "masked_fill", "floor_divide"),
    *("empty_like", "zeros_like", "ones_like", "full_like"),
}
_ON_LISTS = {*FUSED_STEPS, UNSCALE}
_NOT_ELEMENTWISE = {"equal", f"{FOREACH}mm", f"{FOREACH}powsum"}
_FACTORIES = {"new_empty", "new_empty_strided", "new_zeros", "new_ones", "new_full"}


@cache
def describe(func: OpOverload) -> Op:
    schema = schema_of(func)
    name = schema.name.removeprefix("aten::")
    written = tuple(arg.name for arg in schema.arguments if arg.alias_info and arg.alias_info.is_write)
    if func.namespace == "c10d" and name.endswith("_"):  # their schemas do not say that they write
        written = (schema.arguments[0].name,)
    on_lists = name.startswith(FOREACH) or name in _ON_LISTS
    if func.has_kernel_for_dispatch_key(torch.DispatchKey.CompositeImplicitAutograd):
        kind = Kind.COMPOSITE
    elif torch.Tag.inplace_view in func.tags:
        kind = Kind.RESHAPE
    elif func.is_view:
        kind = Kind.VIEW
    elif name in _FACTORIES:
        kind = Kind.FACTORY
    elif name in _REDUCTIONS and not written and len(schema.returns) == 1:
        kind = Kind.REDUCTION
    elif name not in _NOT_ELEMENTWISE and (on_lists or _is_pointwise(name.removesuffix("_"), func)):
        kind = Kind.ELEMENTWISE
    else:
        kind = Kind.WHOLE
    returned = written[: sum(result.alias_info is not None for result in schema.returns)]
    return Op(kind, name, tuple(arg.name for arg in schema.arguments), written, returned, on_lists)


def _is_pointwise(name: str, func: OpOverload) -> bool:
    # Random operators run on the whole, which draws DDP's numbers and cannot repeat from shard to shard.
    if torch.Tag.nondeterministic_seeded in func.tags:
        return False
    # Some in-place variants lack the tag of their functional twin.
    twin = getattr(getattr(torch.ops.aten, name, None), overload_name(func), func)
    return name in _ELEMENTWISE or torch.Tag.pointwise in (*func.tags, *twin.tags)


class Reduction(NamedTuple):
    """`local` reduces pieces, `before` and `after` surround the combination of their results across ranks."""

    local: Callable[[list[Tensor]], Sequence[Tensor]]
    combine: str  # "sum", "max" or "min"
    before: Callable[[Tensor], Tensor] = torch.positive
    after: Callable[[Tensor], Tensor] = torch.positive


def _each(function: Callable[[Tensor], Tensor], combine: str, **more: Any) -> Reduction:
    return Reduction(lambda local_shards: [function(local_shard) for local_shard in local_shards], combine, **more)


def _wide(local_shard: Tensor) -> torch.dtype:
    """Partial results are not rounded to half precision."""
    return torch.promote_types(local_shard.dtype, torch.float32) if local_shard.is_floating_point() else torch.int64


def _norm(named: dict[str, Any]) -> Reduction:
    order = float(named.get("ord", 2))

    def local(local_shards: list[Tensor]) -> Sequence[Tensor]:
        dtypes = {_wide(local_shard) for local_shard in local_shards} | {named.get("dtype")}
        return foreach_norm(local_shards, order, dtype=torch.float64 if torch.float64 in dtypes else torch.float32)

    if math.isinf(order):
        return Reduction(local, "max" if order > 0 else "min")
    power = order or 1  # order 0 counts the elements that are not zero
    return Reduction(local, "sum", lambda norms: norms**power, lambda sums: sums ** (1 / power))


def _sum(named: dict[str, Any], count: int = 1) -> Reduction:
    def local(local_shard: Tensor) -> Tensor:
        local_shard = local_shard.to(named.get("dtype") or local_shard.dtype)
        return local_shard.sum(dtype=_wide(local_shard))

    return _each(local, "sum", after=lambda sums: sums / count)


_REDUCTIONS: dict[str, Callable[[dict[str, Any]], Reduction]] = {
    "linalg_vector_norm": _norm,
    f"{FOREACH}norm": _norm,
    "sum": _sum,
    "mean": lambda named: _sum(named, named["self"].numel()),
    "count_nonzero": lambda _: _each(torch.count_nonzero, "sum"),
    **dict.fromkeys(("max", "amax", f"{FOREACH}max"), lambda _: _each(torch.max, "max")),
    **dict.fromkeys(("min", "amin"), lambda _: _each(torch.min, "min")),
    "any": lambda _: _each(torch.any, "max"),
    "all": lambda _: _each(torch.all, "min"),
}


def reduce(name: str, named: dict[str, Any], local_shards: list[Tensor], transport: Transport) -> Tensor:
    """One float64 result for each piece's tensor, the same on every rank, with one all-reduce."""
    reduction = _REDUCTIONS[name](named)
    filled = [local_shard for local_shard in local_shards if local_shard.numel()]
    sign = -1 if reduction.combine == "min" else 1
    neutral = 0 if reduction.combine == "sum" else -math.inf
    values = torch.full((len(local_shards),), neutral, dtype=torch.float64, device=transport.device)
    if filled:
        partial = reduction.before(torch.stack(list(reduction.local(filled))).to(values)) * sign
        # Indexing with a list would copy it to the device and wait.
        results, missing = iter(partial.unbind()), values[0]
        values = torch.stack([next(results) if local_shard.numel() else missing for local_shard in local_shards])
    if reduction.combine == "sum":
        transport.all_reduce(values, ReduceOp.SUM)
    else:
        # A collective's maximum may drop a NaN, so it travels as a flag.
        both = torch.stack([values.masked_fill(values.isnan(), -math.inf), values.isnan()])
        transport.all_reduce(both, ReduceOp.MAX)
        values = both[0].masked_fill(both[1] > 0, math.nan)
    return reduction.after(values * sign)
