"""Reads a sharded checkpoint, ours or one of Lightning's own strategies', as a Lightning dict of lazy tensors.

Reading a range of a tensor loads only the saved chunks that overlap it, so the number of ranks may change between a
save and a load. For example, after a save on 4 ranks, each of 2 ranks reads about two ranks' chunks.
"""

import gc
import io
import math
import pickle
import re
import weakref
from collections import OrderedDict
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch.distributed.checkpoint import metadata as dcp
from torch.distributed.checkpoint.planner_helpers import create_read_items_for_chunk_list

from lightning_fsdp_ext.engine import torch_private

from . import damage, full, keys
from .boxes import boxes
from .files import Location
from .lazy import lazy
from .metadata import read as read_metadata
from .sharded import HEADER, REST, VERSION

_unread: "weakref.WeakSet[_Entry]" = weakref.WeakSet()  # the tensors that still depend on their files
_deferred_errors: list[list[Exception]] = []  # a list for each open `deferring_errors`


@dataclass
class Load:
    """How a process takes part in a load."""

    share: tuple[int, int] = (0, 1)  # its rank, and the number of ranks
    as_entries: bool = False  # the modules and optimizers keep the names that they were saved under


@contextmanager
def deferring_errors() -> Iterator[list[Exception]]:
    """A failed read here adds its error to the list and gives NaN. The caller must raise it, on all ranks."""
    _deferred_errors.append([])
    try:
        yield _deferred_errors[-1]
    finally:
        _deferred_errors.pop()


def read_remaining_tensors() -> None:
    """Read the lazy tensors that are still alive from earlier loads, before a save replaces or removes their files."""
    if _unread:
        gc.collect()  # Tensors that only reference cycles hold need not be read.
    while _unread:
        entry = _unread.pop()
        entry.values = entry(slice(0, entry.numel))


def read(folder: Location, weights_only: bool | None, load: Load, mapped: bool) -> dict[str, Any]:
    metadata = read_metadata(folder, weights_only)
    header = getattr(metadata, HEADER, {})
    if header.get("version", 0) > VERSION:
        raise ValueError(
            f"{folder} has format version {header['version']}, and this lightning_fsdp_ext reads up to {VERSION}. "
            "Upgrade the package."
        )
    checkpoint = full.read(folder / header.get("rest", REST), weights_only, mapped, load.share)
    data = _Data(folder, metadata, weights_only)
    nested: dict[str, Any] = {}
    for key, path in metadata.planner_data.items():
        torch_private.set_element(nested, path, data.value(key))
    # Only our own checkpoints have a header. For another writer's, the caller says which layout to expect.
    has_named_entries = "entries" in header if header else load.as_entries
    if has_named_entries:
        return {**checkpoint, **_named_entries(nested, header)}
    checkpoint.update(_trainer_entries(nested, header))
    return checkpoint


def _named_entries(nested: dict[str, Any], header: dict[str, Any]) -> dict[str, Any]:
    """The modules and optimizers of a checkpoint that has the user's own keys, as Fabric's does."""
    for key, versions in header.get("entries", {}).items():
        nested[key] = _state_dict(nested.get(key, {}), versions)
    return {key: _optimizer(value, is_ours=bool(header)) for key, value in nested.items()}


def _trainer_entries(nested: dict[str, Any], header: dict[str, Any]) -> dict[str, Any]:
    weights = nested.get("model") or nested.get("state_dict", {})  # ModelParallelStrategy writes "state_dict".
    entries: dict[str, Any] = {"state_dict": _state_dict(weights, header.get("module_versions"))}
    optimizer_keys = [key for key in nested if re.fullmatch(r"optimizer_\d+", key)]
    count = header.get("optimizers", len(optimizer_keys) or None)  # None if only the weights were saved
    if count is not None:
        states = [nested[f"optimizer_{index}"] for index in range(count)]
        entries["optimizer_states"] = [_optimizer(state, is_ours=bool(header)) for state in states]
    return entries


def _state_dict(weights: dict[str, Any], module_versions: Any) -> dict[str, Any]:
    state_dict = OrderedDict(weights)
    if module_versions is not None:
        setattr(state_dict, torch_private.MODULE_VERSIONS, module_versions)
    return state_dict


def _optimizer(state: Any, is_ours: bool) -> Any:
    """An optimizer's state dict, completed. Any other value is returned as it is."""
    if not (isinstance(state, dict) and "param_groups" in state):
        return state
    state = {"state": {}, **state}  # An empty state leaves no key in the checkpoint.
    # We save parameters in the optimizer's order. From another writer, only the names can be relied on.
    return keys.by_number(state) if is_ours else state


