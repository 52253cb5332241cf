"""Explains a stall: what this rank waits for, and where the other ranks are.

A hung job otherwise says nothing until its timeout. On each rank a background thread watches a counter that the
schedule advances. When the counter stops, the thread reads the training thread's stack and posts its place to the
store, which works even when no collective can. Invariant: what the thread sees decides only the text of messages.

Example: rank 1 sleeps in a callback, while rank 0 waits for a gather. After 10 s both post their places. After 30 s
rank 0 logs "Rank 0 waits for the gather of (root). Rank 1 is in on_train_batch_start (train.py:12) (phase: idle)."
"""

import json
import logging
import os
import sys
import sysconfig
import threading
import time
import traceback
import zlib
from collections import defaultdict
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from datetime import timedelta
from pathlib import Path
from types import FrameType
from typing import NamedTuple

import torch.distributed as dist

from ..state import BACKWARD, Phases
from .failures import Failures
from .threads import Threads

log = logging.getLogger(__name__)

PATIENCE = 30.0  # seconds without progress before a waiting rank logs a warning
_LONGEST_POLL = 1.0  # seconds between two looks at the counter
_REPORTS_PER_PLACE = 10  # Further ranks in one place post nothing, so that a large job does not flood the store.
_RANKS_SHOWN = 8
_FRAMES_SHOWN = 3
_FOREVER = timedelta(days=365)  # gloo has no wait without a timeout
_TRANSPORT = str(Path(__file__).parents[1] / "comm" / "transport.py")
_LIBRARIES = (str(Path(__file__).parents[2]), sysconfig.get_path("stdlib"), sysconfig.get_path("purelib"), "<frozen")


class _Report(NamedTuple):
    """What a rank posts to the store when it makes no progress."""

    rank: int
    launched: int
    place: str


