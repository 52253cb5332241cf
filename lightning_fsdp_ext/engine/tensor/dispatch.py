"""Runs torch's operators on sharded tensors, with the result that the full tensors would give under DDP.

The general path gathers the operands, runs the operator on the full tensors, and copies this rank's range of whatever
was written back to the local shards. It is right for every operator, and a rank can take it alone to read, because
the other ranks serve its gathers. Elementwise operators and reductions also have a fast path on local shards.
`ops.describe` says which kind an operator is, and `ops` explains how to give one more operator a fast path.

Invariant: a rank works on its local shard alone only if all ranks run the same operator with the same inputs.
Otherwise the shards of the result would not belong to one tensor. In an optimizer's step the ranks have agreed
beforehand. Anywhere else they compare at a sync point, for each operator.

Three calls, as a callback might make them on a sharded parameter `p`:

`p.grad.mul_(0.5)` writes, so it goes to `_write`. At a sync point, the ranks compare the target's name and a
fingerprint of 0.5. They agree, and `elementwise.run` scales each local shard. If they had brought different factors,
each rank would have gathered the gradient and scaled a rank-local copy of it.

`p.grad.norm()` goes to `_try_reduction`. If all ranks come to its sync point, each takes the norm of its local shard,
and one all-reduce of the squares gives all of them the norm as a plain tensor. If only rank 0 makes the call, it finds
the others waiting for something else, and takes the general path.

`p @ x` arrives as `mm`, which has no fast path. `_on_full_tensors` gathers `p`, and the product is a plain tensor.
During forward or backward it reads `p` from its unit's unsharded buffer instead.
"""

import zlib
from collections.abc import Iterator, Sequence
from contextlib import nullcontext
from functools import cache
from typing import Any

import torch
from torch import Tensor
from torch.distributed import Work

from ..comm import sync_points
from ..compat.device import HOST, backend_of
from ..compat.torch_private import FOREACH, TO_COPY, UNSCALE, foreach_copy_, without_dispatch
from ..errors import Unsupported
from . import elementwise, ops
from .agreement import (
    before_writes,
    code_of,
    fingerprint,
    is_alike,
    operand_names,
    refuse_write_in_recompute,
    refuse_write_in_window,
)
from .call import OpCall, replace_views, tensors_in, views_in
from .local_shards import StorageView, full_tensor, is_sharded, shaped, source_of, view_of
from .ops import Kind, Op
from .storage import ShardedStorage
from .whole import Lifetime, whole

# The result of these does not depend on the values that their operand has.
_IGNORE_VALUES = {"zero_", "fill_", f"{FOREACH}zero_", "empty_like", "zeros_like", "ones_like", "full_like"}
# Applying one of these to an average of gradients is the same as applying it to each rank's, and averaging then.
_COMMUTE_WITH_AVERAGING = {"zero_", "fill_", "copy_", "neg_", "add_", "sub_", "mul_", "div_", UNSCALE}
# These change only sizes and strides, and leave each element where it is in memory.
_IN_PLACE_VIEWS = {"t_", "transpose_", "squeeze_", "unsqueeze_"}
_POINT_TO_POINT = {"c10d::send", "c10d::recv_", "c10d::recv_any_source_"}
_SAME_RESULT_ON_ALL_RANKS = {"c10d::allreduce_", "c10d::broadcast_"}


