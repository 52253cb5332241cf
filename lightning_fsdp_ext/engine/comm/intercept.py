"""Sees other people's collectives before they block. This is the package's one patch on torch.

A rank that waits in a metric's `compute()` or in a barrier serves nobody, so it must meet the others first.
"""

from collections.abc import Callable
from typing import Any

from torch.distributed import ProcessGroup

_METHODS = (
    *("allreduce", "allreduce_coalesced", "reduce", "broadcast", "barrier", "monitored_barrier", "gather", "scatter"),
    *("allgather", "allgather_coalesced", "_allgather_base", "all_gather_single"),
    *("reduce_scatter", "_reduce_scatter_base", "reduce_scatter_single"),
    *("allgather_into_tensor_coalesced", "reduce_scatter_tensor_coalesced"),
    *("all_gather_single_coalesced", "reduce_scatter_single_coalesced"),
    *("alltoall", "alltoall_base", "all_to_all_single", "shutdown"),
)
_originals: dict[str, Any] = {}


def start(before: Callable[[ProcessGroup, str], None]) -> None:
    """Call `before` with the group and the method's name ahead of every collective."""
    stop()
    for name in _METHODS:
        if name in vars(ProcessGroup):  # the names vary with torch's version
            _originals[name] = vars(ProcessGroup)[name]
            setattr(ProcessGroup, name, _announced(getattr(ProcessGroup, name), name, before))


def stop() -> None:
    while _originals:
        setattr(ProcessGroup, *_originals.popitem())


def _announced(method: Callable[..., Any], name: str, before: Callable[[ProcessGroup, str], None]) -> Any:
    def collective(group: ProcessGroup, *args: Any, **kwargs: Any) -> Any:
        before(group, name)
        return method(group, *args, **kwargs)

    return collective
