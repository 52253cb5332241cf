"""Where bitsandbytes keeps the tensors of a quantised weight, and what it expects of them.

The parameter itself holds the quantised bytes, and its scales lie in attributes that torch knows nothing of:

    4 bits   `weight.quant_state` has the scales and the code book.
    8 bits   `SCB` has the scales, and `CB` is a second reference to the bytes. Both start on the weight, and move to
             `layer.state` in the first forward.

Whenever the engine replaces or moves the bytes, those attributes must follow. For example, after an 8-bit layer has
moved to the host, `layer.state.CB` would still hold its bytes on the GPU. The library is optional and is not imported,
so its classes are recognised by name.
"""

from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor, nn

from ..errors import warn
from .device import HOST


def is_weight(param: Any) -> bool:
    """Whether bitsandbytes has quantised this parameter, or will when its layer moves to a device."""
    return _is_4bit(param) or is_8bit(param)


def is_8bit(param: Any) -> bool:
    """One with `has_fp16_weights` does not count, since it keeps its floats and is quantised anew in each call."""
    return _inherits_from(param, "Int8Params") and not param.has_fp16_weights


def _is_4bit(param: Any) -> bool:
    return _inherits_from(param, "Params4bit")


def _inherits_from(value: object, class_name: str) -> bool:
    return any(kind.__name__ == class_name for kind in type(value).__mro__)


def parts(layer: Any, param: Any) -> dict[str, Tensor]:
    """The bytes, under the key "", and the scales. Empty for any other parameter, and for one not yet quantised."""
    if _is_4bit(param) and param.quant_state is not None:
        return {"": param, **_scales(param.quant_state)}
    if is_8bit(param) and param.dtype == torch.int8:
        return {"": param, ".SCB": _row_scales(layer, param)}
    return {}


def _scales(quant_state: Any) -> dict[str, Tensor]:
    scales = {".absmax": quant_state.absmax, ".quant_map": quant_state.code}
    if quant_state.nested:
        scales[".nested_absmax"] = quant_state.state2.absmax
        scales[".nested_quant_map"] = quant_state.state2.code
        scales[".offset"] = quant_state.offset
    return scales


def _row_scales(layer: Any, param: Any) -> Tensor:
    return layer.state.SCB if param.SCB is None else param.SCB


def _awaits_quantising(layer: nn.Module, param: Tensor) -> bool:
    return is_weight(param) and not parts(layer, param)


# Before sharding.


def prepare(layer: nn.Module, name: str, param: Tensor, device: torch.device) -> None:
    """Bring a weight into the form that it keeps throughout training, so that its bytes can be sharded."""
    if _awaits_quantising(layer, param):
        if param.device.type == "meta":
            raise ValueError(f"{name} is on the meta device, so it cannot be quantised. Build it on the CPU.")
        _quantise(layer, param, device)
    if _is_4bit(param):
        _prevent_repacking(layer, param, device)


def _quantise(layer: nn.Module, param: Tensor, device: torch.device) -> None:
    """bitsandbytes quantises a layer as it moves to a device. The layer then waits on the host to be sharded."""
    if param.device != HOST:  # an 8-bit weight is only quantised on its way from the host
        param.data = param.data.to(HOST)
    layer.to(device).to(HOST)
    move_state_to_weight(layer)


def _prevent_repacking(layer: Any, param: Any, device: torch.device) -> None:
    """On a CPU with AVX512-bf16, the first call in eval mode reorders the bytes in place and rounds the scales.

    The layer has no correct backward after that, and its tensors no longer have the shapes that were sharded.
    """
    if getattr(param.quant_state, "packing_format_for_cpu", False):
        layer.state_dict()  # bitsandbytes' only public way to undo a repacking on a CPU
    if device.type == "cpu" and getattr(layer, "support_avx512bf16_for_cpu", False):
        warn(
            "On this CPU, bitsandbytes would repack 4-bit weights for a bf16 kernel that cannot train. fsdp_ext keeps "
            "them as they are, so evaluation gives the numbers of other CPUs, and differs from DDP's by bf16 rounding."
        )
    layer.support_avx512bf16_for_cpu = False


# The state of an 8-bit layer.


def hand_state_to_layer(layer: Any, param: Any) -> None:
    """Do what the first forward would. A forward assigns `weight.data = state.CB`, so `CB` must be sharded too."""
    scales = _row_scales(layer, param)
    param.SCB = scales
    param.CB = None
    layer.state.SCB = scales
    layer.state.CB = param.data


def is_state_left_behind(layer: Any) -> bool:
    """Whether the weight has moved to another device without the layer's state."""
    return layer.state.CB is not None and layer.state.CB.device != layer.weight.device


def move_state_to_weight(layer: Any) -> None:
    """Point `CB` at the weight's present bytes, and move `SCB` to their device. Only an 8-bit layer has either."""
    for param in filter(is_8bit, layer.parameters(recurse=False)):
        for holder in (param, layer.state):
            if holder.CB is not None:
                holder.CB = param.data
            if holder.SCB is not None:
                holder.SCB = holder.SCB.to(param.device)


# Loading a state dict.


def quantise_for_loading(layer: nn.Module, name: str, state: Mapping[str, Any], prefix: str) -> None:
    """If the state dict has the layer's parameter `name` quantised, quantise the layer's too, so that it can load."""
    if not _awaits_quantising(layer, getattr(layer, name)):
        return
    has_4bit_scales = any(key.startswith(f"{prefix}{name}.") for key in state)
    has_8bit_scales = f"{prefix}SCB" in state
    if has_4bit_scales or has_8bit_scales:
        layer.to(HOST)  # any move quantises, even one that stays on the host


def decode_scales(param: Any, saved: Mapping[str, Tensor]) -> dict[str, Tensor]:
    """A 4-bit weight's entries of a state dict, under the keys of `parts`. Empty if they are of another 4-bit type."""
    entries = {suffix.removeprefix("."): value for suffix, value in saved.items()}
    quant_state = param.quant_state.from_dict(entries, "cpu")
    if quant_state.quant_type != param.quant_state.quant_type:
        return {}
    return _scales(quant_state)
