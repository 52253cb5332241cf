"""The sharded tensor: the true shape on the outside, this rank's piece inside."""

import copy
import sys
from collections.abc import Sequence
from contextlib import ExitStack
from functools import cache
from typing import Any

import torch
from torch import Tensor, nn

from .. import patches
from ..comm.mesh import Mesh
from ..layout import Cut
from ..state import STEPPING
from ..torch_compat import PARAMETER_MARK, never_compiled, no_torch_function, set_data, swap_tensors
from .dispatch import dispatch
from .pieces import StorageView, cut_like, full_tensor, view_of, wrap
from .storage import Origin, ShardedStorage, before_writes

INTERNAL = frozenset({"_storage", "_dense", "_source", PARAMETER_MARK})  # attributes that are not the user's


class ShardedTensor(StorageView):
    """What users hold. torch's operators go to `dispatch`, and the methods here cover what bypasses operators."""

    __torch_function__ = no_torch_function

    @classmethod
    @never_compiled
    def __torch_dispatch__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        return dispatch(func, args, kwargs or {})

    @property  # type: ignore[override]
    def data(self) -> Tensor:
        return view_of(self, self)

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
        return full_tensor(self).tolist()

    def data_ptr(self) -> int:
        raise RuntimeError(
            f"{self._storage.label} is sharded, so it has no memory to point to. Use it inside its module's forward or "
            "inside summon_full_params(module), or list its module in ignored_modules."
        )

    def untyped_storage(self) -> Any:
        return self.data_ptr()

    def __repr__(self) -> str:  # type: ignore[override]
        span = self._storage.span
        return (
            f"ShardedTensor(shape={tuple(self.shape)}, dtype={self.dtype}, device='{self.device}', "
            f"requires_grad={self.requires_grad}, piece={span.start}:{span.stop} of {self._storage.cut.numel})"
        )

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


class Deferred(Tensor):
    """A tensor that reads its values on demand, as from a checkpoint. Sharding reads only this rank's piece."""

    is_common: bool  # every rank would read the same values, so they need no broadcast


class _Whole(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, tensor: Tensor) -> Tensor:
        return full_tensor(tensor)

    @staticmethod
    def backward(ctx: Any, *grads: Tensor) -> Tensor:
        return grads[0]


@cache
def patch_torch() -> ExitStack:
    """Done when the first model is sharded, and never undone: sharded tensors may outlive their model."""
    stack = ExitStack()
    stack.enter_context(patches.list_operators_for(ShardedTensor))
    stack.enter_context(patches.guarded_data(ShardedTensor))
    return stack


def new_sharded(piece: Tensor, cut: Cut, mesh: Mesh, shape: Sequence[int], origin: Origin) -> Tensor:
    """A weight or a gradient of a model."""
    storage = ShardedStorage(piece, cut, mesh, mesh.device)
    storage.register(origin)
    return wrap(ShardedTensor, storage, shape)


class GradientTensor:
    """The tensor that a parameter shows as `.grad`. A new one for each step would cost 10 microseconds a parameter."""

    def __init__(self, piece: Tensor, cut: Cut, mesh: Mesh, shape: Sequence[int], origin: Origin) -> None:
        self.origin = origin
        self.tensor: Any = new_sharded(piece, cut, mesh, shape, origin)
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
            self.tensor = wrap(ShardedTensor, new, self.tensor.shape)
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


def unshard_parameter(param: Tensor) -> None:
    """Turn a sharded parameter into an ordinary one, gradient included."""
    if isinstance(param, ShardedTensor):
        plain = as_plain(param, full_tensor(param))
        plain.grad = None if param.grad is None else full_tensor(param.grad).to(param.dtype)
        swap_contents(param, plain)


def _rebind(tensor: ShardedTensor, value: Tensor) -> None:
    """`tensor.data = value`. As in torch, earlier aliases keep the old values."""
    old = tensor._storage
    source = value._storage if isinstance(value, ShardedTensor) and value._dense else None
    if value.shape != tensor.shape or not tensor._dense:
        raise RuntimeError(f"Cannot give {old.label} another shape while it is sharded. Call unshard(model) first.")
    if source is old:
        return
    origin = old.origin if old.origin and old.origin.anchor == id(tensor) else None
    adoptable = source and source.is_cut_like(old) and source.piece.device == old.piece.device
    if source is None or not adoptable or (origin and source.origin) or value.device != tensor.device:
        source = cut_like(value, tensor, value.device)._storage
    converted = (value.dtype, value.device) != (tensor.dtype, tensor.device)
    if origin:
        if isinstance(value, ShardedTensor) or not _is_moved_alone(tensor, value):
            before_writes([old], [] if isinstance(value, ShardedTensor) else [value])
        piece = source.piece
        old.hand_over(source)
        source.piece = piece if converted else source.piece.copy_(piece)
    tensor._storage = source
    if converted:
        set_data(tensor, wrap(ShardedTensor, source, tensor.shape))
        if origin and (residency := origin.residency()):
            residency.stale = True
            if tensor.requires_grad and source.is_weight and not origin.refusal:
                origin.refusal = tensor.register_post_accumulate_grad_hook(_refuse_converted)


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
