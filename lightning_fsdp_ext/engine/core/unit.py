"""Units: flat buffers that are gathered in one collective, and reduced in one, whatever their dtypes.

A block under bf16-mixed with LoRA has, say, three flat buffers: frozen bf16 matrices, frozen fp32 norms and trainable
adapters. `Packing` lays them out in one row of bytes for each rank. A request's variant has one bit for each flat
buffer that takes part, so ranks agree on the contents of a collective just as they agree on its place in the order.

[Note: the dtype of a reduce]
A reduce-scatter sums in the one dtype that it carries, so summing in fp32 means sending fp32. An all-to-all carries any
bytes and leaves the sum to each rank. So where autograd made the gradients in bf16, they travel in bf16 by all-to-all
and are still summed in fp32: DDP's numbers, for half the bytes. `_plan_reduce` chooses the collective and its dtypes.
The lowest bit of a reduce's variant says that all gradients can travel in their narrow dtype. A rank whose gradients
cannot, because it has summed two in fp32, serves that request with zeros and then asks for the wide one.
"""

from collections.abc import Sequence
from functools import partial, reduce
from itertools import chain
from typing import NamedTuple

import torch
from torch import Tensor

from ..comm.copier import Transfer
from ..comm.requests import Request
from ..comm.transport import DONE, named
from ..compat.torch_private import alias
from .bucket import Bucket
from .flat import Flat
from .offload import ShardMemory
from .packing import Packing
from .param import Param

_NARROW = 1  # the bit in a reduce's variant
_MOST_BYTES = 15 / 16  # An all-to-all's sum is one more pass over the bytes, so it must save at least a sixteenth.


class _GatherPlan(NamedTuple):
    flats: list[Flat]
    packing: Packing
    parts: list[Tensor]  # of this rank's shards, in the order of its row
    shard_as_row: Tensor | None  # the one shard, if it can be sent as it is


class _ReducePlan(NamedTuple):
    flats: list[Flat]
    packing: Packing
    is_all_to_all: bool


