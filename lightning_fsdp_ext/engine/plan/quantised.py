"""Shards frozen, quantised weights as the bytes that they are.

Such a weight is made of several tensors, its *parts*. The weight stays an object of its own class, and each large part
becomes a sharded tensor. The library's kernels are torch operators, so they read their parts from the gathered unit,
in forward and in backward. There are two kinds of quantised weight:

- A *wrapper*, such as torchao's, is a tensor subclass that names its parts in `__tensor_flatten__`.
- A parameter of bitsandbytes' is its own first part, and has its scales beside it.

For example, a 4-bit `weight` has the parts `weight`, `weight.absmax` and `weight.quant_map`. The first two are sharded.
The third is a code book of 16 numbers, and is replicated.
"""

from collections.abc import Callable
from functools import cache
from typing import Any

import torch
from torch import Tensor, nn

from ..compat import bitsandbytes
from ..compat.libraries import is_dtensor
from ..compat.torch_private import forward_pre_hooks
from ..core.forward import Inert
from ..tensor.contents import unshard_parameter
from ..tensor.sharded import ShardedTensor

SMALL = 256  # a part with at most this many elements, such as a code book, is replicated


# Finding the parts.


def is_wrapper(value: Any) -> bool:
    return isinstance(value, Tensor) and hasattr(value, "__tensor_flatten__") and not is_dtensor(value)


def holds_any(layer: nn.Module) -> bool:
    """Whether one of the layer's own parameters is a quantised weight."""
    return any(map(_is_quantised, layer.parameters(recurse=False)))


def _is_quantised(param: Tensor) -> bool:
    return is_wrapper(param) or bitsandbytes.is_weight(param)


def parts(layer: nn.Module, param: Tensor) -> dict[str, Tensor]:
    """The parts of a quantised weight, by the suffix that each adds to the weight's name. Other weights have none."""
    if is_wrapper(param):
        return flattened(param)
    return bitsandbytes.parts(layer, param)


def flattened(tensor: Any, prefix: str = "") -> dict[str, Tensor]:
    """The parts of a wrapper, by their suffixes. A wrapper may hold further wrappers."""
    if not is_wrapper(tensor):
        return {prefix: tensor}
    names, _ = tensor.__tensor_flatten__()
    found: dict[str, Tensor] = {}
    for name in names:
        found |= flattened(getattr(tensor, name), f"{prefix}.{name}")
    return found


def rebuilt(tensor: Any, change: Callable[[Tensor], Tensor]) -> Tensor:
    """A new wrapper like `tensor`, with `change(inner)` in place of each tensor directly inside it."""
    names, context = tensor.__tensor_flatten__()
    inner = {name: change(getattr(tensor, name)) for name in names}
    return type(tensor).__tensor_unflatten__(inner, context, tensor.shape, tensor.stride())


def own_weights(layer: nn.Module) -> list[Tensor]:
    """The layer's own parameters, with the parts of a quantised one in its place."""
    return [part for param in layer.parameters(recurse=False) for part in _parts_or_itself(layer, param).values()]


def weights_of(root: nn.Module) -> dict[Tensor, str]:
    """The names of all the parameters below `root`, with the parts of a quantised one in its place."""
    names: dict[Tensor, str] = {}
    for path, layer in root.named_modules():
        for name, param in layer.named_parameters(path, recurse=False):
            for suffix, part in _parts_or_itself(layer, param).items():
                names.setdefault(part, name + suffix)
    return names


def _parts_or_itself(layer: nn.Module, param: Tensor) -> dict[str, Tensor]:
    return parts(layer, param) or {"": param}


# Sharding them.


def prepare(root: nn.Module, device: torch.device) -> None:
    """Refuse trainable quantised weights, and give the frozen ones their final bytes."""
    for path, layer in root.named_modules():
        for name, param in layer.named_parameters(path, recurse=False):
            if param.requires_grad and _is_quantised(param):
                raise ValueError(
                    f"{name} is a quantised weight that requires a gradient, but only frozen ones can be sharded. Call "
                    "requires_grad_(False) on it and train adapters, or leave that layer unquantised. For torchao's "
                    "float8 training, leave enable_fsdp_float8_all_gather off."
                )
            bitsandbytes.prepare(layer, name, param, device)


