"""Writes to shards. Every rank holds a part of the tensor, so each write starts with a rendezvous."""

import weakref
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from ..state import STEPPING, Phases
from .schedule import Schedule, Spread

_REMEDY = "Every rank holds a part of it, so make the same write on all ranks, or call unshard(model) first."


class Writes:
    def __init__(self, schedule: Schedule, phases: Phases) -> None:
        self.checksum = 0  # of the tensors written while stepping, for the ranks to compare afterwards
        self.inputs: Any = None  # likewise a fingerprint of what went into them, while an optimizer is watched
        self.watermark = 0  # the numbers below this were given out before the latest step began
        self.is_recomputing = False  # a checkpointed module runs for the second time
        self.is_torn = False  # an update has begun, and not ended
        self.lent: list[Any] = []  # storages that have a whole copy for somebody to point to
        self.shared: weakref.WeakSet[Any] = weakref.WeakSet()  # those that a plain tensor of the user's follows
        self.updated: dict[Any, None] = {}  # those of them that were written while stepping
        self.agreements: dict[str, float] = {}  # how often the ranks have given each operation equal inputs
        self._schedule, self._phases = schedule, phases

    def before_one(self, name: str, value: int = 0) -> Spread:
        return self._schedule.rendezvous(name, value, remedy=_REMEDY)

    @contextmanager
    def together(self, name: str) -> Iterator[None]:
        """One rendezvous for a run of writes that all ranks make alike. Nobody is served from a shard meanwhile."""
        if self._phases.current is not STEPPING:
            self.before_one(name)
        with self._phases.begin(STEPPING), self._schedule.committed:
            yield

    @contextmanager
    def paused(self, name: str) -> Iterator[None]:
        """Let ranks differ in the midst of `together`, as they do in an optimizer's closure."""
        with self._phases.pause_stepping():
            yield
        self.before_one(name)
