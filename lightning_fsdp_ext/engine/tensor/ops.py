"""The table of operations: how each of torch's operators treats a sharded tensor, and the arithmetic of reductions.

Every operator works without an entry here, because the default is to gather its operands. An entry only saves that
gather, and must not change the result. `describe(torch.ops.aten.nansum.default)` shows how an operator is treated now,
and its `name` is the key for the tables below. A composite operator needs entries for the operators it is made of.

To add an elementwise operator, put its name in `_ELEMENTWISE`, without the `_` of the in-place form. Those that torch
tags as pointwise need no entry. The kernel will be given flat ranges of the tensors, which may be empty. So an element
of its result must depend neither on other elements, nor on its position, nor on the shape: `tril` does not qualify.

To add a reduction, give `_REDUCTIONS` a function from the call's arguments to a `Reduction`. The operator must reduce
its argument `self` to one tensor. The entry is used when it reduces over all dimensions, unless the tensor is int64 or
complex, which float64 cannot carry. It must follow the operator's other arguments, as `_sum` does `dtype`. An example:

    "count_nonzero": lambda _: _per_shard(torch.count_nonzero, "sum"),

Then add a call of the operator to `READS` or `WRITES` in `tests/engine/tensor/test_operations.py`, which compares it
with plain tensors. Inside `tests.support.hostile.tracing()`, a reduction that gathers nothing leaves one entry, of the
kind "combine". The tables in `docs/inspecting.md` tell users which operators are cheap.
"""

import enum
import math
from collections.abc import Callable, Sequence
from functools import cache
from typing import Any, Literal, NamedTuple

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
    COMPOSITE = enum.auto()  # made of other operators. torch decomposes it earlier, unless autograd is bypassed
    VIEW = enum.auto()  # gives new sizes and strides over the same storage
    RESHAPE = enum.auto()  # changes sizes or strides in place
    FACTORY = enum.auto()  # takes only the tensor's dtype and device, as `new_zeros` does
    ELEMENTWISE = enum.auto()  # runs on the local shards
    REDUCTION = enum.auto()  # runs on the local shards, and one small all-reduce combines the results
    WHOLE = enum.auto()  # runs on the gathered tensors, and what it writes is copied back to the local shards


class Op(NamedTuple):
    """What an operator's schema and tags say about it."""

    kind: Kind
    name: str  # such as "mul_". Only operators outside aten keep their namespace, as "c10d::send" does
    arguments: tuple[str, ...]  # the names of all its arguments, in order
    written: tuple[str, ...]  # the arguments that it writes
    returned: tuple[str, ...]  # the written arguments that it returns
    on_lists: bool  # it applies at each position of lists of tensors, as foreach operators and fused steps do


# Elementwise operators that torch does not tag as pointwise.
_ELEMENTWISE = {
    TO_COPY,
    "clone",
    "copy",
    "empty_like",
    "fill",
    "floor_divide",
    "full_like",
    "masked_fill",
    "ones_like",
    "zero",
    "zeros_like",
}
# Operators that work like foreach operators, under other names.
_ON_LISTS = {*FUSED_STEPS, UNSCALE}
# Operators that would pass for elementwise, by their tag or because they take lists.
_NOT_ELEMENTWISE = {"equal", f"{FOREACH}mm", f"{FOREACH}powsum"}
_FACTORIES = {"new_empty", "new_empty_strided", "new_zeros", "new_ones", "new_full"}


@cache
def describe(func: OpOverload) -> Op:
    schema = schema_of(func)
    name = schema.name.removeprefix("aten::")
    written = tuple(arg.name for arg in schema.arguments if arg.alias_info and arg.alias_info.is_write)
    if func.namespace == "c10d" and name.endswith("_"):  # A collective's schema does not mark its output.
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
    aliased_results = [result for result in schema.returns if result.alias_info is not None]
    returned = written[: len(aliased_results)]
    return Op(kind, name, tuple(arg.name for arg in schema.arguments), written, returned, on_lists)


def _is_pointwise(name: str, func: OpOverload) -> bool:
    # Random operators run on the full tensor. On local shards, ranks with one seed would draw the same numbers for
    # different elements, and those would not be DDP's.
    if torch.Tag.nondeterministic_seeded in func.tags:
        return False
    # Some in-place operators lack the tag that their out-of-place form has.
    overloads = getattr(torch.ops.aten, name, None)
    out_of_place = getattr(overloads, overload_name(func), func)
    return name in _ELEMENTWISE or torch.Tag.pointwise in (*func.tags, *out_of_place.tags)


Combine = Literal["sum", "max", "min"]


