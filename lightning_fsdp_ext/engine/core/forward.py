"""Ties units to forward, through hooks on the modules that use them.

While a *hooked module* runs, its units are gathered and its parameters are `UnshardedParameter`s. The hooks only make
the step fast. A weight that is used outside any call, as in a loss, is a sharded tensor and gives the same numbers.

The one thing that a call cannot allow is a write to the gathered buffer, which would be lost at the next reshard. For
example, `self.weight.data.clamp_(-1, 1)` writes to the parameter, so it reaches the shard, and works. `self.weight[0]
.zero_()` writes to a view of the gathered buffer, and raises when the call ends.
"""

import weakref
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from functools import partial
from itertools import compress, repeat
from typing import Any

import torch
from torch import Tensor, nn

from ..compat.compiler import outside_graphs
from ..compat.guesses import may_call_own_kernels
from ..compat.torch_private import (
    in_backward,
    own_parameters,
    set_data,
    share_memory,
    version,
    without_dispatch,
    without_torch_function,
    wrapper_tensor,
)
from ..state import FORWARD, Stage
from ..tensor.owner import write_refused
from ..tensor.sharded import ShardedTensor
from .autograd import Unsharding
from .call import Call, Forward, Unsharded, Use
from .compiled import Tracing
from .flat import Flat, Weights
from .functions import refuse_write_later, refuse_write_to_copy
from .param import Param
from .unsharded import UnshardedParameter

# torch chooses the fused inference kernels of these only for weights that override no function.
_FUSED = {nn.MultiheadAttention.forward, nn.TransformerEncoderLayer.forward}


class Parameters(dict[str, Any]):
    """A module's `_parameters`. A checkpoint that began inside a hooked module recomputes outside it, and asks here."""

    def __init__(self, module: nn.Module, forward: Forward, weights: dict[str, tuple[Param, Flat]]) -> None:
        super().__init__(own_parameters(module))
        self.weights = weights
        self.forward = forward

    def __getitem__(self, name: str) -> Any:
        tensor = dict.__getitem__(self, name)
        if type(tensor) is not ShardedTensor or torch.compiler.is_dynamo_compiling():
            return tensor
        if in_backward() and torch.is_grad_enabled() and name in self.weights:
            param, flat = self.weights[name]
            if param.flats and param.tensor is tensor:
                _set_use(tensor, Use(Call(self.forward), param, flat, values=None))
                self.forward.runtime.mesh.phases.after_backward(partial(end_recompute, tensor))
        return tensor

    def __reduce__(self) -> Any:
        return dict, (), None, None, iter(self.items())


def _set_use(tensor: Any, use: Use | None) -> None:
    tensor._use = use
    tensor.__class__ = UnshardedParameter if use else ShardedTensor


def end_recompute(tensor: Tensor) -> None:
    """A recompute outside its module's call leaves a parameter unsharded until its backward ends."""
    if type(tensor) is UnshardedParameter:
        _set_use(tensor, None)


def _begin_uses(tensors: list[Any], uses: list[Use]) -> dict[Param, Use]:
    """Make the parameters unsharded ones. Returns the uses that enclosing calls have of them."""
    outer_uses = {}
    for tensor, use in zip(tensors, uses, strict=True):
        if type(tensor) is UnshardedParameter:
            outer_uses[use.param] = tensor._use
        _set_use(tensor, use)
    return outer_uses


def _end_uses(tensors: list[Tensor], uses: list[Use], outer_uses: dict[Param, Use]) -> None:
    for tensor, use in zip(tensors, uses, strict=True):
        if type(tensor) is UnshardedParameter:  # The call may have made it an ordinary parameter.
            _set_use(tensor, outer_uses.get(use.param))
    if Tracing.has_met_weights:
        for use in uses:
            use.forget_values()


