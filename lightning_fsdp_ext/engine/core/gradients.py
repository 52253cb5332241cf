"""A flat buffer's gradients: this rank's whole ones until they are reduced, and its shard of their average."""

import enum
from collections.abc import Iterator

import torch
from torch import Tensor

from ..compat.torch_private import alias, foreach_copy_, foreach_zero_
from ..tensor.local_shards import is_sharded, local_shard_of, make_rank_local, matching_shard
from ..tensor.owner import GRADIENT_OF, Owner
from ..tensor.sharded import GradientTensor
from .flat import FlatBuffer, Slot, dense
from .gradient_sync import GradientSync
from .offload import ShardMemory


class Holder(enum.IntEnum):
    """Where a parameter's `.grad` is, between backwards."""

    NOWHERE = 0
    SHARDS = 1  # a piece on each rank
    THIS_RANK = 2  # whole, and not averaged yet


class Gradients:
    def __init__(self, flat: FlatBuffer, memory: ShardMemory, sync: GradientSync) -> None:
        mesh = memory.mesh
        self.flat = flat
        # The narrowest in which they can travel.
        self.low_dtype = min(flat.dtypes.reduce, flat.dtypes.compute, key=lambda dtype: dtype.itemsize)
        self.unreduced: dict[Slot, Tensor] = {}  # whole, and this rank's own
        self.shard: Tensor | None = None  # None while there is nothing to keep
        self._slots, self._layout, self._dtypes = flat.slots, flat.layout, flat.dtypes
        self._memory = memory
        self._summed: set[Slot] = set()  # held in memory of our own, and not in autograd's tensor
        self._touched: set[Slot] = set()
        self._published: set[Slot] = set()  # those whose `.grad` the latest backward left in the shard
        self._nothing = torch.empty(0, dtype=flat.dtypes.gradient, device=mesh.device)
        self.owners = [Owner(GRADIENT_OF + slot.name, sync=sync) for slot in flat.slots]
        pairs = zip(flat.slots, self.owners, strict=True)
        self._shown = [GradientTensor(self._nothing, slot.spec, mesh, slot.param, each) for slot, each in pairs]
        parts = [spec.in_shard(mesh.shard_group.rank) for spec in flat.layout.specs]
        self._pieces = [((part.stop - part.start,), (1,), part.start) for part in parts]
        *gaps, tail = flat.layout.gaps()
        padding = [index for gap in gaps for index in gap]
        self._padding = torch.tensor(padding, dtype=torch.int64, device=mesh.device) if padding else None
        self._tail = tail

    # Before the reduce.

    def add(self, slot: Slot, grad: Tensor, for_long: bool) -> None:
        """Keep autograd's tensor as it is, unless it is to be held `for_long` or there is another to add it to."""
        grad, earlier = dense(slot, grad), self.unreduced.get(slot)
        if earlier is None and not for_long:
            self.unreduced[slot] = grad
        elif slot in self._summed:
            self.unreduced[slot].add_(grad)
        else:
            self.unreduced[slot] = _sum(grad, earlier, self._dtypes.reduce)
            self._summed.add(slot)
        self._touched.add(slot)

    def fit(self, dtype: torch.dtype) -> bool:
        """Whether what is held can travel in `dtype` and lose nothing that the sum would have kept."""
        narrow = dtype.itemsize < self._dtypes.reduce.itemsize
        return not narrow or all(grad.dtype == dtype for grad in self.unreduced.values())

    def take_as_buffer(self, dtype: torch.dtype) -> Tensor | None:
        """What is held, if it is a flat buffer in `dtype` already, as a large embedding's gradient is."""
        grad = self.unreduced.get(self._slots[0])
        if grad is None or (grad.dtype, grad.numel()) != (dtype, self._layout.size):
            return None
        if grad.stride() != self._slots[0].geometry[1] or grad.storage_offset():  # an offset might not be aligned
            return None
        self._forget()
        return grad.as_strided((grad.numel(),), (1,))

    def drain_into(self, buffer: Tensor) -> None:
        """Fill a flat buffer with what is held, or with zeros if that does not fit its dtype."""
        held = self.unreduced
        if not (held and self.fit(buffer.dtype)):
            buffer.zero_()
            return
        foreach_copy_([alias(buffer, *slot.geometry) for slot in held], list(held.values()))
        if len(held) < len(self._slots):
            foreach_zero_([alias(buffer, *slot.geometry) for slot in self._slots if slot not in held])
        if self._padding is not None:
            buffer.index_fill_(0, self._padding, 0)
        if self._tail:
            buffer[self._tail.start :].zero_()
        self._forget()

    # After it.

    def claim(self) -> tuple[Tensor, bool]:
        """The shard for a reduce to store in, and whether it is new, so that there is nothing to add to."""
        if self.shard is not None:
            return self.shard, False
        self.shard = shard = self._memory.new_shard(self.flat, self._dtypes.gradient)
        for shown, geometry in zip(self._shown, self._pieces, strict=True):
            shown.show(alias(shard, *geometry))
        return shard, True

    def present(self) -> list[bool]:
        """Which parameters have a gradient on this rank."""
        return [slot in self._touched or slot.param.grad is not None for slot in self._slots]

    def publish(self, present: Iterator[int]) -> None:
        """Give a `.grad` to the parameters that have a gradient on any rank. Takes one flag for each."""
        for slot, shown, anywhere in zip(self._slots, self._shown, present, strict=False):
            if anywhere:
                if self.shard is None:
                    self.claim()[0].zero_()
                if slot.param.grad is None:
                    slot.param.grad = shown.tensor
                self._published.add(slot)

    def show_own(self) -> None:
        """Make what is held the parameters' `.grad`. The next `open` takes it back."""
        for slot, grad in self.unreduced.items():
            slot.param.grad = grad
        self._forget()

    # What the user does to them.

    @property
    def are_cleared(self) -> bool:
        return all(slot.param.grad is None for slot in self._slots)

    def holder(self, slot: Slot) -> Holder:
        grad = slot.param.grad
        return Holder.NOWHERE if grad is None else Holder.SHARDS if is_sharded(grad) else Holder.THIS_RANK

    def replaced(self) -> Slot | None:
        """A parameter whose `.grad` is no longer the one that backward gave it."""
        pairs = zip(self._slots, self._shown, strict=True)
        return next((s for s, shown in pairs if s in self._published and s.param.grad is not shown.tensor), None)

    def make_own(self, slot: Slot) -> None:
        """If `.grad` is sharded, make it whole on this rank alone. The other ranks serve that gather."""
        if is_sharded(slot.param.grad):
            make_rank_local(slot.param.grad)
            self._published.discard(slot)

    def open(self) -> None:
        """Take up the gradients as the user left them. All ranks are here, and no reduce is in flight."""
        self._touched.clear()
        self._published.clear()
        own = {slot: slot.param.grad for slot in self._slots if self.holder(slot) is Holder.THIS_RANK}
        for slot in own:
            slot.param.grad = None
        if self.are_cleared:
            self._free()
        else:
            self._open_shard()
        for slot, grad in own.items():  # they are averaged along with this backward's
            self.unreduced[slot] = dense(slot, grad).detach()  # type: ignore[arg-type]
            self._summed.add(slot)
            self._touched.add(slot)

    def _open_shard(self) -> None:
        for slot, shown in zip(self._slots, self._shown, strict=True):
            grad = slot.param.grad
            if grad is shown.tensor:
                continue
            self.unreduced.pop(slot, None)
            self._summed.discard(slot)
            if self.shard is None:
                self.claim()[0].zero_()
            shown.disown_if_kept()
            if grad is None:
                local_shard_of(shown.tensor).zero_()
            else:
                local_shard_of(shown.tensor).copy_(matching_shard(grad, shown.tensor))
                slot.param.grad = shown.tensor

    def drop(self) -> None:
        """Set them to None, and free their memory."""
        for slot in self._slots:
            slot.param.grad = None
        self._touched.clear()
        self._free()

    def drop_shard(self) -> None:
        """Each `.grad` has moved to other memory, and no backward will come here again."""
        self._forget()
        self.shard = self._padding = None
        for slot, shown in zip(self._slots, self._shown, strict=True):
            if slot.param.grad is not shown.tensor:
                shown.disown_if_kept()
                shown.show(self._nothing)

    def _forget(self) -> None:
        self.unreduced = {}
        self._summed.clear()

    def _free(self) -> None:
        self._forget()
        if self.shard is not None:
            self.shard = None
            for shown in self._shown:
                shown.disown_if_kept()
                shown.show(self._nothing)


def _sum(grad: Tensor, earlier: Tensor | None, dtype: torch.dtype) -> Tensor:
    """A new tensor in `dtype`. Autograd may have given the same tensor to others, so it is never written."""
    if earlier is not None and torch.promote_types(earlier.dtype, grad.dtype) == dtype:
        return earlier + grad
    total = grad.to(dtype, copy=True)
    return total if earlier is None else total.add_(earlier)
