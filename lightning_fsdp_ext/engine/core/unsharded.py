"""What operators get in place of a weight while its module runs.

FSDP2 swaps a module's parameter for another object during the call. Here `module.weight` is always the same object, so
code that goes by its identity, such as a tie or an optimizer's state, works as under DDP. For the call, the parameter's
class becomes `UnshardedParameter`, which hands the gathered values to each operator that computes with them.

[Note: weights in the compute dtype]
Under mixed precision, a weight that autocast would cast anyway is gathered in the compute dtype, which halves its
traffic. The invariant is that such values serve only where they give DDP's numbers. For example, `F.linear(x, w)` under
autocast gets them. `w.norm()` in the same forward gets the sharded tensor, and so gathers the fp32 master values. With
`cast_all`, every operator gets the compute dtype.
"""

from collections.abc import Iterable
from contextlib import nullcontext
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ..comm.mesh import Mesh
from ..compat import guesses
from ..compat.guesses import CAST_VALUES, FLAG, ITSELF, TARGET, Takes
from ..compat.torch_private import (
    apply_function,
    in_backward,
    in_functorch_transform,
    never_traced,
    saved_by,
    saved_tensors_hooks_in_force,
    share_memory,
    tree_leaves,
    version,
    without_torch_function,
)
from ..guard.late_checks import refusal
from ..tensor.contents import user_attributes
from ..tensor.local_shards import (
    has_local_shard,
    is_weight,
    local_shard_differs,
    matching_shard,
    mesh_of,
    source_of,
    weight_name,
)
from ..tensor.owner import write_refused
from ..tensor.sharded import ShardedTensor, stand_in_for, stands_for
from .autograd import parameter_of_unsharded, unshard
from .backward import Reducer
from .budget import AutoBudget
from .compiled import MasterValues, in_graph
from .flat import Flat, Weights
from .param import Param
from .positions import Position, Saving, position_in_copies
from .promotion import Promoting, call_promoting
from .runtime import Runtime
from .unit import Unit

_NO_HOOKS = nullcontext()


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
        self.saving: Saving | None = None  # of the innermost call that has weights and records gradients
        self.made_in_call: list[Unsharded] = []  # further unsharded parameters of the innermost call
        self.copied_in_call: list[tuple[Tensor, Tensor]] = []  # master values for its graphs, each with its weight
        self.exposed: set[Param] = set()  # weights whose gathered memory the user's code could write to
        self.is_batch_new = False  # No unit has been needed since the batch began.

    def usable(self, weights: Weights) -> Weights:
        """The weights to gather for a call. Operators get the sharded tensor for the others, which is always right."""
        if not self.runtime.lifecycle.can_gather or in_functorch_transform():
            return {}
        if self.reducer.early_step:
            self.reducer.early_step.refuse_updated(param.bucket for param in weights)
        return {param: flat for param, flat in weights.items() if param.is_sharded}

    def need(self, unit: Unit) -> None:
        if self.is_batch_new and not in_backward():
            self.is_batch_new = False
            self.reducer.free_cleared_gradients()
        if self.budget:
            self.budget.in_forward()
        self.runtime.prefetcher.need(unit)


