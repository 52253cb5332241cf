"""The sharded tensor: the true shape on the outside, this rank's piece inside."""

import copy
import itertools
import math
import warnings
import zlib
from collections.abc import Callable, Iterable, Sequence
from contextlib import ExitStack
from functools import cache
from typing import Any, ClassVar

import torch
from torch import Tensor, nn

from .. import patches
from ..state import STEPPING
from ..torch_compat import PARAMETER_MARK, never_compiled, no_torch_function, set_data, swap_tensors, wrapper_tensor
from .storage import ShardedStorage

INTERNAL = frozenset({"_storage", "_dense", "_source", PARAMETER_MARK})  # attributes that are not the user's
_COMPARED = 6  # inputs of a write that the ranks compare; a list operator has thousands


class ShardedTensor(Tensor):
    """Sizes and strides over a store. It has no storage of its own."""

    _storage: ShardedStorage
    _dense: bool  # it shows the whole store in order, so it can be worked on piece by piece
    dispatch: ClassVar[Callable[..., Any]]  # set by the module of that name, which builds on this one
    __torch_function__ = no_torch_function

    @classmethod
    @never_compiled
    def __torch_dispatch__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        return cls.dispatch(func, args, kwargs or {})

    @property  # type: ignore[override]
    def data(self) -> Tensor:
        return view_of(self._storage, self)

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
        return as_plain(self, full_tensor(self).cpu()).__reduce_ex__(
            protocol
        )  # a whole model may not fit on the device

    def __deepcopy__(self, memo: dict[int, Any]) -> Tensor:
        # The copy of a model has no engine, so its weights are whole. The copy of a temporary can stay sharded.
        if self._storage.origin is None and not isinstance(self, nn.Parameter):
            return self.detach().clone().requires_grad_(self.requires_grad)
        plain = as_plain(self, full_tensor(self))
        vars(plain).update(copy.deepcopy(vars(plain), memo))
        return plain


class _Whole(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, tensor: Tensor) -> Tensor:
        return full_tensor(tensor)

    @staticmethod
    def backward(ctx: Any, *grads: Tensor) -> Tensor:
        return grads[0]


@cache
def patch_torch() -> ExitStack:
    """Done when the first model is sharded, and left in place: sharded tensors may outlive their model."""
    stack = ExitStack()
    stack.enter_context(patches.list_operators_for(ShardedTensor))
    stack.enter_context(patches.guarded_data(ShardedTensor))
    return stack


def wrap(storage: ShardedStorage, shape: Sequence[int]) -> ShardedTensor:
    """A tensor that shows the whole store."""
    return _make(storage, True, shape, dtype=storage.piece.dtype)


def full_tensor(tensor: Tensor) -> Tensor:
    """The values of any tensor as a plain one, outside autograd. A plain tensor is not copied."""
    if not isinstance(tensor, ShardedTensor):
        return tensor.detach()
    tensor._storage.before_read()
    values = shaped(tensor._storage.all_gather(), tensor).data
    return values if tensor._dense else values.clone()


def piece_of(tensor: Tensor, like: ShardedStorage) -> Tensor:
    """The part of `tensor` that matches the piece of `like`. It is free if the two are cut alike."""
    if isinstance(tensor, ShardedTensor) and tensor._dense and tensor._storage.is_cut_like(like):
        tensor._storage.before_read()
        return tensor._storage.piece
    return full_tensor(tensor).reshape(-1)[like.span]


def cut_like(tensor: Tensor, other: ShardedTensor, device: torch.device | None = None) -> ShardedTensor:
    """A sharded copy of `tensor`, cut like `other`, and by default on its device."""
    storage = other._storage
    target = storage.piece.device if device in (None, storage.device) else device
    return wrap(storage.beside(piece_of(tensor, storage).to(target, copy=True)), other.shape)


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


def _make(storage: ShardedStorage, dense: bool, shape: Sequence[int], **geometry: Any) -> ShardedTensor:
    if torch.is_inference_mode_enabled():  # autograd cannot make an inference tensor the view of a normal one
        with torch.inference_mode(False):
            return _make(storage, dense, shape, **geometry)
    tensor = wrapper_tensor(ShardedTensor, shape, device=storage.device, **geometry)
    tensor._storage, tensor._dense = storage, dense
    return tensor


def view_of(storage: ShardedStorage, like: Tensor) -> ShardedTensor:
    offset = like.storage_offset()
    dense = (
        like.is_contiguous() and not offset and (like.numel(), like.dtype) == (storage.cut.numel, storage.piece.dtype)
    )
    return _make(storage, dense, like.shape, strides=like.stride(), storage_offset=offset, dtype=like.dtype)


def shaped(flat: Tensor, like: ShardedTensor) -> Tensor:
    """What `like` shows of its store's values."""
    if like.dtype != like._storage.piece.dtype:
        flat = flat.view(like.dtype)
    return flat.as_strided(like.shape, like.stride(), int(flat.storage_offset()) + int(like.storage_offset()))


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
        piece, owner = source.piece, old.owner
        old.hand_over(source)
        source.piece = piece if converted else source.piece.copy_(piece)
    tensor._storage = source
    if converted:
        set_data(tensor, wrap(source, tensor.shape))
        if origin and owner:
            owner.after_conversion(origin)


def _is_moved_alone(tensor: ShardedTensor, value: Tensor) -> bool:
    """Whether only some ranks assign values that the tensor has already, as in `module.cpu()` on rank zero."""
    mesh = tensor._storage.mesh
    if (
        mesh.phases.current is STEPPING
        or value.dtype != tensor.dtype
        or mesh.schedule.try_rendezvous(f"setting {tensor._storage.label}")
    ):
        return False
    return torch.equal(full_tensor(tensor).cpu(), value.cpu())


def before_writes(storages: list[ShardedStorage], inputs: Iterable[Tensor | float] = ()) -> None:
    """Meet the other ranks if a model's shards are about to change, from these plain `inputs` among others."""
    mesh = storages[0].mesh
    in_model = [storage for storage in storages if storage.origin]
    if mesh.phases.current is STEPPING:
        mesh.writes.checksum += sum(zlib.crc32(storage.label.encode()) for storage in storages if not storage.is_local)
    elif in_model:
        spread = mesh.writes.before_one(f"a write to {in_model[0].label}", _fingerprint(inputs))
        if spread.greatest - spread.least > 1:
            warnings.warn(
                f"The ranks wrote different values to {in_model[0].label}, which is sharded. Under DDP each would keep "
                "its own, but here each keeps only its piece of them. Broadcast or reduce the values before you write "
                "them, seed random fills alike, or list the module in ignored_modules.",
                stacklevel=2,
            )
    for storage in in_model:
        storage.before_write()


def _fingerprint(inputs: Iterable[Tensor | float]) -> int:
    """A number that rounding errors change by at most one, and that other values change by more."""
    total = 0.0
    for value in itertools.islice(inputs, _COMPARED):
        if not isinstance(value, Tensor):
            total += zlib.crc32(repr(value).encode()) if isinstance(value, int) else 1e3 * math.asinh(1e4 * value)
        elif not value.is_meta:
            values = value.detach().float()
            norm = values.norm()
            total += float((1e3 * (values.sum() / norm + torch.asinh(1e4 * norm))).nan_to_num(0, 0, 0))
    return int(total) if math.isfinite(total) else 0
