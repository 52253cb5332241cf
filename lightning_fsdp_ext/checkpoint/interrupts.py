"""Saves that an exception or a signal asks for, when the other ranks may be anywhere.

An ordinary save is a collective, and would hang if only one rank were interrupted. So the ranks first try to meet
through the store, which needs no other rank to answer. All ranks that come get the same verdict, and no checkpoint is
written from shards that are half updated.

For example, only rank 0 gets SIGUSR1. It waits `PATIENCE` seconds, and rank 1 does not come. Rank 0 then saves alone,
as it would under DDP, while rank 1 serves its gathers from the next sync point.
"""

import contextlib
import time
from collections.abc import Callable

from lightning_fsdp_ext.engine import Health, World, signals, sync_points, torch_private

from .team import open_world

PATIENCE = 10.0  # seconds for the other ranks to come
_RANK_ZERO_SAVES = "save/rank zero"  # a counter in the store, which is 1 while rank zero may need the others' shards
_POLL_SECONDS = 0.02

# The verdicts. The last two are also the reasons that the user is given.
_ALL_HERE = "all ranks are here"
_SAVED = "rank zero has saved alone"
_ELSEWHERE = "the other ranks did not come to the same point in time"
_MID_WORK = "a rank was stopped in the middle of an optimizer step, of a load or of communication"


def in_signal_handler() -> bool:
    return signals.in_handler()


def save(step: int, together: Callable[[], None], alone: Callable[[], None]) -> str | None:
    """Save `together` if all ranks come here. Otherwise rank zero saves `alone`, as it does under DDP.

    Returns why no checkpoint was saved, as far as this rank knows.
    """
    world = open_world()
    if world is None:
        return "the model is not set up yet"
    if _is_mid_work(world):
        return _meet(world, step, objection=_MID_WORK)
    verdict = _lead(world, step, alone) if world.control.rank == 0 else _follow(world, step)
    if verdict == _ALL_HERE:
        together()
    return None if verdict in (_ALL_HERE, _SAVED) else verdict


def _lead(world: World, step: int, alone: Callable[[], None]) -> str:
    """Saving alone is safe: a rank writes to its shards only after a sync point, so none can get a step ahead."""
    world.store.add(_RANK_ZERO_SAVES, 1)
    try:
        verdict = _meet(world, step)
        if verdict != _ELSEWHERE:
            return verdict
        verdict = world.failures.first() or _try_alone(alone)
    finally:
        world.store.add(_RANK_ZERO_SAVES, -1)
    can_communicate = world.failures.health <= Health.HALF_WRITTEN
    if can_communicate and not world.failures.first():
        _wait_for_end_of_save(world)
    return verdict


def _follow(world: World, step: int) -> str:
    verdict = _meet(world, step)
    if verdict == _ELSEWHERE and world.store.add(_RANK_ZERO_SAVES, 0):
        # Rank zero needs this rank's shards, and a launcher would kill it in mid-write if this rank exited.
        _wait_for_end_of_save(world)
        return _SAVED
    return verdict


def _try_alone(alone: Callable[[], None]) -> str:
    try:
        alone()
    except Exception as error:  # This error must not hide the exception that asked for the save.
        return f"{_ELSEWHERE}, and saving alone failed: {error}"
    return _SAVED


def _wait_for_end_of_save(world: World) -> None:
    """The ranks that wait here leave together. Ranks that wait at another sync point stay there."""
    with contextlib.suppress(RuntimeError):  # a rank that has failed reports that itself
        world.schedule.try_sync(sync_points.LONE_SAVE_END)


def _meet(world: World, step: int, objection: str | None = None) -> str:
    """The verdict for all ranks that come here at this step. The first verdict that reaches the store counts."""
    store = world.store
    # Ranks that have run the same number of rounds have launched the same collectives.
    arrivals_key = f"save/{world.schedule.rounds}/{step}"
    verdict_key = f"{arrivals_key}/verdict"
    if objection:
        return store.compare_set(verdict_key, "", objection).decode()
    if store.add(arrivals_key, 1) == world.size:
        store.compare_set(verdict_key, "", _ALL_HERE)
    patience = PATIENCE
    if timeout := world.monitor.timeout:
        patience = min(patience, timeout.total_seconds() / 2)  # The other ranks must not time out meanwhile.
    deadline = time.monotonic() + patience
    while not store.check([verdict_key]) and time.monotonic() < deadline:
        time.sleep(_POLL_SECONDS)
    return store.compare_set(verdict_key, "", _ELSEWHERE).decode()


def _is_mid_work(world: World) -> bool:
    """Whether this rank's shards may be half updated, or it cannot start a collective now."""
    return (
        signals.handler_interrupted_engine()
        or torch_private.in_backward()
        or world.failures.health is not Health.SOUND
        or world.schedule.busy
    )
