"""Gathered weights as autograd sees them: plain tensors that descend from their parameters.

Autograd saves such a weight as a position in its unit, so the unit can be resharded, and backward gathers it again when
it asks.
"""

from contextlib import AbstractContextManager, nullcontext
from typing import Any, NamedTuple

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
from ..tensor.local_shards import Copy, local_shard_differs
from ..tensor.owner import Owner
from ..tensor.sharded import ShardedTensor
from .backward import Reducer, will_accumulate
from .flat import FlatBuffer, Slot
from .sharded_bucket import ShardedBucket
from .unit import Unit, Weights

_MODIFIED = "One of the variables needed for gradient computation has been modified by an inplace operation"


class Binding(NamedTuple):
    """Where a weight is gathered, and where its gradient goes."""

    unit: Unit
    weights: Weights
    flat: FlatBuffer
    slot: Slot
    bucket: ShardedBucket
    owner: Owner
    counter: Tensor  # has the parameter's version, and is never `UnshardedParameter`
    is_low: bool  # gathered in autocast's dtype

    @property
    def dtype(self) -> torch.dtype:
        return self.weights.dtype

    def read(self) -> Tensor:
        """A tensor that starts where the weight does."""
        if not (residency := self.owner.residency()):
            raise RuntimeError(
                f"Backward needs {self.slot.name} as its forward saw it, but since then unshard() was called inside a "
                "training step, or another Trainer call began. Run that backward first."
            )
        self.owner.note_use()
        residency.need(self.unit)
        return alias(self.weights.buffer, (1,), (1,), self.slot.spec.offset)

    def differs_from_shard(self) -> Tensor:
        """Whether this rank's piece of the gathered weight was overwritten. The answer stays on the device."""
        spec, rank = self.slot.spec, self.bucket.mesh.shard_group.rank
        return local_shard_differs(self.slot.param, self.weights.buffer[spec.offset :][spec.span(rank)])


class _Gathered(torch.autograd.Function):
    """Makes the aliases of one call descend from their parameters."""

    apply: Any = classmethod(apply_function)

    @staticmethod
    def forward(ctx: Any, reducer: Reducer, bindings: list[Binding], *params: Tensor) -> tuple[Tensor, ...]:
        ctx.set_materialize_grads(False)
        ctx.function, ctx.reducer, ctx.bindings = _Gathered, reducer, bindings
        if not in_backward():  # the graph of a recompute is seldom run
            for binding in bindings:
                binding.bucket.promised += 1
        return tuple([alias(weights.buffer, *slot.geometry) for _, weights, _, slot, *_ in bindings])

    @staticmethod
    def backward(ctx: Any, *grads: Tensor | None) -> tuple[Tensor | None, ...]:
        reducer, bindings = ctx.reducer, ctx.bindings
        is_armed = reducer.takes_gradients
        passed: list[Tensor | None] = [None] * len(grads)
        taken: dict[ShardedBucket, list[tuple[Slot, Tensor]]] = {}
        for index, ((_, weights, _, slot, bucket, _, _, _), grad) in enumerate(zip(bindings, grads, strict=True)):
            if grad is None:
                continue
            # Where nobody else is to see a gradient, it goes to the reduce in the dtype that it has.
            if is_armed and slot.param.requires_grad and not gradient_hooks(slot.param) and will_accumulate(slot):
                taken.setdefault(bucket, []).append((slot, grad))
            else:
                passed[index] = grad.to(weights.shard.dtype)
                if not is_armed:
                    bucket.promised -= 1
        for bucket, values in taken.items():
            reducer.add(bucket, values)
        return None, None, *passed


def parameter_of_alias(node: Any, output: int) -> Tensor | None:
    """If the autograd node made aliases, the parameter behind one of them."""
    return node.bindings[output].slot.param if getattr(node, "function", None) is _Gathered else None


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
        if not INTERNAL.issuperset(vars(slot.param)):  # for compiled code and for kernels
            vars(weight).update(user_attributes(slot.param))
    return aliases


