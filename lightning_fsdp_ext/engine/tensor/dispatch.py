"""Runs an operator on sharded tensors, in the way that the table of operations prescribes."""

import zlib
from collections.abc import Callable, Iterable, Sequence
from contextlib import nullcontext
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.distributed import ReduceOp, Work
from torch.overrides import enable_reentrant_dispatch

from ..compat.device import HOST, backend_of
from ..compat.torch_private import FOREACH, TO_COPY, UNSCALE, without_dispatch
from ..errors import Unsupported
from ..state import STEPPING
from . import ops
from .agreement import before_writes, fingerprint, is_alike, refuse_write_in_recompute, refuse_write_in_window
from .local_shards import (
    StorageView,
    copy_of,
    from_local_shard,
    full_tensor,
    is_sharded,
    is_sharded_like,
    matching_shard,
    shaped,
    view_of,
)
from .ops import Kind, Op
from .storage import ALONE, ShardedStorage

Call = Callable[[dict[str, Any]], Any]  # runs the operator with these arguments, by name
_BLIND = {"zero_", "fill_", f"{FOREACH}zero_", "empty_like", "zeros_like", "ones_like", "full_like"}  # to the values
# These do to an average what they would do to each of its terms.
_KEEP_AVERAGE = {"zero_", "fill_", "copy_", "neg_", "add_", "sub_", "mul_", "div_", UNSCALE}
_POINT_TO_POINT = {"c10d::send", "c10d::recv_", "c10d::recv_any_source_"}
_REORDERS = {"t_", "transpose_", "squeeze_", "unsqueeze_"}  # these change only sizes and strides
_UNIFORM = {"c10d::allreduce_", "c10d::broadcast_"}  # the collectives that give all ranks the same


