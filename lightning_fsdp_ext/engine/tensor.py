"""The sharded tensor: the true shape on the outside, this rank's piece inside."""

import copy
import zlib
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.distributed import ReduceOp
from torch.utils._foreach_utils import _foreach_supported_types

from . import ops
from .ops import Kind, Op
from .store import ALONE, Store

INTERNAL = frozenset({"_store", "_dense", "_source", "_is_param"})  # attributes that are not the user's


class ShardedTensor(Tensor):
    """Sizes and strides over a store. It has no storage of its own."""

    _store: Store
    _dense: bool  # it shows the whole store in order, so it can be worked on piece by piece
    __torch_function__ = torch._C._disabled_torch_function_impl  # type: ignore[assignment]

    @classmethod
    @torch._disable_dynamo
    def __torch_dispatch__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        return _dispatch(func, args, kwargs or {})

    @property  # type: ignore[override]
    def data(self) -> Tensor:
        return _view(self._store, self)

    @data.setter
    def data(self, value: Tensor) -> None:
        _rebind(self, value)

    def cpu(self, *args: Any, **kwargs: Any) -> Tensor:  # type: ignore[override]
        """An ordinary, whole copy, also where the piece is on the CPU already."""
        return _Whole.apply(self).cpu(*args, **kwargs)

    def numpy(self, *, force: bool = False) -> Any:
        array = _Whole.apply(self).numpy(force=force)
        array.flags.writeable = False  # a write to the copy would be lost
        return array

    def tolist(self) -> Any:
        return whole(self).tolist()

    def data_ptr(self) -> int:
        raise RuntimeError(
            f"{self._store.label} is sharded, so it has no memory to point to. Use it inside its module's forward or "
            "inside summon_full_params(module), or list its module in ignored_modules."
        )

    def untyped_storage(self) -> Any:
        return self.data_ptr()

    def __repr__(self) -> str:  # type: ignore[override]
        span = self._store.span
        return (
            f"ShardedTensor(shape={tuple(self.shape)}, dtype={self.dtype}, device='{self.device}', "
            f"requires_grad={self.requires_grad}, piece={span.start}:{span.stop} of {self._store.cut.numel})"
        )

    def __reduce_ex__(self, protocol: Any) -> Any:
        return as_plain(self, whole(self).cpu()).__reduce_ex__(protocol)  # a whole model may not fit on the device

    def __deepcopy__(self, memo: dict[int, Any]) -> Tensor:
        # The copy of a model has no engine, so its weights are whole. The copy of a temporary can stay sharded.
        if self._store.home is None and not isinstance(self, nn.Parameter):
            return self.detach().clone().requires_grad_(self.requires_grad)
        plain = as_plain(self, whole(self))
        vars(plain).update(copy.deepcopy(vars(plain), memo))
        return plain


class _Whole(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, tensor: Tensor) -> Tensor:
        return whole(tensor)

    @staticmethod
    def backward(ctx: Any, *grads: Tensor) -> Tensor:
        return grads[0]


def enable_list_operations() -> None:
    """Let torch's clipping use one list operation, and so one all-reduce, instead of one for each gradient."""
    if ShardedTensor not in _foreach_supported_types:
        _foreach_supported_types.append(ShardedTensor)


def wrap(store: Store, shape: Sequence[int]) -> ShardedTensor:
    """A tensor that shows the whole store."""
    return _make(store, True, shape, dtype=store.piece.dtype)


def whole(tensor: Tensor) -> Tensor:
    """The values of any tensor as a plain one, outside autograd. A plain tensor is not copied."""
    if not isinstance(tensor, ShardedTensor):
        return tensor.detach()
    tensor._store.before_read()
    values = _shaped(tensor._store.whole(), tensor).data
    return values if tensor._dense else values.clone()


def piece_of(tensor: Tensor, like: Store) -> Tensor:
    """The part of `tensor` that matches the piece of `like`. It is free if the two are cut alike."""
    if isinstance(tensor, ShardedTensor) and tensor._dense and tensor._store.is_cut_like(like):
        return tensor._store.piece
    return whole(tensor).reshape(-1)[like.span]


def cut_like(tensor: Tensor, other: ShardedTensor, device: torch.device | None = None) -> ShardedTensor:
    """A sharded copy of `tensor`, cut like `other`, and by default on its device."""
    store = other._store
    place = store.piece.device if device in (None, store.device) else device
    return wrap(store.beside(piece_of(tensor, store).to(place, copy=True)), other.shape)


def user_attributes(tensor: Tensor) -> dict[str, Any]:
    return {key: value for key, value in vars(tensor).items() if key not in INTERNAL}


