"""The sharded tensor: the true shape on the outside, this rank's piece inside."""

import copy
import sys
import weakref
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

from ..comm.mesh import Mesh
from ..compat.device import HOST
from ..compat.torch_private import (
    apply_function,
    in_functorch_transform,
    never_compiled,
    no_torch_function,
    set_data,
    without_dispatch,
    without_functorch,
)
from ..errors import Unsupported
from ..layout import ShardSpec
from ..state import STEPPING
from .contents import as_plain
from .dispatch import dispatch
from .local_shards import StorageView, full_tensor, has_local_shard, shaped, view_of, wrap
from .owner import Owner
from .rebind import rebind
from .storage import ShardedStorage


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
        rebind(self, value)

    def set_(self, *args: Any, **kwargs: Any) -> Any:  # type: ignore[override]
        """As parametrizations do it. Any other form is refused."""
        if len(args) != 1 or kwargs or not isinstance(args[0], Tensor):
            return super().set_(*args, **kwargs)
        rebind(self, args[0])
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
        """For a kernel on the device that this tensor shows."""
        return shaped(_memory(self, self.device), self).data_ptr()

    def untyped_storage(self) -> Any:
        """Outside a step it is in host memory, and says so: code that saves a model asks for that of every weight."""
        memory = _memory(self, HOST)
        start = int(memory.storage_offset()) * memory.itemsize
        storage = memory.untyped_storage()
        return storage if storage.nbytes() == memory.nbytes else storage[start : start + memory.nbytes]

    def __format__(self, spec: str) -> str:
        return format(self.item(), spec) if self.ndim == 0 else super().__format__(spec)

    def __repr__(self) -> str:  # type: ignore[override]
        """A part of a tensor shows its values. Printing a whole one, or a state dict, gathers nothing."""
        if not has_local_shard(self):
            return repr(as_plain(self, full_tensor(self)))
        span = self._storage.span
        return (
            f"ShardedTensor(shape={tuple(self.shape)}, dtype={self.dtype}, device='{self.device}', "
            f"requires_grad={self.requires_grad}, piece={span.start}:{span.stop} of {self._storage.spec.numel})"
        )

    def _whole(self) -> Tensor:
        self._storage.note_read()
        return _Whole.apply(self, full_tensor)

    def __reduce_ex__(self, protocol: Any) -> Any:
        on_host = full_tensor(self).cpu()  # a whole model may not fit on the device
        return as_plain(self, on_host).__reduce_ex__(protocol)

    def __deepcopy__(self, memo: dict[int, Any]) -> Tensor:
        # The copy of a model has no engine, so its weights are whole. The copy of a temporary can stay sharded.
        if self._storage.owner is None and not isinstance(self, nn.Parameter):
            return self.detach().clone().requires_grad_(self.requires_grad)
        plain = as_plain(self, full_tensor(self))
        vars(plain).update(copy.deepcopy(vars(plain), memo))
        return plain


ShardedTensor._kind = ShardedTensor


class _Whole(torch.autograd.Function):
    apply: Any = classmethod(apply_function)

    @staticmethod
    def forward(ctx: Any, tensor: Tensor, read: Callable[[Any], Tensor]) -> Tensor:
        return read(tensor)

    @staticmethod
    def backward(ctx: Any, *grads: Tensor) -> tuple[Tensor, None]:
        return grads[0], None


class _StandIn(_Whole):
    """A plain tensor that the user's code takes for the sharded one."""

    @staticmethod
    def forward(ctx: Any, tensor: Tensor, read: Callable[[Any], Tensor]) -> Tensor:
        ctx.stands_for = tensor
        return read(tensor)


def parameter_of_copy(node: Any) -> Tensor | None:
    """If `plain_weight` made the autograd node, the tensor that it was given."""
    return getattr(node, "stands_for", None)


def plain_weight(tensor: ShardedTensor) -> Tensor:
    """For a kernel: a plain tensor that descends from a weight or from a view of one. Any other stays as it is."""
    storage = tensor._storage
    storage.finish_reduce()
    # bitsandbytes would hold on to the copy until backward, and its kernels are operators anyway.
    if not (storage.is_weight or storage.is_rank_local) or (storage.owner and storage.owner.is_quantised):
        return tensor
    storage.mesh.schedule.threads.admit(storage.label)
    flat = storage.local_shard if storage.local_shard.device == storage.device and storage.is_rank_local else None
    flat = storage.for_compute(storage.local_shard.dtype) if flat is None else flat
    return _StandIn.apply(tensor, lambda tensor: shaped(flat, tensor).data)


