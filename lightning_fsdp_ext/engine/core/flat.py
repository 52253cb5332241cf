"""Flat buffers: parameters of one dtype, end to end, so that one collective moves them all. Users never see one.

With two ranks, a flat buffer of the parameters a, b and c has these tensors:

                      | a a a a a . | b b b b b b b b b . | c c c . . |     (dots are padding)
    shard             | rank 0's              | rank 1's              |     master dtype, always there
    buffer            | all of it                                     |     compute dtype, while it is gathered
    unreduced         | a a a a a |   | b b b b b b b b b |   | c c c |     this rank's gradients, until their reduce
    gradient_shard    | rank 0's              | rank 1's              |     their average, until `zero_grad()`

A parameter and its `.grad` are sharded tensors over slices of `shard` and `gradient_shard`.

Resharding only drops the reference to `buffer`, and never frees it by force. So a weight that escapes its forward, as
an output or on a ctx, stays valid.
"""

import bisect
import copy
import enum
import weakref
from collections.abc import Iterator
from functools import partial
from itertools import compress
from operator import attrgetter, is_
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor

from ..comm.transport import DONE
from ..compat.torch_private import alias, foreach_copy_, foreach_zero_
from ..layout import ALIGNMENT, Layout
from ..state import Lifecycle
from ..tensor.local_shards import full_tensor, is_sharded, make_rank_local, matching_shard
from .offload import ShardMemory
from .param import Dtypes, Param

if TYPE_CHECKING:
    from .unit import Unit

_requires_grad = attrgetter("tensor.requires_grad")
_grad = attrgetter("tensor.grad")
_dtype = attrgetter("dtype")
_is_none = partial(is_, None)


class Holder(enum.IntEnum):
    """Where a parameter's `.grad` is, between backwards."""

    NOWHERE = 0
    SHARDS = 1  # a local shard on each rank
    THIS_RANK = 2  # whole, and not averaged yet

    @staticmethod
    def of(param: Param) -> "Holder":
        grad = param.tensor.grad
        if grad is None:
            return Holder.NOWHERE
        return Holder.SHARDS if is_sharded(grad) else Holder.THIS_RANK


