"""The engine's front door."""

import itertools
import zlib
from dataclasses import asdict

import torch
from torch import nn

from .build import materialize, policy
from .build.assemble import Assembly
from .build.attach import attach
from .build.survey import survey
from .comm.world import World
from .runtime.model import ShardedModel, models_of
from .settings import Settings
from .tensor.sharded import patch_torch
from .torch_compat import ignored_by_ddp


def shard(root: nn.Module, world: World, device: torch.device, settings: Settings) -> ShardedModel:
    """Shard `root` in place, on all ranks together. A module that is sharded already is cut anew."""
    mesh = world.mesh(device, settings.shards or world.size)
    _check_ranks_agree(root, world, settings)
    found = survey(root, settings, device)
    blank, common = materialize.prepare(root, world)
    for earlier in models_of(root):
        earlier.detach()
    patch_torch()
    chosen = None if settings.units is None else [root.get_submodule(name) for name in settings.units]
    units, hooked = policy.plan(root, found.sharded, chosen)
    assembly = Assembly(found, common, mesh, settings)
    with torch.inference_mode(False):
        with torch.no_grad():
            for unit in units:
                assembly.add_unit(unit)
            materialize.read_unsharded(root)
            assembly.add_replicated(root)
        if settings.compute_dtype:
            assembly.add_tied_heads(hooked, settings.compute_dtype)
        model = ShardedModel(root, world, mesh, settings, assembly.parts)
    model.notices, model.warnings = found.notices, found.warnings
    attach(root, model, assembly, hooked)
    materialize.initialise(root, blank, world, device)
    return model


def _check_ranks_agree(root: nn.Module, world: World, settings: Settings) -> None:
    """Ranks that cut different models would exchange bytes of equal size and train on garbage."""
    local = ignored_by_ddp(root)
    tensors = [item for item in (*root.named_parameters(), *root.named_buffers()) if item[0] not in local]
    facts = [
        f"{name}: {t.dtype}, {'lazy' if nn.parameter.is_lazy(t) else list(t.shape)}, requires_grad={t.requires_grad}"
        for name, t in tensors
    ]
    facts += [f"option {key}: {value}" for key, value in asdict(settings).items()]
    spread = world.schedule.rendezvous("the start of a run", zlib.crc32("\n".join(facts).encode()))
    if spread.least != spread.greatest:
        first, *others = world.control.all_gather_object(facts)
        rank, theirs = next((rank, other) for rank, other in enumerate(others, 1) if other != first)
        ours, theirs = next(pair for pair in itertools.zip_longest(first, theirs) if pair[0] != pair[1])
        raise RuntimeError(
            f"The ranks differ: rank 0 has ({ours}) where rank {rank} has ({theirs}). Build the same model, with the "
            "same options, on every rank."
        )
