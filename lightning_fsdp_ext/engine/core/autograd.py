"""Gathered weights as autograd sees them.

A module computes with *unsharded parameters*: plain tensors over the gathered buffer, which descend from the sharded
parameters through one autograd node for each call. That node hands their gradients to the `Reducer`.

For example, a block's call gets its nine weights from one node. When the block's backward is over, that node has all
nine gradients, in the compute dtype, and gives them to the reducer at once. Autograd never stores them in `.grad`.
"""

from collections import Counter, defaultdict
from itertools import chain, compress
from operator import attrgetter
from typing import Any

import torch
from torch import Tensor

from ..compat.torch_private import alias, apply_function, gradient_hooks, in_backward, without_torch_function
from ..tensor.contents import INTERNAL, user_attributes
from .backward import Reducer, will_accumulate
from .flat import Weights
from .param import Param

_buffer = attrgetter("buffer")
_requires_grad = attrgetter("requires_grad")


class Unsharding:
    """Makes the unsharded parameters for some weights. It is built once, and serves every call."""

    def __init__(self, weights: Weights) -> None:
        self.weights = weights
        self.params = list(weights)
        self.flats = list(weights.values())
        self.tensors = [param.tensor for param in weights]
        self.units = list(dict.fromkeys(flat.unit for flat in self.flats))
        self._geometries = [[param.geometry[part] for param in weights] for part in range(3)]

        self._are_trainable = list(map(_requires_grad, self.tensors))
        self._trainable_indices = list(compress(range(len(weights)), self._are_trainable))
        self._trainable_tensors = list(compress(self.tensors, self._are_trainable))
        self._trainable_params = list(compress(self.params, self._are_trainable))
        self._gradient_counts = Counter(param.bucket for param in self._trainable_params)

    def is_up_to_date(self) -> bool:
        """Whether the same weights are frozen as when it was built."""
        with without_torch_function():  # Inside an enclosing call they are unsharded parameters, whose flags cost more.
            return list(map(_requires_grad, self.tensors)) == self._are_trainable

    def run(self, reducer: Reducer) -> list[Tensor]:
        """The unsharded parameters for one call, in the order of the weights. Their units must be gathered."""
        if torch.is_inference_mode_enabled() or not torch.is_grad_enabled():  # The module may turn gradients on.
            with torch.inference_mode(False), torch.enable_grad():
                return self.run(reducer)
        values = list(map(alias, map(_buffer, self.flats), *self._geometries))
        if self._trainable_params:
            trainable = tuple(compress(values, self._are_trainable))
            outputs = _Unshard.apply(reducer, self._trainable_params, trainable, *self._trainable_tensors)
            for index, output in zip(self._trainable_indices, outputs, strict=True):
                values[index] = output
            if not in_backward():  # The graph of a recompute is seldom run.
                for bucket, count in self._gradient_counts.items():
                    bucket.expected_gradients += count
        # A library's operators may read the user's attributes.
        if not INTERNAL.issuperset(chain.from_iterable(map(vars, self.tensors))):
            for tensor, plain in zip(self.tensors, values, strict=True):
                vars(plain).update(user_attributes(tensor))
        return values


class _Unshard(torch.autograd.Function):
    apply: Any = classmethod(apply_function)

    @staticmethod
    def forward(
        ctx: Any, reducer: Reducer, params: list[Param], values: tuple[Tensor, ...], *tensors: Tensor
    ) -> tuple[Tensor, ...]:
        """Autograd does not look into the tuple `values`, so it takes them for new tensors, made from `tensors`."""
        ctx.set_materialize_grads(False)
        ctx.reducer = reducer
        ctx.params = params
        ctx.unshards = tensors
        return values

    @staticmethod
    def backward(ctx: Any, *grads: Tensor | None) -> tuple[Tensor | None, ...]:
        reducer: Reducer = ctx.reducer
        is_armed = reducer.takes_gradients
        for_autograd: list[Tensor | None] = []
        for_reducer: dict[Any, list[tuple[Param, Tensor]]] = defaultdict(list)
        with without_torch_function():  # See [Note: the course of a backward].
            for param, tensor, grad in zip(ctx.params, ctx.unshards, grads, strict=True):
                if grad is None:
                    for_autograd.append(None)
                elif is_armed and tensor.requires_grad and not gradient_hooks(tensor) and will_accumulate(param):
                    # Where nobody else is to see a gradient, it goes to the reduce in the dtype that it has.
                    for_reducer[param.bucket].append((param, grad))
                    for_autograd.append(None)
                else:
                    for_autograd.append(grad.to(param.dtypes.master))
                    if not is_armed and param.flats:
                        param.bucket.expected_gradients -= 1
            for unit, pairs in for_reducer.items():
                reducer.add(unit, pairs)
        return None, None, None, *for_autograd


def parameter_of_unsharded(node: Any, output: int) -> Tensor | None:
    """If the autograd node made unsharded parameters, the sharded parameter behind one of them."""
    tensors = getattr(node, "unshards", None)
    return None if tensors is None else tensors[output]
