"""The engine's front door."""

import itertools
import zlib
from collections import Counter
from collections.abc import Set
from contextlib import AbstractContextManager, nullcontext
from dataclasses import asdict
from functools import cache

import torch
from torch import Tensor, nn

from .compat import patches
from .compat.device import HOST
from .compat.torch_private import ignored_by_ddp
from .core.unsharded import UnshardedParameter, apply_to_plain_weights, parameter_behind, shown_to_compiler
from .model import ShardedModel, models_of
from .plan import materialize, policy, quantised
from .plan.assemble import Assembly
from .plan.attach import attach
from .plan.survey import linked, survey
from .settings import Settings
from .summon import unshard
from .tensor.contents import Deferred, unshard_parameter
from .tensor.local_shards import number_of
from .tensor.rebind import move_to_host
from .tensor.sharded import ShardedTensor, give_memory
from .world import World


def shard(
    root: nn.Module, world: World, device: torch.device, settings: Settings, borrowed: Set[Tensor] = frozenset()
) -> ShardedModel:
    """Shard `root` in place, on all ranks together. A module that is sharded already is cut anew.

    The `borrowed` parameters belong to another sharded model, which goes on looking after them.
    """
    materialize.make_room(root, device)
    mesh = world.mesh(device, settings.shards or world.size)
    tied_blanks = materialize.unblank(root)
    quantised.prepare(root, device)
    _check_ranks_agree(root, world, settings)
    _reclaim(root, world)
    world.schedule.rendezvous("the start of sharding")  # nobody needs the earlier units any more
    for earlier in models_of(root):
        if earlier.root() is root or not earlier.owns_any(borrowed):
            earlier.detach()
    found = survey(root, settings, borrowed, linked(root, world, device))
    blank, common = materialize.prepare(root, world, tied_blanks)
    patch_torch()
    chosen = None if settings.units is None else [root.get_submodule(name) for name in settings.units]
    units, hooked = policy.plan(
        root, found.sharded, chosen, {param: parts for param, (_, parts) in found.quantised.items()}
    )
    assembly = Assembly(found, common, mesh, settings)
    with torch.inference_mode(False), mesh.backend.on_engine_stream(), world.schedule.committed:
        with torch.no_grad():
            assembly.add_units(root, units)
            materialize.read_unsharded(root)
            assembly.add_replicated(root)
        if settings.compute_dtype:
            assembly.add_tied_heads(hooked, settings.compute_dtype)
        model = ShardedModel(root, world, mesh, settings, assembly.parts)
    model.notices, model.warnings = found.notices, found.warnings
    attach(root, model, assembly, hooked)
    materialize.initialise(root, blank, world, device)
    return model


@torch.inference_mode(False)
def move_model_to_host(root: nn.Module, model: ShardedModel) -> None:
    """What `root.cpu()` does after a run under DDP. Each rank moves its own pieces, and nothing is gathered."""
    for tensor in (*quantised.weights_of(root), *root.buffers()):
        if isinstance(tensor, ShardedTensor):
            move_to_host(tensor)
            move_to_host(tensor.grad if tensor.is_leaf else None)
            if tensor.is_leaf and type(tensor.grad) is Tensor:
                tensor.grad.data = tensor.grad.to(HOST)
    quantised.move_whole_parts(root, HOST)
    model.leave_device()
    root.to(HOST)


@cache
def patch_torch() -> None:
    """Done for the first sharded or deferred tensor, and never undone: such tensors may outlive their model."""
    patches.enable_foreach(ShardedTensor)
    patches.guard_data_assignment((ShardedTensor, Deferred), _give_memory)
    patches.intercept_autograd_functions(apply_to_plain_weights)
    patches.wrap_backward(parameter_behind, _noting_out_of_memory)
    patches.unwrap_for_compiler(UnshardedParameter, ("_use", "alias"), shown_to_compiler)
    patches.announce_captures(unshard)


def _noting_out_of_memory() -> AbstractContextManager[None]:
    return World.latest.schedule.noting_out_of_memory() if World.latest else nullcontext()


def _give_memory(tensor: ShardedTensor | Deferred) -> None:
    if isinstance(tensor, Deferred):
        tensor.give_memory()
    else:
        give_memory(tensor)


def _reclaim(root: nn.Module, world: World) -> None:
    """A parameter that some rank has made its own becomes ordinary on all, and so starts from rank zero's values."""
    local = ignored_by_ddp(root)
    params = [param for param, name in quantised.weights_of(root).items() if name not in local]
    numbers = list(map(number_of, params))
    counts = Counter(numbers)  # two parameters with one number are tied by their `.data`
    numbers = [number if counts[number] == 1 else 0 for number in numbers]
    extremes = world.control.all_reduce_max([*numbers, *(-number for number in numbers)]) if params else []
    with torch.inference_mode(False):
        for param, greatest, minus_least in zip(params, extremes, extremes[len(params) :], strict=False):
            if not greatest or greatest != -minus_least:
                unshard_parameter(param, HOST)
        for buffer in root.buffers():
            unshard_parameter(buffer)


def _check_ranks_agree(root: nn.Module, world: World, settings: Settings) -> None:
    """Ranks that cut different models would exchange bytes of equal size and train on garbage."""
    local = ignored_by_ddp(root)
    tensors = [item for item in (*root.named_parameters(), *root.named_buffers()) if item[0] not in local]
    facts = [
        f"{name}: {t.dtype}, {'lazy' if nn.parameter.is_lazy(t) else list(t.shape)}, requires_grad={t.requires_grad}"
        + (
            ""
            if t.layout is not torch.strided or nn.parameter.is_lazy(t) or t.is_contiguous()
            else f", strides {t.stride()}"
        )
        for name, t in tensors
    ]
    facts += [f"option {key}: {value}" for key, value in asdict(settings).items()]
    spread = world.schedule.rendezvous("the start of a run", zlib.crc32("\n".join(facts).encode()))
    if spread.least != spread.greatest:
        pairs = itertools.zip_longest(world.control.broadcast(facts), facts)
        own = [(world.control.rank, *pair) for pair in pairs if pair[0] != pair[1]][:1]
        ((rank, ours, theirs),) = world.control.all_reduce(own, lambda first, second: first or second)
        raise RuntimeError(
            f"The ranks differ: rank 0 has ({ours}) where rank {rank} has ({theirs}). Build the same model, with the "
            "same options, on every rank."
        )
