"""Remembers which plain tensors all ranks have loaded from the same file.

A parameter that is copied from such a tensor needs no broadcast from rank zero: each rank takes its own shard of it.
That holds only until someone writes to the tensor, which its version counter shows. For example, an
`on_load_checkpoint` hook that adds noise to one weight makes that weight go through the broadcast again.
"""

from collections.abc import Iterable
from typing import Any, NamedTuple

from torch import Tensor
from torch.utils.weak import WeakIdKeyDictionary

from lightning_fsdp_ext.engine import torch_private

from .files import OpenFile


class _Loaded(NamedTuple):
    version: int
    mapped_file: OpenFile | None


_loaded = WeakIdKeyDictionary()  # tensor -> _Loaded


def register(values: Iterable[Any], mapped_file: OpenFile | None) -> None:
    """All ranks have just loaded these values. Tensors in a `mapped_file` would show any later change to that file."""
    for value in values:
        if type(value) is Tensor:
            _loaded[value] = _Loaded(torch_private.version(value), mapped_file)


def is_unchanged(value: Any) -> bool:
    """Whether this is a registered tensor that nobody has written to since."""
    if type(value) is not Tensor or value not in _loaded:
        return False
    return _loaded[value].version == torch_private.version(value)


def mapped_file_of(tensor: Tensor) -> OpenFile | None:
    return _loaded[tensor].mapped_file if tensor in _loaded else None