def dispatch(func: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
    op = ops.describe(func)
    if op.kind is Kind.COMPOSITE:
        return func.decompose(*args, **kwargs)
    if op.kind is Kind.VIEW:
        return _on_view(func, args[0], args[1:], kwargs)
    if op.name == "record_stream":  # its schema calls it a write
        local_shard = args[0]._storage.local_shard
        return func(local_shard, *args[1:], **kwargs) if local_shard.device == args[0].device else None
    if op.kind is Kind.FACTORY:
        return func(torch.empty(0, dtype=args[0].dtype, device=args[0].device), *args[1:], **kwargs)

    named = {**dict(zip(op.arguments, args, strict=False)), **kwargs}
    operands = _sharded(named.values())
    if op.kind is Kind.RESHAPE:
        return _reshape_in_place(func, op, args, kwargs)
    if op.name in _POINT_TO_POINT and any(map(is_sharded, operands)):
        raise Unsupported(
            f"{operands[0]._storage.label} is sharded, and a rank that waits in a send or a receive cannot help to "
            "gather it. Make a whole copy with .cpu().to(device) on every rank first, and send or receive that."
        )
    mesh = operands[0]._storage.mesh
    for operand in operands:
        if not (storage := operand._storage).is_rank_local:
            mesh.schedule.threads.admit(storage.label)
        if sync := storage.sync:
            if sync.early and op.name not in _BLIND and not _is_written(operand, op, named):
                storage.note_read()
            storage.finish_reduce()

    def call(values: dict[str, Any]) -> Any:
        return kernel(*[values[name] for name in op.arguments[: len(args)]], **{name: values[name] for name in kwargs})

    # Another library's kernel may call torch's operators, and autocast is off inside `__torch_dispatch__`.
    is_foreign = func.namespace not in ("aten", "c10d") and not op.written and op.kind is not Kind.ELEMENTWISE
    kernel = partial(_from_the_top, func) if is_foreign else func
    return _run(func, call, op, named, operands, mesh.phases.computing)


def _from_the_top(func: Any, *args: Any, **kwargs: Any) -> Any:
    with enable_reentrant_dispatch(), torch.no_grad():
        return func(*args, **kwargs)


def _run(func: Any, call: Call, op: Op, named: dict[str, Any], operands: list[StorageView], computing: bool) -> Any:
    written = _sharded(named.get(name) for name in op.written)
    sources = [each for operand in operands if not (each := operand._storage).is_rank_local]
    mesh = operands[0]._storage.mesh
    stepping = mesh.phases.current is STEPPING
    inputs = partial(_inputs, func, op, named, operands[0])
    if stepping and mesh.writes.inputs is not None:
        mesh.writes.inputs += [fingerprint(inputs(plain=bool(written)))]
    action = partial(_action, func, named, operands)
    # While a model computes, what comes of a weight is this rank's own business, as under DDP: it may be
    # where a fused loss sums this rank's gradient.
    own = not sources or (computing and any(source.is_weight for source in sources))
    # So is a copy to the host, as with `.cpu()`, unless all ranks make it in an optimizer's step or the like.
    own |= op.name == TO_COPY and named.get("device") == HOST and not stepping
    if written:
        if not stepping:
            _refuse_unrepeatable(op, named, written)
            for target, plain in _plain_sources(op, named):
                # A temporary may be where a rank sums its own values, as in `fisher += grad ** 2`.
                if not target._storage.owner and (plain.ndim or computing):
                    target._storage.make_rank_local()
        is_shared_write = any(not tensor._storage.is_rank_local for tensor in written)
        with mesh.schedule.committed if is_shared_write else nullcontext():  # the other ranks write their pieces
            before_writes([tensor._storage for tensor in written], inputs(), action(), sources)
            return _write(call, op, named, written, computing)

    result: Any = NotImplemented
    if op.kind is Kind.ELEMENTWISE and not own and (rows := _rows(op, named, computing)):
        if stepping:
            result = _on_local_shards(call, op, named, *rows)
        elif is_alike(action(), sources, inputs(), writes=False):
            with mesh.schedule.committed:  # the other ranks give their results numbers
                result = _on_local_shards(call, op, named, *rows)
            for made in _sharded([result]):
                if made._storage.is_unnumbered:
                    made._storage.register()
    elif op.kind is Kind.REDUCTION and not own:
        result = _on_reduction(call, op, named, operands)
    return _on_whole(call, op, named, written, computing) if result is NotImplemented else result


def _write(call: Call, op: Op, named: dict[str, Any], written: list[StorageView], computing: bool) -> Any:
    rows = _rows(op, named, computing) if op.kind is Kind.ELEMENTWISE else None
    result = _on_local_shards(call, op, named, *rows) if rows else _on_whole(call, op, named, written, computing)
    for tensor in written:
        tensor._storage.after_write()
    return result


def _refuse_unrepeatable(op: Op, named: dict[str, Any], written: list[StorageView]) -> None:
    """Writes whose result under DDP cannot be had, because of when they come."""
    keeps_average = op.name.removeprefix(FOREACH) in _KEEP_AVERAGE
    has_input = len(_tensors(named.values())) > len(written)
    for tensor in written:
        refuse_write_in_window(tensor._storage, keeps_average, has_input)
        if not op.name.startswith("clamp"):  # clamping twice is clamping once
            refuse_write_in_recompute(tensor._storage)


def _is_written(tensor: StorageView, op: Op, named: dict[str, Any]) -> bool:
    return any(tensor is each for each in _sharded(named.get(name) for name in op.written))


def _action(func: Any, named: dict[str, Any], operands: list[StorageView]) -> tuple[Any, ...]:
    """What is done, apart from the values that go into it."""
    options = [value for value in named.values() if isinstance(value, (str, torch.dtype))]
    return func.__name__, options, [(t.shape, t.stride(), t.storage_offset()) for t in operands if t._dense is not True]


def _plain_sources(op: Op, named: dict[str, Any]) -> Iterable[tuple[StorageView, Tensor]]:
    """Each tensor that is written, or else read, with each beside it that may differ from rank to rank."""
    columns = _columns(op, named)
    for row in zip(*columns.values(), strict=False):
        if plain := [t for t in _tensors(row) if not isinstance(t, StorageView) or t._storage.is_rank_local]:
            targets = _sharded(t for key, t in zip(columns, row, strict=True) if key in op.written or not op.written)
            yield from ((target, source) for target in targets for source in plain if not target._storage.is_rank_local)


def _inputs(func: Any, op: Op, named: dict[str, Any], first: StorageView, plain: bool = True) -> Iterable[Any]:
    """What decides a result and may differ between ranks: plain tensors, an offset, scalars and the random state."""
    yield from (full_tensor(source) for _, source in _plain_sources(op, named) if plain or not source.ndim)
    if op.on_lists:  # a tensor that stands beside the lists is a scalar for all their rows
        yield from (value for key, value in named.items() if type(value) is Tensor and key not in op.written)
    yield int(first.storage_offset())
    if torch.Tag.nondeterministic_seeded in func.tags and op.written:
        default = backend_of(first.device).generator
        yield zlib.crc32(bytes((named.get("generator") or default).get_state().tolist()))
    if op.name.startswith("c10d::") and op.name not in _UNIFORM:
        yield first._storage.mesh.world_group.rank
    for value in named.values():
        yield from (item for item in (value if isinstance(value, list) else [value]) if isinstance(item, (int, float)))


def _columns(op: Op, named: dict[str, Any]) -> dict[str, Any]:
    """A list operator is a table, with one row for each position. Any other has a single row."""
    if op.on_lists:
        return {k: v for k, v in named.items() if isinstance(v, (list, tuple)) and v and isinstance(v[0], Tensor)}
    return {key: [value] for key, value in named.items() if _tensors([value])}


def _on_view(func: Any, base: StorageView, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
    """Views stay lazy, so that a write through one reaches the shard and autograd saves no whole weight."""
    storage = base._storage
    if func is torch.ops.aten.detach.default:
        return view_of(base, base)
    flat = torch.empty(storage.spec.numel, dtype=storage.local_shard.dtype, device="meta")
    result = func(shaped(flat, base), *args, **kwargs)
    if isinstance(result, (list, tuple)):
        return [view_of(base, view) for view in result]
    return func(full_tensor(base), *args, **kwargs) if result.is_conj() or result.is_neg() else view_of(base, result)


def _reshape_in_place(func: Any, op: Op, args: Sequence[Any], kwargs: dict[str, Any]) -> Tensor:
    tensor, owner = args[0], args[0]._storage.owner
    is_anchor = owner is not None and owner.anchor == id(tensor)
    if op.name not in _REORDERS or (is_anchor and tensor._storage.is_weight):
        raise Unsupported(
            f"{op.name}() cannot change the layout of {tensor._storage.label}, which is sharded. Use the form that is "
            "not in place, or list the module in ignored_modules."
        )
    if is_anchor and (disown := owner.disown()):  # the next backward needs a gradient of the parameter's shape
        tensor._storage.finish_reduce()
        disown()
    with without_dispatch():
        func(*args, **kwargs)
    tensor._dense = view_of(tensor, tensor)._dense
    return tensor


def _rows(op: Op, named: dict[str, Any], computing: bool) -> tuple[dict[str, Any], list[Any]] | None:
    """The operator's columns, and the tensor that leads each row. None if it cannot work on pieces."""
    columns = _columns(op, named)
    targets = [index for index, key in enumerate(columns) if key in op.written]
    leads = [_lead(row, targets, computing) for row in zip(*columns.values(), strict=True)]
    if any(lead is NotImplemented for lead in leads) or _sharded(v for k, v in named.items() if k not in columns):
        return None
    wanted = named.get("memory_format")
    keeps_order = wanted in (None, torch.preserve_format) or leads[0].is_contiguous(memory_format=wanted)
    return (columns, leads) if keeps_order else None


def _on_local_shards(call: Call, op: Op, named: dict[str, Any], columns: dict[str, Any], leads: list[Any]) -> Any:
    rest = {key: value for key, value in named.items() if key not in columns and key != "memory_format"}
    rows = zip(*columns.values(), strict=True)
    local = [[_operand(tensor, lead) for tensor in row] for row, lead in zip(rows, leads, strict=True)]
    if op.name.endswith("lerp_"):  # the one operator of optimizers that would refuse a low-precision gradient
        local = [[tensor.to(row[0].dtype) for tensor in row] for row in local]
    for key, column in zip(columns, zip(*local, strict=True), strict=True):
        rest[key] = list(column) if op.on_lists else column[0]
    storage = _sharded(leads)[0]._storage
    # A result that shows the lead's device is offloaded like the lead. One that is asked for elsewhere is really there.
    device = rest.get("device")
    if device is not None and torch.empty(0, device=device).device == storage.device:
        rest["device"], device = storage.local_shard.device, None
    if storage.local_shard.device != storage.device and op.on_lists:
        result = _by_device(call, op, rest, list(columns))
    else:
        result = call({"memory_format": None, **rest})
    if op.name == UNSCALE and not storage.is_rank_local:  # all ranks must skip the same steps
        storage.mesh.shard_group.all_reduce(named["found_inf"], ReduceOp.MAX)
    if op.written:
        return _returned(op, named) if op.returned else None

    def wrapped(local_shard: Tensor, lead: StorageView | None) -> Tensor:
        return (
            local_shard
            if lead is None
            else from_local_shard(local_shard, lead, None if device is None else local_shard.device)
        )

    if op.on_lists:
        return [wrapped(local_shard, lead) for local_shard, lead in zip(result, leads, strict=True)]
    return (
        tuple(wrapped(local_shard, leads[0]) for local_shard in result)
        if isinstance(result, tuple)
        else wrapped(result, *leads)
    )


def _by_device(call: Call, op: Op, named: dict[str, Any], columns: list[str]) -> Any:
    """A list operator on offloaded pieces, whose scalars and plain neighbours are on the GPU. A call per device."""
    firsts = named[columns[0]]
    results: dict[int, Tensor] = {}
    for device in dict.fromkeys(first.device for first in firsts):
        rows = [index for index, first in enumerate(firsts) if first.device == device]
        lists = {key: [value[row] for row in rows] for key, value in named.items() if isinstance(value, list) and value}
        moved = {key: value.to(device) for key, value in named.items() if isinstance(value, Tensor)}
        results.update(zip(rows, call({**named, **lists, **moved}) or (), strict=False))
        for key in moved.keys() & op.written:
            named[key].copy_(moved[key])
    return [results[row] for row in sorted(results)]


def _lead(row: Sequence[Tensor], targets: list[int], computing: bool) -> Any:
    """The tensor whose cut a row follows: None if the row is plain, NotImplemented if it needs whole tensors."""
    sharded = [tensor for tensor in row if isinstance(tensor, StorageView)]
    if not sharded:
        return None
    lead = row[targets[0]] if targets else sharded[0]
    if not isinstance(lead, StorageView) or not lead._dense:
        return NotImplemented
    for index, tensor in enumerate(row):
        if tensor is lead or _alike(tensor, lead):
            continue
        # A plain operand may differ from rank to rank, unless it goes into a shard or is a scalar outside a step.
        scalar = _is_plain_scalar(tensor)
        if not (scalar if index in targets else targets or (scalar and not computing)):
            return NotImplemented
    return lead


def _is_plain_scalar(tensor: Tensor) -> bool:
    return not tensor.ndim and not isinstance(tensor, StorageView)


def _alike(tensor: Tensor, lead: StorageView) -> bool:
    return is_sharded_like(tensor, lead) and tensor.shape == lead.shape


def _operand(tensor: Tensor, lead: StorageView | None) -> Tensor:
    if lead is None:
        return tensor
    if isinstance(tensor, StorageView) and (tensor is lead or _alike(tensor, lead)):
        local = tensor._storage.local_shard
    elif _is_plain_scalar(tensor) and lead._storage.local_shard.device == HOST:
        return lead._storage.mesh.checks.scalar_on_host(tensor)
    else:
        local = matching_shard(full_tensor(tensor).expand(lead.shape), lead) if tensor.ndim else full_tensor(tensor)
    # What shows the lead's device follows its piece to the host.
    return local.to(lead._storage.local_shard.device) if tensor.device == lead.device else local


def _on_reduction(call: Call, op: Op, named: dict[str, Any], operands: list[StorageView]) -> Any:
    first, dims = operands[0], named.get("dim")
    mesh = first._storage.mesh
    dims = [dims] if isinstance(dims, int) else dims
    in_part = dims is not None and len(dims) < first.ndim and (bool(dims) or op.name in ("any", "all"))
    # Partial results travel as float64, which holds neither of these dtypes.
    if in_part or not all(t._dense and t.dtype != torch.int64 and not t.is_complex() for t in operands):
        return NotImplemented
    if not mesh.groups.are_open or any(t._storage.mesh is not mesh or t._storage.is_rank_local for t in operands):
        return NotImplemented
    name = f"{op.name} of {first._storage.label}" + (f" and {len(operands) - 1} more" if op.on_lists else "")
    details = (
        [t._storage.request or t._storage.label for t in operands],
        [value for key, value in named.items() if key != "self"],
    )
    name += f" #{zlib.crc32(repr(details).encode()):x}"
    if mesh.phases.current is STEPPING:
        mesh.schedule.rendezvous(name, remedy=ALONE)
    elif not mesh.schedule.try_rendezvous(name):
        return NotImplemented
    with mesh.schedule.committed:
        values = iter(ops.reduce(op.name, named, [t._storage.local_shard for t in operands], mesh.shard_group).unbind())
    # torch itself reduces a list's plain tensors, and a stand-in gives each other result its dtype and shape.
    stand_ins = _mapped(lambda t: torch.empty((1,) * t.ndim, dtype=t.dtype, device=t.device), named["self"])
    results = call({**named, "self": stand_ins})
    for tensor, result in zip(named["self"], results, strict=True) if op.on_lists else [(first, results)]:
        if isinstance(tensor, StorageView):
            result.copy_(next(values))
    return results


def _on_whole(call: Call, op: Op, named: dict[str, Any], written: list[Any], computing: bool) -> Any:
    changed = {tensor._storage: None for tensor in written}
    flats: dict[ShardedStorage, Tensor] = {}

    def gathered(tensor: StorageView) -> Tensor:
        storage = tensor._storage
        if storage.is_rank_local and storage.local_shard.device == storage.device:
            flats[storage] = storage.local_shard.data
        elif storage not in flats:
            resident = None
            if computing and not changed and storage.is_weight:
                # Autocast's cast of a weight that is gathered in that very dtype needs no master copy.
                resident = storage.in_unit(
                    (tensor.dtype == storage.local_shard.dtype and cast) or storage.local_shard.dtype
                )
            flats[storage] = storage.all_gather() if resident is None else resident
        return shaped(flats[storage], tensor)

    cast = named.get("dtype") if op.name == TO_COPY else None
    result = call({key: _mapped(gathered, value) for key, value in named.items()})
    if cast and (weight := named["self"])._dense and (owner := weight._storage.owner):
        same = (result.stride(), result.device) == (weight.stride(), weight.device)
        if same and not owner.is_quantised and any(unit.running for unit, _ in owner.copies):
            weight._storage.mesh.phases.keep((result, copy_of(weight, cast)))
    # The user's own collective must finish before its result is kept. NCCL's synchronous ones return no Work.
    if op.name.startswith("c10d::") and (work := Work.unbox(result[-1] if isinstance(result, tuple) else result)):
        work.wait()
    for storage in changed:
        storage.local_shard.copy_(flats[storage][storage.span])
    return _returned(op, named) if op.returned else result


def _returned(op: Op, named: dict[str, Any]) -> Any:
    """What an in-place or `out=` operator returns."""
    tensors = tuple(named[name] for name in op.returned)
    return tensors[0] if len(tensors) == 1 else tensors


def _tensors(values: Iterable[Any]) -> list[Tensor]:
    """Collectives take lists of lists."""
    found: list[Tensor] = []
    for value in values:
        if isinstance(value, Tensor):
            found.append(value)
        elif isinstance(value, (list, tuple)):
            found += _tensors(value)
    return found


def _sharded(values: Iterable[Any]) -> list[StorageView]:
    return [tensor for tensor in _tensors(values) if isinstance(tensor, StorageView)]


def _mapped(function: Callable[[StorageView], Any], value: Any) -> Any:
    if isinstance(value, (list, tuple)):
        return [_mapped(function, item) for item in value]
    return function(value) if isinstance(value, StorageView) else value
