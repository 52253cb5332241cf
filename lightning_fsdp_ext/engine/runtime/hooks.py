"""Ties units to forward: while a hooked module runs, aliases of the gathered weights shadow its parameters."""

import weakref
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint

from ..params.flat import Slot
from ..state import FORWARD
from ..tensor.sharded import ShardedTensor
from ..torch_compat import (
    in_backward,
    in_functorch_transform,
    never_compiled,
    own_parameters,
    refresh_rnn_weights,
    share_memory,
    version,
)
from ..units.unit import Unit, write_refused
from .aliases import Binding, aliases_of, saving
from .backward import Reducer
from .promoting import Promoting

Use = tuple[Binding, Tensor]


class Forward:
    """What the hooked modules of one model share."""

    def __init__(self, reducer: Reducer, cast_all: bool) -> None:
        self.cast_all = cast_all
        self.reducer = reducer
        self.calls: list[tuple[HookedModule, AbstractContextManager[None]]] = []
        self.again: list[Use] = []  # the further aliases that were made in the innermost call
        self.may_free_gradients = False  # no unit was needed since the step began

    def usable(self, bindings: list[Binding]) -> list[Binding]:
        """Those to gather. Summoned parameters are whole already, and the other cases read the sharded tensor."""
        if self.reducer.residency.stale or in_functorch_transform():
            return []
        if self.reducer.early_step:
            self.reducer.early_step.refuse_updated(binding.bucket for binding in bindings)
        return [binding for binding in bindings if type(binding.slot.param) is ShardedTensor]

    def need(self, unit: Unit) -> None:
        if self.may_free_gradients and not in_backward():
            self.may_free_gradients = False
            self.reducer.free_cleared()
        self.reducer.residency.need(unit)


class Parameters(dict[str, Any]):
    """A module's `_parameters`, which decides at each attribute access what a sharded weight looks like.

    A weight that is gathered in autocast's dtype shows only where autocast would have made that very cast, unless all
    are cast. And a checkpoint that began inside a hooked module recomputes outside it, so there a weight is gathered
    when it is asked for.
    """

    def __init__(self, params: dict[str, Any], forward: Forward, bindings: dict[str, Binding], cast: set[str]) -> None:
        """`cast` names the weights that autocast casts as the module uses them."""
        super().__init__(params)
        self.bindings = bindings
        self.shadows: dict[str, Tensor] = {}
        self._forward = forward
        self._cast = cast

    def __getitem__(self, name: str) -> Any:
        shadow = self.shadows.get(name)
        if shadow is not None:
            if name in self._cast and _is_autocast_to(shadow.dtype, shadow.device.type):
                return shadow if torch.compiler.is_compiling() else self._once(name, shadow)
            if self._forward.cast_all:
                return shadow if torch.compiler.is_compiling() else shadow.as_subclass(Promoting)
        param = dict.__getitem__(self, name)
        if torch.compiler.is_compiling() or not (in_backward() and torch.is_grad_enabled()):
            return param
        binding = self.bindings.get(name)
        if binding is None or binding.slot.param is not param or not self._forward.usable([binding]):
            return param
        dtype = binding.weights.dtype
        plain = dtype == param.dtype or (name in self._cast and _is_autocast_to(dtype, param.device.type))
        if not (plain or self._forward.cast_all):
            return param
        self._forward.need(binding.unit)
        weight = aliases_of(self._forward.reducer, [binding])[binding.slot]
        return weight if plain else weight.as_subclass(Promoting)

    def _once(self, name: str, shadow: Tensor) -> Tensor:
        """Each use gets its own alias, or autograd would sum their gradients in the low dtype, where DDP has fp32."""
        if not (vars(shadow).get("_used") and shadow.requires_grad and torch.is_grad_enabled()):
            shadow._used = True  # type: ignore[attr-defined]
            return shadow
        binding = self.bindings[name]
        another = aliases_of(self._forward.reducer, [binding])[binding.slot]
        self._forward.again.append((binding, another))
        return another

    def __reduce__(self) -> Any:
        return dict, (), None, None, iter(self.items())


