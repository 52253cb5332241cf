"""Makes autograd save a weight as a position, and not as memory.

Autograd saves weights for backward, which would keep every gathered buffer alive. So saved-tensor hooks replace any
tensor that lies within a weight by its `Position`. The unit can then be resharded, and is gathered again when backward
unpacks that position. For example, `F.linear` saves `weight.t()`. We keep its shape, strides and offset, and backward
gets the same view of a new buffer. So backward needs no hooks on a module's outputs, and a unit whose weights it never
reads is never gathered.

[Note: when the hooks are on]
The hooks run Python for every tensor that is saved, and most of those are activations. The invariant is only that they
are on wherever autograd can meet gathered values. As a rule that is inside one operator that takes a weight, so they
are on for that operator alone. Where the values go further, the call *holds* the hooks, which then stay on to its end:

- an operator returns a view of the weight, as `weight.t()` does, or an autograd.Function is given the weight;
- compiled code may run, which takes the values without an operator of ours;
- the call runs under other hooks, such as a checkpoint's, whose recompute must save the same tensors as its forward;
- the hooks count the activations, since no allocator does.

The functions of `layers.py` turn on `LayerHooks` instead, which do less, unless some hooks are on already.

A backward with `create_graph=True` inside the call saves the weights that it unpacks, so that turns the hooks on too.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

from torch import Tensor, is_grad_enabled

from ..compat.torch_private import (
    alias,
    in_backward,
    is_checkpoint_hook,
    is_view,
    never_traced,
    pop_saved_tensors_hooks,
    push_saved_tensors_hooks,
    saved_tensors_hooks_in_force,
    share_memory,
    version,
)
from ..errors import modified_in_place
from ..state import Phases
from ..tensor.local_shards import WeightSource
from ..tensor.sharded import ShardedTensor
from .activations import SavedActivations
from .backward import Reducer
from .flat import Flat, Weights

Hooks = tuple[Callable[[Tensor], Any], Callable[[Any], Tensor]]  # pack and unpack


class Position:
    """A saved tensor that lies within a weight, `offset` elements from its start."""

    __slots__ = ("_is_view", "_offset", "_saved", "_shape", "_source", "_strides", "_version")

    def __init__(self, tensor: Tensor, offset: int, source: WeightSource, is_recomputed: bool) -> None:
        self._shape = tuple(tensor.shape)
        self._strides = tensor.stride()
        self._offset = offset
        self._source = source
        self._is_view = is_view(tensor)
        self._version = version(source.counter)
        self._saved = None if is_recomputed else source.owner.note_saved(source.is_cast)

    def values(self) -> Tensor:
        """What autograd would have found under DDP, also if the weight has been written since."""
        source, saved = self._source, self._saved
        # A checkpoint has no `saved`, and takes the weight as it is now.
        if saved is not None:
            # The graph would hold autocast's copy, from before a write.
            if saved.values is not None and source.is_cast:
                return self._within(saved.values)
            if version(source.counter) != self._version:
                raise modified_in_place(f"{source.owner.name}. Run backward before the optimizer step that changes it.")
            if saved.values is not None and saved.is_rebound and self._is_view:  # A view does not follow `p.data = t`.
                return self._within(saved.values)
        return alias(source.read(), self._shape, self._strides, source.offset + self._offset)

    def _within(self, weight: Tensor) -> Tensor:
        return alias(weight.to(self._source.dtype), self._shape, self._strides, self._offset)


def position_in_copies(tensor: Tensor, kept: list[Any], is_recomputed: bool = False) -> Position | None:
    """Where the tensor lies, if that is in one of the whole copies of weights that `Phases` keeps."""
    for values, source in kept:
        if isinstance(source, WeightSource) and share_memory(tensor, values) and tensor.dtype == values.dtype:
            offset = int(tensor.storage_offset()) - int(values.storage_offset())
            if 0 <= offset < values.numel() and not version(values):
                return Position(tensor, offset, source, is_recomputed)
    return None


class _Buffer(NamedTuple):
    """A gathered buffer that a running call uses. It has addresses and no tensor, since graphs refer to the hooks."""

    start: int
    end: int
    flat: Flat
    weights: Weights  # of that call


class PositionHooks:
    """One pair of hooks for a call and the calls inside it, so that a saved tensor passes through Python once.

    As a context manager, it turns them on for one operator.
    """

    def __init__(self, outer: Hooks | None, phases: Phases, activations: SavedActivations | None) -> None:
        self.outer = outer  # the user's hooks, which get all the tensors that are no weights
        self.buffers: list[_Buffer] = []  # those of the innermost call first
        self.holders = 0  # the running calls that hold the hooks
        self.pair = _make_hooks(self.buffers, outer, phases, activations)

    def __enter__(self) -> None:
        # Otherwise they are on already, or the user has turned on hooks since, which then come first, as under DDP.
        if saved_tensors_hooks_in_force() == self.outer:
            push_saved_tensors_hooks(*self.pair)

    def __exit__(self, *error: object) -> None:
        if not self.holders and saved_tensors_hooks_in_force() == self.pair:
            pop_saved_tensors_hooks()

    def hold(self) -> None:
        """Turn them on until `release`. They go below any hooks that the user has turned on since, to outlast those."""
        self.holders += 1
        if self.holders > 1:
            return
        later: list[Hooks] = []
        while (innermost := saved_tensors_hooks_in_force()) not in (None, self.outer, self.pair):
            later.append(innermost)
            pop_saved_tensors_hooks()
        if innermost != self.pair:
            push_saved_tensors_hooks(*self.pair)
        for hooks in reversed(later):
            push_saved_tensors_hooks(*hooks)

    def release(self) -> None:
        """After a KeyboardInterrupt a call ends late. The hooks around it have then popped ours in place of their own.

        So this pops whichever hooks are in force.
        """
        self.holders -= 1
        if not self.holders and saved_tensors_hooks_in_force():
            pop_saved_tensors_hooks()


class Saving:
    """One call's part in the hooks. `end` must follow."""

    __slots__ = ("_buffer_count", "_holds", "hooks")

    def __init__(self, reducer: Reducer, weights: Weights, enclosing: "Saving | None", in_force: Hooks | None) -> None:
        """`in_force` are the hooks under which the call began."""
        if enclosing and in_force in (enclosing.hooks.outer, enclosing.hooks.pair):
            self.hooks: PositionHooks = enclosing.hooks
        else:
            activations = None if in_force or in_backward() else reducer.activations_to_count()
            self.hooks = PositionHooks(in_force, reducer.mesh.phases, activations)
        buffers = []
        for flat in set(weights.values()):
            if flat.buffer is not None:
                start = flat.buffer.data_ptr()
                buffers.append(_Buffer(start, start + flat.buffer.nbytes, flat, weights))
        self.hooks.buffers[:0] = buffers
        self._buffer_count = len(buffers)
        self._holds = False

    def hold(self) -> None:
        """Keep the hooks on until the call ends."""
        if not self._holds:
            self._holds = True
            self.hooks.hold()

    def end(self) -> None:
        del self.hooks.buffers[: self._buffer_count]
        if self._holds:
            self.hooks.release()


