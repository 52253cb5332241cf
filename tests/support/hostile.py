"""Ways to watch the engine's communication: a race detector, a trace of collectives, and a count of live buffers.

On CPUs a collective often ends before anything could misuse its buffers, so a missing `wait()` would go unnoticed.
`HostileTransport` makes every such race happen: a result appears only when its handle is waited for.
"""

import weakref
from contextlib import ExitStack, contextmanager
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

    def _all_to_all(self, received, sent, sizes=None):
        return self._delayed(partial(super()._all_to_all, sizes=sizes), received, sent)

    def _all_reduce_mean(self, tensor):
        result = tensor.clone()
        finishers = super()._all_reduce_mean(result)
        poison(tensor)
        return [*finishers, lambda: tensor.copy_(result)]

    def _delayed(self, launch, destination, source):
        """Run the collective between copies of its buffers, and deliver the result at wait()."""
        result = torch.empty_like(destination)
        finishers = launch(result, source.clone())
        poison(destination)
        snapshot = source.clone()  # after the poisoning, because the source may be a part of the destination

        def deliver():
            assert torch.equal(source.view(torch.uint8), snapshot.view(torch.uint8)), "a source changed in flight"
            assert (destination.view(torch.uint8) == 255).all(), "a destination was written in flight"
            destination.copy_(result)

        return [*finishers, deliver]


class Event(NamedTuple):
    kind: str
    unit: str = ""
    nbytes: int = 0  # of the unsharded buffer, or of the local shard for a read
    summed_in: torch.dtype | None = None  # the dtype in which the collective itself sums. An all-to-all has none

    def __str__(self):
        return f"{self.kind} {self.unit}".strip()


class Trace(list):
    """Events in the order of their launch. A test can add marks of its own with `note`."""

    def note(self, kind, unit=""):
        self.append(Event(kind, unit))

    def of(self, kind):
        return [event for event in self if event.kind == kind]

    def nbytes(self, kind):
        return sum(event.nbytes for event in self.of(kind))

    def index_of(self, text, start=0):
        return [str(event) for event in self].index(text, start)


# The class and the method, the kind of event that it makes, and the position of the argument whose bytes count.
_TRACED = [
    (Transport, "all_gather", "gather", 0),
    (Transport, "reduce_scatter", "reduce", 1),
    (Transport, "all_to_all", "reduce", 1),
    (Transport, "exchange", "exchange", 1),
    (Transport, "all_reduce_mean", "average", 0),
    (Transport, "all_gather_uneven", "read", 0),
    (DirectTransport, "all_gather_uneven", "read", 0),
    (Transport, "all_reduce", "combine", 0),
    (DirectTransport, "all_reduce", "combine", 0),
]


@contextmanager
def tracing():
    """Record each collective, with the unit or tensor that this rank last asked the schedule for."""
    trace = Trace()
    last_asked = ""
    launch = Schedule.launch

    def traced_launch(self, request, **kwargs):
        nonlocal last_asked
        last_asked = request.collective.label.partition(" of ")[2]
        return launch(self, request, **kwargs)

    def traced(cls, name, kind, position):
        original = vars(cls)[name]
        sums = name in ("reduce_scatter", "all_reduce_mean")

        def method(self, *args):
            buffer = args[position]
            trace.append(Event(kind, last_asked, buffer.nbytes, buffer.dtype if sums else None))
            return original(self, *args)

        return method

    with ExitStack() as stack:
        stack.enter_context(mock.patch.object(Schedule, "launch", traced_launch))
        for cls, name, kind, position in _TRACED:
            stack.enter_context(mock.patch.object(cls, name, traced(cls, name, kind, position)))
        yield trace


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
    buffers = Buffers()
    empty = Transport.empty

    def noted(self, numel, dtype):
        buffer = empty(self, numel, dtype)
        buffers.storages.add(buffer.untyped_storage())
        buffers.peak = max(buffers.peak, buffers.nbytes)
        return buffer

    with mock.patch.object(Transport, "empty", noted):
        yield buffers
