"""Other people's collectives, and the end of the program.

A rank that waits in a metric's `compute()` or in a barrier serves nobody, so it first waits at a rendezvous.
"""

import atexit
import threading
import weakref
from collections.abc import Callable, Iterable
from contextlib import ExitStack, suppress
from typing import Any, Protocol

import torch.distributed as dist

from ..comm.mesh import Groups, Mesh
from ..comm.schedule import Pause, Schedule
from ..compat.patches import announced_collectives, announced_exit
from ..compat.torch_private import in_backward
from ..state import IDLE, Phases
from .stalls import StallMonitor

_MOST_NEEDS = 2**20  # the count of what needs interception shares a message with a checksum


class Lease:
    """Interception goes on for as long as any rank holds one."""


class Operands(Protocol):
    """The sharded tensors among a collective's arguments, of which this layer knows nothing."""

    def checksum(self) -> int: ...

    def gathered(self) -> tuple[Any, ...]: ...


class Interceptor:
    operands: Callable[[tuple[Any, ...]], Operands]  # set before the first `start`

    def __init__(
        self, groups: Groups, schedule: Schedule, monitor: StallMonitor, phases: Phases, meshes: Iterable[Mesh]
    ) -> None:
        self._phases = phases
        self.leases: weakref.WeakSet[Lease] = weakref.WeakSet()
        self.swallowed: RuntimeError | None = None  # an error that its caller may have hidden
        self._groups, self._schedule, self._monitor, self._meshes = groups, schedule, monitor, meshes
        self._running: ExitStack | None = None

    def start(self) -> Lease:
        self.leases.add(lease := Lease())
        self._schedule.threads.runs.add(lease)
        self._schedule.threads.thread = threading.current_thread()
        if self._schedule.control.size > 1 and not self._running:
            self._running = ExitStack()
            self._running.enter_context(announced_collectives(self._before_collective, self._schedule.committed))
            self._running.enter_context(self._monitor.watching())
            self._running.callback(atexit.unregister, atexit.register(self._leave))
            self._running.enter_context(announced_exit(self._leave))
        return lease

    def stop(self) -> None:
        running, self._running = self._running, None
        if running:
            running.close()

    def _before_collective(self, group: dist.ProcessGroup, method: str, args: tuple[Any, ...]) -> tuple[Any, ...]:
        schedule, is_ours = self._schedule, group in self._groups.own
        trains = threading.current_thread() is schedule.threads.thread or in_backward()
        if method == "shutdown":
            if is_ours or group is self._groups.default:
                self._leave()
        elif trains and not (schedule.failed or is_ours) and group.size() == schedule.control.size:
            with schedule.threads.lock:  # another thread's read ends first
                if schedule.busy:
                    return args
            try:
                needs = min(len(self.leases) + len(schedule.services.kept), _MOST_NEEDS - 1)
                name, operands = f"a collective outside the engine ({method})", self.operands(args)
                pause = Pause.IF_ASKED if self._phases.current is IDLE else Pause.NEVER
                spread = schedule.rendezvous(name, operands.checksum() * _MOST_NEEDS + needs, pause=pause)
                if spread.least // _MOST_NEEDS != spread.greatest // _MOST_NEEDS:
                    args = operands.gathered()
                    spread = schedule.rendezvous(name, needs)
            except RuntimeError as error:
                # Lightning swallows exceptions around its broadcast before each batch.
                self.swallowed = error if method == "broadcast" else None
                raise
            # The order is now the same on all ranks. NCCL may still deadlock where two communicators run at once.
            # Lightning's one-element broadcast before each batch takes no room on a card, and may pass a reduce.
            for mesh in self._meshes:
                if method != "broadcast" or self._phases.computing:
                    mesh.wait()
            # Ranks collect garbage at different times, so they stop only by agreement.
            if not spread.greatest % _MOST_NEEDS:
                self.stop()
        return args

    def _leave(self) -> None:
        """Serve until all ranks are done, since one of them may still be saving the model."""
        if self._schedule.threads.is_forked:
            return
        self.stop()
        if error := self._monitor.failures.uncaught():
            if self._groups.are_open and not self._schedule.failed:
                self._monitor.failures.announce(error)
            self._groups.abort()  # or the end of the process would wait for collectives that nobody joins
        elif not self._schedule.failed and self._groups.are_open:
            # Rank zero may work alone for hours. A rank that fails closes its sockets, and reports that itself.
            with suppress(RuntimeError), self._monitor.without_timeout():
                self._schedule.rendezvous("the end of the program")
        self._monitor.failures.stop()
        self._schedule.services.kept.update(dict.fromkeys(self._schedule.services.kept))  # nobody is left to serve
