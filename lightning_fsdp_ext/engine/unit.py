"""Sharded flat buffers, and the units that they form: gather, release, reduce."""

import bisect
import sys
from collections.abc import Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor
from torch.profiler import record_function

from .flat import Dtypes, Flat, Slot, dense
from .lazy import is_common
from .pool import alias
from .store import Home, Store
from .tensor import ShardedTensor, exchange, piece_of, wrap
from .world import Mesh


class ShardedFlat(Flat):
    """Parameters of which this rank keeps an equal slice, and the same slice of their gradients."""

    def __init__(self, name: str, params: dict[str, Tensor], dtypes: Dtypes, mesh: Mesh, offload: bool) -> None:
        """Takes the parameters over: they become sharded tensors that start from rank zero's values."""
        super().__init__(name, params, dtypes, mesh, mesh.shards.size)
        self.gather_request = mesh.world.schedule.offer(self._gather, f"the gather of {name}")
        self._offload = offload
        self.shard = self._new_shard(dtypes.master).zero_()
        self.buffer: Tensor | None = None  # the whole weights, while they are gathered
        self._gather_ticket = self._reduce_ticket = 0
        self._offsets = [slot.cut.offset for slot in self.slots]
        *gaps, self._tail = self.layout.gaps()
        self._padding = torch.tensor([index for gap in gaps for index in gap], dtype=torch.int64, device=mesh.device)
        self._gradient_shard: Tensor | None = None
        self._blank = True  # the gradient shard holds nothing worth keeping
        self._held: Tensor | None = None  # this rank's whole gradients, until they are reduced
        self._filled: set[Slot] = set()  # the parts of `_held` that hold something
        self._touched: set[Slot] = set()
        weights = {slot: self._take_over(slot) for slot in self.slots}
        self._gradients = {slot: _Gradient(slot, dtypes.gradient, mesh) for slot in self.slots}
        self.homes = {slot: (weights[slot], self._gradients[slot].home) for slot in self.slots}

    def slot_at(self, offset: int) -> Slot:
        return self.slots[bisect.bisect(self._offsets, offset) - 1]

    def wait_for_gather(self) -> None:
        if self._gather_ticket:
            with _named("wait for gather", self.name):
                self.mesh.shards.wait(self._gather_ticket)
            self._gather_ticket = 0

    def wait_for_reduce(self) -> None:
        with _named("wait for reduce", self.name):
            self.mesh.shards.wait(self._reduce_ticket)

    def drop_gradients(self) -> None:
        """Set them to None, and free their memory."""
        for slot, gradient in self._gradients.items():
            slot.param.grad = None
            gradient.disown_if_kept()
        self._free_gradient_memory()
        self._touched.clear()
        self.unreduced = self.unaveraged = False

    def make_room(self) -> int:
        """Free the gradient shard until the next reduce, if it is blank. Returns the device's bytes that this saves."""
        if self._gradient_shard is None or not self._blank or self._offload:
            return 0
        nbytes = self._gradient_shard.nbytes
        self._free_gradient_memory()
        return nbytes

    def release(self) -> None:
        if self.buffer is not None:
            self.wait_for_gather()
            self.mesh.pool.give(self.buffer)
            self.buffer = None

    def differs_from_shard(self, slot: Slot) -> bool:
        """Whether this rank's piece of a gathered weight was overwritten. It waits for the device."""
        assert self.buffer is not None
        place = slot.cut.place(self.mesh.shards.rank)
        gathered = self.buffer[slot.cut.offset :][slot.cut.span(self.mesh.shards.rank)]
        return not torch.equal(gathered.view(torch.uint8), self.shard[place].to(gathered).view(torch.uint8))

    def add(self, slots: list[Slot], grads: list[Tensor]) -> None:
        """Add this rank's whole gradients to what it holds."""
        if self._held is None:
            self._held = self.mesh.pool.take(self.layout.size, self.dtypes.reduce)
        views = [alias(self._held, *slot.geometry) for slot in slots]
        grads = list(map(dense, slots, grads))
        if self._filled.isdisjoint(slots):
            torch._foreach_copy_(views, grads)
        else:
            for slot, view, grad in zip(slots, views, grads, strict=True):
                (view.add_ if slot in self._filled else view.copy_)(grad)
        self._filled.update(slots)
        self._touched.update(slots)
        self.holding = True

    def open(self) -> None:
        self._touched.clear()
        grads = {slot: slot.param.grad for slot in self.slots if slot.param.grad is not self._gradients[slot].tensor}
        if not grads:
            return
        self.wait_for_reduce()
        self._filled.difference_update(grads)
        self.holding = bool(self._filled)
        for slot in grads:
            self._gradients[slot].disown_if_kept()
        if len(grads) == len(self.slots) and all(grad is None for grad in grads.values()):
            self._blank = True
            return
        self._fill_blank()
        for slot, grad in grads.items():
            own = self._gradients[slot].tensor
            if grad is None:
                own._store.piece.zero_()
            else:
                own._store.piece.copy_(piece_of(grad, own._store))
                slot.param.grad = own

    def present(self) -> list[bool]:
        return [slot in self._touched or slot.param.grad is not None for slot in self.slots]

    def publish(self, present: Sequence[int]) -> None:
        if any(present):
            self._fill_blank()
        for slot, anywhere in zip(self.slots, present, strict=True):
            if anywhere and slot.param.grad is None:
                slot.param.grad = self._gradients[slot].tensor

    def average(self) -> None:
        if self.mesh.replicas and not self._blank:
            shard = self._gradient_memory()
            staged = shard.to(self.mesh.device, copy=self._offload)
            ticket = self.mesh.replicas.average(staged)
            if self._offload:
                self.mesh.replicas.wait(ticket)
                shard.copy_(staged)

    def _new_shard(self, dtype: torch.dtype) -> Tensor:
        """Copies to and from an offloaded shard all block, so the host never touches one that is in flight."""
        device = torch.device("cpu") if self._offload else self.mesh.device
        return torch.empty(self.layout.shard_size, dtype=dtype, device=device, pin_memory=device != self.mesh.device)

    def _take_over(self, slot: Slot) -> Home:
        param, mesh = slot.param, self.mesh
        store = Store(self.shard.data[slot.cut.place(mesh.shards.rank)], slot.cut, mesh, mesh.device)
        values = param
        if not (isinstance(param, ShardedTensor) or is_common(param)):
            values = param.detach().to(mesh.device, memory_format=torch.contiguous_format, copy=True)
            mesh.everyone.broadcast([values])
        store.piece.copy_(piece_of(values, store))
        home = Home(slot.name, is_gradient=False, anchor=id(param))
        store.settle_in(home)
        grad = param.grad
        exchange(param, wrap(store, param.shape))
        param.grad_dtype = None  # type: ignore[attr-defined]  # whole gradients and stored ones may differ in dtype
        # A parameter that was resized through `.data` still has the gradient of its old shape.
        param.grad = grad.to(mesh.device) if grad is not None and grad.shape == param.shape else None
        return home

    def _gather(self, wanted: bool) -> None:
        buffer = self.mesh.pool.take(self.layout.size, self.dtypes.compute)
        with _named("gather", self.name):
            ticket = self.mesh.shards.gather(buffer, self.shard)
        if wanted:
            self.buffer, self._gather_ticket = buffer, ticket
        else:
            self.mesh.shards.wait(ticket)
            self.mesh.pool.give(buffer)

    def _reduce(self, wanted: bool) -> None:
        """A rank that only serves still gives what it holds, so that the flat is usually reduced once."""
        pool, size = self.mesh.pool, self.layout.size
        held = pool.take(size, self.dtypes.reduce) if self._held is None else self._held
        held.index_fill_(0, self._padding, 0)
        held[self._tail.start :].zero_()
        for slot in self.slots:
            if slot not in self._filled:
                held.as_strided(*slot.geometry).zero_()
        self._held, self.holding = None, False
        self._filled.clear()

        shard, blank = self._gradient_memory(), self._blank
        direct = blank and shard.dtype == held.dtype and not self._offload
        mean = shard if direct else pool.take(shard.numel(), held.dtype)
        self._blank = False

        def store() -> None:
            pool.give(held)
            if not direct:
                shard.copy_(mean) if blank else shard.add_(mean.to(shard.device))
                pool.give(mean)

        with _named("reduce", self.name):
            self._reduce_ticket = self.mesh.shards.reduce(mean, held, store)
        if not wanted:  # a rank that serves many reduces must not pile up buffers
            self.mesh.shards.wait(self._reduce_ticket - 1)

    def _gradient_memory(self) -> Tensor:
        """Allocated on first use, so frozen parameters have none."""
        if self._gradient_shard is None:
            with torch.inference_mode(False):
                self._gradient_shard = self._new_shard(self.dtypes.gradient)
                for slot, gradient in self._gradients.items():
                    gradient.tensor._store.piece = self._gradient_shard.data[slot.cut.place(self.mesh.shards.rank)]
        return self._gradient_shard

    def _free_gradient_memory(self) -> None:
        nothing = self.shard.new_empty(0, dtype=self.dtypes.gradient)
        for gradient in self._gradients.values():
            gradient.tensor._store.piece = nothing
        self._gradient_shard, self._blank = None, True

    def _fill_blank(self) -> None:
        if self._blank:
            self._gradient_memory().zero_()
            self._blank = False