def dispatch(func: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
    op = ops.describe(func)

    # These need none of the tensor's values.
    if op.kind is Kind.COMPOSITE:
        return func.decompose(*args, **kwargs)
    if op.kind is Kind.VIEW:
        return _view(func, args[0], args[1:], kwargs)
    if op.kind is Kind.RESHAPE:
        return _reshape_in_place(func, op, args, kwargs)
    if op.kind is Kind.FACTORY:
        return func(torch.empty(0, dtype=args[0].dtype, device=args[0].device), *args[1:], **kwargs)
    if op.name == "record_stream":  # Its schema calls it a write, but it only informs the allocator.
        local_shard = args[0]._storage.local_shard
        is_offloaded = local_shard.device != args[0].device
        return None if is_offloaded else func(local_shard, *args[1:], **kwargs)

    call = OpCall(func, op, args, kwargs)
    _prepare_operands(call)
    if call.is_stepping and call.mesh.writes.inputs is not None:
        # A step has no sync point for each operator. The ranks compare these fingerprints once it has ended.
        inputs = _inputs_that_may_differ(call, only_scalars=not call.written)
        code = code_of((_signature(call), operand_names(call.sharded_storages())))
        call.mesh.writes.inputs.append(fingerprint([*inputs, code]))
    if call.written:
        return _write(call)

    result = NotImplemented
    if op.kind is Kind.ELEMENTWISE and not _needs_plain_result(call):
        result = _try_elementwise(call)
    elif op.kind is Kind.REDUCTION and not _needs_plain_result(call):
        result = _try_reduction(call)
    return _on_full_tensors(call) if result is NotImplemented else result


def _prepare_operands(call: OpCall) -> None:
    """Refuse a use that is not allowed now, and wait for the reduce of each gradient among the operands."""
    if call.op.name in _POINT_TO_POINT and any(map(is_sharded, call.operands)):
        raise Unsupported(
            f"{call.operands[0]._storage.label} is sharded, and a rank that waits in a send or a receive cannot help "
            "to gather it. Make a whole copy with .cpu().to(device) on every rank first, and send or receive that."
        )
    for operand in call.operands:
        storage = operand._storage
        if not storage.is_rank_local:
            call.mesh.threads.admit(storage.label)
        if storage.window and storage.window.averaged_early and _is_only_read(operand, call):
            storage.note_read()
        storage.finish_reduce()


def _is_only_read(operand: StorageView, call: OpCall) -> bool:
    return call.op.name not in _IGNORE_VALUES and not any(operand is target for target in call.written)


def _needs_plain_result(call: OpCall) -> bool:
    """Whether the result must be an ordinary tensor that belongs to this rank, even if all ranks make the same call."""
    sources = call.sharded_storages()
    if not sources:
        return True
    # A model may put its rank's own data into what it makes from a weight, as a fused loss does with `zeros_like(w)`.
    if call.in_forward_or_backward and any(source.weight_of for source in sources):
        return True
    # `.to("cpu")` asks for a full copy, except in a step or a load, where all ranks move their state together.
    return call.op.name == TO_COPY and call.arguments.get("device") == HOST and not call.is_stepping


# Views.


def _view(func: Any, base: StorageView, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
    """A view gathers nothing, so a write through it reaches the local shard, and autograd saves no full weight."""
    if func is torch.ops.aten.detach.default:
        return view_of(base, base)
    # torch works out the view's sizes and strides on a meta tensor.
    storage = base._storage
    flat = torch.empty(storage.spec.numel, dtype=storage.local_shard.dtype, device="meta")
    result = func(shaped(flat, base), *args, **kwargs)
    if isinstance(result, (list, tuple)):
        return [view_of(base, view) for view in result]
    if result.is_conj() or result.is_neg():  # Sizes and strides cannot express these.
        return func(full_tensor(base), *args, **kwargs)
    return view_of(base, result)


def _reshape_in_place(func: Any, op: Op, args: Sequence[Any], kwargs: dict[str, Any]) -> Tensor:
    tensor = args[0]
    storage = tensor._storage
    is_param_or_grad = storage.anchor == id(tensor)  # and not just a view of one
    if op.name not in _IN_PLACE_VIEWS or (is_param_or_grad and storage.weight_of):
        raise Unsupported(
            f"{op.name}() cannot change the layout of {tensor._storage.label}, which is sharded. Use the form that is "
            "not in place, or list the module in ignored_modules."
        )
    if is_param_or_grad and storage.gradient_of:
        # The next backward needs a gradient of the parameter's shape, so the engine leaves this one to the user.
        storage.finish_reduce()
        storage.gradient_of.disown_gradient()
    with without_dispatch():
        func(*args, **kwargs)
    tensor._dense = view_of(tensor, tensor)._dense
    return tensor


# Writes.


def _write(call: OpCall) -> Any:
    """Run an in-place or `out=` operator. Where the ranks differ, its targets become rank-local first, or it raises."""
    sources = call.sharded_storages()
    if not call.is_stepping:
        _refuse_ill_timed_write(call)
        for target, source in _rank_local_inputs(call):
            # A derived tensor may be where a rank sums its own values, as in `fisher += own_grad ** 2`.
            is_derived = not target._storage.owner
            if is_derived and (source.ndim > 0 or call.in_forward_or_backward):
                whole(target._storage, Lifetime.FOREVER)

    # The other ranks write their shards whatever happens here, so a rank that runs out of memory must end the run.
    is_joint_write = any(map(is_sharded, call.written))
    with call.mesh.failures.committed if is_joint_write else nullcontext():
        targets = [tensor._storage for tensor in call.written]
        before_writes(targets, _inputs_that_may_differ(call), _signature(call), sources)
        templates = elementwise.find_templates(call) if call.op.kind is Kind.ELEMENTWISE else None
        result = elementwise.run(call, templates) if templates else _on_full_tensors(call)
        for tensor in call.written:
            tensor._storage.after_write()
        return result


def _refuse_ill_timed_write(call: OpCall) -> None:
    """Inside an accumulation window or a recompute, some writes cannot give DDP's result."""
    keeps_average = call.op.name.removeprefix(FOREACH) in _COMMUTE_WITH_AVERAGING
    has_input = len(tensors_in(call.arguments.values())) > len(call.written)
    is_idempotent = call.op.name.startswith("clamp")
    for tensor in call.written:
        refuse_write_in_window(tensor._storage, keeps_average, has_input)
        if not is_idempotent:
            refuse_write_in_recompute(tensor._storage)


# What the ranks compare, to learn whether they all make the same call.


def _signature(call: OpCall) -> tuple[Any, ...]:
    """What the call does, apart from the values that go into it: the operator, its options, and any unusual views."""
    options = [value for value in call.arguments.values() if isinstance(value, (str, torch.dtype))]
    views = [(each.shape, each.stride(), each.storage_offset()) for each in call.operands if each._dense is not True]
    return call.func.__name__, options, views


def _inputs_that_may_differ(call: OpCall, only_scalars: bool = False) -> Iterator[Any]:
    """The values that decide the result, and that each rank brings itself. They are computed only on demand."""
    op = call.op
    first = call.operands[0]
    for _, source in _rank_local_inputs(call):
        if source.ndim == 0 or not only_scalars:
            yield full_tensor(source)
    if op.on_lists:  # A tensor beside the lists is a scalar that applies at every position.
        yield from (value for name, value in call.arguments.items() if type(value) is Tensor and name not in op.written)
    yield int(first.storage_offset())  # It tells `p[0]` from `p[1]`.
    if op.written and torch.Tag.nondeterministic_seeded in call.func.tags:
        generator = call.arguments.get("generator") or backend_of(first.device).generator
        yield zlib.crc32(bytes(generator.get_state().tolist()))
    if op.name.startswith("c10d::") and op.name not in _SAME_RESULT_ON_ALL_RANKS:
        yield call.mesh.world_group.rank  # Such a collective gives each rank another result, so ranks never agree.
    for value in call.arguments.values():
        items = value if isinstance(value, list) else [value]
        yield from (item for item in items if isinstance(item, (int, float)))


def _rank_local_inputs(call: OpCall) -> Iterator[tuple[StorageView, Tensor]]:
    """Pairs of a sharded tensor and a plain or rank-local tensor that the operator combines with it.

    If the operator writes, only the sharded tensors that it writes count.
    """
    written_names = call.op.written
    for operands in call.operand_sets():
        sources = [tensor for tensor in tensors_in(operands.values()) if not is_sharded(tensor)]
        if not sources:
            continue
        targets = views_in(value for name, value in operands.items() if name in written_names or not written_names)
        for target in targets:
            for source in sources:
                if is_sharded(target):  # The caller may have made it rank-local after the previous pair.
                    yield target, source


# The fast paths for operators that write nothing. Each returns NotImplemented if it does not apply.


def _try_elementwise(call: OpCall) -> Any:
    """The result is a derived tensor that is sharded like the operands, as that of `p.grad.abs()` is."""
    templates = elementwise.find_templates(call)
    if not templates:
        return NotImplemented
    if call.is_stepping:
        return elementwise.run(call, templates)
    if not is_alike(_signature(call), call.sharded_storages(), _inputs_that_may_differ(call), writes=False):
        return NotImplemented
    # All ranks register the result now and in the same order, so that any one of them can later gather it alone.
    with call.mesh.failures.committed:
        result = elementwise.run(call, templates)
    for tensor in views_in([result]):
        if tensor._storage.is_unnumbered:
            tensor._storage.register()
    return result


def _try_reduction(call: OpCall) -> Any:
    """The result is a plain tensor, the same on all ranks. A foreach reduction needs one all-reduce in all."""
    if not _can_reduce_local_shards(call):
        return NotImplemented
    mesh = call.mesh
    name = _name_of_reduction(call)
    if call.is_stepping:
        mesh.schedule.sync(sync_points.REDUCTION_IN_STEP.of(name))
    elif not mesh.schedule.try_sync(sync_points.REDUCTION.of(name)):
        return NotImplemented
    local_shards = [operand._storage.local_shard for operand in call.operands]
    with mesh.failures.committed:
        totals = ops.reduce(call.op.name, call.arguments, local_shards, mesh.shard_group).unbind()

    # torch reduces a one-element placeholder for each sharded tensor, which gives a result of the right dtype and shape
    # to fill in. The same call reduces the plain tensors in a foreach operator's list.
    inputs = call.arguments["self"]
    new_placeholder = cache(_placeholder)  # Clipping brings hundreds of tensors, which can share a few.
    placeholders = replace_views(inputs, lambda tensor: new_placeholder(tensor.ndim, tensor.dtype, tensor.device))
    results = call.run({**call.arguments, "self": placeholders})
    pairs = zip(inputs, results, strict=True) if call.op.on_lists else [(call.operands[0], results)]
    foreach_copy_([result for tensor, result in pairs if isinstance(tensor, StorageView)], totals)
    return results


def _can_reduce_local_shards(call: OpCall) -> bool:
    if not call.mesh.groups.are_open or not _reduces_all_dimensions(call):
        return False
    result_dtype = call.arguments.get("dtype")
    if result_dtype is not None and result_dtype.is_complex:
        return False
    for operand in call.operands:
        if not operand._dense or operand._storage.is_rank_local or operand._storage.mesh is not call.mesh:
            return False
        if operand.dtype == torch.int64 or operand.is_complex():  # Partial results travel as float64.
            return False
    return True


def _reduces_all_dimensions(call: OpCall) -> bool:
    dims = call.arguments.get("dim")
    if dims is None:
        return True
    count = 1 if isinstance(dims, int) else len(dims)
    if count == 0 and call.op.name not in ("any", "all"):  # To those two, `dim=[]` means no dimension at all.
        return True
    return count >= call.operands[0].ndim


def _name_of_reduction(call: OpCall) -> str:
    """The name of its sync point. Ranks meet there only if they reduce the same tensors with the same options."""
    name = f"{call.op.name} of {call.operands[0]._storage.label}"
    if call.op.on_lists:
        name += f" and {len(call.operands) - 1} more"
    tensors = operand_names(call.sharded_storages())
    options = [value for key, value in call.arguments.items() if key != "self"]
    return f"{name} #{code_of((tensors, options)):x}"


def _placeholder(ndim: int, dtype: torch.dtype, device: torch.device) -> Tensor:
    return torch.empty((1,) * ndim, dtype=dtype, device=device)


# The general path.


def _on_full_tensors(call: OpCall) -> Any:
    op = call.op
    cast_dtype = call.arguments.get("dtype") if op.name == TO_COPY else None
    # Each storage is gathered once, so that two views of it overlap here as they do under DDP.
    gathered: dict[ShardedStorage, Tensor] = {}

    def as_full(tensor: StorageView) -> Tensor:
        if tensor._storage not in gathered:
            gathered[tensor._storage] = _full_storage(tensor, call, cast_dtype)
        return shaped(gathered[tensor._storage], tensor)

    result = call.run({name: replace_views(value, as_full) for name, value in call.arguments.items()})
    if cast_dtype:
        _remember_cast_of_weight(call.arguments["self"], result, cast_dtype)
    if op.name.startswith("c10d::"):
        # The user's collective must end before its output is copied back. NCCL's synchronous ones return no Work.
        work = Work.unbox(result[-1] if isinstance(result, tuple) else result)
        if work:
            work.wait()
    for storage in dict.fromkeys(tensor._storage for tensor in call.written):
        storage.local_shard.copy_(gathered[storage][storage.span])
    return call.in_place_result() if op.returned else result


def _full_storage(tensor: StorageView, call: OpCall, cast_dtype: torch.dtype | None) -> Tensor:
    """All the values of the tensor's storage, flattened. They are gathered only if this rank does not have them."""
    storage = tensor._storage
    if call.written and not storage.is_rank_local:
        return whole(storage, Lifetime.COPY)
    # Autocast's cast to the compute dtype can start from a buffer that is gathered in that dtype.
    owner = storage.weight_of
    is_gathered_so = owner and cast_dtype in owner.compute_dtypes and tensor.dtype == storage.local_shard.dtype
    return whole(storage, Lifetime.READ, cast_dtype if is_gathered_so else None).data


def _remember_cast_of_weight(weight: StorageView, cast: Tensor, dtype: torch.dtype) -> None:
    """If autograd saves this cast during its module's call, it can drop the values and gather them in backward."""
    owner = weight._storage.weight_of
    if not owner or not weight._dense or owner.is_quantised:
        return
    has_same_layout = cast.stride() == weight.stride() and cast.device == weight.device
    if has_same_layout and owner.is_in_call:
        weight._storage.mesh.phases.keep((cast, source_of(weight, dtype)))
