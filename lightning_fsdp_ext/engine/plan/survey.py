"""Decides how each parameter is stored: sharded or replicated, and gathered in which dtype.

A parameter is sharded unless that would change what the program does under DDP. Sharding gives a parameter new memory,
so after `b.weight = nn.Parameter(a.weight.t())` a step on one weight would no longer show in the other. Both are
therefore replicated, and the user is told. What can be neither sharded nor replicated is refused. All ranks must reach
the same decisions.
"""

import gc
import zlib
from collections import Counter, defaultdict
from collections.abc import Iterator, Set
from dataclasses import dataclass, field
from typing import NamedTuple

import torch
from torch import Tensor, nn

from ..comm import sync_points
from ..compat.libraries import is_cast_use, is_reparametrized, is_scripted, is_wrapped_by_fsdp
from ..compat.torch_private import NormBase, has_python_dispatch, ignored_by_ddp, is_shared_with_others
from ..layout import extent
from ..settings import Settings
from ..tensor.contents import Deferred
from ..tensor.sharded import ShardedTensor
from ..world import World
from . import quantised

_FLOATS = (torch.float64, torch.float32, torch.bfloat16, torch.float16)
_NAMES_SHOWN = 5  # in one message


@dataclass
class Survey:
    names: dict[Tensor, str]  # every parameter that the engine manages
    quantised: dict[Tensor, tuple[nn.Module, list[Tensor]]]  # for each quantised weight, its layer and its parts
    sharded: set[Tensor] = field(default_factory=set)
    cast: set[Tensor] = field(default_factory=set)  # the sharded parameters that are gathered in the compute dtype
    notices: list[str] = field(default_factory=list)
    warnings: list[str] = field(default_factory=list)


class Links(NamedTuple):
    """The names of the parameters whose memory another tensor shares, by where that tensor is."""

    inside: set[str]  # it is a parameter or buffer of the model
    outside: set[str]  # it is anywhere else, such as in a state dict


def survey(root: nn.Module, settings: Settings, borrowed: Set[Tensor], linked: Links) -> Survey:
    """The `borrowed` parameters belong to another sharded model, and are left out."""
    _refuse_unsupported(root)
    rank_local = ignored_by_ddp(root)
    weights = quantised.weights_of(root)
    found = Survey(
        names={param: name for param, name in weights.items() if name not in rank_local and param not in borrowed},
        quantised={param: (layer, parts) for layer, param, parts in _quantised_weights(root)},
    )
    if settings.replicate:
        return found
    replicated = _choose_replicated(root, settings, linked, found)
    found.sharded = {param for param in found.names if param not in replicated and param.numel() > 1}
    if settings.compute_dtype:
        castable = _FLOATS if settings.cast_all else (torch.float32,)
        candidates = found.sharded - _never_cast(root, settings.cast_all)
        found.cast = {param for param in candidates if param.dtype in castable}
    return found


def _quantised_weights(root: nn.Module) -> Iterator[tuple[nn.Module, Tensor, list[Tensor]]]:
    """Each quantised weight, with its layer before it and its parts after it."""
    for layer in root.modules():
        for param in layer.parameters(recurse=False):
            if parts := quantised.parts(layer, param):
                yield layer, param, list(parts.values())


# What is refused.


def _refuse_unsupported(root: nn.Module) -> None:
    for name, module in root.named_modules():
        if is_wrapped_by_fsdp(module):
            raise ValueError(
                f"{name or 'The model'} is already wrapped by torch's FSDP. Remove that call and use auto_wrap_policy."
            )
        if isinstance(module, (nn.Embedding, nn.EmbeddingBag)) and module.sparse and module.weight.requires_grad:
            raise ValueError(f"{name} has sparse gradients, which cannot be sharded. Use sparse=False.")
    for name, param in root.named_parameters():
        if nn.parameter.is_lazy(param):
            raise ValueError(f"{name} is a lazy parameter with no shape yet. Run one forward before the Trainer does.")
        if kind := _unsupported_kind(param):
            raise ValueError(f"{name} is a {kind}, which can be neither sharded nor replicated. Use a plain parameter.")


def _unsupported_kind(param: Tensor) -> str | None:
    is_known_subclass = isinstance(param, (ShardedTensor, Deferred)) or quantised.is_wrapper(param)
    if has_python_dispatch(param) and not is_known_subclass:
        return type(param).__name__
    if param.is_quantized or param.is_sparse:
        return f"{param.layout} {param.dtype} tensor"
    return None


# What is replicated.


