"""A fast path for the three functions that make nearly all uses of weights: linear layers and two kinds of norm.

The general path in `unsharded.py` must expect anything of an operator. It searches nested arguments for weights, looks
for a view in the result, and finds saved tensors by their addresses. These functions are torch's own, recognised by
identity. They return new memory, and save a weight only as it is or transposed. So none of that work is needed.

For example, `F.linear(x, w)` runs on the gathered values of `w`, under hooks that know those values by identity. If
`x` is a tensor subclass, or `w` needs other values, it returns NotImplemented before it has changed anything.
"""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional as F

from ..compat.torch_private import pop_saved_tensors_hooks, push_saved_tensors_hooks, saved_tensors_hooks_in_force
from .call import Use

# Only an unsharded parameter has a `Use`. torch also accepts other names for arguments, which arrive in `others`.


def _linear(input: Any = None, weight: Any = None, bias: Any = None, **others: Any) -> Any:
    use: Any = getattr(weight, "_use", None)
    if others or type(input) is not Tensor or not _serves_linear(use, input):
        return NotImplemented
    if bias is None:
        use.is_taken = True
        return _run((use,), F.linear, input, use.values)
    bias_use: Any = getattr(bias, "_use", None)
    if not _serves_linear(bias_use, input):
        return NotImplemented
    use.is_taken = True
    bias_use.is_taken = True
    return _run((use, bias_use), F.linear, input, use.values, bias_use.values)


def _serves_linear(use: Any, input: Tensor) -> bool:
    """Whether `Use.take` would give `values` as they are, and their dtype can need no promotion."""
    if type(use) is not Use or use.values is None:
        return False
    if not use.flat.is_cast:
        return True
    return not use.is_taken and input.dtype is not torch.float64 and use.autocast_would_cast()


def _multiply(input: Any, other: Any = None, **others: Any) -> Any:
    """As in a hand-written RMS norm. A multiplication promotes dtypes by itself."""
    is_weight_first = type(other) is Tensor
    if others or not (is_weight_first or type(input) is Tensor):
        return NotImplemented
    use = input._use if is_weight_first else other._use
    if use.values is None or (use.flat.is_cast and not use.call.forward.cast_all):
        return NotImplemented
    if is_weight_first:
        return _run((use,), torch.mul, use.values, other)
    return _run((use,), torch.mul, input, use.values)


def _layer_norm(input: Any, normalized_shape: Any, weight: Any, bias: Any, eps: float) -> Any:
    if type(input) is not Tensor:
        return NotImplemented
    uses: Any = [getattr(tensor, "_use", None) for tensor in (weight, bias) if tensor is not None]
    for use in uses:
        if type(use) is not Use or use.values is None or use.flat.is_cast:
            return NotImplemented
    weight_values = None if weight is None else uses[0].values
    bias_values = None if bias is None else uses[-1].values
    return _run(uses, F.layer_norm, input, normalized_shape, weight_values, bias_values, eps)


FAST_PATHS: dict[Any, Callable[..., Any]] = {F.linear: _linear, Tensor.mul: _multiply, F.layer_norm: _layer_norm}


def _run(uses: Sequence[Use], func: Callable[..., Tensor], *args: Any) -> Tensor:
    """`args` have the values of the `uses` in them, and otherwise only plain tensors."""
    call = uses[0].call
    forward = call.forward
    if forward.backend.is_on_side_stream():  # The module may have switched streams since its unit was gathered.
        for use in uses:
            forward.backend.share(use.values)  # type: ignore[arg-type]
    # A call that began without gradients has no hooks, as on the general path, so that torch.func works in it.
    if call.recorded is None or saved_tensors_hooks_in_force():
        for use in uses:
            use.call.saving()  # Hooks that an enclosing call holds must learn of this call's buffers.
        return func(*args)
    hooks = forward.layer_hooks
    hooks.uses = uses
    push_saved_tensors_hooks(*hooks.pair)
    try:
        return func(*args)
    finally:
        pop_saved_tensors_hooks()
        hooks.uses = ()
