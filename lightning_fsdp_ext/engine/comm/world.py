"""What all sharded models of a process share: the engine's process groups and one schedule.

There is one schedule because a rank that waits on behalf of one model must still serve requests for another.
"""

import atexit
import sys
import threading
import weakref
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist

from ..torch_compat import default_store, in_backward, outside_custom_function, set_timeout
from . import intercept, transport
from .schedule import Schedule, Spread
from .stalls import StallMonitor
from .transport import ControlGroup, Transport


@dataclass(frozen=True, eq=False)
class Mesh:
    """The ranks as replicas x shards, with a transport along each direction."""

    world: "World"
    device: torch.device
    shards: Transport
    replicas: Transport | None
    everyone: Transport

    def wait(self) -> None:
        """Complete every collective in flight."""
        for along in (self.shards, self.replicas, self.everyone):
            if along:
                along.wait()


class World:
    _current: "World | None" = None

    def __init__(self, timeout: timedelta | None) -> None:
        self.default_group = dist.group.WORLD
        self.size = dist.get_world_size()
        self.timeout = timeout
        self._own: set[dist.ProcessGroup] = set()
        backend = "fake" if dist.get_backend() == "fake" else "gloo"
        self.control = ControlGroup(self._new_group([list(range(self.size))], backend))
        self.schedule = Schedule(self.control)
        self._meshes: dict[tuple[torch.device, int], Mesh] = {}
        self.models: weakref.WeakSet[Any] = weakref.WeakSet()
        store = dist.PrefixStore("fsdp_ext", default_store())
        self._monitor = StallMonitor(self.schedule, store, dist.get_rank())
        self.control.explain = self._monitor.explain
        self._watching = False
        self._unseen: RuntimeError | None = None
        self._computing = False
        self.writing = False
        self.written = 0  # a checksum of the sharded tensors that were written while `writing`
        self.failed = False

    @classmethod
    def get(cls, timeout: timedelta | None = None) -> "World":
        """The world of the default process group. Groups are made once, however many Trainers come."""
        if cls._current is None or not cls._current.is_open:
            cls._current = World(timeout)
        world = cls._current
        if timeout is not None and timeout != world.timeout:
            world.timeout = timeout
            for group in world._own:
                set_timeout(timeout, group)
        if timeout is not None:
            world._monitor.timeout = timeout.total_seconds()
        world.failed, world._unseen = False, None
        return world

    def mesh(self, device: torch.device, shards: int) -> Mesh:
        """Consecutive groups of `shards` ranks, each of which holds one copy of the model."""
        if (device, shards) not in self._meshes:

            def along(groups: list[range]) -> Transport:
                chosen = transport.choose(self._new_group([list(ranks) for ranks in groups]), device)
                chosen.explain = self._monitor.explain
                return chosen

            rows = along([range(start, start + shards) for start in range(0, self.size, shards)])
            if shards == self.size:
                mesh = Mesh(self, device, rows, None, rows)
            else:
                columns = along([range(start, self.size, shards) for start in range(shards)])
                mesh = Mesh(self, device, rows, columns, along([range(self.size)]))
            self._meshes[device, shards] = mesh
        return self._meshes[device, shards]

    def admit(self, model: object) -> None:
        """Watch for other people's collectives until no rank has a sharded model left."""
        self.models.add(model)
        self._monitor.thread = threading.current_thread()
        if self.size > 1 and not self._watching:
            self._watching = True
            intercept.start(self._before_collective)
            self._monitor.start()
            atexit.register(self._leave)

    @classmethod
    def live_models(cls) -> list[Any]:
        return list(cls._current.models) if cls._current else []

    @property
    def is_open(self) -> bool:
        return dist.group.WORLD is self.default_group

    @property
    def computing(self) -> bool:
        """Whether a forward or backward is under way, so that plain tensors hold this rank's own data."""
        if self.writing:
            return False
        # Forward-mode gradients are off inside a custom autograd Function.
        return self._computing or in_backward() or not outside_custom_function()

    @contextmanager
    def compute(self) -> Iterator[None]:
        """Mark a step, in which ranks work on their own data."""
        if self._unseen is not None:
            error, self._unseen = self._unseen, None
            raise error
        outer = self._computing, self.writing
        self._computing, self.writing = True, False
        try:
            yield
        finally:
            self._computing, self.writing = outer

    @contextmanager
    def write(self, name: str) -> Iterator[None]:
        """Meet once for a run of writes that all ranks make alike. Nobody is served from a shard meanwhile."""
        outer = self.writing
        if not outer:
            self.before_write(name)
        self.writing = True
        try:
            yield
        finally:
            self.writing = outer

    @contextmanager
    def pause_writing(self, name: str) -> Iterator[None]:
        """Let ranks differ in the midst of `write`, as they do in an optimizer's closure."""
        self.writing = False
        yield
        self.before_write(name)
        self.writing = True

    def before_write(self, name: str, value: int = 0) -> Spread:
        remedy = "Every rank holds a part of it, so make the same write on all ranks, or call unshard(model) first."
        return self.schedule.rendezvous(name, value, remedy=remedy)

    def _before_collective(self, group: dist.ProcessGroup, method: str) -> None:
        ours = threading.current_thread() is self._monitor.thread or in_backward()
        if method == "shutdown":
            if group in self._own or group is self.default_group:
                self._leave()
        elif ours and not (self.failed or self.schedule.busy or group in self._own) and group.size() == self.size:
            try:
                alive = self.schedule.rendezvous(
                    f"a collective outside the engine ({method})", len(self.models)
                ).greatest
            except RuntimeError as error:
                # Lightning swallows exceptions around its broadcast before each batch.
                self._unseen = error if method == "broadcast" else None
                raise
            # The order is now the same on all ranks. NCCL may still deadlock where two communicators run at once.
            for mesh in self._meshes.values():
                mesh.wait()
            # Ranks collect garbage at different times, so they stop only by agreement.
            if not alive:
                self._stop_watching()

    def _leave(self) -> None:
        """Serve until all ranks are done, since one of them may still be saving the model."""
        self._stop_watching()
        if not self.failed and not hasattr(sys, "last_value") and self.is_open:
            with suppress(RuntimeError):  # a rank that failed reports that itself
                self.schedule.rendezvous("the end of the program")

    def _stop_watching(self) -> None:
        self._watching = False
        intercept.stop()
        self._monitor.stop()
        atexit.unregister(self._leave)

    def _new_group(self, partition: list[list[int]], backend: str | None = None) -> dist.ProcessGroup:
        with transport.patient_threads():
            group, _ = dist.new_subgroups_by_enumeration(partition, self.timeout, backend)
        self._own.add(group)
        return group
