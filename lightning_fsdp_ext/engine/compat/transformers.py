"""What the package knows about the internals of Hugging Face's transformers, and its patches to them.

`PreTrainedModel.from_pretrained` has no hook for the tensors that it loads, and none for running out of GPU memory.
Each context manager here patches it, and restores it on exit. transformers is optional, so it is imported only inside
functions.

No patch can change a weight. If transformers' private loader does not have the expected form, or fails on our tensors,
the model is loaded in transformers' ordinary way, with a warning. For example, a release that renames the argument
`checkpoint_files` makes every rank read the whole model, and the model is the same.
"""

import importlib.util
import inspect
import logging
import sys
from collections.abc import Callable, Iterator, Mapping
from contextlib import AbstractContextManager, contextmanager
from functools import partial
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from .device import HOST

log = logging.getLogger("lightning_fsdp_ext")

# The private static method of PreTrainedModel that puts a state dict into a model, and the arguments that we use.
_LOAD_WEIGHTS = "_load_pretrained_model"
_LOAD_WEIGHTS_ARGUMENTS = {"state_dict", "checkpoint_files", "load_config"}

# Given safetensors files, a context that provides their state dict. transformers loads that dict inside the context.
OpenWeights = Callable[[list[Path]], AbstractContextManager[Mapping[str, Tensor]]]


def is_imported() -> bool:
    """Importing transformers takes seconds, so callers patch it only for programs that use it."""
    return "transformers" in sys.modules


def replace_saving(root: torch.nn.Module, replacement: Callable[..., None]) -> None:
    """For good, in the classes of all transformers and peft models in `root`."""
    for kind in {type(module) for module in root.modules()}:
        if hasattr(kind, "save_pretrained"):
            kind.save_pretrained = replacement


@contextmanager
def loading_on_host_if_too_large() -> Iterator[None]:
    """If `from_pretrained` runs out of GPU memory, it starts again on the host.

    transformers loads weights from worker threads, where a `TorchFunctionMode` cannot catch a failed allocation.
    """
    from transformers import PreTrainedModel

    load_model = vars(PreTrainedModel)["from_pretrained"].__func__

    def from_pretrained(cls: Any, *args: Any, **kwargs: Any) -> Any:
        if importlib.util.find_spec("accelerate"):  # Without it, transformers refuses to load onto a GPU.
            try:
                return load_model(cls, *args, **kwargs)
            except torch.OutOfMemoryError:
                pass  # The error's traceback holds what was loaded, so the next attempt starts outside this block.
        with HOST:
            return load_model(cls, *args, **kwargs)

    with _replaced(PreTrainedModel, "from_pretrained", classmethod(from_pretrained)):
        yield


@contextmanager
def loading_lazily(open_weights: OpenWeights, before_load: Callable[[], object]) -> Iterator[None]:
    """`from_pretrained` calls `before_load`, builds the model on the host, and takes its tensors from `open_weights`.

    It raises if the files lack a weight, where transformers would only warn.
    """
    from transformers import PreTrainedModel

    load_model = vars(PreTrainedModel)["from_pretrained"].__func__
    load_weights = _weight_loader(PreTrainedModel)

    def load_on_host(cls: Any, *args: Any, **kwargs: Any) -> Any:
        with HOST:
            return load_model(cls, *args, output_loading_info=True, **kwargs)

    def load_lazily(cls: Any, *args: Any, **kwargs: Any) -> Any:
        if load_weights is None:
            _warn_of_whole_load(f"its {_LOAD_WEIGHTS} is not the one that fsdp_ext knows")
            return load_on_host(cls, *args, **kwargs)
        lazy_loader = staticmethod(partial(_load_lazy_weights, load_weights, open_weights))
        try:
            with _replaced(PreTrainedModel, _LOAD_WEIGHTS, lazy_loader):
                return load_on_host(cls, *args, **kwargs)
        except _LazyLoadFailed as error:
            reason = f"it fails on tensors that are read on demand, with {error.__cause__!r}"
        result = load_on_host(cls, *args, **kwargs)  # This raises again if the files or the arguments are at fault.
        _warn_of_whole_load(reason)
        return result

    def from_pretrained(cls: Any, *args: Any, output_loading_info: bool = False, **kwargs: Any) -> Any:
        before_load()
        model, info = load_lazily(cls, *args, **kwargs)
        _refuse_missing(model, set(info["missing_keys"]))
        return (model, info) if output_loading_info else model

    with _replaced(PreTrainedModel, "from_pretrained", classmethod(from_pretrained)):
        yield


class _LazyLoadFailed(Exception):
    pass


def _weight_loader(base: type) -> Callable[..., Any] | None:
    """transformers' private loader, if it has the form that we rely on."""
    method = vars(base).get(_LOAD_WEIGHTS)
    if not isinstance(method, staticmethod):
        return None
    arguments = inspect.signature(method.__func__).parameters.keys()
    return method.__func__ if arguments >= _LOAD_WEIGHTS_ARGUMENTS else None


def _load_lazy_weights(
    load_weights: Callable[..., Any], open_weights: OpenWeights, /, *args: Any, **kwargs: Any
) -> Any:
    call = inspect.signature(load_weights).bind(*args, **kwargs)
    files = [Path(file) for file in call.arguments.get("checkpoint_files") or ()]
    are_safetensors = bool(files) and all(file.suffix == ".safetensors" for file in files)
    if not are_safetensors or call.arguments.get("state_dict") is not None:
        return load_weights(*args, **kwargs)
    try:
        config = call.arguments["load_config"]
        # Quantising a weight, or placing it on a device, needs its values during the load.
        needs_values = config.is_quantized or config.device_map or config.device_mesh
        if not needs_values:
            with open_weights(files) as state_dict:
                call.arguments["state_dict"] = state_dict
                return load_weights(*call.args, **call.kwargs)
    except Exception as error:
        raise _LazyLoadFailed from error
    return load_weights(*args, **kwargs)


def _warn_of_whole_load(reason: str) -> None:
    log.warning(f"Each rank loads the whole pretrained model with this version of transformers, as {reason}.")


def _refuse_missing(model: Any, missing: set[str]) -> None:
    """A class other than the saved one may add whole modules, such as a head. transformers initialises those."""
    saved_classes = model.config.architectures
    if saved_classes and type(model).__name__ not in saved_classes:
        for prefix, parent in (("", model), (f"{model.base_model_prefix}.", model.base_model)):
            for name, child in parent.named_children():
                child_keys = {f"{prefix}{name}.{key}" for key in child.state_dict()}
                if child_keys <= missing:
                    missing = missing - child_keys
    if missing:
        raise ValueError(
            f"The files of {model.name_or_path} lack these weights, which would start from random values: "
            f"{', '.join(sorted(missing))}. If that is meant, call from_pretrained in the ordinary way."
        )


@contextmanager
def _replaced(owner: type, name: str, method: Any) -> Iterator[None]:
    original = vars(owner)[name]
    setattr(owner, name, method)
    try:
        yield
    finally:
        setattr(owner, name, original)