class HookedModule:
    """A module whose call needs weights. It refers to modules weakly, so a deleted model is freed at once."""

    def __init__(self, forward: Forward, modules: list[nn.Module]) -> None:
        """`modules` are the module and those of its descendants whose weights the call holds."""
        self.forward = forward
        self._module = weakref.ref(modules[0]) if modules else lambda: None
        self._fused = [weakref.ref(m) for m in modules if type(m).forward in _FUSED and _is_batch_first(m)]
        self._weights: Weights = {}
        self._unsharding = Unsharding({})  # for the latest call
        # A kernel takes a weight's memory past torch's operators. So for a call these parameters get the gathered
        # buffer as their real memory. Afterwards they get this tensor's again, which is none.
        self._without_memory: dict[Param, Tensor] = {}
        self._compared_modes: set[tuple[bool, bool]] = set()
        for module in modules:
            table = own_parameters(module)
            if isinstance(table, Parameters) and table.forward is forward:  # It may be another model's.
                self.add_weights(module, table.weights.values())

    def add_weights(self, module: nn.Module, weights: Iterable[tuple[Param, Flat]]) -> None:
        """The call holds these weights of `module` too."""
        self._weights = self._weights.copy()  # An `Unsharding` knows its weights by the identity of this table.
        for param, flat in weights:
            self._weights[param] = flat
            if may_call_own_kernels(module) and not flat.is_cast:
                self._without_memory[param] = _hollow_like(param.tensor)

    @contextmanager
    def running(self) -> Iterator[None]:
        forward, mesh = self.forward, self.forward.runtime.mesh
        weights = forward.usable(self._weights)
        if weights is not self._unsharding.weights or not self._unsharding.is_up_to_date():
            self._unsharding = Unsharding(weights)
        unsharding = self._unsharding
        if weights:
            mesh.threads.admit(unsharding.params[0].name)
        for unit in unsharding.units:
            unit.running_calls += 1
        call = Call(forward)
        tensors: list[Tensor] = []
        uses: list[Use] = []
        outer_uses: dict[Param, Use] = {}
        given_memory: list[tuple[Tensor, Tensor]] = []
        try:
            with mesh.phases.begin(FORWARD):
                for unit in unsharding.units:
                    forward.need(unit)
                values = unsharding.run(forward.reducer)
                if weights and torch.is_grad_enabled():
                    call.start_recording(weights)
                    if Tracing.has_met_weights:
                        call.hold_hooks()
                every_use = list(map(Use, repeat(call), unsharding.params, unsharding.flats, values))
                tensors, uses = self._overriding(unsharding.tensors, every_use)
                outer_uses = _begin_uses(tensors, uses)
                if self._without_memory:
                    given_memory = self._give_memory(uses, outer_uses)
                yield
            if weights and forward.runtime.lifecycle.stage is not Stage.DETACHED:
                self._refuse_writes(call, unsharding, values)
        finally:
            call.end()
            for unit in unsharding.units:
                unit.running_calls -= 1
            if given_memory:
                _set_memory(given_memory)
            _end_uses(tensors, uses, outer_uses)

    def note_output(self, output: Any) -> None:
        if self._weights and not in_backward():
            is_counted = type(output) is Tensor and output.requires_grad and output.layout is torch.strided
            self.forward.runtime.keep.between_batches.output_bytes = output.nbytes if is_counted else 0

    def _overriding(self, tensors: list[Tensor], uses: list[Use]) -> tuple[list[Tensor], list[Use]]:
        """The weights that become `UnshardedParameter`s: all but those that DDP would give to a fused kernel."""
        if not self._fused or torch.is_autocast_enabled():
            return tensors, uses
        evaluating = [module for reference in self._fused if (module := reference()) and not module.training]
        theirs = (tensor for module in evaluating for tensor in module.parameters())
        fused = {tensor for tensor in theirs if not (tensor.requires_grad and torch.is_grad_enabled())}
        is_overriding = [tensor not in fused for tensor in tensors]
        return list(compress(tensors, is_overriding)), list(compress(uses, is_overriding))

    def _give_memory(self, uses: list[Use], outer_uses: dict[Param, Use]) -> list[tuple[Tensor, Tensor]]:
        """Returns each parameter that has got memory, with the tensor from which it gets none again."""
        giving: list[tuple[Tensor, Any]] = []
        undoing: list[tuple[Tensor, Tensor]] = []
        for use in uses:
            param = use.param
            if param in self._without_memory and (param not in outer_uses or outer_uses[param].values is None):
                giving.append((param.tensor, use.values))
                undoing.append((param.tensor, self._without_memory[param]))
        _set_memory(giving)
        return undoing

    def _refuse_writes(self, call: Call, unsharding: Unsharding, values: list[Tensor]) -> None:
        """A write through `.data` or a pointer bumps no version, so the values are compared with the shard.

        The first call in each mode compares all weights, and waits for the result. Later calls compare only the weights
        whose memory the user's code has seen, and on a GPU they raise when the result has reached the host.
        """
        module, forward = self._module(), self.forward
        for copy, weight in call.copied:
            with without_torch_function():
                refuse_write_to_copy(copy, weight)
        mode = module is not None and module.training, torch.is_grad_enabled()
        is_first = mode not in self._compared_modes
        has_suspects = is_first or call.made or not forward.exposed.isdisjoint(unsharding.params)
        if not (has_suspects or any(map(version, values))):
            return
        for each in [*map(Unsharded, unsharding.params, unsharding.flats, values), *call.made]:
            is_written = bool(version(each.values))
            if is_first or each.param in forward.exposed:
                forward.exposed.discard(each.param)
                is_written |= self._is_overwritten(each, wait=is_first)
            if is_written:
                each.flat.unit.reshard(only=each.flat)
                raise write_refused(each.param.name)
        self._compared_modes.add(mode)

    def _is_overwritten(self, unsharded: Unsharded, wait: bool) -> bool:
        param, flat, values = unsharded
        if not share_memory(values, flat.buffer):  # It was given other `.data`.
            return True
        differs = param.is_overwritten_in(flat)
        if wait or differs.is_cpu:
            return bool(differs)
        refuse_write_later(self.forward.runtime.mesh, differs, param.name)
        return False


