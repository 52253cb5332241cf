"""Lets the recompute of a checkpointed module see what its forward saw.

By the time of backward, `functional_call` may have put other parameters back, `eval()` may have been called, hooks may
have been removed, and the forward itself may have added to a cache of keys and values. The recompute must see none of
that, and must leave no trace of its own.

A snapshot records the contents of each *holder*, a mutable container or generator that the forward can reach, and
copies the module's state tensors. For example, a BatchNorm's recompute gets a copy of `running_mean` as it was before
the forward. It updates that copy, and the real buffer keeps the one update that the forward made.

A block has over a hundred holders, and usually none changes. So their contents are read and compared all at once, with
no Python run for each holder unless that comparison finds a difference.
"""

import random
from collections.abc import Collection, Iterable, Iterator
from contextlib import contextmanager
from functools import lru_cache
from itertools import chain, compress, filterfalse, repeat
from operator import is_, methodcaller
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
_PLAIN = {Tensor, nn.Parameter}
_OPAQUE = (Tensor, nn.Module, type, FunctionType, ModuleType)  # the search in an argument stops at these
# A module's tables of hooks for state dicts and for backward, which a recompute has no need to restore.
_SKIPPED_TABLES = {name for name in vars(nn.Module()) if "state_dict" in name or "backward" in name}
_values = methodcaller("values")

Holder = dict[Any, Any] | list[Any] | set[Any] | torch.Generator


class _Copy(NamedTuple):
    """A state tensor as it was before the forward."""

    values: Tensor
    writes: int


class Snapshot:
    """Made just before the forward of `root`."""

    def __init__(self, root: nn.Module, arguments: Iterable[Any]) -> None:
        modules = list(root.modules())
        holders = _holders_of(modules)
        for argument in arguments:
            holders += _holders_in(argument, _ARGUMENT_DEPTH)
        self._holders = _Holders.sort(holders)
        self._before = _Contents(self._holders)
        self._state = list(_state_tensors(modules))
        self._copies = {tensor: _Copy(tensor.detach().clone(), write_count(tensor)) for _, _, tensor in self._state}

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
            self._before.restore(present)
            for table, name, tensor in self._state:
                if tensor in scratch:
                    table[name] = scratch[tensor]
            yield
        finally:
            present.restore()


def _state_tensors(modules: list[nn.Module]) -> Iterator[tuple[dict[str, Any], str, Tensor]]:
    """Each state tensor, after the table that holds it and its name there."""
    for table in chain(map(vars, modules), map(own_buffers, modules), map(own_parameters, modules)):
        if not _PLAIN.isdisjoint(map(type, table.values())):
            yield from ((table, name, value) for name, value in table.items() if _is_state(value))


def _is_state(value: Any) -> bool:
    """Whether a forward might update this value in place: a buffer, a tensor attribute or a small frozen parameter.

    A tensor that is part of the graph, or is made of other tensors, is used as it is.
    """
    if type(value) not in _PLAIN or value.layout is not torch.strided:
        return False
    if value.requires_grad or has_python_dispatch(value):
        return False
    return value.nbytes <= _SMALL_BYTES or not isinstance(value, nn.Parameter)


def _holders_of(modules: list[nn.Module]) -> list[Holder]:
    """The modules' attributes and the holders among them, such as their tables of parameters, children and hooks."""
    tables = list(map(vars, modules))
    values: list[Any] = []
    for attributes in tables:
        values += map(attributes.__getitem__, filterfalse(_SKIPPED_TABLES.__contains__, attributes))
    return [*tables, *_of_kind(values, _HOLDERS)]


def _of_kind(values: list[Any], kinds: tuple[type, ...]) -> list[Any]:
    """The instances of those kinds. `isinstance` would run Python for torch's classes, so the answers are cached."""
    return list(compress(values, map(_is_subclass, map(type, values), repeat(kinds))))


_is_subclass = lru_cache(1024)(issubclass)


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


class _Holders(NamedTuple):
    dicts: list[dict[Any, Any]]
    collections: list[list[Any] | set[Any]]
    generators: list[torch.Generator]

    @staticmethod
    def sort(holders: list[Holder]) -> "_Holders":
        return _Holders(
            _of_kind(holders, (dict,)), _of_kind(holders, (list, set)), _of_kind(holders, (torch.Generator,))
        )


class _Contents:
    """What some holders contain now, with the state of Python's and NumPy's generators.

    torch's checkpoint restores torch's default generators itself.
    """

    def __init__(self, holders: _Holders) -> None:
        self._holders = holders
        self._python_state = random.getstate()
        self._numpy_state = np.random.get_state()
        self._generator_states = [generator.get_state() for generator in holders.generators]
        self.items = _Items.of(holders)

    def restore(self, present: "_Contents | None" = None) -> None:
        """`present` spares a look at the holders, if they have not changed since it was made."""
        random.setstate(self._python_state)
        np.random.set_state(self._numpy_state)
        for generator, state in zip(self._holders.generators, self._generator_states, strict=True):
            generator.set_state(state)
        if not self.items.are_same(present.items if present else _Items.of(self._holders)):
            self.items.refill(self._holders)


class _Items(NamedTuple):
    """The contents of many dicts, lists and sets, as one tuple for each."""

    keys: list[tuple[Any, ...]]
    values: list[tuple[Any, ...]]
    members: list[tuple[Any, ...]]  # of the lists and sets

    @staticmethod
    def of(holders: _Holders) -> "_Items":
        keys = list(map(tuple, holders.dicts))
        values = list(map(tuple, map(_values, holders.dicts)))
        return _Items(keys, values, list(map(tuple, holders.collections)))

    def are_same(self, other: "_Items") -> bool:
        own, others = list(chain(*self)), list(chain(*other))
        if list(map(len, own)) != list(map(len, others)):
            return False
        return all(map(is_, chain(*own), chain(*others)))

    def refill(self, holders: _Holders) -> None:
        """An unchanged holder is left alone, since some containers refuse all changes."""
        for table, keys, values in zip(holders.dicts, self.keys, self.values, strict=True):
            if not (_are_same(table, keys) and _are_same(table.values(), values)):
                table.clear()
                for key, value in zip(keys, values, strict=True):
                    table[key] = value
        for collection, members in zip(holders.collections, self.members, strict=True):
            if not _are_same(collection, members):
                collection.clear()
                add = collection.extend if isinstance(collection, list) else collection.update
                add(members)


def _are_same(first: Collection[Any], second: Collection[Any]) -> bool:
    """Compares by identity, since `==` on tensors is elementwise."""
    return len(first) == len(second) and all(map(is_, first, second))
