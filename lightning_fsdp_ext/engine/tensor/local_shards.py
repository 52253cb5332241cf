"""From a sharded tensor to this rank's piece or to the whole, and back. Other rooms never touch its storage."""

from collections.abc import Callable, Hashable, Sequence
from operator import attrgetter
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ..comm.mesh import Mesh
from ..compat.torch_private import wrapper_tensor
from ..layout import ShardSpec, memory_order
from .owner import GRADIENT_OF, Owner
from .storage import ShardedStorage


class StorageView(Tensor):
    """Sizes and strides over a sharded storage. `ShardedTensor` adds the behaviour, which is built on this module."""

    _storage: ShardedStorage
    # Set if it shows each element of the storage once, so that it can be worked on piece by piece: to True if they
    # are in order, and else to its shape and their order.
    _dense: bool | tuple[Any, ...]
    _kind: "type[StorageView]"  # the class of its views and results
    plain_class: type[Tensor] | None = None  # of a parameter that was a subclass's, and will be again when it is whole


local_shard_of: Callable[[Tensor], Tensor] = attrgetter("_storage.local_shard")  # as it is now, even in mid-reduce
span_of: Callable[[Tensor], slice] = attrgetter("_storage.span")  # where that lies in the tensor's memory
spec_of: Callable[[Tensor], ShardSpec] = attrgetter("_storage.spec")
mesh_of: Callable[[Tensor], Mesh] = attrgetter("_storage.mesh")


class Copy(NamedTuple):
    """The way to make a whole copy of a weight again, so that autograd need not hold one."""

    owner: Owner
    counter: Tensor
    is_low: bool
    dtype: torch.dtype
    read: Callable[[], Tensor]


def copy_of(weight: Any, dtype: torch.dtype) -> Copy:
    storage = weight._storage
    is_low = dtype != storage.local_shard.dtype

    def read() -> Tensor:
        return weight._storage.for_compute(dtype)  # As in torch, a saved parameter shows the `.data` that it has then.

    return Copy(storage.owner, counter_of(weight), is_low, dtype, read)


def counter_of(tensor: Tensor) -> Tensor:
    """A tensor that shares its version counter, and holds no values."""
    with torch.inference_mode(False):
        counter = tensor.detach()
    vars(counter).clear()
    return counter


def has_local_shard(value: Any) -> bool:
    """Whether it is a sharded tensor whose values on this rank are its piece, which those of `p[0]` are not."""
    return isinstance(value, StorageView) and bool(value._dense) and not value._storage.is_rank_local


def is_sharded(value: Any) -> bool:
    """Whether its values lie on several ranks."""
    return isinstance(value, StorageView) and not value._storage.is_rank_local


def number_of(value: Any) -> int:
    """The same on all ranks that hold a piece of one tensor. It is 0 for any other value."""
    return (has_local_shard(value) and value._storage.request) or 0


def in_memory_order(tensor: Tensor, like: Tensor) -> Tensor:
    """With its dimensions in the order in which those of `like` lie in memory, as under channels_last."""
    return tensor if like.is_contiguous() else tensor.permute(memory_order(like.shape, like.stride()) or ())


def is_gradient(tensor: StorageView) -> bool:
    return tensor._storage.owner is not None and not tensor._storage.is_weight


def is_derived(tensor: Any) -> bool:
    """Whether a sharded tensor is neither a weight nor a gradient, but was computed from one."""
    return tensor._storage.owner is None


def weight_name(tensor: Any) -> str:
    """The name of the weight that a sharded tensor is, or from whose values or gradient it comes."""
    return tensor._storage.name.removeprefix(GRADIENT_OF)


def is_sharded_like(value: Any, other: StorageView) -> bool:
    """Whether the two pieces hold the same elements. The piece of a view such as `p[5]` is that of all of `p`."""
    if not isinstance(value, StorageView) or not value._dense:
        return False
    return value._dense == other._dense and value._storage.is_sharded_like(other._storage)


