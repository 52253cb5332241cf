"""One call of an experts module: whether the ranks exchange their tokens, or each gathers the weights for its own.

[Note: exchange or gather]
A rank that exchanges needs all the others to compute for it, which serving a request cannot give. So the ranks meet
first, at a sync point that yields to every other. They exchange only if all are at the same call of the same layer,
with the same dtypes and flags. Any other rank takes the general path: it gathers the weights, which the others serve.

Backward decides again, since ranks that shared a forward may differ there. The invariant is that a rank can always do
without the others' private graphs: it keeps its own tokens, and can run them again on gathered weights. It does so too
when its gradient must stay its own, as in a backward that DDP would not average.

For example, all ranks exchange in forward, but rank 1 uses the result in no loss. In backward rank 0 waits at this
call, and rank 1 at the end. Rank 0 yields, gathers, recomputes, and hands whole gradients to an ordinary reduce.

[Note: one autograd node]
An activation checkpoint demands that its recompute save the same tensors as its forward, though one of them may
exchange and the other gather. So the call is one autograd node, which always saves its inputs and a *ticket*. That is a
tensor of one byte, whose storage holds the `Call` and so the private graph. A checkpoint drops the ticket with the
other activations, and hands backward that of the recompute.
"""

import copy
import zlib
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor

from ..comm.schedule import Schedule
from ..comm.sync_points import Patience, SyncPoint
from ..comm.transport import named
from ..compat.device import HOST
from ..compat.libraries import has_transformers_experts_forward
from ..compat.torch_private import apply_function, gradient_hooks, version
from ..core.backward import will_accumulate
from ..core.call import Forward
from ..core.param import Param
from ..errors import modified_in_place
from ..guard.failures import Health
from .exchange import Exchange
from .recipe import Recipe
from .routes import Route
from .trial import Fit

_FORWARD = SyncPoint("an exchange of tokens", Patience.SHORTCUT)
_BACKWARD = SyncPoint("an exchange of the tokens' gradients", Patience.SHORTCUT)
_CHECKSUMS = 2**32
_TRAINS = 2**61  # Ranks that train count as ahead, so they wait for one that still generates.