class StallMonitor:
    def __init__(self, phases: Phases, store: dist.Store) -> None:
        self.threads = Threads()
        self.failures = Failures(store)
        self.timeout: timedelta | None = None
        # The schedule keeps these four up to date.
        self.activity = 0  # changes whenever this rank makes progress
        self.rounds = 0  # that this rank has finished
        self.launched = 0  # requests that this rank has launched
        self.waiting_for = ""
        self.issued = 0  # collectives that the transports have handed to a backend
        self.is_device_busy: Callable[[], bool] = lambda: False
        self._phases = phases
        self._store = store
        self._rank = dist.get_rank()
        self._size = dist.get_world_size()

    @contextmanager
    def watching(self) -> Iterator[None]:
        stop = threading.Event()
        watcher = threading.Thread(target=self._watch, args=[stop], name="fsdp_ext monitor", daemon=True)
        watcher.start()
        yield
        stop.set()
        watcher.join(1)

    @contextmanager
    def without_timeout(self) -> Iterator[None]:
        """Around a wait that DDP does not have, and that therefore must not fail because another rank is slow."""
        timeout = self.timeout
        self.timeout = _FOREVER
        try:
            yield
        finally:
            self.timeout = timeout

    def explain(self) -> str:
        """What this rank waits for, and where the other ranks last said they were."""
        reports = self._reports()
        ranks_by_place: dict[str, list[int]] = defaultdict(list)
        for rank, report in sorted(reports.items()):
            if rank != self._rank:
                ranks_by_place[report.place].append(rank)
        # A rank without a report may just have found its place full. This rank may hold one of that place's reports.
        may_be_cut_off = any(len(ranks) + 1 >= _REPORTS_PER_PLACE for ranks in ranks_by_place.values())
        silent = sorted(set(range(self._size)) - {self._rank, *reports})
        if silent and not may_be_cut_off:
            ranks_by_place["has not said where it is"] = silent
        lines = [f"  Rank {some_ranks(ranks)} {place}." for place, ranks in ranks_by_place.items()]
        return "\n".join([f"Rank {self._rank} waits for {self.waiting_for}.", *lines])

    @property
    def _reports_key(self) -> str:
        """Ranks in one stall have finished the same number of rounds, so this key holds no earlier stall's reports."""
        return f"stall/{self.rounds}"

    def _report(self, place: str) -> None:
        counter_key = f"{self._reports_key}/{zlib.crc32(place.encode())}/{self.launched}"
        with suppress(RuntimeError):  # The store may have gone with the rank that served it.
            if self._store.add(counter_key, 1) <= _REPORTS_PER_PLACE:
                line = json.dumps(_Report(self._rank, self.launched, place))
                self._store.append(self._reports_key, line + "\n")  # type: ignore[attr-defined]

    def _reports(self) -> dict[int, _Report]:
        """The latest report of each rank that has posted one."""
        key = self._reports_key
        with suppress(RuntimeError):  # The store may have gone with the rank that served it.
            if self._store.check([key]):
                reports = [_Report(*json.loads(line)) for line in self._store.get(key).splitlines()]
                return {report.rank: report for report in reports}
        return {}

    def _watch(self, stop: threading.Event) -> None:
        last_activity = -1
        last_progress = 0.0
        posted_place = ""
        has_warned = False
        while not stop.wait(min(self._seconds_before_posting() / 2, _LONGEST_POLL)):
            if self.activity != last_activity:
                last_activity = self.activity
                last_progress = time.monotonic()
                posted_place = ""
                has_warned = False
            idle = time.monotonic() - last_progress
            if idle < self._seconds_before_posting():
                continue
            is_waiting, place = self._look()
            # A rank that is long outside the engine, as between two Trainer calls, stops using the store.
            is_recent = idle < 2 * PATIENCE
            if place != posted_place and (is_waiting or is_recent):
                posted_place = place
                self._report(place)
            if has_warned or idle < PATIENCE:
                continue
            if is_waiting or (is_recent and self._may_wait_on_device()):
                has_warned = True
                blocked = "" if is_waiting else f" The host {place}, probably blocked on a value from the device."
                log.warning(f"fsdp_ext has made no progress for {idle:.0f} s.{blocked} {self.explain()}")

    def _seconds_before_posting(self) -> float:
        """Every rank posts its place well before any rank needs it, for the warning or for a timeout's error."""
        needed_after = min(PATIENCE, self.timeout.total_seconds()) if self.timeout else PATIENCE
        return needed_after / 3

    def _may_wait_on_device(self) -> bool:
        """NCCL blocks only a stream. The host goes on until it needs a value, and then waits outside the engine."""
        another_rank_is_behind = any(report.launched < self.launched for report in self._reports().values())
        return another_rank_is_behind or self.is_device_busy()

    def _look(self) -> tuple[bool, str]:
        """Whether this rank is blocked in one of the engine's collectives, and where it is in the user's code."""
        frames = sys._current_frames()
        # This thread's own frame would form a cycle with `frames`, and keep the other frames and their tensors alive.
        del frames[threading.get_ident()]
        # All threads count, because on CUDA the wait may be on autograd's thread.
        is_waiting = any(frame.f_code.co_filename == _TRANSPORT for frame in frames.values())
        calls = _users_calls(frames.get(self.threads.thread.ident or 0))
        callers = " < ".join(calls[:_FRAMES_SHOWN]) or "a library"
        phase = BACKWARD if self._phases.running_pass else self._phases.current
        place = f"in {callers} (phase: {phase.value})"
        if is_waiting:
            return True, f"waits for {self.waiting_for}, {place}"
        return False, f"is {place}"


def some_ranks(ranks: list[int]) -> str:
    """A list of ranks for a message, shortened if it is long."""
    shown = ", ".join(map(str, ranks[:_RANKS_SHOWN]))
    return f"{shown}, ..." if len(ranks) > _RANKS_SHOWN else shown


def _users_calls(innermost: FrameType | None) -> list[str]:
    """The calls on a thread's stack that are not in a library, innermost first."""
    if innermost is None:
        return []
    calls = []
    for frame, line in traceback.walk_stack(innermost):
        code = frame.f_code
        if not code.co_filename.startswith(_LIBRARIES):
            calls.append(f"{code.co_name} ({os.path.basename(code.co_filename)}:{line})")
    return calls
