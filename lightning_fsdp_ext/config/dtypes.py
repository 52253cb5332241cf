"""From the Trainer's precision and a `MixedPrecisionPolicy` to the engine's dtypes.

The precision decides, so that the numbers are DDP's. A policy may refine it, and raises where it contradicts it. For
example, "bf16-mixed" gathers weights in bfloat16, and `param_dtype="fp32"` gathers them as they are stored.
"""

from typing import Any, NamedTuple

import torch

from .options import MixedPrecisionPolicy

HALF_DTYPES = {"bf16": torch.bfloat16, "16": torch.float16}  # by the first part of a precision's name


class PrecisionMode(NamedTuple):
    name: str  # such as "bf16-mixed"
    autocasts: bool
    scales_loss: bool

    @property
    def dtype(self) -> torch.dtype:
        """The dtype in which matrix products run."""
        width = self.name.partition("-")[0]
        return {**HALF_DTYPES, "64": torch.float64}.get(width, torch.float32)


def dtypes(mode: PrecisionMode, policy: MixedPrecisionPolicy) -> dict[str, Any]:
    """The engine's settings for this mode and policy."""
    _check_param_dtype(mode, policy)
    if policy.keep_low_precision_grads:
        _check_half_gradients(mode)
    gathers_in_compute_dtype = mode.autocasts and policy.param_dtype != torch.float32
    if policy.cast_all and not gathers_in_compute_dtype:
        cause = "param_dtype=float32" if mode.autocasts else f"precision={mode.name!r}"
        raise ValueError(
            f"cast_all=True gathers fp32 master weights in a 16-bit compute dtype, which {cause} does not do. Use "
            "precision='bf16-mixed' or '16-mixed' and leave param_dtype out, or remove cast_all."
        )
    return {
        "compute_dtype": mode.dtype if gathers_in_compute_dtype else None,
        "cast_all": policy.cast_all,
        "reduce_dtype": policy.reduce_dtype,
        "gradient_dtype": mode.dtype if policy.keep_low_precision_grads else None,
        "buffer_dtype": policy.buffer_dtype,
    }


def _check_param_dtype(mode: PrecisionMode, policy: MixedPrecisionPolicy) -> None:
    follows_precision = policy.param_dtype in (None, mode.dtype)
    leaves_casts_to_autocast = mode.autocasts and policy.param_dtype == torch.float32
    if not (follows_precision or leaves_casts_to_autocast):
        raise ValueError(
            f"mixed_precision has param_dtype={policy.param_dtype}, but the Trainer has "
            f"precision={mode.name!r}. Make them agree, or leave param_dtype out."
        )


def _check_half_gradients(mode: PrecisionMode) -> None:
    if mode.dtype not in HALF_DTYPES.values():
        raise ValueError(
            "keep_low_precision_grads=True needs a 16-bit compute dtype, but the Trainer has "
            f"precision={mode.name!r}. Use precision='bf16-mixed'."
        )
    if mode.scales_loss:
        raise ValueError(
            "keep_low_precision_grads=True cannot combine with the loss scaler of '16-mixed', since unscaled gradients "
            "underflow in float16. Use precision='bf16-mixed'."
        )
