"""A transport that finds on a CPU the races that a GPU would, and a trace of what the engine sends."""

import math
from contextlib import contextmanager
from typing import NamedTuple

import torch

from lightning_fsdp_ext.engine.pool import Pool, users
from lightning_fsdp_ext.engine.schedule import Schedule
from lightning_fsdp_ext.engine.transport import DirectTransport, Transport


def poison(tensor):
    tensor.data.view(torch.uint8).fill_(255)  # NaN in every floating-point dtype


class HostilePool(Pool):
    def take(self, numel, dtype):
        buffer = super().take(numel, dtype)
        poison(buffer)
        return buffer

    def give(self, buffer):
        storage = buffer.untyped_storage()
        super().give(buffer)
        if not users(storage):
            storage.fill_(255)


class HostileTransport(DirectTransport):
    """Destinations hold NaN from launch until wait(), and sources must not change in between."""

    def _gather(self, whole, shard):
        return self._delayed(super()._gather, whole, shard)

    def _reduce(self, shard, whole):
        return self._delayed(super()._reduce, shard, whole)

    def _average(self, tensor):
        result = tensor.clone()
        steps = super()._average(result)
        poison(tensor)
        return [*steps, lambda: tensor.copy_(result)]

    def _delayed(self, launch, destination, source):
        snapshot, result = source.clone(), torch.empty_like(destination)
        steps = launch(result, snapshot.clone())
        poison(destination)

        def deliver():
            assert torch.equal(source.view(torch.uint8), snapshot.view(torch.uint8)), "a source changed in flight"
            assert (destination.view(torch.uint8) == 255).all(), "a destination was written in flight"
            destination.copy_(result)

        return [*steps, deliver]


class Event(NamedTuple):
    kind: str
    unit: str = ""
    dtype: torch.dtype | None = None
    numel: int = 0

    def __str__(self):
        return f"{self.kind} {self.unit}".strip()


class Trace(list):
    def note(self, kind, unit=""):
        self.append(Event(kind, unit))

    def of(self, kind):
        return [event for event in self if event.kind == kind]

    def nbytes(self, kind):
        return sum(event.numel * event.dtype.itemsize for event in self.of(kind))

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
            trace.append(Event(kind, asked[0], whole.dtype, math.prod(whole.shape)))
            return original(self, *args)

        originals.append((owner, name, original))
        setattr(owner, name, method)

    def ask(self, request, **kwargs):
        asked[0] = self._services[request][1].partition(" of ")[2]
        return originals[0][2](self, request, **kwargs)

    originals.append((Schedule, "ask", Schedule.ask))
    Schedule.ask = ask
    for name, position in (("gather", 0), ("reduce", 1), ("average", 0)):
        spy(Transport, name, name, position)
    spy(DirectTransport, "assemble", "read", 0)
    spy(DirectTransport, "combine", "combine", 0)
    try:
        yield trace
    finally:
        for owner, name, original in originals:
            setattr(owner, name, original)
