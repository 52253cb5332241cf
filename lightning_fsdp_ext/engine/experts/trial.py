"""Finds out whether a module's experts can run apart, on the ranks that hold them.

That needs a forward which only sums, for each token, its experts' outputs times their scores. A signature does not show
that. A module may also drop tokens beyond a capacity, draw a dropout mask, or count tokens in a buffer, and would then
silently give other numbers than under DDP. So before its first exchange, a module runs both ways on made-up weights
and tokens: once whole, and once part by part as the ranks would run it. Results and gradients must agree. A fixed
capacity shows only with enough tokens, so one expert is also tried under each load that the exchanges reach.
Invariant: a trial sends nothing, and leaves the module and the random state as they were.

For example, a forward that divides the scores by their sum gets 1 for each when it sees one expert at a time. The two
results differ, so that layer gathers its weights.
"""

import random
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor, nn

from ..comm.mesh import Mesh
from ..compat.device import is_out_of_memory
from ..compat.libraries import has_transformers_experts_forward
from ..compat.torch_private import own_buffers, own_parameters
from ..core.param import Param
from ..core.snapshot import Snapshot
from .recipe import Recipe, attributes_of, with_contents
from .routes import experts_of

MIN_TOKENS = 64  # `try_module` gives at least so many to one expert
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


def needs_no_trial(recipe: Recipe) -> bool:
    return has_transformers_experts_forward(recipe.module) and not recipe.extra_names


def try_module(
    recipe: Recipe, params: Sequence[Param], extras: Sequence[Tensor], inputs: Sequence[Tensor], mesh: Mesh
) -> Fit | str:
    """The outcome, or the reason why the module must gather. Of `inputs`, only the widths and dtypes count."""
    hidden, _, _ = inputs
    if needs_no_trial(recipe):
        return Fit(("num_experts",), hidden.shape[1], hidden.dtype)
    with _leaving_no_trace(recipe, mesh), torch.enable_grad():
        sample = _sample(recipe.count, params, extras, inputs)
        try:
            return _try_sample(recipe, sample, mesh)
        except _Unfit as reason:
            return str(reason)


def try_load(
    recipe: Recipe, params: Sequence[Param], extras: Sequence[Tensor], inputs: Sequence[Tensor], mesh: Mesh, load: int
) -> bool:
    """Whether a token gets the same result alone, and as each of `load` copies that all choose one expert."""
    experts = experts_of(0, recipe.count, mesh.shard_group.size)
    with _leaving_no_trace(recipe, mesh), torch.no_grad():
        sample = _sample(len(experts), params, extras, inputs)
        token = [sample.hidden[:1], sample.choices[:1, :1], sample.scores[:1, :1]]
        bound = recipe.bind(experts, sample.weights, sample.extras)
        try:
            with _unfit_if_raising("it fails under load"):
                alone = recipe.run(bound, *token)
                crowded = recipe.run(bound, *(each.repeat(load, 1) for each in token))
                worst = (crowded - alone).norm(dim=1).max()
        except _Unfit:
            return False
        return bool(worst <= _tolerance(recipe, sample, alone) * alone.norm())


@contextmanager
def _leaving_no_trace(recipe: Recipe, mesh: Mesh) -> Iterator[None]:
    # These hooks keep an activation checkpoint around the call from counting what the trial saves.
    unseen = torch.autograd.graph.saved_tensors_hooks(Tensor.detach, Tensor.detach)
    with (
        torch.inference_mode(False),
        unseen,
        torch.random.fork_rng([]),
        mesh.backend.forked_random_state(0),
        Snapshot(recipe.module, list(attributes_of(recipe.module))).restored(),
    ):
        yield


@contextmanager
def _unfit_if_raising(reason: str) -> Iterator[None]:
    try:
        yield
    except Exception as error:
        if is_out_of_memory(error):
            raise
        raise _Unfit(f"{reason}, with {error!r}") from error


