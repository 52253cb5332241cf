"""Cues: how a rank that has no batch learns what the other ranks need it for.

Serving requests is not enough for such a rank. It holds a shard, so it must also take part in each backward and each
update, and it cannot know when those come. So it *follows*: it waits at a sync point and says that it has no work of
its own. The other ranks, which *lead*, then answer with a cue, wherever they wait. Invariant: a cue is given only if
all leaders name the same action, and nothing is sent while no rank follows.

For example, rank 1 has run out of batches. Rank 0 comes to the start of its backward, and gives the cue "backward".
Rank 1 starts a backward of its own that has no gradients, and the two meet at that sync point as usual.
"""

from typing import Any, NamedTuple

from .sync_points import SyncPoint


class Cue(NamedTuple):
    action: str
    details: Any = None  # the first leader's
    values: tuple[float, ...] = ()  # those of all leaders


NO_CUE = Cue("")  # A follower cannot stand in here. The sync points' patience then decides, as without followers.
END = Cue("end")  # The leaders have left the code that followers do not run.


class Leader:
    """Answers followers for this rank. This base class is in force outside the code that they do not run."""

    def cue(self, point: SyncPoint) -> Cue:
        """What a follower must do to meet this rank, which waits at `point`."""
        return END

    def note_given(self) -> None:
        """The followers have got the latest cue."""


NO_LEADER = Leader()


def merge(first: Cue | None, second: Cue | None) -> Cue | None:
    """None stands for ranks that follow."""
    if first is None or second is None:
        return first or second
    if first.action != second.action:
        return NO_CUE
    return first._replace(values=first.values + second.values)
