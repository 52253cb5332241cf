"""Decisions for which Python and torch offer no proof, only a name, bytecode, a reference count or the call stack.

None of them can change a number. Each says what happens when it is wrong.
"""

import enum
import inspect
import re
import sys
import threading
import traceback
from collections.abc import Callable, Iterable
from functools import lru_cache
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional as F


class Takes(enum.Enum):
    """What a function of torch's wants from a weight among its arguments."""

    ITSELF = enum.auto()  # It asks about the parameter, or makes a tensor that must follow the parameter.
    FLAG = enum.auto()  # It sets an attribute of the parameter, and so may freeze or thaw it.
    TARGET = enum.auto()  # It writes its first argument, and computes with the others.
    VALUES = enum.auto()  # It computes with the values.
    CAST_VALUES = enum.auto()  # It computes with the values, which autocast first casts to the compute dtype.


ITSELF, FLAG, TARGET, VALUES, CAST_VALUES = Takes
CAST_FUNCTIONS = (
    *(F.linear, F.multi_head_attention_forward, torch.matmul, torch.mm, torch.addmm, Tensor.matmul, Tensor.__matmul__),
    *(F.conv1d, F.conv2d, F.conv3d, F.conv_transpose1d, F.conv_transpose2d, F.conv_transpose3d),
)
_ABOUT_THE_PARAMETER = {
    *("detach", "grad", "backward", "register_hook", "register_post_accumulate_grad_hook", "retain_grad"),
    *("__hash__", "__len__", "__format__", "__delete__", "dim", "numel", "stride", "is_contiguous"),
}
_ATTRIBUTES_WITH_VALUES = {"T", "mT", "H", "mH", "real", "imag"}
_IN_PLACE = re.compile(r"__setitem__|__i(add|sub|mul|div|truediv|floordiv|mod|pow|and|or|xor)__|.*[^_]_")


@lru_cache(1024)
def takes(func: Callable[..., Any]) -> Takes:
    """Goes by the function's name. If a write is mistaken for a read, it reaches the gathered copy, and is refused."""
    name = getattr(func, "__name__", "").partition(".")[0]
    if name == "__get__":
        attribute = getattr(func.__self__, "__name__", "")  # type: ignore[attr-defined]
        return Takes.VALUES if attribute in _ATTRIBUTES_WITH_VALUES else Takes.ITSELF
    if name in ("__set__", "requires_grad_"):
        return Takes.FLAG
    if _IN_PLACE.fullmatch(name):
        return Takes.TARGET
    if name in _ABOUT_THE_PARAMETER:
        return Takes.ITSELF
    return Takes.CAST_VALUES if func in CAST_FUNCTIONS else Takes.VALUES


def may_recompute(function: Any, args: tuple[Any, ...]) -> bool:
    """Whether an autograd.Function may run a module again in its backward, as a hand-written checkpoint does.

    A wrong False holds gathered weights until backward. A wrong True refuses a kernel its pointer, with an error.
    """
    code = getattr(inspect.unwrap(function.backward), "__code__", None)
    calls_autograd = code is not None and {"autograd", "grad"} <= set(code.co_names)
    return calls_autograd or any(callable(arg) and not isinstance(arg, type) for arg in args)


def may_call_own_kernels(module: nn.Module) -> bool:
    """Whether its forward may hand a weight to C++ past torch's operators. torch's own modules never do.

    A wrong False refuses the kernel its pointer, with an error.
    """
    return not type(module).forward.__module__.startswith("torch.")


def references(values: Iterable[object]) -> list[int]:
    """Counts to compare with earlier ones, to learn whether the user has kept an object. Too many only cost a copy."""
    return list(map(sys.getrefcount, values))


def waits_for_another_thread(thread: threading.Thread) -> bool:
    """Whether the thread is blocked in `join()`, `future.result()` or the like, with no time-out.

    A wrong False refuses another thread, with an error. After a wrong True, the two threads take turns at a lock.
    """
    frame = sys._current_frames().get(thread.ident or 0)
    if frame is None:
        return True
    innermost_callers = [caller.f_code.co_name for caller, _ in traceback.walk_stack(frame)][:3]
    if "start" in innermost_callers:  # `Thread.start` waits only until the new thread runs.
        return False
    return frame.f_code.co_filename == threading.__file__ and frame.f_locals.get("timeout", 0) in (None, -1)
