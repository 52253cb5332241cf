"""The engine's process groups, and the ranks arranged as replicas x shards."""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from datetime import timedelta

import torch
import torch.distributed as dist
from torch.distributed.device_mesh import init_device_mesh

from ..compat.device import Backend
from ..compat.torch_private import abort_nccl_groups, default_store, set_timeout
from ..guard.late_checks import LateChecks
from ..state import Phases
from . import network
from .copier import Copier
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
        self.gpu: torch.device | None = None  # on which NCCL's kernels run, from the first mesh on
        self.interface: str | None = None  # of the control groups
        self._timeout = timeout
        if dist.get_backend() != "fake":
            self.interface = network.choose_interface(default_store(), dist.get_rank(), dist.get_world_size())

    @property
    def are_open(self) -> bool:
        return dist.group.WORLD is self.default

    def new(self, backend: str | None = None) -> dist.ProcessGroup:
        """One more group of all ranks."""
        group = dist.new_group(timeout=self._timeout, backend=backend)
        self.own.add(group)
        return group

    def control(self) -> dist.ProcessGroup:
        """One on the CPU, which opens a socket only to the ranks that this one talks to."""
        if dist.get_backend() == "fake":
            return self.new("fake")
        with _environment_default(_LAZY, "1"), _environment_default(network.INTERFACE, self.interface):
            return self.new("gloo")

    def abort(self) -> None:
        """Make NCCL's kernels return, with whatever is in their buffers."""
        if self.are_open and self.gpu is not None:
            abort_nccl_groups(self.gpu)

    def grid(self, device: torch.device, shards: int) -> tuple[dist.ProcessGroup, dist.ProcessGroup | None]:
        """This rank's group of shards, and its group of replicas unless that is the whole world."""
        mesh = init_device_mesh(device.type, (dist.get_world_size() // shards, shards))
        columns, rows = mesh.get_all_groups()
        for group in {columns, rows} - {self.default}:
            self.own.add(group)
            if self._timeout:
                set_timeout(self._timeout, group)
        return rows, columns if shards > 1 else None

    def set_timeout(self, timeout: timedelta) -> None:
        for group in self.own if timeout != self._timeout else ():
            set_timeout(timeout, group)
        self._timeout = timeout


@dataclass(frozen=True, eq=False)
class Mesh:
    """A transport along each direction, and what puts the collectives on them in order."""

    device: torch.device
    shard_group: Transport
    replicate_group: Transport | None
    world_group: Transport
    copier: Copier
    backend: Backend
    checks: LateChecks
    groups: Groups
    schedule: Schedule
    phases: Phases
    writes: Writes

    def wait(self) -> None:
        """Complete every collective and copy in flight."""
        for along in filter(None, (self.shard_group, self.replicate_group, self.world_group)):
            along.wait()
        self.copier.wait()
