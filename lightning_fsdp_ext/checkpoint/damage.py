"""Finds damage with the CRCs that torch.save writes and torch.load ignores, and names the tensor that it struck."""

import itertools
import re
import zipfile
from collections.abc import Iterator, Mapping
from typing import IO, Any

import torch
from torch import Tensor

RECORD = re.compile(r".*/data/(\d+)")  # one for each storage, numbered in the order of the pickle
_CHUNK = 2**22


def find(stream: IO[bytes], rank: int = 0, ranks: int = 1) -> str | None:
    """The first damaged record of this rank's share of the tensors, or among the others, which every rank reads."""
    with zipfile.ZipFile(stream) as archive:
        records = archive.infolist()
        total = sum(record.file_size for record in records) + 1
        for record, end in zip(records, itertools.accumulate(record.file_size for record in records), strict=True):
            is_own = (end - record.file_size // 2) * ranks // total == rank or not RECORD.fullmatch(record.filename)
            if is_own and record.CRC:  # torch can be told to write none
                try:
                    with archive.open(record) as data:
                        while data.read(_CHUNK):
                            pass
                except (zipfile.BadZipFile, EOFError, ValueError, RuntimeError):
                    return record.filename
    return None


def key_of(record: str, saved: Any) -> str:
    """The key in `saved` of the tensor that has this record, or else the record's name."""
    keys: dict[torch.UntypedStorage, str] = {}
    for key, tensor in _tensors(saved, ""):
        keys.setdefault(tensor.untyped_storage(), key)
    match = RECORD.fullmatch(record)
    return list(keys.values())[int(match[1])] if match and int(match[1]) < len(keys) else record


def _tensors(value: Any, key: str) -> Iterator[tuple[str, Tensor]]:
    if type(value) in (Tensor, torch.nn.Parameter) and value.layout is torch.strided:
        yield key, value
    elif isinstance(value, (Mapping, list, tuple)):
        for name, item in value.items() if isinstance(value, Mapping) else enumerate(value):
            yield from _tensors(item, f"{key}.{name}" if key else str(name))
