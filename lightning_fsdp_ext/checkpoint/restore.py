"""Puts a checkpoint's weights and optimizer state into a model. Each rank reads only what it keeps."""

import warnings
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager
from typing import Any

from torch import Tensor, nn
from torch.optim import Optimizer

from lightning_fsdp_ext.engine import ShardedTensor, models_of, quantised
from lightning_fsdp_ext.engine import optimizers as known

from . import keys
from .lazy import DeferredCopies, LazyTensor, read


@contextmanager
def loading_weights(module: nn.Module, will_be_sharded: bool = True) -> Iterator[None]:
    """Around `load_state_dict`. Shards take their pieces at once, and other parameters when they are sharded."""
    with warnings.catch_warnings(), ExitStack() as stack:
        warnings.filterwarnings("ignore", ".*copying from a non-meta parameter")
        for model in models_of(module)[:1]:
            stack.enter_context(model.world.writes.together("loading a checkpoint"))
        for layer in filter(quantised.holds_any, module.modules()):
            stack.enter_context(layer.register_load_state_dict_pre_hook(quantised.load_parts))
        with DeferredCopies(of_ordinary=will_be_sharded):
            yield


def weights(module: nn.Module, state_dict: Mapping[str, Any], strict: bool, will_be_sharded: bool = True) -> None:
    with loading_weights(module, will_be_sharded):
        module.load_state_dict(keys.for_module(state_dict, module), strict=strict)


def optimizer_state(saved: Any, optimizer: Optimizer, module: nn.Module) -> Any:
    """`saved` as the optimizer takes it. Only what it will cut into pieces still depends on a file."""
    names = keys.parameter_names(optimizer, module)
    saved = keys.by_number(saved, names)
    if not keys.is_standard(saved):
        return saved
    params = [param for group in optimizer.param_groups for param in group["params"]]
    by_key = dict(zip(keys.members(saved), zip(names, params, strict=True), strict=False))  # torch checks the count

    def taken(key: Any, field: Any, value: Any) -> Any:
        if type(value) not in (Tensor, LazyTensor):
            return value
        name, param = by_key.get(key, ("", None))
        if isinstance(param, ShardedTensor) and value.shape == param.shape:
            return value
        if param is not None and value.ndim and value.shape != param.shape and known.is_elementwise(optimizer):
            raise ValueError(
                f"The checkpoint's optimizer state {field!r} of {name} has the shape {list(value.shape)}, but the "
                f"parameter has {list(param.shape)}."
            )
        return read(value)

    state = {
        key: {field: taken(key, field, value) for field, value in entry.items()}
        if isinstance(entry, Mapping)
        else taken(None, None, entry)
        for key, entry in saved["state"].items()
    }
    groups = [{field: taken(None, field, value) for field, value in group.items()} for group in saved["param_groups"]]
    others = {key: taken(None, key, value) for key, value in saved.items()}
    return {**others, "state": state, "param_groups": groups}
