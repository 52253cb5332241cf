"""One call on this rank's experts, for the tokens of all ranks in its shard group: forward, and then backward.

The graph of that run is private. It starts at plain tensors and is no part of the model's graph, which could not hold
other ranks' tokens. Backward brings the rows' gradients, runs the private graph, and sends the results home.

Invariant: the gradient of an expert's weights is made where its shard is, and is already the sum over the shard group.
So it needs no reduce. For example, rank 0 of 4 gets 90 rows for its experts. Their weight gradient, divided by 4, is
what a reduce-scatter of four ranks' gradients would have brought it.
"""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.autograd.graph import GradientEdge, get_gradient_edge, saved_tensors_hooks

from ..comm.copier import Transfer
from ..comm.mesh import Mesh
from ..compat.torch_private import alias, backward_keeps_graph, share_memory
from ..core.param import Param
from ..tensor.local_shards import in_memory_order
from .recipe import Recipe
from .routes import Route, experts_of
from .trial import Fit


class _Start(torch.autograd.Function):
    """Makes tensors the start of a graph. If they were leaves, the graph would keep their memory until its end."""

    @staticmethod
    def forward(ctx: Any, anchor: Tensor, *tensors: Tensor) -> tuple[Tensor, ...]:
        return tuple(tensor.detach() for tensor in tensors)


class _InWeight(NamedTuple):
    """A saved tensor that lies within one of the local weights."""

    weight: int
    shape: tuple[int, ...]
    strides: tuple[int, ...]
    offset: int


class LocalWeights:
    """This rank's experts, on the device and in the compute dtype. They are there only while the experts run."""

    def __init__(self, params: Sequence[Param], experts: int, mesh: Mesh) -> None:
        self.tensors: list[Tensor] = []
        self.saved_bytes = 0  # of all else that the graph has saved
        self._params = params
        self._experts = experts
        self._mesh = mesh

    def load(self) -> None:
        self.tensors = [self._loaded(param) for param in self._params]

    def _loaded(self, param: Param) -> Tensor:
        param.note_use()
        mesh = self._mesh
        shard = param.flats[0].shard
        if shard.device == mesh.device:
            values = shard.to(param.dtypes.compute)
        else:
            values = mesh.shard_group.empty(len(shard), param.dtypes.compute)
            param.note_upload(mesh.copier.upload([Transfer(values, shard)]))
            mesh.copier.hold_back_stream()
        (_, *shape), strides, _ = param.geometry
        return alias(values, (self._experts, *shape), strides, 0)

    # Saved-tensor hooks, so that the graph holds no cast or uploaded copy from forward to backward.

    def pack(self, tensor: Tensor) -> Tensor | _InWeight:
        for number, weight in enumerate(self.tensors):
            if tensor.layout is torch.strided and tensor.dtype == weight.dtype and share_memory(tensor, weight):
                offset = int(tensor.storage_offset()) - int(weight.storage_offset())
                if 0 <= offset < weight.numel():
                    return _InWeight(number, tuple(tensor.shape), tensor.stride(), offset)
        self.saved_bytes += tensor.numel() * tensor.element_size()
        return tensor.detach()

    def unpack(self, packed: Tensor | _InWeight) -> Tensor:
        if isinstance(packed, Tensor):
            return packed
        return alias(self.tensors[packed.weight], packed.shape, packed.strides, packed.offset)


