"""What the engine knows of peft: how to spare LoRA two casts, and how LoRA adapts a stack of experts.

peft casts a layer's input up to its adapter's fp32, and autocast casts it straight down again. The round trip changes
no bit, but it costs two kernels in each direction, and autograd keeps its result. peft's quantised layers skip the cast
under autocast, and its plain layers have a switch for it, the one that `peft.helpers.disable_input_dtype_casting` uses.
We set that switch while autocast is on. If a release of peft has no such switch, it goes on casting.
"""

import sys
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from .torch_private import own_modules

_SWITCH = "cast_input_dtype_enabled"


class _UnlessAutocast:
    """A value for the switch. It holds the layer's tables and not the layer, which would be a cycle."""

    def __init__(self, layer: Any, device_type: str) -> None:
        self._dropouts = own_modules(layer.lora_dropout)
        self._variants = layer.lora_variant
        self._device_type = device_type

    def __bool__(self) -> bool:
        # Dropout, a variant such as DoRA, or a second adapter would compute with the input before autocast casts it.
        if len(self._dropouts) != 1 or self._variants or not torch.is_autocast_enabled(self._device_type):
            return True
        (dropout,) = self._dropouts.values()
        return type(dropout) is not nn.Identity

    def __reduce__(self) -> Any:
        return bool, (True,)  # A copy of the layer is an ordinary one.


def skip_cast_under_autocast(module: Any, device_type: str) -> bool:
    """Returns whether the module is such a layer. `cast_again` undoes it."""
    is_lora = type(module) is getattr(sys.modules.get("peft.tuners.lora.layer"), "Linear", None)
    if not is_lora or vars(module).get(_SWITCH) is not True or not hasattr(module, "lora_variant"):
        return False
    if any(weight.dtype != torch.float32 for weight in module.lora_A.parameters()):
        return False  # A cast to 16 bits may round otherwise than autocast's.
    vars(module)[_SWITCH] = _UnlessAutocast(module, device_type)
    return True


def cast_again(module: nn.Module) -> None:
    if isinstance(vars(module).get(_SWITCH), _UnlessAutocast):
        vars(module)[_SWITCH] = True


# LoRA on a parameter. peft puts one wrapper around the module for each such parameter, and the wrapper's forward
# replaces the parameter by `weight + scaling * left @ right`, where all three have one matrix for each expert.


class Update(NamedTuple):
    """What one adapter adds to one parameter."""

    name: str  # of the parameter, in its module
    left: Tensor
    right: Tensor
    scaling: float
    params: list[Tensor]  # from which `left` and `right` are made


def unwrap_parameter_adapters(module: Any) -> tuple[list[Any], nn.Module]:
    """The wrappers from `module` inwards, and the module inside them. A wrapper that we do not know is not opened."""
    kind = getattr(sys.modules.get("peft.tuners.lora.layer"), "ParamWrapper", None)
    wrappers = []
    while type(module) is kind and hasattr(module, "get_delta_factors"):
        wrappers.append(module)
        module = module.base_layer
    return wrappers, module


def parameter_updates(wrappers: list[Any]) -> list[Update] | None:
    """What a call of the wrappers would add now. None if it would first write to the parameter, to undo a merge."""
    updates = []
    for wrapper in wrappers:
        if wrapper.merged and wrapper.disable_adapters:
            return None
        if wrapper.merged or wrapper.disable_adapters:
            continue
        for adapter in wrapper.active_adapters:
            if adapter in wrapper.lora_A:
                left, right, scaling = wrapper.get_delta_factors(adapter)
                params = [wrapper.lora_A[adapter].weight, wrapper.lora_B[adapter].weight]
                updates.append(Update(wrapper.parameter_name, left, right, scaling, params))
    return updates
