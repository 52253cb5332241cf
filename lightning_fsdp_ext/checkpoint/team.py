"""The ranks of one save or load, and the queue of background saves.

File I/O can fail on one rank alone, which would leave the others waiting in the next collective. So each phase runs
through `Team.agree`, and what fails on one rank raises on all. For example, if rank 3's disk is full, every rank
raises rank 3's OSError, and no rank commits the checkpoint.
"""

import operator
import pickle
import weakref
from collections import deque
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any, TypeVar

import torch.distributed as dist

from lightning_fsdp_ext.engine import ControlGroup, World, sync_points

_T = TypeVar("_T")
_Failure = tuple[int, Exception]  # a rank and its error
_Outcome = tuple[_Failure | None, Any]  # the lowest rank's failure, or else the result
_MAX_HOST_COPIES = 2  # ModelCheckpoint saves its best and its last checkpoint back to back.
_background_groups: "weakref.WeakKeyDictionary[World, ControlGroup]" = weakref.WeakKeyDictionary()


def open_world() -> World | None:
    """The current world, if its process groups are open. Unlike `World.get`, this never communicates."""
    world = World.latest
    return world if world and world.groups.are_open else None


class Team:
    """All ranks. A team for a `background` thread has a process group of its own, and never uses the schedule."""

    def __init__(self, background: bool = False) -> None:
        world = open_world()
        if world is None and dist.is_initialized():
            world = World.get()
        self.rank = world.control.rank if world else 0
        self.size = world.size if world else 1
        self._world = world
        self._control = world.control if world else None
        if world and background:
            self._world = None
            self._control = _background_group(world)

    def agree(self, what: str, work: Callable[[], _T], merge: Callable[[_T, _T], _T], share: bool = True) -> _T:
        """Run `work` on each rank, and merge the results in rank order. Without `share`, only rank zero gets that."""
        result: Any = None
        error = None
        failure = None
        try:
            result = work()
        except Exception as caught:
            error = caught
            failure = (self.rank, _picklable(caught))

        def merge_outcomes(lower_rank: _Outcome, higher_rank: _Outcome) -> _Outcome:
            if first_failure := lower_rank[0] or higher_rank[0]:
                return first_failure, None
            return None, merge(lower_rank[1], higher_rank[1])

        try:
            if self._world:
                # Even a rank that has failed must go on: the others may be inside a gather that needs its shard.
                with self._world.failures.committed:
                    self._world.schedule.sync(sync_points.CHECKPOINT.of(what))
            if self._control:
                failure, result = self._control.reduce((failure, result), merge_outcomes)
                failure, shared = self._control.broadcast((failure, result if share else None))
                if share:
                    result = shared
        finally:
            if error:  # This rank's own error is the cause, even if the ranks then failed to meet.
                raise error
        if failure:
            failed_rank, remote_error = failure
            raise remote_error from RuntimeError(f"Rank {failed_rank} failed during {what}.")
        return result

    def gather(self, what: str, work: Callable[[], list[_T]]) -> list[_T]:
        """On rank zero, all ranks' lists end to end."""
        return self.agree(what, work, operator.add, share=False)

    def first(self, what: str, work: Callable[[], _T]) -> _T:
        """Rank zero works alone, and all get its result."""
        own: Any = work if self.rank == 0 else lambda: None
        return self.agree(what, own, lambda first, _: first)

    def local(self, what: str, work: Callable[[], _T]) -> _T:
        """Each rank works and keeps its own result. Only failures are shared."""
        results: list[_T] = []
        self.agree(what, lambda: results.append(work()), lambda *_: None)
        return results[0]


class Backlog:
    """Writes and removals that run in order on a thread. All ranks add the same writes."""

    def __init__(self) -> None:
        self._thread: ThreadPoolExecutor | None = None
        self._jobs: deque[tuple[Future[None], bool]] = deque()  # each with whether it holds a host copy

    def __bool__(self) -> bool:
        return bool(self._jobs)

    def add(self, job: Callable[[], object], holds_copy: bool) -> None:
        previous = self._jobs[-1][0] if self._jobs else None

        def run() -> None:
            if previous:
                previous.result()  # This raises if a save has failed, so that the checkpoint before it is not removed.
            job()

        if self._thread is None:
            self._thread = ThreadPoolExecutor(1, "checkpoint")
        self._jobs.append((self._thread.submit(run), holds_copy))

    def wait_for_slot(self) -> bool:
        """Wait until another host copy of the model may be taken. False if a job has failed."""
        while self._jobs:
            oldest, _ = self._jobs[0]
            copies = sum(1 for _, holds_copy in self._jobs if holds_copy)
            if copies < _MAX_HOST_COPIES and not oldest.done():
                break
            if oldest.exception():  # This waits for the job.
                return False
            self._jobs.popleft()
        return True

    def finish(self) -> None:
        """Wait for all jobs, and raise the first failure."""
        jobs = self._jobs
        self._jobs = deque()
        if self._thread:
            self._thread.shutdown()
            self._thread = None
        for job, _ in jobs:
            job.result()


def _background_group(world: World) -> ControlGroup:
    if world not in _background_groups:
        _background_groups[world] = ControlGroup(world.groups.control(), world.monitor)
        _background_groups[world].all_reduce_max([0])  # This opens the group's sockets while all ranks are here.
    return _background_groups[world]


def _picklable(error: Exception) -> Exception:
    try:
        return pickle.loads(pickle.dumps(error))
    except Exception:
        return RuntimeError(f"{type(error).__name__}: {error}")
