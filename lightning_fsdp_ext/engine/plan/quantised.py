"""Frozen, quantised weights, which are sharded as the bytes that they are.

Such a weight stays an object of its own class, and each large tensor inside it becomes a sharded one. Its kernels are
torch operators, so they get those from the gathered unit, in forward and in backward. bitsandbytes' parameters are
their own bytes, with scales beside them. Any other subclass names its inner tensors in `__tensor_flatten__`.
"""

from collections.abc import Callable
from functools import cache
from typing import Any

import torch
from torch import Tensor, nn

from ..compat.device import HOST
from ..compat.torch_private import forward_pre_hooks
from ..core.forward import Inert
from ..errors import warn
from ..tensor.contents import unshard_parameter
from ..tensor.sharded import ShardedTensor

SMALL = 256  # elements of a code book, which stays whole


def is_wrapper(value: Any) -> bool:
    return isinstance(value, Tensor) and hasattr(value, "__tensor_flatten__") and type(value).__name__ != "DTensor"


def holds_any(layer: nn.Module) -> bool:
    return any(is_wrapper(param) or _bits(param) for param in layer.parameters(recurse=False))


def flattened(tensor: Any, prefix: str = "") -> dict[str, Tensor]:
    """The plain tensors inside a wrapper, by what their keys add to its own."""
    if not is_wrapper(tensor):
        return {prefix: tensor}
    inner = (flattened(getattr(tensor, name), f"{prefix}.{name}") for name in tensor.__tensor_flatten__()[0])
    return {key: value for each in inner for key, value in each.items()}


def rebuilt(tensor: Any, change: Callable[[Tensor], Tensor]) -> Tensor:
    names, context = tensor.__tensor_flatten__()
    inner = {name: change(getattr(tensor, name)) for name in names}
    return type(tensor).__tensor_unflatten__(inner, context, tensor.shape, tensor.stride())


def parts(layer: Any, param: Any) -> dict[str, Tensor]:
    """All the tensors of a quantised weight, likewise. Any other weight has none."""
    if is_wrapper(param):
        return flattened(param)
    if _bits(param) == 4 and param.quant_state is not None:
        return {"": param, **_scales(param.quant_state)}
    if _bits(param) == 8 and param.dtype == torch.int8:
        return {"": param, ".SCB": layer.state.SCB if param.SCB is None else param.SCB}
    return {}


def own_weights(layer: nn.Module) -> list[Tensor]:
    return [part for param in layer.parameters(recurse=False) for part in parts(layer, param).values() or [param]]


def weights_of(root: nn.Module) -> dict[Tensor, str]:
    """The root's parameters, with the parts of a quantised one in its place."""
    found: dict[Tensor, str] = {}
    for path, layer in root.named_modules():
        for name, param in layer.named_parameters(path, recurse=False):
            for ending, tensor in (parts(layer, param) or {"": param}).items():
                found.setdefault(tensor, name + ending)
    return found


def prepare(root: nn.Module, device: torch.device) -> None:
    """bitsandbytes quantises a layer as it moves to a device. Then it waits on the host for its turn."""
    for path, layer in root.named_modules():
        for name, param in layer.named_parameters(path, recurse=False):
            if (is_wrapper(param) or _bits(param)) and param.requires_grad:
                raise ValueError(
                    f"{name} is a quantised weight that requires a gradient, but only frozen ones can be sharded. Call "
                    "requires_grad_(False) on it and train adapters, or leave that layer unquantised."
                )
            if _bits(param) and not parts(layer, param):
                if param.device.type == "meta":
                    raise ValueError(f"{name} is on the meta device, so it cannot be quantised. Build it on the CPU.")
                _quantise(layer, param, device)
            if _bits(param) == 4:
                _prevent_repacking(layer, param, device)


def _prevent_repacking(layer: Any, param: Any, device: torch.device) -> None:
    """On a CPU with AVX512-bf16, the first call in eval mode reorders the bytes in place and rounds the scales.

    The layer has no correct backward after that, and its tensors no longer have the shapes that were sharded.
    """
    if getattr(param.quant_state, "packing_format_for_cpu", False):
        layer.state_dict()  # this is bitsandbytes' only public way to undo it on a CPU
    if device.type == "cpu" and getattr(layer, "support_avx512bf16_for_cpu", False):
        warn(
            "On this CPU, bitsandbytes would repack 4-bit weights for a bf16 kernel that cannot train. fsdp_ext keeps "
            "them as they are, so evaluation gives the numbers of other CPUs, and differs from DDP's by bf16 rounding."
        )
    layer.support_avx512bf16_for_cpu = False


