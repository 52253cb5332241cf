"""Paths and URLs, and how a finished checkpoint takes the place of the one before.

A run may be killed at any moment, so a checkpoint's name holds the old checkpoint or the new one, and never a part of
either, as far as the file system allows. For example, `last.ckpt` is written as the hidden sibling `.partial-<hash>`,
synced to disk, and then renamed. An object store has no rename, but it shows a file only once the upload is complete.
"""

import errno
import io
import os
import re
import shutil
import time
import weakref
import zlib
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import IO

from fsspec.core import url_to_fs
from fsspec.implementations.local import LocalFileSystem

from lightning_fsdp_ext.engine import Unsupported

METADATA = ".metadata"
# All that a sharded checkpoint's directory holds, whether we wrote it or Lightning's own strategies did.
PART = re.compile(r"\.metadata(\.tmp)?|meta(-[0-9a-f]+)?\.pt|__\d+_[0-9a-f]+\.distcp|\.partial-[0-9a-f]{8}")
_STAGING = ".partial-"  # This matches neither last*.ckpt nor hpc_ckpt_*, from which Lightning resumes.
_STARTED = time.time()
STREAMS = 8  # requests to an object store that are under way at once
# The errors with which a mounted object store refuses a rename or a link.
_UNSUPPORTED = {errno.ENOSYS, errno.ENOTSUP, errno.EOPNOTSUPP, errno.EPERM, errno.EXDEV, errno.EINVAL, errno.EMFILE}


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
        """The size of each entry of this directory, by name. Empty if this is not a directory."""
        self.fs.invalidate_cache()  # other processes write here too
        entries = self.fs.ls(self.path, detail=True) if self.fs.isdir(self.path + "/") else []
        sizes = {entry["name"].rstrip("/"): entry["size"] for entry in entries}
        # Consoles and mounts mark a folder in an object store by an empty object, which its listing then includes.
        sizes.pop(self.path.rstrip("/"), None)
        return {path.rpartition("/")[2]: size for path, size in sizes.items()}

    def is_file(self) -> bool:
        self.fs.invalidate_cache()  # In an object store, the listing of a folder would hide a file of the same name.
        return self.fs.isfile(self.path)

    def is_folder(self) -> bool:
        """An object store can have a file and a folder of one name. The folder counts if it is a sharded checkpoint."""
        return is_sharded(self) or (self.fs.isdir(self.path) and not self.is_file())

    def staging(self) -> "Location":
        """The hidden sibling in which this path's next contents are written."""
        path = Path(self.path)
        return Location(path.with_name(f"{_STAGING}{zlib.crc32(os.fsencode(path.name)):08x}"))


class OpenFile:
    """A local file that is read later. Its contents stay within reach after another file has taken its name."""

    def __init__(self, path: str | Path) -> None:
        self.path = path
        self.descriptor = os.open(path, os.O_RDONLY)
        weakref.finalize(self, os.close, self.descriptor)
        self._stamp = self._present_stamp()

    def check_unchanged(self) -> None:
        if self._present_stamp() != self._stamp:
            raise Unsupported(
                f"{self.path} was overwritten in place, and a model that was loaded from it has not read its weights "
                "yet. Save to another path, or delete the file before you write the new one."
            )

    def _present_stamp(self) -> tuple[int, int]:
        status = os.fstat(self.descriptor)
        return status.st_size, status.st_mtime_ns


def is_sharded(folder: Location) -> bool:
    names = folder.sizes()
    return METADATA in names and any(name.endswith(".distcp") for name in names)


def refuse_foreign(target: Location) -> None:
    """Raise if replacing `target` would delete files that are no part of a checkpoint."""
    if foreign := sorted(name for name in target.sizes() if not PART.fullmatch(name)):
        raise IsADirectoryError(
            f"{target} is a directory that holds more than a checkpoint ({', '.join(foreign[:3])}), so it is left "
            "alone. Choose another path."
        )


def clear_leftovers(target: Location) -> None:
    """Remove what killed saves left beside `target`. Anything newer than this process may be another run's."""
    if target.is_local:
        folder = Path(target.path).parent
        folder.mkdir(parents=True, exist_ok=True)
        _delete(Path(target.staging().path))
        for path in folder.glob(_STAGING + "[0-9a-f]" * 8):
            with suppress(OSError):
                if path.lstat().st_mtime < _STARTED:
                    _delete(path)


def can_rename(target: Location, directory: bool) -> bool:
    """Whether a file or a directory can be renamed beside `target`, which only trying it can tell."""
    first = Path(Location(f"{target.path}.a").staging().path)
    second = Path(Location(f"{target.path}.b").staging().path)
    try:
        if directory:
            first.mkdir(exist_ok=True)
        else:
            first.write_bytes(b"")
        return _renamed(first, second)
    finally:
        _delete(first)
        _delete(second)


def write_failed(error: OSError, file: Location, key: str = "") -> OSError:
    """The error, with the file's name in it."""
    if getattr(error, "is_named", False):
        return error
    what = f"{key} to {file}" if key else str(file)
    text = f"{error.strerror or error}, while writing {what}"
    named = OSError(error.errno, text) if error.errno else type(error)(text)
    named.is_named = True  # type: ignore[attr-defined]
    return named


@contextmanager
def create(file: Location) -> Iterator[IO[bytes]]:
    """A new file, which has reached the disk on exit."""
    write_error = None
    fs = file.fs
    if hasattr(fs, "fixed_upload_size"):  # s3fs would otherwise stream unequal parts, which Cloudflare's R2 refuses.
        fs, _ = url_to_fs(file.url, fixed_upload_size=True)
    try:
        with fs.open(file.path, "wb") as stream:
            try:
                yield stream
            except OSError as error:
                write_error = error  # Closing the stream may fail too, with an error that does not name the tensor.
                raise
            if file.is_local:
                stream.flush()
                os.fsync(stream.fileno())
    except OSError as error:
        raise write_failed(write_error or error, file) from None


