"""A flat buffer's weights: this rank's shard of the masters, and the whole while it is gathered."""

import copy

import torch
from torch import Tensor

from ..tensor.lazy import is_common
from ..tensor.pieces import own_piece, piece_of
from ..tensor.sharded import ShardedTensor, new_sharded, swap_contents
from ..tensor.storage import Origin
from .flat import FlatBuffer, Slot
from .memory import ShardMemory


class Weights:
    def __init__(self, flat: FlatBuffer, memory: ShardMemory) -> None:
        """Takes the parameters over: they become sharded tensors that start from rank zero's values."""
        self.flat = flat
        self.dtype = flat.dtypes.compute
        self.buffer: Tensor | None = None
        self._mesh = memory.mesh
        self.shard = memory.new_shard(flat.layout.shard_size, flat.dtypes.master).zero_()
        self.origins = {slot: self._take_over(slot) for slot in flat.slots}

    def gathered_as(self, dtype: torch.dtype) -> "Weights":
        """The same shard, with a buffer of its own in another dtype."""
        other = copy.copy(self)
        other.dtype = dtype
        return other

    def differs_from_shard(self, slot: Slot) -> bool:
        """Whether this rank's piece of a gathered weight was overwritten. It waits for the device."""
        assert self.buffer is not None
        rank = self._mesh.shards.rank
        gathered = self.buffer[slot.cut.offset :][slot.cut.span(rank)]
        master = self.shard[slot.cut.in_shard(rank)].to(gathered)
        return not torch.equal(gathered.view(torch.uint8), master.view(torch.uint8))

    def _take_over(self, slot: Slot) -> Origin:
        param, mesh = slot.param, self._mesh
        origin = Origin(slot.name, is_gradient=False, anchor=id(param))
        sharded = new_sharded(self.shard.data[slot.cut.in_shard(mesh.shards.rank)], slot.cut, mesh, param.shape, origin)
        values = param
        if not (isinstance(param, ShardedTensor) or is_common(param)):
            values = param.detach().to(mesh.device, memory_format=torch.contiguous_format, copy=True)
            mesh.everyone.broadcast([values])
        own_piece(sharded).copy_(piece_of(values, sharded))
        grad = param.grad
        swap_contents(param, sharded)
        param.grad_dtype = None  # type: ignore[attr-defined]  # whole gradients and stored ones may differ in dtype
        # A parameter that was resized through `.data` still has the gradient of its old shape.
        param.grad = grad.to(mesh.device) if grad is not None and grad.shape == param.shape else None
        return origin
