"""The full format: an ordinary Lightning file, with every sharded tensor in it made whole."""

import copy
import io
import pickle
import zipfile
from collections.abc import Callable
from typing import IO, Any

import torch
from torch import Tensor

from lightning_fsdp_ext.engine.tensor.contents import as_plain
from lightning_fsdp_ext.engine.tensor.pieces import full_tensor, identity
from lightning_fsdp_ext.engine.tensor.sharded import ShardedTensor

from . import files
from .files import Location


def consolidate(value: Any, keep: bool, snapshot: bool = False) -> Any:
    """Gather one tensor at a time, on all ranks. A rank that is to `keep` them holds them in host memory.

    A `snapshot` shares no memory with the model, which may therefore go on training.
    """
    gathered: dict[object, Tensor] = {}

    def on_host(tensor: Tensor) -> Tensor:
        if not isinstance(tensor, ShardedTensor):
            return as_plain(tensor, tensor.detach().to("cpu", copy=True)) if keep and snapshot else tensor
        key = identity(tensor)
        if key not in gathered:  # tied weights are saved once
            values = full_tensor(tensor)
            gathered[key] = values.cpu() if keep else values.new_empty(0)
        return as_plain(tensor, gathered[key].detach())

    return replace_tensors(value, on_host)


def replace_tensors(value: Any, replace: Callable[[Tensor], Any]) -> Any:
    """A copy of `value` with its tensors replaced, in whatever objects they lie."""
    memo: dict[int, Any] = {}
    found: list[Tensor] = []  # keeps their ids in use

    class Finder(pickle.Pickler):
        def persistent_id(self, item: Any) -> int | None:
            if not isinstance(item, Tensor):
                return None
            if id(item) not in memo:
                found.append(item)
                memo[id(item)] = replace(item)
            return 0

    Finder(io.BytesIO()).dump(value)
    return copy.deepcopy(value, memo)


def write(checkpoint: dict[str, Any], target: Location) -> None:
    files.refuse_foreign(target)
    files.clear_leftovers(target)
    with files.replacing(target) as stream:
        dump(checkpoint, stream)
    if not target.is_local:  # an object store can hold both formats under one name
        files.remove_parts(target)


def dump(value: Any, stream: IO[bytes]) -> None:
    try:
        torch.save(value, stream)
    except RuntimeError as error:
        if isinstance(error.__context__, OSError):  # torch hides a full disk behind "unexpected pos"
            raise error.__context__ from None
        raise


def read(source: Location, weights_only: bool | None, mapped: bool = False) -> Any:
    """The tensors of a `mapped` file take memory only where they are used."""
    if not source.fs.isfile(source.path):
        raise FileNotFoundError(f"Checkpoint file not found: {source}")
    try:
        if mapped and source.is_local and zipfile.is_zipfile(source.path):
            return torch.load(source.path, "cpu", weights_only=weights_only, mmap=True)
        with source.fs.open(source.path, "rb") as stream:
            return torch.load(stream, "cpu", weights_only=weights_only)
    except pickle.UnpicklingError as error:
        raise pickle.UnpicklingError(f"Cannot load {source}: {error}") from error
    except (RuntimeError, OSError, EOFError, LookupError, ValueError) as error:
        raise RuntimeError(f"Cannot load {source}, which may be truncated or not a checkpoint: {error}") from error
