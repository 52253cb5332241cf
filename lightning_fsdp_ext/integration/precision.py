"""Maps Lightning's precision plugins onto the engine's dtypes.

The stock plugins need no replacement: their clipping and loss scaling are list operations, which sharded tensors run on
their pieces with one all-reduce. So plugin state in checkpoints, and users' subclasses, are as under DDP.
"""

from typing import Any

import torch

from lightning_fsdp_ext.config.options import MixedPrecisionPolicy

from .._lightning import Precision, precision

_REFUSED = ("BitsandbytesPrecision", "TransformerEnginePrecision", "DeepSpeedPrecision", "XLAPrecision")
_LOW = {"bf16": torch.bfloat16, "16": torch.float16}


def adopt(plugin: Precision, policy: MixedPrecisionPolicy, device_type: str) -> Precision:
    """The plugin to train with. Adopting it again changes nothing."""
    kind = type(plugin)
    subclasses_fsdp = isinstance(plugin, precision.FSDPPrecision) and kind is not precision.FSDPPrecision
    if subclasses_fsdp or any(base.__name__ in _REFUSED for base in kind.__mro__):
        raise ValueError(
            f"fsdp_ext cannot honour the precision plugin {kind.__name__}. Use precision='32-true', '64-true', "
            "'bf16-mixed', '16-mixed', 'bf16-true' or '16-true', or the plugin that DDP uses for one of them."
        )
    if kind is precision.FSDPPrecision:
        plugin = _stock(plugin.precision, device_type)
    low = next((name for name, dtype in _LOW.items() if dtype == policy.param_dtype), None)
    if low and type(plugin) is Precision:
        plugin = _stock(f"{low}-mixed", device_type)
    if isinstance(plugin, precision.MixedPrecision):
        plugin.device = device_type  # Lightning says "cuda" for any accelerator that is given as an instance
    return plugin


def dtypes(plugin: Precision, policy: MixedPrecisionPolicy) -> dict[str, Any]:
    """The engine's settings for this plugin and policy."""
    width, _, kind = plugin.precision.partition("-")
    native = _LOW.get(width, torch.float64 if width == "64" else torch.float32)
    mixed = kind == "mixed" and isinstance(plugin, precision.MixedPrecision)
    if policy.param_dtype not in (None, native, torch.float32 if mixed else None):
        raise ValueError(
            f"mixed_precision has param_dtype={policy.param_dtype}, but the Trainer has "
            f"precision={plugin.precision!r}. Make them agree, or leave param_dtype out."
        )
    if policy.keep_low_precision_grads and width not in _LOW:
        raise ValueError(
            f"keep_low_precision_grads=True needs a low dtype, but the Trainer has precision={plugin.precision!r}. "
            "Use precision='bf16-mixed'."
        )
    if policy.keep_low_precision_grads and getattr(plugin, "scaler", None) is not None:
        raise ValueError(
            "keep_low_precision_grads=True cannot combine with the loss scaler of '16-mixed', since unscaled gradients "
            "underflow in float16. Use precision='bf16-mixed'."
        )
    gathers_low = mixed and policy.param_dtype != torch.float32
    if policy.cast_all and not gathers_low:
        cause = "param_dtype=float32" if mixed else f"precision={plugin.precision!r}"
        raise ValueError(
            f"cast_all=True gathers fp32 master weights in a low dtype, which {cause} does not do. Use "
            "precision='bf16-mixed' or '16-mixed' and leave param_dtype out, or remove cast_all."
        )
    return {
        "compute_dtype": native if gathers_low else None,
        "cast_all": policy.cast_all,
        "reduce_dtype": policy.reduce_dtype,
        "gradient_dtype": native if policy.keep_low_precision_grads else None,
        "buffer_dtype": policy.buffer_dtype,
    }


def _stock(name: Any, device_type: str) -> Precision:
    if name.endswith("mixed"):
        return precision.MixedPrecision(name, device_type)
    return precision.HalfPrecision(name) if name != "32-true" else Precision()
