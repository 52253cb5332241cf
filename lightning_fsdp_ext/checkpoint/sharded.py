"""Writes the sharded format: torch.distributed.checkpoint's, laid out as Lightning's FSDPStrategy does it.

Each save's files have new names, so replacing `.metadata` commits it. torch's own writer cannot be used for this: it
removes the old `.metadata` before it renames the new one.
"""

import math
import os
import pickle
import secrets
import zlib
from collections import defaultdict
from collections.abc import Iterator, Mapping
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.distributed.checkpoint import metadata as dcp

from lightning_fsdp_ext.engine import (
    ShardedTensor,
    has_local_shard,
    identity,
    is_gradient,
    local_shard_of,
    memory_order,
    mesh_of,
    quantised,
    span_of,
    torch_private,
)

from . import files, full, keys
from .boxes import Box, boxes
from .files import METADATA, Location
from .team import Team, open_world

VERSION = 1
HEADER = "lightning_fsdp_ext"  # the attribute of the metadata that holds what is ours
REST = "meta.pt"
_STREAM_BYTES = 2**23  # an upload of less gains nothing from a file of its own

KeyPath = tuple[str | int, ...]
# The names of each optimizer's parameters. Where entries have the user's own keys, it has those, and None for a module.
Names = list[list[str]] | dict[str, list[str] | None]


@dataclass
class _Pieces:
    """This rank's part of a tensor."""

    shape: torch.Size
    dtype: torch.dtype
    chunks: dict[Box, Tensor]

    @property
    def nbytes(self) -> int:
        return sum(chunk.nbytes for chunk in self.chunks.values())


class _Written(NamedTuple):
    """A rank's data file. A value that is not a tensor has the box None."""

    name: str
    size: int
    extents: dict[str, dict[Box | None, tuple[int, int]]]


