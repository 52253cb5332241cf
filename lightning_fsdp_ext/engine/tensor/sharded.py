"""The sharded tensor: the true shape on the outside, this rank's piece inside."""

import copy
import sys
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

from ..alerts import warning_from_here
from ..comm.mesh import Mesh
from ..layout import Cut
from ..state import STEPPING
from ..torch_compat import (
    PARAMETER_MARK,
    apply_function,
    in_functorch_transform,
    never_compiled,
    no_torch_function,
    set_data,
    swap_tensors,
    without_dispatch,
    without_functorch,
)
from ..units.unit import write_refused
from .agreement import before_writes, fingerprint, is_alike
from .dispatch import dispatch, warn_if_early
from .pieces import StorageView, cut_like, full_tensor, has_piece, is_cut_like, shaped, view_of, wrap
from .storage import Origin, ShardedStorage

# Attributes that are not the user's.
INTERNAL = frozenset({"_storage", "_dense", "_source", "_memory", "_use", PARAMETER_MARK})


class ShardedTensor(StorageView):
    """What users hold. torch's operators go to `dispatch`, and the methods here cover what bypasses operators."""

    __torch_function__ = no_torch_function

    @classmethod
    @never_compiled
    def __torch_dispatch__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        if in_functorch_transform():  # it has had its turn, and must not see the work on pieces
            with without_functorch():
                return dispatch(func, args, kwargs or {})
        return dispatch(func, args, kwargs or {})

    @property  # type: ignore[override]
    def data(self) -> Tensor:
        return view_of(self, self)

    @data.setter
    def data(self, value: Tensor) -> None:
        _rebind(self, value)

    def set_(self, *args: Any, **kwargs: Any) -> Any:  # type: ignore[override]
        """As parametrizations do it. Any other form is refused."""
        if len(args) != 1 or kwargs or not isinstance(args[0], Tensor):
            return super().set_(*args, **kwargs)
        _rebind(self, args[0])
        return self

    def cpu(self, *args: Any, **kwargs: Any) -> Tensor:  # type: ignore[override]
        """An ordinary, whole copy, also where the piece is on the CPU already."""
        return self._whole().cpu(*args, **kwargs)

    def numpy(self, *, force: bool = False) -> Any:
        array = self._whole().numpy(force=force)
        array.flags.writeable = False  # a write to the copy would be lost
        return array

    def tolist(self) -> Any:
        return self._whole().tolist()

    def data_ptr(self) -> int:
        return shaped(_memory(self), self).data_ptr()

    def untyped_storage(self) -> Any:
        memory = _memory(self)
        start = int(memory.storage_offset()) * memory.itemsize
        storage = memory.untyped_storage()
        return storage if storage.nbytes() == memory.nbytes else storage[start : start + memory.nbytes]

    def __format__(self, spec: str) -> str:
        return format(self.item(), spec) if self.ndim == 0 else super().__format__(spec)

    def __repr__(self) -> str:  # type: ignore[override]
        """A part of a tensor shows its values. Printing a whole one, or a state dict, gathers nothing."""
        if not has_piece(self):
            return repr(as_plain(self, full_tensor(self)))
        span = self._storage.span
        return (
            f"ShardedTensor(shape={tuple(self.shape)}, dtype={self.dtype}, device='{self.device}', "
            f"requires_grad={self.requires_grad}, piece={span.start}:{span.stop} of {self._storage.cut.numel})"
        )

    def _whole(self) -> Tensor:
        warn_if_early(self._storage)
        return _Whole.apply(self, full_tensor)

    def __reduce_ex__(self, protocol: Any) -> Any:
        on_host = full_tensor(self).cpu()  # a whole model may not fit on the device
        return as_plain(self, on_host).__reduce_ex__(protocol)

    def __deepcopy__(self, memo: dict[int, Any]) -> Tensor:
        # The copy of a model has no engine, so its weights are whole. The copy of a temporary can stay sharded.
        if self._storage.origin is None and not isinstance(self, nn.Parameter):
            return self.detach().clone().requires_grad_(self.requires_grad)
        plain = as_plain(self, full_tensor(self))
        vars(plain).update(copy.deepcopy(vars(plain), memo))
        return plain


