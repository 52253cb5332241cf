"""Writes the sharded format: torch.distributed.checkpoint's, laid out as Lightning's FSDPStrategy does it.

Each rank writes its local shards, and no weight is gathered. Each save's files have new names, so the directory holds
the old checkpoint until `.metadata` is replaced, and the new one from then on. torch's own writer cannot be used for
this: it removes the old `.metadata` before it renames the new one.

For example, a save with the random token `ab12` on 2 ranks writes `__0_ab12.distcp`, `__1_ab12.distcp` and
`meta-ab12.pt`. Rank zero then replaces `.metadata`, and removes the files of the save before.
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
    sync_points,
    torch_private,
)

from . import files, full, keys
from .boxes import Box, boxes
from .files import METADATA, Location
from .team import Team, open_world

VERSION = 1
HEADER = "lightning_fsdp_ext"  # the attribute of torch's metadata that holds our own fields
REST = "meta.pt"  # the file with everything but the weights and the optimizers
_STREAM_BYTES = 2**23  # A smaller upload gains nothing from a file of its own.

KeyPath = tuple[str | int, ...]
# The offset and length in a file of each chunk of a value. A value that is not a tensor has the one key None.
_Extents = dict[Box | None, tuple[int, int]]
# For a Trainer's checkpoint, the names of each optimizer's parameters. For a checkpoint with the user's own keys, a
# dict that has those names for each optimizer, and None for each module.
Names = list[list[str]] | dict[str, list[str] | None]


@dataclass
class _Pieces:
    """The chunks of a tensor that this rank writes."""

    shape: torch.Size
    dtype: torch.dtype
    chunks: dict[Box, Tensor]

    @property
    def nbytes(self) -> int:
        return sum(chunk.nbytes for chunk in self.chunks.values())


class _Written(NamedTuple):
    """A rank's data file."""

    name: str
    size: int
    extents: dict[str, _Extents]


class Save:
    """All ranks construct a save together. With `snapshot` it copies the state, so `write` may run on a thread."""

    def __init__(self, checkpoint: dict[str, Any], names: Names, is_first: bool, snapshot: bool) -> None:
        rest = dict(checkpoint)
        leaves = dict(_pop_entry_leaves(rest, names) if isinstance(names, dict) else _pop_trainer_leaves(rest, names))
        self._paths = {".".join(map(str, path)): path for path in leaves}
        if len(self._paths) != len(leaves):
            raise ValueError("Two entries of the checkpoint have the same dotted name. Use state_dict_type='full'.")
        self._header = _header(checkpoint, names)

        values = {key: leaves[path] for key, path in self._paths.items()}
        sharded_keys = _sharded_on_all_ranks(values)
        self._values: dict[str, Any] = {}  # what this rank writes
        others = {}  # what rank zero writes whole
        tied: dict[object, _Pieces] = {}
        for key, value in values.items():
            if key in sharded_keys:
                if identity(value) not in tied:
                    tied[identity(value)] = _local_chunks(value, snapshot)
                self._values[key] = tied[identity(value)]
            else:
                others[key] = value
        others, self._rest = full.consolidate((others, rest), keep=is_first, snapshot=snapshot)
        if is_first:
            self._values.update({key: _as_one_chunk(value) for key, value in others.items()})

    def write(self, target: Location, team: Team) -> None:
        url, token = team.first("the start of a sharded save", lambda: _begin(target))
        folder = Location(url)
        try:
            written = team.gather("the writing of shards", lambda: self._write_data(folder, f"__{team.rank}_{token}"))
            team.first("the commit of a sharded save", lambda: self._commit(folder, target, token, written))
        except Exception:
            if team.rank == 0:
                with suppress(Exception):  # A failed clean-up must not hide the first error.
                    _discard(folder, target, token)
            raise

    def _write_data(self, folder: Location, stem: str) -> list[_Written]:
        """One upload cannot saturate the network, so a rank writes several files at once to an object store."""
        shares = _divide(self._values, max_files=1 if folder.is_local else files.STREAMS)
        names = [f"{stem}{index or ''}.distcp" for index in range(len(shares))]
        if len(shares) == 1:
            return [_write_file(folder, names[0], shares[0])]
        with ThreadPoolExecutor(len(shares)) as threads:
            return list(threads.map(partial(_write_file, folder), names, shares))

    def _commit(self, folder: Location, target: Location, token: str, written: list[_Written]) -> None:
        _check_visible(folder, written)
        metadata = self._metadata(written)
        rest = f"meta-{token}.pt"
        setattr(metadata, HEADER, {**self._header, "rest": rest})
        with files.create(folder / rest) as stream:
            full.dump(self._rest, stream, folder / rest)
        with files.replacing(folder / METADATA) as stream:
            pickle.dump(metadata, stream)
        with files.replacing(folder / REST) as stream:  # Lightning's own loaders look for this name.
            full.dump(self._rest, stream, folder / REST)
        files.remove_parts(folder, frozenset({METADATA, REST, rest, *(file.name for file in written)}))
        if folder.path != target.path:
            files.publish(folder, target)
        elif not target.is_local and target.is_file():  # an object store can hold both formats
            target.fs.rm_file(target.path)

    def _metadata(self, written: list[_Written]) -> dcp.Metadata:
        """The index of all ranks' files. Rank zero's keys decide what the checkpoint holds, as under DDP."""
        entries: dict[str, Any] = {}
        storage = {}
        extents: dict[str, dict[Any, torch_private.StorageInfo]] = defaultdict(dict)
        for file in written:
            for key, places in file.extents.items():
                for box, extent in places.items():
                    extents[key].setdefault(box, torch_private.StorageInfo(file.name, *extent))
        for key in self._paths:
            value = self._values[key]
            found = extents[key]
            if None in found:
                entries[key] = dcp.BytesStorageMetadata()
                storage[dcp.MetadataIndex(key)] = found[None]
            elif sum(math.prod(box.sizes) for box in found) != value.shape.numel():
                raise RuntimeError(f"Rank 0 saves the sharded tensor {key}, but not all ranks do. Keep it on all.")
            else:
                chunks = [dcp.ChunkStorageMetadata(torch.Size(box.offsets), torch.Size(box.sizes)) for box in found]
                entries[key] = dcp.TensorStorageMetadata(dcp.TensorProperties(value.dtype), value.shape, chunks)
                storage.update({dcp.MetadataIndex(key, box.offsets): info for box, info in found.items()})
        return dcp.Metadata(entries, self._paths, storage, dcp.StorageMeta(), version="1.0.0")


