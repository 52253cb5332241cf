"""Which threads and processes may use a sharded model.

A read of a sharded tensor is a collective, and a rank must launch its collectives in one order. So during a run only
the training thread and autograd's may read one. Another thread may too while the training thread waits for it, as in
`executor.submit(log, p).result()`. A forked process, such as a DataLoader worker, has no process group and never may.
"""

import os
import threading
import time
import weakref

from ..compat.guesses import waits_for_another_thread
from ..compat.torch_private import in_backward

_PATIENCE = 0.2  # seconds for the training thread to start waiting


class Threads:
    def __init__(self) -> None:
        self.thread = threading.current_thread()  # the training thread
        self.runs: weakref.WeakSet[object] = weakref.WeakSet()  # the models whose run is not over
        self.lock = threading.RLock()  # held by the thread that is in the schedule
        self._process = os.getpid()

    @property
    def is_forked(self) -> bool:
        return os.getpid() != self._process

    @property
    def is_training_thread(self) -> bool:
        """Autograd's thread counts too, since the training thread waits for it."""
        return threading.get_ident() == self.thread.ident or in_backward()

    def admit(self, label: str) -> None:
        """Raise, before any state has changed, unless this thread may use what `label` names."""
        if self.is_forked:
            raise RuntimeError(
                f"A forked process, such as a DataLoader worker, cannot use {label}: it is sharded, and only the ranks "
                "can gather it. List its module in ignored_modules, give the worker a copy.deepcopy of that module, or "
                "use num_workers=0."
            )
        if self.is_training_thread:
            return
        deadline = time.monotonic() + _PATIENCE
        while not self._may_go_on():
            if time.monotonic() >= deadline:
                raise RuntimeError(
                    f"Another thread cannot use {label} while training goes on: it is sharded, and gathers must keep "
                    "one order. Call .cpu() on it in the hook and give the thread that copy, or wait for the thread."
                )
            time.sleep(_PATIENCE / 100)

    def acquire(self, label: str) -> None:
        """Admit this thread, and take the lock."""
        if self.is_training_thread and not self.is_forked:
            self.lock.acquire()
            return
        while True:
            self.admit(label)
            self.lock.acquire()
            if self._may_go_on():
                return
            self.lock.release()  # The training thread has stopped waiting since `admit`.

    def _may_go_on(self) -> bool:
        return self.is_training_thread or not self.runs or waits_for_another_thread(self.thread)
