"""transformers' own `from_pretrained`, on tensors that are read on demand.

It renames, fuses, casts and ties them as it always does. Each of its operations runs when a rank reads its share.
"""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import torch
from torch import nn

from . import pretrained
from .lazy import LazyTensor, converting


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

    originals = {name: vars(PreTrainedModel)[name] for name in ("from_pretrained", "_load_pretrained_model")}
    outer, inner = (method.__func__ for method in originals.values())

    def whole_load(cls: Any, *args: Any, output_loading_info: bool = False, **kwargs: Any) -> Any:
        before()
        with torch.device("cpu"):
            model, info = outer(cls, *args, output_loading_info=True, **kwargs)
        _refuse_missing(model, set(info["missing_keys"]))
        return (model, info) if output_loading_info else model

    def of_weights(model: Any, state_dict: Any, files: Any, config: Any, *args: Any, **kwargs: Any) -> Any:
        # A quantiser needs each weight's values, and then keeps a fraction of their bytes.
        is_plain = state_dict is None and not config.is_quantized and not config.device_map
        if is_plain and files and all(file.endswith(pretrained.SUFFIX) for file in files):
            state_dict = pretrained.read(list(map(Path, files)), LazyTensor, ties=False)
        with converting():
            return inner(model, state_dict, files, config, *args, **kwargs)

    for name, method in zip(originals, (classmethod(whole_load), staticmethod(of_weights)), strict=True):
        setattr(PreTrainedModel, name, method)
    try:
        yield
    finally:
        for name, original in originals.items():
            setattr(PreTrainedModel, name, original)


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
