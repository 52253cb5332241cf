"""Explains a stall: what this rank waits for, and where the others are.

A thread of its own reads the running thread's stack, so that a step pays nothing. Only messages depend on what it sees.
"""

import logging
import os
import sys
import sysconfig
import threading
import time
import traceback
from collections import defaultdict
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from types import FrameType

import torch.distributed as dist

from ..state import BACKWARD, Phases
from ..torch_compat import default_store
from .callers import Callers

log = logging.getLogger(__name__)

PATIENCE = 30.0  # seconds
_TRANSPORT = str(Path(__file__).with_name("transport.py"))
_LIBRARIES = (str(Path(__file__).parents[2]), sysconfig.get_path("stdlib"), sysconfig.get_path("purelib"), "<frozen")


class StallMonitor:
    def __init__(self, phases: Phases) -> None:
        self.callers = Callers()
        self.timeout = float("inf")
        self.activity, self.waiting_for = 0, ""  # the schedule counts its work, and says what it waits for
        self._phases = phases
        self._store = dist.PrefixStore("fsdp_ext", default_store())
        self._rank, self._size = dist.get_rank(), dist.get_world_size()

    @contextmanager
    def watching(self) -> Iterator[None]:
        stop = threading.Event()
        watcher = threading.Thread(target=self._watch, args=[stop], name="fsdp_ext monitor", daemon=True)
        watcher.start()
        yield
        stop.set()
        watcher.join(1)

    def all_arrive(self, name: str, seconds: float) -> bool:
        """Whether all ranks call this in time. It uses no collective, so it is safe wherever the others are."""
        deadline = time.monotonic() + seconds
        count = self._store.add(name, 1)
        while count < self._size and time.monotonic() < deadline:
            time.sleep(seconds / 200)
            count = self._store.add(name, 0)
        return count >= self._size

    def explain(self) -> str:
        """What this rank waits for, and where the other ranks last said they were."""
        ranks: dict[str, list[int]] = defaultdict(list)
        with suppress(RuntimeError):  # the store may have gone with the rank that served it
            for rank in range(self._size):
                if rank != self._rank:
                    where = self._store.get(str(rank)).decode() if self._store.check([str(rank)]) else ""
                    ranks[where or "has not said where it is"].append(rank)
        lines = [f"Rank {self._rank} waits for {self.waiting_for}."]
        return "\n".join(lines + [f"  Rank {some_ranks(members)} {where}." for where, members in ranks.items()])

    def _watch(self, stop: threading.Event) -> None:
        activity, since, published, reported = -1, 0.0, "", False
        while not stop.wait(min(PATIENCE, self.timeout, 6) / 6):
            if self.activity != activity:
                activity, since, reported = self.activity, time.monotonic(), False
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
        waiting = any(frame.f_code.co_filename == _TRANSPORT for frame in frames.values())
        own = _own_frames(frames.get(self.callers.thread.ident or 0))
        phase = BACKWARD if self._phases.running_pass else self._phases.current
        where = f"in {' < '.join(own[:3]) or 'a library'} (phase: {phase.value})"
        return waiting, f"waits for {self.waiting_for}, {where}" if waiting else f"is {where}"


def some_ranks(ranks: list[int]) -> str:
    return ", ".join(map(str, ranks[:8])) + (", ..." if len(ranks) > 8 else "")


def _own_frames(frame: FrameType | None) -> list[str]:
    stack = traceback.walk_stack(frame) if frame else ()
    codes = [(frame.f_code, line) for frame, line in stack if not frame.f_code.co_filename.startswith(_LIBRARIES)]
    return [f"{code.co_name} ({os.path.basename(code.co_filename)}:{line})" for code, line in codes]
