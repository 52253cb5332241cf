"""Ends the run on every rank when one has failed, and records what the failure has left behind.

On NCCL the other ranks would sit in a kernel until the time-out. So the rank that fails writes its error to the store,
and a guard thread on each rank looks for it there. The invariant: within POLL + GRACE + LAST_CHANCE seconds of a
failure, every rank has raised or exited, and has said which rank failed first and why.

For example, rank 1 raises in `training_step` while rank 0 waits for an all-gather. Rank 0's guard finds the error, and
gives the training thread GRACE seconds to fail by itself. It then aborts NCCL, so that the training thread wakes and
raises rank 1's error. If that thread is still blocked after LAST_CHANCE seconds, the process exits.
"""

import enum
import logging
import os
import sys
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress

import torch.distributed as dist

from ..compat.device import is_out_of_memory

log = logging.getLogger(__name__)

POLL = 1.0  # seconds between a guard's looks at the store
GRACE = 4.0  # seconds for a rank to come to the same error by itself
LAST_CHANCE = 8.0  # seconds for it to raise after the abort
_MESSAGE_LENGTH = 4000


class Health(enum.IntEnum):
    """What an exception would leave behind if it struck now, from best to worst. Only SOUND shards may be saved."""

    SOUND = 0
    HALF_WRITTEN = 1  # An update or a load has written some shards, and not yet all.
    OWES_COLLECTIVE = 2  # The other ranks have launched a collective for which this rank ran out of memory.
    OUT_OF_ORDER = 3  # This rank has raised in the middle of communicating, and can take part in no more.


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
        self.health = Health.SOUND
        self.has_raised = False  # The run has ended with an exception here, so the other ranks may never come.
        self.verdict: str | None = None  # what this rank is to raise when it next turns to the others
        self.caught = ""  # an error that may have taken this rank out of step, until the ranks meet again
        self.committed = _Committed(self.end_run)
        self.explain: Callable[[BaseException], None] = lambda error: None  # adds to an error what filled the memory
        # For work that launches nothing, so that leaving it out spoils only values. A trial throws those away.
        self.committed_values = _Committed(self._end_run_outside_trial)
        self.is_in_trial = False
        self._store = store
        self._run = 0
        self._first: str | None = None
        self._guarding: tuple[threading.Thread, threading.Event] | None = None
        self._lock = threading.Lock()
        self._error_before_run = _last_uncaught()

    # This rank's own state.

    def worsen(self, health: Health) -> None:
        self.health = max(self.health, health)

    def recover_from(self, health: Health) -> None:
        if self.health is health:
            self.health = Health.SOUND

    @contextmanager
    def noting_out_of_memory(self) -> Iterator[None]:
        """Around work that the ranks leave together or not at all, such as a backward.

        If only this rank fails and the program catches that, the ranks next meet at different sync points. Their error
        then names the first cause.
        """
        try:
            yield
        except Exception as error:
            if is_out_of_memory(error):
                self.caught = f"Before that, it caught {type(error).__name__}: {error}"
                self.explain(error)
            raise

    @contextmanager
    def in_trial(self) -> Iterator[None]:
        """Around steps whose results do not count. Only a missed collective then ends the run."""
        self.is_in_trial = True
        try:
            yield
        finally:
            self.is_in_trial = False

    def forgive_in_trial(self, error: BaseException) -> None:
        """The collective that raised this will be launched after all, though perhaps with the wrong values."""
        if self.is_in_trial and self.verdict == _described(error):
            self.verdict = None

    @property
    def can_go_on(self) -> bool:
        return self.verdict is None and self.health is not Health.OUT_OF_ORDER

    def uncaught(self) -> BaseException | None:
        """The exception that is ending this program. A notebook or a shell also keeps those from before the run."""
        error = _last_uncaught()
        return None if error is self._error_before_run else error

    # Telling the other ranks.

    def start(self, abort: Callable[[], None], is_ending: Callable[[], bool]) -> None:
        """A run begins, as it does on all ranks. `abort` makes blocked collectives return."""
        self.stop()
        self._error_before_run = _last_uncaught()
        self._run += 1
        self._first = None
        stop = threading.Event()
        guard = threading.Thread(target=self._guard, args=[stop, abort, is_ending], name="fsdp_ext guard", daemon=True)
        self._guarding = guard, stop
        guard.start()

    def stop(self) -> None:
        if self._guarding:
            guard, stop = self._guarding
            self._guarding = None
            stop.set()
            guard.join(1)
        self.verdict = None

    def announce(self, error: BaseException) -> None:
        """Write the error to the store, unless another rank has failed first."""
        text = _described(error)[:_MESSAGE_LENGTH].encode(errors="replace").decode()
        with suppress(RuntimeError):
            self._store.compare_set(f"failure/{self._run}", "", text)
            self.first()
            # This rank may host the store, which would go when it exits. So it waits a little for the others to read.
            deadline = time.monotonic() + 3 * POLL
            while self._store.add(f"told/{self._run}", 0) < dist.get_world_size() and time.monotonic() < deadline:
                time.sleep(POLL / 20)

    def first(self) -> str | None:
        """The first failure of this run on any rank."""
        key = f"failure/{self._run}"
        with self._lock, suppress(RuntimeError):  # The store may have gone with the rank that hosted it.
            if self._first is None and self._store.check([key]):
                self._first = self._store.get(key).decode()
                self._store.add(f"told/{self._run}", 1)
        return self._first

    def end_run(self, error: BaseException) -> None:
        """This rank has left work that the others count on, so none can go on, even if the program catches `error`."""
        self.explain(error)
        if self.verdict is None and dist.get_world_size() > 1:
            self.verdict = _described(error)
            if not self.is_in_trial:  # There it may yet be forgiven. Otherwise it is announced as the run ends.
                self.announce(error)

    def _end_run_outside_trial(self, error: BaseException) -> None:
        if not self.is_in_trial:
            self.end_run(error)

    def _guard(self, stop: threading.Event, abort: Callable[[], None], is_ending: Callable[[], bool]) -> None:
        def ends_within(seconds: float) -> bool:
            return stop.wait(seconds) or is_ending() or self.uncaught() is not None

        while not (failure := self._first):
            if stop.wait(POLL):
                return
            self.first()
        if ends_within(GRACE):
            return
        self.verdict = failure
        log.error(failure)
        threading.Thread(target=abort, daemon=True).start()  # The abort may block too.
        if not ends_within(LAST_CHANCE):
            print(f"{failure}\nThis rank is blocked, and ends without unwinding.", file=sys.stderr, flush=True)
            os._exit(1)


def _described(error: BaseException) -> str:
    return f"fsdp_ext stops, as rank {dist.get_rank()} failed with {type(error).__name__}: {error}"


def _last_uncaught() -> BaseException | None:
    return getattr(sys, "last_value", None)
