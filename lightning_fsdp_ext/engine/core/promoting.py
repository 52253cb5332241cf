"""Low-precision weights for operators that autocast does not look after."""

from typing import Any

from torch import Tensor

from ..compat.torch_private import tree_leaves, tree_map_only, without_torch_function


class Promoting(Tensor):
    """Takes the dtype of a wider operand where an operator refuses to mix the two, and returns plain tensors.

    Under `cast_all`, that is a normalization of fp32 values on the CPU, or a layer that runs with autocast off. Trying
    first keeps whole fp32 copies of weights out of the graph wherever torch does without.
    """

    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        with without_torch_function():
            try:
                return func(*args, **(kwargs or {}))
            except RuntimeError:
                floats = [t for t in tree_leaves((args, kwargs)) if isinstance(t, Tensor) and t.is_floating_point()]
                dtype = max((t.dtype for t in floats if type(t) is not cls), key=lambda d: d.itemsize, default=None)
                if dtype is None or all(t.dtype == dtype for t in floats):
                    raise
            args, kwargs = tree_map_only(cls, lambda weight: weight.to(dtype), (args, kwargs or {}))
            return func(*args, **kwargs)
