"""The forward of an experts module under expert parallelism. It is set on the instance, so no state dict key changes.

A call can run on other ranks only if it is a function of its three arguments and of the module's own sharded tensors.
Invariant: any call that cannot show this runs the module's own forward on gathered weights, as without the option. For
example, `functional_call` has put other tensors in the module, or the module has failed its trial. This choice looks
at nothing but the rank's own state, so a recompute makes it as its forward did.
"""

import inspect
import math
import weakref
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.autograd.forward_ad import unpack_dual

from ..compat import peft
from ..compat.compiler import outside_graphs
from ..compat.libraries import experts_token_shape
from ..compat.torch_private import call_hooks, outside_selective_checkpoint, own_parameters
from ..core.call import Forward
from ..core.forward import HookedModule, Inert
from ..core.recompute import Checkpointed
from ..errors import warn
from .call import Call
from .recipe import Recipe, attributes_of
from .routes import Route, experts_of
from .search import Layer, has_replaced_forward
from .trial import MIN_TOKENS, Fit, needs_no_trial, try_load, try_module

_INDEX_DTYPES = (torch.int64, torch.int32)


class Traffic(NamedTuple):
    """The bytes that a rank sends for one layer in a training step's forward and backward."""

    experts: int
    on_a_rank: int  # the most experts that a rank holds
    weights: int  # without the option: two gathers, and a reduce if the weights are trainable
    per_token: int  # with it, at most
    latest: int  # with it, going by the latest forward with gradients that exchanged. 0 before the first


class ParallelForward:
    """It refers to modules weakly, so a deleted model is freed at once."""

    def __init__(self, layer: Layer, forward: Forward) -> None:
        self._name = layer.name
        self._count = layer.count
        self._called = weakref.ref(layer.called)
        self._module = weakref.ref(layer.module)
        self._forward = forward
        self._mesh = forward.runtime.mesh
        own = set(layer.called.parameters())
        self._params = {p.tensor: p for bucket in forward.runtime.buckets for p in bucket.params if p.tensor in own}
        self._cut = {name: self._params[tensor] for name, tensor in layer.weights.items()}
        self._flats = {param: param.flats[0] for param in self._cut.values()}
        self._gathering = HookedModule(forward, [])
        self._gathering.add_weights(layer.module, self._flats.items())
        self._trials: dict[Any, Fit | str] = {}  # by all that could change a trial's outcome
        self._load_trials: dict[Any, bool] = {}  # likewise, and by the load
        self._has_warned = False
        self._latest_bytes = 0
        self._mesh.shard_group.connect(all_to_all=True)

    @property
    def __wrapped__(self) -> Callable[..., Any]:
        """The original forward, which is also what `inspect.signature` reports."""
        called = self._called()
        return type(called).forward.__get__(called)  # type: ignore[union-attr]

    def __reduce__(self) -> Any:
        """A copy of the module gets its original forward back."""
        return getattr, (self._called(), "forward")

    @outside_graphs
    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        with outside_selective_checkpoint():  # A recompute may run other operators than its forward did.
            output = self._call_in_parallel(args, kwargs)
        if output is not None:
            return output
        with self._gathering.running():
            output = self.__wrapped__(*args, **kwargs)
        for flat in self._flats.values():
            if flat.buffer is not None and not flat.unit.running_calls:
                flat.unit.reshard()
        return output

    def _call_in_parallel(self, args: Any, kwargs: dict[str, Any]) -> Tensor | None:
        """None if the call cannot run so."""
        # In the trial of a batch size, a rank that ran out of memory could not leave an exchange.
        if self._mesh.failures.is_in_trial:
            return None
        wrappers, module = peft.unwrap_parameter_adapters(self._called())
        table = own_parameters(module)
        are_in_place = all(table.get(name) is param.tensor for name, param in self._cut.items() if param.flats)
        if len(self._forward.usable(self._flats)) < len(self._flats) or not are_in_place:
            return None
        inputs = self._inputs(module, args, kwargs)
        if inputs is None:
            self._warn("its arguments are not just a matrix of tokens, and two of their experts' numbers and weights")
            return None
        if reason := _sees_tokens(wrappers, module):
            self._warn(reason)
            return None
        updates = peft.parameter_updates(wrappers)
        if updates is None:
            return None

        named = dict(module.named_parameters(remove_duplicate=False))
        used = [*named.values(), *(param for update in updates for param in update.params)]
        if not all(tensor in self._params for tensor in used):  # It may differ between the ranks.
            return None
        trainable = [self._params[tensor] for tensor in used if tensor.requires_grad]
        others: dict[str, Tensor] = {name: tensor for name, tensor in named.items() if name not in self._cut}
        others.update(module.named_buffers(remove_duplicate=False))
        factors = [factor for update in updates for factor in (update.left, update.right)]
        # A copy of a sharded tensor is plain and whole here, and keeps no gathered buffer alive.
        extras = [tensor.clone() for tensor in (*others.values(), *factors)]
        cast_all = self._forward.cast_all
        recipe = Recipe(module, self._count, list(self._cut), list(others), updates, self._mesh.device.type, cast_all)
        fit = self._tried(recipe, extras, inputs)
        if isinstance(fit, str):
            self._warn(fit)
            return None

        recipe.count_attributes = fit.count_attributes
        bears = partial(self._bears, recipe)
        call = Call(self._name, self._forward, recipe, fit, list(self._cut.values()), trainable, bears)
        hidden, index, scores = inputs
        output = call(hidden, index, scores, extras)
        if output.requires_grad and call.sent_bytes:
            self._latest_bytes = 2 * call.sent_bytes  # Their gradients go the opposite ways.
        return output

    def _inputs(self, module: nn.Module, args: Any, kwargs: dict[str, Any]) -> list[Tensor] | None:
        """The tokens, their experts and their scores, if those are all the arguments."""
        if kwargs:
            _, *names = inspect.signature(type(module).forward).parameters
            remaining = names[len(args) : 3]
            if kwargs.keys() != set(remaining):
                return None
            args = [*args, *(kwargs[name] for name in remaining)]
        if len(args) != 3:
            return None
        if not all(type(each) is Tensor and each.ndim == 2 and each.device == self._mesh.device for each in args):
            return None
        if any(unpack_dual(each).tangent is not None for each in args):
            return None
        hidden, index, scores = args
        has_dtypes = hidden.is_floating_point() and index.dtype in _INDEX_DTYPES and scores.is_floating_point()
        has_shapes = index.shape == scores.shape and len(index) == len(hidden) and index.shape[1] > 0
        return list(args) if has_dtypes and has_shapes else None

    def _tried(self, recipe: Recipe, extras: list[Tensor], inputs: list[Tensor]) -> Fit | str:
        key = _conditions(recipe, inputs)
        if key not in self._trials:
            self._trials[key] = try_module(recipe, list(self._cut.values()), extras, inputs, self._mesh)
        return self._trials[key]

    def _bears(self, recipe: Recipe, route: Route, extras: Sequence[Tensor], inputs: Sequence[Tensor]) -> bool:
        """All ranks of the shard group ask together, under the same conditions, and get the same answer."""
        if route.greatest_load <= MIN_TOKENS or needs_no_trial(recipe):
            return True
        load = 1 << (route.greatest_load - 1).bit_length()  # the next power of two, so that trials stay rare
        key = _conditions(recipe, inputs), load
        if key not in self._load_trials:
            has_passed = try_load(recipe, list(self._cut.values()), extras, inputs, self._mesh, load)
            self._load_trials[key] = route.holds_everywhere(has_passed)
        if not self._load_trials[key]:
            self._warn(f"a token's result changes when its expert gets {load} tokens, as with a capacity")
        return self._load_trials[key]

    def _warn(self, reason: str) -> None:
        if not self._has_warned:
            self._has_warned = True
            warn(f"{self._name} gathers its experts' weights, as it would without expert_parallel, because {reason}.")

    def traffic(self) -> Traffic:
        ranks = self._mesh.shard_group.size
        weights = 0
        for param, flat in self._flats.items():
            reduced = flat.travel_dtype.itemsize if param.tensor.requires_grad else 0
            weights += param.spec.numel * (2 * flat.dtypes.compute.itemsize + reduced) * (ranks - 1) // ranks
        # Only a call shows the tokens' width for certain, but it is one of the weights' dimensions.
        widest = max(size for param in self._flats for size in param.tensor.shape[1:] or [1])
        width, top_k = experts_token_shape(self._module()) or (widest, None)
        destinations = min(ranks - 1, top_k or self._count)
        itemsize = max(flat.dtypes.compute.itemsize for flat in self._flats.values())
        trips = 4  # there and back, in forward and in backward
        on_a_rank = len(experts_of(0, self._count, ranks))
        return Traffic(self._count, on_a_rank, weights, trips * destinations * width * itemsize, self._latest_bytes)


