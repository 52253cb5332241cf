"""Shards a module in place, and moves it off the GPU after its run.

`shard` surveys the module, plans its units, moves its parameters into flat buffers and puts the hooks on. The module,
its parameters and their names stay the same objects throughout, so the user's references to them all hold.
"""

import itertools
import weakref
import zlib
from collections import Counter
from collections.abc import Callable, Set
from contextlib import AbstractContextManager, nullcontext
from dataclasses import asdict
from functools import cache, partial

import torch
from torch import Tensor, nn

from . import experts
from .comm import sync_points
from .compat import graph_inputs, patches, peft
from .compat.device import HOST
from .compat.torch_private import PARAMETERS, ignored_by_ddp, own_parameters
from .core import compiled
from .core.as_needed import CheckpointedAsNeeded
from .core.forward import Enter, HookedModule, Inert, Leave, Parameters
from .core.functions import apply_to_plain_weights, parameter_behind
from .core.recompute import Checkpointed
from .core.unsharded import UnshardedParameter
from .model import ShardedModel, models_of
from .plan import materialize, policy, quantised
from .plan.assemble import Assembly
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
    """Shard `root` in place, on all ranks together. A module that is sharded already is sharded again.

    The `borrowed` parameters belong to another sharded model, which goes on managing them.
    """
    materialize.make_room(root, device)
    mesh = world.mesh(device, settings.shards or world.size)
    tied_blanks = materialize.unblank(root)
    quantised.prepare(root, device)
    _check_ranks_agree(root, world, settings)
    _reclaim(root, world)
    world.schedule.sync(sync_points.SHARDING)  # After this, no rank needs the earlier units.
    for earlier in models_of(root):
        if earlier.root() is root or not earlier.owns_any(borrowed):
            earlier.detach()

    found = survey(root, settings, borrowed, linked(root, world, device))
    expert_layers = experts.find(root, found.sharded, mesh, settings.needs_experts) if settings.expert_parallel else []
    blank, common = materialize.prepare(root, world, tied_blanks)
    chosen = None if settings.units is None else [root.get_submodule(name) for name in settings.units]
    quantised_parts = {tensor: parts for tensor, (_, parts) in found.quantised.items()}
    plans, hooked = policy.plan(root, found.sharded, chosen, quantised_parts)
    plans = experts.set_apart(expert_layers, plans)

    patch_torch()
    assembly = Assembly(found, common, mesh, settings)
    with torch.inference_mode(False), mesh.backend.on_engine_stream(), world.failures.committed:
        with torch.no_grad():
            assembly.add_units(root, plans)
            materialize.read_unsharded(root)
            assembly.add_replicated(root)
        if settings.compute_dtype:
            assembly.add_tied_heads(hooked, settings.compute_dtype)
        model = ShardedModel(root, found.names, world, assembly.runtime())
    model.notices = found.notices
    model.warnings = found.warnings
    _add_hooks(root, model, assembly, hooked)
    for layer in expert_layers:
        vars(layer.called)["forward"] = experts.ParallelForward(layer, model.forward)
        _on_detach(model, layer.called, experts.restore_forward)
    _add_checkpointing(root, model, set(hooked))
    materialize.initialise(root, blank, world, device)
    return model


@torch.inference_mode(False)
def move_model_to_host(root: nn.Module, model: ShardedModel) -> None:
    """What `root.cpu()` does after a run under DDP. Each rank moves its own local shards, and nothing is gathered."""
    for tensor in (*quantised.weights_of(root), *root.buffers()):
        if not isinstance(tensor, ShardedTensor):
            continue
        move_to_host(tensor)
        grad = tensor.grad if tensor.is_leaf else None
        if type(grad) is Tensor:
            grad.data = grad.to(HOST)
        else:
            move_to_host(grad)
    quantised.move_whole_parts(root, HOST)
    model.runtime.free_flat_buffers()
    root.to(HOST)


# Before sharding.


def _check_ranks_agree(root: nn.Module, world: World, settings: Settings) -> None:
    """Ranks that shard different models would exchange bytes of equal size, and train on garbage."""
    rank_local = ignored_by_ddp(root)
    tensors = itertools.chain(root.named_parameters(), root.named_buffers())
    facts = [f"{name}: {_described(tensor)}" for name, tensor in tensors if name not in rank_local]
    facts += [f"option {key}: {value}" for key, value in asdict(settings).items()]
    if world.schedule.sync(sync_points.RUN_START, zlib.crc32("\n".join(facts).encode())).is_equal:
        return
    pairs = itertools.zip_longest(world.control.broadcast(facts), facts)
    differences = ((world.control.rank, first, own) for first, own in pairs if first != own)
    rank, first, other = world.control.all_reduce(next(differences, ()), lambda earlier, later: earlier or later)  # type: ignore[misc]
    raise RuntimeError(
        f"The ranks differ: rank 0 has ({first}) where rank {rank} has ({other}). Build the same model, with the "
        "same options, on every rank."
    )


def _described(tensor: Tensor) -> str:
    if nn.parameter.is_lazy(tensor):
        return f"{tensor.dtype}, lazy, requires_grad={tensor.requires_grad}"
    text = f"{tensor.dtype}, {list(tensor.shape)}, requires_grad={tensor.requires_grad}"
    if tensor.layout is torch.strided and not tensor.is_contiguous():
        text += f", strides {tensor.stride()}"
    return text


