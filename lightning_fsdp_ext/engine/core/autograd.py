"""Gathered weights as autograd sees them.

A module computes with *unsharded parameters*: plain tensors over the gathered buffer, which descend from the sharded
parameters through one autograd node for each call. That node hands their gradients to the `Reducer`.

For example, a block's call gets its nine weights from one node. When the block's backward is over, that node has all
nine gradients, in the compute dtype, and gives them to the reducer at once. Autograd never stores them in `.grad`.
"""

from typing import Any

import torch
from torch import Tensor

from ..compat.torch_private import (
    alias,
    apply_function,
    gradient_hooks,
    in_backward,
)
from ..tensor.contents import INTERNAL, user_attributes
from .backward import Reducer, will_accumulate
from .flat import Weights
from .param import Param


class _Unshard(torch.autograd.Function):
    apply: Any = classmethod(apply_function)

    @staticmethod
    def forward(ctx: Any, reducer: Reducer, weights: Weights, *tensors: Tensor) -> tuple[Tensor, ...]:
        ctx.set_materialize_grads(False)
        ctx.reducer = reducer
        ctx.params = list(weights)
        ctx.unshards = tensors
        if not in_backward():  # The graph of a recompute is seldom run.
            for param in weights:
                param.bucket.expected_gradients += 1
        return tuple([alias(flat.buffer, *param.geometry) for param, flat in weights.items()])

    @staticmethod
    def backward(ctx: Any, *grads: Tensor | None) -> tuple[Tensor | None, ...]:
        reducer: Reducer = ctx.reducer
        is_armed = reducer.takes_gradients
        for_autograd: list[Tensor | None] = [None] * len(grads)
        for_reducer: dict[Any, list[tuple[Param, Tensor]]] = {}
        for index, (param, grad) in enumerate(zip(ctx.params, grads, strict=True)):
            if grad is None:
                continue
            # Where nobody else is to see a gradient, it goes to the reduce in the dtype that it has.
            if is_armed and param.tensor.requires_grad and not gradient_hooks(param.tensor) and will_accumulate(param):
                for_reducer.setdefault(param.bucket, []).append((param, grad))
                continue
            for_autograd[index] = grad.to(param.dtypes.master)
            if not is_armed and param.flats:
                param.bucket.expected_gradients -= 1
        for unit, pairs in for_reducer.items():
            reducer.add(unit, pairs)
        return None, None, *for_autograd


def unshard(reducer: Reducer, weights: Weights) -> dict[Param, Tensor]:
    """The unsharded parameters for one call. Their units must be gathered."""
    if torch.is_inference_mode_enabled() or not torch.is_grad_enabled():  # The module may turn gradients on.
        with torch.inference_mode(False), torch.enable_grad():
            return unshard(reducer, weights)
    unsharded: dict[Param, Tensor] = {}
    trainable: Weights = {}
    for param, flat in weights.items():
        if param.tensor.requires_grad:
            trainable[param] = flat
        else:
            unsharded[param] = alias(flat.buffer, *param.geometry)
    if trainable:
        outputs = _Unshard.apply(reducer, trainable, *[param.tensor for param in trainable])
        unsharded.update(zip(trainable, outputs, strict=True))
    for param, values in unsharded.items():
        if not INTERNAL.issuperset(vars(param.tensor)):  # Compiled code and kernels may read the user's attributes.
            vars(values).update(user_attributes(param.tensor))
    return unsharded


def parameter_of_unsharded(node: Any, output: int) -> Tensor | None:
    """If the autograd node made unsharded parameters, the sharded parameter behind one of them."""
    tensors = getattr(node, "unshards", None)
    return None if tensors is None else tensors[output]
