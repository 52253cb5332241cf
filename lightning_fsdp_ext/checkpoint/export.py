"""Checkpoints in one process, with no process group."""

import os
import sys
from typing import Any

import torch
from torch import Tensor
from tqdm.auto import tqdm

from . import full, keys, pretrained, reader
from .files import Location
from .lazy import LazyTensor, read


def load_checkpoint(path: str | os.PathLike[str], *, weights_only: bool | None = None) -> dict[str, Any]:
    """Read a checkpoint of either format as an ordinary Lightning dict.

    A `.safetensors` file or a Hugging Face folder gives `{"state_dict": ...}` with tensors that are read on demand.
    Loaded into a model on the meta device, they let each rank read only its share.

    Args:
        path: A file, a directory or an fsspec URL.
        weights_only: As for `torch.load`.
    """
    source = Location(path)
    checkpoint = open_checkpoint(source, weights_only, mapped=False)
    return checkpoint if pretrained.find(source) else ordinary(checkpoint)


def open_checkpoint(
    source: Location, weights_only: bool | None, mapped: bool = True, load: reader.Load | None = None
) -> dict[str, Any]:
    """Detect the format, and put off reading the tensors."""
    load = load or reader.Load()
    if paths := pretrained.find(source):
        return {"state_dict": pretrained.read(paths)}
    if source.is_folder():
        return reader.read(source, weights_only, load, mapped)
    checkpoint = full.read(source, weights_only, mapped, load.share)
    if not isinstance(checkpoint, dict):
        raise ValueError(f"{source} holds a {type(checkpoint).__name__}, not a checkpoint.")
    return checkpoint


def export(source: Location, target: Location, dtype: torch.dtype | None, prefix: str, weights_only: bool) -> None:
    to_weights = target.path.endswith(pretrained.SUFFIX)
    if not to_weights and not target.path.endswith(".ckpt"):
        raise ValueError(f"The target {target} must end in .ckpt or .safetensors.")
    if not to_weights and (dtype or prefix):
        raise ValueError("--dtype and --strip-prefix apply only to a .safetensors target.")
    if to_weights and not target.is_local:
        raise ValueError(f"Cannot write {target}: safetensors files must be local.")
    if target.path == source.path or target.sizes():
        raise ValueError(f"The target {target} is the source or a directory. Choose another name.")
    checkpoint = open_checkpoint(source, weights_only)
    if not to_weights:
        full.write(ordinary(checkpoint, progress=True), target)
        return
    if not isinstance(state := checkpoint.get("state_dict", checkpoint.get("model")), dict):  # Fabric's usual name
        raise ValueError(f"{source} is not a Lightning checkpoint: it has no state_dict.")
    state = keys.without_wrappers(state)
    prefix = prefix and prefix.removesuffix(".") + "."
    weights = {key.removeprefix(prefix): v for key, v in state.items() if key.startswith(prefix) and torch.is_tensor(v)}
    if not weights:
        starts = ", ".join(dict.fromkeys(key.partition(".")[0] for key in state))
        raise ValueError(f"No weight's name starts with {prefix!r}. They start with: {starts}.")
    if dropped := [key for key in state if not key.startswith(prefix) or key.removeprefix(prefix) not in weights]:
        print(f"Left out, as outside the prefix or not tensors: {', '.join(dropped)}", file=sys.stderr)
    copies: dict[object, Tensor] = {}  # a tied tensor is read once
    result = {}
    for name, tensor in tqdm(weights.items(), "Reading", unit="tensor"):
        identity = id(tensor) if isinstance(tensor, LazyTensor) else (tensor.data_ptr(), tensor.shape, tensor.stride())
        if identity not in copies:
            copies[identity] = read(tensor).to(dtype if dtype and tensor.is_floating_point() else tensor.dtype)
        result[name] = copies[identity]
    pretrained.write(result, target)


def ordinary(checkpoint: dict[str, Any], progress: bool = False) -> dict[str, Any]:
    if "optimizer_states" in checkpoint:
        checkpoint["optimizer_states"] = [keys.by_number(state) for state in checkpoint["optimizer_states"]]
    found = full.find_tensors(checkpoint)
    with tqdm(desc="Reading", total=len(found), unit="tensor", disable=not progress) as bar:

        def loaded(tensor: Tensor) -> Tensor:
            bar.update()
            return read(tensor) if isinstance(tensor, LazyTensor) else tensor

        return full.replace_tensors(checkpoint, loaded)
