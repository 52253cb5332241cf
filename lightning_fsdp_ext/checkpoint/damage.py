"""Finds damaged bytes in a file of `torch.save`, and names the tensor that they belong to.

Such a file is a zip archive with a CRC for each record, which `torch.load` does not check. The ranks divide the check
among them by bytes: of 2 ranks, rank 0 checks the tensors in the first half of the file, and rank 1 the rest.
"""

import re
import zipfile
from collections.abc import Iterator, Mapping
from typing import IO, Any

import torch
from torch import Tensor

RECORD = re.compile(r".*/data/(\d+)")  # the record of a storage, numbered in the order of the pickle
_READ_BYTES = 2**22


def find(stream: IO[bytes], rank: int = 0, ranks: int = 1) -> str | None:
    """The first damaged record in this rank's share. Every rank also checks the records that are not tensors."""
    with zipfile.ZipFile(stream) as archive:
        records = archive.infolist()
        total_bytes = sum(record.file_size for record in records)
        end = 0
        for record in records:
            end += record.file_size
            middle = end - record.file_size // 2
            checking_rank = middle * ranks // (total_bytes + 1)
            if RECORD.fullmatch(record.filename) and checking_rank != rank:
                continue
            if record.CRC and _is_damaged(archive, record):  # torch can be told to write no CRCs.
                return record.filename
    return None


def _is_damaged(archive: zipfile.ZipFile, record: zipfile.ZipInfo) -> bool:
    """zipfile checks the CRC when it reaches the end of a record."""
    try:
        with archive.open(record) as data:
            while data.read(_READ_BYTES):
                pass
    except (zipfile.BadZipFile, EOFError, ValueError, RuntimeError):
        return True
    return False


def key_of(record: str, saved: Any) -> str:
    """The key in `saved` of the tensor that has this record, or else the record's name."""
    keys: dict[torch.UntypedStorage, str] = {}
    for key, tensor in _tensors(saved, ""):
        keys.setdefault(tensor.untyped_storage(), key)
    match = RECORD.fullmatch(record)
    if match and int(match[1]) < len(keys):
        return list(keys.values())[int(match[1])]
    return record


def _tensors(value: Any, key: str) -> Iterator[tuple[str, Tensor]]:
    if type(value) in (Tensor, torch.nn.Parameter) and value.layout is torch.strided:
        yield key, value
    elif isinstance(value, (Mapping, list, tuple)):
        items = value.items() if isinstance(value, Mapping) else enumerate(value)
        for name, item in items:
            yield from _tensors(item, f"{key}.{name}" if key else str(name))
