"""Every change that the package makes to torch or Python, where neither offers a hook. Importing applies none.

There are two kinds:

- A plain function changes torch for the rest of the process, since a sharded tensor can outlive its model. For example,
  `weight = model.head.weight` can still be passed to an autograd.Function after the model has been deleted.
  `sharding.patch_torch` calls each of these once. A second call would apply the patch twice.
- A context manager holds its patch for a run, and undoes it on leaving.

All were checked against torch 2.13.
"""

import os
import sys
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager
from functools import partialmethod, wraps
from importlib import import_module
from typing import Any

import torch
from torch import Tensor, nn
from torch.distributed import ProcessGroup

from .torch_private import (
    CAPTURES,
    GROUP_METHODS,
    RUN_BACKWARD,
    FunctionBase,
    can_set_data,
    torch_can_set_data,
    types_with_foreach,
)

_LIBRARIES: list[torch.library.Library] = []  # torch removes a Library's kernels when the object is collected


# Patches for the rest of the process.


def enable_foreach(kind: type[Tensor]) -> None:
    """Let torch use foreach operators on `kind`. Clipping then needs one all-reduce in all, not one for each norm."""
    types_with_foreach.append(kind)


def guard_data_assignment(kinds: tuple[type[Tensor], ...], give_memory: Callable[[Any], None]) -> None:
    """Call `give_memory(value)` before `plain.data = value`, if `value` is of one of these kinds.

    These kinds have no memory of their own, so the assignment would leave `plain` with none.
    """

    def check(tensor: Tensor, value: Tensor) -> bool:
        if isinstance(value, kinds) and not isinstance(tensor, kinds):
            give_memory(value)
        return torch_can_set_data(tensor, value)

    library = torch.library.Library("aten", "IMPL")
    library.impl(can_set_data, check, "PythonTLSSnapshot")  # only tensor subclasses have this dispatch key
    _LIBRARIES.append(library)


def intercept_autograd_functions(apply: Callable[..., Any]) -> None:
    """Run every autograd.Function through `apply(cls, *args)`, since torch does not show them to tensor subclasses.

    Libraries keep references to `Function.apply`, so the patch goes on the base class that this method calls.
    """
    FunctionBase.apply = classmethod(apply)


def wrap_backward(translate: Callable[[Any], Any], around: Callable[[], AbstractContextManager[None]]) -> None:
    """Run each backward inside `around()`, and replace each of its `inputs` by `translate(input)`."""
    original = getattr(torch.autograd, RUN_BACKWARD)

    def run(outputs: Any, grads: Any, retain: Any, create: Any, inputs: Any, *args: Any, **kwargs: Any) -> Any:
        if inputs:
            inputs = tuple(map(translate, inputs))
        with around():
            return original(outputs, grads, retain, create, inputs, *args, **kwargs)

    setattr(torch.autograd, RUN_BACKWARD, run)


def announce_captures(before: Callable[[nn.Module], object]) -> None:
    """Call `before(module)` ahead of scripting, tracing or exporting, which read tensors without any operator."""

    def announced(capture: Callable[..., Any]) -> Callable[..., Any]:
        @wraps(capture)
        def call(*args: Any, **kwargs: Any) -> Any:
            module = args[0] if args else kwargs.get("mod")
            if isinstance(module, nn.Module):
                before(module)
            return capture(*args, **kwargs)

        return call

    for path, name in CAPTURES.items():
        owner = import_module(path)
        if hasattr(owner, name):
            setattr(owner, name, announced(getattr(owner, name)))


def announce_uncaught(before: Callable[[BaseException], None]) -> None:
    """Call `before(error)` ahead of printing the exception that ends the program."""
    original = sys.excepthook

    def hook(kind: type[BaseException], error: BaseException, traceback: Any) -> None:
        try:
            before(error)
        finally:
            original(kind, error, traceback)

    sys.excepthook = hook


# Patches for one run.


@contextmanager
def announced_collectives(
    before: Callable[[ProcessGroup, str, tuple[Any, ...]], tuple[Any, ...]], around: AbstractContextManager[None]
) -> Iterator[None]:
    """Call `before(group, method_name, args)` ahead of every collective.

    The collective then gets the arguments that `before` returns, and runs inside `around`.
    """

    def collective(group: ProcessGroup, name: str, method: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        args = before(group, name, args)
        with around:
            return method(group, *args, **kwargs)

    originals = {name: vars(ProcessGroup)[name] for name in GROUP_METHODS}
    for name in originals:
        setattr(ProcessGroup, name, partialmethod(collective, name, getattr(ProcessGroup, name)))
    yield
    for name, original in originals.items():
        setattr(ProcessGroup, name, original)


@contextmanager
def announced_exit(before: Callable[[], None]) -> Iterator[None]:
    """Call `before` ahead of `os._exit(0)`. A forked process ends that way, and so runs no `atexit` handler."""
    original = os._exit

    def leave(status: int) -> Any:
        try:
            if not status:
                before()
        finally:
            original(status)

    os._exit = leave  # type: ignore[assignment]
    yield
    os._exit = original
