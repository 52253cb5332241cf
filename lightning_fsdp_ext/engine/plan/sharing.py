"""Finds the parameters whose memory another tensor shares. Sharding would cut that link, so they stay whole."""

import gc
import zlib
from collections import Counter
from collections.abc import Iterable
from typing import NamedTuple

import torch
from torch import Tensor, nn

from ..compat.torch_private import REPARAMETRIZED, storage_users
from ..layout import extent
from ..world import World
from . import quantised


class Links(NamedTuple):
    """Names of parameters, by where the other tensor is."""

    inside: set[str]  # a parameter or buffer of the model, as with `a.weight = nn.Parameter(b.weight.t())`
    outside: set[str]  # anywhere else, as in a state dict


def linked(root: nn.Module, world: World, device: torch.device) -> Links:
    """Those on any rank. DDP's own move to `device` cuts the links of a tensor that is elsewhere."""
    names: dict[Tensor, str] = {param: name for name, param in root.named_parameters()}
    tensors = [tensor for tensor in (*names, *root.buffers()) if _has_memory(tensor) and tensor.device == device]
    packed = {param for layer in root.modules() if quantised.holds_any(layer) for param in layer.parameters(False)}
    # spectral_norm renews its own alias of a weight in each call.
    plain = [t for t in tensors if t in names and t not in packed and not names[t].endswith(REPARAMETRIZED)]
    if _aliased(plain, tensors):
        gc.collect()  # an alias that is garbage already must not keep its parameter whole
    inside = {names[tensor] for tensor in _overlapping(tensors) if tensor in names}
    links = Links(inside, {names[param] for param in _aliased(plain, tensors)} - inside)
    spread = world.schedule.rendezvous("a look for shared memory", zlib.crc32(repr([*map(sorted, links)]).encode()))
    if spread.least == spread.greatest:
        return links
    return world.control.all_reduce(links, lambda a, b: Links(a.inside | b.inside, a.outside | b.outside))


def _has_memory(tensor: Tensor) -> bool:
    return type(tensor) in (Tensor, nn.Parameter) and tensor.layout is torch.strided and tensor.numel() > 0


def _aliased(params: Iterable[Tensor], tensors: list[Tensor]) -> list[Tensor]:
    """Those whose storage has more users than the model's own `tensors` that lie in it."""
    counts = Counter(tensor.untyped_storage() for tensor in tensors)
    return [param for param in params if storage_users(storage := param.untyped_storage()) > counts[storage]]


def _overlapping(tensors: list[Tensor]) -> set[Tensor]:
    found: set[Tensor] = set()
    furthest, end = None, 0  # of those so far, the tensor that ends last, and where
    for tensor in sorted(tensors, key=Tensor.data_ptr):
        if furthest is not None and tensor.data_ptr() < end:
            found.update((furthest, tensor))
        own_end = tensor.data_ptr() + extent(tensor.shape, tensor.stride()) * tensor.itemsize
        if own_end > end:
            furthest, end = tensor, own_end
    return found