class Call:
    def __init__(
        self,
        name: str,
        forward: Forward,
        recipe: Recipe,
        fit: Fit,
        params: list[Param],
        trainable: list[Param],
        bears: Callable[[Route, Sequence[Tensor], Sequence[Tensor]], bool],
    ) -> None:
        """`params` are cut between experts. `trainable` has all parameters that will get a gradient from the call.

        `bears` tells, from the extras and the arguments, whether the module can take a route's busiest expert.
        """
        self.sent_bytes = 0  # of tokens and results, by this rank to others in forward
        self._name = name
        self._forward = forward
        self._mesh = forward.runtime.mesh
        self._recipe = recipe
        self._trial = fit
        self._params = params
        self._trainable = trainable
        self._bears = bears
        self._versions = [version(param.tensor) for param in params]
        self._needs_gradient: list[bool] = []
        self._exchange: Exchange | None = None

    def __call__(self, hidden: Tensor, index: Tensor, scores: Tensor, extras: list[Tensor]) -> Tensor:
        weights = [param.tensor for param in self._params]
        inputs = [hidden, scores, *extras, *weights]
        self._needs_gradient = [torch.is_grad_enabled() and tensor.requires_grad for tensor in inputs]
        if not any(self._needs_gradient):
            with torch.no_grad():
                return self.forward(index, hidden, scores, extras)
        arguments = [index, hidden, scores]
        # Under DDP the graph might not hold these, so a program may overwrite them. transformers' models never do.
        if not has_transformers_experts_forward(self._recipe.module):
            arguments = [tensor.clone() for tensor in arguments]
        return _Node.apply(self, len(extras), *arguments, *extras, *weights)

    # Forward.

    def forward(self, index: Tensor, hidden: Tensor, scores: Tensor, extras: Sequence[Tensor]) -> Tensor:
        mesh = self._mesh
        shapes = [(tensor.shape[1], tensor.dtype) for tensor in (hidden, index, scores)]
        facts = self._recipe.settings(), self._recipe.autocast_dtype, self._trial, self._needs_gradient, shapes
        place = self._params[0].bucket.number * _CHECKSUMS + zlib.crc32(repr(facts).encode())
        if any(self._needs_gradient):
            place += _TRAINS
        if _meet(mesh.schedule, _FORWARD, place):
            mesh.groups.foreign_collectives += 1  # So the ranks recompute a block around this call together, or none.
            with self._exchanging():
                route = Route(mesh.shard_group, index, self._recipe.count, self._recipe.buffers_checksum(mesh.device))
                if route.is_usable and self._bears(route, extras, [hidden, index, scores]):
                    self._exchange = Exchange(
                        route, self._recipe, self._trial, self._params, self._needs_gradient, mesh
                    )
                    output = self._exchange.forward(hidden, index, scores, extras)
            if self._exchange:
                self._count_bytes(route, hidden, output)
                mesh.backend.share(output)
                return output
        return self._run_whole(index, hidden, scores, extras, self._gathered()).detach()

    @property
    def saved_bytes(self) -> int:
        """What the private graph holds."""
        return self._exchange.saved_bytes if self._exchange else 0

    def _count_bytes(self, route: Route, hidden: Tensor, output: Tensor) -> None:
        rank = self._mesh.shard_group.rank
        tokens = sum(route.rows.own) - route.rows.own[rank]
        results = sum(route.rows.hosted) - route.rows.hosted[rank]
        self.sent_bytes = tokens * hidden.shape[1] * hidden.itemsize + results * output.shape[1] * output.itemsize

    # Backward.

    def refuse_changed_weights(self) -> None:
        for param, saved_version in zip(self._params, self._versions, strict=True):
            if not param.flats or version(param.tensor) != saved_version:
                raise modified_in_place(f"{param.name}. Run backward before the optimizer step that changes it.")

    def backward(self, grad: Tensor, index: Tensor, inputs: Sequence[Tensor]) -> list[Tensor | None]:
        """`inputs` are the tokens, their scores and the extras. The result has the weights' gradients too."""
        exchange, mesh = self._exchange, self._mesh
        hidden, scores, *_ = inputs
        # Later exchanges come first in backward, so a rank that is behind has the greater number.
        if exchange and self._may_mix_gradients() and _meet(mesh.schedule, _BACKWARD, -exchange.number):
            with self._exchanging():
                grads = exchange.backward(grad, hidden, scores)
            for each in grads:
                if each is not None:
                    mesh.backend.share(each)
            return grads
        return self._backward_alone(grad, index, inputs)

    def _may_mix_gradients(self) -> bool:
        """An exchange sums the parameters' gradients over the ranks. So nothing may want to see this rank's own."""
        reducer = self._forward.reducer
        if torch.is_grad_enabled():  # `create_graph=True` would need a graph that spans the ranks.
            return False
        if not self._trainable:
            return True
        if not reducer.takes_gradients:
            return False
        for param in self._trainable:
            if gradient_hooks(param.tensor) or not (param.tensor.requires_grad and will_accumulate(param)):
                return False
        reducer.start()
        has_replicated = not all(param.flats for param in self._trainable)
        return not reducer.shows_own_gradients and (reducer.ends_window or not has_replicated)

    def _backward_alone(self, grad: Tensor, index: Tensor, inputs: Sequence[Tensor]) -> list[Tensor | None]:
        creates_graph = torch.is_grad_enabled()
        with torch.enable_grad():
            tensors = [*inputs, *self._gathered()]
            needed = [number for number, is_needed in enumerate(self._needs_gradient) if is_needed]
            # Each gets a node of its own. Otherwise the tokens' gradient would include what comes through the router.
            for number in needed:
                tensor = tensors[number]
                tensors[number] = tensor.view_as(tensor) if tensor.requires_grad else tensor.detach().requires_grad_()
            hidden, scores, *extras = tensors[: len(inputs)]
            output = self._run_whole(index, hidden, scores, extras, tensors[len(inputs) :])
        grads: list[Tensor | None] = [None] * len(tensors)
        if not output.requires_grad:
            return grads
        starts = [tensors[number] for number in needed]
        found = torch.autograd.grad(output, starts, grad, create_graph=creates_graph, allow_unused=True)
        for number, each in zip(needed, found, strict=True):
            grads[number] = each
        for number, param in enumerate(self._params, len(inputs)):
            if (whole := grads[number]) is not None:
                grads[number] = whole.to(param.dtypes.master)
        return grads

    # What both share.

    def _gathered(self) -> list[Tensor]:
        """The whole weights. Their memory lasts only as long as these tensors."""
        weights = {param: param.flats[0] for param in self._params}
        for param, flat in weights.items():
            param.note_use()
            self._forward.need(flat.unit)
        values = [self._forward.unshard(param, flat) for param, flat in weights.items()]
        for flat in weights.values():
            flat.unit.reshard()
        return values

    def _run_whole(
        self, index: Tensor, hidden: Tensor, scores: Tensor, extras: Sequence[Tensor], weights: Sequence[Tensor]
    ) -> Tensor:
        bound = self._recipe.bind(range(self._recipe.count), weights, extras)
        return self._recipe.run(bound, hidden, index, scores)

    @contextmanager
    def _exchanging(self) -> Iterator[None]:
        """The other ranks count on each all-to-all in here. So any error ends the run, even if it is caught."""
        failures = self._mesh.failures
        try:
            with named("exchange", self._name), self._mesh.backend.on_engine_stream():
                yield
        except BaseException as error:
            failures.worsen(Health.OUT_OF_ORDER)
            failures.end_run(error)
            raise


def _meet(schedule: Schedule, point: SyncPoint, place: int) -> bool:
    """Whether all ranks are at this place. If not, those with the least go on alone, so that they can catch up."""
    while spread := schedule.try_sync(point, place):
        if spread.least == place:
            return spread.is_equal
    return False


class _Node(torch.autograd.Function):
    """See [Note: one autograd node]. The weights are its inputs only so that autograd knows of their use."""

    apply: Any = classmethod(apply_function)  # The patched one would gather the weights.

    @staticmethod
    def forward(ctx: Any, call: Call, extras: int, index: Tensor, hidden: Tensor, scores: Tensor, *more: Tensor) -> Any:
        ctx.set_materialize_grads(False)
        ctx.without_exchange = copy.copy(call)
        output = call.forward(index, hidden, scores, more[:extras])
        ticket = torch.zeros(1, dtype=torch.uint8, device=HOST)
        vars(ticket.untyped_storage())["call"] = call
        vars(ticket)["kept_bytes"] = call.saved_bytes  # for the planner that decides which blocks recompute
        ctx.save_for_backward(ticket, index, hidden, scores, *more[:extras])
        return output

    @staticmethod
    def backward(ctx: Any, grad: Tensor | None) -> tuple[Tensor | None, ...]:
        if grad is None:
            return (None,) * len(ctx.needs_input_grad)
        ticket, index, *inputs = ctx.saved_tensors
        # The user's saved-tensor hooks may have replaced the ticket by a copy, which holds nothing.
        call: Call = vars(ticket.untyped_storage()).get("call", ctx.without_exchange)
        call.refuse_changed_weights()
        return None, None, None, *call.backward(grad, index, inputs)
