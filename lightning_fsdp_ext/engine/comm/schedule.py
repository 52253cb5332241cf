"""Decides which collective comes next. It knows requests, and nothing of units or tensors.

[Note: rounds]
Two collectives of equal size pair up without an error, so ranks that run different code would silently swap weights.
Here the ranks agree before they launch. They agree in a *round*: one small all-reduce on the CPU, in which each rank
either *asks* for a request or waits at a *sync point*. The answer is a *plan*, a list of requests. The invariant is
that every rank launches every plan in order, for itself or to *serve* the others.

For example, rank 0 skips block B, and asks for the gather of C while rank 1 asks for that of B:

    round   rank 0 says   rank 1 says   plan   rank 0             rank 1
    1       C             B             B      serves B           launches B, and computes
    2       C             C, D          C      launches C         launches C
    3       sync point    D             D      serves D           launches D
    4       sync point    sync point    none   goes on            goes on

A rank also says what it forecasts to follow, as with "C, D". Where all ranks forecast alike the plan holds all of that,
so a steady step needs a few rounds, however many units it has.
"""

import itertools
import zlib
from collections import deque
from collections.abc import Hashable
from typing import Any, NamedTuple

from ..compat.compiler import outside_graphs
from ..compat.device import HOST, backend_of, is_out_of_memory
from ..errors import Unsupported
from ..guard.failures import Health
from ..guard.signals import Alarms, Pause, can_act
from ..guard.stalls import StallMonitor, some_ranks
from . import cues, forecast, sync_points
from .control import ControlGroup
from .requests import Launcher, Registry, Request, unpack
from .sync_points import Patience, SyncPoint

_SILENT = -(2**62)  # loses every maximum
_WIDTH = 1 + forecast.LENGTH  # the requests in a round's message


class RanksDisagree(Unsupported):
    """The ranks wait at different sync points, and none of them can go on."""


class Spread(NamedTuple):
    """The outcome of a sync point: the least and the greatest of the values that the ranks brought."""

    least: int
    greatest: int

    @property
    def is_equal(self) -> bool:
        return self.least == self.greatest


class _Message(NamedTuple):
    """What a rank says in a round, beside its requests.

    The answer is the maximum of each field over the ranks. A field that also travels negated has its minimum too.
    """

    in_backward: int = 0
    impatience: int = 0  # 0 at a required sync point
    follows: int = 0  # 1 on a rank that waits for a cue
    first_alarm: int = 0
    second_alarm: int = 0
    pause: int = 0
    minus_pause: int = 0
    name: int = _SILENT  # the checksum of the sync point's name
    minus_name: int = _SILENT
    value: int = _SILENT
    minus_value: int = _SILENT
    changes: int = _SILENT  # the checksum of the registry's changes
    minus_changes: int = _SILENT


