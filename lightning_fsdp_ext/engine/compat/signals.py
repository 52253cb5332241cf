"""Tells from the call stack whether a signal handler is running, and what it has interrupted.

A handler may save a checkpoint, as on SLURM's SIGUSR1. Python runs it between any two bytecodes, and it is the user's
function, so no flag of ours can mark it. The answers decide only whether and how the ranks meet for that save.

For example, with the frames `save_checkpoint < handler < Tensor.copy_ < engine < training_step`, innermost first, a
handler is running and it has interrupted the engine.
"""

import contextlib
import inspect
import os
import signal
import sys
import traceback
from types import CodeType, FrameType

import torch

_ENGINE = os.path.dirname(os.path.dirname(__file__)) + os.sep
# Both the engine and the user call these, so a frame in them counts for its caller.
_LIBRARIES = (os.path.dirname(torch.__file__) + os.sep, contextlib.__file__)


def in_handler() -> bool:
    return bool(_interrupted_frames())


def handler_interrupted_engine() -> bool:
    """False for the user's code that the engine calls, such as a checkpointed block or an optimizer's closure."""
    for frame in _interrupted_frames():
        file = frame.f_code.co_filename
        if not file.startswith(_LIBRARIES):
            return file.startswith(_ENGINE)
    return False


def _interrupted_frames() -> list[FrameType]:
    """The frames that a running signal handler has interrupted, innermost first."""
    handlers = _handler_code()
    # With this function's own frame the list would be a cycle, and keep all callers' tensors until the collector runs.
    stack = [frame for frame, _ in traceback.walk_stack(sys._getframe(1))]
    for index, frame in enumerate(stack):
        if frame.f_code in handlers:
            return stack[index + 1 :]
    return []


def _handler_code() -> set[CodeType | None]:
    """The code of each installed handler, which may be a function, a `functools.partial` or a callable object."""
    found = set()
    for number in signal.valid_signals():
        handler = signal.getsignal(number)
        if callable(handler):
            target = getattr(handler, "func", handler)
            function = target if inspect.isroutine(target) else type(target).__call__
            found.add(getattr(function, "__code__", None))
    return found
