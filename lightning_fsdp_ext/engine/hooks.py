"""Ties units to forward and to autograd.

While an entry module runs, plain aliases of the gathered weights shadow its parameters' attributes. Autograd saves
such a weight as a position in its unit, so the unit can be released and backward gathers it again when it asks.
"""

import weakref
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint

from .backward import Backward, will_accumulate
from .flat import ShardedFlat, Slot, Unit
from .tensor import INTERNAL, ShardedTensor, user_attributes
from .world import World

_MODIFIED = "One of the variables needed for gradient computation has been modified by an inplace operation"


class Place(NamedTuple):
    unit: Unit
    flat: ShardedFlat
    slot: Slot


class Runner:
    """What the entries of one model share."""

    def __init__(self, world: World, backward: Backward) -> None:
        self.world = world
        self.backward = backward
        self.calls: list[tuple[Entry, AbstractContextManager[None]]] = []
        self.stale = False  # some parameter was converted and has left its flat buffer

    def unwind(self, depth: int) -> None:
        """Leave the calls that an interrupt skipped."""
        while len(self.calls) > depth:
            self.calls.pop()[1].__exit__(None, None, None)


class AutocastParameters(dict[str, Any]):
    """A module's `_parameters`, for weights that are gathered in autocast's dtype.

    They show only where autocast would have made that very cast. Anywhere else the module gives its master weight.
    """

    def __init__(self, parameters: dict[str, Any], device_type: str, dtype: torch.dtype) -> None:
        super().__init__(parameters)
        self.shadows: dict[str, Tensor] = {}
        self.device_type = device_type
        self.dtype = dtype

    def __getitem__(self, name: str) -> Any:
        device = self.device_type
        cast = torch.is_autocast_enabled(device) and torch.get_autocast_dtype(device) == self.dtype
        if cast and name in self.shadows and (torch.compiler.is_compiling() or not _is_recomputed_later()):
            return self.shadows[name]
        return dict.__getitem__(self, name)

    def __reduce__(self) -> Any:
        return dict, (), None, None, iter(self.items())


class Entry:
    """A module whose call needs weights. It refers to modules weakly, so a deleted model is freed at once."""

    def __init__(self, runner: Runner, modules: list[nn.Module], places: dict[Tensor, Place]) -> None:
        self.runner = runner
        self._names = [
            (weakref.ref(module), name, places[param])
            for module in modules
            for name, param in module._parameters.items()
            if param is not None and param in places
        ]
        self._places = list(dict.fromkeys(place for _, _, place in self._names))
        self._rnns = [weakref.ref(module) for module in modules if isinstance(module, nn.RNNBase)]
        self._compared: set[tuple[bool, bool]] = set()

    @contextmanager
    def running(self) -> Iterator[None]:
        runner = self.runner
        # Summoned parameters are whole already. The other two cases read through the sharded tensor.
        usable = not runner.stale and not torch._C._are_functorch_transforms_active()
        places = [place for place in self._places if type(place.slot.param) is ShardedTensor] if usable else []
        runner.backward.refuse_updated(place.flat for place in places)
        units = dict.fromkeys(place.unit for place in places)
        shadowed: list[tuple[dict[str, Any], str, Tensor | None]] = []
        for unit in units:
            unit.running += 1
        try:
            with runner.world.compute():
                for unit in units:
                    runner.backward.need(unit)
                aliases = _aliases(runner.backward, places)
                self._shadow(aliases, shadowed)
                with _saving(runner.backward, places):
                    yield
            self._refuse_writes(places, aliases)
        finally:
            for unit in units:
                unit.running -= 1
            for shadows, name, outer in shadowed:
                if outer is None:
                    shadows.pop(name, None)
                else:
                    shadows[name] = outer
            for reference in self._rnns:  # their own list of weights would keep the buffer from the pool
                if rnn := reference():
                    rnn._update_flat_weights()

    def _shadow(self, aliases: dict[Slot, Tensor], shadowed: list[tuple[dict[str, Any], str, Tensor | None]]) -> None:
        for reference, name, (_, flat, slot) in self._names:
            module = reference()
            # The user may have put another tensor there, as torch.func.functional_call does.
            if module is not None and slot in aliases and module._parameters.get(name) is slot.param:
                exact = flat.dtypes.compute == flat.dtypes.master
                shadows = vars(module) if exact else module._parameters.shadows  # type: ignore[attr-defined]
                shadowed.append((shadows, name, shadows.get(name)))
                shadows[name] = aliases[slot]

    def _refuse_writes(self, places: list[Place], aliases: dict[Slot, Tensor]) -> None:
        # A write through .data bumps no version. Comparing waits for the device, so only a mode's first call does it.
        module = self._names[0][0]() if places else None
        mode = module is not None and module.training, torch.is_grad_enabled()
        compare = mode not in self._compared
        for _, flat, slot in places:
            alias = aliases[slot]
            rebound = not torch._C._is_alias_of(alias, flat.buffer)  # type: ignore[attr-defined]
            thawed = alias.is_leaf and alias.requires_grad
            if alias._version or rebound or thawed or (compare and flat.differs_from_shard(slot)):
                flat.release()
                raise write_refused(slot)
        if places:
            self._compared.add(mode)