def _conditions(recipe: Recipe, inputs: Sequence[Tensor]) -> tuple[Any, ...]:
    """What could change a trial's outcome."""
    settings = tuple(_roughly(value, recipe.count) for value in recipe.settings())
    return settings, recipe.autocast_dtype, *((tensor.shape[1], tensor.dtype) for tensor in inputs)


def _roughly(setting: Any, count: int) -> Any:
    """A number that changes at each step, such as a temperature, needs a new trial only as it halves or doubles."""
    may_name_an_expert = type(setting) is int and abs(setting) <= count
    if type(setting) not in (int, float) or may_name_an_expert or not setting:
        return setting
    _, exponent = math.frexp(setting)
    return setting > 0, exponent


def _sees_tokens(wrappers: list[nn.Module], module: nn.Module) -> str | None:
    """Why something inside the call must have this rank's own tokens, if it must."""
    inside = dict.fromkeys([*wrappers, *module.modules()])
    _, *below_called = inside
    for each in below_called:
        if not all(isinstance(hook, Inert) for hook in call_hooks(each)):
            return "a module inside it has a hook"
        if has_replaced_forward(each) and not isinstance(each.forward, Checkpointed):
            return "a module inside it has had its forward replaced"
    if any(isinstance(value, Tensor) for value in attributes_of(module)):
        return "it holds a tensor that is neither a parameter nor a buffer, and may differ between the ranks"
    return None


def restore_forward(module: nn.Module) -> None:
    if isinstance(vars(module).get("forward"), ParallelForward):
        del vars(module)["forward"]


def traffic_of(root: nn.Module) -> list[Traffic]:
    """One for each layer whose tokens travel."""
    forwards = [vars(module).get("forward") for module in root.modules()]
    forwards = [each.replaced if isinstance(each, Checkpointed) else each for each in forwards]
    return [each.traffic() for each in forwards if isinstance(each, ParallelForward)]
