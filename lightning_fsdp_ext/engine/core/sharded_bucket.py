"""The gradients of a unit, reduced in one collective whatever their dtypes.

A reduce-scatter sums in the one dtype that it carries. An all-to-all carries any bytes and leaves the sum to each rank,
so gradients can travel in the low dtype that autograd made them in, and still be summed in fp32.
"""

from collections.abc import Iterator, Sequence
from functools import partial, reduce
from typing import NamedTuple

import torch
from torch import Tensor

from ..comm.copier import Transfer
from ..comm.transport import named
from .bucket import Bucket
from .flat import FlatBuffer
from .gradient_sync import GradientSync
from .gradients import Gradients
from .offload import ShardMemory
from .packing import WORD, Packing
from .unit import Unit

_LOW = 1


class _Plan(NamedTuple):
    gradients: list[Gradients]
    packing: Packing
    all_to_all: bool


class ShardedBucket(Bucket):
    """A request's variant has one bit for each flat buffer to reduce, and `_LOW` if the low dtype holds all of them.

    So ranks agree on the dtypes as they agree on the order. A rank whose gradients the low dtype cannot hold serves
    that request with zeros, and then asks for the other.
    """

    def __init__(self, unit: Unit, flats: list[FlatBuffer], memory: ShardMemory, all_to_all: bool) -> None:
        """`all_to_all` says whether that collective suits the links between the shards."""
        super().__init__(unit.name, flats, memory.mesh)
        self.unit = unit
        self.gradients = [Gradients(flat, memory, self.sync) for flat in flats]
        self.promised = 0  # gradients that the graphs of its calls have yet to give
        self.average_request = memory.mesh.schedule.register(self._average, f"the average of {unit.name}")
        self._replicas_differ = False
        self._memory = memory
        self._all_to_all = all_to_all
        self._bits = {each: 2 << index for index, each in enumerate(self.gradients)}
        self._trainable = self._ever_trainable = 0
        self._plans: dict[int, _Plan] = {}

    def reduce_request(self) -> int | None:
        holding = [each for each in self.gradients if each.unreduced]
        if not holding:
            return None
        low = all(each.fit(each.low_dtype) for each in holding)
        # Ranks that used different parts of the unit still ask alike.
        return self.number + (sum(map(self._bits.__getitem__, holding)) | self._trainable | low * _LOW)

    @property
    def is_halfway(self) -> bool:
        """Whether it holds low gradients for all its weights, and as many again are to come, as for a tied head.

        Their sum would have to travel in the wide dtype. Two reduces take no more bytes, and the first is overlapped.
        """
        if not (self.promised and self._all_to_all):
            return False
        chosen = self._chosen(self._trainable)
        return self.promised == sum(len(each.flat.slots) for each in chosen) and all(
            each.low_dtype != each.flat.dtypes.reduce
            and len(each.unreduced) == len(each.flat.slots)
            and each.fit(each.low_dtype)
            for each in chosen
        )

    def open(self) -> None:
        self.sync.wait()
        self.sync.was_read = False
        if all(each.are_cleared for each in self.gradients):
            self.sync.early = None
        self._replicas_differ = True
        self._trainable = sum(bit for each, bit in self._bits.items() if each.flat.is_trainable)
        self._ever_trainable |= self._trainable
        super().open()
        for each in self.gradients:
            each.open()

    def present(self) -> list[bool]:
        return [flag for each in self.gradients for flag in each.present()]

    def publish(self, present: Iterator[int]) -> None:
        for each in self.gradients:
            each.publish(present)

    def show_own(self, present: Iterator[int]) -> None:
        super().show_own(present)
        for each in self.gradients:
            each.show_own()

    def refuse_replaced_gradients(self) -> None:
        """No hook sees `p.grad = ...`, so that is refused when the gradients are next needed."""
        if self.sync.was_read and (slot := next(filter(None, (each.replaced() for each in self.gradients)), None)):
            self.sync.was_read = False
            raise self.sync.refusal(f"The gradient of {slot.name} was read, and then cleared or replaced,")

    def average(self) -> None:
        self._average()
        super().average()

    def drop_gradients(self) -> None:
        for each in self.gradients:
            each.drop_shard()

    def wait_for_reduce(self) -> None:
        with named("wait for reduce", self.name):
            self.sync.handle.wait()

    def _average(self, wanted: bool = True, variant: int = 0) -> None:
        """An average of averages changes nothing, so a later reduce may add to these shards and average them again."""
        if (replicate_group := self.mesh.replicate_group) and self._replicas_differ:
            self._replicas_differ = False
            held = [(each.shard, each.flat.dtypes.reduce) for each in self.gradients if each.shard is not None]
            self.sync.wait()
            if not all(self._memory.serves_as(*each) for each in held):  # staged copies must not pile up
                replicate_group.wait()
            with named("average", self.name), self.mesh.schedule.committed:
                for shard, dtype in held:
                    self._memory.average_over_replicas(shard, dtype, self.sync)

    def _reduce(self, wanted: bool, variant: int) -> None:
        """A rank that only serves still gives what it holds, so that the unit is usually reduced once."""
        transport, variant = self.mesh.shard_group, variant or self._ever_trainable
        if not wanted:  # a rank that serves many reduces must not pile up buffers
            transport.wait()
        self.sync.wait()
        self._replicas_differ = True
        if variant not in self._plans:
            self._plans[variant] = self._plan(self._chosen(variant), bool(variant & _LOW))
        chosen, packing, all_to_all = plan = self._plans[variant]
        dtype, single = packing.dtypes[0], len(chosen) == 1
        with named("reduce", self.name):
            rows = chosen[0].take_as_buffer(dtype) if single else None
            if rows is None:
                rows = packing.pack([each.drain_into for each in chosen], transport.empty)
            shards, new = zip(*(each.claim() for each in chosen), strict=True)
            accumulate = partial(_accumulate, plan, self._memory, self.sync, shards, new)
            if all_to_all:
                received = transport.empty(transport.size * packing.row, WORD)
                then = partial(accumulate, received.view(transport.size, -1))
                self.sync.handle = transport.all_to_all(received, rows.view(WORD), then)
            elif single and new[0] and self._memory.serves_as(shards[0], dtype):
                self.sync.handle = transport.reduce_scatter(shards[0], rows.view(dtype))
            else:
                mean = transport.empty(packing.row, WORD)
                then = partial(accumulate, mean)
                self.sync.handle = transport.reduce_scatter(mean.view(dtype), rows.view(dtype), then)

    def _plan(self, chosen: list[Gradients], low: bool) -> _Plan:
        transport, sizes = self.mesh.shard_group, [each.flat.layout.shard_size for each in chosen]
        summed = [each.flat.dtypes.reduce for each in chosen]
        own = [each.low_dtype for each in chosen] if low else summed
        common = [reduce(torch.promote_types, summed)] * len(chosen)
        narrow, wide = (Packing(sizes, dtypes, transport.size, transport.rank) for dtypes in (own, common))
        # Summing here is one more pass over the bytes, which saving a sliver of them does not pay for.
        all_to_all = self._all_to_all and 16 * narrow.row <= 15 * wide.row
        return _Plan(chosen, narrow if all_to_all else wide, all_to_all)

    def _chosen(self, variant: int) -> list[Gradients]:
        return [each for each, bit in self._bits.items() if bit & variant]


def _accumulate(
    plan: _Plan, memory: ShardMemory, sync: GradientSync, shards: Sequence[Tensor], new: Sequence[bool], rows: Tensor
) -> None:
    """Add to the gradient shards what a reduce brought: the average, or a row from each rank."""
    transfers = []
    for index, part, values in plan.packing.pairs(shards, rows):
        if plan.all_to_all:
            dtype = plan.gradients[index].flat.dtypes.reduce
            if new[index] and memory.serves_as(part, dtype):
                torch.mean(values, 0, dtype=dtype, out=part)
                continue
            values = values.mean(0, dtype=dtype)
        transfers.append(Transfer(part, values, adds=not new[index]))
    memory.store(transfers, sync)
