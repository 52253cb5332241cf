"""Paths and URLs, and how a finished checkpoint takes the place of the one before."""

import os
import re
import shutil
import time
import zlib
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import IO

from fsspec.core import url_to_fs
from fsspec.implementations.local import LocalFileSystem

METADATA = ".metadata"
# All that a sharded checkpoint's directory holds, whether we wrote it or Lightning's own strategies did.
PART = re.compile(r"\.metadata(\.tmp)?|meta(-[0-9a-f]+)?\.pt|__\d+_[0-9a-f]+\.distcp|\.partial-[0-9a-f]{8}")
_STAGING = ".partial-"  # matches neither last*.ckpt nor hpc_ckpt_*, from which Lightning resumes
_STARTED = time.time()


class Location:
    """A path on any file system that fsspec knows."""

    def __init__(self, url: str | os.PathLike[str]) -> None:
        self.url = os.fspath(url)
        self.fs, self.path = url_to_fs(self.url)
        self.is_local = isinstance(self.fs, LocalFileSystem)

    def __truediv__(self, name: str) -> "Location":
        return Location(f"{self.url.rstrip('/')}/{name}")

    def __str__(self) -> str:
        return self.url

    def sizes(self) -> dict[str, int]:
        """The entries of a directory. Anything else has none."""
        self.fs.invalidate_cache()  # other processes write here too
        entries = self.fs.ls(self.path, detail=True) if self.fs.isdir(self.path + "/") else []
        return {entry["name"].rstrip("/").rpartition("/")[2]: entry["size"] for entry in entries}

    def staging(self) -> "Location":
        """A hidden sibling."""
        path = Path(self.path)
        return Location(path.with_name(f"{_STAGING}{zlib.crc32(os.fsencode(path.name)):08x}"))


def is_sharded(folder: Location) -> bool:
    names = folder.sizes()
    return METADATA in names and any(name.endswith(".distcp") for name in names)


def refuse_foreign(target: Location) -> None:
    if foreign := sorted(name for name in target.sizes() if not PART.fullmatch(name)):
        raise IsADirectoryError(
            f"{target} is a directory that holds more than a checkpoint ({', '.join(foreign[:3])}), so it is left "
            "alone. Choose another path."
        )


def clear_leftovers(target: Location) -> None:
    """Remove what killed saves left beside `target`. Anything newer than this process may be another run's."""
    if target.is_local:
        folder, own = Path(target.path).parent, Path(target.staging().path)
        folder.mkdir(parents=True, exist_ok=True)
        _delete(own)
        for path in folder.glob(_STAGING + "[0-9a-f]" * 8):
            with suppress(OSError):
                if path.lstat().st_mtime < _STARTED:
                    _delete(path)


@contextmanager
def create(file: Location) -> Iterator[IO[bytes]]:
    """A new file, which has reached the disk on exit."""
    with file.fs.open(file.path, "wb") as stream:
        yield stream
        if file.is_local:
            stream.flush()
            os.fsync(stream.fileno())


@contextmanager
def replacing(target: Location) -> Iterator[IO[bytes]]:
    """A file that appears whole or not at all."""
    if target.is_local:
        with staged(target) as staging, create(staging) as stream:
            yield stream
    else:
        # A transaction belongs to the instance, which other threads must therefore not share.
        fs, path = url_to_fs(target.url, skip_instance_cache=True)
        with fs.transaction, fs.open(path, "wb") as stream:
            yield stream
        target.fs.invalidate_cache()


@contextmanager
def staged(target: Location) -> Iterator[Location]:
    """A local path to write, which then takes the place of `target`."""
    staging = target.staging()
    try:
        yield staging
        publish(staging, target)
    finally:
        _delete(Path(staging.path))


def publish(staging: Location, target: Location) -> None:
    new, path = Path(staging.path), Path(target.path)
    aside = path.with_name(path.name + ".replaced")
    # No rename puts a file in the place of a directory, or the reverse. Only a change of format comes to that.
    swap = os.path.lexists(path) and (new.is_dir() or (path.is_dir() and not path.is_symlink()))
    if swap:
        refuse_foreign(target)
        refuse_foreign(Location(aside))
        _delete(aside)
        path.rename(aside)
    new.replace(path)
    with suppress(OSError):  # not every file system can sync a directory
        descriptor = os.open(path.parent, os.O_RDONLY)
        try:
            os.fsync(descriptor)  # the new name must reach the disk before the old files go
        finally:
            os.close(descriptor)
    if swap:
        _delete(aside)


def remove(target: Location) -> None:
    """No part of a half-removed checkpoint is taken for a checkpoint."""
    is_link = target.is_local and os.path.islink(target.path)
    if not is_link and not all(map(PART.fullmatch, target.sizes())):
        if is_sharded(target):
            remove_parts(target)  # the user's own files stay
    elif not target.is_local:
        remove_parts(target)
        if target.fs.isfile(target.path):
            target.fs.rm_file(target.path)
    elif os.path.lexists(target.path):
        staging = Path(target.staging().path)
        _delete(staging)
        _delete(Path(target.path).rename(staging))


def remove_parts(folder: Location, keep: frozenset[str] = frozenset()) -> None:
    for name in sorted(folder.sizes(), key=METADATA.__ne__):
        if PART.fullmatch(name) and name not in keep:
            folder.fs.rm_file((folder / name).path)


def _delete(path: Path) -> None:
    if path.is_dir() and not path.is_symlink():
        shutil.rmtree(path)
    else:
        path.unlink(missing_ok=True)
