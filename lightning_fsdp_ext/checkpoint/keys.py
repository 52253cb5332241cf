"""Translates the keys of weights and of optimizer state between their spellings.

A checkpoint must load whichever modules were compiled or wrapped when it was saved, so keys are compared without the
wrappers' names: `net._orig_mod.head.weight` is `net.head.weight`. torch keys optimizer state by a parameter's number,
and the sharded format keys it by name: `state[0]` becomes `state["net.head.weight"]`.
"""

import re
from collections import OrderedDict
from collections.abc import Callable, Mapping
from typing import Any

from torch import Tensor, nn
from torch.optim import Optimizer

from lightning_fsdp_ext.engine import torch_private

# What torch.compile and torch's checkpoint wrapper put into the names of their children.
_WRAPPER = re.compile(rf"(?<![^.])({torch_private.COMPILED_CHILD}|{torch_private.CHECKPOINTED_CHILD})(\.|$)")


def bare(key: str) -> str:
    """The key without the names of wrappers."""
    if not _WRAPPER.search(key):
        return key
    return _WRAPPER.sub("", key).removesuffix(".")


def without_wrappers(state_dict: Any) -> Any:
    return _renamed(state_dict, bare)


def for_module(state_dict: Any, module: nn.Module) -> Any:
    """The keys as this module spells them, whichever parts were compiled when they were saved."""
    # An inner module comes after its wrapper, and so wins.
    paths = {bare(name): name for name, _ in module.named_modules(remove_duplicate=False)}

    def spelled(key: str) -> str:
        key = bare(key)
        module_path = key
        while module_path not in paths:
            module_path = module_path.rpartition(".")[0]
        attribute = key.removeprefix(module_path).removeprefix(".")
        return ".".join(part for part in (paths[module_path], attribute) if part)

    return _renamed(state_dict, spelled)


def parameters_of(optimizer: Optimizer) -> list[Tensor]:
    return [param for group in optimizer.param_groups for param in group["params"]]


def parameter_names(optimizer: Optimizer, module: nn.Module) -> list[str]:
    """The names of `parameters_of(optimizer)`. A parameter outside `module` is named by its number."""
    names: dict[Tensor, str] = {param: bare(name) for name, param in module.named_parameters()}
    return [names.get(param, f"#{number}") for number, param in enumerate(parameters_of(optimizer))]


def is_standard(state: Any) -> bool:
    """Whether this has the form of `Optimizer.state_dict()`."""
    return isinstance(state, Mapping) and isinstance(state.get("state"), Mapping) and bool(state.get("param_groups"))


def members(state: Mapping[str, Any]) -> list[Any]:
    """The keys of the parameters in an optimizer's state dict, in the order of its groups."""
    return [key for group in state["param_groups"] for key in group["params"]]


def by_name(state: Mapping[str, Any], names: list[str]) -> dict[str, Any]:
    numbers = members(state)
    if len(names) != len(numbers):  # a hook changed the groups
        names = [f"#{number}" for number in numbers]
    return _rekeyed(state, dict(zip(numbers, names, strict=True)))


def by_number(state: Any, names: list[str] | None = None) -> Any:
    """Key a state dict by number, as torch's optimizers need. The numbers follow `names`, or else the saved order."""
    if not is_standard(state) or not all(isinstance(key, str) for key in members(state)):
        return state
    saved = members(state)
    if names is None:
        return _rekeyed(state, {key: number for number, key in enumerate(saved)})
    if unmatched := sorted(set(names) ^ set(map(bare, saved))):
        raise ValueError(
            f"The optimizer and the checkpoint's optimizer differ in these parameters: {', '.join(unmatched)}."
        )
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
    versions = getattr(state_dict, torch_private.MODULE_VERSIONS, None)
    if versions is not None:
        renamed_versions = OrderedDict((rename(key), value) for key, value in versions.items())
        setattr(result, torch_private.MODULE_VERSIONS, renamed_versions)
    return result