def _sample(count: int, params: Sequence[Param], extras: Sequence[Tensor], inputs: Sequence[Tensor]) -> _Sample:
    """The weights of `count` experts, and tokens that are spread over all of them."""
    hidden, index, scores = inputs
    first_choice = torch.arange(max(2 * count, MIN_TOKENS), device=index.device)
    choices = (first_choice[:, None] + torch.arange(index.shape[1], device=index.device)) % count
    weights = []
    for param in params:
        shape, strides, _ = param.geometry
        weight = torch.empty_strided((count, *shape[1:]), strides, dtype=param.dtypes.compute, device=hidden.device)
        weights.append(weight.normal_(std=shape[-1] ** -0.5))
    return _Sample(
        weights,
        [_disturbed(extra.detach()) for extra in extras],
        torch.randn(len(choices), hidden.shape[1], dtype=hidden.dtype, device=hidden.device),
        choices.to(index.dtype),
        torch.rand(choices.shape, dtype=scores.dtype, device=scores.device),
    )


def _disturbed(extra: Tensor) -> Tensor:
    """Initial values would hide a fault: a LayerNorm for each expert starts out like all the others."""
    if not (extra.is_floating_point() and extra.numel()):
        return extra.clone()
    if extra.ndim < 2:
        noise = torch.rand(extra.shape, device=extra.device)  # A variance must stay positive.
    else:
        noise = torch.randn(extra.shape, device=extra.device) * extra.shape[-1] ** -0.5
    return (extra.float() + noise).to(extra.dtype)


def _try_sample(recipe: Recipe, spread: _Sample, mesh: Mesh) -> Fit:
    output = _run_whole(recipe, spread, mesh)
    tolerance = _tolerance(recipe, spread, output)
    # With all tokens on the same experts, they exceed any capacity that is a share of the batch.
    crowded = spread._replace(choices=spread.choices[:1].repeat(len(spread.choices), 1))
    samples = [spread, crowded]
    with _unfit_if_raising("it fails on made-up tokens"):
        expected = [each for sample in samples for each in _outcome(partial(_run_at_once, recipe), sample)]
    _, of_tokens, of_scores, *_ = expected
    if not (of_tokens.any() and of_scores.any()):  # An exchange would give them zeros, where DDP gives None.
        raise _Unfit("it gives the tokens or their weights no gradient")
    in_parts = partial(_run_in_parts, recipe, output, mesh.shard_group.size)
    equal_to_count = [
        name for name, value in vars(recipe.module).items() if type(value) is int and value == recipe.count
    ]
    reason = "its result is not the sum of each expert's result times its weight, with the experts numbered in any way"
    for names in dict.fromkeys([("num_experts",), tuple(equal_to_count)]):
        recipe.count_attributes = names
        try:
            with _unfit_if_raising("it fails on a part of its experts"):
                actual = [each for sample in samples for each in _outcome(in_parts, sample)]
        except _Unfit as failure:
            reason = str(failure)
            continue
        if all((ours - whole).norm() <= tolerance * whole.norm() for ours, whole in zip(actual, expected, strict=True)):
            return Fit(names, output.shape[1], output.dtype)
    raise _Unfit(reason)


def _tolerance(recipe: Recipe, sample: _Sample, output: Tensor) -> float:
    dtypes = [output.dtype, sample.hidden.dtype, sample.weights[0].dtype, recipe.autocast_dtype or output.dtype]
    if output.is_cuda and torch.backends.cuda.matmul.fp32_precision == "tf32":
        dtypes.append(torch.float16)  # TF32 has as many digits.
    return max(_MIN_TOLERANCE, _ROUNDINGS * max(torch.finfo(dtype).eps for dtype in dtypes))