def owner_of(tensor: Any) -> Owner | None:
    return tensor._storage.owner if isinstance(tensor, ShardedTensor) else None


def _memory(tensor: ShardedTensor, device: torch.device) -> Tensor:
    """All of its storage's values in real memory, which lasts for as long as a pointer into it is likely to.

    In a step that memory is on the tensor's device, and otherwise on `device`.
    """
    storage, phases = tensor._storage, tensor._storage.mesh.phases
    storage.finish_reduce()
    if storage.is_rank_local and storage.local_shard.device == storage.device:
        return storage.local_shard
    if storage.is_rank_local and not phases.computing:
        storage.make_rank_local(device)
        return storage.local_shard
    storage.mesh.schedule.threads.admit(storage.label)
    if phases.computing and (storage.is_weight or storage.is_rank_local):
        for kept in phases.kept():
            if kept[1] is storage:
                return kept[0]
        phases.keep((memory := storage.for_compute(storage.local_shard.dtype), storage))
        return memory
    if phases.current is STEPPING:
        raise Unsupported(
            f"{storage.label} is sharded, so it has no memory for a kernel to update. Use an optimizer that is written "
            "with torch's operators, or list the module in ignored_modules."
        )
    if storage.owner and storage.owner.released:
        storage.make_rank_local(device)
        return storage.local_shard
    if not (storage.owner and storage.owner.anchor == id(tensor)):
        vars(tensor)["_memory"] = storage.lend(device)  # a thread may still be writing it to a file
    return storage.lend(device)


def give_memory(tensor: ShardedTensor) -> None:
    """Ahead of `plain.data = tensor`, which then shares this rank's whole copy."""
    storage = tensor._storage
    if storage.is_bound:
        raise Unsupported(
            f"During training, {storage.label} cannot become the .data of an ordinary tensor. Use t.data.copy_(value)."
        )
    storage.make_rank_local(storage.device)
    with without_dispatch(), torch.inference_mode(False):
        set_data(tensor, shaped(storage.local_shard, tensor))


def new_sharded(local_shard: Tensor, spec: ShardSpec, mesh: Mesh, like: Tensor, owner: Owner) -> Tensor:
    """A weight or a gradient of a model."""
    storage = ShardedStorage(local_shard, spec, mesh, mesh.device, owner.label)
    storage.owner = owner
    storage.register()
    return wrap(ShardedTensor, storage, like)


def keep_aliases(param: Tensor, successor: Any) -> None:
    """A parameter is cut anew. Its views, such as an earlier state dict's, go on following it."""
    if isinstance(param, ShardedTensor):
        param._storage.become(successor._storage)
        successor._storage = param._storage


class GradientTensor:
    """The tensor that a parameter shows as `.grad`. A new one for each step would cost 10 microseconds a parameter."""

    def __init__(self, local_shard: Tensor, spec: ShardSpec, mesh: Mesh, like: Tensor, owner: Owner) -> None:
        self.owner = owner
        self.tensor: Any = new_sharded(local_shard, spec, mesh, like, owner)
        self.owner.anchor = id(self.tensor)
        self.owner.disown = weakref.WeakMethod(self.disown)
        self._unshared = self._references()

    def show(self, local_shard: Tensor) -> None:
        self.tensor._storage.local_shard = local_shard

    def disown_if_kept(self) -> None:
        """A gradient that the user kept past `zero_grad()` keeps its values, as it does in torch."""
        # Nothing but a count tells that the user holds it. A count that is too high only costs a copy.
        if self._references() != self._unshared:
            self.disown()

    def disown(self) -> None:
        """Leave the present tensor to the user, with a copy of its values, and show a new one."""
        old = self.tensor._storage
        new = old.beside(old.local_shard)
        old.hand_over(new)
        self.tensor = wrap(ShardedTensor, new, self.tensor)
        self.owner.anchor = id(self.tensor)

    def _references(self) -> tuple[int, int]:
        return sys.getrefcount(self.tensor), sys.getrefcount(self.tensor._storage)