def write_refused(slot: Slot) -> RuntimeError:
    return RuntimeError(
        f"{slot.name} was modified inside its module's forward, where it is a gathered copy, so the write would be "
        "lost. Add that module to ignored_modules to keep it whole on every rank."
    )


class Inert:
    """A callable that does nothing. A copy of a sharded module is an ordinary one, so hooks are copied as this."""

    def __call__(self, *args: Any) -> None:
        pass

    def __reduce__(self) -> Any:
        return Inert, ()


class Enter(Inert):
    def __init__(self, entry: Entry, model: object) -> None:
        self.entry = entry
        self._model = model  # the module keeps its engine alive

    @torch._disable_dynamo
    def __call__(self, *args: Any) -> None:
        call = self.entry.running()
        call.__enter__()
        self.entry.runner.calls.append((self.entry, call))


class Leave(Enter):
    @torch._disable_dynamo
    def __call__(self, *args: Any) -> None:
        calls = self.entry.runner.calls
        if calls and calls[-1][0] is self.entry:  # torch also calls this hook when entering failed
            calls.pop()[1].__exit__(None, None, None)


class Checkpointed:
    """A module's forward under activation checkpointing, set on the instance so that no name changes."""

    def __init__(self, module: nn.Module, entry: Entry) -> None:
        self._module = weakref.ref(module)
        self._entry = entry
        self.replaced = vars(module).get("forward")

    @property
    def __wrapped__(self) -> Callable[..., Any]:
        """The original forward, which is also what `inspect.signature` reports."""
        module = self._module()
        return self.replaced or type(module).forward.__get__(module)  # type: ignore[union-attr]

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        def run(*args: Any) -> Any:
            with self._entry.running():
                return self.__wrapped__(*args, **kwargs)

        if not torch.is_grad_enabled():
            return self.__wrapped__(*args, **kwargs)
        return checkpoint(run, *args, use_reentrant=False)

    def __reduce__(self) -> Any:
        return (getattr, (self._module(), "forward")) if self.replaced is None else (next, (iter([self.replaced]),))


