"""The sharded tensor: the true shape on the outside, and this rank's local shard inside.

Code that was written for DDP expects `p` and `p.grad` to be whole. So a sharded tensor has the whole tensor's shape,
dtype and device, and every operator gives the result that it would on the whole. `dispatch.py` runs the operators. This
module covers what torch does without one, such as `.data`, `.numpy()`, `.data_ptr()` and pickling.
"""

import copy
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

from ..comm.mesh import Mesh
from ..compat.compiler import outside_graphs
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
from .storage import GRADIENT_OF, ShardedStorage
from .whole import Lifetime, whole


class ShardedTensor(StorageView):
    __torch_function__ = no_torch_function

    @classmethod
    @never_compiled
    def __torch_dispatch__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        if in_functorch_transform():  # The transform has had its turn, and must not see the work on local shards.
            with without_functorch():
                return dispatch(func, args, kwargs or {})
        return dispatch(func, args, kwargs or {})

    @property  # type: ignore[override]
    @outside_graphs
    def data(self) -> Tensor:
        return view_of(self, self)

    @data.setter
    @outside_graphs
    def data(self, value: Tensor) -> None:
        rebind(self, value)

    @outside_graphs
    def set_(self, *args: Any, **kwargs: Any) -> Any:  # type: ignore[override]
        """`set_(tensor)`, as parametrizations call it. `dispatch` refuses any other form."""
        if len(args) != 1 or kwargs or not isinstance(args[0], Tensor):
            return super().set_(*args, **kwargs)
        rebind(self, args[0])
        return self

    @outside_graphs
    def cpu(self, *args: Any, **kwargs: Any) -> Tensor:  # type: ignore[override]
        """An ordinary, whole copy, also where the local shard is on the CPU already."""
        return self._differentiable_copy().cpu(*args, **kwargs)

    @outside_graphs
    def numpy(self, *, force: bool = False) -> Any:
        array = self._differentiable_copy().numpy(force=force)
        array.flags.writeable = False  # A write to the copy would be lost.
        return array

    @outside_graphs
    def tolist(self) -> Any:
        return self._differentiable_copy().tolist()

    @outside_graphs
    def data_ptr(self) -> int:
        """For a kernel on the device that this tensor shows."""
        return shaped(_addressable(self, self.device), self).data_ptr()

    @outside_graphs
    def untyped_storage(self) -> Any:
        """Outside a step it is in host memory, and says so: code that saves a model asks for that of every weight."""
        memory = _addressable(self, HOST)
        storage = memory.untyped_storage()
        if storage.nbytes() == memory.nbytes:
            return storage
        start = int(memory.storage_offset()) * memory.itemsize
        return storage[start : start + memory.nbytes]

    @outside_graphs
    def __format__(self, spec: str) -> str:
        return format(self.item(), spec) if self.ndim == 0 else super().__format__(spec)

    @outside_graphs
    def __repr__(self) -> str:  # type: ignore[override]
        """Printing a parameter or a state dict gathers nothing. A slice is printed for its values, so it shows them."""
        if not has_local_shard(self):
            return repr(as_plain(self, full_tensor(self)))
        span, numel = self._storage.span, self._storage.spec.numel
        return (
            f"ShardedTensor(shape={tuple(self.shape)}, dtype={self.dtype}, device='{self.device}', "
            f"requires_grad={self.requires_grad}, local_shard={span.start}:{span.stop} of {numel})"
        )

    @outside_graphs
    def __reduce_ex__(self, protocol: Any) -> Any:
        on_host = full_tensor(self).cpu()  # A whole model may not fit on the GPU.
        return as_plain(self, on_host).__reduce_ex__(protocol)

    @outside_graphs
    def __deepcopy__(self, memo: dict[int, Any]) -> Tensor:
        # The copy of a model has no engine, so its weights are whole. The copy of a derived tensor can stay sharded.
        if self._storage.owner is None and not isinstance(self, nn.Parameter):
            return self.detach().clone().requires_grad_(self.requires_grad)
        plain = as_plain(self, full_tensor(self))
        vars(plain).update(copy.deepcopy(vars(plain), memo))
        return plain

    def _differentiable_copy(self) -> Tensor:
        self._storage.note_read()
        return _Whole.apply(self, full_tensor)


ShardedTensor._kind = ShardedTensor