def _outcome(run: Callable[[_Sample], Tensor], sample: _Sample) -> list[Tensor]:
    """The result, and the norms of each token's and each expert's gradients. Whole gradients would take much memory."""
    leaves = [each.detach().requires_grad_() for each in (sample.hidden, sample.scores, *sample.weights)]
    hidden, scores, *weights = (leaf.view_as(leaf) for leaf in leaves)  # Autocast would keep its casts of leaves.
    output = run(sample._replace(hidden=hidden, scores=scores, weights=weights)).double()
    grads: Sequence[Tensor | None] = [None] * len(leaves)
    if output.requires_grad:
        grads = torch.autograd.grad(output, leaves, output.detach(), allow_unused=True)
    outcome = [output.detach()]
    for leaf, grad in zip(leaves, grads, strict=True):
        if grad is None:
            outcome.append(output.new_zeros(len(leaf)))
        else:
            outcome.append(grad.reshape(len(leaf), -1).norm(dim=1).double())
    return outcome


def _run_whole(recipe: Recipe, sample: _Sample, mesh: Mesh) -> Tensor:
    """Also checks that the forward does nothing but compute its result from its arguments and its own tensors."""
    bound = recipe.bind(range(recipe.count), sample.weights, sample.extras)
    given = [*sample.weights, *sample.extras, sample.hidden, sample.choices, sample.scores]
    sums = [tensor.sum(dtype=torch.float32) for tensor in given]
    held = list(_held_by(bound))
    random_state = _random_state(mesh)
    rounds = mesh.schedule.rounds
    with _unfit_if_raising("it fails on made-up tokens"):
        output = recipe.run(bound, sample.hidden, sample.choices, sample.scores)
    if type(output) is not Tensor or output.ndim != 2 or len(output) != len(sample.hidden):
        raise _Unfit("it does not return one tensor with a row for each token")
    if not output.is_floating_point():
        raise _Unfit(f"it returns {output.dtype}")
    if output.requires_grad or mesh.schedule.rounds != rounds:
        raise _Unfit("it uses another module's weights, or communicates")
    if _random_state(mesh) != random_state:
        raise _Unfit("it draws random numbers, as dropout does")
    is_rebound = list(map(id, _held_by(bound))) != list(map(id, held))
    if is_rebound or not all(each.sum(dtype=torch.float32) == before for each, before in zip(given, sums, strict=True)):
        raise _Unfit("it changes its own state or its arguments")
    return output


def _run_at_once(recipe: Recipe, sample: _Sample) -> Tensor:
    bound = recipe.bind(range(recipe.count), sample.weights, sample.extras)
    return recipe.run(bound, sample.hidden, sample.choices, sample.scores)


def _run_in_parts(recipe: Recipe, like: Tensor, ranks: int, sample: _Sample) -> Tensor:
    total = torch.zeros_like(like, dtype=torch.float64)
    most = len(experts_of(0, recipe.count, ranks))
    for rank, weights in enumerate(zip(*(each.split(most) for each in sample.weights), strict=True)):
        experts = experts_of(rank, recipe.count, ranks)
        is_here = (sample.choices >= experts.start) & (sample.choices < experts.stop)
        tokens, _ = is_here.nonzero(as_tuple=True)
        if not len(tokens):
            continue
        bound = recipe.bind(experts, weights, sample.extras)
        choices = sample.choices[is_here] - experts.start
        output = recipe.run(bound, sample.hidden[tokens], choices[:, None], sample.scores[is_here][:, None])
        total.index_add_(0, tokens, output.double())
    return total


def _random_state(mesh: Mesh) -> list[Any]:
    """That of the device, the host, Python and NumPy."""
    of_torch = [generator.get_state().tolist() for generator in (mesh.backend.generator, torch.default_generator)]
    return [*of_torch, random.getstate(), *(np.asarray(each).tolist() for each in np.random.get_state())]


def _held_by(root: nn.Module) -> Iterator[Any]:
    for value in attributes_of(root):
        yield value
        if not callable(value) and isinstance(fields := getattr(value, "__dict__", None), dict):
            yield from with_contents(fields)
    for module in root.modules():
        yield from own_parameters(module).values()
        yield from own_buffers(module).values()
