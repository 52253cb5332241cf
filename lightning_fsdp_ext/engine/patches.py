"""Every change that the package makes to torch itself. Each is a context manager, and leaving it undoes the change.

Importing the package applies none. All were checked against torch 2.13.
"""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partialmethod
from typing import Any

import torch
from torch import Tensor
from torch.distributed import ProcessGroup

from .torch_compat import GROUP_METHODS, can_set_data, torch_can_set_data, types_with_foreach


@contextmanager
def announced_collectives(before: Callable[[ProcessGroup, str], None]) -> Iterator[None]:
    """Call `before` with the group and the method's name ahead of every collective. torch has no hook for that."""

    def collective(group: ProcessGroup, name: str, method: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        before(group, name)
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
def guarded_data(kind: type[Tensor]) -> Iterator[None]:
    """Refuse `plain.data = sharded`. torch would allow it, and leave `plain` with no memory."""

    def check(tensor: Tensor, value: Tensor) -> bool:
        if isinstance(value, kind) and not isinstance(tensor, kind):
            raise RuntimeError("A sharded tensor cannot become the .data of an ordinary one. Use t.data.copy_(value).")
        return torch_can_set_data(tensor, value)

    library = torch.library.Library("aten", "IMPL")
    library.impl(can_set_data, check, "PythonTLSSnapshot")  # a key that only tensor subclasses have
    yield
    del library  # which takes its kernels back