def _header(checkpoint: dict[str, Any], names: Names) -> dict[str, Any]:
    header: dict[str, Any] = {
        "version": VERSION,
        "optimizers": len(checkpoint["optimizer_states"]) if "optimizer_states" in checkpoint else None,
        "module_versions": getattr(checkpoint.get("state_dict"), torch_private.MODULE_VERSIONS, None),
    }
    if isinstance(names, dict):
        modules = [key for key in names.keys() & checkpoint.keys() if names[key] is None]
        header["entries"] = {key: getattr(checkpoint[key], torch_private.MODULE_VERSIONS, None) for key in modules}
    return header


def _divide(values: dict[str, Any], max_files: int) -> list[dict[str, Any]]:
    """Divide the values among files of about equal size. Tied values go to the same file."""
    sizes = {id(value): value.nbytes if isinstance(value, _Pieces) else 0 for value in values.values()}
    worthwhile_files = max(1, sum(sizes.values()) // _STREAM_BYTES)
    file_sizes = [0] * min(max_files, worthwhile_files)
    file_of = {}
    for value_id, size in sorted(sizes.items(), key=lambda item: -item[1]):
        smallest_file = file_sizes.index(min(file_sizes))
        file_of[value_id] = smallest_file
        file_sizes[smallest_file] += size
    shares: list[dict[str, Any]] = [{} for _ in file_sizes]
    for key, value in values.items():
        shares[file_of[id(value)]][key] = value
    return shares


def _write_file(folder: Location, name: str, values: dict[str, Any]) -> _Written:
    extents: dict[str, _Extents] = {}
    extents_by_id: dict[int, _Extents] = {}  # Tied weights share their bytes.
    file = folder / name
    with files.create(file) as stream:

        def put(key: str, value: Any) -> tuple[int, int]:
            start = stream.tell()
            full.dump(value, stream, file, key)
            return start, stream.tell() - start

        for key, value in values.items():
            if not isinstance(value, _Pieces):
                extents[key] = {None: put(key, value)}
                continue
            if id(value) not in extents_by_id:
                extents_by_id[id(value)] = {box: put(key, _compact(chunk)) for box, chunk in value.chunks.items()}
            extents[key] = extents_by_id[id(value)]
        return _Written(name, stream.tell(), extents)


def _check_visible(folder: Location, written: list[_Written]) -> None:
    listed_sizes = folder.sizes()
    for file in written:
        if listed_sizes.get(file.name) == file.size:
            continue
        # A network file system's listing may lag behind its files, so ask for the file itself.
        part = folder / file.name
        if not folder.fs.exists(part.path) or folder.fs.size(part.path) != file.size:
            raise OSError(f"Rank 0 does not see {part}. A sharded checkpoint needs storage that all ranks share.")


def _pop_trainer_leaves(rest: dict[str, Any], names: list[list[str]]) -> Iterator[tuple[KeyPath, Any]]:
    """Take the weights and the optimizers out of a Trainer's checkpoint, and yield each of their values."""
    yield from _weight_leaves("model", rest.pop("state_dict", {}))
    for index, optimizer in enumerate(rest.pop("optimizer_states", ())):
        param_names = names[index] if index < len(names) else []
        yield from _optimizer_leaves(f"optimizer_{index}", optimizer, param_names)


def _pop_entry_leaves(rest: dict[str, Any], names: dict[str, list[str] | None]) -> Iterator[tuple[KeyPath, Any]]:
    """Take the modules and the optimizers out of a checkpoint with the user's keys, and yield each of their values."""
    for key, param_names in names.items():
        if key not in rest:  # Fabric's `filter` has left nothing of this entry.
            continue
        if param_names is None:
            yield from _weight_leaves(key, rest.pop(key))
        else:
            yield from _optimizer_leaves(key, rest.pop(key), param_names)


def _weight_leaves(root: str, weights: Mapping[str, Any]) -> Iterator[tuple[KeyPath, Any]]:
    for key, value in weights.items():
        parts = quantised.flattened(value) if quantised.is_wrapper(value) else {"": value}
        for suffix, part in parts.items():
            yield (root, key + suffix), part


def _optimizer_leaves(root: str, optimizer: Any, names: list[str]) -> Iterator[tuple[KeyPath, Any]]:
    if not keys.is_standard(optimizer):
        yield (root,), optimizer
        return
    for key, value in keys.by_name(optimizer, names).items():
        if key not in ("state", "param_groups"):
            yield (root, key), value
            continue
        entries = value.items() if key == "state" else enumerate(value)
        for name, entry in entries:
            if isinstance(entry, Mapping) and entry and all(isinstance(field, str) for field in entry):
                for field, item in entry.items():
                    yield (root, key, name, field), item
            else:
                yield (root, key, name), entry


def _sharded_on_all_ranks(values: dict[str, Any]) -> set[str]:
    """The keys of the tensors to save as local shards. If any rank holds one whole, rank zero's values are saved."""
    sharded = {key for key, value in values.items() if has_local_shard(value) and not is_gradient(value)}
    if world := open_world():
        # Comparing a checksum spares the ranks an exchange of all their keys in the usual case.
        checksum = zlib.crc32(repr(sorted(sharded)).encode())
        spread = world.schedule.sync(sync_points.SAVE, checksum)
        if spread.least != spread.greatest:
            return world.control.all_reduce(sharded, set.intersection)
    return sharded


def _local_chunks(tensor: ShardedTensor, snapshot: bool) -> _Pieces:
    replicate_group = mesh_of(tensor).replicate_group
    if replicate_group and replicate_group.rank != 0:  # Only the first replica writes.
        return _Pieces(tensor.shape, tensor.dtype, {})
    local_shard = local_shard_of(tensor)
    if snapshot:
        local_shard = local_shard.to("cpu", copy=True)
    # The local shard is a range in memory order, such as channels_last, but a checkpoint's boxes are in logical order.
    order = memory_order(tensor.shape, tensor.stride()) or ()
    to_logical = [order.index(dim) for dim in range(tensor.ndim)]
    memory_boxes = boxes([tensor.shape[dim] for dim in order], span_of(tensor))
    parts = local_shard.split([math.prod(box.sizes) for box in memory_boxes]) if memory_boxes else ()
    chunks = {}
    for box, part in zip(memory_boxes, parts, strict=True):
        offsets = tuple(box.offsets[dim] for dim in to_logical)
        sizes = tuple(box.sizes[dim] for dim in to_logical)
        chunks[Box(offsets, sizes)] = part.view(box.sizes).permute(to_logical).contiguous()
    return _Pieces(tensor.shape, tensor.dtype, chunks)


def _as_one_chunk(value: Any) -> Any:
    """A plain dense tensor as one chunk. Any other value is returned as it is, to be pickled."""
    if type(value) not in (Tensor, torch.nn.Parameter) or value.layout != torch.strided or value.is_quantized:
        return value
    return _Pieces(value.shape, value.dtype, {Box((0,) * value.ndim, tuple(value.shape)): value.detach()})


def _compact(tensor: Tensor) -> Tensor:
    """The tensor on the host, in a storage of its own size. `torch.save` would write a view's whole storage."""
    return tensor.to("cpu", copy=tensor.untyped_storage().nbytes() != tensor.nbytes)


def _begin(target: Location) -> tuple[str, str]:
    """The directory to write in, and a random token for the names of this save's files."""
    exists = files.is_sharded(target)
    if not exists:
        files.refuse_foreign(target)
    files.clear_leftovers(target)
    token = secrets.token_hex(4)
    if not target.is_local:
        return target.url, token
    if exists and not os.path.islink(target.path):
        folder = target
    elif os.path.lexists(target.path) or files.can_rename(target, directory=True):
        folder = target.staging()  # A new directory gets its name last, so ckpt_path="last" never finds a partial one.
    else:
        folder = target
    os.makedirs(folder.path, exist_ok=True)
    return folder.path, token


def _discard(folder: Location, target: Location, token: str) -> None:
    """Free the space that a failed save took, unless it got as far as its commit."""
    if folder.path != target.path:
        files.remove(folder)
        return
    names = folder.sizes()
    is_committed = METADATA in names and token.encode() in folder.fs.cat_file((folder / METADATA).path)
    if not is_committed:
        files.remove_parts(folder, frozenset(name for name in names if token not in name))
        if not folder.sizes():
            files.remove(folder)
