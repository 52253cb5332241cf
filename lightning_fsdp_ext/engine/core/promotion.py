"""Under `cast_all`, lets a weight in the compute dtype meet a wider operand in an operator that refuses the mix.

Autocast looks after products, but not after a normalization of fp32 values on the CPU, or a layer that runs with
autocast off. There the weight takes the dtype of the wider operand. The mix is tried first, which keeps whole fp32
copies of weights out of the graph wherever torch does without. For example, `weight * x` runs as it is with a bf16
weight and an fp32 `x`. `F.linear(x, weight)` with autocast off raises, and runs again with the weight in fp32.
"""

from collections.abc import Sequence
from typing import Any

from torch import Tensor

from ..compat.device import is_out_of_memory
from ..compat.torch_private import tree_leaves, tree_map_only, without_torch_function


def call_promoting(func: Any, args: Sequence[Any], kwargs: dict[str, Any], weights: list[Tensor]) -> Any:
    """`weights` are those of the arguments that may take a wider dtype."""
    try:
        return func(*args, **kwargs)
    except RuntimeError as error:
        if not weights or is_out_of_memory(error):
            raise
        promotable = set(weights)
        floats = [each for each in _tensors_in(args, kwargs) if each.is_floating_point()]
        other_dtypes = (tensor.dtype for tensor in floats if tensor not in promotable)
        widest = max(other_dtypes, key=lambda dtype: dtype.itemsize, default=None)
        if widest is None or all(tensor.dtype == widest for tensor in floats):
            raise
    args, kwargs = tree_map_only(Tensor, lambda each: each.to(widest) if each in promotable else each, (args, kwargs))
    return func(*args, **kwargs)


class Promoting(Tensor):
    """Such a weight in the hands of an autograd.Function. The results of operators on it are plain tensors."""

    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        weights: list[Tensor] = [tensor for tensor in _tensors_in(args, kwargs) if type(tensor) is cls]
        with without_torch_function():
            return call_promoting(func, args, kwargs, weights)


def _tensors_in(args: Sequence[Any], kwargs: dict[str, Any]) -> list[Tensor]:
    return [value for value in tree_leaves((args, kwargs)) if isinstance(value, Tensor)]
