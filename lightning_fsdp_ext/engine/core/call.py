"""What the engine keeps while a hooked module runs: a `Call`, and a `Use` for each of its weights.

A step makes one `Use` for every weight of the model, so both classes do as little as they can until they are asked.
For example, a block of linear layers and norms never needs the general saved-tensor hooks, and never makes them.

[Note: weights in the compute dtype]
Under mixed precision, a weight that autocast would cast anyway is gathered in the compute dtype, which halves its
traffic. The invariant is that such values serve only where they give DDP's numbers. For example, `F.linear(x, w)` under
autocast gets them. `w.norm()` in the same forward gets the sharded tensor, and so gathers the fp32 master values. With
`cast_all`, every operator gets the compute dtype.
"""

import weakref
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor, is_grad_enabled

from ..compat.torch_private import (
    base_of,
    in_backward,
    in_functorch_transform,
    never_traced,
    saved_tensors_hooks_in_force,
    share_memory,
    version,
    without_torch_function,
)
from ..tensor.local_shards import source_of
from ..tensor.sharded import stand_in_for
from .autograd import Unsharding
from .backward import Reducer
from .budget import AutoBudget
from .flat import Flat, Weights
from .param import Param
from .positions import Hooks, Position, Saving, changed_since_saved, turn_on_for_node
from .runtime import Runtime
from .unit import Unit


class Unsharded(NamedTuple):
    param: Param
    flat: Flat
    values: Tensor


class Forward:
    """What all calls of one model's modules share."""

    def __init__(self, runtime: Runtime, reducer: Reducer, budget: AutoBudget | None) -> None:
        self.runtime = runtime
        self.reducer = reducer
        self.budget = budget
        self.backend = runtime.mesh.backend
        self.device_type = runtime.mesh.device.type
        self.cast_all = runtime.settings.cast_all
        self.calls: list[tuple[object, Any]] = []  # each hooked module that is running, with its context
        self.recording: Call | None = None  # the innermost call that has weights and records gradients
        self.layer_hooks = LayerHooks(self)
        self._unshardings: dict[tuple[Param, Flat], Unsharding] = {}
        self.exposed: set[Param] = set()  # weights whose gathered memory the user's code could write to
        self.is_batch_new = False  # No unit has been needed since the batch began.

    def usable(self, weights: Weights) -> Weights:
        """The weights to gather for a call. Operators get the sharded tensor for the others, which is always right.

        If that is all of them, the result is `weights` itself.
        """
        if not self.runtime.lifecycle.can_gather or in_functorch_transform():
            return {}
        if self.reducer.early_step:
            self.reducer.early_step.refuse_updated(param.bucket for param in weights)
        if Param.are_sharded(weights):
            return weights
        return {param: flat for param, flat in weights.items() if param.is_sharded}

    def need(self, unit: Unit) -> None:
        if self.is_batch_new and not in_backward():
            self.is_batch_new = False
            self.reducer.free_cleared_gradients()
        if self.budget:
            self.budget.in_forward()
        self.runtime.prefetcher.need(unit)

    def end_calls(self, remaining: int) -> None:
        """End the innermost calls, until that many are left."""
        while len(self.calls) > remaining:
            _, context = self.calls.pop()
            context.__exit__(None, None, None)

    def unshard(self, param: Param, flat: Flat) -> Tensor:
        """An unsharded parameter for one weight alone, whose unit must be gathered."""
        unsharding = self._unshardings.get((param, flat))
        if unsharding is None or not unsharding.is_up_to_date():
            unsharding = Unsharding({param: flat})
            self._unshardings[param, flat] = unsharding
        (values,) = unsharding.run(self.reducer)
        return values


class LayerHooks:
    """Saved-tensor hooks for one function of `layers.py` at a time. Graphs refer to them, so at rest they hold nothing.

    Those functions save no output that has a gradient, and no slice of a weight. So unlike the general hooks, these
    need not detach a tensor, or find its offset.
    """

    def __init__(self, forward: Forward) -> None:
        self.uses: Sequence[Use] = ()  # of the weights in the running function
        self.pair: Hooks = self.pack, self.unpack  # Each saved tensor holds these two, so they are bound only once.
        self._forward = weakref.ref(forward)

    @never_traced
    def pack(self, tensor: Tensor) -> Any:
        base = base_of(tensor)
        for use in self.uses:
            if base is use.values or tensor is use.values:
                return Position(tensor, 0, use.param.source_in(use.flat), False)
        return tensor, version(tensor)

    @never_traced
    def unpack(self, packed: Any) -> Tensor:
        if type(packed) is Position:
            if is_grad_enabled():
                self._before_second_order()
            return packed.values()
        tensor, saved_version = packed
        if version(tensor) != saved_version:
            raise changed_since_saved(tensor)
        return tensor

    def _before_second_order(self) -> None:
        forward = self._forward()
        if forward and forward.recording and (saving := forward.recording.saving()):
            turn_on_for_node(saving.hooks.pair)


