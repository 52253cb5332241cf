"""The error for what sharding cannot do, and warnings that point at the user's line."""

import contextlib
import os
import sys
import warnings
from collections.abc import Callable
from functools import partial
from pathlib import Path
from types import FrameType

import torch

# A frame in one of these places is not the user's.
_LIBRARY_PATHS = (f"{Path(__file__).parents[1]}{os.sep}", f"{Path(torch.__file__).parent}{os.sep}", contextlib.__file__)


class Unsupported(RuntimeError):
    """Sharding cannot run this program to DDP's numbers. The message names the cause and the remedy."""

    __module__ = "lightning_fsdp_ext"  # Tracebacks show the name that users import.


def warning_from_here(message: str) -> Callable[[], None]:
    """A function that gives this warning at the user's current line. A check that finishes later can call it."""
    frame = _users_frame()
    module = frame.f_globals.get("__name__", "")
    registry = frame.f_globals.setdefault("__warningregistry__", {})  # Python's record of the warnings already shown
    filename = frame.f_code.co_filename
    return partial(warnings.warn_explicit, message, UserWarning, filename, frame.f_lineno, module, registry)


def warn(message: str) -> None:
    warning_from_here(message)()


def users_line() -> str:
    """The user's current file and line, for an error that is raised later than the line that causes it."""
    frame = _users_frame()
    return f"{frame.f_code.co_filename}:{frame.f_lineno}"


def _users_frame() -> FrameType:
    frame = sys._getframe()
    while frame.f_back and frame.f_code.co_filename.startswith(_LIBRARY_PATHS):
        frame = frame.f_back
    return frame


def modified_in_place(details: str) -> RuntimeError:
    """In torch's own words, for the places where the engine makes autograd's check for a saved tensor."""
    return RuntimeError(
        f"One of the variables needed for gradient computation has been modified by an inplace operation: {details}"
    )
