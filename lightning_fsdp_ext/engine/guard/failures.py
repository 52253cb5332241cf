"""Ends every rank when one has failed.

On NCCL the others would sit in a kernel until the time-out. So the one that fails leaves word in the store, where a
thread of each rank looks for it.
"""

import logging
import os
import sys
import threading
import time
from collections.abc import Callable
from contextlib import suppress

import torch.distributed as dist

from ..compat.device import is_out_of_memory

log = logging.getLogger(__name__)

# Seconds between looks; for a rank to come to the same error by itself; and then for it to raise ours.
POLL, GRACE, LAST_CHANCE = 1.0, 4.0, 8.0


class _Committed:
    """A context for work that the other ranks count on, such as a collective that all have agreed to launch.

    A rank that runs out of memory there cannot go on, even if the program catches the error: its next collective
    would pair with the one that it left out. So the run ends on all ranks.
    """

    def __init__(self, end_run: Callable[[BaseException], None]) -> None:
        self._end_run = end_run

    def __enter__(self) -> None:
        pass

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        if error is not None and is_out_of_memory(error):
            self._end_run(error)


class Failures:
    def __init__(self, store: dist.Store) -> None:
        self.verdict: str | None = None  # what this rank is to raise when it next turns to the others
        self.committed = _Committed(self._end_run)
        self._store = store
        self._run = 0
        self._first: str | None = None
        self._guarding: tuple[threading.Thread, threading.Event] | None = None
        self._lock = threading.Lock()
        self._earlier_error = _last_uncaught()

    def start(self, abort: Callable[[], None], is_ending: Callable[[], bool]) -> None:
        """A run begins, as it does on all ranks. `abort` makes blocked collectives return."""
        self.stop()
        self._earlier_error = _last_uncaught()
        self._run, self._first, stop = self._run + 1, None, threading.Event()
        guard = threading.Thread(target=self._guard, args=[stop, abort, is_ending], name="fsdp_ext guard", daemon=True)
        self._guarding = guard, stop
        guard.start()

    def stop(self) -> None:
        if self._guarding:
            (guard, stop), self._guarding = self._guarding, None
            stop.set()
            guard.join(1)
        self.verdict = None

    def uncaught(self) -> BaseException | None:
        """The exception that is ending this program. A notebook or a shell also keeps those from before the run."""
        error = _last_uncaught()
        return None if error is self._earlier_error else error

    def announce(self, error: BaseException) -> None:
        """This rank may serve the store, so it waits a little for the others to read that."""
        text = _described(error)
        with suppress(RuntimeError):
            self._store.compare_set(f"failure/{self._run}", "", text[:4000].encode(errors="replace").decode())
            self.first()
            deadline = time.monotonic() + 3 * POLL
            while self._store.add(f"told/{self._run}", 0) < dist.get_world_size() and time.monotonic() < deadline:
                time.sleep(POLL / 20)

    def first(self) -> str | None:
        """The first failure of this run on any rank."""
        with self._lock, suppress(RuntimeError):  # the store may have gone with the rank that served it
            if self._first is None and self._store.check([key := f"failure/{self._run}"]):
                self._first = self._store.get(key).decode()
                self._store.add(f"told/{self._run}", 1)
        return self._first

    def _end_run(self, error: BaseException) -> None:
        if self.verdict is None and dist.get_world_size() > 1:
            self.verdict = _described(error)
            self.announce(error)

    def _guard(self, stop: threading.Event, abort: Callable[[], None], is_ending: Callable[[], bool]) -> None:
        while not (failure := self._first):
            if stop.wait(POLL):
                return
            self.first()
        if stop.wait(GRACE) or is_ending() or self.uncaught():
            return
        self.verdict = failure
        log.error(failure)
        threading.Thread(target=abort, daemon=True).start()  # it may block too
        if not (stop.wait(LAST_CHANCE) or is_ending() or self.uncaught()):
            print(f"{failure}\nThis rank is blocked, and ends without unwinding.", file=sys.stderr, flush=True)
            os._exit(1)


def _described(error: BaseException) -> str:
    return f"fsdp_ext stops, as rank {dist.get_rank()} failed with {type(error).__name__}: {error}"


def _last_uncaught() -> BaseException | None:
    return getattr(sys, "last_value", None)