class HookedModule:
    """A module whose call needs weights. It refers to modules weakly, so a deleted model is freed at once."""

    def __init__(self, forward: Forward, modules: list[nn.Module]) -> None:
        self.forward = forward
        self._names = [
            (weakref.ref(module), name, binding)
            for module in modules
            if isinstance(own_parameters(module), Parameters)
            for name, binding in own_parameters(module).bindings.items()
        ]
        self._bindings = list(dict.fromkeys(binding for _, _, binding in self._names))
        self._rnns = [weakref.ref(module) for module in modules if isinstance(module, nn.RNNBase)]
        self._compared: set[tuple[bool, bool]] = set()

    @contextmanager
    def running(self) -> Iterator[None]:
        forward = self.forward
        bindings = forward.usable(self._bindings)
        units = dict.fromkeys(binding.unit for binding in bindings)
        shadowed: list[tuple[dict[str, Any], str, Tensor | None]] = []
        for unit in units:
            unit.running += 1
        outside, forward.again = forward.again, []
        try:
            with forward.reducer.mesh.phases.begin(FORWARD):
                for unit in units:
                    forward.need(unit)
                aliases = aliases_of(forward.reducer, bindings)
                self._shadow(aliases, shadowed)
                with saving(forward.reducer, bindings):
                    yield
            self._refuse_writes(bindings, aliases, forward.again)
        finally:
            forward.again = outside
            for unit in units:
                unit.running -= 1
            for shadows, name, outer in shadowed:
                if outer is None:
                    shadows.pop(name, None)
                else:
                    shadows[name] = outer
            for reference in self._rnns:  # their own list of weights would keep the gathered buffer alive
                if rnn := reference():
                    refresh_rnn_weights(rnn)

    def _shadow(self, aliases: dict[Slot, Tensor], shadowed: list[tuple[dict[str, Any], str, Tensor | None]]) -> None:
        for reference, name, (_, weights, _, slot, _) in self._names:
            module = reference()
            # The user may have put another tensor there, as torch.func.functional_call does.
            if module is not None and slot in aliases and own_parameters(module).get(name) is slot.param:
                exact = weights.dtype == weights.shard.dtype
                shadows = vars(module) if exact else own_parameters(module).shadows
                shadowed.append((shadows, name, shadows.get(name)))
                shadows[name] = aliases[slot]

    def _refuse_writes(self, bindings: list[Binding], aliases: dict[Slot, Tensor], again: list[Use]) -> None:
        # A write through .data bumps no version. Comparing waits for the device, so only a mode's first call does it.
        module = self._names[0][0]() if bindings else None
        mode = module is not None and module.training, torch.is_grad_enabled()
        compare = mode not in self._compared
        for binding, alias in [(binding, aliases[binding.slot]) for binding in bindings] + again:
            rebound = not share_memory(alias, binding.weights.buffer)
            thawed = alias.is_leaf and alias.requires_grad
            if version(alias) or rebound or thawed or (compare and binding.differs_from_shard()):
                binding.unit.reshard(binding.weights)
                raise write_refused(binding.slot.name)
        if bindings:
            self._compared.add(mode)


class Inert:
    """A callable that does nothing. A copy of a sharded module is an ordinary one, so hooks are copied as this."""

    def __call__(self, *args: Any) -> None:
        pass

    def __reduce__(self) -> Any:
        return Inert, ()


class Enter(Inert):
    def __init__(self, hooked: HookedModule, model: object) -> None:
        self.hooked = hooked
        self._model = model  # the module keeps its engine alive

    @never_compiled
    def __call__(self, *args: Any) -> None:
        call = self.hooked.running()
        call.__enter__()
        self.hooked.forward.calls.append((self.hooked, call))


class Leave(Enter):
    @never_compiled
    def __call__(self, *args: Any) -> None:
        calls = self.hooked.forward.calls
        if calls and calls[-1][0] is self.hooked:  # torch also calls this hook when entering failed
            calls.pop()[1].__exit__(None, None, None)


class Checkpointed:
    """A module's forward under activation checkpointing, set on the instance so that no name changes."""

    def __init__(self, module: nn.Module, hooked: HookedModule, device: torch.device) -> None:
        self._module = weakref.ref(module)
        with torch.inference_mode(False):
            self._marker = torch.empty(0, device=device)
        self._hooked = hooked
        self.replaced = vars(module).get("forward")

    @property
    def __wrapped__(self) -> Callable[..., Any]:
        """The original forward, which is also what `inspect.signature` reports."""
        module = self._module()
        return self.replaced or type(module).forward.__get__(module)  # type: ignore[union-attr]

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        def run(marker: Tensor, *args: Any) -> Any:
            with self._hooked.running():
                return self.__wrapped__(*args, **kwargs)

        if not torch.is_grad_enabled():
            return self.__wrapped__(*args, **kwargs)
        # torch restores the random state of the devices of its positional tensors, and a call may have none.
        return checkpoint(run, self._marker, *args, use_reentrant=False)

    def __reduce__(self) -> Any:
        return (getattr, (self._module(), "forward")) if self.replaced is None else (next, (iter([self.replaced]),))


def _is_autocast_to(dtype: torch.dtype, device_type: str) -> bool:
    return torch.is_autocast_enabled(device_type) and torch.get_autocast_dtype(device_type) == dtype