def _quantise(layer: nn.Module, param: Any, device: torch.device) -> None:
    if param.device != HOST:  # bitsandbytes quantises an 8-bit weight only on its way from the host
        param.data = param.data.to(HOST)
    layer.to(device).to(HOST)
    _follow_bytes(layer)


def move_whole_parts(root: nn.Module, device: torch.device) -> None:
    """The small tensors of quantised weights whose large ones have moved already, and so will not move them."""
    for layer in root.modules():
        for param in layer.parameters(recurse=False):
            if isinstance(param, ShardedTensor):
                for part in parts(layer, param).values():
                    if not isinstance(part, ShardedTensor):
                        part.data = part.to(device)
                _follow_bytes(layer)
                if _bits(param) == 8 and not any(isinstance(hook, _FollowBytes) for hook in forward_pre_hooks(layer)):
                    layer.register_forward_pre_hook(_FollowBytes())


class _FollowBytes(Inert):
    """The user may move the layer back to the GPU, where bitsandbytes expects its state to have stayed."""

    def __call__(self, *args: Any) -> None:
        layer = args[0]
        if layer.state.CB is not None and layer.state.CB.device != layer.weight.device:
            _follow_bytes(layer)


def _follow_bytes(layer: Any) -> None:
    """An 8-bit layer also refers to its weight's bytes as `CB`, which a move would leave behind on the GPU."""
    for param in layer.parameters(recurse=False):
        for owner in (param, layer.state) if _bits(param) == 8 else ():
            if owner.CB is not None:
                owner.CB = param.data
            if owner.SCB is not None:
                owner.SCB = owner.SCB.to(param.device)


def adopt(layer: Any, param: Any, kind: type) -> None:
    """After sharding has made `param`, which was of the class `kind`, a plain sharded tensor."""
    param.__class__ = _sharded_class(getattr(kind, "plain_class", None) or kind)
    if _bits(param) == 8:  # as its first forward would, which then assigns `weight.data = state.CB`
        param.SCB = layer.state.SCB = parts(layer, param)[".SCB"]
        param.CB, layer.state.CB = None, param.data


def load_parts(layer: Any, state: dict[str, Any], prefix: str, *_: Any) -> None:
    """A pre-hook of `load_state_dict`, for what a layer saves and cannot load, or the sharded format splits."""
    for name, param in list(layer.named_parameters(recurse=False)):
        key = prefix + name
        saved = {each.removeprefix(key): value for each, value in state.items() if each.startswith(f"{key}.")}
        if _bits(param) and not parts(layer, param) and (saved or f"{prefix}SCB" in state):
            param = getattr(layer.to("cpu"), name)
        if not (saved and (own := parts(layer, param))):
            continue
        for ending in saved:
            del state[key + ending]
        if _bits(param):
            theirs = param.quant_state.from_dict({ending[1:]: value for ending, value in saved.items()}, "cpu")
            saved = _scales(theirs) if theirs.quant_type == param.quant_state.quant_type else {}
            own.pop("")
        if {ending: t.shape for ending, t in saved.items()} != {ending: t.shape for ending, t in own.items()}:
            raise ValueError(f"{key} is quantised otherwise in the checkpoint than in the model.")
        with torch.no_grad():
            for ending, tensor in own.items():
                tensor.copy_(saved[ending])
        state.setdefault(key, param)


def _bits(param: Any) -> int:
    """Of one of bitsandbytes' parameters. An 8-bit one with fp16 weights is quantised anew in each call."""
    names = {kind.__name__ for kind in type(param).__mro__}
    return 4 if "Params4bit" in names else 8 if "Int8Params" in names and not param.has_fp16_weights else 0


def _scales(state: Any) -> dict[str, Tensor]:
    scales = {".absmax": state.absmax, ".quant_map": state.code}
    if state.nested:
        scales |= {
            ".nested_absmax": state.state2.absmax,
            ".nested_quant_map": state.state2.code,
            ".offset": state.offset,
        }
    return scales


@cache
def _sharded_class(kind: type[Tensor]) -> type:
    """It has the same name, by which peft knows it."""

    def to(self: Any, *args: Any, **kwargs: Any) -> Tensor:
        if torch.empty(0, dtype=self.dtype, device=self.device).to(*args, **kwargs).device == self.device:
            return Tensor.to(self, *args, **kwargs)
        unshard_parameter(self)
        return self.to(*args, **kwargs)

    return type(kind.__name__, (ShardedTensor, kind), {"plain_class": kind, "to": to, "__module__": __name__})
