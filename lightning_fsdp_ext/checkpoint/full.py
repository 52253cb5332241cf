"""The full format: an ordinary Lightning file, with every sharded tensor in it made whole."""

import copy
import io
import pickle
import zipfile
from collections.abc import Callable
from typing import IO, Any

import torch
from torch import Tensor

from lightning_fsdp_ext.engine import HOST, ShardedTensor, as_plain, backend_of, full_tensor, identity, quantised

from . import damage, files
from .files import Location


def consolidate(value: Any, keep: bool, snapshot: bool = False) -> Any:
    """Gather one tensor at a time, on all ranks. A rank that is to `keep` them holds them in host memory.

    A `snapshot` shares no memory with the model, which may therefore go on training.
    """
    gathered: dict[object, Tensor] = {}

    def on_host(tensor: Tensor) -> Tensor:
        if quantised.is_wrapper(tensor):
            return quantised.rebuilt(tensor, on_host)
        if not isinstance(tensor, ShardedTensor):
            return as_plain(tensor, tensor.detach().to("cpu", copy=True)) if keep and snapshot else tensor
        key = identity(tensor)
        if key not in gathered:  # tied weights are saved once
            values = full_tensor(tensor)
            gathered[key] = values.cpu() if keep else values.new_empty(0)
        return as_plain(tensor, gathered[key].detach())

    return replace_tensors(value, on_host)


def refuse_if_too_large(value: Any) -> None:
    """The kernel would kill a process that runs out of host memory, and leave no message."""
    sizes = {identity(each): each.nbytes for each in find_tensors(value) if isinstance(each, ShardedTensor)}
    needed = sum(sizes.values())
    free = backend_of(HOST).free_bytes()
    if needed > free:
        raise MemoryError(f"it needs {needed / 2**30:.1f} GiB of host memory, where {free / 2**30:.1f} GiB are free")


def replace_tensors(value: Any, replace: Callable[[Tensor], Any]) -> Any:
    """A copy of `value` with its tensors replaced."""
    found = find_tensors(value)  # keeps their ids in use
    return copy.deepcopy(value, {id(tensor): replace(tensor) for tensor in found})


def find_tensors(value: Any) -> list[Tensor]:
    """Each tensor that a pickle of `value` would hold, once, in whatever objects they lie."""
    found: dict[int, Tensor] = {}

    class Finder(pickle.Pickler):
        def persistent_id(self, item: Any) -> int | None:
            if not isinstance(item, Tensor):
                return None
            found[id(item)] = item
            return 0

    Finder(io.BytesIO()).dump(value)
    return list(found.values())


def write(checkpoint: dict[str, Any], target: Location) -> None:
    files.refuse_foreign(target)
    files.clear_leftovers(target)
    with files.replacing(target) as stream:
        dump(checkpoint, stream, target)
    if not target.is_local:  # an object store can hold both formats under one name
        files.remove_parts(target)


class _Noting:
    """A stream that remembers which record torch began last."""

    def __init__(self, stream: IO[bytes]) -> None:
        self.record, self.flush, self._stream = "", stream.flush, stream

    def write(self, data: Any) -> int:
        if len(data) < 64 and damage.RECORD.fullmatch(name := bytes(data).decode("latin1")):
            self.record = name
        return self._stream.write(data)


def dump(value: Any, stream: IO[bytes], file: Location, key: str = "") -> None:
    """`key` is that of the whole value, if it has one."""
    noting: Any = _Noting(stream)
    try:
        torch.save(value, noting)
    except (RuntimeError, OSError) as error:
        cause = error if isinstance(error, OSError) else error.__context__  # torch hides it behind "unexpected pos"
        if not isinstance(cause, OSError):
            raise
        raise files.write_failed(cause, file, key or damage.key_of(noting.record, value)) from None


def read(source: Location, weights_only: bool | None, mapped: bool = False, share: tuple[int, int] = (0, 1)) -> Any:
    """The tensors of a `mapped` file take memory only where they are used. `share` is (rank, ranks) in the checking."""
    if not source.is_file():
        raise FileNotFoundError(f"Checkpoint file not found: {source}")
    try:
        with source.fs.open(source.path, "rb") as stream:
            is_zip = zipfile.is_zipfile(stream)
            record = damage.find(stream, *share) if is_zip else None
            if record and not damage.RECORD.fullmatch(record):  # it would not do to unpickle that
                raise ValueError(f"the bytes of {record} are damaged")
            stream.seek(0)
            is_mapped = bool(mapped or record) and source.is_local and is_zip
            value = torch.load(source.path if is_mapped else stream, "cpu", weights_only=weights_only, mmap=is_mapped)
            if not record:
                return value
    except pickle.UnpicklingError as error:
        raise pickle.UnpicklingError(f"Cannot load {source}: {error}") from error
    except (RuntimeError, OSError, EOFError, LookupError, ValueError, zipfile.BadZipFile) as error:
        raise RuntimeError(f"Cannot load {source}, which may be truncated or not a checkpoint: {error}") from error
    raise RuntimeError(
        f"Cannot load {source}: the bytes of {damage.key_of(record, value)} are damaged, as their CRC shows."
    )
