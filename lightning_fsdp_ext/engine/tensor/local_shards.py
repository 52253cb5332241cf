"""From a sharded tensor to its local shard or its whole values, and back. Outer code never touches the storage.

A local shard is 1-D. It is a range of the tensor's elements in memory order, and can be empty. For example, a 4 x 3
weight that starts a flat buffer with shards of 8 elements has elements 0 to 7 on rank 0, and 8 to 11 on rank 1.
"""

from collections.abc import Callable, Hashable, Sequence
from operator import attrgetter
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ..comm.mesh import Mesh
from ..compat.torch_private import wrapper_tensor
from ..layout import ShardSpec, memory_order
from .owner import Owner
from .storage import GRADIENT_OF, ShardedStorage
from .whole import Lifetime, whole


class StorageView(Tensor):
    """Sizes and strides over a sharded storage. `ShardedTensor` adds the behaviour, which is built on this module."""

    _storage: ShardedStorage
    # Set if the tensor shows each element of the storage once, so that an operator can work on its local shard. It is
    # True if the elements are in order, and otherwise the tensor's shape with the order of its dimensions.
    _dense: bool | tuple[Any, ...]
    _kind: "type[StorageView]"  # the class of its views and results
    plain_class: type[Tensor] | None = None  # of a parameter that was a subclass's, and will be again when it is whole


# Queries. None of them communicates.

local_shard_of: Callable[[Tensor], Tensor] = attrgetter("_storage.local_shard")  # as it is now, even during a reduce
span_of: Callable[[Tensor], slice] = attrgetter("_storage.span")  # where the local shard lies in the tensor's memory
spec_of: Callable[[Tensor], ShardSpec] = attrgetter("_storage.spec")
storage_of: Callable[[Tensor], ShardedStorage] = attrgetter("_storage")  # for its owner
weight_owner_of: Callable[[Tensor], Owner | None] = attrgetter("_storage.weight_of")
mesh_of: Callable[[Tensor], Mesh] = attrgetter("_storage.mesh")


def is_sharded(value: Any) -> bool:
    """Whether it is a tensor whose values lie on several ranks."""
    return isinstance(value, StorageView) and not value._storage.is_rank_local


def has_local_shard(value: Any) -> bool:
    """Whether it is a sharded tensor that shows all of its storage, which a view such as `p[0]` does not."""
    return isinstance(value, StorageView) and bool(value._dense) and not value._storage.is_rank_local


def is_sharded_like(value: Any, other: StorageView) -> bool:
    """Whether the two local shards hold the same elements of their tensors."""
    if not isinstance(value, StorageView) or not value._dense:
        return False
    return value._dense == other._dense and value._storage.is_sharded_like(other._storage)


def is_weight(tensor: Any) -> bool:
    """Whether a sharded tensor is a model's weight, or a view of one."""
    return tensor._storage.weight_of is not None


def is_gradient(tensor: StorageView) -> bool:
    return tensor._storage.gradient_of is not None


def is_derived(tensor: Any) -> bool:
    """Whether a sharded tensor is neither a weight nor a gradient, but was computed from one."""
    return tensor._storage.owner is None


def number_of(value: Any) -> int:
    """The same on all ranks that hold a local shard of one tensor. It is 0 for any other value."""
    return value._storage.number if has_local_shard(value) else 0


def weight_name(tensor: Any) -> str:
    """The name of the weight that a sharded tensor is, or from whose values or gradient it is derived."""
    return tensor._storage.name.removeprefix(GRADIENT_OF)


def identity(tensor: StorageView) -> Hashable:
    """Equal for tensors that show the same values in the same way, as tied weights do."""
    return tensor._storage, tensor.shape, tensor.stride(), tensor.storage_offset(), tensor.dtype


# Values. These may gather.


def full_tensor(tensor: Tensor) -> Tensor:
    """The values of any tensor as a plain one, outside autograd. A plain tensor is not copied."""
    if not isinstance(tensor, StorageView):
        return tensor.detach()
    values = shaped(whole(tensor._storage, Lifetime.COPY), tensor).data
    return values if tensor._dense else values.clone()  # A small view must not keep all the values alive.


def make_rank_local(tensor: Any) -> None:
    """The tensor and its views become whole, and this rank's own."""
    whole(tensor._storage, Lifetime.FOREVER, device=tensor.device)


def matching_shard(tensor: Any, like: Any) -> Tensor:
    """The elements of `tensor` that match the local shard of `like`. It is free if the two are sharded alike."""
    if not is_sharded_like(tensor, like):
        return in_memory_order(full_tensor(tensor), like).reshape(-1)[span_of(like)]
    tensor._storage.finish_reduce()
    return local_shard_of(tensor)


