"""What operators get in place of a weight while its module runs.

FSDP2 swaps a module's parameter for another object during the call. Here `module.weight` is always the same object, so
code that goes by its identity, such as a tie or an optimizer's state, works as under DDP. For the call, the parameter's
class becomes `UnshardedParameter`, which hands the gathered values to each operator that computes with them.

[Note: products]
Nearly every use of a weight is a linear layer, or the multiplication in a hand-written norm. These two functions of
torch's are known to return new memory, and to save only their operands. So where the other operand is a plain tensor,
they take a fast path. It looks for no further weights and no escaping view, and its saved-tensor hooks know the one
weight by identity. In any doubt it returns NotImplemented before it has changed anything, and `_Operator` runs.
"""

from collections.abc import Callable, Iterable
from contextlib import nullcontext
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.compiler import is_dynamo_compiling
from torch.nn.functional import linear

from ..compat import guesses
from ..compat.guesses import CAST_VALUES, FLAG, ITSELF, TARGET, Takes
from ..compat.torch_private import never_traced, without_torch_function
from ..tensor.sharded import ShardedTensor
from .call import Use
from .compiled import in_graph
from .promotion import call_promoting

_NO_HOOKS = nullcontext()


class UnshardedParameter(ShardedTensor):
    """The class of a parameter while a call holds its unit."""

    _use: Use

    @classmethod
    @never_traced
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        if is_dynamo_compiling():
            return in_graph(cls, func, args, kwargs or {})
        if func in PRODUCTS and not kwargs:
            result = PRODUCTS[func](*args)
            if result is not NotImplemented:
                return result
        kwargs = kwargs or {}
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

    # torch.compile traces these three, where torch's own would break its graph.

    def size(self, dim: int | None = None) -> Any:
        return self.shape if dim is None else self.shape[dim]

    def t(self) -> Tensor:
        return in_graph(UnshardedParameter, Tensor.t, [self], {}) if is_dynamo_compiling() else super().t()

    @property
    def T(self) -> Tensor:  # type: ignore[override]
        return self.t() if len(self.shape) == 2 else super().T


# The fast paths. See [Note: products].


def _linear(input: Any, weight: Any, bias: Any = None) -> Any:
    if type(input) is not Tensor or type(weight) is not UnshardedParameter:
        return NotImplemented
    use = weight._use
    if not _is_ready_for_linear(use, input):
        return NotImplemented
    if bias is not None:
        if type(bias) is not UnshardedParameter or not _is_ready_for_linear(bias._use, input):
            return NotImplemented
        if bias._use.flat is not use.flat:  # `run_product` shares one buffer with a side stream.
            return NotImplemented
        bias._use.is_taken = True
        bias = bias._use.values
    use.is_taken = True
    return use.run_product(linear, input, use.values, bias)


def _is_ready_for_linear(use: Use, input: Tensor) -> bool:
    """Whether `Use.take` would give the values as they are, and their dtype cannot need a promotion."""
    if use.values is None:
        return False
    if not use.flat.is_cast:
        return True
    return not use.is_taken and input.dtype is not torch.float64 and use.autocast_would_cast()


def _multiply(first: Any, second: Any) -> Any:
    is_weight_first = type(second) is Tensor
    if not is_weight_first and type(first) is not Tensor:
        return NotImplemented
    use = first._use if is_weight_first else second._use
    if use.values is None or (use.flat.is_cast and not use.call.forward.cast_all):
        return NotImplemented
    if is_weight_first:
        return use.run_product(torch.mul, use.values, second)
    return use.run_product(torch.mul, first, use.values)


PRODUCTS: dict[Any, Callable[..., Any]] = {linear: _linear, Tensor.mul: _multiply}


# The general path.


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