def _set_memory(pairs: list[tuple[Tensor, Tensor]]) -> None:
    with without_torch_function(), without_dispatch():
        for tensor, memory in pairs:
            if type(tensor) is UnshardedParameter:
                set_data(tensor, memory)


def _hollow_like(tensor: Tensor) -> Tensor:
    return wrapper_tensor(
        ShardedTensor, tensor.shape, strides=tensor.stride(), dtype=tensor.dtype, device=tensor.device
    )


def _is_batch_first(module: nn.Module) -> bool:
    return any(getattr(part, "batch_first", False) for part in module.modules())


class Inert:
    """A callable that does nothing. A copy of a sharded module is an ordinary one, so hooks are copied as this."""

    def __call__(self, *args: Any) -> None:
        pass

    def __reduce__(self) -> Any:
        return Inert, ()


class Enter(Inert):
    """The forward pre-hook."""

    def __init__(self, hooked: HookedModule, model: object) -> None:
        self._hooked = hooked
        self._model = model  # Through this, the module keeps its engine alive.

    @outside_graphs
    def __call__(self, *args: Any) -> None:
        call = self._hooked.running()
        call.__enter__()
        self._hooked.forward.calls.append((self._hooked, call))


class Leave(Inert):
    """The forward hook."""

    def __init__(self, hooked: HookedModule) -> None:
        self._hooked = hooked

    @outside_graphs
    def __call__(self, *args: Any) -> None:
        """torch also calls this hook when `Enter` has failed, and then there may be no call to end.

        And it skips this hook on a KeyboardInterrupt. If the module has caught that, calls inside it have yet to end.
        """
        forward = self._hooked.forward
        for depth, (hooked, _) in reversed(list(enumerate(forward.calls))):
            if hooked is self._hooked:
                forward.end_calls(depth)
                self._hooked.note_output(args[-1])
                return