@dataclass(eq=False)
class _Entry:
    """Reads ranges of one tensor."""

    data: "_Data"
    key: str
    numel: int
    dtype: torch.dtype
    values: Tensor | None = None

    def __post_init__(self) -> None:
        _unread.add(self)

    def __call__(self, span: slice) -> Tensor:
        return self.data.fetch(self.key, span, self.dtype) if self.values is None else self.values[span]


class _Data:
    """The data files of one checkpoint. A file is open only for the length of a read."""

    def __init__(self, folder: Location, metadata: dcp.Metadata, weights_only: bool | None) -> None:
        self._folder = folder
        self._metadata = metadata
        self._weights_only = weights_only
        self._tied: weakref.WeakValueDictionary[object, Tensor] = weakref.WeakValueDictionary()
        sizes = folder.sizes()
        for index, info in metadata.storage_data.items():
            if info.relative_path not in sizes:
                raise FileNotFoundError(f"The checkpoint lacks its shard {folder / info.relative_path}.")
            if sizes[info.relative_path] < info.offset + info.length:
                raise RuntimeError(
                    f"The checkpoint's shard {folder / info.relative_path} is truncated, at {index.fqn}."
                )

    def value(self, key: str) -> Any:
        """The saved value. A tensor is lazy, and tied tensors are one object."""
        entry = self._metadata.state_dict_metadata[key]
        if isinstance(entry, dcp.BytesStorageMetadata):
            return self._load(dcp.MetadataIndex(key), self._weights_only)
        numel = entry.size.numel()
        dtype = entry.properties.dtype
        if numel == 0:
            return torch.empty(entry.size, dtype=dtype)
        # Optimizers keep a scalar, and modules their extra state, without copying it. So these must not be lazy.
        if numel == 1 or torch_private.EXTRA_STATE in key:
            return self._range(key, slice(0, numel)).view(entry.size)
        stored = [self._metadata.storage_data[dcp.MetadataIndex(key, chunk.offsets)] for chunk in entry.chunks]
        identity = tuple((info.relative_path, info.offset) for info in stored)
        return self._tied.setdefault(identity, lazy(_Entry(self, key, numel, dtype), entry.size, dtype))

    def fetch(self, key: str, span: slice, dtype: torch.dtype) -> Tensor:
        try:
            return self._range(key, span)
        except (RuntimeError, OSError) as error:
            if not _deferred_errors:
                raise
            _deferred_errors[-1].append(error)
            filler = torch.nan if dtype.is_floating_point else 0
            return torch.full([span.stop - span.start], filler, dtype=dtype)

    def _range(self, key: str, span: slice) -> Tensor:
        entry = self._metadata.state_dict_metadata[key]
        assert isinstance(entry, dcp.TensorStorageMetadata)
        wanted = boxes(entry.size, span)
        chunks = [dcp.ChunkStorageMetadata(torch.Size(box.offsets), torch.Size(box.sizes)) for box in wanted]
        if len(chunks) == 1 and chunks[0] in entry.chunks:  # The range is exactly one saved chunk.
            return self._load(dcp.MetadataIndex(key, chunks[0].offsets), weights_only=True).reshape(-1)
        flat = torch.empty(span.stop - span.start, dtype=entry.properties.dtype)
        parts = flat.split([math.prod(box.sizes) for box in wanted])
        items = create_read_items_for_chunk_list(key, entry, chunks)
        if sum(item.lengths.numel() for item in items) != flat.numel():
            raise RuntimeError(f"{self._folder} holds only a part of {key}.")
        items_by_chunk: dict[dcp.MetadataIndex, list[Any]] = {}
        for item in items:
            items_by_chunk.setdefault(item.storage_index, []).append(item)
        for index, chunk_items in items_by_chunk.items():
            saved = self._load(index, weights_only=True)
            for item in chunk_items:
                number = item.dest_index.index or 0
                target = parts[number].view(wanted[number].sizes)
                target[_window(item.dest_offsets, item.lengths)] = saved[_window(item.storage_offsets, item.lengths)]
        return flat

    def _load(self, index: dcp.MetadataIndex, weights_only: bool | None) -> Any:
        info = self._metadata.storage_data[index]
        file = self._folder / info.relative_path
        stream = io.BytesIO(file.fs.cat_file(file.path, start=info.offset, end=info.offset + info.length))
        try:
            if damage.find(stream):
                raise RuntimeError("their CRC does not match")
            stream.seek(0)
            return torch.load(stream, "cpu", weights_only=weights_only)
        except pickle.UnpicklingError as error:
            raise pickle.UnpicklingError(f"Cannot load {index.fqn} from {file}: {error}") from error
        except Exception as error:  # a damaged header gives errors of many kinds
            raise RuntimeError(f"Cannot load {index.fqn} from {file}, where its bytes are damaged: {error}") from error


def _window(offsets: torch.Size, lengths: torch.Size) -> tuple[slice, ...]:
    return tuple(slice(offset, offset + length) for offset, length in zip(offsets, lengths, strict=True))
