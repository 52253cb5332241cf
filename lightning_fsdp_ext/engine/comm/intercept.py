"""Other people's collectives, and the end of the program.

A rank that waits in a metric's `compute()` or in a barrier serves nobody, so it first waits at a rendezvous.
"""

import atexit
import sys
import threading
import weakref
from collections.abc import Iterable
from contextlib import ExitStack, suppress

import torch.distributed as dist

from ..patches import announced_collectives
from ..torch_compat import in_backward
from .mesh import Groups, Mesh
from .schedule import Schedule
from .stalls import StallMonitor


class Lease:
    """Interception goes on for as long as any rank holds one."""


class Interceptor:
    def __init__(self, groups: Groups, schedule: Schedule, monitor: StallMonitor, meshes: Iterable[Mesh]) -> None:
        self.leases: weakref.WeakSet[Lease] = weakref.WeakSet()
        self.swallowed: RuntimeError | None = None  # an error that its caller may have hidden
        self._groups, self._schedule, self._monitor, self._meshes = groups, schedule, monitor, meshes
        self._running: ExitStack | None = None

    def start(self) -> Lease:
        self.leases.add(lease := Lease())
        self._monitor.thread = threading.current_thread()
        if self._schedule.control.size > 1 and not self._running:
            self._running = ExitStack()
            self._running.enter_context(announced_collectives(self._before_collective))
            self._running.enter_context(self._monitor.watching())
            self._running.callback(atexit.unregister, atexit.register(self._leave))
        return lease

    def stop(self) -> None:
        running, self._running = self._running, None
        if running:
            running.close()

    def _before_collective(self, group: dist.ProcessGroup, method: str) -> None:
        schedule, is_ours = self._schedule, group in self._groups.own
        trains = threading.current_thread() is self._monitor.thread or in_backward()
        if method == "shutdown":
            if is_ours or group is self._groups.default:
                self._leave()
        elif trains and not (schedule.failed or schedule.busy or is_ours) and group.size() == schedule.control.size:
            try:
                leases = schedule.rendezvous(f"a collective outside the engine ({method})", len(self.leases))
            except RuntimeError as error:
                # Lightning swallows exceptions around its broadcast before each batch.
                self.swallowed = error if method == "broadcast" else None
                raise
            # The order is now the same on all ranks. NCCL may still deadlock where two communicators run at once.
            for mesh in self._meshes:
                mesh.wait()
            if not leases.greatest:  # ranks collect garbage at different times, so they stop only by agreement
                self.stop()

    def _leave(self) -> None:
        """Serve until all ranks are done, since one of them may still be saving the model."""
        self.stop()
        if not self._schedule.failed and not hasattr(sys, "last_value") and self._groups.are_open:
            with suppress(RuntimeError):  # a rank that failed reports that itself
                self._schedule.rendezvous("the end of the program")
