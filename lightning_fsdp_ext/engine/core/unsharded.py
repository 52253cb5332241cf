"""What operators get in place of a weight while its module runs.

FSDP2 swaps a module's parameter for another object during the call. Here `module.weight` is always the same object, so
code that goes by its identity, such as a tie or an optimizer's state, works as under DDP. For the call, the parameter's
class becomes `UnshardedParameter`, which hands the gathered values to each operator that computes with them.

This is the general path, for any operator. `layers.py` has a faster one for the most common three.
"""

from collections.abc import Iterable
from contextlib import nullcontext
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.compiler import is_dynamo_compiling

from ..compat import guesses
from ..compat.compiler import break_graph
from ..compat.guesses import CAST_VALUES, FLAG, ITSELF, TARGET, Takes
from ..compat.torch_private import never_traced, without_torch_function
from ..tensor.sharded import ShardedTensor
from .call import Use
from .layers import FAST_PATHS
from .promotion import call_promoting

_NO_HOOKS = nullcontext()


class UnshardedParameter(ShardedTensor):
    """The class of a parameter while a call holds its unit."""

    _use: Use

    @classmethod
    @never_traced
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        kwargs = kwargs or {}
        if is_dynamo_compiling():  # The compiler comes here only with an opaque weight. See `graph_inputs.py`.
            break_graph()
        if func in FAST_PATHS:
            result = FAST_PATHS[func](*args, **kwargs)
            if result is not NotImplemented:
                return result
        takes = guesses.takes(func)
        if takes is ITSELF or takes is FLAG:
            return _on_parameter(func, takes, args, kwargs)
        operator = _Operator(is_cast_function=takes is CAST_VALUES)
        with without_torch_function():
            if takes is TARGET:  # A write goes to the sharded tensor, and so reaches the shard.
                args = [args[0], *operator.replace(args[1:])]
            else:
                args = operator.replace(args)
                if kwargs:
                    inputs = {key: value for key, value in kwargs.items() if key != "out"}
                    kwargs = kwargs | dict(zip(inputs, operator.replace(inputs.values()), strict=True))
            # Any other subclass among the arguments must still get its turn.
            others = len(types) > 1 and tuple([kind for kind in types if kind is not cls and kind is not Tensor])
            if not others:
                return operator.run(func, args, kwargs)
        return operator.run(partial(_by_other_subclass, others, func), args, kwargs)

    # With `cast_all` the weight shows the compute dtype, and its pointer must lead to values of that dtype.

    @property
    def dtype(self) -> torch.dtype:  # type: ignore[override]
        use = self._use
        dtypes = use.flat.dtypes
        return dtypes.compute if use.call.forward.cast_all else dtypes.master

    @property
    def itemsize(self) -> int:  # type: ignore[override]
        return self.dtype.itemsize

    @property
    def nbytes(self) -> int:  # type: ignore[override]
        return self.numel() * self.itemsize

    def element_size(self) -> int:
        return self.itemsize

    def data_ptr(self) -> int:
        values = self._values_in_shown_dtype()
        return super().data_ptr() if values is None else values.data_ptr()

    def untyped_storage(self) -> Any:
        values = self._values_in_shown_dtype()
        if values is None:
            return super().untyped_storage()
        start = int(values.storage_offset()) * values.itemsize
        return values.untyped_storage()[start : start + values.nbytes]

    def storage_offset(self) -> int:
        """Within its own storage, also while it has memory in the middle of a gathered buffer."""
        return 0

    def _values_in_shown_dtype(self) -> Tensor | None:
        use = self._use
        if use.values is None or use.values.dtype != self.dtype:
            return None
        use.note_result(use.values)
        return use.values


def _on_parameter(func: Any, takes: Takes, args: Any, kwargs: dict[str, Any]) -> Any:
    """For a function that wants the parameter itself, and not its values."""
    with without_torch_function():
        result = func(*args, **kwargs)
        if args and type(args[0]) is UnshardedParameter:
            if takes is FLAG:
                args[0]._use.follow_requires_grad(args[0])
            elif type(result) is ShardedTensor:  # such as `weight.data`, whose cast may come from the gathered buffer
                args[0]._use.call.hold_hooks()
    return result


def _by_other_subclass(kinds: Any, func: Any, /, *args: Any, **kwargs: Any) -> Any:
    return kinds[0].__torch_function__(func, kinds, args, kwargs)


class _Operator:
    """One call of a function of torch's that computes with weights."""

    __slots__ = ("_is_cast_function", "_promotable", "_uses")

    def __init__(self, is_cast_function: bool) -> None:
        self._is_cast_function = is_cast_function
        self._uses: list[Use] = []
        self._promotable: list[Tensor] = []  # the values that only `cast_all` has left in the compute dtype

    def replace(self, arguments: Iterable[Any]) -> list[Any]:
        """The arguments, with values in place of the weights among them."""
        replaced = []
        for value in arguments:
            kind = type(value)
            if kind is UnshardedParameter:
                use = value._use
                self._uses.append(use)
                value = use.take(value, self._is_cast_function)
                if use.flat.is_cast and use.call.forward.cast_all and type(value) is Tensor:
                    self._promotable.append(value)
            elif kind is list or kind is tuple:
                value = kind(self.replace(value))
            replaced.append(value)
        return replaced

    def run(self, func: Any, args: list[Any], kwargs: dict[str, Any]) -> Any:
        saving = None
        for use in self._uses:  # Nested calls share one pair of hooks, to which each adds its buffers.
            saving = use.call.saving() or saving
        with saving.hooks if saving else _NO_HOOKS:
            result = call_promoting(func, args, kwargs, self._promotable)
            if not self._is_cast_function:  # A product is new memory.
                for use in self._uses:
                    use.note_result(result)
        return result