def turn_on_for_node(hooks: Hooks) -> None:
    """A node that unpacks a weight under `create_graph=True` saves it again."""
    if in_backward() and not saved_tensors_hooks_in_force():
        # Autograd turns them off again, since it restores the thread's state after each node.
        push_saved_tensors_hooks(*hooks)


def changed_since_saved(tensor: Tensor) -> RuntimeError:
    """Hooks switch off autograd's check for tensors that have changed since they were saved, so they make it."""
    return modified_in_place(f"a tensor of shape {tuple(tensor.shape)}.")


def _make_hooks(
    buffers: list[_Buffer], outer: Hooks | None, phases: Phases, activations: SavedActivations | None
) -> Hooks:
    outer_pack, outer_unpack = outer or (None, None)
    is_recomputed = is_checkpoint_hook(outer_pack) or getattr(outer_pack, "is_recomputed", False)

    def pack(tensor: Tensor) -> Any:
        try:
            is_sharded = type(tensor) is not Tensor and isinstance(tensor, ShardedTensor)
            address = 0 if is_sharded else tensor.data_ptr()
        except RuntimeError:  # A sparse tensor, or another library's wrapper, has no memory of its own.
            address = 0
        for start, end, flat, weights in buffers:
            if start <= address < end and tensor.dtype is flat.dtypes.compute:
                offset = (address - start) // flat.compute_itemsize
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
            if buffers and is_grad_enabled():
                turn_on_for_node(_make_hooks(buffers, outer, phases, activations))
            return packed.values()
        saved, saved_version = packed
        if outer_unpack is not None:
            return outer_unpack(saved)
        if version(saved) != saved_version:
            raise changed_since_saved(saved)
        return saved

    vars(pack).update(is_recomputed=is_recomputed)  # for another model's calls inside this one
    return never_traced(pack), never_traced(unpack)