class Exchange:
    """All ranks of the shard group call each method together, on the engine's stream.

    The *inputs* are the tokens, their scores, the extras and the weights, in that order. `needs_gradient` has a flag
    for each, which is the same on all ranks.
    """

    def __init__(
        self,
        route: Route,
        recipe: Recipe,
        fit: Fit,
        params: Sequence[Param],
        needs_gradient: Sequence[bool],
        mesh: Mesh,
    ) -> None:
        self.number = mesh.schedule.rounds  # The ranks have just met, so it is the same on all.
        self._route = route
        self._recipe = recipe
        self._trial = fit
        self._params = params
        self._needs_gradient = needs_gradient
        self._group = mesh.shard_group
        self._experts = experts_of(self._group.rank, recipe.count, self._group.size)
        self._weights = LocalWeights(params, len(self._experts), mesh)
        self._starts: dict[int, GradientEdge] = {}  # of the private graph, by the number of the input
        self._end: GradientEdge | None = None  # None if there is no graph, as when no token came

    @property
    def saved_bytes(self) -> int:
        return self._weights.saved_bytes

    def forward(self, hidden: Tensor, index: Tensor, scores: Tensor, extras: Sequence[Tensor]) -> Tensor:
        route = self._route
        pair_experts, pair_scores = route.send_pairs(scores)
        arrival = route.to_experts(route.rows_of_tokens.spread(hidden), route.rows)
        self._weights.load()  # beside the all-to-all
        pairs = route.pairs_of_rows.spread(arrival())
        if len(pairs):
            results = self._run(pair_experts.to(index.dtype), [pairs, pair_scores, *extras, *self._weights.tensors])
        else:
            results = hidden.new_empty(0, self._trial.width, dtype=self._trial.dtype)
        self._weights.tensors = []
        returned = route.to_tokens(route.pairs_of_rows.sum(results), route.rows)
        return route.rows_of_tokens.sum(returned())

    def _run(self, pair_experts: Tensor, inputs: list[Tensor]) -> Tensor:
        needed = [number for number, is_needed in enumerate(self._needs_gradient) if is_needed]
        inputs = [tensor.detach() for tensor in inputs]
        with torch.set_grad_enabled(bool(needed)), saved_tensors_hooks(self._weights.pack, self._weights.unpack):
            if needed:
                starts = _Start.apply(torch.empty(0, requires_grad=True), *[inputs[number] for number in needed])
                for number, start in zip(needed, starts, strict=True):
                    inputs[number] = start
                    self._starts[number] = get_gradient_edge(start)
            pairs, scores, *tensors = inputs
            first_weight = len(tensors) - len(self._params)
            bound = self._recipe.bind(self._experts, tensors[first_weight:], tensors[:first_weight])
            results = self._recipe.run(bound, pairs, pair_experts, scores).to(self._trial.dtype)
            if results.requires_grad:
                self._end = get_gradient_edge(results)
        return results.detach()

    def backward(self, grad: Tensor, hidden: Tensor, scores: Tensor) -> list[Tensor | None]:
        """The gradient of each input. Those of the weights have gone to their shards, and are None.

        An extra gets its gradient from the tokens that this rank hosts. Over the ranks, those add up to DDP's too.
        """
        route = self._route
        arrival = route.to_experts(route.rows_of_tokens.spread(grad), route.rows)
        self._weights.load()
        grads = self._run_backward(route.pairs_of_rows.spread(arrival()))
        self._weights.tensors = []

        needs_hidden, needs_scores, *_ = self._needs_gradient
        if needs_hidden:
            rows = route.pairs_of_rows.sum(self._or_zeros(grads[0], hidden, hidden.shape[1]))
            hidden_arrival = route.to_tokens(rows, route.rows)
        if needs_scores:
            scores_arrival = route.to_tokens(self._or_zeros(grads[1], scores, 1), route.pairs)
        for number, param in enumerate(self._params, len(grads) - len(self._params)):  # beside the all-to-alls
            if self._needs_gradient[number]:
                self._store(param, grads[number])
                grads[number] = None
        if needs_hidden:
            grads[0] = route.rows_of_tokens.sum(hidden_arrival())
        if needs_scores:
            grads[1] = route.in_router_order(scores_arrival())
        return grads

    def _run_backward(self, grad: Tensor) -> list[Tensor | None]:
        grads: list[Tensor | None] = [None] * len(self._needs_gradient)
        if self._end is not None:
            starts = list(self._starts.values())
            found = torch.autograd.grad([self._end], starts, [grad], backward_keeps_graph(), allow_unused=True)
            for number, each in zip(self._starts, found, strict=True):
                grads[number] = each
        return grads

    def _or_zeros(self, grad: Tensor | None, like: Tensor, width: int) -> Tensor:
        return like.new_zeros(sum(self._route.pairs.hosted), width) if grad is None else grad

    def _store(self, param: Param, total: Tensor | None) -> None:
        flat = param.flats[0]
        mean = self._group.empty(len(flat.shard), param.dtypes.reduce)
        if total is None:
            flat.unit.add_reduced(flat, mean.zero_(), [])
            return
        values = in_memory_order(total, param.tensor).reshape(-1)
        # With a Python number as the divisor, the quotient would be rounded to the compute dtype.
        torch.div(values, mean.new_full([1], self._group.size), out=mean[: len(values)])
        mean[len(values) :].zero_()
        flat.unit.add_reduced(flat, mean, [param])
