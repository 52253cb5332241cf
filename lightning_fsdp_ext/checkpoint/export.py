"""Reads and converts checkpoints of any format in one process, with no process group."""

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
    Loaded into a model on the meta device, they let each rank read only its shards.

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
    """Detect the format and open the checkpoint. Where the format allows it, its tensors are not read yet."""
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
    """Convert a checkpoint to an ordinary `.ckpt` file, or its weights under `prefix` to a `.safetensors` file."""
    to_safetensors = target.path.endswith(pretrained.SUFFIX)
    if not to_safetensors and not target.path.endswith(".ckpt"):
        raise ValueError(f"The target {target} must end in .ckpt or .safetensors.")
    if not to_safetensors and (dtype or prefix):
        raise ValueError("--dtype and --strip-prefix apply only to a .safetensors target.")
    if to_safetensors and not target.is_local:
        raise ValueError(f"Cannot write {target}: safetensors files must be local.")
    if target.path == source.path or target.sizes():
        raise ValueError(f"The target {target} is the source or a directory. Choose another name.")
    checkpoint = open_checkpoint(source, weights_only)
    if not to_safetensors:
        full.write(ordinary(checkpoint, progress=True), target)
        return
    state = checkpoint.get("state_dict", checkpoint.get("model"))  # "model" is the usual name under Fabric.
    if not isinstance(state, dict):
        raise ValueError(f"{source} is not a Lightning checkpoint: it has no state_dict.")
    weights = _weights_under(prefix, keys.without_wrappers(state))
    pretrained.write(_read_weights(weights, dtype), target)


def _weights_under(prefix: str, state: dict[str, Any]) -> dict[str, Tensor]:
    """The tensors whose names start with `prefix`, without it. The other keys are reported on stderr."""
    if prefix:
        prefix = prefix.removesuffix(".") + "."
    weights = {}
    dropped = []
    for key, value in state.items():
        if key.startswith(prefix) and torch.is_tensor(value):
            weights[key.removeprefix(prefix)] = value
        else:
            dropped.append(key)
    if not weights:
        starts = ", ".join(dict.fromkeys(key.partition(".")[0] for key in state))
        raise ValueError(f"No weight's name starts with {prefix!r}. They start with: {starts}.")
    if dropped:
        print(f"Left out, as outside the prefix or not tensors: {', '.join(dropped)}", file=sys.stderr)
    return weights


def _read_weights(weights: dict[str, Tensor], dtype: torch.dtype | None) -> dict[str, Tensor]:
    """Read the weights, and cast the floating-point ones. Tied weights are read once, and stay one tensor."""
    copies: dict[object, Tensor] = {}
    result = {}
    for name, tensor in tqdm(weights.items(), "Reading", unit="tensor"):
        identity = id(tensor) if isinstance(tensor, LazyTensor) else (tensor.data_ptr(), tensor.shape, tensor.stride())
        if identity not in copies:
            target_dtype = dtype if dtype and tensor.is_floating_point() else tensor.dtype
            copies[identity] = read(tensor).to(target_dtype)
        result[name] = copies[identity]
    return result


def ordinary(checkpoint: dict[str, Any], progress: bool = False) -> dict[str, Any]:
    """The checkpoint as Lightning would have saved it: with plain tensors, and optimizer state keyed by number."""
    if "optimizer_states" in checkpoint:
        checkpoint["optimizer_states"] = [keys.by_number(state) for state in checkpoint["optimizer_states"]]
    found = full.find_tensors(checkpoint)
    with tqdm(desc="Reading", total=len(found), unit="tensor", disable=not progress) as bar:

        def loaded(tensor: Tensor) -> Tensor:
            bar.update()
            return read(tensor) if isinstance(tensor, LazyTensor) else tensor

        return full.replace_tensors(checkpoint, loaded)
