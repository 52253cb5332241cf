"""Every change that the package makes to torch or Python. Each is a context manager, and leaving it undoes the change.

Importing the package applies none. All were checked against torch 2.13.
"""

import os
from collections.abc import Callable, Iterator, Sequence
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
    compile_as,
    torch_can_set_data,
    types_with_foreach,
)


@contextmanager
def announced_collectives(
    before: Callable[[ProcessGroup, str, tuple[Any, ...]], tuple[Any, ...]], around: AbstractContextManager[None]
) -> Iterator[None]:
    """Call `before` with the group, the method's name and its arguments ahead of every collective.

    The collective then gets the arguments that `before` returns, and runs in `around`. torch has no hook for that.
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
def list_operators_for(kind: type[Tensor]) -> Iterator[None]:
    """torch's clipping then takes all norms in one list operator, and so in one all-reduce instead of one for each."""
    types_with_foreach.append(kind)
    yield
    types_with_foreach.remove(kind)


@contextmanager
def guarded_data(kinds: tuple[type[Tensor], ...], give_memory: Callable[[Any], None]) -> Iterator[None]:
    """Call `give_memory` ahead of `plain.data = value` for these kinds, which would leave `plain` with none."""

    def check(tensor: Tensor, value: Tensor) -> bool:
        if isinstance(value, kinds) and not isinstance(tensor, kinds):
            give_memory(value)
        return torch_can_set_data(tensor, value)

    library = torch.library.Library("aten", "IMPL")
    library.impl(can_set_data, check, "PythonTLSSnapshot")  # a key that only tensor subclasses have
    yield
    del library  # which takes its kernels back


@contextmanager
def applied_functions(apply: Callable[..., Any]) -> Iterator[None]:
    """Apply every autograd.Function through `apply(cls, *args)`, since torch shows them to no tensor subclass.

    This class lies below the `apply` that libraries keep a reference to.
    """
    FunctionBase.apply = classmethod(apply)
    yield
    del FunctionBase.apply


@contextmanager
def watched_backward(
    translate: Callable[[Any], Any], around: Callable[[], AbstractContextManager[None]]
) -> Iterator[None]:
    """Each backward runs inside `around()`, and each of its `inputs` goes through `translate`."""
    original = getattr(torch.autograd, RUN_BACKWARD)

    def run(outputs: Any, grads: Any, retain: Any, create: Any, inputs: Any, *args: Any, **kwargs: Any) -> Any:
        inputs = inputs and tuple(map(translate, inputs))
        with around():
            return original(outputs, grads, retain, create, inputs, *args, **kwargs)

    setattr(torch.autograd, RUN_BACKWARD, run)
    yield
    setattr(torch.autograd, RUN_BACKWARD, original)


@contextmanager
def compiled_as(kind: type[Tensor], path: Sequence[str], stand_in: Callable[[Any], Tensor | None]) -> Iterator[None]:
    """torch.compile would take such a subclass for any Python object, and break the graph at its methods."""
    undo = compile_as(kind, path, stand_in)
    yield
    undo()


@contextmanager
def announced_captures(before: Callable[[nn.Module], object]) -> Iterator[None]:
    """Call `before` ahead of scripting, tracing or exporting a module. Those take its tensors past every operator."""

    def announced(capture: Callable[..., Any]) -> Callable[..., Any]:
        @wraps(capture)
        def call(*args: Any, **kwargs: Any) -> Any:
            for module in (*args[:1], kwargs.get("mod")):
                if isinstance(module, nn.Module):
                    before(module)
            return capture(*args, **kwargs)

        return call

    owners = {import_module(path): name for path, name in CAPTURES.items()}
    originals = [(owner, name, getattr(owner, name)) for owner, name in owners.items() if hasattr(owner, name)]
    for owner, name, original in originals:
        setattr(owner, name, announced(original))
    yield
    for owner, name, original in originals:
        setattr(owner, name, original)


@contextmanager
def announced_exit(before: Callable[[], None]) -> Iterator[None]:
    """Call `before` ahead of a successful `os._exit`, which is how forked processes end. It skips `atexit`."""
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
