"""Saves that an exception or a signal asks for, when the other ranks may be anywhere.

This is the one place where behaviour rests on a look at the call stack. A signal strikes between any two lines and its
handler is the user's, so no flag of ours can mark it.
"""

import contextlib
import inspect
import os
import signal
import sys
import time
import traceback
from collections.abc import Callable
from types import FrameType

import torch

from lightning_fsdp_ext import engine
from lightning_fsdp_ext.engine import World, torch_private

from .team import open_world

PATIENCE = 10.0  # seconds for the other ranks to come
_RANK_ZERO_SAVES = "save/rank zero"  # a counter in the store, which is 1 while rank zero may need the others' shards
# Verdicts.
_ALL_HERE = "all ranks are here"
_SAVED = "rank zero has saved alone"
_ELSEWHERE = "the other ranks did not come to the same point in time"
_MID_WORK = "a rank was stopped in the middle of an optimizer step, of a load or of communication"
_ENGINE = os.path.dirname(engine.__file__) + os.sep
_HELPERS = os.path.dirname(torch.__file__) + os.sep, contextlib.__file__


def in_signal_handler() -> bool:
    return bool(_interrupted())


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
        verdict = world.monitor.failures.first() or _try_alone(alone)
    finally:
        world.store.add(_RANK_ZERO_SAVES, -1)
    if not (world.schedule.is_broken or world.monitor.failures.first()):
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
    except Exception as error:  # it must not hide the exception that asked for this save
        return f"{_ELSEWHERE}, and saving alone failed: {error}"
    return _SAVED


def _wait_for_end_of_save(world: World) -> None:
    """The ranks that wait here leave together, and those that wait for something else stay where they are."""
    with contextlib.suppress(RuntimeError):  # a rank that has failed reports that itself
        world.schedule.try_rendezvous("the end of rank zero's save", patience=0)


def _meet(world: World, step: int, objection: str | None = None) -> str:
    """All ranks that ask at the same point get the same verdict, and none waits for long."""
    # The store needs no other rank to answer. Equal rounds mean that no rank is ahead by a collective.
    store = world.store
    key = f"save/{world.schedule.rounds}/{step}"
    verdict = f"{key}/verdict"
    if not objection and store.add(key, 1) == world.size:
        store.compare_set(verdict, "", _ALL_HERE)
    patience = PATIENCE
    if timeout := world.monitor.timeout:
        patience = min(patience, timeout.total_seconds() / 2)  # the others must still be waiting afterwards
    deadline = time.monotonic() + patience
    while not objection and not store.check([verdict]) and time.monotonic() < deadline:
        time.sleep(0.02)
    return store.compare_set(verdict, "", objection or _ELSEWHERE).decode()


def _interrupted() -> list[FrameType]:
    """The frames that a running signal handler has interrupted, from the innermost."""
    handlers = [signal.getsignal(number) for number in signal.valid_signals()]
    handlers = [getattr(handler, "func", handler) for handler in handlers if callable(handler)]
    codes = {getattr(h if inspect.isroutine(h) else type(h).__call__, "__code__", None) for h in handlers}
    stack = [frame for frame, _ in traceback.walk_stack(sys._getframe())]
    return next((stack[index + 1 :] for index, frame in enumerate(stack) if frame.f_code in codes), [])


def _is_mid_work(world: World) -> bool:
    """The engine also calls the user's code, as it does a checkpointed block or a closure. That is not its work."""
    callers = (frame.f_code.co_filename for frame in _interrupted())
    in_engine = next((name for name in callers if not name.startswith(_HELPERS)), "").startswith(_ENGINE)
    return (
        in_engine
        or torch_private.in_backward()
        or world.writes.is_torn
        or world.schedule.busy
        or world.schedule.is_broken
    )
