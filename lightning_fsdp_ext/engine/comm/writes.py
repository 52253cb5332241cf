"""Writes to shards.

Every rank holds a part of a sharded tensor, and may be asked for that part at any time. A reader must never get old
values from one rank and new values from another. So each write starts at a sync point, at which no read is in progress.
An optimizer's step makes thousands of writes, and shares one sync point among them through `together`.
"""

import weakref
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from ..guard.failures import Failures
from ..state import STEPPING, Phases
from .schedule import Schedule
from .sync_points import SyncPoint


class Writes:
    def __init__(self, schedule: Schedule, phases: Phases, failures: Failures) -> None:
        # For the ranks to compare after the step of an optimizer that the engine does not know.
        self.checksum = 0  # of the labels of the tensors that it wrote
        self.inputs: Any = None  # a list of fingerprints of what it wrote to them. None outside such a step

        self.first_number_of_batch = 0  # A tensor with a lower number is older than the present batch.
        self.is_recomputing = False  # A checkpointed module runs for the second time.
        self.agreements: dict[str, float] = {}  # how often the ranks have given each operation equal inputs

        # Sharded storages that have whole copies in the user's hands.
        self.with_pointers: list[weakref.ref[Any]] = []  # Somebody has a pointer to the copy.
        self.with_followers: weakref.WeakSet[Any] = weakref.WeakSet()  # A plain tensor must follow the storage.
        self.followers_due: dict[Any, None] = {}  # Written while stepping, so those tensors are out of date.

        self._schedule = schedule
        self._phases = phases
        self._failures = failures

    @contextmanager
    def together(self, point: SyncPoint) -> Iterator[None]:
        """One sync point for a run of writes that all ranks make alike. Nobody is served from a shard meanwhile."""
        if self._phases.current is not STEPPING:
            self._schedule.sync(point)
        with self._phases.begin(STEPPING), self._failures.committed:
            yield

    @contextmanager
    def paused(self, point: SyncPoint) -> Iterator[None]:
        """Let ranks differ in the middle of `together`, as they do in an optimizer's closure."""
        with self._phases.pause_stepping():
            yield
        self._schedule.sync(point)
