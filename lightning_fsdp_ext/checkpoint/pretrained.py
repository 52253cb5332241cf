"""Weights in safetensors files, read lazily and written with their ties."""

import json
import mmap
import os
from collections import OrderedDict
from collections.abc import Mapping
from functools import partial
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError, safe_open
from safetensors.torch import save_file
from torch import Tensor

from . import files
from .files import Location, OpenFile
from .lazy import LazyTensor, PretrainedTensor, lazy

SUFFIX = ".safetensors"
_LENGTH_BYTES = 8  # of the number with which a file begins


def find(source: Location) -> list[Path]:
    """The safetensors files of a Hugging Face folder, or the one that `source` names. Empty for anything else."""
    path = Path(source.path)
    if not source.is_local:
        if path.suffix == SUFFIX:
            raise ValueError(f"Cannot read {source}: safetensors files must be local. Download it first.")
        return []
    if (path / files.METADATA).is_file():  # a sharded checkpoint
        return []
    single = path / f"model{SUFFIX}"
    if single.is_file():  # from_pretrained also prefers this to an index.
        return [single]
    index = path / f"model{SUFFIX}.index.json"
    if index.is_file():
        names = set(json.loads(index.read_bytes())["weight_map"].values())
        return [path / name for name in sorted(names)]
    return [path] if path.suffix == SUFFIX else []


def read(paths: list[Path], kind: type[LazyTensor] = PretrainedTensor, ties: bool = True) -> dict[str, Tensor]:
    """A state dict of lazy tensors. With `ties`, it also has the names that the files left out as tied."""
    weights: dict[str, Tensor] = OrderedDict()
    for path in paths:
        try:
            file = safe_open(path, "pt")
        except SafetensorError as error:
            raise RuntimeError(f"Cannot load {path}, which may be truncated: {error}") from error
        opened = OpenFile(path)
        starts = _starts(opened)
        for name in file.keys():  # noqa: SIM118
            mapped = file.get_tensor(name)
            reader = partial(_range, opened, starts[name], dtype=mapped.dtype)
            weights[name] = lazy(reader, mapped.shape, mapped.dtype, kind)
        if ties:
            # By safetensors' convention, the metadata maps each name that was left out to the one that was kept.
            metadata = file.metadata() or {}
            weights.update({name: weights[kept] for name, kept in metadata.items() if kept in weights})
    return weights


def write(weights: Mapping[str, Tensor], target: Location) -> None:
    """A tied tensor is stored under its first name, which is where Hugging Face looks for it."""
    kept: dict[Any, str] = {}
    metadata = {"format": "pt"}
    for name, tensor in weights.items():
        if tensor in kept:
            metadata[name] = kept[tensor]
        else:
            kept[tensor] = name
    files.refuse_foreign(target)
    files.clear_leftovers(target)
    with files.staged(target) as staging:
        # safetensors ignores the umask and makes its file private, so take the mode from an ordinary file.
        Path(staging.path).touch()
        mode = os.stat(staging.path).st_mode
        save_file({name: tensor.contiguous() for tensor, name in kept.items()}, staging.path, metadata)
        os.chmod(staging.path, mode)


def _starts(file: OpenFile) -> dict[str, int]:
    """The first byte of each tensor. A file holds the length of a JSON header, that header, and the tensors' bytes."""
    header_bytes = int.from_bytes(os.pread(file.descriptor, _LENGTH_BYTES, 0), "little")
    header = json.loads(os.pread(file.descriptor, header_bytes, _LENGTH_BYTES))
    data_start = _LENGTH_BYTES + header_bytes
    return {name: data_start + entry["data_offsets"][0] for name, entry in header.items() if name != "__metadata__"}


def _range(file: OpenFile, first_byte: int, span: slice, dtype: torch.dtype) -> Tensor:
    """The file is mapped anew each time, so that the pages that were read do not stay in this process."""
    file.check_unchanged()
    start = first_byte + span.start * dtype.itemsize
    count = span.stop - span.start
    skipped = start % mmap.ALLOCATIONGRANULARITY  # A mapping begins at a page.
    length = skipped + count * dtype.itemsize
    pages = mmap.mmap(file.descriptor, length, access=mmap.ACCESS_COPY, offset=start - skipped)
    return torch.frombuffer(pages, dtype=dtype, count=count, offset=skipped)
