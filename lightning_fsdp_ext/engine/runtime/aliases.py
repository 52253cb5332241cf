"""Gathered weights as autograd sees them: plain tensors that descend from their parameters.

Autograd saves such a weight as a position in its unit, so the unit can be resharded, and backward gathers it again when
it asks.
"""

from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ..params.flat import FlatBuffer, Slot
from ..params.sharded_bucket import ShardedBucket
from ..tensor.dispatch import Copy
from ..tensor.sharded import INTERNAL, ShardedTensor, origin_of, user_attributes, values_of
from ..torch_compat import (
    alias,
    apply_function,
    gradient_hooks,
    in_backward,
    is_view,
    never_traced,
    saved_tensors_hooks_in_force,
    share_memory,
    version,
    without_torch_function,
)
from ..units.unit import Unit, Weights
from .backward import Reducer, will_accumulate

_MODIFIED = "One of the variables needed for gradient computation has been modified by an inplace operation"


class Binding(NamedTuple):
    """Where a weight is gathered, and where its gradient goes."""

    unit: Unit
    weights: Weights
    flat: FlatBuffer
    slot: Slot
    bucket: ShardedBucket

    def differs_from_shard(self) -> bool:
        """Whether this rank's piece of the gathered weight was overwritten. It waits for the device."""
        cut, rank = self.slot.cut, self.bucket.mesh.shards.rank
        gathered = self.weights.buffer[cut.offset :][cut.span(rank)]
        master = self.weights.shard[cut.in_shard(rank)].to(gathered)
        return not torch.equal(gathered.view(torch.uint8), master.view(torch.uint8))


class _Gathered(torch.autograd.Function):
    """Makes the aliases of one call descend from their parameters."""

    apply = classmethod(apply_function)  # type: ignore[assignment]

    @staticmethod
    def forward(ctx: Any, reducer: Reducer, bindings: list[Binding], *params: Tensor) -> tuple[Tensor, ...]:
        ctx.set_materialize_grads(False)
        ctx.engine = reducer, bindings
        if not in_backward():  # the graph of a recompute is seldom run
            for binding in bindings:
                binding.bucket.promised += 1
        return tuple([alias(weights.buffer, *slot.geometry) for _, weights, _, slot, _ in bindings])

    @staticmethod
    def backward(ctx: Any, *grads: Tensor | None) -> tuple[Tensor | None, ...]:
        reducer, bindings = ctx.engine
        passed: list[Tensor | None] = [None] * len(grads)
        taken: dict[ShardedBucket, list[tuple[Slot, Tensor]]] = {}
        for index, ((_, weights, _, slot, bucket), grad) in enumerate(zip(bindings, grads, strict=True)):
            if grad is None:
                continue
            # Where nobody else is to see a gradient, it goes to the reduce in the dtype that it has.
            if (
                not reducer.released
                and slot.param.requires_grad
                and not gradient_hooks(slot.param)
                and will_accumulate(slot)
            ):
                taken.setdefault(bucket, []).append((slot, grad))
            else:
                passed[index] = grad.to(weights.shard.dtype)
        for bucket, values in taken.items():
            reducer.add(bucket, values)
        return None, None, *passed


def aliases_of(reducer: Reducer, bindings: list[Binding]) -> dict[Slot, Tensor]:
    if torch.is_inference_mode_enabled() or not torch.is_grad_enabled():  # the module may turn gradients on
        with torch.inference_mode(False), torch.enable_grad():
            return aliases_of(reducer, bindings)
    aliases, trainable = {}, []
    for binding in bindings:
        if binding.slot.param.requires_grad:
            trainable.append(binding)
        else:
            aliases[binding.slot] = alias(binding.weights.buffer, *binding.slot.geometry)
    if trainable:
        slots = [binding.slot for binding in trainable]
        aliases.update(zip(slots, _Gathered.apply(reducer, trainable, *[slot.param for slot in slots]), strict=True))
    for slot, weight in aliases.items():
        if not INTERNAL.issuperset(vars(slot.param)):
            vars(weight).update(user_attributes(slot.param))
    return aliases