class Flat:
    """A replicated bucket has one too, for its layout alone. It never calls `allocate`."""

    unit: "Unit"
    shard: Tensor

    def __init__(
        self, tensors: dict[str, Tensor], dtypes: Dtypes, ranks: int, lifecycle: Lifecycle, alignment: int = ALIGNMENT
    ) -> None:
        self.dtypes = dtypes
        self.is_cast = dtypes.compute != dtypes.master
        self.compute_itemsize = dtypes.compute.itemsize
        # The narrowest dtype in which its gradients can be sent. Autograd makes them in the compute dtype.
        self.travel_dtype = min(dtypes.reduce, dtypes.compute, key=lambda dtype: dtype.itemsize)
        self.layout = Layout((tensor.numel() for tensor in tensors.values()), ranks, alignment)
        pairs = zip(tensors.items(), self.layout.specs, strict=True)
        self.params = [Param(name, tensor, spec, dtypes, lifecycle) for (name, tensor), spec in pairs]
        self._offsets = [spec.offset for spec in self.layout.specs]

        self.buffer: Any = None
        self.upload = DONE  # the latest copy from an offloaded shard
        self.old_buffers: list[tuple[weakref.ref[torch.UntypedStorage], int]] = []  # each with its storage offset

        self.unreduced: dict[Param, Tensor] = {}
        self.gradient_shard: Tensor | None = None
        self._summed: set[Param] = set()  # Their unreduced gradient is memory of our own, and not autograd's tensor.
        self._reached: set[Param] = set()  # They have got a gradient in this backward.
        self._published: set[Param] = set()  # The latest backward left their `.grad` in the gradient shard.

    @property
    def is_trainable(self) -> bool:
        return any(map(_requires_grad, self.params))

    def param_at(self, offset: int) -> Param:
        return self.params[bisect.bisect(self._offsets, offset) - 1]

    # Birth and death.

    def allocate(self, for_weights: ShardMemory, for_gradients: ShardMemory) -> None:
        mesh = for_weights.mesh
        self.shard = for_weights.new_shard(self, self.layout.shard_size, self.dtypes.master).zero_()
        self._gradient_memory = for_gradients
        self._no_gradient = torch.empty(0, dtype=self.dtypes.gradient, device=self.shard.device)
        ranges = {param: param.spec.in_shard(mesh.shard_group.rank) for param in self.params}
        # Most local shards are empty where there are many ranks, and those never change.
        self._local_geometries = {
            param: ((each.stop - each.start,), (1,), each.start)
            for param, each in ranges.items()
            if each.start < each.stop
        }
        *gaps, self._tail = self.layout.gaps()
        padding = [index for gap in gaps for index in gap]
        self._padding = torch.tensor(padding, dtype=torch.int64, device=mesh.device) if padding else None

    def make_gradients(self) -> None:
        for param in self.params:
            param.make_gradient(self._no_gradient, self._gradient_memory.mesh)

    def gathered_in(self, dtype: torch.dtype) -> "Flat":
        """A second flat buffer over the same shard, for a tied head. Gradients go to this one."""
        twin = copy.copy(self)
        twin.dtypes = self.dtypes._replace(compute=dtype)
        twin.is_cast = dtype != self.dtypes.master
        twin.compute_itemsize = dtype.itemsize
        twin.old_buffers = []
        return twin

    def free(self) -> None:
        """The parameters and their `.grad`s have moved to other memory, and no step will come here again."""
        for param in self.params:
            if param.tensor.grad is not param.gradient:
                Param.disown_kept_gradients([param])
                param.point_gradient_at(self._no_gradient)
        self.keep_only_shard()
        self.shard = self.shard.new_empty(0)

    def keep_only_shard(self) -> None:
        """That is all that serving a gather needs."""
        self.buffer = None
        self.gradient_shard = None
        self._padding = None
        self._gradient_memory = self._gradient_memory._replace(slabs=None)
        self._forget_unreduced()

    # The gathered buffer.

    def drop_buffer(self) -> None:
        if self.buffer is None:
            return
        memory = weakref.ref(self.buffer.untyped_storage())
        offset = self.buffer.storage_offset()
        self.buffer = None
        if self.old_buffers:
            self.old_buffers = [each for each in self.old_buffers if each[0]() is not None]
        if memory() is not None:
            self.old_buffers.append((memory, offset))

    def escaped_buffers(self) -> list[Tensor]:
        """The dropped buffers that are still alive, because a module has kept a view of a weight from its forward."""
        dtype, buffers = self.dtypes.compute, []
        for reference, offset in self.old_buffers:
            if (memory := reference()) is not None:
                numel = memory.nbytes() // dtype.itemsize - offset
                buffers.append(torch.empty(0, dtype=dtype, device=memory.device).set_(memory, offset, [numel]))  # type: ignore[call-overload]
        return buffers

    # Gradients, before their reduce.

    def add_gradient(self, param: Param, grad: Tensor, for_long: bool) -> None:
        """Keep autograd's tensor as it is, unless it is to be held `for_long` or there is another to add it to."""
        grad = dense(param, grad)
        earlier = self.unreduced.get(param)
        if earlier is None and not for_long:
            self.unreduced[param] = grad
        elif param in self._summed:
            self.unreduced[param].add_(grad)
        else:
            self.unreduced[param] = _sum(grad, earlier, self.dtypes.reduce)
            self._summed.add(param)
        self._reached.add(param)

    def can_travel_in(self, dtype: torch.dtype) -> bool:
        """Whether the unreduced gradients would lose nothing in `dtype` that the sum over the ranks would keep."""
        if dtype.itemsize >= self.dtypes.reduce.itemsize:
            return True
        return {dtype}.issuperset(map(_dtype, self.unreduced.values()))

    def take_gradient_as_buffer(self, dtype: torch.dtype) -> Tensor | None:
        """The unreduced gradient itself, if it is a full flat buffer in `dtype` already, as a large embedding's is."""
        first = self.params[0]
        grad = self.unreduced.get(first)
        if grad is None or grad.dtype != dtype or grad.numel() != self.layout.size:
            return None
        _, strides, _ = first.geometry
        if grad.stride() != strides or grad.storage_offset():  # An offset might not be aligned.
            return None
        self._forget_unreduced()
        return grad.as_strided((grad.numel(),), (1,))

    def move_gradients_into(self, buffer: Tensor) -> None:
        """Fill a whole flat buffer with the unreduced gradients, or with zeros if they cannot travel in its dtype."""
        held = self.unreduced
        if not (held and self.can_travel_in(buffer.dtype)):
            buffer.zero_()
            return
        foreach_copy_([alias(buffer, *param.geometry) for param in held], list(held.values()))
        if len(held) < len(self.params):
            foreach_zero_([alias(buffer, *param.geometry) for param in self.params if param not in held])
        if self._padding is not None:
            buffer.index_fill_(0, self._padding, 0)
        if self._tail:
            buffer[self._tail.start :].zero_()
        self._forget_unreduced()

    def _forget_unreduced(self) -> None:
        self.unreduced = {}
        self._summed.clear()

    # Gradients, after their reduce.

    def claim_gradient_shard(self) -> tuple[Tensor, bool]:
        """The shard for a reduce to store in, and whether it is new, so that there is nothing to add to."""
        if self.gradient_shard is not None:
            return self.gradient_shard, False
        shard = self._gradient_memory.new_shard(self, self.layout.shard_size, self.dtypes.gradient)
        self.gradient_shard = shard
        for param, geometry in self._local_geometries.items():
            param.point_gradient_at(alias(shard, *geometry))
        return shard, True

    def note_reached(self, params: list[Param]) -> None:
        """They have got a gradient in this backward, which went straight to the gradient shard."""
        self._reached.update(params)

    def have_gradients(self) -> list[bool]:
        """For each parameter, whether it has a gradient on this rank."""
        if len(self._reached) == len(self.params):
            return [True] * len(self.params)
        return [param in self._reached or param.tensor.grad is not None for param in self.params]

    def publish(self, have_gradients: Iterator[int]) -> None:
        """Give a `.grad` to the parameters that have a gradient on any rank. Takes one flag for each."""
        params = list(compress(self.params, have_gradients))
        if params:
            self._ensure_gradient_shard()
        for param in params:
            if param.tensor.grad is None:
                param.tensor.grad = param.gradient
        self._published.update(params)

    def publish_unreduced(self) -> None:
        """Make this rank's own gradients the parameters' `.grad`. The next `start_backward` takes them back."""
        for param, grad in self.unreduced.items():
            param.tensor.grad = grad
        self._forget_unreduced()

    def _ensure_gradient_shard(self) -> None:
        if self.gradient_shard is None:
            shard, _ = self.claim_gradient_shard()
            shard.zero_()

    # What the user does to gradients between backwards. No hook sees `p.grad = ...`, so we look.

    @property
    def are_gradients_cleared(self) -> bool:
        return all(map(_is_none, map(_grad, self.params)))

    def replaced_gradients(self) -> list[Param]:
        """The parameters whose `.grad` is no longer the one that backward gave them."""
        return [each for each in self.params if each in self._published and each.tensor.grad is not each.gradient]

    def make_gradient_rank_local(self, param: Param) -> None:
        """If `.grad` is sharded, make it whole on this rank alone. The other ranks serve that gather."""
        if is_sharded(param.tensor.grad):
            make_rank_local(param.tensor.grad)
            self._published.discard(param)

    def start_backward(self, is_cleared: bool) -> None:
        """Take up the gradients as the user left them. All ranks are here, and no reduce is in flight."""
        self._reached.clear()
        self._published.clear()
        if is_cleared:
            self._free_gradient_shard()
            return
        rank_local: dict[Param, Any] = {p: p.tensor.grad for p in self.params if Holder.of(p) is Holder.THIS_RANK}
        for param in rank_local:
            param.tensor.grad = None
        if self.are_gradients_cleared:
            self._free_gradient_shard()
        else:
            for param in self.params:
                if param.tensor.grad is not param.gradient:
                    self._take_up_sharded(param)
        for param, grad in rank_local.items():  # As under DDP, they are averaged along with this backward's.
            self.unreduced[param] = dense(param, grad).detach()
            self._summed.add(param)
            self._reached.add(param)

    def clear_gradients(self) -> None:
        """Set them to None, and free their memory."""
        for param in self.params:
            param.tensor.grad = None
        self._reached.clear()
        self._free_gradient_shard()

    def _take_up_sharded(self, param: Param) -> None:
        """Its `.grad` is None or another sharded tensor, while a neighbour's keeps the gradient shard alive."""
        grad = param.tensor.grad
        self.unreduced.pop(param, None)
        self._summed.discard(param)
        self._ensure_gradient_shard()
        Param.disown_kept_gradients([param])
        if grad is None:
            param.gradient_shard().zero_()
        else:
            param.gradient_shard().copy_(matching_shard(grad, param.gradient))
            param.tensor.grad = param.gradient

    def _free_gradient_shard(self) -> None:
        self._forget_unreduced()
        if self.gradient_shard is not None:
            self.gradient_shard = None
            Param.disown_kept_gradients(self.params)
            for param in self._local_geometries:
                param.point_gradient_at(self._no_gradient)


Weights = dict[Param, Flat]  # the weights of a call, each with the flat buffer from which the call reads it


def dense(param: Param, grad: Tensor) -> Tensor:
    """The gradient as a plain tensor, outside autograd."""
    if grad.layout is not torch.strided:
        raise RuntimeError(f"{param.name} got a sparse gradient, which cannot be sharded. Use sparse=False.")
    return full_tensor(grad) if grad.requires_grad or type(grad) is not Tensor else grad


def _sum(grad: Tensor, earlier: Tensor | None, dtype: torch.dtype) -> Tensor:
    """A new tensor in `dtype`. Autograd may have given the same tensor to others, so neither is written."""
    if earlier is not None and torch.promote_types(earlier.dtype, grad.dtype) == dtype:
        return earlier + grad
    total = grad.to(dtype, copy=True)
    return total if earlier is None else total.add_(earlier)