class _Whole(torch.autograd.Function):
    """Makes the plain values that `read` gives descend from the sharded tensor."""

    apply: Any = classmethod(apply_function)

    @staticmethod
    def forward(ctx: Any, tensor: Tensor, read: Callable[[Any], Tensor]) -> Tensor:
        return read(tensor)

    @staticmethod
    def backward(ctx: Any, *grads: Tensor) -> tuple[Tensor, None]:
        return grads[0], None


class _StandIn(_Whole):
    """The same, for a plain tensor that the user's code takes for the sharded one."""

    @staticmethod
    def forward(ctx: Any, tensor: Tensor, read: Callable[[Any], Tensor]) -> Tensor:
        ctx.stands_for = tensor
        return read(tensor)


def stand_in_for(tensor: ShardedTensor) -> Tensor:
    """For a kernel: a plain tensor that descends from a weight or from a view of one. Any other stays as it is."""
    storage = tensor._storage
    storage.finish_reduce()
    if not (storage.weight_of or storage.is_rank_local):
        return tensor
    if storage.weight_of and storage.weight_of.is_quantised:
        return tensor  # The library would hold on to the copy until backward, and its kernels are operators anyway.
    values = whole(storage, Lifetime.READ)
    return _StandIn.apply(tensor, lambda tensor: shaped(values, tensor).data)


def stands_for(node: Any) -> Tensor | None:
    """If `stand_in_for` made the autograd node, the tensor that it was given."""
    return getattr(node, "stands_for", None)


def _addressable(tensor: ShardedTensor, device: torch.device) -> Tensor:
    """All of its storage's values in real memory, which lasts for as long as a pointer into it is likely to.

    In a step that memory is on the tensor's device, and otherwise on `device`.
    """
    storage, phases = tensor._storage, tensor._storage.mesh.phases
    if storage.is_rank_local and storage.local_shard.device == storage.device:
        return storage.local_shard
    if phases.computing and (storage.weight_of or storage.is_rank_local):
        return whole(storage, Lifetime.CALL)
    if storage.is_rank_local:
        return whole(storage, Lifetime.FOREVER, device=device)
    storage.mesh.threads.admit(storage.label)
    if phases.current is STEPPING:
        raise Unsupported(
            f"{storage.label} is sharded, so it has no memory for a kernel to update. Use an optimizer that is written "
            "with torch's operators, or list the module in ignored_modules."
        )
    if storage.owner and not storage.is_bound:
        return whole(storage, Lifetime.FOREVER, device=device)
    memory = whole(storage, Lifetime.STEP, device=device)
    if storage.anchor != id(tensor):  # A view, as in a state dict, which a thread may still be writing to a file.
        vars(tensor)["_memory"] = memory
    return memory


def give_memory(tensor: ShardedTensor) -> None:
    """Called ahead of `plain.data = tensor`, which then shares this rank's whole copy."""
    storage = tensor._storage
    if storage.is_bound:
        raise Unsupported(
            f"During training, {storage.label} cannot become the .data of an ordinary tensor. Use t.data.copy_(value)."
        )
    memory = whole(storage, Lifetime.FOREVER, device=storage.device)
    with without_dispatch(), torch.inference_mode(False):
        set_data(tensor, shaped(memory, tensor))


def new_weight(owner: Owner, local_shard: Tensor, spec: ShardSpec, mesh: Mesh, like: Tensor) -> StorageView:
    storage = ShardedStorage(local_shard, spec, mesh, mesh.device, owner.name)
    storage.weight_of = owner
    storage.register()
    return wrap(ShardedTensor, storage, like)


def take_place_of(param: Tensor, weight: StorageView) -> None:
    """Ahead of giving the parameter the contents of `weight`."""
    weight._storage.anchor = id(param)
    # If it was sharded before, its views go on following it. A move to another device ends that under DDP too.
    if isinstance(param, ShardedTensor) and param.device == weight.device:
        param._storage.become(weight._storage)
        weight._storage = param._storage


def new_gradient(owner: Owner, local_shard: Tensor, spec: ShardSpec, mesh: Mesh, like: Tensor) -> StorageView:
    storage = ShardedStorage(local_shard, spec, mesh, mesh.device, GRADIENT_OF + owner.name)
    storage.gradient_of = owner
    storage.window = owner.window
    storage.register()
    return wrap(ShardedTensor, storage, like)