class Schedule:
    def __init__(self, control: ControlGroup, monitor: StallMonitor) -> None:
        self.control = control
        self.forecaster = forecast.Forecaster()
        self.registry = Registry(self.forecaster.forget)
        self.alarms = Alarms()
        self.backend = backend_of(HOST)  # of the device on which requests run
        self.rounds = 0  # that this rank has begun
        self.busy = False  # whether a thread is inside `launch` or a sync point
        self.leader = cues.NO_LEADER  # answers the ranks that follow this one
        self.times_followed = 0  # how often some rank has finished a wait in `follow`. It is the same on all ranks
        self._cue: cues.Cue | None = None  # that `follow` is about to return
        self._monitor = monitor
        self._failures = monitor.failures
        self._plan: deque[tuple[int, Launcher]] = deque()  # packed requests that this rank has yet to launch

    @outside_graphs
    def launch(self, request: Request, *, backward: bool = False, context: Hashable = None) -> Any:
        """Launch a request once all ranks are ready to, and return its result.

        With a `context`, what followed the request the last two times in that context is planned along with it.
        """
        if self.control.size == 1:
            with self.backend.on_engine_stream():
                return self.registry.launcher(request.collective.number)(True, request.variant)
        packed = request.packed()
        with self._taking_part(request.collective.label):
            earlier = self.forecaster.record(packed, context)
            while True:
                while self._plan:
                    is_wanted = self._plan[0][0] == packed
                    result = self._launch_next(is_wanted)
                    if is_wanted:
                        return result
                following = itertools.takewhile(self.registry.is_alive, forecast.forecast(earlier))
                self._round(_Message(in_backward=backward), [packed, *following])

    def sync(self, point: SyncPoint, value: int = 0, pause: Pause = Pause.NEVER) -> Spread:
        """Serve the other ranks until all have come to this required sync point."""
        spread = self.try_sync(point, value, pause)
        assert spread is not None, f"{point.name} is not a required sync point"
        return spread

    @outside_graphs
    def try_sync(self, point: SyncPoint, value: int = 0, pause: Pause = Pause.NEVER) -> Spread | None:
        """Like `sync`, but it returns None if this rank has yielded to ranks that wait for something else."""
        while isinstance(outcome := self._meet(point, value, pause), _Message):
            self.alarms.handler([bool(outcome.first_alarm), bool(outcome.second_alarm)], Pause(outcome.pause))
        return outcome

    def follow(self) -> cues.Cue | None:
        """Serve the other ranks until they give a cue. None if all ranks follow."""
        if self.try_sync(sync_points.FOLLOWING):
            self.times_followed += 1
            return None
        return self._cue

    def number_new_tensors(self) -> None:
        """If all ranks have just made the same sharded tensors, let any one rank read those from now on."""
        if self.registry.changes().new_tensors:
            self.try_sync(sync_points.NUMBERING)

    def _meet(self, point: SyncPoint, value: int, pause: Pause) -> Spread | _Message | None:
        """Returns a round's answer, in place of the outcome, if the ranks are to act on an alarm first."""
        if self.control.size == 1:
            self.registry.settle(self.registry.changes(), None)
            is_due = any(self.alarms.pending) and can_act(pause, pause)
            return self._message(point, value, pause, 0) if is_due else Spread(value, value)
        with self._taking_part(point.name):
            self.forecaster.interrupt()
            changes = self.registry.changes()
            message = self._message(point, value, pause, changes.checksum)
            while True:
                answer = self._serve_until_nobody_asks(message)
                self.alarms.is_set_anywhere = bool(answer.first_alarm or answer.second_alarm)
                if self.alarms.is_set_anywhere and can_act(-answer.minus_pause, answer.pause):
                    return answer
                if answer.name == -answer.minus_name:
                    self._failures.caught = ""
                    if answer.changes:
                        are_equal = answer.changes == -answer.minus_changes
                        self.registry.settle(changes, None if are_equal else self.control)
                    return Spread(-answer.minus_value, answer.value)
                if answer.follows and self._exchange_cue(point):
                    if message.follows:
                        return None
                    continue
                if not answer.impatience:
                    own = point.name, self._failures.caught or point.remedy
                    raise RanksDisagree(_explain(self.control.all_gather_object(own)))
                if message.impatience == answer.impatience:
                    return None

    def _exchange_cue(self, point: SyncPoint) -> bool:
        """Some ranks follow, and the others wait at sync points. Returns whether those have a cue in common."""
        is_follower = point is sync_points.FOLLOWING
        cue = self.control.all_reduce(None if is_follower else self.leader.cue(point), cues.merge)
        if cue is None or cue.action == cues.NO_CUE.action:
            return False
        self.times_followed += 1
        if is_follower:
            self._cue = cue
        else:
            self.leader.note_given()
        return True

    def _message(self, point: SyncPoint, value: int, pause: Pause, changes: int) -> _Message:
        name = zlib.crc32(point.name.encode())
        return _Message(
            impatience=Patience.REQUIRED - point.patience,
            follows=point is sync_points.FOLLOWING,
            first_alarm=self.alarms.pending[0],
            second_alarm=self.alarms.pending[1],
            pause=pause,
            minus_pause=-pause,
            name=name,
            minus_name=-name,
            value=value,
            minus_value=-value,
            changes=changes,
            minus_changes=-changes,
        )

    def _serve_until_nobody_asks(self, message: _Message) -> _Message:
        while True:
            while self._plan:
                self._launch_next(is_wanted=False)
            answer = self._round(message, [])
            if not self._plan:
                return answer

    def _round(self, message: _Message, requests: list[int]) -> _Message:
        """Exchange one message with all ranks, and extend the plan if any of them asks."""
        self.rounds += 1
        self._monitor.activity += 1
        if requests:
            padded = requests + [0] * (_WIDTH - len(requests))
            asked = padded + [-request for request in padded]
        else:
            asked = [_SILENT] * (2 * _WIDTH)
        maxima = self.control.all_reduce_max([*asked, *message])
        self._monitor.rounds += 1
        answer = _Message(*maxima[2 * _WIDTH :])
        if maxima[0] == _SILENT:
            return answer
        greatest = maxima[:_WIDTH]
        least = [-negated for negated in maxima[_WIDTH : 2 * _WIDTH]]
        # Numbers follow the model's order. Serving the rank that is behind lets it catch up, and ask with the rest.
        furthest_behind = greatest[0] if answer.in_backward else least[0]
        for packed in forecast.common_prefix(greatest, least) or [furthest_behind]:
            number, _ = unpack(packed)
            self._plan.append((packed, self.registry.launcher(number)))
        return answer

    def _launch_next(self, is_wanted: bool) -> Any:
        packed, launcher = self._plan.popleft()
        _, variant = unpack(packed)
        issued_before = self._monitor.issued
        try:
            with self.backend.on_engine_stream():
                result = launcher(is_wanted, variant)
        except Exception as error:
            # The other ranks have launched this collective. If the program catches the error and goes on, this rank
            # must still launch it before any other. A launcher that cannot start again runs as `committed` instead.
            if is_out_of_memory(error) and self._monitor.issued == issued_before:
                self._plan.appendleft((packed, launcher))
                self._failures.worsen(Health.OWES_COLLECTIVE)
                self._failures.forgive_in_trial(error)
            raise
        self._monitor.launched += 1
        self._failures.recover_from(Health.OWES_COLLECTIVE)
        return result

    def _taking_part(self, label: str) -> "Schedule":
        """A context in which this thread takes part in rounds. It is no generator, which would slow each collective."""
        if self._failures.verdict:
            raise RuntimeError(self._failures.verdict)
        self._monitor.threads.acquire(label)
        if self.busy:
            self._monitor.threads.lock.release()
            raise RuntimeError(
                f"Cannot start {label} while this rank waits for {self._monitor.waiting_for}. Do not use a sharded "
                "model from a signal handler."
            )
        self.busy = True
        self._monitor.waiting_for = label
        self._monitor.activity += 1
        return self

    def __enter__(self) -> None:
        pass

    def __exit__(self, kind: type | None, *error: object) -> None:
        # All ranks raise RanksDisagree in the same round, so it leaves them in order.
        if kind not in (None, RanksDisagree) and self._failures.health is not Health.OWES_COLLECTIVE:
            self._failures.worsen(Health.OUT_OF_ORDER)
        self.busy = False
        self._monitor.threads.lock.release()


def _explain(whereabouts: list[tuple[str, str]]) -> str:
    """`whereabouts` has the name and the remedy of each rank's sync point."""
    ranks: dict[tuple[str, str], list[int]] = {}
    for rank, where in enumerate(whereabouts):
        ranks.setdefault(where, []).append(rank)
    lines = ["The ranks wait at different points, so none can go on:"]
    for (name, remedy), members in ranks.items():
        lines.append(f"  rank {some_ranks(members)}: {name}. {remedy}".rstrip())
    return "\n".join(lines)