def saving(reducer: Reducer, bindings: list[Binding]) -> AbstractContextManager[Any]:
    """Saved-tensor hooks for one call. They hold addresses only, since they live as long as the graph."""
    if not bindings or not torch.is_grad_enabled():
        return nullcontext()
    outer, phases = saved_tensors_hooks_in_force(), reducer.mesh.phases
    recomputed = bool(outer) and (is_checkpoint_hook(outer[0]) or getattr(outer[0], "recomputed", False))
    counted = reducer.activations() if not (outer or in_backward()) else None
    found = {binding.slot: binding for binding in bindings}
    spans = [
        (buffer.data_ptr(), buffer.data_ptr() + buffer.nbytes, weights.dtype, flat)
        for weights, flat in {binding[1:3] for binding in bindings}
        if (buffer := weights.buffer) is not None
    ]

    def pack(tensor: Tensor) -> Any:
        try:
            address = 0 if isinstance(tensor, ShardedTensor) else tensor.data_ptr()
        except RuntimeError:  # sparse and wrapper tensors have none
            address = 0
        for start, end, dtype, flat in spans:
            if start <= address < end and tensor.dtype == dtype:
                slot = flat.slot_at(offset := int(tensor.storage_offset()))
                if slot in found:
                    return Position(tensor, offset - slot.spec.offset, found[slot], recomputed)
        if address and phases.keeps_any and (position := within(tensor, phases.kept(), recomputed)):
            return position
        if address and counted:
            counted.note(tensor)
        # Detached, or a saved output would keep its own graph alive. A leaf has none, and may get other `.data`.
        return (outer[0](tensor),) if outer else (tensor if tensor.is_leaf else tensor.detach(), version(tensor))

    def unpack(packed: Any) -> Tensor:
        if type(packed) is Position:
            return packed.values()
        if len(packed) == 1:
            return outer[1](packed[0])
        # Hooks switch off autograd's check for tensors that changed since they were saved, so it is made here.
        if version(packed[0]) != packed[1]:
            raise RuntimeError(f"{_MODIFIED}: a tensor of shape {tuple(packed[0].shape)}.")
        return packed[0]

    vars(pack).update(recomputed=recomputed)  # for the units inside this one
    return torch.autograd.graph.saved_tensors_hooks(never_traced(pack), never_traced(unpack))


class Position:
    """A saved tensor that lies within a weight, `offset` elements from its start."""

    __slots__ = ("_geometry", "_is_view", "_saved", "_source", "_version")

    def __init__(self, tensor: Tensor, offset: int, source: Binding | Copy, recomputed: bool) -> None:
        self._geometry, self._source = (tuple(tensor.shape), tensor.stride(), offset), source
        self._is_view, self._version = is_view(tensor), version(source.counter)
        self._saved = None if recomputed else source.owner.save(source.is_low)

    def values(self) -> Tensor:
        source, saved = self._source, self._saved
        if saved is None:  # a checkpoint takes the weight as it is now
            return alias(source.read(), *self._geometry)
        earlier = saved.values is not None and (source.is_low or (saved.is_rebound and self._is_view))
        if version(source.counter) != self._version and not (earlier and source.is_low):
            raise RuntimeError(
                f"{_MODIFIED}: {source.owner.label}. Run backward before the optimizer step that changes it."
            )
        return alias(saved.values.to(source.dtype) if earlier else source.read(), *self._geometry)  # type: ignore[union-attr]


def within(tensor: Tensor, kept: list[Any], recomputed: bool = False) -> Position | None:
    """Where the tensor lies, if that is in one of these copies of weights."""
    for values, copy in (each for each in kept if isinstance(each[1], Copy)):
        if share_memory(tensor, values) and tensor.dtype == values.dtype:
            offset = int(tensor.storage_offset()) - int(values.storage_offset())
            if 0 <= offset < values.numel() and not version(values):
                return Position(tensor, offset, copy, recomputed)
    return None
