"""Unpickles a directory's `.metadata` without running code from it.

torch writes that file with a newer protocol of pickle than `torch.load(weights_only=True)` can read.
"""

import io
import os
import pathlib
import pickle
from collections import OrderedDict
from typing import Any

import torch
from torch.distributed.checkpoint import metadata as dcp

from lightning_fsdp_ext.engine import torch_private

from .files import METADATA, Location

_FORCED = "TORCH_FORCE_WEIGHTS_ONLY_LOAD"  # overrides weights_only=False in torch.load


def read(folder: Location, weights_only: bool | None) -> dcp.Metadata:
    file = folder / METADATA
    if METADATA not in folder.sizes():
        raise FileNotFoundError(f"{folder} is a directory but not a checkpoint: it has no {METADATA}.")
    is_forced = os.environ.get(_FORCED, "").lower() in ("1", "y", "yes", "true")
    is_trusted = weights_only is False and not is_forced
    unpickler = pickle.Unpickler if is_trusted else _RestrictedUnpickler
    try:
        metadata = unpickler(io.BytesIO(folder.fs.cat_file(file.path))).load()
    except _Refused as error:
        raise pickle.UnpicklingError(
            f"Cannot load {file}: it refers to {error}, which could run code and is no part of a checkpoint's "
            "metadata. If you trust the checkpoint, pass weights_only=False."
        ) from None
    except (pickle.UnpicklingError, EOFError) as error:
        raise RuntimeError(f"Cannot load {file}, which may be truncated: {error}") from error
    if not isinstance(metadata, dcp.Metadata):
        raise RuntimeError(f"{file} is not the metadata of a checkpoint.")
    return metadata


class _Refused(Exception):
    pass


class _RestrictedUnpickler(pickle.Unpickler):
    def __init__(self, stream: io.BytesIO) -> None:
        super().__init__(stream)
        self._allowed = _allowed_globals()

    def find_class(self, module: str, name: str) -> Any:
        if (module, name) in self._allowed:
            return self._allowed[module, name]
        raise _Refused(f"{module}.{name}")


def _allowed_globals() -> dict[tuple[str, str], Any]:
    """Plain records, and what the user has allowed `torch.load` through `add_safe_globals`."""
    records = [each for each in vars(dcp).values() if isinstance(each, type) and each.__module__ == dcp.__name__]
    allowed: dict[tuple[str, str], Any] = {}
    helpers: list[Any] = [torch_private.StorageInfo, torch_private.layout_named, torch.Size, OrderedDict]
    for each in (*records, *helpers, *torch.serialization.get_safe_globals()):
        if isinstance(each, tuple):  # an object with the full name under which it was pickled
            module, _, name = each[1].rpartition(".")
            allowed[module, name] = each[0]
        else:
            allowed[each.__module__, each.__qualname__] = each
    for name, value in vars(torch).items():
        if isinstance(value, torch.dtype):
            allowed["torch", name] = value
    # torch records the path that it saved to. Python 3.13 alone keeps these classes in a submodule.
    for module in ("pathlib", "pathlib._local"):
        allowed[module, "PosixPath"] = pathlib.PurePosixPath
        allowed[module, "WindowsPath"] = pathlib.PureWindowsPath
    return allowed
