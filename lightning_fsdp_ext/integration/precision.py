"""Maps Lightning's precision plugins onto the engine's dtypes.

The stock plugins need no replacement: their clipping and loss scaling are list operations, which sharded tensors run on
their pieces with one all-reduce. So plugin state in checkpoints, and users' subclasses, are as under DDP.
"""

from typing import Any

from lightning_fsdp_ext.config.dtypes import LOW, PrecisionMode
from lightning_fsdp_ext.config.options import MixedPrecisionPolicy

from .._lightning import precision

_REFUSED = ("TransformerEnginePrecision", "DeepSpeedPrecision", "XLAPrecision")


def adopt(plugin: Any, policy: MixedPrecisionPolicy, device_type: str, precision: Any = precision) -> Any:
    """The plugin to train with. Adopting it again changes nothing. `precision` is the package of its classes."""
    kind = type(plugin)
    subclasses_fsdp = isinstance(plugin, precision.FSDPPrecision) and kind is not precision.FSDPPrecision
    if subclasses_fsdp or any(base.__name__ in _REFUSED for base in kind.__mro__):
        raise ValueError(
            f"fsdp_ext cannot honour the precision plugin {kind.__name__}. Use precision='32-true', '64-true', "
            "'bf16-mixed', '16-mixed', 'bf16-true' or '16-true', or the plugin that DDP uses for one of them."
        )
    if kind is precision.FSDPPrecision:
        plugin = _stock(plugin.precision, device_type, precision)
    low = next((name for name, dtype in LOW.items() if dtype == policy.param_dtype), None)
    if low and type(plugin) is precision.Precision:
        plugin = _stock(f"{low}-mixed", device_type, precision)
    if isinstance(plugin, precision.MixedPrecision):
        plugin.device = device_type  # Lightning says "cuda" for any accelerator that is given as an instance
    return plugin


def mode(plugin: Any, precision: Any = precision) -> PrecisionMode:
    autocasts = plugin.precision.endswith("-mixed") and isinstance(plugin, precision.MixedPrecision)
    return PrecisionMode(plugin.precision, autocasts, getattr(plugin, "scaler", None) is not None)


def _stock(name: Any, device_type: str, precision: Any) -> Any:
    if name.endswith("mixed"):
        return precision.MixedPrecision(name, device_type)
    return precision.HalfPrecision(name) if name != "32-true" else precision.Precision()