class Use:
    """One weight in one call. Without `values`, it serves a recompute that runs outside its module's call."""

    __slots__ = ("flat", "forward", "is_cast", "is_taken", "master", "param", "saving", "values")

    def __init__(
        self, forward: Forward, param: Param, flat: Flat, values: Tensor | None, saving: Saving | None
    ) -> None:
        self.forward = forward
        self.param = param
        self.flat = flat
        self.values = values
        self.saving = saving
        self.is_cast = flat.is_cast
        self.master = MasterValues(forward, param) if flat.is_cast else None  # for compiled code
        self.is_taken = False  # An operator has had `values` in the compute dtype.

    def autocast_would_cast(self) -> bool:
        """Whether autocast is on, with the very dtype in which the weight is gathered."""
        device = self.forward.device_type
        return torch.is_autocast_enabled(device) and torch.get_autocast_dtype(device) == self.flat.dtypes.compute

    def take(self, tensor: Tensor, is_cast_function: bool) -> Tensor:
        """What an operator gets for the parameter `tensor`. See [Note: weights in the compute dtype]."""
        values, forward = self.values, self.forward
        is_autocast = self.is_cast and is_cast_function and self.autocast_would_cast()
        if self.is_cast and not (is_autocast or forward.cast_all):
            self.hold_hooks()  # A later cast of the sharded tensor may come from the gathered buffer.
            return tensor
        if values is None:
            if not (in_backward() and forward.usable({self.param: self.flat})):
                return tensor
            forward.need(self.flat.unit)
            values = self._unshard_again()
        elif is_autocast:
            # Each use gets its own, or autograd would sum their gradients in the compute dtype, where DDP has fp32.
            if self.is_taken and values.requires_grad and torch.is_grad_enabled() and not in_functorch_transform():
                values = self._unshard_again()
            self.is_taken = True
        # The module may have switched to another stream since its unit was gathered.
        if forward.backend.is_on_side_stream():
            forward.backend.share(values)
        return values

    def note_result(self, result: Any) -> None:
        """An operator has had the values. If it returned a view or a pointer, a write or a save may follow."""
        if self.values is not None and _may_point_into(result, self.values):
            self.forward.exposed.add(self.param)
            self.hold_hooks()

    def hold_hooks(self) -> None:
        """See [Note: when the hooks are on]."""
        if self.saving:
            self.saving.hold()

    def forget_values(self) -> None:
        """The call has ended. The compiler leaves this object in a reference cycle, which must not hold the buffer.

        A buffer that lives on is a follower, which each update gathers again, until this rank's collector runs.
        """
        self.values = None
        self.master = None

    def follow_requires_grad(self, tensor: Tensor) -> None:
        if self.values is not None and self.values.requires_grad != tensor.requires_grad:
            self.values = self._unshard_again()
            self.is_taken = False

    def _unshard_again(self) -> Tensor:
        values = unshard(self.forward.reducer, {self.param: self.flat})[self.param]
        if self.values is not None:
            self.forward.made_in_call.append(Unsharded(self.param, self.flat, values))
        return values


class UnshardedParameter(ShardedTensor):
    """The class of a parameter while a call holds its unit."""

    _use: Use

    @classmethod
    @never_traced
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        kwargs = kwargs or {}
        if torch.compiler.is_dynamo_compiling():
            return in_graph(cls, func, args, kwargs)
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
        dtypes = self._use.flat.dtypes
        return dtypes.compute if self._use.forward.cast_all else dtypes.master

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
        return (
            in_graph(UnshardedParameter, Tensor.t, [self], {}) if torch.compiler.is_dynamo_compiling() else super().t()
        )

    @property
    def T(self) -> Tensor:  # type: ignore[override]
        return self.t() if len(self.shape) == 2 else super().T


def _on_parameter(func: Any, takes: Takes, args: Any, kwargs: dict[str, Any]) -> Any:
    """For a function that wants the parameter itself, and not its values."""
    with without_torch_function():
        result = func(*args, **kwargs)
        if args and type(args[0]) is UnshardedParameter:
            if takes is FLAG:
                args[0]._use.follow_requires_grad(args[0])
            elif type(result) is ShardedTensor:  # such as `weight.data`, whose cast may come from the gathered buffer
                args[0]._use.hold_hooks()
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
                if use.is_cast and use.forward.cast_all and type(value) is Tensor:
                    self._promotable.append(value)
            elif kind is list or kind is tuple:
                value = kind(self.replace(value))
            replaced.append(value)
        return replaced

    def run(self, func: Any, args: list[Any], kwargs: dict[str, Any]) -> Any:
        saving = self._uses[0].saving if self._uses else None
        with saving.hooks if saving else _NO_HOOKS:
            result = call_promoting(func, args, kwargs, self._promotable)
            if not self._is_cast_function:  # A product is new memory.
                for use in self._uses:
                    use.note_result(result)
        return result


