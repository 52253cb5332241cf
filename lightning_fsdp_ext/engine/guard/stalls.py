"""Explains a stall: what this rank waits for, and where the others are.

A thread of its own reads the running thread's stack, so that a step pays nothing. Only messages depend on what it sees.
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

import torch.distributed as dist

from ..state import BACKWARD, Phases
from .failures import Failures
from .threads import Threads

log = logging.getLogger(__name__)

PATIENCE = 30.0  # seconds
_NAMED = 10
_FOREVER = timedelta(days=365)  # gloo has no wait without a time-out
_TRANSPORT = str(Path(__file__).parents[1] / "comm" / "transport.py")
_LIBRARIES = (str(Path(__file__).parents[2]), sysconfig.get_path("stdlib"), sysconfig.get_path("purelib"), "<frozen")


class StallMonitor:
    def __init__(self, phases: Phases, store: dist.Store) -> None:
        self.threads = Threads()
        self.failures = Failures(store)
        self.timeout: timedelta | None = None
        # The schedule counts its work, its finished rounds and its collectives, and says what it waits for.
        self.activity = self.rounds = self.launched = 0
        self.issued = 0  # collectives that this rank has handed to a backend
        self.waiting_for = ""
        self.is_device_busy: Callable[[], bool] = lambda: False
        self._phases, self._store = phases, store
        self._rank, self._size = dist.get_rank(), dist.get_world_size()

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
        ranks: dict[str, list[int]] = defaultdict(list)
        said = self._reports()
        for rank, (_, where) in sorted(said.items()):
            if rank != self._rank:
                ranks[where].append(rank)
        if max(map(len, ranks.values()), default=0) < _NAMED - 1:  # so all that spoke are among them
            ranks["has not said where it is"] = sorted(set(range(self._size)) - {self._rank, *said})
        lines = [f"  Rank {some_ranks(members)} {where}." for where, members in ranks.items() if members]
        return "\n".join([f"Rank {self._rank} waits for {self.waiting_for}.", *lines])

    def _report(self, where: str) -> None:
        """Ranks that stall have finished the same rounds. Of those in one place, only the first few are named."""
        with suppress(RuntimeError):  # the store may have gone with the rank that served it
            if self._store.add(f"stall/{self.rounds}/{zlib.crc32(where.encode())}/{self.launched}", 1) <= _NAMED:
                line = json.dumps([self._rank, self.launched, where])
                self._store.append(f"stall/{self.rounds}", line + "\n")  # type: ignore[attr-defined]

    def _reports(self) -> dict[int, tuple[int, str]]:
        with suppress(RuntimeError):
            if self._store.check([key := f"stall/{self.rounds}"]):
                return {rank: (count, at) for rank, count, at in map(json.loads, self._store.get(key).splitlines())}
        return {}

    def _watch(self, stop: threading.Event) -> None:
        activity, since, published, reported = -1, 0.0, "", False
        while not stop.wait(min(self._patience(), 6) / 6):
            if self.activity != activity:
                activity, since, published, reported = self.activity, time.monotonic(), "", False
            idle = time.monotonic() - since
            # Every rank goes quiet in a stall, so each says where it is before any of them needs to know.
            if idle < self._patience() / 3:
                continue
            waiting, where = self._look()
            if where != published and (waiting or idle < 2 * PATIENCE):
                self._report(published := where)
            if idle >= PATIENCE and not reported and (waiting or (idle < 2 * PATIENCE and self._waits_unseen())):
                reported = True
                blocked = "" if waiting else f" The host {where}, probably blocked on a value from the device."
                log.warning(f"fsdp_ext has made no progress for {idle:.0f} s.{blocked} {self.explain()}")

    def _patience(self) -> float:
        return min(PATIENCE, self.timeout.total_seconds()) if self.timeout else PATIENCE

    def _waits_unseen(self) -> bool:
        """NCCL blocks a stream and lets the host go on, until that needs a value."""
        return any(count < self.launched for count, _ in self._reports().values()) or self.is_device_busy()

    def _look(self) -> tuple[bool, str]:
        """Whether this rank is blocked in one of the engine's collectives, and where it is in the user's code."""
        frames = sys._current_frames()
        del frames[threading.get_ident()]  # a cycle through this frame would keep the others, and their tensors
        # On CUDA the wait may be on autograd's thread.
        waiting = any(frame.f_code.co_filename == _TRANSPORT for frame in frames.values())
        own = _own_frames(frames.get(self.threads.thread.ident or 0))
        phase = BACKWARD if self._phases.running_pass else self._phases.current
        where = f"in {' < '.join(own[:3]) or 'a library'} (phase: {phase.value})"
        return waiting, f"waits for {self.waiting_for}, {where}" if waiting else f"is {where}"


def some_ranks(ranks: list[int]) -> str:
    return ", ".join(map(str, ranks[:8])) + (", ..." if len(ranks) > 8 else "")


def _own_frames(frame: FrameType | None) -> list[str]:
    stack = traceback.walk_stack(frame) if frame else ()
    codes = [(frame.f_code, line) for frame, line in stack if not frame.f_code.co_filename.startswith(_LIBRARIES)]
    return [f"{code.co_name} ({os.path.basename(code.co_filename)}:{line})" for code, line in codes]
