"""The ranks of one save or load: what fails on one of them raises on all."""

import operator
import pickle
import weakref
from collections import deque
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any, TypeVar

import torch.distributed as dist

from lightning_fsdp_ext.engine import ControlGroup, World

_T = TypeVar("_T")
_BACKLOG = 2  # copies in host memory; ModelCheckpoint saves its best and its last back to back
_controls: "weakref.WeakKeyDictionary[World, ControlGroup]" = weakref.WeakKeyDictionary()


def open_world() -> World | None:
    """Unlike `World.get`, this never communicates."""
    world = World.latest
    return world if world and world.groups.are_open else None


class Team:
    """A team for a background thread has a process group of its own, and stays clear of the schedule."""

    def __init__(self, background: bool = False) -> None:
        self._world = world = open_world() or (World.get() if dist.is_initialized() else None)
        self._control = world.control if world else None
        self.rank, self.size = (world.control.rank, world.size) if world else (0, 1)
        if world and background:
            if world not in _controls:
                _controls[world] = ControlGroup(world.groups.control(), world.monitor)
                _controls[world].all_reduce_max([0])  # opens its sockets, while all ranks are here
            self._world, self._control = None, _controls[world]

    def agree(self, what: str, work: Callable[[], _T], merge: Callable[[_T, _T], _T], share: bool = True) -> _T:
        """The ranks' results, merged in their order. Unless they `share` that, only rank zero has all of it."""
        result: Any = None
        error = None
        try:
            result = work()
        except Exception as caught:
            error = caught
        failure = error and (self.rank, _portable(error))

        def merged(first: Any, second: Any) -> Any:
            return (failed, None) if (failed := first[0] or second[0]) else (None, merge(first[1], second[1]))

        try:
            if self._world:
                with self._world.schedule.committed:  # the other ranks may be inside a gather that this one owes them
                    self._world.schedule.rendezvous(what, remedy="Save and load checkpoints on all ranks together.")
            if self._control:
                failure, result = self._control.reduce((failure, result), merged)
                failure, shared = self._control.broadcast((failure, result if share else None))
                result = shared if share else result
        finally:
            if error:  # the first cause, also where it kept the ranks from meeting
                raise error
        if failure:
            raise failure[1] from RuntimeError(f"Rank {failure[0]} failed during {what}.")
        return result

    def gather(self, what: str, work: Callable[[], list[_T]]) -> list[_T]:
        """On rank zero, all ranks' lists end to end."""
        return self.agree(what, work, operator.add, share=False)

    def first(self, what: str, work: Callable[[], _T]) -> _T:
        """Rank zero works alone, and all get its result."""
        own: Any = work if self.rank == 0 else lambda: None
        return self.agree(what, own, lambda first, _: first)

    def local(self, what: str, work: Callable[[], _T]) -> _T:
        """This rank's result, which stays here."""
        results: list[_T] = []
        self.agree(what, lambda: results.append(work()), lambda *_: None)
        return results[0]


class Backlog:
    """Writes and removals that run in order on a thread. All ranks add the same writes."""

    def __init__(self) -> None:
        self._thread: ThreadPoolExecutor | None = None
        self._jobs: deque[tuple[Future[None], bool]] = deque()

    def __bool__(self) -> bool:
        return bool(self._jobs)

    def add(self, job: Callable[[], object], holds_copy: bool) -> None:
        previous = self._jobs[-1][0] if self._jobs else None

        def run() -> None:
            if previous:
                previous.result()  # an old checkpoint is not removed if the new one failed
            job()

        self._thread = self._thread or ThreadPoolExecutor(1, "checkpoint")
        self._jobs.append((self._thread.submit(run), holds_copy))

    def make_room(self) -> bool:
        """Wait until another copy may be taken. False if a job has failed."""
        while self._jobs and (self._jobs[0][0].done() or sum(copy for _, copy in self._jobs) >= _BACKLOG):
            if self._jobs[0][0].exception():
                return False
            self._jobs.popleft()
        return True

    def finish(self) -> None:
        """Wait for all jobs, and raise the first failure."""
        jobs, self._jobs = self._jobs, deque()
        if self._thread:
            self._thread.shutdown()
            self._thread = None
        for job, _ in jobs:
            job.result()


def _portable(error: Exception) -> Exception:
    try:
        return pickle.loads(pickle.dumps(error))
    except Exception:
        return RuntimeError(f"{type(error).__name__}: {error}")
