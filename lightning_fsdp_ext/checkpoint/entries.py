"""Loads a checkpoint whose entries have the user's own names, as Fabric's do.

For example, `{"generator": module, "adam": optimizer, "step": 0}` restores the module and the optimizer in place, and
returns the saved value of "step".
"""

import copy
from collections.abc import Iterable
from typing import Any

from torch import Tensor, nn
from torch.optim import Optimizer

from lightning_fsdp_ext.engine import ShardedModel, ShardedTensor, live_models

from . import full, keys, lazy, pretrained
from . import restore as restoring
from .files import Location


def owner(optimizer: Optimizer) -> nn.Module:
    """The sharded module in which the optimizer's parameters have their names."""
    params = keys.parameters_of(optimizer)
    roots = _roots(model for model in live_models() if model.owns_any(params))
    return roots[0] if len(roots) == 1 else nn.ModuleList(roots)


def sharded_modules() -> list[nn.Module]:
    """The root of each sharded model, the latest first."""
    return _roots(reversed(live_models()))


def _roots(models: Iterable[ShardedModel]) -> list[nn.Module]:
    roots = [model.root() for model in models]
    return [root for root in roots if root is not None]


def raw(saved: dict[str, Any], source: str) -> dict[str, Any]:
    """The state dict in a checkpoint that holds nothing else. Directories and safetensors put it under a key."""
    location = Location(source)
    has_key = pretrained.find(location) or location.is_folder()
    if has_key and len(saved) == 1:
        return next(iter(saved.values()))
    return saved


def restore(target: Any, saved: Any, strict: bool) -> None:
    if isinstance(target, nn.Module):
        restoring.weights(target, saved, strict, will_be_sharded=False)
    elif isinstance(target, Optimizer):
        target.load_state_dict(restoring.optimizer_state(saved, target, owner(target)))
    else:
        target.load_state_dict(_in_memory(saved))


def restore_all(targets: dict[str, Any], saved: dict[str, Any], strict: bool) -> tuple[dict[str, Any], dict[str, Any]]:
    """Returns the values for the targets that have no state of their own, and the entries that nothing asked for."""
    missing = [key for key in targets if key not in saved]
    if strict and missing:
        raise KeyError(
            f"The requested state contains a key {missing[0]!r} that does not exist in the loaded checkpoint. To load "
            "the others, set strict=False."
        )
    for key, target in targets.items():
        if key in saved and hasattr(target, "state_dict") and hasattr(target, "load_state_dict"):
            restore(target, saved.pop(key), strict)
    if "optimizer_states" in saved:  # a Trainer's checkpoint
        saved["optimizer_states"] = list(map(keys.by_number, saved["optimizer_states"]))
    rest = _in_memory({key: keys.by_number(value) for key, value in saved.items()})
    values = {key: rest.pop(key) for key in targets if key in rest}
    return values, rest


def _in_memory(value: Any) -> Any:
    """The user may keep these tensors and overwrite the file, so they must not be mapped from it or read it later."""
    storages: dict[int, Any] = {}  # deepcopy's memo, through which views go on sharing their memory

    def copied(tensor: Tensor) -> Tensor:
        if isinstance(tensor, ShardedTensor) or lazy.is_waiting(tensor):
            return tensor
        if isinstance(tensor, lazy.LazyTensor):
            return lazy.read(tensor)
        return copy.deepcopy(tensor, storages)

    return full.replace_tensors(value, copied)
