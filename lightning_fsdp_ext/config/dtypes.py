"""From a precision mode and a policy to the engine's dtypes."""

from typing import Any, NamedTuple

import torch

from .options import MixedPrecisionPolicy

LOW = {"bf16": torch.bfloat16, "16": torch.float16}


class PrecisionMode(NamedTuple):
    name: str  # such as "bf16-mixed"
    autocasts: bool
    scales_loss: bool


def dtypes(mode: PrecisionMode, policy: MixedPrecisionPolicy) -> dict[str, Any]:
    """The engine's settings for this mode and policy."""
    width, mixed = mode.name.partition("-")[0], mode.autocasts
    native = LOW.get(width, torch.float64 if width == "64" else torch.float32)
    if policy.param_dtype not in (None, native, torch.float32 if mixed else None):
        raise ValueError(
            f"mixed_precision has param_dtype={policy.param_dtype}, but the Trainer has "
            f"precision={mode.name!r}. Make them agree, or leave param_dtype out."
        )
    if policy.keep_low_precision_grads and width not in LOW:
        raise ValueError(
            f"keep_low_precision_grads=True needs a low dtype, but the Trainer has precision={mode.name!r}. "
            "Use precision='bf16-mixed'."
        )
    if policy.keep_low_precision_grads and mode.scales_loss:
        raise ValueError(
            "keep_low_precision_grads=True cannot combine with the loss scaler of '16-mixed', since unscaled gradients "
            "underflow in float16. Use precision='bf16-mixed'."
        )
    gathers_low = mixed and policy.param_dtype != torch.float32
    if policy.cast_all and not gathers_low:
        cause = "param_dtype=float32" if mixed else f"precision={mode.name!r}"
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
