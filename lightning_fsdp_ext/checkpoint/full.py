"""The full format: an ordinary Lightning file, with every sharded tensor in it gathered.

The file loads with `torch.load` and without this package. Tensors are gathered one at a time and moved to rank zero's
host, so a save needs GPU memory for the largest tensor, and host memory for all of them.
"""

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
    """A copy of `value` with its sharded tensors gathered. Only a rank that is to `keep` them gets their values.

    A `snapshot` shares no memory with the model, which may therefore go on training.
    """
    gathered: dict[object, Tensor] = {}

    def on_host(tensor: Tensor) -> Tensor:
        if quantised.is_wrapper(tensor):
            return quantised.rebuilt(tensor, on_host)
        if not isinstance(tensor, ShardedTensor):
            if keep and snapshot:
                return as_plain(tensor, tensor.detach().to("cpu", copy=True))
            return tensor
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
    found = find_tensors(value)  # The list keeps the tensors alive, so that their ids stay unique.
    memo = {id(tensor): replace(tensor) for tensor in found}
    return copy.deepcopy(value, memo)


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


class _RecordTracker:
    """A stream for `torch.save` that remembers which record it began last, so that an error can name the tensor."""

    _MAX_NAME_BYTES = 64

    def __init__(self, stream: IO[bytes]) -> None:
        self.record = ""
        self.flush = stream.flush
        self._stream = stream

    def write(self, data: Any) -> int:
        if len(data) < self._MAX_NAME_BYTES:  # torch writes the name of a record in a call of its own.
            text = bytes(data).decode("latin1")
            if damage.RECORD.fullmatch(text):
                self.record = text
        return self._stream.write(data)


def dump(value: Any, stream: IO[bytes], file: Location, key: str = "") -> None:
    """`torch.save`, with errors that name the file and the tensor. `key` is the name of `value`, if it has one."""
    tracker: Any = _RecordTracker(stream)
    try:
        torch.save(value, tracker)
    except (RuntimeError, OSError) as error:
        cause = error if isinstance(error, OSError) else error.__context__  # torch hides it behind "unexpected pos"
        if not isinstance(cause, OSError):
            raise
        raise files.write_failed(cause, file, key or damage.key_of(tracker.record, value)) from None


def read(source: Location, weights_only: bool | None, mapped: bool = False, share: tuple[int, int] = (0, 1)) -> Any:
    """`torch.load`, with a check for damage. `share` is this rank and the number of ranks that divide that check.

    The tensors of a `mapped` file take memory only where they are read.
    """
    if not source.is_file():
        raise FileNotFoundError(f"Checkpoint file not found: {source}")
    try:
        with source.fs.open(source.path, "rb") as stream:
            is_zip = zipfile.is_zipfile(stream)
            record = damage.find(stream, *share) if is_zip else None
            if record and not damage.RECORD.fullmatch(record):  # A damaged pickle is not safe to load.
                raise ValueError(f"the bytes of {record} are damaged")
            stream.seek(0)
            # A file with a damaged tensor is opened only to find the tensor's name, so mapping it is enough.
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