def as_plain(tensor: Tensor, values: Tensor) -> Tensor:
    """`values` in the role of `tensor`."""
    wanted = tensor.requires_grad
    plain = nn.Parameter(values, wanted) if isinstance(tensor, nn.Parameter) else values.requires_grad_(wanted)
    vars(plain).update(user_attributes(tensor))
    return plain


def exchange(param: Tensor, other: Tensor) -> None:
    """Swap the contents and gradients of two leaves. `param` keeps its identity, flags, attributes and hooks."""
    other.requires_grad_(param.requires_grad)
    held = [{key: vars(tensor).pop(key) for key in INTERNAL if key in vars(tensor)} for tensor in (param, other)]
    vars(param).update(held[1])
    vars(other).update(held[0])
    param.__class__, other.__class__ = type(other), type(param)
    # Unlike torch.utils.swap_tensors, this accepts the references that RNNs and weight norm keep.
    torch._C._swap_tensor_impl(param, other)
    if isinstance(param, ShardedTensor):
        param._is_param = True  # type: ignore[attr-defined]
    for hooks in ("_backward_hooks", "_post_accumulate_grad_hooks"):
        if getattr(param, hooks) is not None:
            setattr(param, hooks, getattr(param, hooks))  # registers them with the new contents


def _make(store: Store, dense: bool, shape: Sequence[int], **geometry: Any) -> ShardedTensor:
    if torch.is_inference_mode_enabled():  # autograd cannot make an inference tensor the view of a normal one
        with torch.inference_mode(False):
            return _make(store, dense, shape, **geometry)
    tensor = Tensor._make_wrapper_subclass(ShardedTensor, shape, device=store.device, **geometry)
    torch._C._set_throw_on_mutable_data_ptr(tensor)
    tensor._store, tensor._dense = store, dense
    return tensor


def _view(store: Store, like: Tensor) -> ShardedTensor:
    offset = like.storage_offset()
    dense = like.is_contiguous() and not offset and (like.numel(), like.dtype) == (store.cut.numel, store.piece.dtype)
    return _make(store, dense, like.shape, strides=like.stride(), storage_offset=offset, dtype=like.dtype)


def _shaped(flat: Tensor, like: ShardedTensor) -> Tensor:
    """What `like` shows of its store's values."""
    if like.dtype != like._store.piece.dtype:
        flat = flat.view(like.dtype)
    return flat.as_strided(like.shape, like.stride(), int(flat.storage_offset()) + int(like.storage_offset()))


def _rebind(tensor: ShardedTensor, value: Tensor) -> None:
    """`tensor.data = value`. As in torch, earlier aliases keep the old values."""
    old = tensor._store
    source = value._store if isinstance(value, ShardedTensor) and value._dense else None
    if value.shape != tensor.shape or not tensor._dense:
        raise RuntimeError(f"Cannot give {old.label} another shape while it is sharded. Call unshard(model) first.")
    if source is old:
        return
    home = old.home if old.home and old.home.anchor == id(tensor) else None
    adoptable = source and source.is_cut_like(old) and source.piece.device == old.piece.device
    if source is None or not adoptable or (home and source.home) or value.device != tensor.device:
        source = cut_like(value, tensor, value.device)._store
    converted = (value.dtype, value.device) != (tensor.dtype, tensor.device)
    if home:
        _before_writes([old])
        piece, owner = source.piece, old.owner
        old.hand_over(source)
        source.piece = piece if converted else source.piece.copy_(piece)
    tensor._store = source
    if converted:
        torch._C.TensorBase.data.__set__(tensor, wrap(source, tensor.shape))  # type: ignore[attr-defined]
        if home and owner:
            owner.after_conversion(home)


def _sharded(values: Iterable[Any]) -> list[ShardedTensor]:
    nested = (value if isinstance(value, (list, tuple)) else (value,) for value in values)
    return [item for items in nested for item in items if isinstance(item, ShardedTensor)]


def _mapped(function: Callable[[ShardedTensor], Any], value: Any) -> Any:
    if isinstance(value, (list, tuple)):
        return [_mapped(function, item) for item in value]
    return function(value) if isinstance(value, ShardedTensor) else value


def _before_writes(stores: list[Store]) -> None:
    homed = [store for store in stores if store.home]
    if homed:
        homed[0].mesh.world.before_write(f"a write to {homed[0].label}")
    for store in homed:
        store.before_write()