ShardedTensor._kind = ShardedTensor


class Deferred(Tensor):
    """A tensor that reads its values on demand, as from a checkpoint. Sharding reads only this rank's piece."""

    is_common: bool  # every rank would read the same values, so they need no broadcast


class _Whole(torch.autograd.Function):
    apply = classmethod(apply_function)  # type: ignore[assignment]

    @staticmethod
    def forward(ctx: Any, tensor: Tensor, read: Callable[[Any], Tensor]) -> Tensor:
        return read(tensor)

    @staticmethod
    def backward(ctx: Any, *grads: Tensor) -> tuple[Tensor, None]:
        return grads[0], None


def plain_weight(tensor: ShardedTensor) -> Tensor:
    """For a kernel: a plain tensor that descends from a weight or from a view of one. Any other stays as it is."""
    storage = tensor._storage
    storage.before_read()
    if not (storage.is_weight or storage.is_local):
        return tensor
    storage.mesh.schedule.callers.admit(storage.label)
    flat = storage.piece if storage.piece.device == storage.device and storage.is_local else None
    flat = storage.for_compute(storage.piece.dtype) if flat is None else flat
    return _Whole.apply(tensor, lambda tensor: shaped(flat, tensor).data)


def origin_of(tensor: Any) -> Origin | None:
    return tensor._storage.origin if isinstance(tensor, ShardedTensor) else None


def _memory(tensor: ShardedTensor) -> Tensor:
    """All of its storage's values in real memory, which lasts for as long as a pointer into it is likely to."""
    storage, phases = tensor._storage, tensor._storage.mesh.phases
    storage.before_read()
    if storage.is_local and (storage.piece.device == storage.device or not phases.computing):
        return storage.piece
    storage.mesh.schedule.callers.admit(storage.label)
    if phases.computing and (storage.is_weight or storage.is_local):
        for kept in phases.kept():
            if kept[1] is storage:
                return kept[0]
        phases.keep((memory := storage.for_compute(storage.piece.dtype), storage))
        return memory
    if phases.current is STEPPING:
        raise RuntimeError(
            f"{storage.label} is sharded, so it has no memory for a kernel to update. Use an optimizer that is written "
            "with torch's operators, or list the module in ignored_modules."
        )
    if storage.origin and storage.origin.released:
        storage.make_local()
        return storage.piece
    if not (storage.origin and storage.origin.anchor == id(tensor)):
        vars(tensor)["_memory"] = storage.lend()  # a thread may still be writing it to a file
    return storage.lend()


def give_memory(tensor: ShardedTensor) -> None:
    """Ahead of `plain.data = tensor`, which then shares this rank's whole copy."""
    storage = tensor._storage
    if storage.is_bound:
        raise RuntimeError(
            f"During training, {storage.label} cannot become the .data of an ordinary tensor. Use t.data.copy_(value)."
        )
    storage.make_local(storage.device)
    with without_dispatch(), torch.inference_mode(False):
        set_data(tensor, shaped(storage.piece, tensor))


def new_sharded(piece: Tensor, cut: Cut, mesh: Mesh, like: Tensor, origin: Origin) -> Tensor:
    """A weight or a gradient of a model."""
    storage = ShardedStorage(piece, cut, mesh, mesh.device, origin.label)
    storage.origin = origin
    storage.register()
    return wrap(ShardedTensor, storage, like)


def keep_aliases(param: Tensor, successor: Any) -> None:
    """A parameter is cut anew. Its views, such as an earlier state dict's, go on following it."""
    if isinstance(param, ShardedTensor):
        param._storage.become(successor._storage)
        successor._storage = param._storage


