"""Tensors that were derived from a weight and sharded like it, such as an EMA, are sharded again after a resume.

A checkpoint holds each of them whole, with the name of its weight as an attribute. Hooks get it before the model is
sharded, and keep it wherever they like. So it is read on demand, and turns into a sharded tensor in place.
"""

from collections import Counter
from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor, nn

from lightning_fsdp_ext.engine import become, has_local_shard, is_derived, shard_like, weight_name

from . import full, lazy
from .team import Team, open_world

_WEIGHT = "fsdp_ext_sharded_like"  # the attribute


def mark(value: Any) -> None:
    """Ahead of a save, which keeps the attributes of tensors."""
    for tensor in full.find_tensors(value):
        if has_local_shard(tensor) and is_derived(tensor) and _is_bare(tensor):
            setattr(tensor, _WEIGHT, weight_name(tensor))


def hold_back(checkpoint: dict[str, Any]) -> bool:
    """Make the marked tensors wait for `shard`. Returns whether there are any."""
    marked = [each for each in full.find_tensors(checkpoint) if type(each) is Tensor and _WEIGHT in vars(each)]
    for position, tensor in enumerate(filter(_is_bare, marked)):
        lazy.make_waiting(tensor, lazy.Waiting(position, vars(tensor).pop(_WEIGHT)))
    return bool(marked)


@torch.inference_mode(False)
def shard(modules: Iterable[nn.Module]) -> None:
    """On all ranks together. The first module that has a weight of the name counts."""
    weights: dict[str, Tensor] = {}
    for module in modules:
        for param in filter(has_local_shard, module.parameters()):
            weights.setdefault(weight_name(param), param)

    # Each key names one tensor of the checkpoint, or one copy that a hook has made of it.
    copies: Counter[Any] = Counter()
    waiting: dict[Any, tuple[Tensor | None, list[lazy.LazyTensor]]] = {}
    for label, aliases in lazy.take_waiting():
        kind = label, aliases[0].dtype, aliases[0].device.type
        copies[kind] += 1
        waiting[kind, copies[kind]] = weights.get(label.weight), aliases
    fitting = {key for key, (weight, aliases) in waiting.items() if all(_fits(each, weight) for each in aliases)}
    # A tensor that only some ranks have kept must stay whole.
    everywhere = Team().agree("a load", lambda: fitting, set.intersection)

    for key in sorted(everywhere, key=repr):
        weight, aliases = waiting.pop(key)
        sharded = shard_like(aliases[0], weight, aliases[0].device)  # type: ignore[arg-type]
        for alias in aliases:
            become(alias, sharded.data)
    for _, aliases in waiting.values():
        for alias in aliases:
            alias.realise()
    if world := open_world():
        world.schedule.number_newcomers()


def _is_bare(tensor: Tensor) -> bool:
    return not tensor.requires_grad and not isinstance(tensor, nn.Parameter)


def _fits(tensor: lazy.LazyTensor, weight: Tensor | None) -> bool:
    if weight is None or not (tensor.is_common and _is_bare(tensor)):
        return False
    return tensor.shape == weight.shape and tensor.is_contiguous()
