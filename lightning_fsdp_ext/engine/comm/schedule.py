"""Decides which collective comes next. It knows requests, not units or tensors.

Two collectives of equal size pair up without an error, so ranks agree before they act. They agree in *rounds*: one
small all-reduce in which each rank either *asks* for a request or waits at a *rendezvous*. A round's answer is a
*plan*: requests that every rank launches in that order, for itself or to serve the others. A round also settles the
requests that are *forecast* to follow, so that a steady step needs few.
"""

import enum
import itertools
import zlib
from collections import deque
from collections.abc import Callable, Hashable, Iterator
from contextlib import contextmanager
from typing import Any, NamedTuple

from ..compat.device import HOST, backend_of, is_out_of_memory
from ..errors import Unsupported
from ..guard.stalls import StallMonitor, some_ranks
from .control import ControlGroup
from .requests import VARIANTS, Service, Services, number_of

FORECAST = 64  # requests that one round can settle ahead
MOST_PATIENT = 4
_CONTEXTS = 32  # in which a request is remembered
_SILENT = -(2**62)  # loses every maximum


class RanksDisagree(Unsupported):
    """The ranks wait at different points, and none of them can go on."""


class Spread(NamedTuple):
    """The outcome of a rendezvous: the least and the greatest of the values that the ranks brought."""

    least: int
    greatest: int


class Pause(enum.IntEnum):
    """Whether a rank could act on a signal where it waits. They do once all can, and one is between batches."""

    NEVER = 0
    IF_ASKED = 1
    BETWEEN_BATCHES = 2
    IN_EVALUATION = 3


class _Message(NamedTuple):
    """What a rank says in a round. The answer is the maximum of each field; a negated field gives the minimum."""

    backward: int = 0
    optional: int = 0  # how readily it leaves a rendezvous that the others do not come to
    first_alarm: int = 0
    second_alarm: int = 0
    pause: int = 0
    minus_pause: int = 0
    name: int = _SILENT
    minus_name: int = _SILENT
    value: int = _SILENT
    minus_value: int = _SILENT
    news: int = _SILENT
    minus_news: int = _SILENT


