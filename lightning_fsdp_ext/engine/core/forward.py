"""Ties units to forward: while a hooked module runs, its weights are gathered and its parameters are `UnshardedParameter`."""

import sys
import weakref
from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint

from ..compat.torch_private import (
    in_backward,
    never_compiled,
    own_parameters,
    set_data,
    share_memory,
    version,
    without_dispatch,
    without_torch_function,
    wrapper_tensor,
)
from ..state import FORWARD
from ..tensor.sharded import ShardedTensor
from .autograd import Binding, aliases_of, saving
from .flat import Slot
from .snapshot import Snapshot
from .unit import Unit, write_refused
from .unsharded import Forward, UnshardedParameter, Use, refuse_write_later

# torch's fused inference kernels are chosen only for weights that override no function.
_FUSED = {nn.MultiheadAttention.forward, nn.TransformerEncoderLayer.forward}
_STOCK: dict[Any, tuple[Any, bool]] = {
    **{kind.forward: (kind.forward.__code__, True) for kind in (nn.Linear, nn.Conv1d, nn.Conv2d, nn.Conv3d)},
    **{kind.forward: (kind.forward.__code__, False) for kind in (nn.LayerNorm, nn.RMSNorm, nn.GroupNorm, nn.Embedding)},
}


class Parameters(dict[str, Any]):
    """A module's `_parameters`. A checkpoint that began inside a hooked module recomputes outside it, and asks here."""

    def __init__(self, module: nn.Module, forward: Forward, bindings: dict[str, Binding]) -> None:
        super().__init__(own_parameters(module))
        self.bindings = bindings
        self.forward = forward
        self._code, self._casts = _STOCK.get(type(module).forward, (None, False))

    def __getitem__(self, name: str) -> Any:
        param = dict.__getitem__(self, name)
        if torch.compiler.is_compiling():
            return param
        if type(param) is UnshardedParameter:
            # Only a short cut: a stock layer's operator would get the same, ten microseconds later.
            is_stock = self._code and (caller := sys._getframe(1).f_back) and caller.f_code is self._code
            return param._use.take(param, self._casts) if is_stock else param
        if type(param) is ShardedTensor and in_backward():
            binding = self.bindings.get(name)
            if binding and binding.slot.param is param and torch.is_grad_enabled():
                _enter(param, Use(self.forward, binding, None))
                self.forward.reducer.mesh.phases.after_backward(partial(_leave, param, None))
        return param

    @never_compiled
    def __setitem__(self, name: str, value: Any) -> None:
        """Compiled code, as in `functional_call`, puts back the alias that it took for the parameter."""
        param = self.bindings[name].slot.param if name in self.bindings else None
        is_alias = type(param) is UnshardedParameter and value is not None and value is param._use.alias
        super().__setitem__(name, param if is_alias else value)

    def __reduce__(self) -> Any:
        return dict, (), None, None, iter(self.items())


def _enter(param: Any, use: Use | None) -> None:
    param._use, param.__class__ = use, UnshardedParameter if use else ShardedTensor


def _leave(param: Any, outer: Use | None) -> None:
    if type(param) is UnshardedParameter:
        _enter(param, outer)


