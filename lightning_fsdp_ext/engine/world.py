"""Puts together the parts that all sharded models of a process share.

There is one schedule, because a rank that waits on behalf of one model must still serve requests for another.
"""

import secrets
import threading
from collections.abc import Callable
from contextlib import suppress
from datetime import timedelta
from functools import partial

import torch
import torch.distributed as dist

from .comm import copier, network, transport
from .comm.control import ControlGroup
from .comm.mesh import Groups, Mesh
from .comm.schedule import Schedule
from .comm.writes import Writes
from .compat.device import backend_of
from .compat.torch_private import default_store
from .guard.collectives import Interceptor
from .guard.failures import GRACE, LAST_CHANCE
from .guard.late_checks import LateChecks
from .guard.stalls import StallMonitor
from .state import Phases


class World:
    latest: "World | None" = None  # one for each default process group, which is itself a global

    def __init__(self, timeout: timedelta | None) -> None:
        self.size = dist.get_world_size()
        self.groups = Groups(timeout)
        self.phases = Phases()
        try:
            group = self.groups.control()
            # The store may outlive a job, as under torchrun's restarts. This first round also opens the sockets.
            first_round = ControlGroup(group, StallMonitor(self.phases, dist.HashStore()))
            (job,) = first_round.all_reduce_max([secrets.randbits(62)])
        except RuntimeError as error:
            # A round blames its failure on a lost rank, but these ranks have never been connected.
            from_gloo = error.__cause__ or error
            raise network.cannot_connect(self.groups.interface, from_gloo) from from_gloo
        self.store = dist.PrefixStore(f"fsdp_ext/{job}", default_store())
        self.monitor = StallMonitor(self.phases, self.store)
        self.control = ControlGroup(group, self.monitor)
        self.schedule = Schedule(self.control, self.monitor)
        self.writes = Writes(self.schedule, self.phases)
        self.meshes: dict[tuple[torch.device, int], Mesh] = {}
        self.interceptor = Interceptor(self.groups, self.schedule, self.monitor, self.phases, self.meshes.values())

    @classmethod
    def get(cls, timeout: timedelta | None = None) -> "World":
        """The world for a new run, with the last run's failure forgotten. Groups are made only once."""
        if cls.latest is None or not cls.latest.groups.are_open:
            if cls.latest:
                cls.latest.interceptor.stop()
                cls.latest.monitor.failures.stop()
            cls.latest = World(timeout)
        world = cls.latest
        if timeout is not None:
            world.groups.set_timeout(timeout)
            world.monitor.timeout = timeout
        world.schedule.failed, world.interceptor.swallowed = False, None
        world.writes.agreements.clear()
        world.schedule.is_broken = world.writes.is_torn = False
        return world

    def mesh(self, device: torch.device, shards: int) -> Mesh:
        """Consecutive groups of `shards` ranks, each of which holds one copy of the model."""
        if (device, shards) not in self.meshes:
            along = partial(transport.choose, device=device, monitor=self.monitor)
            rows = world_group = along(self.groups.new())
            columns = None
            if shards < self.size:
                row, column = self.groups.grid(device, shards)
                rows, columns = along(row), along(column) if column else world_group
            backend = backend_of(device)
            if backend.is_gpu:
                self.monitor.is_device_busy = backend.is_busy
                self.schedule.backend = backend
                self.groups.gpu = device
            for each in dict.fromkeys([world_group, rows, columns or world_group]):
                each.connect()
            self.meshes[device, shards] = Mesh(
                device=device,
                shard_group=rows,
                replicate_group=columns,
                world_group=world_group,
                copier=copier.Copier(device),
                backend=backend,
                checks=LateChecks(backend),
                groups=self.groups,
                schedule=self.schedule,
                phases=self.phases,
                writes=self.writes,
            )
        return self.meshes[device, shards]

    def unblock_device(self) -> bool:
        """After a failure, end the collectives that no other rank will join. False if the GPU is still blocked.

        Until then, anything that waits for the GPU would hang, such as a copy to the host or `empty_cache()`.
        """
        backend = self.schedule.backend
        if not backend.is_gpu or _returns_within(GRACE, backend.synchronize):
            return True
        self.schedule.is_broken = True  # an aborted collective leaves any values in its buffers
        return _returns_within(LAST_CHANCE, self.groups.abort) and _returns_within(GRACE, backend.synchronize)


def _returns_within(seconds: float, call: Callable[[], None]) -> bool:
    def run() -> None:
        with suppress(RuntimeError):  # the failure that ends the run is the one to report
            call()

    thread = threading.Thread(target=run, daemon=True)
    thread.start()
    thread.join(seconds)
    return not thread.is_alive()
