"""The engine's process groups, and the ranks arranged as replicas x shards."""

from dataclasses import dataclass
from datetime import timedelta

import torch
import torch.distributed as dist

from ..state import Phases
from ..torch_compat import set_timeout
from .schedule import Schedule
from .transport import Transport, patient_threads
from .writes import Writes


class Groups:
    """Makes process groups beside the default one, which it leaves to the user."""

    def __init__(self, timeout: timedelta | None) -> None:
        self.default = dist.group.WORLD
        self.own: set[dist.ProcessGroup] = set()
        self._timeout = timeout

    @property
    def are_open(self) -> bool:
        return dist.group.WORLD is self.default

    def new(self, partition: list[range], backend: str | None = None) -> dist.ProcessGroup:
        """Divide the ranks into groups, and return this rank's."""
        with patient_threads():
            group, _ = dist.new_subgroups_by_enumeration(list(map(list, partition)), self._timeout, backend)
        self.own.add(group)
        return group

    def set_timeout(self, timeout: timedelta) -> None:
        for group in self.own if timeout != self._timeout else ():
            set_timeout(timeout, group)
        self._timeout = timeout


@dataclass(frozen=True, eq=False)
class Mesh:
    """A transport along each direction, and what puts the collectives on them in order."""

    device: torch.device
    shards: Transport
    replicas: Transport | None
    everyone: Transport
    groups: Groups
    schedule: Schedule
    phases: Phases
    writes: Writes

    def wait(self) -> None:
        """Complete every collective in flight."""
        for along in filter(None, (self.shards, self.replicas, self.everyone)):
            along.wait()
