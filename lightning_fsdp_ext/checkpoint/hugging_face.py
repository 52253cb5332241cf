"""transformers' own `from_pretrained`, on tensors that are read on demand.

It renames, fuses, casts and ties them as it always does. Each of its operations runs when a rank reads its share.
"""

import inspect
import logging
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from typing import Any

import torch
from torch import nn

from . import pretrained
from .lazy import LazyTensor, converting

log = logging.getLogger("lightning_fsdp_ext")
_LOAD_WEIGHTS = "_load_pretrained_model"
_ARGUMENTS = {"state_dict", "checkpoint_files", "load_config"}


def from_pretrained(model_class: Any, name: Any, /, *args: Any, **kwargs: Any) -> Any:
    """`model_class.from_pretrained(name, ...)`, but each rank reads only its share of the weights, as it shards them.

    Args:
        model_class: A class of transformers', such as `AutoModelForCausalLM`.
        name: A model on the Hub, or a local folder.
        args: For `from_pretrained`.
        kwargs: Likewise.
    """
    with deferring():
        return model_class.from_pretrained(name, *args, **kwargs)


@contextmanager
def deferring(before: Callable[[], object] = lambda: None) -> Iterator[None]:
    """Changes two methods of `PreTrainedModel` for a while. `before` is called ahead of each load."""
    from transformers import PreTrainedModel

    load_model = vars(PreTrainedModel)["from_pretrained"].__func__
    load_weights = _weight_loader(PreTrainedModel)

    def load_on_host(cls: Any, *args: Any, **kwargs: Any) -> Any:
        with torch.device("cpu"):
            return load_model(cls, *args, output_loading_info=True, **kwargs)

    def load_lazily(cls: Any, *args: Any, **kwargs: Any) -> Any:
        if load_weights is None:
            _say_it_loads_whole(f"its {_LOAD_WEIGHTS} is not the one that fsdp_ext knows")
            return load_on_host(cls, *args, **kwargs)
        try:
            with _replaced(PreTrainedModel, _LOAD_WEIGHTS, staticmethod(partial(_load_lazy_weights, load_weights))):
                return load_on_host(cls, *args, **kwargs)
        except _LazyLoadFailed as error:
            reason = f"it fails on tensors that are read on demand, with {error.__cause__!r}"
        result = load_on_host(cls, *args, **kwargs)  # This raises again if the files or the arguments are at fault.
        _say_it_loads_whole(reason)
        return result

    def load(cls: Any, *args: Any, output_loading_info: bool = False, **kwargs: Any) -> Any:
        before()
        model, info = load_lazily(cls, *args, **kwargs)
        _refuse_missing(model, set(info["missing_keys"]))
        return (model, info) if output_loading_info else model

    with _replaced(PreTrainedModel, "from_pretrained", classmethod(load)):
        yield


class _LazyLoadFailed(Exception):
    pass


def _weight_loader(base: type) -> Callable[..., Any] | None:
    """transformers' private function that puts a state dict into a model, if it has the form that we rely on."""
    method = vars(base).get(_LOAD_WEIGHTS)
    if not isinstance(method, staticmethod):
        return None
    return method.__func__ if inspect.signature(method.__func__).parameters.keys() >= _ARGUMENTS else None


def _load_lazy_weights(load_weights: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    call = inspect.signature(load_weights).bind(*args, **kwargs)
    files = list(map(Path, call.arguments.get("checkpoint_files") or ()))
    are_safetensors = bool(files) and all(file.suffix == pretrained.SUFFIX for file in files)
    if not are_safetensors or call.arguments.get("state_dict") is not None:
        return load_weights(*args, **kwargs)
    try:
        config = call.arguments["load_config"]
        # These need each weight's values at once: to quantise them, or to put them on their devices.
        is_plain = not (config.is_quantized or config.device_map or config.device_mesh)
        if is_plain:
            call.arguments["state_dict"] = pretrained.read(files, LazyTensor, ties=False)
            with converting():
                return load_weights(*call.args, **call.kwargs)
    except Exception as error:
        raise _LazyLoadFailed from error
    return load_weights(*args, **kwargs)


@contextmanager
def _replaced(owner: type, name: str, method: Any) -> Iterator[None]:
    original = vars(owner)[name]
    setattr(owner, name, method)
    try:
        yield
    finally:
        setattr(owner, name, original)


def _say_it_loads_whole(reason: str) -> None:
    log.warning(f"Each rank loads the whole pretrained model with this version of transformers, as {reason}.")


def _refuse_missing(model: Any, missing: set[str]) -> None:
    """A class other than the one that was saved may add whole parts, such as a head. transformers initialises those."""
    if type(model).__name__ not in (model.config.architectures or [type(model).__name__]):
        base: nn.Module = model.base_model
        for prefix, owner in (("", model), (f"{model.base_model_prefix}.", base)):
            for name, part in owner.named_children():
                own = {f"{prefix}{name}.{key}" for key in part.state_dict()}
                missing = missing - own if own <= missing else missing
    if missing:
        raise ValueError(
            f"The files of {model.name_or_path} lack these weights, which would start from random values: "
            f"{', '.join(sorted(missing))}. If that is meant, call from_pretrained in the ordinary way."
        )