def _may_point_into(result: Any, values: Tensor) -> bool:
    if isinstance(result, Tensor):
        return share_memory(result, values)
    if isinstance(result, (list, tuple)):
        return any(_may_point_into(item, values) for item in result)
    return not (result is None or isinstance(result, bool))


def refuse_write_later(mesh: Mesh, is_written: Tensor, name: str) -> None:
    mesh.checks.add(is_written, refusal(str(write_refused(name))))


# The user's own autograd. torch shows neither of these calls to a tensor subclass, so `compat/patches.py` does.


def parameter_behind(value: Any) -> Any:
    """For the `inputs` of a backward: the weight for which a plain tensor stands, or else that very value.

    To the user's code the two are one tensor, so its gradient includes every use of the weight.
    """
    if type(value) is not Tensor or value.grad_fn is None:
        return value
    tensor = parameter_of_unsharded(value.grad_fn, value.output_nr)
    if tensor is None:
        tensor = stands_for(value.grad_fn)
    return value if tensor is None else tensor


@never_traced
def apply_to_plain_weights(function: Any, *args: Any, **kwargs: Any) -> Any:
    """Apply an autograd.Function. It may hand its arguments to a kernel, so weights among them get real memory."""
    if not any(isinstance(value, ShardedTensor) for value in args) or in_functorch_transform():
        return apply_function(function, *args, **kwargs)
    copies: list[tuple[Tensor, Any]] = []  # each whole copy that is no unsharded parameter, with its weight
    with without_torch_function():
        may_recompute = guesses.may_recompute(function, args)
        plain = [_plain_argument(value, may_recompute, copies) for value in args]
        sources = [(values, source_of(weight, values.dtype)) for values, weight in copies if has_local_shard(weight)]
    if not copies:
        return apply_function(function, *plain, **kwargs)
    has_saved_tensor_hooks = saved_tensors_hooks_in_force()
    with mesh_of(copies[0][1]).phases.keeping(*sources):
        result = apply_function(function, *plain, **kwargs)
    for values, weight in copies:
        refuse_write_to_copy(values, weight)
    if not has_saved_tensor_hooks:
        _save_as_positions(result, sources)
    return result


def _plain_argument(value: Any, may_recompute: bool, copies: list[tuple[Tensor, Any]]) -> Any:
    if not isinstance(value, ShardedTensor):
        return value
    if may_recompute and value.requires_grad and value.is_leaf:
        return value  # A checkpoint only passes it on, and would hold the gathered values until backward.
    plain: Tensor = value
    if type(value) is UnshardedParameter:
        plain = value._use.take(value, False)
        value._use.note_result(plain)
        if value._use.is_cast and plain is not value:
            plain = plain.as_subclass(Promoting)
    if isinstance(plain, ShardedTensor):
        plain = stand_in_for(value)
        if plain is not value and is_weight(value):
            copies.append((plain, value))
    if plain is not value:
        vars(plain).update(user_attributes(value))
    return plain


def refuse_write_to_copy(values: Tensor, weight: Any) -> None:
    name = weight_name(weight)
    if not values.is_inference() and version(values):
        raise write_refused(name)
    if has_local_shard(weight):  # A write through `.data` or a pointer bumps no version.
        refuse_write_later(mesh_of(weight), local_shard_differs(weight, matching_shard(values, weight)), name)


def _save_as_positions(result: Any, sources: list[Any]) -> None:
    """Hook what the function has saved, after the fact. Hooks around the call would keep torch.func out of it."""
    nodes = {output.grad_fn for output in tree_leaves(result) if isinstance(output, Tensor)}
    functions = [node for node in nodes if isinstance(node, torch.autograd.function.FunctionCtx)]
    for saved in (each for node in functions for each in saved_by(node)):
        if not isinstance(saved.data, Tensor) or saved.unpack_hook is not None:
            continue
        if position := position_in_copies(saved.data, sources):
            saved.register_hooks(lambda _, position=position: position, Position.values)