class HookedModule:
    """A module whose call needs weights. It refers to modules weakly, so a deleted model is freed at once."""

    def __init__(self, forward: Forward, modules: list[nn.Module]) -> None:
        self.forward = forward
        tables = {module: table for module in modules if isinstance(table := own_parameters(module), Parameters)}
        tables = {module: table for module, table in tables.items() if table.forward is forward}  # and no other model's
        self._bindings = list(dict.fromkeys(b for table in tables.values() for b in table.bindings.values()))
        self._first = weakref.ref(modules[0]) if modules else lambda: None
        self._fused = [weakref.ref(m) for m in modules if type(m).forward in _FUSED and _is_batch_first(m)]
        # A module of the user's may hand its own weight straight to C++, so for the call that gets real memory.
        self._hollow = {
            binding.slot: _without_memory(binding.slot.param)
            for module, table in tables.items()
            for binding in table.bindings.values()
            if not type(module).forward.__module__.startswith("torch.")
            and binding.weights.dtype == binding.weights.shard.dtype
        }
        self._compared: set[tuple[bool, bool]] = set()

    @contextmanager
    def running(self) -> Iterator[None]:
        forward = self.forward
        bindings = forward.usable(self._bindings)
        units = dict.fromkeys(binding.unit for binding in bindings)
        if bindings:
            forward.reducer.mesh.schedule.threads.admit(bindings[0].slot.name)
        for unit in units:
            unit.running += 1
        outside, forward.again = forward.again, []
        entered: list[tuple[Tensor, Use | None]] = []
        lent: list[Slot] = []
        try:
            with forward.reducer.mesh.phases.begin(FORWARD):
                for unit in units:
                    forward.need(unit)
                aliases = self._aliases(bindings, list(units))
                for binding in self._overriding(bindings) if self._fused else bindings:
                    slot, param = binding.slot, binding.slot.param
                    entered.append((param, outer := param._use if type(param) is UnshardedParameter else None))
                    if slot in self._hollow and not (outer and outer.alias is not None):
                        lent.append(slot)
                    _enter(param, Use(forward, binding, aliases[slot]))
                _set_memory(lent, aliases)
                with saving(forward.reducer, bindings):
                    yield
            self._refuse_writes(bindings, aliases, forward.again)
        finally:
            forward.again = outside
            for unit in units:
                unit.running -= 1
            _set_memory(lent, self._hollow)
            for param, outer in reversed(entered):
                _leave(param, outer)

    def _aliases(self, bindings: list[Binding], units: list[Unit]) -> dict[Slot, Tensor]:
        """Generation calls a module for every token, so calls without gradients share theirs."""
        if torch.is_grad_enabled() or len(units) != 1 or len(bindings) < len(self._bindings):
            return aliases_of(self.forward.reducer, bindings)
        flags = [binding.slot.param.requires_grad for binding in bindings]
        before, aliases = units[0].prepared.get(id(self), (None, {}))
        if before != flags:
            units[0].prepared[id(self)] = flags, (aliases := aliases_of(self.forward.reducer, bindings))
        return aliases

    def note_output(self, output: Any) -> None:
        if self._bindings and not in_backward():
            is_counted = type(output) is Tensor and output.requires_grad and output.layout is torch.strided
            self.forward.reducer.residency.valley.activations.output = output.nbytes if is_counted else 0

    def _overriding(self, bindings: list[Binding]) -> list[Binding]:
        modules = (module for reference in self._fused if (module := reference()) and not module.training)
        unseen = {p for m in modules for p in m.parameters() if not (p.requires_grad and torch.is_grad_enabled())}
        return [binding for binding in bindings if binding.slot.param not in unseen or torch.is_autocast_enabled()]

    def _refuse_writes(self, bindings: list[Binding], aliases: dict[Slot, Tensor], again: list[Any]) -> None:
        """Writes to the parameter reach its shard. One to an alias, as through a view, would be lost."""
        # A write through `.data` or a pointer bumps no version, so the values are compared with the shard. That is done
        # at once for all weights in a mode's first call, and later for those whose memory the user's code has seen.
        module = self._first()
        mode = module is not None and module.training, torch.is_grad_enabled()
        is_first, exposed = mode not in self._compared, self.forward.exposed
        for binding, alias in [(binding, aliases[binding.slot]) for binding in bindings] + again:
            is_written = bool(version(alias))
            if is_first or binding.slot in exposed:
                exposed.discard(binding.slot)
                is_written |= self._is_overwritten(binding, alias, wait=is_first)
            if is_written:
                binding.unit.reshard(binding.weights)
                raise write_refused(binding.slot.name)
        if bindings:
            self._compared.add(mode)

    def _is_overwritten(self, binding: Binding, alias: Tensor, wait: bool) -> bool:
        """Without `wait`, a write on a GPU is refused when the news of it has reached the host."""
        if not share_memory(alias, binding.weights.buffer):  # it was given other `.data`
            return True
        differs = binding.differs_from_shard()
        if wait or differs.is_cpu:
            return bool(differs)
        refuse_write_later(self.forward.reducer.mesh, differs, binding.slot.name)
        return False


def _set_memory(slots: list[Slot], tensors: dict[Slot, Tensor]) -> None:
    if slots:
        with without_torch_function(), without_dispatch():
            for slot in slots:
                if type(slot.param) is UnshardedParameter:
                    set_data(slot.param, tensors[slot])


def _without_memory(param: Tensor) -> Tensor:
    return wrapper_tensor(ShardedTensor, param.shape, strides=param.stride(), dtype=param.dtype, device=param.device)


def _is_batch_first(module: nn.Module) -> bool:
    return any(getattr(part, "batch_first", False) for part in module.modules())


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
            self.hooked.note_output(args[-1])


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
        if not torch.is_grad_enabled():
            return self.__wrapped__(*args, **kwargs)
        snapshot, is_recompute = self._snapshot(args, kwargs), False

        def run(marker: Tensor, *args: Any) -> Any:
            with self._recomputing(snapshot) if is_recompute else nullcontext(), self._hooked.running():
                return self.__wrapped__(*args, **kwargs)

        # torch restores the random state of the devices of its positional tensors, and a call may have none.
        output = checkpoint(run, self._marker, *args, use_reentrant=False)
        is_recompute = True
        self._after_forward(snapshot)
        return output

    @contextmanager
    def _recomputing(self, snapshot: Snapshot) -> Iterator[None]:
        writes = self._hooked.forward.reducer.mesh.writes
        outer, writes.is_recomputing = writes.is_recomputing, True
        try:
            with snapshot.restored():
                yield
        finally:
            writes.is_recomputing = outer

    @never_compiled
    def _snapshot(self, args: Any, kwargs: dict[str, Any]) -> Snapshot:
        return Snapshot(self._module(), [*args, *kwargs.values()])  # type: ignore[arg-type]

    @never_compiled
    def _after_forward(self, snapshot: Snapshot) -> None:
        snapshot.after_forward(self._hooked.forward.reducer.mesh.checks)

    def __reduce__(self) -> Any:
        return (getattr, (self._module(), "forward")) if self.replaced is None else (next, (iter([self.replaced]),))
