"""Runs transformers' own `from_pretrained` on lazy tensors, so that no rank reads the whole model.

transformers renames, fuses, casts and ties the weights as it always does, so the model is the one that it would have
loaded. Each of those operations runs later, when a rank reads its local shard (see `lazy_ops.py`).
"""

from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager
from pathlib import Path
from typing import Any

from torch import Tensor

from lightning_fsdp_ext.engine import transformers

from . import lazy_ops, pretrained
from .lazy import LazyTensor


def from_pretrained(model_class: Any, name: Any, /, *args: Any, **kwargs: Any) -> Any:
    """`model_class.from_pretrained(name, ...)`, but each rank reads only its shards, when the model is sharded.

    Args:
        model_class: A class of transformers', such as `AutoModelForCausalLM`.
        name: A model on the Hub, or a local folder.
        args: Passed to `model_class.from_pretrained`.
        kwargs: Passed to `model_class.from_pretrained`.
    """
    with deferring():
        return model_class.from_pretrained(name, *args, **kwargs)


def deferring(before_load: Callable[[], object] = lambda: None) -> AbstractContextManager[None]:
    """In this context, every `from_pretrained` calls `before_load`, and returns a model with lazy weights."""
    return transformers.loading_lazily(_open_weights, before_load)


@contextmanager
def _open_weights(files: list[Path]) -> Iterator[dict[str, Tensor]]:
    weights = pretrained.read(files, LazyTensor, ties=False)  # transformers ties weights by the model's config.
    with lazy_ops.deferring():
        yield weights
