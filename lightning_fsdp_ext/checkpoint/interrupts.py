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
from types import FrameType

import torch

from lightning_fsdp_ext import engine
from lightning_fsdp_ext.engine.comm.world import World
from lightning_fsdp_ext.engine.torch_compat import in_backward, store_of

from .team import open_world

PATIENCE = 10.0  # seconds for the other ranks to come
_ENGINE = os.path.dirname(engine.__file__) + os.sep
_HELPERS = os.path.dirname(torch.__file__) + os.sep, contextlib.__file__


def in_signal_handler() -> bool:
    return bool(_interrupted())


def obstacle(step: int) -> str | None:
    """Why no whole checkpoint can be saved now. All ranks that ask get the same answer, and none waits for long."""
    world = open_world()
    if world is None:
        return "the model is not set up yet"
    torn = "a rank was stopped in the middle of an optimizer step or of communication" if _is_mid_work(world) else None
    if world.size == 1:
        return torn
    # The store needs no other rank to answer. Equal rounds mean that no rank is ahead by a collective.
    store = store_of(world.control.group)
    key = f"save/{world.schedule.rounds}/{step}"
    verdict = f"{key}/verdict"
    if not torn and store.add(key, 1) == world.size:
        store.compare_set(verdict, "", "go")
    deadline = time.monotonic() + PATIENCE
    while not torn and not store.check([verdict]) and time.monotonic() < deadline:
        time.sleep(0.02)
    reason = torn or f"the other ranks did not come to the same point within {PATIENCE:g} s"
    answer = store.compare_set(verdict, "", reason).decode()
    return None if answer == "go" else answer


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
    return in_engine or in_backward() or world.writes.is_torn or world.schedule.busy or world.schedule.is_broken