class GradientTensor:
    """The tensor that a parameter shows as `.grad`. A new one for each step would cost 10 microseconds a parameter."""

    def __init__(self, piece: Tensor, cut: Cut, mesh: Mesh, like: Tensor, origin: Origin) -> None:
        self.origin = origin
        self.tensor: Any = new_sharded(piece, cut, mesh, like, origin)
        self.origin.anchor = id(self.tensor)

    def show(self, piece: Tensor) -> None:
        self.tensor._storage.piece = piece

    def disown_if_kept(self) -> None:
        """A gradient that the user kept past `zero_grad()` keeps its values, as it does in torch."""
        # Nothing but a count tells that the user holds it. We have two references each: the attribute and the argument.
        if sys.getrefcount(self.tensor) > 2 or sys.getrefcount(self.tensor._storage) > 2:
            old = self.tensor._storage
            new = old.beside(old.piece)
            old.hand_over(new)
            self.tensor = wrap(ShardedTensor, new, self.tensor)
            self.origin.anchor = id(self.tensor)


def user_attributes(tensor: Tensor) -> dict[str, Any]:
    return {key: value for key, value in vars(tensor).items() if key not in INTERNAL}


def as_plain(tensor: Tensor, values: Tensor) -> Tensor:
    """`values` in the role of `tensor`."""
    wanted = tensor.requires_grad
    plain = nn.Parameter(values, wanted) if isinstance(tensor, nn.Parameter) else values.requires_grad_(wanted)
    vars(plain).update(user_attributes(tensor))
    return plain


def swap_contents(param: Tensor, other: Tensor) -> None:
    """Swap the contents and gradients of two leaves. `param` keeps its identity, flags, attributes and hooks."""
    other.requires_grad_(param.requires_grad)
    held = [{key: vars(tensor).pop(key) for key in INTERNAL if key in vars(tensor)} for tensor in (param, other)]
    vars(param).update(held[1])
    vars(other).update(held[0])
    param.__class__, other.__class__ = type(other), type(param)
    swap_tensors(param, other)
    if isinstance(param, ShardedTensor):
        setattr(param, PARAMETER_MARK, True)


def become(tensor: Tensor, values: Tensor) -> None:
    """Give a parameter or buffer other contents. It stays the same object, so ties survive."""
    is_parameter = isinstance(tensor, nn.Parameter)
    with torch.inference_mode(False):
        swap_contents(tensor, nn.Parameter(values, False) if is_parameter else values)
    if is_parameter and isinstance(tensor, Deferred):
        setattr(tensor, PARAMETER_MARK, True)


def unshard_parameter(param: Tensor, device: torch.device | None = None) -> None:
    """Turn a sharded parameter into an ordinary one, gradient included. Its views go on following it."""
    if isinstance(param, ShardedTensor):
        plain = as_plain(param, _made_whole(param, device or param.device))
        plain.grad = None if param.grad is None else full_tensor(param.grad).to(plain)
        swap_contents(param, plain)


def _made_whole(tensor: Tensor, device: torch.device) -> Tensor:
    if not isinstance(tensor, ShardedTensor):
        return tensor.detach()
    with torch.inference_mode(False):
        tensor._storage.make_local(device)
        return shaped(tensor._storage.piece, tensor).data