def saving(reducer: Reducer, bindings: list[Binding]) -> AbstractContextManager[Any]:
    """Saved-tensor hooks for one call. They hold addresses only, since they live as long as the graph."""
    if not bindings or not torch.is_grad_enabled():
        return nullcontext()
    outer, phases = saved_tensors_hooks_in_force(), reducer.mesh.phases
    spans = [
        (buffer.data_ptr(), buffer.data_ptr() + buffer.nbytes, unit, weights, flat)
        for unit, weights, flat in {binding[:3] for binding in bindings}
        if (buffer := weights.buffer) is not None
    ]

    def pack(tensor: Tensor) -> Any:
        try:
            address = 0 if isinstance(tensor, ShardedTensor) else tensor.data_ptr()
        except RuntimeError:  # sparse and wrapper tensors have none
            address = 0
        for start, end, unit, weights, flat in spans:
            if start <= address < end and tensor.dtype == weights.dtype:
                slot = flat.slot_at(offset := int(tensor.storage_offset()))
                read = partial(_in_unit, reducer, unit, weights, slot.cut.offset)
                return Position(
                    tensor, slot.param, offset - slot.cut.offset, read, weights.dtype != weights.shard.dtype
                )
        if address and phases.keeps_any and (position := within(tensor, phases.kept())):
            return position
        # Detached, or a saved output would keep its own graph alive.
        return (outer[0](tensor),) if outer else (tensor.detach(), version(tensor))

    def unpack(packed: Any) -> Tensor:
        if isinstance(packed, Position):
            return packed.values()
        if len(packed) == 1:
            return outer[1](packed[0])
        # Hooks switch off autograd's check for tensors that changed since they were saved, so it is made here.
        if version(packed[0]) != packed[1]:
            raise RuntimeError(f"{_MODIFIED}: a tensor of shape {tuple(packed[0].shape)}.")
        return packed[0]

    return torch.autograd.graph.saved_tensors_hooks(never_traced(pack), never_traced(unpack))


class Position:
    """A saved tensor that lies within a weight, `offset` elements from its start. `read` gathers that again."""

    __slots__ = ("_geometry", "_is_copy", "_is_view", "_label", "_read", "_saved", "_version", "_weight")

    def __init__(self, tensor: Tensor, weight: Tensor, offset: int, read: Callable[[], Tensor], is_copy: bool) -> None:
        self._geometry = tensor.dtype, tuple(tensor.shape), tensor.stride(), offset
        self._weight, self._read, self._is_copy, self._is_view = weight, read, is_copy, is_view(tensor)
        with without_torch_function():
            self._version = version(weight)
        origin = origin_of(weight)
        self._label, self._saved = (origin.label, origin.save(is_copy)) if origin else ("a weight", None)

    def values(self) -> Tensor:
        (dtype, *geometry), saved = self._geometry, self._saved
        earlier = saved and saved.values is not None and (self._is_copy or (saved.is_rebound and self._is_view))
        with without_torch_function():
            if version(self._weight) != self._version and not (earlier and self._is_copy):
                raise RuntimeError(
                    f"{_MODIFIED}: {self._label}. Run backward before the optimizer step that changes it."
                )
        return alias(saved.values.to(dtype) if earlier else self._read(), *geometry)  # type: ignore[union-attr]


def within(tensor: Tensor, kept: list[Any]) -> Position | None:
    """Where the tensor lies, if that is in one of these copies of weights."""
    for copy in kept:
        if isinstance(copy, Copy) and share_memory(tensor, copy.values) and tensor.dtype == copy.values.dtype:
            offset = int(tensor.storage_offset()) - int(copy.values.storage_offset())
            if 0 <= offset < copy.values.numel() and not version(copy.values):
                return Position(tensor, copy.weight, offset, values_of(copy), tensor.dtype != copy.weight.dtype)
    return None


def _in_unit(reducer: Reducer, unit: Unit, weights: Weights, start: int) -> Tensor:
    reducer.residency.need(unit)
    return alias(weights.buffer, (1,), (1,), start)
