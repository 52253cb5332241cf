"""Loads a checkpoint's weights and optimizer state through the user's own `load_state_dict`.

Each rank reads only what it keeps. A parameter that is already sharded copies its local shard at once. One that is
still to be sharded becomes lazy, and reads its local shard then. For example, a resume on 8 ranks loads the weights
before the model is sharded, and each rank still reads only an eighth of them.
"""

import warnings
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager
from typing import Any

from torch import Tensor, nn
from torch.optim import Optimizer
from torch.overrides import TorchFunctionMode

from lightning_fsdp_ext.engine import ShardedTensor, models_of, quantised, sync_points, torch_private
from lightning_fsdp_ext.engine import optimizers as known

from . import keys
from .lazy import LazyTensor, can_defer_copy, defer_copy, is_common, read


@contextmanager
def loading_weights(module: nn.Module, will_be_sharded: bool = True) -> Iterator[None]:
    """The context for `module.load_state_dict`. Unless the module `will_be_sharded`, plain parameters stay plain."""
    with warnings.catch_warnings(), ExitStack() as stack:
        warnings.filterwarnings("ignore", ".*copying from a non-meta parameter")
        if models := models_of(module):
            stack.enter_context(models[0].world.writes.together(sync_points.LOAD))
        for layer in filter(quantised.holds_any, module.modules()):
            stack.enter_context(layer.register_load_state_dict_pre_hook(quantised.load_parts))
        with _DeferredCopies(will_be_sharded):
            yield


def weights(module: nn.Module, state_dict: Mapping[str, Any], strict: bool, will_be_sharded: bool = True) -> None:
    with loading_weights(module, will_be_sharded):
        module.load_state_dict(keys.for_module(state_dict, module), strict=strict)


def optimizer_state(saved: Any, optimizer: Optimizer, module: nn.Module) -> Any:
    """`saved`, ready for `optimizer.load_state_dict`. Only the tensors that will be sharded still depend on a file."""
    names = keys.parameter_names(optimizer, module)
    saved = keys.by_number(saved, names)
    if not keys.is_standard(saved):
        return saved
    named_params = zip(names, keys.parameters_of(optimizer), strict=True)
    params_by_key = dict(zip(keys.members(saved), named_params, strict=False))  # torch checks that the counts match.

    def param_state(key: Any, field: Any, value: Any) -> Any:
        if key not in params_by_key or type(value) not in (Tensor, LazyTensor):
            return _in_memory(value)
        name, param = params_by_key[key]
        if isinstance(param, ShardedTensor) and value.shape == param.shape:
            return value
        if value.ndim and value.shape != param.shape and known.is_elementwise(optimizer):
            raise ValueError(
                f"The checkpoint's optimizer state {field!r} of {name} has the shape {list(value.shape)}, but the "
                f"parameter has {list(param.shape)}."
            )
        return read(value)

    state = {}
    for key, entry in saved["state"].items():
        if isinstance(entry, Mapping):
            state[key] = {field: param_state(key, field, value) for field, value in entry.items()}
        else:
            state[key] = _in_memory(entry)
    groups = [{field: _in_memory(value) for field, value in group.items()} for group in saved["param_groups"]]
    others = {key: _in_memory(value) for key, value in saved.items()}
    return {**others, "state": state, "param_groups": groups}


def _in_memory(value: Any) -> Any:
    return read(value) if type(value) in (Tensor, LazyTensor) else value


class _DeferredCopies(TorchFunctionMode):
    """Turns `param.copy_(saved)` on a parameter that is not sharded into a lazy copy, and frees the old values."""

    def __init__(self, includes_plain: bool) -> None:
        super().__init__()
        self._includes_plain = includes_plain

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func is Tensor.copy_ and self._can_defer(args[0], args[1]):
            return defer_copy(args[0], args[1])
        return func(*args, **(kwargs or {}))

    def _can_defer(self, target: Tensor, values: Any) -> bool:
        if can_defer_copy(target, values):
            return True
        return self._includes_plain and is_common(values) and _can_become_lazy(target)


def _can_become_lazy(param: Tensor) -> bool:
    """Whether this is a plain parameter on the host whose memory nothing else uses."""
    if type(param) is not nn.Parameter or not param.is_cpu or not param.is_contiguous() or param.grad is not None:
        return False
    storage = param.untyped_storage()
    # A storage that cannot be resized belongs to NumPy or to a file.
    return torch_private.storage_users(storage) == 1 and storage.resizable()