def local_shard_differs(weight: Any, values: Tensor) -> Tensor:
    """Whether `values`, a copy of the local shard in any dtype, was overwritten. The answer stays on the device."""
    return weight._storage.differs_from(values)


def local_shard_to_write(tensor: StorageView) -> Tensor:
    """Call this only after a sync point."""
    tensor._storage.before_write()
    return local_shard_of(tensor)


class WeightSource(NamedTuple):
    """The way to get a whole weight again, so that autograd need not hold one."""

    owner: Owner
    counter: Tensor  # has the weight's version
    dtype: torch.dtype
    is_cast: bool  # `dtype` is not the master dtype
    read: Callable[[], Tensor]  # gives a flat tensor that holds the weight
    offset: int = 0  # of the weight in that tensor


def source_of(weight: Any, dtype: torch.dtype) -> WeightSource:
    def read() -> Tensor:
        # The storage is looked up late. As in torch, a saved parameter shows the `.data` that it has in backward.
        return whole(weight._storage, Lifetime.READ, dtype)

    is_cast = dtype != local_shard_of(weight).dtype
    return WeightSource(weight._storage.owner, counter_of(weight), dtype, is_cast, read)


def counter_of(tensor: Tensor) -> Tensor:
    """A tensor that shares the version counter of a sharded one, and holds no values."""
    with torch.inference_mode(False):
        counter = tensor.detach()
    vars(counter).clear()
    return counter


# New sharded tensors.


def from_local_shard(local_shard: Tensor, like: StorageView, device: torch.device | None = None) -> StorageView:
    """A derived tensor that is shaped and sharded like `like`, and by default shows its device."""
    return wrap(like._kind, like._storage.derive(local_shard, device), like)


def shard_like(tensor: Tensor, other: StorageView, device: torch.device | None = None) -> StorageView:
    """A derived copy of `tensor` that is sharded like `other`, and by default on its device."""
    # On the device that `other` shows, the copy is offloaded if `other` is.
    target = local_shard_of(other).device if device in (None, other._storage.device) else device
    return from_local_shard(matching_shard(tensor, other).to(target, copy=True), other, device)


def moved_like(tensor: Tensor, param: Any) -> Tensor:
    """`tensor` on the parameter's device. A local shard that has to move goes where the parameter's is."""
    if tensor.device != param.device and isinstance(param, StorageView) and is_sharded_like(tensor, param):
        return shard_like(tensor, param)
    return tensor.to(param.device)


def wrap(kind: type[StorageView], storage: ShardedStorage, like: Tensor) -> StorageView:
    """A tensor that shows all of the storage, with the shape and strides of `like`."""
    return _view(kind, storage, _denseness(like), like.shape, strides=like.stride(), dtype=storage.local_shard.dtype)


def view_of(base: StorageView, like: Tensor) -> StorageView:
    """A view of the storage of `base`, with the shape, strides, offset and dtype of `like`."""
    storage, offset = base._storage, like.storage_offset()
    shows_all = not offset and like.numel() == storage.spec.numel and like.dtype == storage.local_shard.dtype
    dense = shows_all and _denseness(like)
    return _view(base._kind, storage, dense, like.shape, strides=like.stride(), storage_offset=offset, dtype=like.dtype)


# Geometry.


def shaped(values: Tensor, like: StorageView) -> Tensor:
    """What `like` shows of its storage's flattened `values`."""
    if like.dtype != local_shard_of(like).dtype:
        values = values.view(like.dtype)
    return values.as_strided(like.shape, like.stride(), int(values.storage_offset()) + int(like.storage_offset()))


def in_memory_order(tensor: Tensor, like: Tensor) -> Tensor:
    """`tensor` with its dimensions in the order in which those of `like` lie in memory, as under channels_last."""
    return tensor if like.is_contiguous() else tensor.permute(memory_order(like.shape, like.stride()) or ())


def _denseness(like: Tensor) -> bool | tuple[Any, ...]:
    if like.is_contiguous():
        return True
    order = memory_order(like.shape, like.stride())
    return order is not None and (like.shape, order)


def _view(kind: type[StorageView], storage: ShardedStorage, dense: Any, shape: Sequence[int], **more: Any) -> Any:
    tensor = wrapper_tensor(kind, shape, device=storage.device, **more)
    tensor._storage = storage
    tensor._dense = dense
    return tensor
