"""Explains a stall: what this rank waits for, and where the others are.

It watches from a thread of its own and reads the running thread's stack, so a step pays nothing for it.
"""

import logging
import os
import sys
import sysconfig
import threading
import time
import traceback
from collections import defaultdict
from contextlib import suppress
from types import FrameType

import torch.distributed as dist

from .schedule import Schedule, some_ranks

log = logging.getLogger(__name__)

PATIENCE = 30.0  # seconds
_ENGINE = os.path.dirname(__file__)
_LIBRARIES = (
    os.path.dirname(os.path.dirname(_ENGINE)),
    *(sysconfig.get_path(name) for name in ("stdlib", "purelib")),
    "<frozen",
)


class StallMonitor:
    def __init__(self, schedule: Schedule, store: dist.Store, rank: int) -> None:
        self.thread = threading.current_thread()  # the one that trains
        self.timeout = float("inf")
        self._schedule = schedule
        self._store = store
        self._rank = rank
        self._stop = threading.Event()
        self._watcher: threading.Thread | None = None

    def start(self) -> None:
        self._stop.clear()
        self._watcher = threading.Thread(target=self._watch, name="fsdp_ext monitor", daemon=True)
        self._watcher.start()

    def stop(self) -> None:
        self._stop.set()
        if self._watcher:
            self._watcher.join(1)

    def explain(self) -> str:
        """What this rank waits for, and where the other ranks last said they were."""
        ranks: dict[str, list[int]] = defaultdict(list)
        with suppress(RuntimeError):  # the store may have gone with the rank that served it
            for rank in range(self._schedule.channel.size):
                if rank != self._rank:
                    where = self._store.get(str(rank)).decode() if self._store.check([str(rank)]) else ""
                    ranks[where or "has not said where it is"].append(rank)
        lines = [f"Rank {self._rank} waits for {self._schedule.waiting_for}."]
        return "\n".join(lines + [f"  Rank {some_ranks(members)} {where}." for where, members in ranks.items()])

    def _watch(self) -> None:
        activity, since, published, reported = -1, 0.0, "", False
        while not self._stop.wait(min(PATIENCE, self.timeout, 6) / 6):
            if self._schedule.activity != activity:
                activity, since, reported = self._schedule.activity, time.monotonic(), False
            idle = time.monotonic() - since
            # Every rank goes quiet in a stall, so each says where it is before any of them needs to know.
            waiting, where = self._look() if idle >= min(PATIENCE, self.timeout) / 3 else (False, "")
            if where != published:
                with suppress(RuntimeError):
                    self._store.set(str(self._rank), published := where)
            if waiting and idle >= PATIENCE and not reported:
                reported = True
                log.warning(f"fsdp_ext has made no progress for {idle:.0f} s. {self.explain()}")

    def _look(self) -> tuple[bool, str]:
        """Whether this rank is blocked in one of the engine's collectives, and where it is in the user's code."""
        frames = sys._current_frames()
        del frames[threading.get_ident()]  # a cycle through this frame would keep the others, and their tensors
        # On CUDA the wait may be on autograd's thread.
        waiting = any(frame.f_code.co_filename == os.path.join(_ENGINE, "transport.py") for frame in frames.values())
        own = _own_frames(frames.get(self.thread.ident or 0))
        where = f"in {' < '.join(own[:3])}" if own else "in a library"
        return waiting, f"waits for {self._schedule.waiting_for}, {where}" if waiting else f"is {where}"


def _own_frames(frame: FrameType | None) -> list[str]:
    stack = traceback.walk_stack(frame) if frame else ()
    codes = [(frame.f_code, line) for frame, line in stack if not frame.f_code.co_filename.startswith(_LIBRARIES)]
    return [f"{code.co_name} ({os.path.basename(code.co_filename)}:{line})" for code, line in codes]
