"""Shards derived tensors, such as an EMA of a weight, again after a resume.

A checkpoint holds each derived tensor whole, with the name of its weight as an attribute. The user's hooks receive it
before the model is sharded, and may keep it anywhere. So it is loaded as a waiting `LazyTensor`, and later becomes a
sharded tensor in place. It does so on all ranks or on none.

For example, a callback runs `self.ema = state["ema"].clone().cuda()`, which reads nothing. Once the model is sharded,
`self.ema` is sharded like its weight, and each rank has read only its local shard.
"""

from collections import Counter
from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor, nn

from lightning_fsdp_ext.engine import become, has_local_shard, is_derived, shard_like, weight_name

from . import full, lazy
from .team import Team, open_world

_WEIGHT = "fsdp_ext_sharded_like"  # the attribute that names the weight in a checkpoint


def mark(value: Any) -> None:
    """Before a save: give each derived tensor in `value` the name of its weight, as an attribute that is saved."""
    for tensor in full.find_tensors(value):
        if has_local_shard(tensor) and is_derived(tensor) and _is_outside_autograd(tensor):
            setattr(tensor, _WEIGHT, weight_name(tensor))


def make_waiting(checkpoint: dict[str, Any]) -> bool:
    """After a load: make the marked tensors wait for `shard`. Returns whether there are any."""
    marked = [each for each in full.find_tensors(checkpoint) if type(each) is Tensor and _WEIGHT in vars(each)]
    for position, tensor in enumerate(filter(_is_outside_autograd, marked)):
        weight = vars(tensor).pop(_WEIGHT)
        lazy.make_waiting(tensor, lazy.Waiting(position, weight))
    return bool(marked)


@torch.inference_mode(False)
def shard(modules: Iterable[nn.Module]) -> None:
    """Shard the waiting tensors, on all ranks together. If several modules have a weight's name, the first counts."""
    weights: dict[str, Tensor] = {}
    for module in modules:
        for param in filter(has_local_shard, module.parameters()):
            weights.setdefault(weight_name(param), param)

    # A key identifies a checkpoint's tensor, or a copy that a hook has made of it, in the same way on every rank.
    copies: Counter[Any] = Counter()
    waiting: dict[Any, tuple[Tensor | None, list[lazy.LazyTensor]]] = {}
    for label, views in lazy.take_waiting():
        kind = (label, views[0].dtype, views[0].device.type)
        copies[kind] += 1
        waiting[kind, copies[kind]] = (weights.get(label.weight), views)
    fitting = {key for key, (weight, views) in waiting.items() if all(_fits(each, weight) for each in views)}
    # A tensor that only some ranks have kept must stay whole.
    everywhere = Team().agree("a load", lambda: fitting, set.intersection)

    for key in sorted(everywhere, key=repr):
        weight, views = waiting.pop(key)
        sharded = shard_like(views[0], weight, views[0].device)  # type: ignore[arg-type]
        for view in views:
            become(view, sharded.data)
    for _, views in waiting.values():
        for view in views:
            view.realise()
    if world := open_world():
        world.schedule.number_new_tensors()


def _is_outside_autograd(tensor: Tensor) -> bool:
    return not tensor.requires_grad and not isinstance(tensor, nn.Parameter)


def _fits(tensor: lazy.LazyTensor, weight: Tensor | None) -> bool:
    if weight is None or not (tensor.is_common and _is_outside_autograd(tensor)):
        return False
    return tensor.shape == weight.shape and tensor.is_contiguous()
