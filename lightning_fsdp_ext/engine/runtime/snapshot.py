"""A module's state as a forward found it, for the recompute of that forward.

By the time of backward, `functional_call` may have put other parameters back, `eval()` may have been called, and hooks
may have been removed. The recompute must see none of that, and must not update running statistics a second time.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, NamedTuple

from torch import Tensor, nn

from ..comm.late_checks import LateChecks, differ, refusal
from ..torch_compat import MODULE_TABLES, has_python_dispatch, own_buffers, version

_SMALL = 2**20  # bytes of a buffer whose old values are kept whether or not the forward changes it


class _State(NamedTuple):
    attributes: dict[str, Any]
    tables: list[tuple[dict[Any, Any], list[Any]]]  # of parameters, buffers, children and hooks, with their items

    @classmethod
    def of(cls, module: nn.Module) -> "_State":
        attributes = vars(module)
        tables = (attributes[name] for name in MODULE_TABLES if name in attributes)
        return cls(attributes.copy(), [(table, list(table.items())) for table in tables if isinstance(table, dict)])

    def restore(self, module: nn.Module) -> None:
        vars(module).update(self.attributes)
        for name in vars(module).keys() - self.attributes.keys():
            del vars(module)[name]
        for table, items in self.tables:
            if table or items:
                table.clear()
                table.update(items)


class Snapshot:
    def __init__(self, root: nn.Module) -> None:
        self._states = {module: _State.of(module) for module in root.modules()}
        self._values = {buffer: (buffer.clone(), _version(buffer)) for buffer in root.buffers() if _is_state(buffer)}

    def after_forward(self, checks: LateChecks) -> None:
        """Let go of the copies of large buffers that the forward has only read, such as masks."""
        for buffer, (before, count) in list(self._values.items()):
            if buffer.nbytes <= _SMALL or _version(buffer) != count or buffer.shape != before.shape:
                continue
            is_changed = differ(buffer, before)
            if is_changed.is_cpu and is_changed:
                continue
            message = (
                f"A checkpointed module has written a buffer of shape {tuple(buffer.shape)} through its .data, so its "
                "recompute would write it again. Write it without .data, or do not checkpoint that module."
            )
            checks.add(is_changed, refusal(message))
            del self._values[buffer]

    @contextmanager
    def restored(self) -> Iterator[None]:
        """The modules are as the forward found them, and get copies of their buffers to write to."""
        present = {module: _State.of(module) for module in self._states}
        copies = {buffer: before.clone() for buffer, (before, _) in self._values.items()}
        try:
            for module, state in self._states.items():
                state.restore(module)
                buffers = own_buffers(module)
                for name, buffer in list(buffers.items()):
                    if buffer is not None and buffer in copies:
                        buffers[name] = copies[buffer]
            yield
        finally:
            for module, state in present.items():
                state.restore(module)


def _is_state(buffer: Tensor) -> bool:
    """A buffer that is part of the graph, or is made of other tensors, is used as it is."""
    return not (buffer.requires_grad or buffer.is_sparse or has_python_dispatch(buffer))


def _version(buffer: Tensor) -> int:
    return 0 if buffer.is_inference() else version(buffer)