class Schedule:
    def __init__(self, control: ControlGroup, monitor: StallMonitor) -> None:
        self.control = control
        self._monitor = monitor
        self.rounds = 0
        self.busy = False
        self.failed = False  # this rank has raised, so the others may never come
        self.is_broken = False  # it raised in the midst of communicating
        self.alarms = [False, False]  # any rank may set them, also from a signal handler
        self.is_alarmed = False  # as of the last rendezvous, and so the same on all ranks
        self.on_alarms: Callable[[list[bool], Pause], None] = lambda alarms, pause: None  # runs on all ranks together
        self._plan: deque[tuple[int, Service]] = deque()
        self._owes_launch = False  # it ran out of memory before it could launch the plan's first request
        self._interruption = ""  # the error that has taken this rank out of step, until the ranks meet again
        self._history = _History()
        self.services = Services(self._history.forget)
        self.register = self.services.register
        self.threads = monitor.threads
        self.committed = monitor.failures.committed
        self.backend = backend_of(HOST)  # of the device on which requests run

    def launch(self, request: int, *, backward: bool = False, context: Hashable = None) -> Any:
        """Launch a request once all ranks are ready to, and return its result.

        With a `context`, what followed the request the last two times in that context is planned along with it.
        """
        if self.control.size == 1:
            with self.backend.on_engine_stream():
                return self.services.find(request)[0](True, request % VARIANTS)
        with self._waiting(self.label(request)):
            forecast = self._history.record(request, context)
            while True:
                while self._plan:
                    wanted = self._plan[0][0] == request
                    result = self._launch_next(wanted)
                    if wanted:
                        return result
                ahead = itertools.takewhile(self.services.__contains__, forecast())
                self._round(_Message(backward=backward), [request, *ahead])

    def label(self, request: int) -> str:
        return self.services.find(request)[1]

    def rendezvous(self, name: str, value: int = 0, *, remedy: str = "", pause: Pause = Pause.NEVER) -> Spread:
        """Serve the other ranks until all have come to the rendezvous of this name."""
        spread = self._rendezvous(name, value, remedy, 0, pause)
        assert spread is not None
        return spread

    def try_rendezvous(self, name: str, patience: int = 1, pause: Pause = Pause.NEVER) -> bool:
        """Like `rendezvous`, for work that a rank can also do alone: False if the others wait for something else.

        A rank keeps waiting while those with less `patience` go off alone.
        """
        return self._rendezvous(name, 0, "", 1 + MOST_PATIENT - patience, pause) is not None

    def try_minimum(self, name: str, value: int) -> int | None:
        """The least of the ranks' values, or None if the others wait for something else."""
        spread = self._rendezvous(name, value, "", MOST_PATIENT, Pause.NEVER)
        return spread.least if spread else None

    def number_newcomers(self) -> None:
        """If all ranks have just made the same sharded tensors, let any one of them read those from now on."""
        if self.services.news().newcomers:
            self.try_rendezvous("the numbering of new tensors")

    @contextmanager
    def noting_out_of_memory(self) -> Iterator[None]:
        """Around work that the ranks leave together or not at all, such as a backward.

        If only this rank fails and the program catches that, the ranks next meet at different points. Their error then
        names the first cause.
        """
        try:
            yield
        except Exception as error:
            if is_out_of_memory(error):
                self._interruption = f"Before that, it caught {type(error).__name__}: {error}"
            raise

    def end_forecast(self) -> None:
        """What comes next does not follow from what came last, as at the end of a step."""
        self._history.interrupt()

    def _rendezvous(self, name: str, value: int, remedy: str, optional: int, pause: Pause) -> Spread | None:
        while isinstance(outcome := self._meet(name, value, remedy, optional, pause), _Message):
            self.on_alarms([bool(outcome.first_alarm), bool(outcome.second_alarm)], Pause(outcome.pause))
        return outcome

    def _meet(self, name: str, value: int, remedy: str, optional: int, pause: Pause) -> Spread | _Message | None:
        """It returns a round's answer if the ranks are to act on an alarm first."""
        first, second = self.alarms
        if self.control.size == 1:
            self.services.settle(self.services.news(), None)
            is_due = (first or second) and pause > Pause.IF_ASKED
            return _Message(0, 0, first, second, pause) if is_due else Spread(value, value)
        with self._waiting(name):
            self._history.interrupt()
            code, news = zlib.crc32(name.encode()), self.services.news()
            message = _Message(
                0, optional, first, second, pause, -pause, code, -code, value, -value, told := news.checksum, -told
            )
            while True:
                while self._plan:
                    self._launch_next(False)
                answer = self._round(message, [])
                if self._plan:
                    continue
                self.is_alarmed = bool(answer.first_alarm or answer.second_alarm)
                if self.is_alarmed and answer.pause > Pause.IF_ASKED and -answer.minus_pause > Pause.NEVER:
                    return answer
                if answer.name == -answer.minus_name:
                    self._interruption = ""
                    if answer.news:
                        self.services.settle(news, self.control if answer.news != -answer.minus_news else None)
                    return Spread(-answer.minus_value, answer.value)
                if not answer.optional:
                    raise RanksDisagree(_explain(self.control.all_gather_object((name, self._interruption or remedy))))
                if optional == answer.optional:
                    return None

    def _round(self, message: _Message, requests: list[int]) -> _Message:
        """Exchange one message with all ranks, and extend the plan if any of them asks."""
        self.rounds += 1
        self._monitor.activity += 1
        width = FORECAST + 1
        if requests:
            padded = requests + [0] * (width - len(requests))
            columns = padded + [-request for request in padded]
        else:
            columns = [_SILENT] * (2 * width)
        values = self.control.all_reduce_max([*columns, *message])
        self._monitor.rounds += 1
        highs, lows, answer = values[:width], values[width : 2 * width], _Message(*values[2 * width :])
        if highs[0] != _SILENT:
            common = _common_prefix(highs, [-low for low in lows])
            # Numbers follow model order. Serving the rank that is behind lets it catch up and ask with the rest.
            plan = common or [highs[0] if answer.backward else -lows[0]]
            self._plan.extend((request, self.services.find(request)[0]) for request in plan)
        return answer

    def _launch_next(self, wanted: bool) -> Any:
        request, service = self._plan.popleft()
        issued = self._monitor.issued
        try:
            with self.backend.on_engine_stream():
                result = service(wanted, request % VARIANTS)
        except Exception as error:
            # The other ranks have launched this collective. If the program catches the error and goes on, this rank
            # must still launch it before any other. A service that cannot start again runs as `committed`.
            if is_out_of_memory(error) and self._monitor.issued == issued:
                self._plan.appendleft((request, service))
                self._owes_launch = True
            raise
        self._monitor.launched += 1
        if self._owes_launch:
            self._owes_launch = self.is_broken = False
        return result

    def _waiting(self, label: str) -> "Schedule":
        """A context in which this rank takes part in rounds. A generator would slow each collective."""
        if verdict := self._monitor.failures.verdict:
            raise RuntimeError(verdict)
        self.threads.acquire(label)
        if self.busy:
            self.threads.lock.release()
            raise RuntimeError(
                f"Cannot start {label} while this rank waits for {self._monitor.waiting_for}. Do not use a sharded "
                "model from a signal handler."
            )
        self.busy, self._monitor.waiting_for = True, label
        self._monitor.activity += 1
        return self

    def __enter__(self) -> None:
        pass

    def __exit__(self, kind: type | None, *error: object) -> None:
        self.is_broken |= kind not in (None, RanksDisagree)
        self.busy = False
        self.threads.lock.release()