@contextmanager
def replacing(target: Location) -> Iterator[IO[bytes]]:
    """A file that appears whole or not at all, as far as the file system allows."""
    if target.is_local and (os.path.lexists(target.path) or can_rename(target, directory=False)):
        with staged(target) as staging, create(staging) as stream:
            yield stream
    elif target.is_local:  # a mounted object store, which uploads the file when it is closed
        try:
            with create(target) as stream:
                yield stream
        except BaseException:
            _delete(Path(target.path))
            raise
    else:
        # Given all the bytes, fsspec uploads several parts at once. A stream would send one after the other.
        buffer = io.BytesIO()
        yield buffer
        # A transaction belongs to the instance, which other threads must therefore not share.
        fs, path = url_to_fs(target.url, skip_instance_cache=True)
        try:
            with fs.transaction:
                fs.pipe_file(path, buffer.getvalue())
        except OSError as error:
            raise write_failed(error, target) from None
        target.fs.invalidate_cache()


@contextmanager
def staged(target: Location) -> Iterator[Location]:
    """A local path to write, which then takes the place of `target`."""
    staging = target.staging()
    try:
        yield staging
    except BaseException:
        _delete(Path(staging.path))
        raise
    publish(staging, target)


def link(source: Location, target: Location) -> None:
    """Make `target` a relative link to `source`, or where there are no links, a copy."""
    clear_leftovers(target)
    with staged(target) as staging:
        try:
            os.symlink(os.path.relpath(source.path, os.path.dirname(target.path)), staging.path)
        except OSError:
            _copy(Path(source.path), Path(staging.path))


def publish(staging: Location, target: Location) -> None:
    """Put `staging` in the place of `target`. On failure `staging` stays, as it may be the only whole checkpoint."""
    new = Path(staging.path)
    path = Path(target.path)
    aside = path.with_name(path.name + ".replaced")
    # A rename cannot put a file in the place of a directory, or the reverse, as a change of format needs.
    moves_aside = os.path.lexists(path) and (_is_folder(new) or _is_folder(path))
    if moves_aside:
        try:
            refuse_foreign(target)
            refuse_foreign(Location(aside))
        except IsADirectoryError:
            _delete(new)
            raise
        _delete(aside)
        if not _renamed(path, aside):
            _remove_in_place(target)
    if not _renamed(new, path):
        if path.is_symlink() or new.is_symlink():
            path.unlink(missing_ok=True)
        try:
            _copy(new, path)
        except OSError as error:
            raise write_failed(error, target, f"the finished {staging}") from None
        _delete(new)
    _sync_directory(path.parent)  # The new name must reach the disk before the old files go.
    if moves_aside:
        _delete(aside)


def _sync_directory(path: Path) -> None:
    with suppress(OSError):  # Not every file system can sync a directory.
        descriptor = os.open(path, os.O_RDONLY)
        try:
            os.fsync(descriptor)
        finally:
            os.close(descriptor)


def remove(target: Location) -> None:
    """Remove a checkpoint. If this is interrupted, what is left cannot be taken for a checkpoint."""
    is_link = target.is_local and os.path.islink(target.path)
    has_foreign_files = not is_link and not all(map(PART.fullmatch, target.sizes()))
    if has_foreign_files:
        if is_sharded(target):
            remove_parts(target)  # the user's own files stay
    elif not target.is_local:
        remove_parts(target)
        if target.is_file():
            target.fs.rm_file(target.path)
    elif os.path.lexists(target.path):
        staging = Path(target.staging().path)
        _delete(staging)
        if _renamed(Path(target.path), staging):
            _delete(staging)
        else:
            _remove_in_place(target)


def _remove_in_place(target: Location) -> None:
    if not os.path.islink(target.path):
        remove_parts(target)
    _delete(Path(target.path))


def remove_parts(folder: Location, keep: frozenset[str] = frozenset()) -> None:
    """Remove the files of a sharded checkpoint. `.metadata` goes first, since it marks the checkpoint as complete."""
    paths = {name: f"{folder.path}/{name}" for name in folder.sizes() if PART.fullmatch(name) and name not in keep}
    if METADATA in paths:
        folder.fs.rm_file(paths.pop(METADATA))
    if folder.is_local:
        for path in paths.values():
            folder.fs.rm_file(path)
    else:
        with ThreadPoolExecutor(STREAMS) as threads:
            list(threads.map(folder.fs.rm_file, paths.values()))


def _renamed(old: Path, new: Path) -> bool:
    """Rename, or return False if the file system does not support that."""
    try:
        os.replace(old, new)
    except OSError as error:
        if error.errno not in _UNSUPPORTED:
            raise
        return False
    return True


def _copy(old: Path, new: Path) -> None:
    if _is_folder(old):
        new.mkdir()
        # `.metadata` comes last, since it marks the checkpoint as complete.
        for name in sorted(os.listdir(old), key=lambda name: name == METADATA):
            _copy(old / name, new / name)
    else:
        shutil.copyfile(old, new, follow_symlinks=False)


def _is_folder(path: Path) -> bool:
    return path.is_dir() and not path.is_symlink()


def _delete(path: Path) -> None:
    if _is_folder(path):
        shutil.rmtree(path)
    else:
        path.unlink(missing_ok=True)