class Reduction(NamedTuple):
    """The result is `after(combine over the ranks(before(local(local shard))))`.

    For the 2-norm, `local` is the 2-norm, `before` squares, `combine` is "sum", and `after` takes the root.
    """

    local: Callable[[list[Tensor]], Sequence[Tensor]]  # one scalar for each local shard. It is given no empty ones
    combine: Combine
    # These two work elementwise, on a float64 vector with one value for each tensor. By default they change nothing.
    before: Callable[[Tensor], Tensor] = torch.positive
    after: Callable[[Tensor], Tensor] = torch.positive


def _per_shard(function: Callable[[Tensor], Tensor], combine: Combine, **before_and_after: Any) -> Reduction:
    """A reduction whose `function` takes one local shard at a time."""
    return Reduction(lambda local_shards: list(map(function, local_shards)), combine, **before_and_after)


def _accumulation_dtype(local_shard: Tensor) -> torch.dtype:
    """torch rounds a half-precision sum only once, at the end, so a rank's partial result must stay wider."""
    return torch.promote_types(local_shard.dtype, torch.float32) if local_shard.is_floating_point() else torch.int64


def _norm(arguments: dict[str, Any]) -> Reduction:
    order = float(arguments.get("ord", 2))

    def local(local_shards: list[Tensor]) -> Sequence[Tensor]:
        dtypes = {arguments.get("dtype"), *map(_accumulation_dtype, local_shards)}
        return foreach_norm(local_shards, order, dtype=torch.float64 if torch.float64 in dtypes else torch.float32)

    if math.isinf(order):
        return Reduction(local, "max" if order > 0 else "min")
    if order == 0:  # This "norm" counts the elements that are not zero.
        return Reduction(local, "sum")
    return Reduction(local, "sum", before=lambda norms: norms**order, after=lambda sums: sums ** (1 / order))


def _sum(arguments: dict[str, Any], divisor: int = 1) -> Reduction:
    def local(local_shard: Tensor) -> Tensor:
        local_shard = local_shard.to(arguments.get("dtype") or local_shard.dtype)
        return local_shard.sum(dtype=_accumulation_dtype(local_shard))

    return _per_shard(local, "sum", after=lambda sums: sums / divisor)


# An entry is given the call's arguments by their names in the schema. torch leaves out those at their defaults.
_REDUCTIONS: dict[str, Callable[[dict[str, Any]], Reduction]] = {
    "linalg_vector_norm": _norm,
    f"{FOREACH}norm": _norm,
    "sum": _sum,
    "mean": lambda arguments: _sum(arguments, divisor=arguments["self"].numel()),
    "count_nonzero": lambda _: _per_shard(torch.count_nonzero, "sum"),
    "max": lambda _: _per_shard(torch.max, "max"),
    "amax": lambda _: _per_shard(torch.max, "max"),
    f"{FOREACH}max": lambda _: _per_shard(torch.max, "max"),
    "min": lambda _: _per_shard(torch.min, "min"),
    "amin": lambda _: _per_shard(torch.min, "min"),
    "any": lambda _: _per_shard(torch.any, "max"),
    "all": lambda _: _per_shard(torch.all, "min"),
}


def reduce(name: str, arguments: dict[str, Any], local_shards: list[Tensor], transport: Transport) -> Tensor:
    """A float64 vector with the result for each local shard's full tensor. All ranks call this, and get the same."""
    reduction = _REDUCTIONS[name](arguments)
    # A minimum travels as the maximum of the negated values.
    sign = -1 if reduction.combine == "min" else 1
    # A rank that holds no element of a tensor contributes a value that changes nothing.
    neutral = 0 if reduction.combine == "sum" else -math.inf
    values = torch.full((len(local_shards),), neutral, dtype=torch.float64, device=transport.device)
    non_empty = [local_shard for local_shard in local_shards if local_shard.numel()]
    if non_empty:
        local_results = torch.stack(list(reduction.local(non_empty))).to(values)
        contributions = iter((reduction.before(local_results) * sign).unbind())
        # Assigning through a list of indices would copy the list to the GPU, and make the host wait.
        nothing = values[0]
        values = torch.stack([next(contributions) if local_shard.numel() else nothing for local_shard in local_shards])
    if reduction.combine == "sum":
        transport.all_reduce(values, ReduceOp.SUM)
    else:
        values = _all_reduce_max(values, transport)
    return reduction.after(values * sign)


def _all_reduce_max(values: Tensor, transport: Transport) -> Tensor:
    """torch's maximum propagates NaN, but a collective's may drop it. So NaN travels as a flag beside the values."""
    is_nan = values.isnan()
    message = torch.stack([values.masked_fill(is_nan, -math.inf), is_nan])
    transport.all_reduce(message, ReduceOp.MAX)
    maxima, nan_flags = message.unbind()
    return maxima.masked_fill(nan_flags > 0, math.nan)