class _History:
    """What followed each request the last two times."""

    def __init__(self) -> None:
        self._followers: dict[int, dict[Hashable, deque[tuple[list[int], int]]]] = {}
        self._run: list[int] = []  # the requests since the last interruption
        self._last = 0

    def record(self, request: int, context: Hashable) -> Callable[[], list[int]]:
        """Note a request, and return a function that forecasts the next ones."""
        if context is None:
            self.interrupt()
            return list
        if len(self._run) > 64 * FORECAST:  # as in a long generation
            self._run = []
        self._run.append(request)
        # The previous request tells apart the two visits to a unit that a pass needs twice.
        known = self._followers.setdefault(number_of(request), {})
        past = known.setdefault((request, context, self._last), deque(maxlen=2))
        if len(known) > _CONTEXTS:
            del known[next(iter(known))]
        before = tuple(past)
        past.append((self._run, len(self._run)))
        self._last = request
        return lambda: _common_prefix(*(run[at : at + FORECAST] for run, at in before)) if len(before) == 2 else []

    def interrupt(self) -> None:
        """Nothing is forecast past this point."""
        self._run = []
        self._last = 0

    def forget(self, number: int) -> None:
        self._followers.pop(number, None)


def _common_prefix(first: list[int], second: list[int]) -> list[int]:
    pairs = zip(first, second, strict=False)
    return [a for a, _ in itertools.takewhile(lambda pair: pair[0] == pair[1] != 0, pairs)]


def _explain(whereabouts: list[tuple[str, str]]) -> str:
    ranks: dict[tuple[str, str], list[int]] = {}
    for rank, where in enumerate(whereabouts):
        ranks.setdefault(where, []).append(rank)
    lines = ["The ranks wait at different points, so none can go on:"]
    for (name, remedy), members in ranks.items():
        lines.append(f"  rank {some_ranks(members)}: {name}. {remedy}".rstrip())
    return "\n".join(lines)
