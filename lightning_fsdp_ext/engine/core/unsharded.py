"""What operators get in place of a weight.

`module.weight` is always the parameter itself, so whatever goes by its identity works. While a call holds its unit, the
parameter's class is `UnshardedParameter`, which hands an alias of the gathered weight to each operator that computes with it.
"""

import enum
import inspect
import re
from collections.abc import Callable
from functools import lru_cache
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional as F

from ..comm.mesh import Mesh
from ..compat.torch_private import (
    apply_function,
    break_graph,
    in_backward,
    in_functorch_transform,
    in_traced_function,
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
from ..tensor.local_shards import copy_of, has_local_shard, local_shard_differs, matching_shard, mesh_of
from ..tensor.sharded import ShardedTensor, owner_of, parameter_of_copy, plain_weight
from .autograd import Binding, Position, aliases_of, parameter_of_alias, within
from .backward import Reducer
from .budget import AutoBudget
from .flat import Slot
from .promoting import Promoting
from .unit import Unit, write_refused


class Forward:
    """What the hooked modules of one model share."""

    def __init__(self, reducer: Reducer, cast_all: bool, budget: AutoBudget | None) -> None:
        self.budget = budget
        self.cast_all = cast_all
        self.reducer = reducer
        self.device_type = reducer.mesh.device.type
        self.calls: list[tuple[object, Any]] = []  # each hooked module that is running, with its context
        self.again: list[tuple[Binding, Tensor]] = []  # the further aliases that were made in the innermost call
        self.exposed: set[Slot] = set()  # weights whose gathered memory the user's code could write to
        self.backend = reducer.mesh.backend
        self.may_free_gradients = False  # no unit was needed since the step began

    def usable(self, bindings: list[Binding]) -> list[Binding]:
        """Those to gather. Some parameters are whole already, and the other cases read the sharded tensor."""
        if self.reducer.residency.stale or in_functorch_transform():
            return []
        if self.reducer.early_step:
            self.reducer.early_step.refuse_updated(binding.bucket for binding in bindings)
        return [
            binding for binding in bindings if binding.owner.anchor and isinstance(binding.slot.param, ShardedTensor)
        ]

    def need(self, unit: Unit) -> None:
        if self.may_free_gradients and not in_backward():
            self.may_free_gradients = False
            self.reducer.free_cleared()
        if self.budget:
            self.budget.in_forward()
        self.reducer.residency.need(unit)


class Use:
    """One weight in one call. Without an alias it serves a recompute that runs outside its module's call."""

    __slots__ = ("alias", "binding", "forward", "is_low", "is_taken")

    def __init__(self, forward: Forward, binding: Binding, alias: Tensor | None) -> None:
        self.forward, self.binding, self.alias = forward, binding, alias
        self.is_low = binding.is_low
        self.is_taken = False

    def casts(self, is_cast_op: bool) -> bool:
        """Whether autocast would cast the weight to the very dtype in which it is gathered."""
        device, dtype = self.forward.device_type, self.binding.weights.dtype
        return is_cast_op and torch.is_autocast_enabled(device) and torch.get_autocast_dtype(device) == dtype

    def take(self, param: Tensor, casts: bool) -> Tensor:
        """A low alias serves only where it gives DDP's numbers, unless all weights are cast."""
        alias, forward = self.alias, self.forward
        if self.is_low and not ((casts := self.casts(casts)) or forward.cast_all):
            return param
        if alias is None:
            if not (in_backward() and forward.usable([self.binding])):
                return param
            forward.need(self.binding.unit)
            alias = self._another()
        elif self.is_low and casts:
            # Each use gets its own, or autograd would sum their gradients in the low dtype, where DDP has fp32.
            if self.is_taken and alias.requires_grad and torch.is_grad_enabled() and not in_functorch_transform():
                alias = self._another()
            self.is_taken = True
        if forward.backend.is_gpu:  # the module may have switched to another stream since its unit was gathered
            forward.backend.share(alias)
        return alias.as_subclass(Promoting) if self.is_low and not casts else alias

    def note_result(self, result: Any) -> None:
        """An operator has had the alias. If it returned a view or a pointer, a write may follow."""
        if self.alias is not None and _may_point_into(result, self.alias):
            self.forward.exposed.add(self.binding.slot)

    def follow(self, param: Tensor) -> None:
        """The parameter may have been frozen or thawed."""
        if self.alias is not None and self.alias.requires_grad != param.requires_grad:
            self.alias, self.is_taken = self._another(), False

    def _another(self) -> Tensor:
        alias = aliases_of(self.forward.reducer, [self.binding])[self.binding.slot]
        if self.alias is not None:
            self.forward.again.append((self.binding, alias))
        return alias


class _Takes(enum.Enum):
    ITSELF = enum.auto()  # it asks about the parameter, changes it, or makes a tensor that must follow it
    FLAG = enum.auto()  # likewise, and it may freeze or thaw it
    TARGET = enum.auto()  # it writes its first argument, and computes with the others
    VALUES = enum.auto()
    CAST = enum.auto()  # autocast gives it low values


_ITSELF = {"detach", "grad", "backward", "register_hook", "register_post_accumulate_grad_hook", "retain_grad"}
_ITSELF |= {"__hash__", "__len__", "__format__", "__delete__", "dim", "numel", "stride", "is_contiguous"}
_VALUES = {"T", "mT", "H", "mH", "real", "imag"}  # of the attributes
_CAST_FUNCTIONS = (
    *(F.linear, F.multi_head_attention_forward, torch.matmul, torch.mm, torch.addmm, Tensor.matmul, Tensor.__matmul__),
    *(F.conv1d, F.conv2d, F.conv3d, F.conv_transpose1d, F.conv_transpose2d, F.conv_transpose3d),
)
_IN_PLACE = re.compile(r"__setitem__|__i(add|sub|mul|div|truediv|floordiv|mod|pow|and|or|xor)__|.*[^_]_")


@lru_cache(1024)
def _takes(func: Callable[..., Any]) -> _Takes:
    name = getattr(func, "__name__", "").partition(".")[0]
    if name == "__get__":
        return _Takes.VALUES if getattr(func.__self__, "__name__", "") in _VALUES else _Takes.ITSELF  # type: ignore[attr-defined]
    if name in ("__set__", "requires_grad_"):
        return _Takes.FLAG
    if _IN_PLACE.fullmatch(name):
        return _Takes.TARGET
    return _Takes.ITSELF if name in _ITSELF else _Takes.CAST if func in _CAST_FUNCTIONS else _Takes.VALUES


class UnshardedParameter(ShardedTensor):
    _use: Use

    @classmethod
    @never_traced
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        if torch.compiler.is_compiling():
            return _in_graph(func, args, kwargs or {}, func in _CAST_FUNCTIONS)
        takes, kwargs = _takes(func), kwargs or {}
        with without_torch_function():
            if takes is _Takes.ITSELF or takes is _Takes.FLAG:
                result = func(*args, **kwargs)
                if takes is _Takes.FLAG and type(args[0]) is cls:
                    args[0]._use.follow(args[0])
                return result
            casts, kept = takes is _Takes.CAST, takes is _Takes.TARGET
            uses: list[Use] = []
            args = (*args[:kept], *[_stand_in(value, casts, uses) for value in args[kept:]])
            if kwargs and not kept:
                kwargs = {key: v if key == "out" else _stand_in(v, casts, uses) for key, v in kwargs.items()}
            others = len(types) > 1 and [kind for kind in types if kind not in (cls, Tensor)]
            is_plain = not others and Promoting not in map(type, (*args, *kwargs.values()))
            if is_plain:
                result = func(*args, **kwargs)
        if not is_plain:
            others = others or [Promoting]
            result = others[0].__torch_function__(func, tuple(others), args, kwargs)
        if not casts:
            for use in uses:
                use.note_result(result)
        return result

    @property
    def dtype(self) -> torch.dtype:  # type: ignore[override]
        use = self._use
        return use.binding.weights.dtype if use.forward.cast_all else use.binding.weights.shard.dtype

    @property
    def itemsize(self) -> int:  # type: ignore[override]
        return self.dtype.itemsize

    @property
    def nbytes(self) -> int:  # type: ignore[override]
        return self.numel() * self.itemsize

    def element_size(self) -> int:
        return self.itemsize

    def data_ptr(self) -> int:
        """It points at values of the dtype that the weight shows."""
        alias = self._shown_alias()
        return super().data_ptr() if alias is None else alias.data_ptr()

    def untyped_storage(self) -> Any:
        if (alias := self._shown_alias()) is None:
            return super().untyped_storage()
        start = int(alias.storage_offset()) * alias.itemsize
        return alias.untyped_storage()[start : start + alias.nbytes]

    def _shown_alias(self) -> Tensor | None:
        use = self._use
        if use.alias is None or use.alias.dtype != self.dtype:
            return None
        use.note_result(use.alias)
        return use.alias

    def size(self, dim: int | None = None) -> Any:
        return self.shape if dim is None else self.shape[dim]

    def t(self) -> Tensor:
        """In a graph, a transposed weight is taken to be on its way into a product."""
        return _in_graph(Tensor.t, [self], {}, True) if torch.compiler.is_compiling() else super().t()

    @property
    def T(self) -> Tensor:  # type: ignore[override]
        return self.t() if len(self.shape) == 2 else super().T

    def storage_offset(self) -> int:
        """Within its own storage, whatever memory it is lent."""
        return 0


def shown_to_compiler(param: UnshardedParameter) -> Tensor | None:
    """A compiled graph takes the alias for the parameter, unless that depends on the operator."""
    use = param._use
    if use.alias is None or (use.is_low and not use.forward.cast_all):
        return None
    return use.alias


def _in_graph(func: Any, args: Any, kwargs: dict[str, Any], is_cast_op: bool) -> Any:
    """What torch.compile traces of a low weight. Any use but autocast's breaks the graph, and runs as above."""
    # In a traced autograd.Function, the gradient of an argument that is not a plain tensor would be dropped.
    if in_traced_function():
        break_graph()

    def traced(value: Any) -> Any:
        if type(value) is not UnshardedParameter:
            return value
        if value._use.alias is None or not value._use.casts(is_cast_op):
            break_graph()
        return value._use.alias

    if not is_cast_op:
        break_graph()
    return func(*map(traced, args), **{key: traced(value) for key, value in kwargs.items()})


def _stand_in(value: Any, casts: bool, uses: list[Use]) -> Any:
    """The uses of the weights in `value` are added to `uses`."""
    kind = type(value)
    if kind is UnshardedParameter:
        uses.append(value._use)
        return value._use.take(value, casts)
    return kind(_stand_in(item, casts, uses) for item in value) if kind is list or kind is tuple else value


def _may_point_into(result: Any, alias: Tensor) -> bool:
    if isinstance(result, Tensor):
        return share_memory(result, alias)
    if isinstance(result, (list, tuple)):
        return any(_may_point_into(item, alias) for item in result)
    return not (result is None or isinstance(result, bool))


def refuse_write_later(mesh: Mesh, is_written: Tensor, name: str) -> None:
    mesh.checks.add(is_written, refusal(str(write_refused(name))))


def _may_recompute(function: Any, args: tuple[Any, ...]) -> bool:
    """Whether it may run a module again, and so would hold its gathered weights until backward for nothing.

    This is a guess that only saves memory. `parameter_behind` gives the same gradients if it is wrong.
    """
    code = getattr(inspect.unwrap(function.backward), "__code__", None)
    differentiates = code is not None and {"autograd", "grad"} <= set(code.co_names)
    return differentiates or any(callable(arg) and not isinstance(arg, type) for arg in args)


def parameter_behind(value: Any) -> Any:
    """For the `inputs` of a backward: the weight for which a plain tensor stands, or else that very value.

    To the user's code the two are one tensor, so its gradient includes every use of the weight.
    """
    if type(value) is not Tensor or (node := value.grad_fn) is None:
        return value
    param = parameter_of_alias(node, value.output_nr)
    if param is None:
        param = parameter_of_copy(node)
    return value if param is None else param


@never_traced
def apply_to_plain_weights(function: Any, *args: Any, **kwargs: Any) -> Any:
    """Apply an autograd.Function. It may hand its arguments to a kernel, so weights among them get real memory."""
    if not any(isinstance(value, ShardedTensor) for value in args) or in_functorch_transform():
        return apply_function(function, *args, **kwargs)
    with without_torch_function():
        plain, copies, recomputes = list(args), [], _may_recompute(function, args)
        for index, value in enumerate(args):
            if recomputes and isinstance(value, ShardedTensor) and value.requires_grad and value.is_leaf:
                continue
            if type(value) is UnshardedParameter:
                plain[index] = value._use.take(value, False)
                value._use.note_result(plain[index])
            if isinstance(plain[index], ShardedTensor):
                plain[index] = plain_weight(value)
                copies += [(plain[index], value)] if plain[index] is not value and owner_of(value) else []
            if plain[index] is not value:
                vars(plain[index]).update(user_attributes(value))
        dense = [(new, copy_of(old, new.dtype)) for new, old in copies if has_local_shard(old)]
    hooked = saved_tensors_hooks_in_force()
    if not copies:
        return apply_function(function, *plain, **kwargs)
    with mesh_of(copies[0][1]).phases.keeping(*dense):
        result = apply_function(function, *plain, **kwargs)
    for values, weight in copies:
        name = owner_of(weight).label  # type: ignore[union-attr]
        if not values.is_inference() and version(values):
            raise write_refused(name)
        if has_local_shard(weight):  # a write through `.data` or a pointer bumps no version
            refuse_write_later(mesh_of(weight), local_shard_differs(weight, matching_shard(values, weight)), name)
    # Hooks around the call would keep torch.func out of it.
    nodes = {output.grad_fn for output in tree_leaves(result) if isinstance(output, Tensor) and not hooked}
    for saved in (
        each for node in nodes if isinstance(node, torch.autograd.function.FunctionCtx) for each in saved_by(node)
    ):
        if isinstance(saved.data, Tensor) and saved.unpack_hook is None and (position := within(saved.data, dense)):
            saved.register_hooks(lambda _, position=position: position, Position.values)
    return result
