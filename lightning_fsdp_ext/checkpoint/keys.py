"""The keys of weights and of optimizer state: with or without wrappers, by number or by name."""

import re
from collections import OrderedDict
from collections.abc import Callable, Mapping
from typing import Any

from torch import nn
from torch.optim import Optimizer

from lightning_fsdp_ext.engine import torch_private

# What torch.compile and torch's checkpoint wrapper put into the names of their children.
_WRAPPER = re.compile(rf"(?<![^.])({torch_private.COMPILED_CHILD}|{torch_private.CHECKPOINTED_CHILD})(\.|$)")


def bare(key: str) -> str:
    return _WRAPPER.sub("", key).removesuffix(".") if _WRAPPER.search(key) else key


def without_wrappers(state_dict: Any) -> Any:
    return _renamed(state_dict, bare)


def for_module(state_dict: Any, module: nn.Module) -> Any:
    """The keys as this module spells them, whichever parts were compiled when they were saved."""
    # An inner module comes after its wrapper, and so wins.
    paths = {bare(name): name for name, _ in module.named_modules(remove_duplicate=False)}

    def spelled(key: str) -> str:
        prefix = key = bare(key)
        while prefix not in paths:
            prefix = prefix.rpartition(".")[0]
        return ".".join(filter(None, (paths[prefix], key[len(prefix) :].removeprefix("."))))

    return _renamed(state_dict, spelled)


def parameter_names(optimizer: Optimizer, module: nn.Module) -> list[str]:
    """In the order of the optimizer's groups."""
    names = {param: bare(name) for name, param in module.named_parameters()}
    params = [param for group in optimizer.param_groups for param in group["params"]]
    return [names.get(param, f"#{number}") for number, param in enumerate(params)]


def is_standard(state: Any) -> bool:
    return isinstance(state, Mapping) and isinstance(state.get("state"), Mapping) and bool(state.get("param_groups"))


def members(state: Mapping[str, Any]) -> list[Any]:
    return [key for group in state["param_groups"] for key in group["params"]]


def by_name(state: Mapping[str, Any], names: list[str]) -> dict[str, Any]:
    numbers = members(state)
    if len(names) != len(numbers):  # a hook changed the groups
        names = [f"#{number}" for number in numbers]
    return _rekeyed(state, dict(zip(numbers, names, strict=True)))


def by_number(state: Any, names: list[str] | None = None) -> Any:
    """State that is keyed by name, as torch's optimizers take it: in the order of `names`, or else in its own."""
    if not is_standard(state) or not all(isinstance(key, str) for key in members(state)):
        return state
    saved = members(state)
    if names is None:
        return _rekeyed(state, {key: number for number, key in enumerate(saved)})
    if odd := sorted(set(names) ^ set(map(bare, saved))):
        raise ValueError(f"The optimizer and the checkpoint's optimizer differ in these parameters: {', '.join(odd)}.")
    numbers = {name: number for number, name in enumerate(names)}
    state = _rekeyed(state, {key: numbers[bare(key)] for key in saved})
    for group in state["param_groups"]:
        group["params"].sort()
    if members(state) != list(range(len(names))):
        raise ValueError("The optimizer and the checkpoint's optimizer put their parameters into different groups.")
    return state


def _rekeyed(state: Mapping[str, Any], new: dict[Any, Any]) -> dict[str, Any]:
    groups = [{**group, "params": [new[key] for key in group["params"]]} for group in state["param_groups"]]
    return {
        **state,
        "state": {new.get(key, key): value for key, value in state["state"].items()},
        "param_groups": groups,
    }


def _renamed(state_dict: Any, rename: Callable[[str], str]) -> Any:
    if all(rename(key) == key for key in state_dict):
        return state_dict
    result: Any = OrderedDict((rename(key), value) for key, value in state_dict.items())
    if (versions := getattr(state_dict, torch_private.MODULE_VERSIONS, None)) is not None:
        setattr(
            result, torch_private.MODULE_VERSIONS, OrderedDict((rename(key), value) for key, value in versions.items())
        )
    return result