class _Gradient:
    """The tensor that a parameter shows as `.grad`, reused from step to step."""

    def __init__(self, slot: Slot, dtype: torch.dtype, mesh: Mesh) -> None:
        self.tensor = wrap(Store(torch.empty(0, dtype=dtype, device=mesh.device), slot.cut, mesh), slot.param.shape)
        self.home = Home(f"the gradient of {slot.name}", is_gradient=True, anchor=id(self.tensor))
        self.tensor._store.settle_in(self.home)

    def disown_if_kept(self) -> None:
        """A gradient that the user kept past `zero_grad()` keeps its values, as it does in torch."""
        # Two references each: the attribute, and the argument of the call.
        if sys.getrefcount(self.tensor) > 2 or sys.getrefcount(self.tensor._store) > 2:
            old = self.tensor._store
            new = old.beside(old.piece)
            old.hand_over(new)
            self.tensor = wrap(new, self.tensor.shape)
            self.home.anchor = id(self.tensor)


@dataclass(eq=False)
class Unit:
    """Flat buffers that are gathered together."""

    name: str
    flats: list[ShardedFlat] = field(default_factory=list)
    running: int = 0  # calls in progress that use its weights

    @property
    def gathered_bytes(self) -> int:
        return sum(flat.layout.size * flat.dtypes.compute.itemsize for flat in self.flats)


def _named(action: str, unit: str) -> AbstractContextManager[Any]:
    """A range in the profiler's trace, if the profiler is on."""
    return record_function(f"fsdp_ext: {action} {unit}") if torch.autograd._profiler_enabled() else nullcontext()
