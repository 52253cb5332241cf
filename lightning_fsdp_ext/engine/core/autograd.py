"""Gathered weights as autograd sees them.

A module computes with *unsharded parameters*: plain tensors over the gathered buffer, which descend from the sharded
parameters through one autograd node for each call. That node hands their gradients to the `Reducer`.

[Note: saving a weight as a position]
Autograd saves weights for backward, which would keep every gathered buffer alive. So while a call runs, saved-tensor
hooks replace any tensor that lies within a weight by its `Position`. The unit can then be resharded, and is gathered
again when backward unpacks that position. For example, `F.linear` saves `weight.t()`. We keep its shape, strides and
offset, and backward gets the same view of a new buffer. So backward needs no hooks on a module's outputs, and a unit
whose weights it never reads is never gathered.
"""

from contextlib import AbstractContextManager, nullcontext
from typing import Any

import torch
from torch import Tensor

from ..compat.torch_private import (
    alias,
    apply_function,
    gradient_hooks,
    in_backward,
    is_checkpoint_hook,
    is_view,
    never_traced,
    saved_tensors_hooks_in_force,
    share_memory,
    version,
)
from ..tensor.contents import INTERNAL, user_attributes
from ..tensor.local_shards import WeightSource
from ..tensor.sharded import ShardedTensor
from .backward import Reducer, will_accumulate
from .flat import Flat
from .param import Param

Weights = dict[Param, Flat]  # the weights of a call, each with the flat buffer from which the call reads it
_MODIFIED = "One of the variables needed for gradient computation has been modified by an inplace operation"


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


class Position:
    """A saved tensor that lies within a weight, `offset` elements from its start."""

    __slots__ = ("_geometry", "_is_view", "_saved", "_source", "_version")

    def __init__(self, tensor: Tensor, offset: int, source: WeightSource, is_recomputed: bool) -> None:
        self._geometry = tuple(tensor.shape), tensor.stride(), offset
        self._source = source
        self._is_view = is_view(tensor)
        self._version = version(source.counter)
        self._saved = None if is_recomputed else source.owner.note_saved(is_copy=source.is_cast)

    def values(self) -> Tensor:
        """What autograd would have found under DDP, also if the weight has been written since."""
        source, saved = self._source, self._saved
        shape, strides, offset = self._geometry
        if saved is not None:  # A checkpoint has none, and takes the weight as it is now.
            if (
                saved.values is not None and source.is_cast
            ):  # The graph would hold autocast's copy, from before a write.
                return alias(saved.values.to(source.dtype), shape, strides, offset)
            if version(source.counter) != self._version:
                raise RuntimeError(
                    f"{_MODIFIED}: {source.owner.name}. Run backward before the optimizer step that changes it."
                )
            if saved.values is not None and saved.is_rebound and self._is_view:  # A view does not follow `p.data = t`.
                return alias(saved.values.to(source.dtype), shape, strides, offset)
        return alias(source.read(), shape, strides, source.offset + offset)


def position_in_copies(tensor: Tensor, kept: list[Any], is_recomputed: bool = False) -> Position | None:
    """Where the tensor lies, if that is in one of the whole copies of weights that `Phases` keeps."""
    for values, source in kept:
        if isinstance(source, WeightSource) and share_memory(tensor, values) and tensor.dtype == values.dtype:
            offset = int(tensor.storage_offset()) - int(values.storage_offset())
            if 0 <= offset < values.numel() and not version(values):
                return Position(tensor, offset, source, is_recomputed)
    return None


def saving_positions(reducer: Reducer, weights: Weights) -> AbstractContextManager[Any]:
    """The saved-tensor hooks for one call. They hold addresses and no buffers, since they live as long as the graph."""
    if not weights or not torch.is_grad_enabled():
        return nullcontext()
    outer_hooks = saved_tensors_hooks_in_force()
    outer_pack, outer_unpack = outer_hooks or (None, None)
    is_recomputed = is_checkpoint_hook(outer_pack) or getattr(outer_pack, "is_recomputed", False)
    phases, keep = reducer.mesh.phases, reducer.runtime.keep
    may_keep = not keep.keeps_all and keep.between_batches.may_keep_any(reducer.ends_window)
    activations = keep.between_batches.activations if may_keep and not (outer_hooks or in_backward()) else None
    buffers = []
    for flat in set(weights.values()):
        if flat.buffer is not None:
            start = flat.buffer.data_ptr()
            buffers.append((flat, start, start + flat.buffer.nbytes))

    def pack(tensor: Tensor) -> Any:
        try:
            address = 0 if isinstance(tensor, ShardedTensor) else tensor.data_ptr()
        except RuntimeError:  # A sparse tensor, or another library's wrapper, has no memory of its own.
            address = 0
        for flat, start, end in buffers:
            if start <= address < end and tensor.dtype == flat.dtypes.compute:
                offset = (address - start) // flat.dtypes.compute.itemsize
                param = flat.param_at(offset)
                if param in weights:
                    return Position(tensor, offset - param.spec.offset, param.source_in(flat), is_recomputed)
        if address:
            if phases.keeps_any and (position := position_in_copies(tensor, phases.kept(), is_recomputed)):
                return position
            if activations:
                activations.note(tensor)
        if outer_pack is not None:
            return outer_pack(tensor), None
        # A saved output would keep its own graph alive, so it is detached. A leaf has none, and may get other `.data`.
        return (tensor if tensor.is_leaf else tensor.detach()), version(tensor)

    def unpack(packed: Any) -> Tensor:
        if type(packed) is Position:
            return packed.values()
        saved, saved_version = packed
        if outer_unpack is not None:
            return outer_unpack(saved)
        # Hooks switch off autograd's check for tensors that have changed since they were saved, so it is made here.
        if version(saved) != saved_version:
            raise RuntimeError(f"{_MODIFIED}: a tensor of shape {tuple(saved.shape)}.")
        return saved

    vars(pack).update(is_recomputed=is_recomputed)  # for the calls inside this one
    return torch.autograd.graph.saved_tensors_hooks(never_traced(pack), never_traced(unpack))