def identity(tensor: StorageView) -> Hashable:
    """Equal for tensors that show the same values in the same way, as tied weights do."""
    return tensor._storage, tensor.shape, tensor.stride(), tensor.storage_offset(), tensor.dtype


def full_tensor(tensor: Tensor) -> Tensor:
    """The values of any tensor as a plain one, outside autograd. A plain tensor is not copied."""
    if not isinstance(tensor, StorageView):
        return tensor.detach()
    tensor._storage.finish_reduce()
    values = shaped(tensor._storage.all_gather(), tensor).data
    return values if tensor._dense else values.clone()


def make_rank_local(tensor: Any) -> None:
    """The tensor and its views become whole, and this rank's own."""
    tensor._storage.make_rank_local(tensor.device)


def matching_shard(tensor: Any, like: Any) -> Tensor:
    """The part of `tensor` that matches the piece of `like`. It is free if the two are cut alike."""
    if not is_sharded_like(tensor, like):
        return in_memory_order(full_tensor(tensor), like).reshape(-1)[span_of(like)]
    tensor._storage.finish_reduce()
    return local_shard_of(tensor)


def local_shard_differs(weight: Any, values: Tensor) -> Tensor:
    """Whether `values`, a copy of the weight's piece in any dtype, was overwritten. The answer stays on the device."""
    return weight._storage.differs_from(values)


def local_shard_to_write(tensor: StorageView) -> Tensor:
    """Only after a rendezvous."""
    tensor._storage.before_write()
    return local_shard_of(tensor)


def from_local_shard(local_shard: Tensor, like: StorageView, device: torch.device | None = None) -> StorageView:
    """A temporary that is shaped and cut like `like`, and by default shows its device."""
    return wrap(like._kind, like._storage.beside(local_shard, device), like)


def shard_like(tensor: Tensor, other: StorageView, device: torch.device | None = None) -> StorageView:
    """A sharded copy of `tensor`, cut like `other`, and by default on its device."""
    target = local_shard_of(other).device if device in (None, other._storage.device) else device
    return from_local_shard(matching_shard(tensor, other).to(target, copy=True), other, device)


def moved_like(tensor: Tensor, param: Any) -> Tensor:
    """On the parameter's device. If it has to move and is sharded already, its piece goes where the parameter's is."""
    if tensor.device != param.device and isinstance(param, StorageView) and is_sharded_like(tensor, param):
        return shard_like(tensor, param)
    return tensor.to(param.device)


def wrap(kind: type[StorageView], storage: ShardedStorage, like: Tensor) -> StorageView:
    """A tensor that shows the whole storage, with the shape and strides of `like`."""
    return _view(kind, storage, _denseness(like), like.shape, strides=like.stride(), dtype=storage.local_shard.dtype)


def view_of(base: StorageView, like: Tensor) -> StorageView:
    storage, offset = base._storage, like.storage_offset()
    whole = not offset and (like.numel(), like.dtype) == (storage.spec.numel, storage.local_shard.dtype)
    geometry = {"strides": like.stride(), "storage_offset": offset, "dtype": like.dtype}
    return _view(base._kind, storage, whole and _denseness(like), like.shape, **geometry)


def shaped(flat: Tensor, like: StorageView) -> Tensor:
    """What `like` shows of its storage's values."""
    if like.dtype != local_shard_of(like).dtype:
        flat = flat.view(like.dtype)
    return flat.as_strided(like.shape, like.stride(), int(flat.storage_offset()) + int(like.storage_offset()))


def _denseness(like: Tensor) -> bool | tuple[Any, ...]:
    if like.is_contiguous():
        return True
    order = memory_order(like.shape, like.stride())
    return order is not None and (like.shape, order)


def _view(kind: type[StorageView], storage: ShardedStorage, dense: Any, shape: Sequence[int], **more: Any) -> Any:
    tensor = wrapper_tensor(kind, shape, device=storage.device, **more)
    tensor._storage, tensor._dense = storage, dense
    return tensor