def _rebind(tensor: ShardedTensor, value: Tensor) -> None:
    """`tensor.data = value`. As in torch, earlier aliases keep the old values."""
    old, mesh = tensor._storage, tensor._storage.mesh
    mesh.schedule.catch_up()
    source = value._storage if isinstance(value, ShardedTensor) and has_piece(value) else None
    fits = value.shape == tensor.shape and tensor._dense
    if fits and source is old and value.stride() == tensor.stride():
        return
    origin = old.origin if old.origin and old.origin.anchor == id(tensor) else None
    converted = (value.dtype, value.device) != (tensor.dtype, tensor.device)
    # To keep channels_last, the model is cut anew.
    reordered = value.ndim > 3 and tensor.is_contiguous() and not value.is_contiguous() and not mesh.phases.computing
    together = mesh.phases.current is not STEPPING  # at a rendezvous
    if origin and old.is_bound:
        if not fits:
            raise RuntimeError(f"Cannot give {old.label} another shape during training. Call unshard(model) first.")
        if (converted or reordered) and any(unit.running for unit, _ in origin.copies):
            raise write_refused(old.label)
        inputs = [] if source else [full_tensor(value)]
        if mesh.phases.current is STEPPING and mesh.writes.inputs is not None:
            mesh.writes.inputs.append(fingerprint(inputs))
        if not source and _is_moved_alone(tensor, value):
            together = False
        else:
            before_writes([old], inputs, "", [], rebinding=True)
        if source and source.origin and source.is_weight:
            source.origin.untied = warning_from_here(
                f"{old.label} was given the .data of {source.label}. Under DDP that ties them, but sharded weights are "
                "copied, and now go apart. Tie them before the Trainer call, or use copy_() if a copy is meant."
            )
    elif not (fits and _stays_sharded(tensor, value, source)):
        plain = as_plain(tensor, _made_whole(value, value.device))
        if tensor.is_leaf and tensor.grad is not None and plain.shape == tensor.shape:
            plain.grad = full_tensor(tensor.grad).to(plain)
        swap_contents(tensor, plain)
        return
    like = torch.empty_like(value, device="meta") if reordered and not source else tensor
    adoptable = source and is_cut_like(value, tensor) and source.piece.device == old.piece.device
    if source is None or not adoptable or (origin and source.origin) or value.device != tensor.device:
        source = cut_like(value, wrap(ShardedTensor, old, like), value.device)._storage
    if origin:
        piece = source.piece
        old.hand_over(source)
        origin.given = lambda: None
        source.piece = piece if converted or like is not tensor else source.piece.copy_(piece)
    tensor._storage = source
    if converted or like is not tensor:
        set_data(tensor, new := wrap(ShardedTensor, source, like))
        tensor._dense = new._dense
        if origin and (residency := origin.residency()):
            residency.stale = True
            if tensor.requires_grad and source.is_weight and source.is_bound and not origin.refusal:
                origin.refusal = tensor.register_post_accumulate_grad_hook(_refuse_converted)
    if origin:
        if together:
            old.register()
        source.after_write()
        if type(value) in (Tensor, nn.Parameter) and source.is_weight and value.stride() == tensor.stride():
            source.share_with(value)


def _stays_sharded(tensor: ShardedTensor, value: Tensor, source: ShardedStorage | None) -> bool:
    """Whether `tensor.data = value` can keep to pieces, where training does not rest on `tensor`."""
    old = tensor._storage
    if old.is_local:
        return False
    if not (old.origin and old.origin.anchor == id(tensor)):
        return old.mesh.phases.current is STEPPING or (source is not None and is_cut_like(value, tensor))
    if source and source.origin:  # a tie
        return False
    inputs = [] if source else [full_tensor(value)]
    if not (stepping := old.mesh.phases.current is STEPPING):
        old.keep_for_backward(rebinding=True)
    if not (stepping or is_alike(("data", value.dtype), [old, *filter(None, [source])], inputs, writes=True)):
        return False
    old.before_write()
    return True


def _refuse_converted(param: Tensor) -> None:
    raise RuntimeError(
        "A parameter changed its dtype or device after it was sharded, so its gradient cannot be averaged. Convert the "
        "model before the step, or call unshard(model) first."
    )


def _is_moved_alone(tensor: ShardedTensor, value: Tensor) -> bool:
    """Whether only some ranks assign values that the tensor has already, as in `module.cpu()` on rank zero."""
    mesh, label = tensor._storage.mesh, tensor._storage.label
    together = mesh.phases.current is STEPPING or value.dtype != tensor.dtype
    if together or mesh.schedule.try_rendezvous(f"setting {label}"):
        return False
    return torch.equal(full_tensor(tensor).cpu(), value.cpu())
