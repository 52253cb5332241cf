"""Units: flat buffers that are gathered in one collective, whatever their dtypes."""

import weakref
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from ..comm.copier import Transfer
from ..comm.mesh import Mesh
from ..comm.transport import DONE, Handle, named
from ..errors import Unsupported
from .packing import WORD, Packing


@dataclass(eq=False)
class Weights:
    """A flat buffer's weights: this rank's shard of the masters, and the whole in `dtype` while it is gathered."""

    shard: Tensor
    dtype: torch.dtype
    buffer: Any = None
    upload: Handle = DONE  # reads an offloaded shard
    _earlier: tuple[tuple[weakref.ref[torch.UntypedStorage], int], ...] = ()  # old buffers, with their offsets

    def drop_buffer(self) -> None:
        if self.buffer is None:
            return
        memory = weakref.ref(self.buffer.untyped_storage()), self.buffer.storage_offset()
        self.buffer = None
        self._earlier = tuple(each for each in (*self._earlier, memory) if each[0]() is not None)

    def escaped(self) -> list[Tensor]:
        """The old buffers that are still alive, because a module has kept a view of a weight from its forward."""
        buffers = []
        for reference, offset in self._earlier:
            if (memory := reference()) is not None:
                buffer = torch.empty(0, dtype=self.dtype, device=memory.device)
                buffers.append(buffer.set_(memory, offset, [memory.nbytes() // self.dtype.itemsize - offset]))  # type: ignore[call-overload]
        return buffers


class Unit:
    """A request's variant has one bit for each flat buffer to gather, since the frozen ones may be there already."""

    def __init__(self, name: str, weights: list[Weights], mesh: Mesh, offloaded: bool) -> None:
        self.name = name
        self.weights = weights
        self.prepared: dict[object, Any] = {}  # what callers have made of the gathered weights, while those last
        self.running = 0  # calls in progress that use it
        self.gathered_bytes = mesh.shard_group.size * sum(each.shard.numel() * each.dtype.itemsize for each in weights)
        self._copier = mesh.copier if offloaded else None
        self._transport = mesh.shard_group
        self._backend = mesh.backend
        self.released = False  # its Trainer call is over, so this rank may drop it while another still runs it
        self._services, self._groups = mesh.schedule.services, mesh.groups
        self._number = mesh.schedule.register(self._gather, f"the gather of {name}")
        self._bits = {each: 1 << index for index, each in enumerate(weights)}
        self._absent = self._all = sum(self._bits.values())  # those that are neither gathered nor on their way
        self._gathering = DONE
        self._arriving: tuple[list[Weights], Packing, Tensor] | None = None
        self._packings: dict[int, tuple[list[Weights], Packing, list[Tensor]]] = {}

    def __del__(self) -> None:
        serves = self.released and self._transport.size > 1 and self._groups.are_open
        self._services.keep(self._number, self._gather if serves else None, f"the gather of {self.name}")

    @property
    def present_bytes(self) -> int:
        return sum(each.buffer.nbytes for each in self.weights if each.buffer is not None)

    def all_gather_request(self) -> int | None:
        """What to ask the schedule for, if any weights are absent."""
        return self._number + self._absent if self._absent else None

    def wait_for_all_gather(self) -> None:
        if not self._arriving:
            return
        chosen, packing, rows = self._arriving
        with named("wait for gather", self.name), self._backend.on_engine_stream():
            self._gathering.wait()
            buffers = packing.unpack(rows, self._transport.empty)  # it can start again if an allocation fails
        self._arriving = None
        for each, buffer in zip(chosen, buffers, strict=True):
            each.buffer = buffer

    def share_with_current_stream(self) -> None:
        for each in self.weights:
            if each.buffer is not None:
                self._backend.share(each.buffer)

    def drop_shards(self) -> None:
        """Its parameters have moved to other memory, so it will never be gathered again."""
        self._packings.clear()
        self.prepared.clear()
        self._arriving = None
        self._absent = self._all
        for each in self.weights:
            each.buffer = None
            each.shard = each.shard.new_empty(0)

    def reshard(self, only: Weights | None = None) -> None:
        """Let go of gathered weights. One that escaped its forward, as an output or on a ctx, stays valid."""
        bits = self._bits[only] if only else self._all
        if bits & ~self._absent:
            self.wait_for_all_gather()
            self._absent |= bits
            self.prepared.clear()
            for each in [only] if only else self.weights:
                each.drop_buffer()

    def _gather(self, wanted: bool, variant: int) -> None:
        """All allocations come before the launch, so that a gather that runs out of memory can start again."""
        transport, copier = self._transport, self._copier
        if wanted:
            self.wait_for_all_gather()
        if variant not in self._packings:
            chosen = [each for each, bit in self._bits.items() if bit & variant]
            sizes, dtypes = [each.shard.numel() for each in chosen], [each.dtype for each in chosen]
            packing = Packing(sizes, dtypes, transport.size, transport.rank)
            with torch.inference_mode(False):
                self._packings[variant] = chosen, packing, packing.parts([each.shard for each in chosen])
        chosen, packing, parts = self._packings[variant]
        with named("gather", self.name):
            rows = transport.empty(transport.size * packing.row, WORD)
            if len(chosen) == 1 and parts[0].dtype == chosen[0].dtype and not copier:
                row = parts[0].view(WORD)
            elif copier:
                row = transport.part(rows, transport.rank)
                upload = copier.upload(list(map(Transfer, packing.in_rows(row), parts)))
                for each in chosen:
                    each.upload = upload
            else:
                row = transport.part(rows, transport.rank)
                for part, in_row in zip(parts, packing.in_rows(row), strict=True):
                    in_row.copy_(part)
            handle = transport.all_gather(rows, row, copier and copier.stream)
        if not wanted:
            handle.wait()
            return
        self._gathering, self._arriving = handle, (chosen, packing, rows)
        self._absent &= ~variant


def write_refused(name: str) -> Unsupported:
    return Unsupported(
        f"{name} was modified inside its module's forward, where it is a gathered copy, so the write would be "
        "lost. Add that module to ignored_modules to keep it whole on every rank."
    )
