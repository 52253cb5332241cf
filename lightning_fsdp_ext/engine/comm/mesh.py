"""The engine's process groups.

The ranks form a grid. A *shard group* is a run of consecutive ranks that holds one copy of the model. A *replicate
group* has the ranks that hold the same shard. With 4 ranks under HYBRID_SHARD and `device_mesh=(2, 2)`, the shard
groups are (0, 1) and (2, 3), and the replicate groups (0, 2) and (1, 3). Under FULL_SHARD the shard group is the world.
"""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from datetime import timedelta
from functools import cached_property

import torch
import torch.distributed as dist
from torch.distributed.device_mesh import init_device_mesh

from ..compat.device import Backend
from ..compat.torch_private import abort_nccl_groups, default_store, set_timeout
from ..guard.failures import Failures
from ..guard.late_checks import LateChecks
from ..guard.threads import Threads
from ..state import Phases
from . import network
from .copier import Copier
from .requests import Registry
from .schedule import Schedule
from .transport import Transport
from .writes import Writes

_LAZY = "TORCH_GLOO_LAZY_INIT"


@contextmanager
def _environment_default(name: str, value: str | None) -> Iterator[None]:
    """gloo takes its options from the environment when a group is made. The user's own groups must not see ours."""
    if value is None or name in os.environ:
        yield
        return
    os.environ[name] = value
    try:
        yield
    finally:
        del os.environ[name]


class Groups:
    """Makes process groups beside the default one, which it leaves to the user."""

    def __init__(self, timeout: timedelta | None) -> None:
        self.default = dist.group.WORLD
        self.own: set[dist.ProcessGroup] = set()
        self.foreign_collectives = 0  # so far that a recompute would repeat: all on other groups, and some on these
        self.gpu: torch.device | None = None  # on which NCCL's kernels run, from the first mesh on
        self.interface: str | None = None  # the network interface of the control groups
        self._timeout = timeout
        if dist.get_backend() != "fake":
            self.interface = network.choose_interface(default_store(), dist.get_rank(), dist.get_world_size())

    @property
    def are_open(self) -> bool:
        """False once the program has called `destroy_process_group()`."""
        return dist.group.WORLD is self.default

    def new(self, backend: str | None = None) -> dist.ProcessGroup:
        """One more group of all ranks."""
        group = dist.new_group(timeout=self._timeout, backend=backend)
        self.own.add(group)
        return group

    def control(self) -> dist.ProcessGroup:
        """A group of all ranks on the CPU, which opens a socket only to the ranks that this one talks to."""
        if dist.get_backend() == "fake":
            return self.new("fake")
        with _environment_default(_LAZY, "1"), _environment_default(network.INTERFACE, self.interface):
            return self.new("gloo")

    def grid(self, device: torch.device, shards: int) -> tuple[dist.ProcessGroup, dist.ProcessGroup]:
        """This rank's shard group and replicate group."""
        mesh = init_device_mesh(device.type, (dist.get_world_size() // shards, shards))
        replicate_group, shard_group = mesh.get_all_groups()
        for group in {replicate_group, shard_group} - {self.default}:
            self.own.add(group)
            if self._timeout:
                set_timeout(self._timeout, group)
        return shard_group, replicate_group

    def abort(self) -> None:
        """Make NCCL's kernels return, with whatever is in their buffers."""
        if self.are_open and self.gpu is not None:
            abort_nccl_groups(self.gpu)

    def set_timeout(self, timeout: timedelta) -> None:
        if timeout != self._timeout:
            for group in self.own:
                set_timeout(timeout, group)
        self._timeout = timeout


@dataclass(frozen=True, eq=False)
class Mesh:
    """All that a sharded tensor or a unit needs to reach the other ranks."""

    # For this device and this size of shard group.
    device: torch.device
    backend: Backend
    shard_group: Transport
    replicate_group: Transport | None
    world_group: Transport
    copier: Copier
    checks: LateChecks

    # The world's, which all meshes share.
    groups: Groups
    schedule: Schedule
    registry: Registry
    phases: Phases
    writes: Writes
    failures: Failures
    threads: Threads

    @cached_property
    def transports(self) -> list[Transport]:
        return [each for each in (self.shard_group, self.replicate_group, self.world_group) if each]

    def wait(self) -> None:
        """Complete every collective and copy in flight."""
        for transport in self.transports:
            transport.wait()
        self.copier.wait()