class Save:
    """Construction needs all ranks and the model. After a `snapshot`, `write` may run on another thread."""

    def __init__(self, checkpoint: dict[str, Any], names: Names, is_first: bool, snapshot: bool) -> None:
        rest = dict(checkpoint)
        leaves = dict(_entry_leaves(rest, names) if isinstance(names, dict) else _leaves(rest, names))
        self._paths = {".".join(map(str, path)): path for path in leaves}
        if len(self._paths) != len(leaves):
            raise ValueError("Two entries of the checkpoint have the same dotted name. Use state_dict_type='full'.")
        self._header: dict[str, Any] = {
            "version": VERSION,
            "optimizers": len(checkpoint["optimizer_states"]) if "optimizer_states" in checkpoint else None,
            "module_versions": getattr(checkpoint.get("state_dict"), torch_private.MODULE_VERSIONS, None),
        }
        if isinstance(names, dict):
            modules = [key for key in names.keys() & checkpoint.keys() if names[key] is None]
            self._header["entries"] = {
                key: getattr(checkpoint[key], torch_private.MODULE_VERSIONS, None) for key in modules
            }
        self._values: dict[str, Any] = {}
        others = {}
        tied: dict[object, _Pieces] = {}
        in_pieces = _in_pieces({key: leaves[path] for key, path in self._paths.items()})
        for key, path in self._paths.items():
            value = leaves[path]
            if key in in_pieces:
                if identity(value) not in tied:
                    tied[identity(value)] = _own_pieces(value, snapshot)
                self._values[key] = tied[identity(value)]
            else:
                others[key] = value
        others, self._rest = full.consolidate((others, rest), is_first, snapshot)
        if is_first:
            self._values.update({key: _as_pieces(value) for key, value in others.items()})

    def write(self, target: Location, team: Team) -> None:
        url, token = team.first("the start of a sharded save", lambda: _begin(target))
        folder = Location(url)
        try:
            written = team.gather("the writing of shards", lambda: self._write_data(folder, f"__{team.rank}_{token}"))
            team.first("the commit of a sharded save", lambda: self._commit(folder, target, token, written))
        except Exception:
            if team.rank == 0:
                with suppress(Exception):  # the first error is the one to see
                    _discard(folder, target, token)
            raise

    def _write_data(self, folder: Location, stem: str) -> list[_Written]:
        """One stream does not fill the link to an object store, so there a rank writes several files at once."""
        sizes = {id(value): value.nbytes if isinstance(value, _Pieces) else 0 for value in self._values.values()}
        count = 1 if folder.is_local else min(files.STREAMS, sum(sizes.values()) // _STREAM_BYTES or 1)
        loads, places = [0] * count, {}
        for value in sorted(sizes, key=lambda value: -sizes[value]):
            places[value] = loads.index(min(loads))
            loads[places[value]] += sizes[value]
        shares = [{k: v for k, v in self._values.items() if places[id(v)] == index} for index in range(count)]
        names = [f"{stem}{index or ''}.distcp" for index in range(count)]
        with ThreadPoolExecutor(count) as threads:
            return list((threads.map if count > 1 else map)(partial(_write_file, folder), names, shares))

    def _commit(self, folder: Location, target: Location, token: str, written: list[_Written]) -> None:
        sizes = folder.sizes()
        for file in written:
            part = folder / file.name if sizes.get(file.name) != file.size else None
            # A network file system's listing may lag behind its files.
            if part and (not folder.fs.exists(part.path) or folder.fs.size(part.path) != file.size):
                raise OSError(f"Rank 0 does not see {part}. A sharded checkpoint needs storage that all ranks share.")
        metadata, rest = self._metadata(written), f"meta-{token}.pt"
        setattr(metadata, HEADER, {**self._header, "rest": rest})
        with files.create(folder / rest) as stream:
            full.dump(self._rest, stream, folder / rest)
        with files.replacing(folder / METADATA) as stream:
            pickle.dump(metadata, stream)
        with files.replacing(folder / REST) as stream:  # for other readers
            full.dump(self._rest, stream, folder / REST)
        files.remove_parts(folder, frozenset({METADATA, REST, rest, *(file.name for file in written)}))
        if folder.path != target.path:
            files.publish(folder, target)
        elif not target.is_local and target.is_file():  # an object store can hold both formats
            target.fs.rm_file(target.path)

    def _metadata(self, written: list[_Written]) -> dcp.Metadata:
        """Rank zero's entries make the checkpoint, as under DDP."""
        entries: dict[str, Any] = {}
        storage = {}
        extents: dict[str, dict[Any, torch_private.StorageInfo]] = defaultdict(dict)
        for file in written:
            for key, places in file.extents.items():
                for box, extent in places.items():
                    extents[key].setdefault(box, torch_private.StorageInfo(file.name, *extent))
        for key in self._paths:
            value, found = self._values[key], extents[key]
            if None not in found and sum(math.prod(box.sizes) for box in found) != value.shape.numel():
                raise RuntimeError(f"Rank 0 saves the sharded tensor {key}, but not all ranks do. Keep it on all.")
            if None in found:
                entries[key] = dcp.BytesStorageMetadata()
                storage[dcp.MetadataIndex(key)] = found[None]
            else:
                chunks = [dcp.ChunkStorageMetadata(torch.Size(box.offsets), torch.Size(box.sizes)) for box in found]
                entries[key] = dcp.TensorStorageMetadata(dcp.TensorProperties(value.dtype), value.shape, chunks)
                storage.update({dcp.MetadataIndex(key, box.offsets): info for box, info in found.items()})
        return dcp.Metadata(entries, self._paths, storage, dcp.StorageMeta(), version="1.0.0")


def _write_file(folder: Location, name: str, values: dict[str, Any]) -> _Written:
    extents: dict[str, dict[Box | None, tuple[int, int]]] = {}
    done: dict[int, dict[Box | None, tuple[int, int]]] = {}
    with files.create(file := folder / name) as stream:

        def put(key: str, value: Any) -> tuple[int, int]:
            start = stream.tell()
            full.dump(value, stream, file, key)
            return start, stream.tell() - start

        for key, value in values.items():
            if not isinstance(value, _Pieces):
                extents[key] = {None: put(key, value)}
            elif id(value) in done:  # tied weights share their bytes
                extents[key] = done[id(value)]
            else:
                extents[key] = done[id(value)] = {box: put(key, _compact(part)) for box, part in value.chunks.items()}
        return _Written(name, stream.tell(), extents)


def _leaves(rest: dict[str, Any], names: list[list[str]]) -> Iterator[tuple[KeyPath, Any]]:
    """Takes the weights and the optimizers out of `rest`."""
    yield from _weight_leaves("model", rest.pop("state_dict", {}))
    for index, optimizer in enumerate(rest.pop("optimizer_states", ())):
        yield from _optimizer_leaves(f"optimizer_{index}", optimizer, names[index] if index < len(names) else [])


def _entry_leaves(rest: dict[str, Any], names: dict[str, list[str] | None]) -> Iterator[tuple[KeyPath, Any]]:
    for key, own in names.items():
        if key in rest:  # a filter may have left nothing of it
            yield from _weight_leaves(key, rest.pop(key)) if own is None else _optimizer_leaves(key, rest.pop(key), own)


def _weight_leaves(root: str, weights: Mapping[str, Any]) -> Iterator[tuple[KeyPath, Any]]:
    for key, value in weights.items():
        parts = quantised.flattened(value) if quantised.is_wrapper(value) else {"": value}
        yield from (((root, key + name), part) for name, part in parts.items())


def _optimizer_leaves(root: str, optimizer: Any, names: list[str]) -> Iterator[tuple[KeyPath, Any]]:
    if not keys.is_standard(optimizer):
        yield (root,), optimizer
        return
    for key, value in keys.by_name(optimizer, names).items():
        if key not in ("state", "param_groups"):
            yield (root, key), value
            continue
        for name, entry in value.items() if key == "state" else enumerate(value):
            if isinstance(entry, Mapping) and entry and all(isinstance(field, str) for field in entry):
                yield from (((root, key, name, field), item) for field, item in entry.items())
            else:
                yield (root, key, name), entry


def _in_pieces(values: dict[str, Any]) -> set[str]:
    """The keys of what every rank holds a piece of. A rank may have made one its own, and then rank zero's counts."""
    keys = {key for key, value in values.items() if has_local_shard(value) and not is_gradient(value)}
    if world := open_world():
        spread = world.schedule.rendezvous("a save", zlib.crc32(repr(sorted(keys)).encode()))
        if spread.least != spread.greatest:
            return world.control.all_reduce(keys, set.intersection)
    return keys


def _own_pieces(tensor: ShardedTensor, snapshot: bool) -> _Pieces:
    replicas = mesh_of(tensor).replicate_group
    if replicas and replicas.rank:
        return _Pieces(tensor.shape, tensor.dtype, {})
    piece = local_shard_of(tensor).to("cpu", copy=True) if snapshot else local_shard_of(tensor)
    order = memory_order(tensor.shape, tensor.stride()) or ()
    own = boxes([tensor.shape[dim] for dim in order], span_of(tensor))
    parts = piece.split([math.prod(box.sizes) for box in own]) if own else ()
    back = [order.index(dim) for dim in range(tensor.ndim)]
    chunks = {
        Box(*(tuple(side[dim] for dim in back) for side in box)): part.view(box.sizes).permute(back).contiguous()
        for box, part in zip(own, parts, strict=True)
    }
    return _Pieces(tensor.shape, tensor.dtype, chunks)


def _as_pieces(value: Any) -> Any:
    if type(value) not in (Tensor, torch.nn.Parameter) or value.layout != torch.strided or value.is_quantized:
        return value
    return _Pieces(value.shape, value.dtype, {Box((0,) * value.ndim, tuple(value.shape)): value.detach()})


def _compact(tensor: Tensor) -> Tensor:
    """A view would be saved with its whole storage."""
    return tensor.to("cpu", copy=tensor.untyped_storage().nbytes() != tensor.nbytes)


def _begin(target: Location) -> tuple[str, str]:
    """The directory to write in, and a name for this save's files."""
    exists = files.is_sharded(target)
    if not exists:
        files.refuse_foreign(target)
    files.clear_leftovers(target)
    # A new directory gets its name last, so that ckpt_path="last" never finds a partial one.
    in_place = not target.is_local or (exists and not os.path.islink(target.path))
    in_place = in_place or not (os.path.lexists(target.path) or files.can_rename(target, directory=True))
    folder = target if in_place else target.staging()
    if folder.is_local:
        os.makedirs(folder.path, exist_ok=True)
    return folder.path if folder.is_local else folder.url, secrets.token_hex(4)


def _discard(folder: Location, target: Location, token: str) -> None:
    """Free the space that a failed save took, unless it got as far as its commit."""
    if folder.path != target.path:
        files.remove(folder)
        return
    names = folder.sizes()
    if METADATA not in names or token.encode() not in folder.fs.cat_file((folder / METADATA).path):
        files.remove_parts(folder, frozenset(name for name in names if token not in name))
        if not folder.sizes():
            files.remove(folder)
