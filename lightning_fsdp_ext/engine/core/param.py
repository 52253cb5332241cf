"""Moves parameters into a shard."""

import torch
from torch import Tensor

from ..comm.mesh import Mesh
from ..tensor.contents import swap_contents
from ..tensor.local_shards import local_shard_of, matching_shard, moved_like
from ..tensor.owner import Owner
from ..tensor.sharded import ShardedTensor, keep_aliases, new_sharded
from .flat import Slot


def take_over(slot: Slot, shard: Tensor, mesh: Mesh, is_common: bool) -> Owner:
    """The parameter becomes a sharded tensor over its part of `shard`, and starts from rank zero's values."""
    param = values = slot.param
    owner, like = Owner(slot.name, id(param)), torch.empty_strided(*slot.geometry[:2], device="meta")
    sharded = new_sharded(shard.data[slot.spec.in_shard(mesh.shard_group.rank)], slot.spec, mesh, like, owner)
    if param.device.type == "meta":  # zeros that take no memory. Its initialiser runs later
        values = torch.zeros(1, dtype=param.dtype).expand(param.shape)
    if not (is_common or isinstance(param, ShardedTensor)):
        values = values.detach().to(mesh.device, memory_format=torch.contiguous_format, copy=True)
        mesh.world_group.broadcast([values])
    local_shard_of(sharded).copy_(matching_shard(values, sharded))
    grad = param.grad
    if param.device == mesh.device:  # a move to another device ends an alias under DDP too
        keep_aliases(param, sharded)
    swap_contents(param, sharded)
    param.grad_dtype = None  # type: ignore[attr-defined]  # whole gradients and stored ones may differ in dtype
    # A parameter that was resized through `.data` still has the gradient of its old shape.
    if grad is not None and grad.shape == param.shape:
        param.grad = moved_like(grad, param)
    return owner