class Call:
    """One call of a hooked module. A recompute that runs outside its module's call has one that never starts."""

    __slots__ = ("_enclosing", "_outer_hooks", "_saving", "copied", "forward", "made", "recorded")

    def __init__(self, forward: Forward) -> None:
        self.forward = forward
        self.made: list[Unsharded] = []  # unsharded parameters beyond the first of each weight
        self.copied: list[tuple[Tensor, Tensor]] = []  # master values for its graphs, each with its weight
        self.recorded: Weights | None = None  # its weights, while it runs and records gradients
        self._saving: Saving | None = None

    def start_recording(self, weights: Weights) -> None:
        """Autograd may save these weights from now on. `end` must follow."""
        forward = self.forward
        self.recorded = weights
        self._enclosing = forward.recording
        self._outer_hooks: Hooks | None = saved_tensors_hooks_in_force()
        forward.recording = self
        # See [Note: when the hooks are on].
        if self._outer_hooks or (forward.reducer.activations_to_count() and not in_backward()):
            self.hold_hooks()

    def end(self) -> None:
        """The compiler may leave this object in a reference cycle, so it lets go of all gathered memory."""
        self.made.clear()
        self.copied.clear()
        if self.recorded is None:
            return
        self.forward.recording = self._enclosing
        self.recorded = None
        self._enclosing = None
        self._outer_hooks = None
        if self._saving:
            self._saving.end()
            self._saving = None

    def saving(self) -> Saving | None:
        """Its part in the general saved-tensor hooks, which is made when it is first asked for."""
        if self._saving is None and self.recorded is not None:
            enclosing = self._enclosing.saving() if self._enclosing else None
            self._saving = Saving(self.forward.reducer, self.recorded, enclosing, self._outer_hooks)
        return self._saving

    def hold_hooks(self) -> None:
        """See [Note: when the hooks are on]."""
        if saving := self.saving():
            saving.hold()


class Use:
    """One weight in one call. Without `values`, it serves a recompute that runs outside its module's call."""

    # With a `__dict__`, the compiler would hold on to its values until the collector runs.
    __slots__ = ("call", "flat", "is_taken", "param", "values")

    def __init__(self, call: Call, param: Param, flat: Flat, values: Tensor | None) -> None:
        self.call = call
        self.param = param
        self.flat = flat
        self.values = values
        self.is_taken = False  # An operator has had `values` in the compute dtype.

    def autocast_would_cast(self) -> bool:
        """Whether autocast is on, with the very dtype in which the weight is gathered."""
        device = self.call.forward.device_type
        return torch.is_autocast_enabled(device) and torch.get_autocast_dtype(device) == self.flat.dtypes.compute

    def take(self, tensor: Tensor, is_cast_function: bool) -> Tensor:
        """What an operator gets for the parameter `tensor`. See [Note: weights in the compute dtype]."""
        values, forward, is_cast = self.values, self.call.forward, self.flat.is_cast
        is_autocast = is_cast and is_cast_function and self.autocast_would_cast()
        if is_cast and not (is_autocast or forward.cast_all):
            self.call.hold_hooks()  # A later cast of the sharded tensor may come from the gathered buffer.
            return tensor
        if values is None:
            if not (in_backward() and forward.usable({self.param: self.flat})):
                return tensor
            forward.need(self.flat.unit)
            values = self._unshard_again()
        elif is_autocast:
            # Each use gets its own, or autograd would sum their gradients in the compute dtype, where DDP has fp32.
            if self.is_taken and values.requires_grad and is_grad_enabled() and not in_functorch_transform():
                values = self._unshard_again()
            self.is_taken = True
        # The module may have switched to another stream since its unit was gathered.
        if forward.backend.is_on_side_stream():
            forward.backend.share(values)
        return values

    def note_result(self, result: Any) -> None:
        """An operator has had the values. If it returned a view or a pointer, a write or a save may follow."""
        if self.values is not None and _may_point_into(result, self.values):
            self.call.forward.exposed.add(self.param)
            self.call.hold_hooks()

    def follow_requires_grad(self, tensor: Tensor) -> None:
        if self.values is not None and self.values.requires_grad != tensor.requires_grad:
            self.values = self._unshard_again()
            self.is_taken = False

    def _unshard_again(self) -> Tensor:
        values = self.call.forward.unshard(self.param, self.flat)
        if self.values is not None:
            self.call.made.append(Unsharded(self.param, self.flat, values))
        return values

    # The inputs of compiled graphs. See `compiled.py`.

    @never_traced
    def __getitem__(self, product: int) -> Tensor:
        """The values for one product. The number only tells a graph's inputs apart, since each read gives new ones."""
        values: Any = self.values
        if self.is_taken and values.requires_grad:
            values = self._unshard_again()
        self.is_taken = True
        return values

    @property
    @never_traced
    def master(self) -> Tensor:
        """The weight's values in the master dtype, gathered once for the call."""
        copies = self.param.master_copies
        if self not in copies:
            weight: Any = self.param.tensor
            with without_torch_function(), torch.inference_mode(False), torch.enable_grad():
                copy = stand_in_for(weight)
                source = source_of(weight, copy.dtype)
            self.call.forward.runtime.mesh.phases.keep((copy, source))  # so that autograd saves only a position
            self.call.copied.append((copy, weight))
            copies[self] = copy
        return copies[self]

    def forget_values(self) -> None:
        """The call has ended. The compiler leaves this object in a reference cycle, which must not hold the buffer.

        A buffer that lives on is a follower, which each update gathers again, until this rank's collector runs.
        """
        self.values = None
        self.param.master_copies.pop(self, None)


def _may_point_into(result: Any, values: Tensor) -> bool:
    if isinstance(result, Tensor):
        return share_memory(result, values)
    if isinstance(result, (list, tuple)):
        return any(_may_point_into(item, values) for item in result)
    return not (result is None or isinstance(result, bool))