def adopt(layer: nn.Module, param: Tensor, kind: type) -> None:
    """Give a parameter its library's class `kind` back, after sharding has made it a plain `ShardedTensor`."""
    library_class = getattr(kind, "plain_class", None) or kind  # `kind` is ours if the parameter was sharded before
    param.__class__ = _sharded_class(library_class)
    if bitsandbytes.is_8bit(param):
        bitsandbytes.hand_state_to_layer(layer, param)


@cache
def _sharded_class(kind: type[Tensor]) -> type:
    """A class that is both a `ShardedTensor` and a `kind`. It keeps the name of `kind`, since peft goes by that."""

    def to(self: Any, *args: Any, **kwargs: Any) -> Tensor:
        target = torch.empty(0, dtype=self.dtype, device=self.device).to(*args, **kwargs).device
        if target == self.device:
            return Tensor.to(self, *args, **kwargs)
        # Only the library's own `to` takes the scales to the other device too, and it needs an ordinary parameter.
        unshard_parameter(self)
        return self.to(*args, **kwargs)

    return type(kind.__name__, (ShardedTensor, kind), {"plain_class": kind, "to": to, "__module__": __name__})


# Moving and loading them.


def move_whole_parts(root: nn.Module, device: torch.device) -> None:
    """Move the replicated parts of quantised weights whose sharded parts are on `device` already.

    `root.to(device)` would find that such a weight is in place, and leave its other parts behind.
    """
    for layer in root.modules():
        for param in layer.parameters(recurse=False):
            if isinstance(param, ShardedTensor):
                _move_replicated_parts(layer, param, device)


def _move_replicated_parts(layer: nn.Module, param: Tensor, device: torch.device) -> None:
    for part in parts(layer, param).values():
        if not isinstance(part, ShardedTensor):
            part.data = part.to(device)
    bitsandbytes.move_state_to_weight(layer)
    is_hooked = any(isinstance(hook, _FollowWeight) for hook in forward_pre_hooks(layer))
    if bitsandbytes.is_8bit(param) and not is_hooked:
        layer.register_forward_pre_hook(_FollowWeight())


class _FollowWeight(Inert):
    """A forward pre-hook for an 8-bit layer whose state we have moved to the host.

    The user may move the layer back to the GPU, where bitsandbytes expects that state to have stayed.
    """

    def __call__(self, *args: Any) -> None:
        layer = args[0]
        if bitsandbytes.is_state_left_behind(layer):
            bitsandbytes.move_state_to_weight(layer)


def load_parts(layer: nn.Module, state: dict[str, Any], prefix: str, *_: Any) -> None:
    """A pre-hook of `load_state_dict`. It loads the entries `<weight>.<suffix>`, and takes them out of `state`.

    A 4-bit layer saves its scales under such keys but cannot load them, and the sharded format saves a wrapper so.
    """
    for name in dict(layer.named_parameters(recurse=False)):
        bitsandbytes.quantise_for_loading(layer, name, state, prefix)
        _load_weight(layer, getattr(layer, name), state, prefix + name)


def _load_weight(layer: nn.Module, param: Tensor, state: dict[str, Any], key: str) -> None:
    targets = parts(layer, param)
    suffixes = [each.removeprefix(key) for each in state if each.startswith(f"{key}.")]
    if not (targets and suffixes):
        return
    saved = {suffix: state.pop(key + suffix) for suffix in suffixes}
    if bitsandbytes.is_weight(param):
        saved = bitsandbytes.decode_scales(param, saved)
        del targets[""]  # the layer loads the bytes itself
    if _shapes(saved) != _shapes(targets):
        raise ValueError(f"{key} is quantised differently in the checkpoint and in the model.")
    with torch.no_grad():
        for suffix, target in targets.items():
            target.copy_(saved[suffix])
    state.setdefault(key, param)  # or the layer would report a missing key


def _shapes(tensors: dict[str, Tensor]) -> dict[str, torch.Size]:
    return {suffix: tensor.shape for suffix, tensor in tensors.items()}
