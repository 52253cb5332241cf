"""Reads a sharded checkpoint, ours or one of Lightning's own strategies', as a Lightning dict of lazy tensors."""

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

_UNREAD: "weakref.WeakSet[_Entry]" = weakref.WeakSet()
_put_off: list[list[Exception]] = []  # the errors of each open `putting_off_errors`


@dataclass
class Load:
    """How a process takes part in a load."""

    share: tuple[int, int] = (0, 1)  # its rank, and the number of ranks
    as_entries: bool = False  # the modules and optimizers keep the names that they were saved under


@contextmanager
def putting_off_errors() -> Iterator[list[Exception]]:
    """A failed read here adds its error to the list and gives NaN. The caller must raise it, on all ranks."""
    _put_off.append([])
    try:
        yield _put_off[-1]
    finally:
        _put_off.pop()


def read_what_is_kept() -> None:
    """Ahead of a save, which may replace or remove the files of tensors that somebody has kept since a load."""
    if _UNREAD:
        gc.collect()
    while _UNREAD:
        entry = _UNREAD.pop()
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
    if "entries" in header or (load.as_entries and not header):
        for key, versions in header.get("entries", {}).items():
            nested[key] = OrderedDict(nested.get(key, {}))
            if versions is not None:
                setattr(nested[key], torch_private.MODULE_VERSIONS, versions)
        return {**checkpoint, **{key: _optimizer(value, bool(header)) for key, value in nested.items()}}
    # ModelParallelStrategy says "state_dict".
    checkpoint["state_dict"] = OrderedDict(nested.pop("model", None) or nested.pop("state_dict", {}))
    if header.get("module_versions") is not None:
        setattr(checkpoint["state_dict"], torch_private.MODULE_VERSIONS, header["module_versions"])
    count = header.get("optimizers", sum(bool(re.fullmatch(r"optimizer_\d+", key)) for key in nested) or None)
    if count is not None:
        states = (nested[f"optimizer_{index}"] for index in range(count))
        checkpoint["optimizer_states"] = [_optimizer(state, bool(header)) for state in states]
    return checkpoint


def _optimizer(state: Any, is_ours: bool) -> Any:
    """We save parameters in the optimizer's order. Other writers promise only the names. Other values stay."""
    if not (isinstance(state, dict) and "param_groups" in state):
        return state
    return keys.by_number({"state": {}, **state}) if is_ours else {"state": {}, **state}


@dataclass(eq=False)
class _Entry:
    """Reads ranges of one tensor."""

    data: "_Data"
    key: str
    numel: int
    dtype: torch.dtype
    values: Tensor | None = None

    def __post_init__(self) -> None:
        _UNREAD.add(self)

    def __call__(self, span: slice) -> Tensor:
        return self.data.fetch(self.key, span, self.dtype) if self.values is None else self.values[span]


class _Data:
    """A data file is open only for the length of a read."""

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
        entry = self._metadata.state_dict_metadata[key]
        if isinstance(entry, dcp.BytesStorageMetadata):
            return self._load(dcp.MetadataIndex(key), self._weights_only)
        numel, dtype = entry.size.numel(), entry.properties.dtype
        if numel <= 1 or torch_private.EXTRA_STATE in key:  # modules and optimizers keep these as they get them
            return self._range(key, slice(0, numel)).view(entry.size) if numel else torch.empty(entry.size, dtype=dtype)
        stored = [self._metadata.storage_data[dcp.MetadataIndex(key, chunk.offsets)] for chunk in entry.chunks]
        identity = tuple((info.relative_path, info.offset) for info in stored)
        return self._tied.setdefault(identity, lazy(_Entry(self, key, numel, dtype), entry.size, dtype))

    def fetch(self, key: str, span: slice, dtype: torch.dtype) -> Tensor:
        try:
            return self._range(key, span)
        except (RuntimeError, OSError) as error:
            if not _put_off:
                raise
            _put_off[-1].append(error)
            return torch.full([span.stop - span.start], torch.nan if dtype.is_floating_point else 0, dtype=dtype)

    def _range(self, key: str, span: slice) -> Tensor:
        entry = self._metadata.state_dict_metadata[key]
        assert isinstance(entry, dcp.TensorStorageMetadata)
        wanted = boxes(entry.size, span)
        chunks = [dcp.ChunkStorageMetadata(torch.Size(box.offsets), torch.Size(box.sizes)) for box in wanted]
        if len(chunks) == 1 and chunks[0] in entry.chunks:
            return self._load(dcp.MetadataIndex(key, chunks[0].offsets), True).reshape(-1)
        flat = torch.empty(span.stop - span.start, dtype=entry.properties.dtype)
        parts = flat.split([math.prod(box.sizes) for box in wanted])
        items = create_read_items_for_chunk_list(key, entry, chunks)
        if sum(item.lengths.numel() for item in items) != flat.numel():
            raise RuntimeError(f"{self._folder} holds only a part of {key}.")
        for index in dict.fromkeys(item.storage_index for item in items):
            saved = self._load(index, True)
            for item in (item for item in items if item.storage_index == index):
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