class _Gathered(torch.autograd.Function):
    """Makes the aliases of one call descend from their parameters."""

    @staticmethod
    def forward(ctx: Any, backward: Backward, places: list[Place], *params: Tensor) -> tuple[Tensor, ...]:
        ctx.set_materialize_grads(False)
        ctx.engine = backward, places
        return tuple(map(_alias, places))

    @staticmethod
    def backward(ctx: Any, *grads: Tensor | None) -> tuple[Tensor | None, ...]:
        backward, places = ctx.engine
        passed: list[Tensor | None] = [None] * len(grads)
        taken: dict[ShardedFlat, tuple[list[Slot], list[Tensor]]] = {}
        for index, ((_, flat, slot), grad) in enumerate(zip(places, grads, strict=True)):
            if grad is None:
                continue
            # Where nobody else is to see a gradient, it goes straight to the reduce buffer and is cast on the way.
            if slot.param.requires_grad and not slot.param._backward_hooks and will_accumulate(slot):
                slots, values = taken.setdefault(flat, ([], []))
                slots.append(slot)
                values.append(grad)
            else:
                passed[index] = grad.to(flat.dtypes.master)
        for flat, (slots, values) in taken.items():
            backward.add(flat, slots, values)
        return None, None, *passed


def _is_recomputed_later() -> bool:
    """Whether a checkpoint began inside this call. Its recompute sees master weights, and must find equal dtypes."""
    hooks = torch._C._autograd._top_saved_tensors_default_hooks(True)
    return hooks is not None and getattr(hooks[0], "__module__", None) != __name__


def _alias(place: Place) -> Tensor:
    """A weight in the gathered buffer, with a version counter of its own."""
    return place.flat.buffer.as_strided(*place.slot.geometry).data  # type: ignore[union-attr]


def _aliases(backward: Backward, places: list[Place]) -> dict[Slot, Tensor]:
    trainable = [place for place in places if place.slot.param.requires_grad]
    # Also under no_grad, since the module may turn gradients on.
    with torch.inference_mode(False), torch.enable_grad():
        aliases = {place.slot: _alias(place) for place in places if not place.slot.param.requires_grad}
        if trainable:
            outputs = _Gathered.apply(backward, trainable, *[place.slot.param for place in trainable])
            aliases.update(zip([place.slot for place in trainable], outputs, strict=True))
    for slot, alias in aliases.items():
        if len(vars(slot.param)) > len(INTERNAL):
            vars(alias).update(user_attributes(slot.param))
    return aliases


def _saving(backward: Backward, places: list[Place]) -> AbstractContextManager[Any]:
    """Saved-tensor hooks for one call. They hold addresses only, since they live as long as the graph."""
    if not places or not torch.is_grad_enabled():
        return nullcontext()
    outer = torch._C._autograd._top_saved_tensors_default_hooks(True)
    spans = [
        (flat.buffer.data_ptr(), flat.buffer.data_ptr() + flat.buffer.nbytes, unit, flat)
        for unit, flat in {place[:2] for place in places}
        if flat.buffer is not None
    ]

    def pack(tensor: Tensor) -> tuple[Any, ...]:
        try:
            address = tensor.data_ptr()
        except RuntimeError:  # sparse and wrapper tensors have none
            address = 0
        for start, end, unit, flat in spans:
            if start <= address < end and tensor.dtype == flat.dtypes.compute:
                offset = int(tensor.storage_offset())
                slot = flat.slot_at(offset)
                return unit, flat, slot, slot.param._version, (tensor.shape, tensor.stride(), offset)
        # Detached, or a saved output would keep its own graph alive.
        return (outer[0](tensor),) if outer else (tensor.detach(), tensor._version)

    def unpack(packed: tuple[Any, ...]) -> Tensor:
        # Hooks switch off autograd's check for tensors that changed since they were saved, so it is made here.
        if len(packed) == 2:
            if packed[0]._version != packed[1]:
                raise RuntimeError(f"{_MODIFIED}: a tensor of shape {tuple(packed[0].shape)}.")
            return packed[0]
        if outer and len(packed) == 1:
            return outer[1](packed[0])
        unit, flat, slot, version, geometry = packed
        if slot.param._version != version:
            raise RuntimeError(f"{_MODIFIED}: {slot.name}. Run backward before the optimizer step that changes it.")
        backward.need(unit)
        return flat.buffer.as_strided(*geometry).data

    return torch.autograd.graph.saved_tensors_hooks(pack, unpack)