def _dispatch(func: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
    op = ops.describe(func)
    if op.kind is Kind.COMPOSITE:
        return func.decompose(*args, **kwargs)
    if op.kind is Kind.VIEW:
        return _on_view(func, args[0], args[1:], kwargs)
    if op.kind is Kind.FACTORY:
        return func(torch.empty(0, dtype=args[0].dtype, device=args[0].device), *args[1:], **kwargs)

    named = {**dict(zip(op.arguments, args, strict=False)), **kwargs}
    operands = _sharded(named.values())
    written = _sharded(named.get(name) for name in op.written)
    if op.kind is Kind.RESHAPE:
        raise RuntimeError(f"{op.name}() cannot change a sharded tensor's layout. Call unshard(model) first.")
    for operand in operands:
        operand._store.before_read()
    _before_writes([tensor._store for tensor in written])

    def call(values: dict[str, Any]) -> Any:
        return func(*(values[name] for name in op.arguments[: len(args)]), **{name: values[name] for name in kwargs})

    computing = operands[0]._store.mesh.world.computing
    # While a model computes, what comes of a weight is this rank's own business, as under DDP: it may be the place
    # where a fused loss sums this rank's gradient.
    if written or not (computing and any(operand._store.is_weight for operand in operands)):
        result = NotImplemented
        if op.kind is Kind.ELEMENTWISE:
            result = _on_pieces(call, op, named, computing)
        elif op.kind is Kind.REDUCTION:
            result = _on_reduction(call, op, named, operands)
        if result is not NotImplemented:
            return result
    return _on_whole(call, op, named, written, computing)


def _on_view(func: Any, base: ShardedTensor, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
    """Views stay lazy, so that a write through one reaches the shard and autograd saves no whole weight."""
    store = base._store
    if func is torch.ops.aten.detach.default:
        return _view(store, base)
    result = func(_shaped(torch.empty(store.cut.numel, dtype=store.piece.dtype, device="meta"), base), *args, **kwargs)
    if isinstance(result, (list, tuple)):
        return [_view(store, view) for view in result]
    return func(whole(base), *args, **kwargs) if result.is_conj() or result.is_neg() else _view(store, result)


def _on_pieces(call: Callable[..., Any], op: Op, named: dict[str, Any], computing: bool) -> Any:
    """Run an elementwise operator on pieces. A list operator is a table, with one row for each position."""
    if op.on_lists:
        columns = {k: v for k, v in named.items() if isinstance(v, (list, tuple)) and v and isinstance(v[0], Tensor)}
    else:
        columns = {key: [value] for key, value in named.items() if isinstance(value, Tensor)}
    rest = {key: value for key, value in named.items() if key not in columns and key != "memory_format"}
    targets = [index for index, key in enumerate(columns) if key in op.written]
    rows = list(zip(*columns.values(), strict=True))
    leads = [_lead(row, targets, computing) for row in rows]
    if _sharded(rest.values()) or any(lead is NotImplemented for lead in leads):
        return NotImplemented
    local = [[_operand(tensor, lead) for tensor in row] for row, lead in zip(rows, leads, strict=True)]
    if op.name.endswith("lerp_"):  # the one operator of optimizers that would refuse a low-precision gradient
        local = [[tensor.to(row[0].dtype) for tensor in row] for row in local]
    for key, column in zip(columns, zip(*local, strict=True), strict=True):
        rest[key] = list(column) if op.on_lists else column[0]
    store = _sharded(leads)[0]._store
    if rest.get("device") == store.device:
        rest["device"] = store.piece.device
    if store.piece.device != store.device and op.on_lists:
        result = _row_by_row(call, op, rest, list(columns))
    else:
        result = call({"memory_format": None, **rest})
    if op.name == ops.UNSCALE:  # all ranks must skip the same steps
        store.mesh.shards.combine(named["found_inf"], ReduceOp.MAX)
    if op.written:
        return _returned(op, named) if op.returned else None

    def wrapped(piece: Tensor, lead: ShardedTensor | None) -> Tensor:
        return piece if lead is None else wrap(lead._store.beside(piece), lead.shape)

    if op.on_lists:
        return [wrapped(piece, lead) for piece, lead in zip(result, leads, strict=True)]
    return tuple(wrapped(piece, leads[0]) for piece in result) if isinstance(result, tuple) else wrapped(result, *leads)


def _row_by_row(call: Callable[..., Any], op: Op, named: dict[str, Any], columns: list[str]) -> Any:
    """A list operator on offloaded pieces, whose scalars and plain neighbours are on the device."""
    results: list[Tensor] = []
    for index, first in enumerate(named[columns[0]]):
        row = {key: [value[index]] if isinstance(value, list) and value else value for key, value in named.items()}
        moved = {key: value.to(first.device) for key, value in row.items() if isinstance(value, Tensor)}
        results += call({**row, **moved}) or ()
        for key in moved.keys() & op.written:
            named[key].copy_(moved[key])
    return results


def _lead(row: Sequence[Tensor], targets: list[int], computing: bool) -> Any:
    """The tensor whose cut a row follows: None if the row is plain, NotImplemented if it needs whole tensors."""
    sharded = [tensor for tensor in row if isinstance(tensor, ShardedTensor)]
    if not sharded:
        return None
    lead = row[targets[0]] if targets else sharded[0]
    if not isinstance(lead, ShardedTensor) or not lead._dense:
        return NotImplemented
    for index, tensor in enumerate(row):
        if tensor is lead or _alike(tensor, lead):
            continue
        # A plain operand may differ from rank to rank, unless it goes into a shard or is a scalar outside a step.
        scalar = not tensor.ndim and not isinstance(tensor, ShardedTensor)
        if not (scalar if index in targets else targets or (scalar and not computing)):
            return NotImplemented
    return lead


def _alike(tensor: Tensor, lead: ShardedTensor) -> bool:
    if not isinstance(tensor, ShardedTensor):
        return False
    return tensor._dense and tensor._store.is_cut_like(lead._store) and tensor.shape == lead.shape


def _operand(tensor: Tensor, lead: ShardedTensor | None) -> Tensor:
    if lead is None:
        return tensor
    if isinstance(tensor, ShardedTensor) and (tensor is lead or _alike(tensor, lead)):
        local = tensor._store.piece
    else:
        local = piece_of(whole(tensor).expand(lead.shape), lead._store) if tensor.ndim else whole(tensor)
    # What shows the lead's device follows its piece to the host.
    return local.to(lead._store.piece.device) if tensor.device == lead.device else local


def _on_reduction(call: Callable[..., Any], op: Op, named: dict[str, Any], operands: list[ShardedTensor]) -> Any:
    first, dims = operands[0], named.get("dim")
    mesh = first._store.mesh
    dims = [dims] if isinstance(dims, int) else dims
    partial = bool(dims) and len(dims or ()) < first.ndim
    # Partial results travel as float64, which holds neither of these dtypes.
    if partial or not all(t._dense and t.dtype != torch.int64 and not t.is_complex() for t in operands):
        return NotImplemented
    if mesh.shards.size == 1 or any(t._store.mesh is not mesh for t in operands):
        return NotImplemented
    name = f"{op.name} of {first._store.label}" + (f" and {len(operands) - 1} more" if op.on_lists else "")
    details = [t._store.label for t in operands], [value for key, value in named.items() if key != "self"]
    name += f" #{zlib.crc32(repr(details).encode()):x}"
    if not all(t._store.home for t in operands):
        mesh.world.schedule.meet(name, remedy=ALONE)
    elif not mesh.world.schedule.together(name):
        return NotImplemented
    values = iter(ops.reduce(op.name, named, [t._store.piece for t in operands], mesh.shards).unbind())
    # torch itself reduces a list's plain tensors, and a stand-in gives each other result its dtype and shape.
    results = call(
        {**named, "self": _mapped(lambda t: torch.empty((1,) * t.ndim, dtype=t.dtype, device=t.device), named["self"])}
    )
    for tensor, result in zip(named["self"], results, strict=True) if op.on_lists else [(first, results)]:
        if isinstance(tensor, ShardedTensor):
            result.copy_(next(values))
    return results


def _on_whole(call: Callable[..., Any], op: Op, named: dict[str, Any], written: list[Any], computing: bool) -> Any:
    changed = {tensor._store: None for tensor in written}
    flats: dict[Store, Tensor] = {}

    def gathered(tensor: ShardedTensor) -> Tensor:
        store = tensor._store
        if store not in flats:
            resident = None
            if computing and not changed and store.home and store.is_weight and (owner := store.owner):
                # Autocast's cast of a weight that is gathered in that very dtype needs no master copy.
                cast = named.get("dtype") if op.name == "_to_copy" and tensor.dtype == store.piece.dtype else None
                resident = owner.resident(store.home, cast or store.piece.dtype)
            flats[store] = store.whole() if resident is None else resident
        return _shaped(flats[store], tensor)

    result = call({key: _mapped(gathered, value) for key, value in named.items()})
    for store in changed:
        store.piece.copy_(flats[store][store.span])
    return _returned(op, named) if op.returned else result


def _returned(op: Op, named: dict[str, Any]) -> Any:
    """What an in-place or `out=` operator returns."""
    tensors = tuple(named[name] for name in op.returned)
    return tensors[0] if len(tensors) == 1 else tensors
