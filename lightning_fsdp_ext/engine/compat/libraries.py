"""What the planner knows about the layers of torch and transformers.

The package imports no optional library, so it recognises their classes and conventions by name. Those names are all
here, each behind a function that says what the planner wants to know. If transformers renamed `Conv1D`, for example,
`is_cast_use` would answer no, and GPT-2 would be gathered in fp32: slower, but with the same numbers.
`tests/internal/test_private_names.py` checks that transformers still has the private names.
"""

import inspect
import sys
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import torch
from torch import nn

from .torch_private import INITIALISERS, REPARAMETRIZED

# Autocast casts these weights of these layers before it uses them.
_CAST_LAYERS = (
    nn.Linear,
    nn.MultiheadAttention,
    nn.Conv1d,
    nn.Conv2d,
    nn.Conv3d,
    nn.ConvTranspose1d,
    nn.ConvTranspose2d,
    nn.ConvTranspose3d,
)
_CAST_FORWARDS = {layer.forward for layer in _CAST_LAYERS}
_CAST_NAMES = {"weight", "bias", "in_proj_weight", "in_proj_bias", "q_proj_weight", "k_proj_weight", "v_proj_weight"}


# How a module uses its weights.


def is_cast_use(module: nn.Module, name: str) -> bool:
    """Whether autocast casts the module's parameter `name`, so that gathering it in the compute dtype is exact."""
    if name not in _CAST_NAMES:
        return False
    kind = type(module)
    is_gpt2_linear = kind.__name__ == "Conv1D" and kind.__module__ == "transformers.pytorch_utils"
    return is_gpt2_linear or getattr(kind, "forward", None) in _CAST_FORWARDS


def indivisible_modules(root: nn.Module) -> set[nn.Module]:
    """The modules that must have all the weights below them at once.

    A transformers model lists the classes of its own. MultiheadAttention reads `out_proj.weight` without calling
    `out_proj`.
    """
    listed = {name for module in root.modules() for name in getattr(module, "_no_split_modules", None) or ()}
    return {
        module
        for module in root.modules()
        if type(module).__name__ in listed or isinstance(module, nn.MultiheadAttention)
    }


def holds_parents_weights(name: str, child: nn.Module) -> bool:
    """Whether the child under this attribute name only stores weights that its parent's forward uses."""
    return name == "parametrizations" or isinstance(child, (nn.ParameterList, nn.ParameterDict))


def is_reparametrized(param_name: str) -> bool:
    """Whether `spectral_norm` or the like has replaced this parameter by a tensor that it makes anew in each call."""
    return param_name.endswith(REPARAMETRIZED)


# Mixtures of experts.


def has_transformers_experts_forward(module: nn.Module) -> bool:
    """Whether it runs the forward of one of transformers' own experts classes.

    transformers' expert parallelism calls that forward as ours does: on some of the experts, with `num_experts` set
    to their number, and with one expert for each token. A wrong False only costs a trial.
    """
    forward = type(module).forward
    moe = sys.modules.get("transformers.integrations.moe")
    is_dispatcher = moe is not None and getattr(forward, "__globals__", None) is vars(moe)
    return is_dispatcher and type(module).__module__.startswith("transformers.")


def experts_token_shape(module: Any) -> tuple[int, int | None] | None:
    """For transformers' experts, the width of a token and the number of experts that it chooses. Only for reports."""
    if not has_transformers_experts_forward(module):
        return None
    width = module.down_proj.shape[2 if module.is_transposed else 1]
    top_k = getattr(module.config, "num_experts_per_tok", None)
    return width, top_k if isinstance(top_k, int) else None


# What cannot be sharded.


def is_wrapped_by_fsdp(module: nn.Module) -> bool:
    """By torch's FSDP1 or FSDP2."""
    return any(kind.__name__ in ("FullyShardedDataParallel", "FSDPModule") for kind in type(module).__mro__)


def is_dtensor(value: object) -> bool:
    return type(value).__name__ == "DTensor"


def is_scripted(module: nn.Module) -> bool:
    return isinstance(module, getattr(torch.jit, "ScriptModule", ()))  # torch is retiring TorchScript


# How a module gets its first values.


def initialisers(root: nn.Module) -> Iterator[tuple[nn.Module, Callable[[], object]]]:
    """Each module with each function that initialises it, children before parents.

    torch's layers have `reset_parameters()`. A transformers model has `_init_weights(module)`, which it applies to each
    module below it after that module's own initialiser.
    """
    return _initialisers(root, None, set())


def _initialisers(
    module: nn.Module, init_weights: Callable[[nn.Module], object] | None, seen: set[nn.Module]
) -> Iterator[tuple[nn.Module, Callable[[], object]]]:
    seen.add(module)
    init_weights = _method(module, "_init_weights", module) or init_weights
    for child in module.children():
        if child not in seen:
            yield from _initialisers(child, init_weights, seen)
    for name in INITIALISERS:
        if reset := _method(module, name):
            yield module, reset
            break
    if init_weights:
        yield module, partial(init_weights, module)


def _method(module: nn.Module, name: str, *args: Any) -> Any:
    """The module's method of this name, or None if it has none that takes these arguments."""
    if not hasattr(type(module), name):
        return None
    method = getattr(module, name)
    try:
        inspect.signature(method).bind(*args)
    except TypeError:
        return None
    return method
