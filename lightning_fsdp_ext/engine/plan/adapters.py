"""What the engine relies on in peft's LoRA layers, and the check that the installed peft still does it."""

import sys
from functools import cache
from typing import Any

import torch
from torch import Tensor, nn

from ..compat.device import HOST


def may_show_compute_dtype(module: Any) -> list[Tensor]:
    """peft casts an input to its adapter's fp32, and autocast casts it back. Without dropout, neither cast counts.

    So these weights can report the compute dtype, which spares both casts and the memory of their results.
    """
    layers = sys.modules.get("peft.tuners.lora.layer")
    if type(module) is not getattr(layers, "Linear", None) or "forward" in vars(module):
        return []
    if not _dtype_only_decides_a_cast(type(module).forward):
        return []
    return list(module.lora_A.parameters()) if _is_plain(module) else []


def _is_plain(module: Any) -> bool:
    return [type(each) for each in module.lora_dropout.values()] == [nn.Identity] and not module.lora_variant


@cache
def _dtype_only_decides_a_cast(forward: object) -> bool:
    """Tries a small layer with each dtype. The argument only keys the cache."""
    try:
        with torch.random.fork_rng([]), HOST, torch.inference_mode(False), torch.enable_grad():
            layer = _small_layer()
            inputs = torch.randn(3, 4, dtype=torch.float32, requires_grad=True)
            expected = _output_and_gradient(layer, inputs)
            layer.lora_A.to(torch.bfloat16)
            return _is_plain(layer) and all(map(torch.equal, _output_and_gradient(layer, inputs), expected))
    except Exception:  # Whatever has changed in peft, its own casts are still right.
        return False


def _small_layer() -> Any:
    peft = sys.modules["peft"]
    config = peft.LoraConfig(r=2, target_modules=["0"], init_lora_weights=False)
    return peft.inject_adapter_in_model(config, nn.Sequential(nn.Linear(4, 4)))[0].float()


def _output_and_gradient(layer: nn.Module, inputs: Tensor) -> tuple[Tensor, ...]:
    with torch.autocast(HOST.type, torch.bfloat16):
        output = layer(inputs * 1)
    return output, *torch.autograd.grad(output.sum(), inputs)