def _reclaim(root: nn.Module, world: World) -> None:
    """A parameter that some rank has made its own becomes ordinary on all, and so starts from rank zero's values."""
    rank_local = ignored_by_ddp(root)
    tensors = [tensor for tensor, name in quantised.weights_of(root).items() if name not in rank_local]
    numbers = list(map(number_of, tensors))
    counts = Counter(numbers)
    numbers = [number if counts[number] == 1 else 0 for number in numbers]  # Two with one number are tied by `.data`.
    extremes = world.control.all_reduce_max([*numbers, *(-number for number in numbers)]) if tensors else []
    with torch.inference_mode(False):
        for tensor, greatest, minus_least in zip(tensors, extremes, extremes[len(tensors) :], strict=False):
            if not greatest or greatest != -minus_least:
                unshard_parameter(tensor, HOST)
        for buffer in root.buffers():
            unshard_parameter(buffer)


# Hooks. `ShardedModel.detach` undoes each.


def _add_hooks(root: nn.Module, model: ShardedModel, assembly: Assembly, hooked: list[nn.Module]) -> None:
    for module in root.modules():
        weights = assembly.weights_of(module)
        if weights and not isinstance(own_parameters(module), Parameters):
            setattr(module, PARAMETERS, Parameters(module, model.forward, weights))
            _on_detach(model, module, lambda module: setattr(module, PARAMETERS, dict(own_parameters(module).items())))
        if isinstance(module, nn.RNNBase) and any(map(assembly.weights_of, module.modules())):
            vars(module)["flatten_parameters"] = Inert()  # cuDNN would move the weights out of their buffer.
            _on_detach(model, module, lambda module: vars(module).pop("flatten_parameters"))
        if model.settings.compute_dtype and peft.skip_cast_under_autocast(module, model.mesh.device.type):
            _on_detach(model, module, peft.cast_again)
    boundaries = set(hooked)
    for module in dict.fromkeys([root, *hooked]):  # The root's hooks set the phase, also where it has no weights.
        called = _hooked_module(module, model, boundaries) if module in boundaries else HookedModule(model.forward, [])
        model.undo.append(module.register_forward_pre_hook(Enter(called, model), prepend=True).remove)
        model.undo.append(module.register_forward_hook(Leave(called), always_call=True).remove)


def _add_checkpointing(root: nn.Module, model: ShardedModel, boundaries: set[nn.Module]) -> None:
    def add(module: nn.Module, kind: Callable[..., Checkpointed]) -> None:
        if not isinstance(vars(module).get("forward"), Checkpointed):  # Another model that shares it may have done so.
            vars(module)["forward"] = kind(module, _hooked_module(module, model, boundaries), model.mesh.device)
            _on_detach(model, module, _restore_forward)

    settings = model.settings
    for name in settings.checkpointed:
        kind = partial(CheckpointedAsNeeded, name=name) if settings.recomputes_as_needed else Checkpointed
        add(root.get_submodule(name), kind)
    if not settings.replicate:
        # Autograd would hold each dequantised weight until backward, so such a layer dequantises it again.
        for module in filter(_is_quantised_leaf, root.modules()):
            add(module, Checkpointed)


def _hooked_module(module: nn.Module, model: ShardedModel, boundaries: set[nn.Module]) -> HookedModule:
    return HookedModule(model.forward, list(dict.fromkeys(policy.below(module, boundaries))))


def _is_quantised_leaf(module: nn.Module) -> bool:
    has_children = next(module.children(), None) is not None
    return not has_children and any(map(quantised.is_wrapper, module.parameters(recurse=False)))


def _on_detach(model: ShardedModel, module: nn.Module, undo: Callable[[nn.Module], object]) -> None:
    reference = weakref.ref(module)

    def undo_if_alive() -> None:
        if (alive := reference()) is not None:
            undo(alive)

    model.undo.append(undo_if_alive)


def _restore_forward(module: nn.Module) -> None:
    forward = vars(module).get("forward")
    if isinstance(forward, Checkpointed):
        del vars(module)["forward"]
        if forward.replaced:
            vars(module)["forward"] = forward.replaced


# Patches.


@cache
def patch_torch() -> None:
    """Done for the first sharded or deferred tensor, and never undone, since such tensors may outlive their model."""
    patches.enable_foreach(ShardedTensor)
    patches.guard_data_assignment((ShardedTensor, Deferred), _give_memory)
    patches.intercept_autograd_functions(apply_to_plain_weights)
    patches.wrap_backward(parameter_behind, _noting_out_of_memory)
    graph_inputs.show_as_opaque(ShardedTensor)
    graph_inputs.show_as_parameter(UnshardedParameter, compiled.RULES)
    patches.announce_captures(unshard)
    patches.announce_uncaught(_explain)


def _noting_out_of_memory() -> AbstractContextManager[None]:
    return World.latest.failures.noting_out_of_memory() if World.latest else nullcontext()


def _explain(error: BaseException) -> None:
    """Under Fabric the loss is computed in the user's own loop, where nothing else of ours sees an error."""
    if World.latest:
        World.latest.failures.explain(error)


def _give_memory(tensor: ShardedTensor | Deferred) -> None:
    if isinstance(tensor, Deferred):
        tensor.give_memory()
    else:
        give_memory(tensor)
