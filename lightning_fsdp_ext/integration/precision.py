"""Chooses the precision plugin to train with, and describes it to the config.

The stock plugins need no replacement. Their clipping and loss scaling are list operations, which sharded tensors run on
their local shards with one all-reduce. So plugin state in checkpoints, and users' subclasses, are as under DDP. Only a
request in FSDP's terms is translated: `FSDPPrecision("bf16-mixed")` becomes DDP's `MixedPrecision("bf16-mixed")`.

The Trainer and Fabric each have their own plugin classes. `classes` is the package that holds them.
"""

from typing import Any

from lightning_fsdp_ext.config.dtypes import HALF_DTYPES, PrecisionMode
from lightning_fsdp_ext.config.options import MixedPrecisionPolicy
from lightning_fsdp_ext.engine import lightning_compat


def adopt(plugin: Any, policy: MixedPrecisionPolicy, device_type: str, classes: Any) -> Any:
    """The plugin to train with. Adopting the result again changes nothing."""
    if type(plugin) is classes.FSDPPrecision:
        plugin = _ddps_plugin(plugin.precision, device_type, classes)
    # Replacing a user's subclass of FSDPPrecision would drop its overrides.
    if isinstance(plugin, classes.FSDPPrecision) or lightning_compat.needs_another_strategy(plugin):
        raise ValueError(
            f"fsdp_ext cannot honour the precision plugin {type(plugin).__name__}. Use precision='32-true', '64-true', "
            "'bf16-mixed', '16-mixed', 'bf16-true' or '16-true', or the plugin that DDP uses for one of them."
        )
    # Under the default precision, a 16-bit `param_dtype` asks for mixed precision, as it does in stock FSDP.
    for width, dtype in HALF_DTYPES.items():
        if type(plugin) is classes.Precision and policy.param_dtype == dtype:
            plugin = _ddps_plugin(f"{width}-mixed", device_type, classes)
    if isinstance(plugin, classes.MixedPrecision):
        plugin.device = device_type  # Lightning says "cuda" for any accelerator that is given as an instance
    return plugin


def mode(plugin: Any, classes: Any) -> PrecisionMode:
    return PrecisionMode(
        name=plugin.precision,
        autocasts=plugin.precision.endswith("-mixed") and isinstance(plugin, classes.MixedPrecision),
        scales_loss=getattr(plugin, "scaler", None) is not None,
    )


def _ddps_plugin(precision: str, device_type: str, classes: Any) -> Any:
    if precision.endswith("mixed"):
        return classes.MixedPrecision(precision, device_type)
    if precision == "32-true":
        return classes.Precision()
    return classes.HalfPrecision(precision)