def _choose_replicated(root: nn.Module, settings: Settings, linked: Links, found: Survey) -> set[Tensor]:
    """Also adds to `found` a notice or a warning about those that the user would expect to be sharded."""
    names = found.names
    replicated: set[Tensor] = {param for name in settings.ignored for param in root.get_submodule(name).parameters()}
    by_reason: dict[str, list[str]] = defaultdict(list)

    shared_outside = [param for param, name in names.items() if name in linked.outside and param not in replicated]
    replicated.update(shared_outside)
    if worth_sharding := [names[param] for param in shared_outside if param.numel() > 1]:
        found.warnings.append(
            f"Other tensors share the memory of {_listed(worth_sharding)}, as those from .data, detach() or "
            "state_dict() do. So that they follow training as under DDP, these parameters are not sharded. To shard "
            "them, delete or clone() those tensors first, or take them after the setup."
        )

    for param, name in names.items():
        if name in linked.inside:
            replicated.add(param)
            by_reason["parameters that share memory with another, or with a buffer"].append(name)

    for layer, param, parts in _quantised_weights(root):
        is_replicated = param in replicated
        replicated.update(part for part in parts if is_replicated or part.numel() <= quantised.SMALL)
        if not quantised.is_wrapper(param):  # such a layer converts its bias in place, in forward
            replicated.update(other for other in layer.parameters(recurse=False) if other is not param)

    for module in root.modules():
        for param in module.parameters(recurse=False):
            is_undecided = param in names and param not in replicated and param not in found.quantised
            if is_undecided and (reason := _reason_to_replicate(module, param)):
                replicated.add(param)
                by_reason[reason].append(names[param])

    found.notices += [f"Not sharded, as {reason}: {_listed(group)}" for reason, group in by_reason.items()]
    return replicated


def _reason_to_replicate(module: nn.Module, param: Tensor) -> str | None:
    if is_scripted(module):
        return "parameters of a scripted module"
    if type(param) not in (nn.Parameter, ShardedTensor) and not isinstance(param, Deferred):
        return f"parameters of type {type(param).__name__}"
    if param.is_complex():
        return "complex parameters"
    return None


def _listed(names: list[str]) -> str:
    shown = ", ".join(names[:_NAMES_SHOWN])
    hidden = len(names) - _NAMES_SHOWN
    return f"{shown} and {hidden} more" if hidden > 0 else shown


# What is gathered in its own dtype.


def _never_cast(root: nn.Module, cast_all: bool) -> set[Tensor]:
    """The parts of quantised weights, and the parameters that at least one module needs in their own dtype."""
    found = {part for _, _, parts in _quantised_weights(root) for part in parts}
    for module in root.modules():
        for name, param in module.named_parameters(recurse=False, remove_duplicate=False):
            if not _may_cast(module, name, cast_all):
                found.add(param)
    return found


def _may_cast(module: nn.Module, name: str, cast_all: bool) -> bool:
    if cast_all:
        # Batch normalization's kernels need their weights in the dtype of the running statistics.
        return not (isinstance(module, NormBase) and module.track_running_stats)
    return is_cast_use(module, name)


# What shares memory.


def linked(root: nn.Module, world: World, device: torch.device) -> Links:
    """The parameters whose memory is shared on any rank. All ranks call this together."""
    links = _links_on_this_rank(root, device)
    digest = zlib.crc32(repr([sorted(links.inside), sorted(links.outside)]).encode())
    spread = world.schedule.sync(sync_points.SHARED_MEMORY, digest)
    if spread.least == spread.greatest:
        return links
    return world.control.all_reduce(links, lambda a, b: Links(a.inside | b.inside, a.outside | b.outside))


def _links_on_this_rank(root: nn.Module, device: torch.device) -> Links:
    names: dict[Tensor, str] = {param: name for name, param in root.named_parameters()}
    # Under DDP, a tensor that is elsewhere stops sharing its memory when the model moves to `device`.
    tensors = [tensor for tensor in (*names, *root.buffers()) if _has_memory(tensor) and tensor.device == device]
    inside = {names[tensor] for tensor in _overlapping(tensors) if tensor in names}

    # Quantised layers and spectral_norm keep second references to their weights, but renew them by themselves.
    quantised_layers = filter(quantised.holds_any, root.modules())
    exempt: set[Tensor] = {param for layer in quantised_layers for param in layer.parameters(recurse=False)}
    exempt.update(param for param, name in names.items() if is_reparametrized(name))
    params = [tensor for tensor in tensors if tensor in names and tensor not in exempt]
    if _shared_outside(params, tensors):
        gc.collect()  # a tensor that is garbage already must not keep its parameter from being sharded
    outside = {names[param] for param in _shared_outside(params, tensors)}
    return Links(inside, outside - inside)


def _has_memory(tensor: Tensor) -> bool:
    return type(tensor) in (Tensor, nn.Parameter) and tensor.layout is torch.strided and tensor.numel() > 0


def _shared_outside(params: list[Tensor], model_tensors: list[Tensor]) -> list[Tensor]:
    """The `params` whose storage is also used by a tensor that is not one of the model's."""
    users = Counter(tensor.untyped_storage() for tensor in model_tensors)
    return [param for param in params if is_shared_with_others(param, known_users=users[param.untyped_storage()])]


def _overlapping(tensors: list[Tensor]) -> set[Tensor]:
    """The tensors whose range of addresses overlaps another's. One sweep, by rising address, finds them all."""
    found: set[Tensor] = set()
    furthest = None  # of the tensors so far, the one that ends last
    furthest_end = 0
    for tensor in sorted(tensors, key=Tensor.data_ptr):
        start = tensor.data_ptr()
        end = start + extent(tensor.shape, tensor.stride()) * tensor.itemsize
        if furthest is not None and start < furthest_end:
            found.update((furthest, tensor))
        if end > furthest_end:
            furthest = tensor
            furthest_end = end
    return found
