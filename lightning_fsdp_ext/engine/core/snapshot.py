"""What a forward found, for the recompute of that forward.

By the time of backward, `functional_call` may have put other parameters back, `eval()` may have been called, hooks may
have been removed, and the forward itself may have added to a cache of keys and values. The recompute must see none of
that, and must not update running statistics a second time.
"""

import random
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from functools import partial
from types import FunctionType, ModuleType
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from ..compat.torch_private import has_python_dispatch, own_buffers, own_parameters, version
from ..guard.late_checks import LateChecks, differ, refusal

_SMALL = 2**20  # bytes of a tensor whose old values are kept whether or not the forward changes it
_DEPTH = 3  # of containers and objects in an argument. A cache has a list of layers, each of which has its tensors
_HOLDERS = dict, list, set, torch.Generator
_UNUSED = {name for name in vars(nn.Module()) if "state_dict" in name or "backward" in name}  # hooks, in a forward
_OPAQUE = Tensor, nn.Module, type, FunctionType, ModuleType

Holder = dict[Any, Any] | list[Any] | set[Any] | torch.Generator


class Snapshot:
    def __init__(self, root: nn.Module, arguments: Iterable[Any]) -> None:
        self._modules = list(root.modules())
        holders: list[Holder] = []
        for module in self._modules:
            # A module's attributes include its tables of parameters, buffers, children and hooks.
            attributes = vars(module)
            holders.append(attributes)
            holders += [v for name, v in attributes.items() if name not in _UNUSED and isinstance(v, _HOLDERS)]
        for argument in arguments:
            holders += _holders_in(argument, _DEPTH)
        self._holders = holders
        self._restore = _saved(holders)
        self._values = {tensor: (tensor.detach().clone(), _version(tensor)) for _, _, tensor in self._state_tensors()}

    def after_forward(self, checks: LateChecks) -> None:
        """Let go of the copies of large tensors that the forward has only read, such as masks."""
        for tensor, (before, count) in list(self._values.items()):
            if tensor.nbytes <= _SMALL or _version(tensor) != count or tensor.shape != before.shape:
                continue
            is_changed = differ(tensor, before)
            if is_changed.is_cpu and is_changed:
                continue
            message = (
                f"A checkpointed module has written a buffer of shape {tuple(tensor.shape)} through its .data, so its "
                "recompute would write it again. Write it without .data, or do not checkpoint that module."
            )
            checks.add(is_changed, refusal(message))
            del self._values[tensor]

    @contextmanager
    def restored(self) -> Iterator[None]:
        """All is as the forward found it, and the modules get copies of their buffers to write to."""
        back_to_present = _saved(self._holders)
        copies = {tensor: before.clone() for tensor, (before, _) in self._values.items()}
        try:
            self._restore()
            for table, name, tensor in list(self._state_tensors()):
                table[name] = copies.get(tensor, tensor)
            yield
        finally:
            back_to_present()

    def _state_tensors(self) -> Iterator[tuple[dict[str, Any], str, Tensor]]:
        """Buffers, plain tensors among the attributes, and small frozen parameters, which some modules use alike."""
        for module in self._modules:
            for table in vars(module), own_buffers(module), own_parameters(module):
                for name, value in table.items():
                    if _is_state(value) and (value.nbytes <= _SMALL or not isinstance(value, nn.Parameter)):
                        yield table, name, value


def _holders_in(value: Any, depth: int) -> list[Holder]:
    """The containers through which the call could change this argument."""
    if isinstance(value, _OPAQUE) or depth < 0:
        return []
    if not isinstance(value, (*_HOLDERS, tuple)):
        return _holders_in(vars(value), depth) if isinstance(getattr(value, "__dict__", None), dict) else []
    found: list[Holder] = [] if isinstance(value, tuple) else [value]
    if not isinstance(value, torch.Generator):
        for item in value.values() if isinstance(value, dict) else value:
            found += _holders_in(item, depth - 1)
    return found


def _saved(holders: list[Holder]) -> Callable[[], None]:
    """A function that gives them their present contents again. torch's checkpoint does that for its own generators."""
    undo = [partial(random.setstate, random.getstate()), partial(np.random.set_state, np.random.get_state())]
    contents = [_contents(holder) for holder in holders]

    def restore() -> None:
        for call in undo:
            call()
        for holder, items in zip(holders, contents, strict=True):
            _refill(holder, items)

    return restore


def _contents(holder: Holder) -> Any:
    if isinstance(holder, torch.Generator):
        return holder.get_state()
    return list(holder.items() if isinstance(holder, dict) else holder)


def _refill(holder: Holder, contents: Any) -> None:
    if isinstance(holder, torch.Generator):
        holder.set_state(contents)
    elif not _has_contents(holder, contents):  # some containers, such as transformers' outputs, refuse all changes
        holder.clear()
        if isinstance(holder, dict):
            for key, value in contents:
                holder[key] = value
        elif isinstance(holder, list):
            holder.extend(contents)
        else:
            holder.update(contents)


def _has_contents(holder: dict[Any, Any] | list[Any] | set[Any], contents: list[Any]) -> bool:
    if len(holder) != len(contents):
        return False
    if isinstance(holder, dict):
        return all(a is c and b is d for (a, b), (c, d) in zip(holder.items(), contents, strict=True))
    return all(a is b for a, b in zip(holder, contents, strict=True))


def _is_state(value: Any) -> bool:
    """A tensor that is part of the graph, or is made of other tensors, is used as it is."""
    is_plain = type(value) in (Tensor, nn.Parameter) and value.layout is torch.strided
    return is_plain and not (value.requires_grad or has_python_dispatch(value))


def _version(tensor: Tensor) -> int:
    return 0 if tensor.is_inference() else version(tensor)