class Unit(Bucket):
    # An ordinary step computes on the shards of such a unit. So no hook gathers it, and it is never prefetched or kept.
    is_on_demand = False

    def __init__(self, name: str, flats: list[Flat], memory: ShardMemory, allows_all_to_all: bool) -> None:
        """`allows_all_to_all` says whether that collective suits the network between the shards."""
        mesh = memory.mesh
        super().__init__(name, flats, mesh)
        for flat in flats:
            flat.unit = self
        self._memory = memory._replace(slabs=None)
        self._bits = {flat: 2 << index for index, flat in enumerate(flats)}
        self._all_bits = sum(self._bits.values())

        self.gathered_bytes = sum(flat.layout.size * flat.dtypes.compute.itemsize for flat in flats)
        self.running_calls = 0  # A unit is never resharded while a call uses it.
        self.absent = self._all_bits  # the flat buffers that are neither gathered nor on their way
        self._gather = mesh.registry.register(self._launch_gather, f"the gather of {name}")
        self._gather_plans: dict[int, _GatherPlan] = {}  # by variant
        self._gathering = DONE
        self._arriving: tuple[_GatherPlan, Tensor] | None = None  # with the rows that the all-gather fills

        self._average = mesh.registry.register(self._launch_average, f"the average of {name}")
        self._reduce_plans: dict[int, _ReducePlan] = {}  # by variant
        self._allows_all_to_all = allows_all_to_all
        self._trainable = 0  # the bits of the flat buffers that are trainable on any rank in this backward
        self._ever_trainable = 0
        self._replicas_differ = False

    def retire(self, keep_serving: bool) -> None:
        """Its model is gone on this rank. With `keep_serving`, the other ranks may still run theirs."""
        can_serve = keep_serving and self.mesh.world_group.size > 1 and self.mesh.groups.are_open
        self.mesh.registry.retire(self._gather, self._launch_gather if can_serve else None)
        self._arriving = None
        self.params = []
        for flat in self.flats:
            flat.keep_only_shard()
            del flat.unit  # It would be a cycle.

    def forget_shards(self) -> None:
        """Its flat buffers have been freed, so it will never be gathered again."""
        self._gather_plans.clear()
        self._arriving = None
        self.absent = self._all_bits

    def _chosen(self, variant: int) -> list[Flat]:
        return [flat for flat, bit in self._bits.items() if bit & variant]

    # Gathering.

    @property
    def present_bytes(self) -> int:
        if not self.absent and self._arriving is None:
            return self.gathered_bytes
        return sum(flat.buffer.nbytes for flat in self.flats if flat.buffer is not None)

    @property
    def allocated_bytes(self) -> int:
        """Those that are present, and those on their way."""
        if self._arriving is None:
            return self.present_bytes
        _, rows = self._arriving
        return self.present_bytes + rows.nbytes

    def gather_request(self) -> Request | None:
        """What to ask the schedule for, if any flat buffer is absent. The frozen ones may be there already."""
        return Request(self._gather, self.absent) if self.absent else None

    def wait_for_gather(self) -> None:
        if self._arriving is None:
            return
        plan, rows = self._arriving
        with named("wait for gather", self.name), self.mesh.backend.on_engine_stream():
            self._gathering.wait()
            buffers = plan.packing.unpack(rows, self.mesh.shard_group.empty)  # If it runs out of memory, it can rerun.
        self._arriving = None
        for flat, buffer in zip(plan.flats, buffers, strict=True):
            flat.buffer = buffer

    def share_with_current_stream(self) -> None:
        for flat in self.flats:
            if flat.buffer is not None:
                self.mesh.backend.share(flat.buffer)

    def reshard(self, only: Flat | None = None) -> None:
        """Let go of the gathered buffers, or of one."""
        bits = self._bits[only] if only else self._all_bits
        if bits & ~self.absent:
            self.wait_for_gather()
            self.absent |= bits
            dropped = [only] if only else self.flats
            for flat in dropped:
                flat.drop_buffer()

    def _launch_gather(self, is_wanted: bool, variant: int) -> None:
        """All allocations come before the launch, so that a gather that runs out of memory can start again."""
        group = self.mesh.shard_group
        if is_wanted:
            self.wait_for_gather()
        if variant not in self._gather_plans:
            self._gather_plans[variant] = self._plan_gather(self._chosen(variant))
        plan = self._gather_plans[variant]
        with named("gather", self.name):
            rows = group.empty(group.size * plan.packing.row, plan.packing.word)
            own_row = self._own_row(plan, rows)
            handle = group.all_gather(rows, own_row, self.mesh.copier.stream if self._memory.offloaded else None)
        if not is_wanted:
            handle.wait()
            return
        self._gathering = handle
        self._arriving = plan, rows
        self.absent &= ~variant

    def _plan_gather(self, flats: list[Flat]) -> _GatherPlan:
        packing = self._packing(flats, [flat.dtypes.compute for flat in flats])
        with torch.inference_mode(False):
            parts = packing.parts([flat.shard for flat in flats])
            can_send = len(flats) == 1 and self._memory.can_send(flats[0].shard, flats[0].dtypes.compute)
            return _GatherPlan(flats, packing, parts, parts[0].view(packing.word) if can_send else None)

    def _packing(self, flats: list[Flat], dtypes: list[torch.dtype]) -> Packing:
        group = self.mesh.shard_group
        return Packing([flat.layout.shard_size for flat in flats], dtypes, group.size, group.rank)

    def _own_row(self, plan: _GatherPlan, rows: Tensor) -> Tensor:
        """What this rank sends: the shard itself if that will do, and otherwise a copy in its own row of `rows`."""
        if plan.shard_as_row is not None:
            return plan.shard_as_row
        group = self.mesh.shard_group
        row = group.part(rows, group.rank)
        targets = plan.packing.in_rows(row)
        if self._memory.offloaded:
            upload = self.mesh.copier.upload(list(map(Transfer, targets, plan.parts)))
            for flat in plan.flats:
                flat.upload = upload
        else:
            for target, part in zip(targets, plan.parts, strict=True):
                target.copy_(part)
        return row

    # The course of a backward. `Bucket` describes these methods.

    def start_backward(self, trainable: set[Flat], cleared: set[Flat]) -> None:
        self.wait()
        self.window.was_read = False
        if cleared.issuperset(self.flats):
            self.window.averaged_early = None
        self._replicas_differ = True
        self._trainable = sum(bit for flat, bit in self._bits.items() if flat in trainable)
        self._ever_trainable |= self._trainable
        super().start_backward(trainable, cleared)
        for flat in self.flats:
            flat.start_backward(is_cleared=flat in cleared)

    def have_gradients(self) -> list[bool]:
        return list(chain.from_iterable(map(Flat.have_gradients, self.flats)))

    def publish(self, have_gradients: Sequence[int]) -> None:
        flags = iter(have_gradients)
        for flat in self.flats:
            flat.publish(flags)

    def end_backward_unreduced(self) -> None:
        super().end_backward_unreduced()
        for flat in self.flats:
            flat.publish_unreduced()

    def refuse_replaced_gradients(self) -> None:
        """No hook sees `p.grad = ...`, so inside a window that is refused when the gradients are next needed."""
        if not self.window.was_read:
            return
        if replaced := [param for flat in self.flats for param in flat.replaced_gradients()]:
            self.window.was_read = False
            raise self.window.refusal(f"The gradient of {replaced[0].name} was read, and then cleared or replaced,")

    # Reducing over the shard group.

    def reduce_request(self) -> Request | None:
        holding = [flat for flat in self.flats if flat.unreduced]
        if not holding:
            return None
        # All trainable flat buffers take part, so that ranks which used different parts of the unit still ask alike.
        variant = self._trainable | sum(self._bits[flat] for flat in holding)
        if all(flat.can_travel_in(flat.travel_dtype) for flat in holding):
            variant |= _NARROW
        return Request(self._reduce, variant)

    @property
    def is_halfway(self) -> bool:
        """Whether it holds narrow gradients for all its weights and expects as many again, as with a tied head.

        The sum of the two would have to travel in the wide dtype. Two narrow reduces take no more bytes, and the first
        overlaps with the rest of backward.
        """
        if not (self.expected_gradients and self._allows_all_to_all):
            return False
        flats = self._chosen(self._trainable)
        if self.expected_gradients != sum(len(flat.params) for flat in flats):
            return False
        return all(
            flat.travel_dtype != flat.dtypes.reduce
            and len(flat.unreduced) == len(flat.params)
            and flat.can_travel_in(flat.travel_dtype)
            for flat in flats
        )

    def wait_for_reduce(self) -> None:
        with named("wait for reduce", self.name):
            self.reducing.wait()

    def _reduce_gradients(self, is_wanted: bool, variant: int) -> None:
        """A rank that only serves still gives what it holds, so that the unit is usually reduced once."""
        group = self.mesh.shard_group
        if not is_wanted:
            group.wait()  # A rank that serves many reduces must not pile up their buffers.
        self.wait()
        self._replicas_differ = True
        variant = variant or self._ever_trainable
        if variant not in self._reduce_plans:
            self._reduce_plans[variant] = self._plan_reduce(self._chosen(variant), bool(variant & _NARROW))
        plan = self._reduce_plans[variant]
        dtype, is_single = plan.packing.dtypes[0], len(plan.flats) == 1
        with named("reduce", self.name):
            rows = plan.flats[0].take_gradient_as_buffer(dtype) if is_single else None
            if rows is None:
                rows = plan.packing.pack([flat.move_gradients_into for flat in plan.flats], group.empty)
            shards, are_new = zip(*(flat.claim_gradient_shard() for flat in plan.flats), strict=True)
            store = partial(self._store, plan, shards, are_new)
            if plan.is_all_to_all:
                received = group.empty(group.size * plan.packing.row, plan.packing.word)
                by_rank = alias(received, (group.size, plan.packing.row), (plan.packing.row, 1), 0)
                self.reducing = group.all_to_all(received, _in(rows, plan.packing.word), partial(store, by_rank))
            elif is_single and are_new[0] and self._memory.can_send(shards[0], dtype):
                self.reducing = group.reduce_scatter(shards[0], _in(rows, dtype))
            else:
                mean = group.empty(plan.packing.row, plan.packing.word)
                self.reducing = group.reduce_scatter(_in(mean, dtype), _in(rows, dtype), partial(store, mean))

    def _plan_reduce(self, flats: list[Flat], is_narrow: bool) -> _ReducePlan:
        """See [Note: the dtype of a reduce]."""
        reduce_dtypes = [flat.dtypes.reduce for flat in flats]
        own_dtypes = [flat.travel_dtype for flat in flats] if is_narrow else reduce_dtypes
        common_dtype = reduce(torch.promote_types, reduce_dtypes)
        by_all_to_all = self._packing(flats, own_dtypes)
        by_reduce_scatter = self._packing(flats, [common_dtype] * len(flats))
        if self._allows_all_to_all and by_all_to_all.row_bytes <= _MOST_BYTES * by_reduce_scatter.row_bytes:
            return _ReducePlan(flats, by_all_to_all, is_all_to_all=True)
        return _ReducePlan(flats, by_reduce_scatter, is_all_to_all=False)

    def _store(self, plan: _ReducePlan, shards: Sequence[Tensor], are_new: Sequence[bool], received: Tensor) -> None:
        """Add to the gradient shards what a reduce has brought: the average, or a row from each rank."""
        transfers = []
        for index, target, values in plan.packing.pairs(shards, received):
            if plan.is_all_to_all:
                dtype = plan.flats[index].dtypes.reduce
                if are_new[index] and self._memory.can_send(target, dtype):
                    torch.mean(values, 0, dtype=dtype, out=target)
                    continue
                values = values.mean(0, dtype=dtype)
            transfers.append(Transfer(target, values, adds=not are_new[index]))
        self._store_in_shards(transfers)

    def add_reduced(self, flat: Flat, mean: Tensor, params: list[Param]) -> None:
        """Add `mean`, this rank's shard of a gradient that needs no reduce, as the gradient of `params`.

        All ranks must call this between the same two collectives, since each average assumes equal gradient shards.
        """
        self.wait()
        self._replicas_differ = True
        shard, is_new = flat.claim_gradient_shard()
        self._store_in_shards([Transfer(shard, mean, adds=not is_new)])
        flat.note_reached(params)

    def _store_in_shards(self, transfers: list[Transfer]) -> None:
        self.downloading = self._memory.store(transfers)

    # Averaging over the replicate group, under hybrid sharding.

    def average_request(self) -> Request:
        return Request(self._average)

    def average(self) -> None:
        self._launch_average()
        super().average()

    def _launch_average(self, is_wanted: bool = True, variant: int = 0) -> None:
        """An average of averages changes nothing, so a later reduce may add to these shards and average them again."""
        group, memory = self.mesh.replicate_group, self._memory
        if not (group and self._replicas_differ):
            return
        held = [(flat.gradient_shard, flat.dtypes.reduce) for flat in self.flats if flat.gradient_shard is not None]
        self.wait()
        if not all(memory.can_send(shard, dtype) for shard, dtype in held):
            group.wait()  # Staged copies must not pile up.
        with named("average", self.name), self.mesh.failures.committed:
            for shard, dtype in held:
                if memory.can_send(shard, dtype):
                    self.averaging = group.all_reduce_mean(shard)
                else:
                    staged = group.empty(len(shard), dtype)
                    stream = memory.load(staged, shard)
                    store = partial(self._store_in_shards, [Transfer(shard, staged)])
                    self.averaging = group.all_reduce_mean(staged, stream, store)
        self._replicas_differ = False  # Only now, since a launch that ran out of memory may start again.


def _in(tensor: Tensor, dtype: torch.dtype) -> Tensor:
    """Its bytes as elements of `dtype`. A view that changes nothing would still cost the host an operator."""
    return tensor if tensor.dtype is dtype else tensor.view(dtype)
