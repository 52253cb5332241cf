"""Notices other people's collectives, and the end of the program.

A rank that blocks in a metric's `compute()`, in a barrier or at exit cannot serve another rank that still reads a
sharded tensor. So the `World` first waits at a sync point, where it does serve. torch and Python have no hooks for
these moments, so the interceptor patches them, but only while some rank has a sharded tensor that another may read.

For example, rank 0 logs `p.cpu()` while rank 1 has gone on to `dist.barrier()`. Rank 1 waits at the sync point, serves
the gather of `p`, and enters the barrier once rank 0 has come to the same sync point.
"""

import atexit
from collections.abc import Callable
from contextlib import ExitStack
from typing import Any

import torch.distributed as dist

from ..compat.patches import announced_collectives, announced_exit
from .stalls import StallMonitor

# Gets the group, the name of its method and the arguments. It returns the arguments to use.
BeforeCollective = Callable[[dist.ProcessGroup, str, tuple[Any, ...]], tuple[Any, ...]]


class Interceptor:
    def __init__(self, monitor: StallMonitor, before_collective: BeforeCollective, at_exit: Callable[[], None]) -> None:
        self._monitor = monitor
        self._before_collective = before_collective
        self._at_exit = at_exit
        self._running: ExitStack | None = None

    def start(self) -> None:
        if self._running:
            return
        self._running = ExitStack()
        self._running.enter_context(announced_collectives(self._before_collective, self._monitor.failures.committed))
        self._running.enter_context(self._monitor.watching())
        self._running.enter_context(announced_exit(self._at_exit))
        atexit.register(self._at_exit)
        self._running.callback(atexit.unregister, self._at_exit)

    def stop(self) -> None:
        running = self._running
        self._running = None
        if running:
            running.close()
