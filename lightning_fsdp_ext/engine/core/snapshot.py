"""Lets the recompute of a checkpointed module see what its forward saw.

By the time of backward, `functional_call` may have put other parameters back, `eval()` may have been called, hooks may
have been removed, and the forward itself may have added to a cache of keys and values. The recompute must see none of
that, and must leave no trace of its own.

A snapshot records the contents of each *holder*, a mutable container or generator that the forward can reach, and
copies the module's state tensors. For example, a BatchNorm's recompute gets a copy of `running_mean` as it was before
the forward. It updates that copy, and the real buffer keeps the one update that the forward made.
"""

import random
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from types import FunctionType, ModuleType
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor, nn

from ..compat.torch_private import has_python_dispatch, own_buffers, own_parameters, write_count
from ..guard.late_checks import LateChecks, differ, refusal

_SMALL_BYTES = 2**20  # the copy of a tensor up to this size is kept whether or not the forward changes the tensor
_ARGUMENT_DEPTH = 3  # levels searched in an argument: a cache has a list of layers, and each layer has its tensors
_HOLDERS = (dict, list, set, torch.Generator)
_OPAQUE = (Tensor, nn.Module, type, FunctionType, ModuleType)  # the search in an argument stops at these
# A module's tables of hooks for state dicts and for backward, which a recompute has no need to restore.
_SKIPPED_TABLES = {name for name in vars(nn.Module()) if "state_dict" in name or "backward" in name}

Holder = dict[Any, Any] | list[Any] | set[Any] | torch.Generator


class _Copy(NamedTuple):
    """A state tensor as it was before the forward."""

    values: Tensor
    writes: int


class Snapshot:
    """Made just before the forward of `root`."""

    def __init__(self, root: nn.Module, arguments: Iterable[Any]) -> None:
        self._modules = list(root.modules())
        self._holders: list[Holder] = []
        for module in self._modules:
            self._holders += _holders_of(module)
        for argument in arguments:
            self._holders += _holders_in(argument, _ARGUMENT_DEPTH)
        self._before = _Contents(self._holders)
        self._copies = {
            tensor: _Copy(tensor.detach().clone(), write_count(tensor)) for _, _, tensor in self._state_tensors()
        }

    def after_forward(self, checks: LateChecks) -> None:
        """Free the copies of large tensors that the forward has only read, such as masks."""
        for tensor, before in list(self._copies.items()):
            was_written = write_count(tensor) != before.writes or tensor.shape != before.values.shape
            if was_written or tensor.nbytes <= _SMALL_BYTES:
                continue
            # A write through `.data` is not counted, so the values are compared too. Reading the result from a GPU
            # would stall the host. There the copy is freed anyway, and a difference raises later.
            is_changed = differ(tensor, before.values)
            if is_changed.is_cpu and is_changed:
                continue
            message = (
                f"A checkpointed module has written a buffer of shape {tuple(tensor.shape)} through its .data, so its "
                "recompute would write it again. Write it without .data, or do not checkpoint that module."
            )
            checks.add(is_changed, refusal(message))
            del self._copies[tensor]

    def roll_back(self) -> None:
        """Undo a forward that has failed halfway, so that it can start again."""
        self._before.restore()
        for tensor, before in self._copies.items():
            # Writes go through `.data`, since an earlier graph may have saved the tensor with its version.
            if tensor.shape != before.values.shape:
                tensor.data = before.values.clone()
            elif differ(tensor, before.values):
                tensor.data.copy_(before.values)

    @contextmanager
    def restored(self) -> Iterator[None]:
        """In this context all is as the forward found it, and the modules write to copies of their state tensors."""
        present = _Contents(self._holders)
        # Copied again, since `retain_graph=True` allows another recompute.
        scratch = {tensor: before.values.clone() for tensor, before in self._copies.items()}
        try:
            self._before.restore()
            for table, name, tensor in list(self._state_tensors()):
                table[name] = scratch.get(tensor, tensor)
            yield
        finally:
            present.restore()

    def _state_tensors(self) -> Iterator[tuple[dict[str, Any], str, Tensor]]:
        """Each state tensor, after the table that holds it and its name there."""
        for module in self._modules:
            for table in (vars(module), own_buffers(module), own_parameters(module)):
                for name, value in table.items():
                    if _is_state(value):
                        yield table, name, value


def _is_state(value: Any) -> bool:
    """Whether a forward might update this value in place: a buffer, a tensor attribute or a small frozen parameter.

    A tensor that is part of the graph, or is made of other tensors, is used as it is.
    """
    if type(value) not in (Tensor, nn.Parameter) or value.layout is not torch.strided:
        return False
    if value.requires_grad or has_python_dispatch(value):
        return False
    return value.nbytes <= _SMALL_BYTES or not isinstance(value, nn.Parameter)


def _holders_of(module: nn.Module) -> list[Holder]:
    """The module's attributes and the holders among them, such as its tables of parameters, children and hooks."""
    attributes = vars(module)
    inner = [value for name, value in attributes.items() if name not in _SKIPPED_TABLES and isinstance(value, _HOLDERS)]
    return [attributes, *inner]


def _holders_in(value: Any, depth: int) -> list[Holder]:
    """The holders through which a call could change this argument."""
    if isinstance(value, _OPAQUE) or depth < 0:
        return []
    if isinstance(value, torch.Generator):
        return [value]
    if not isinstance(value, (dict, list, set, tuple)):
        attributes = getattr(value, "__dict__", None)
        return _holders_in(attributes, depth) if isinstance(attributes, dict) else []
    found: list[Holder] = [] if isinstance(value, tuple) else [value]
    items = value.values() if isinstance(value, dict) else value
    for item in items:
        found += _holders_in(item, depth - 1)
    return found


class _Contents:
    """What some holders contain now, with the state of Python's and NumPy's generators.

    torch's checkpoint restores torch's default generators itself.
    """

    def __init__(self, holders: list[Holder]) -> None:
        self._python_state = random.getstate()
        self._numpy_state = np.random.get_state()
        self._holders = holders
        self._contents = [_contents(holder) for holder in holders]

    def restore(self) -> None:
        random.setstate(self._python_state)
        np.random.set_state(self._numpy_state)
        for holder, contents in zip(self._holders, self._contents, strict=True):
            _refill(holder, contents)


def _contents(holder: Holder) -> Any:
    if isinstance(holder, torch.Generator):
        return holder.get_state()
    return list(holder.items() if isinstance(holder, dict) else holder)


def _refill(holder: Holder, contents: Any) -> None:
    if isinstance(holder, torch.Generator):
        holder.set_state(contents)
        return
    if _has_contents(holder, contents):  # an unchanged holder is left alone, since some containers refuse all changes
        return
    holder.clear()
    if isinstance(holder, dict):
        for key, value in contents:
            holder[key] = value
    elif isinstance(holder, list):
        holder.extend(contents)
    else:
        holder.update(contents)


def _has_contents(holder: dict[Any, Any] | list[Any] | set[Any], contents: list[Any]) -> bool:
    """Compares by identity, since `==` on tensors is elementwise."""
    if len(holder) != len(contents):
        return False
    if isinstance(holder, dict):
        pairs = zip(holder.items(), contents, strict=True)
        return all(key is old_key and value is old_value for (key, value), (old_key, old_value) in pairs)
    return all(item is old_item for item, old_item in zip(holder, contents, strict=True))
