"""Finds out whether a module's experts can run apart, on the ranks that hold them.

That needs a forward which only sums, for each token, its experts' outputs times their scores. A signature does not show
that. A module may also drop tokens beyond a capacity, draw a dropout mask, or count tokens in a buffer, and would then
silently give other numbers than under DDP. So before its first exchange, a module runs both ways on made-up weights
and tokens: once whole, and once part by part as the ranks would run it. Invariant: a trial sends nothing, and leaves
the module and the random state as they were.

For example, a forward that divides the scores by their sum gets 1 for each when it sees one expert at a time. The two
results differ, so that layer gathers its weights.
"""

from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from ..comm.mesh import Mesh
from ..compat.device import is_out_of_memory
from ..compat.libraries import has_transformers_experts_forward
from ..compat.torch_private import own_buffers, own_parameters
from ..core.param import Param
from ..core.snapshot import Snapshot
from .recipe import Recipe
from .routes import experts_of

_MIN_TOKENS = 32
_MIN_TOLERANCE = 1e-4  # relative to the result's norm. The sums run in another order
_ROUNDINGS = 4  # that may add up, in the narrowest dtype


class Fit(NamedTuple):
    """What an exchange must know of a module that has passed. A rank that gets no token cannot see it in a result."""

    count_attributes: tuple[str, ...]
    width: int  # of the output
    dtype: torch.dtype


class _Unfit(Exception):
    pass


class _Sample(NamedTuple):
    weights: list[Tensor]
    extras: list[Tensor]
    hidden: Tensor
    choices: Tensor
    scores: Tensor


def try_module(
    recipe: Recipe, params: Sequence[Param], extras: Sequence[Tensor], inputs: Sequence[Tensor], mesh: Mesh
) -> Fit | str:
    """The outcome, or the reason why the module must gather. Of `inputs`, only the widths and dtypes count."""
    hidden, _, _ = inputs
    if has_transformers_experts_forward(recipe.module) and not recipe.extra_names:
        return Fit(("num_experts",), hidden.shape[1], hidden.dtype)
    # These hooks keep an activation checkpoint around the call from counting what the trial saves.
    unseen = torch.autograd.graph.saved_tensors_hooks(Tensor.detach, Tensor.detach)
    with torch.inference_mode(False), torch.enable_grad(), unseen, mesh.backend.forked_random_state(0):
        sample = _sample(recipe.count, params, extras, inputs)
        with Snapshot(recipe.module, []).restored():
            try:
                return _try_sample(recipe, sample, mesh)
            except _Unfit as reason:
                return str(reason)


def _sample(count: int, params: Sequence[Param], extras: Sequence[Tensor], inputs: Sequence[Tensor]) -> _Sample:
    """Half of the tokens are spread over all experts. The other half crowd on the first ones, to exceed a capacity."""
    hidden, index, scores = inputs
    half = max(count, _MIN_TOKENS)
    first_choice = torch.arange(2 * half, device=index.device)
    first_choice[half:] = 0
    choices = (first_choice[:, None] + torch.arange(index.shape[1], device=index.device)) % count
    weights = []
    for param in params:
        shape, strides, _ = param.geometry
        weight = torch.empty_strided(shape, strides, dtype=param.dtypes.compute, device=hidden.device)
        weights.append(weight.normal_(std=shape[-1] ** -0.5))
    return _Sample(
        weights,
        [extra.detach().clone() for extra in extras],
        torch.randn(2 * half, hidden.shape[1], dtype=hidden.dtype, device=hidden.device),
        choices.to(index.dtype),
        torch.rand(choices.shape, dtype=scores.dtype, device=scores.device),
    )


def _try_sample(recipe: Recipe, sample: _Sample, mesh: Mesh) -> Fit:
    expected = _run_whole(recipe, sample, mesh)
    dtypes = [expected.dtype, sample.hidden.dtype, sample.weights[0].dtype, recipe.autocast_dtype or expected.dtype]
    tolerance = max(_MIN_TOLERANCE, _ROUNDINGS * max(torch.finfo(dtype).eps for dtype in dtypes))
    equal_to_count = [
        name for name, value in vars(recipe.module).items() if type(value) is int and value == recipe.count
    ]
    reason = "its result is not the sum of each expert's result times its weight"
    for names in dict.fromkeys([("num_experts",), tuple(equal_to_count)]):
        recipe.count_attributes = names
        try:
            actual = _run_in_parts(recipe, sample, expected, mesh.shard_group.size)
        except Exception as error:
            if is_out_of_memory(error):
                raise
            reason = f"it fails on a part of its experts, with {error!r}"
            continue
        if (actual - expected).norm() <= tolerance * expected.double().norm():
            return Fit(names, expected.shape[1], expected.dtype)
    raise _Unfit(reason)


def _run_whole(recipe: Recipe, sample: _Sample, mesh: Mesh) -> Tensor:
    """Also checks that the forward does nothing but compute its result from its arguments and its own tensors."""
    bound = recipe.bind(range(recipe.count), sample.weights, sample.extras)
    given = [*sample.weights, *sample.extras, sample.hidden, sample.choices, sample.scores]
    sums = [tensor.sum(dtype=torch.float32) for tensor in given]
    held = list(_held_by(bound))
    generator = mesh.backend.generator
    random_state = generator.get_state()
    rounds = mesh.schedule.rounds
    try:
        output = recipe.run(bound, sample.hidden, sample.choices, sample.scores)
    except Exception as error:
        if is_out_of_memory(error):
            raise
        raise _Unfit(f"it fails on made-up tokens, with {error!r}") from error
    if type(output) is not Tensor or output.ndim != 2 or len(output) != len(sample.hidden):
        raise _Unfit("it does not return one tensor with a row for each token")
    if not output.is_floating_point():
        raise _Unfit(f"it returns {output.dtype}")
    if output.requires_grad or mesh.schedule.rounds != rounds:
        raise _Unfit("it uses another module's weights, or communicates")
    if not torch.equal(generator.get_state(), random_state):
        raise _Unfit("it draws random numbers, as dropout does")
    is_rebound = list(map(id, _held_by(bound))) != list(map(id, held))
    if is_rebound or not all(each.sum(dtype=torch.float32) == before for each, before in zip(given, sums, strict=True)):
        raise _Unfit("it changes its own state or its arguments")
    return output


def _run_in_parts(recipe: Recipe, sample: _Sample, like: Tensor, ranks: int) -> Tensor:
    total = torch.zeros_like(like, dtype=torch.float64)
    for rank in range(ranks):
        experts = experts_of(rank, recipe.count, ranks)
        if not experts:
            break
        is_here = (sample.choices >= experts.start) & (sample.choices < experts.stop)
        tokens, _ = is_here.nonzero(as_tuple=True)
        bound = recipe.bind(experts, [each[experts.start : experts.stop] for each in sample.weights], sample.extras)
        choices = sample.choices[is_here] - experts.start
        output = recipe.run(bound, sample.hidden[tokens], choices[:, None], sample.scores[is_here][:, None])
        total.index_add_(0, tokens, output.double())
    return total


def _held_by(root: nn.Module) -> Iterator[Any]:
    for module in root.modules():
        for table in (vars(module), own_parameters(module), own_buffers(module)):
            yield from table.values()
