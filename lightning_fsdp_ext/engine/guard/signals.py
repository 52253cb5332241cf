"""Signals that all ranks act on together.

Lightning's signal handlers broadcast and save checkpoints. In the middle of a step, or on one rank alone, that would
leave the ranks waiting for each other. So a handler only sets an alarm, every sync point spreads the alarms to all
ranks, and the real handlers run at the first sync point at which all ranks can pause.

For example, SIGTERM reaches rank 1 during backward. The sync point at the end of backward spreads the alarm, but cannot
pause. The next one, before the following batch, can, and there both ranks run the handler.
"""

import enum
from collections.abc import Callable
from dataclasses import dataclass, field


class Pause(enum.IntEnum):
    """Whether a rank could act on a signal at the sync point where it waits."""

    NEVER = 0
    IF_ASKED = 1  # It can follow another rank that is between batches.
    BETWEEN_BATCHES = 2
    IN_EVALUATION = 3  # It is between the batches of a validation or a test.


@dataclass
class Alarms:
    pending: list[bool] = field(default_factory=lambda: [False, False])  # for each of two signals, on this rank
    is_set_anywhere: bool = False  # as of the last sync point, and so the same on all ranks
    handler: Callable[[list[bool], Pause], None] = lambda alarms, pause: None  # runs on all ranks together


def can_act(least: int, greatest: int) -> bool:
    """Given the extremes of the ranks' pauses: all can pause, and one is between batches."""
    return least > Pause.NEVER and greatest > Pause.IF_ASKED
