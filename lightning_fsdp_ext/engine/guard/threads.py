"""Who may use a sharded model: its collectives must keep one order, and a forked process has no part in them."""

import os
import sys
import threading
import time
import traceback
import weakref

from ..compat.torch_private import in_backward

_PATIENCE = 0.2  # seconds for the training thread to start waiting


class Threads:
    def __init__(self) -> None:
        self.thread = threading.current_thread()  # the one that trains
        self.runs: weakref.WeakSet[object] = weakref.WeakSet()  # the models that are inside a Trainer call
        self.lock = threading.RLock()
        self._process = os.getpid()

    @property
    def is_forked(self) -> bool:
        return os.getpid() != self._process

    def admit(self, label: str) -> None:
        """Raise, before any state has changed, unless this thread may use what `label` names."""
        if self.is_forked:
            raise RuntimeError(
                f"A forked process, such as a DataLoader worker, cannot use {label}: it is sharded, and only the ranks "
                "can gather it. List its module in ignored_modules, give the worker a copy.deepcopy of that module, or "
                "use num_workers=0."
            )
        if threading.get_ident() == self.thread.ident or not self.runs or in_backward():
            return
        deadline = time.monotonic() + _PATIENCE
        while not self._trainer_waits():
            if time.monotonic() >= deadline:
                raise RuntimeError(
                    f"Another thread cannot use {label} while training goes on: it is sharded, and gathers must keep "
                    "one order. Call .cpu() on it in the hook and give the thread that copy, or wait for the thread."
                )
            time.sleep(_PATIENCE / 100)

    def acquire(self, label: str) -> None:
        self.admit(label)
        self.lock.acquire()
        if threading.get_ident() != self.thread.ident and self.runs and not (in_backward() or self._trainer_waits()):
            self.lock.release()  # the training thread has gone on since
            self.acquire(label)

    def _trainer_waits(self) -> bool:
        """As in `thread.join()` or `future.result()`. Only its stack tells that; if it wakes, it meets the lock."""
        frame = sys._current_frames().get(self.thread.ident or 0)
        if frame is None:
            return True
        is_starting = "start" in [caller.f_code.co_name for caller, _ in traceback.walk_stack(frame)][:3]
        for_good = frame.f_code.co_filename == threading.__file__ and frame.f_locals.get("timeout", 0) in (None, -1)
        return for_good and not is_starting
