"""A race detector for gloo's direct transport, which no GPU runs, and a trace of what the engine sends."""

import weakref
from contextlib import contextmanager
from functools import partial
from typing import NamedTuple
from unittest import mock

import torch

from lightning_fsdp_ext.engine.comm.schedule import Schedule
from lightning_fsdp_ext.engine.comm.transport import DirectTransport, Transport


def poison(tensor):
    tensor.data.unsqueeze(-1).view(torch.uint8).fill_(255)  # NaN in every floating-point dtype


class HostileTransport(DirectTransport):
    """New buffers hold NaN, and so do destinations from launch until wait(). Sources must not change in between."""

    def empty(self, numel, dtype):
        buffer = super().empty(numel, dtype)
        poison(buffer)
        return buffer

    def _all_gather(self, whole, shard):
        return self._delayed(super()._all_gather, whole, shard)

    def _reduce_scatter(self, shard, whole):
        return self._delayed(super()._reduce_scatter, shard, whole)

    def _all_to_all(self, received, sent, sizes=()):
        return self._delayed(partial(super()._all_to_all, sizes=sizes), received, sent)

    def _all_reduce_mean(self, tensor):
        result = tensor.clone()
        finishers = super()._all_reduce_mean(result)
        poison(tensor)
        return [*finishers, lambda: tensor.copy_(result)]

    def _delayed(self, launch, destination, source):
        result = torch.empty_like(destination)
        finishers = launch(result, source.clone())
        poison(destination)  # and with it a source that lies there
        snapshot = source.clone()

        def deliver():
            assert torch.equal(source.view(torch.uint8), snapshot.view(torch.uint8)), "a source changed in flight"
            assert (destination.view(torch.uint8) == 255).all(), "a destination was written in flight"
            destination.copy_(result)

        return [*finishers, deliver]


class Event(NamedTuple):
    kind: str
    unit: str = ""
    nbytes: int = 0  # of the whole buffer
    summed_in: torch.dtype | None = None  # by the collective itself, which an all-to-all does not do

    def __str__(self):
        return f"{self.kind} {self.unit}".strip()


class Trace(list):
    def note(self, kind, unit=""):
        self.append(Event(kind, unit))

    def of(self, kind):
        return [event for event in self if event.kind == kind]

    def nbytes(self, kind):
        return sum(event.nbytes for event in self.of(kind))

    def index_of(self, text, start=0):
        return [str(event) for event in self].index(text, start)


@contextmanager
def tracing():
    """Record each gather, reduce, average, read and small reduction, with the unit that this rank asked for."""
    trace, asked = Trace(), [""]
    originals = []

    def spy(owner, name, kind, position):
        original = vars(owner)[name]

        def method(self, *args):
            whole = args[position]
            trace.append(
                Event(
                    kind, asked[0], whole.nbytes, whole.dtype if name in ("reduce_scatter", "all_reduce_mean") else None
                )
            )
            return original(self, *args)

        originals.append((owner, name, original))
        setattr(owner, name, method)

    def launch(self, request, **kwargs):
        asked[0] = self.label(request).partition(" of ")[2]
        return originals[0][2](self, request, **kwargs)

    originals.append((Schedule, "launch", Schedule.launch))
    Schedule.launch = launch
    spy(Transport, "all_gather", "gather", 0)
    spy(Transport, "reduce_scatter", "reduce", 1)
    spy(Transport, "all_to_all", "reduce", 1)
    spy(Transport, "exchange", "exchange", 1)
    spy(Transport, "all_reduce_mean", "average", 0)
    for owner in (Transport, DirectTransport):
        spy(owner, "all_gather_uneven", "read", 0)
        spy(owner, "all_reduce", "combine", 0)
    try:
        yield trace
    finally:
        for owner, name, original in originals:
            setattr(owner, name, original)


class Buffers:
    def __init__(self):
        self.storages = weakref.WeakSet()
        self.peak = 0

    @property
    def nbytes(self):
        return sum(storage.nbytes() for storage in self.storages)


@contextmanager
def live_buffers():
    """Follow the memory that the engine allocates: shards, gathered weights and the buffers of reduces."""
    buffers, empty = Buffers(), Transport.empty

    def noted(self, numel, dtype):
        buffer = empty(self, numel, dtype)
        buffers.storages.add(buffer.untyped_storage())
        buffers.peak = max(buffers.peak, buffers.nbytes)
        return buffer

    with mock.patch.object(Transport, "empty", noted):
        yield buffers
