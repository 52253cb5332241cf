"""Finds a model's experts modules, and plans their units. It changes nothing.

Invariant: no shard boundary falls inside an expert, and all weights of one module are cut between the same experts.
For example, 5 experts on 3 ranks lie as (0, 1), (2, 3), (4), and 2 experts on 3 ranks as (0), (1), ().
"""

import inspect
from collections.abc import Mapping, Set
from typing import NamedTuple

from torch import Tensor, nn

from ..comm.mesh import Mesh
from ..compat import peft
from ..layout import memory_order
from ..plan.policy import UnitPlan

_NONE_FOUND = (
    "expert_parallel=True found no experts in this model. It looks for a module whose forward takes (hidden_states, "
    "top_k_index, top_k_weights), and whose own 3-D floating-point parameters all have the experts in their first "
    "dimension, as in transformers' Qwen3-MoE and Mixtral. Those parameters must be sharded, and so not in "
    "ignored_modules. Stack the experts' weights in such a module, or remove expert_parallel."
)


class Layer(NamedTuple):
    name: str
    called: nn.Module  # what the model calls: `module`, or the outermost of peft's wrappers around it
    module: nn.Module
    count: int  # type: ignore[assignment]  # of experts
    weights: Mapping[str, Tensor]  # the module's parameters that are cut between experts


def find(root: nn.Module, sharded: Set[Tensor], mesh: Mesh, must_find: bool) -> list[Layer]:
    """The layers whose tokens will travel. With one shard, each rank has all experts already, and there are none."""
    layers: dict[nn.Module, Layer] = {}
    for name, called in root.named_modules():  # A wrapper comes before what it wraps.
        _, module = peft.unwrap_parameter_adapters(called)
        count = _count_experts(module)
        if not count or module in layers or has_replaced_forward(called) or has_replaced_forward(module):
            continue
        own = module.named_parameters(recurse=False)
        weights = {key: param for key, param in own if param in sharded and _can_cut(param, count)}
        if weights:
            layers[module] = Layer(name or "(root)", called, module, count, weights)
    if must_find and not layers:
        raise ValueError(_NONE_FOUND)
    return list(layers.values()) if mesh.shard_group.size > 1 else []


def set_apart(layers: list[Layer], plans: list[UnitPlan]) -> list[UnitPlan]:
    """The plans with a unit for each of the layers' weights. A flat buffer of several would be cut inside an expert."""
    apart: dict[Tensor, UnitPlan] = {}
    for layer in layers:
        for key, param in layer.weights.items():
            plan = UnitPlan([f"{layer.name}.{key}"], [param], param.numel() // layer.count, is_on_demand=True)
            apart.setdefault(param, plan)
    rest = [UnitPlan(plan.names, [param for param in plan.params if param not in apart]) for plan in plans]
    return [plan for plan in (*rest, *apart.values()) if plan.params]


def has_replaced_forward(module: nn.Module) -> bool:
    """A copy of a sharded module has its class's own forward set on the instance, which does not count."""
    return "forward" in vars(module) and vars(module)["forward"] != type(module).forward.__get__(module)


def _count_experts(module: nn.Module) -> int:
    """0 for any other module."""
    stacks = [param for param in module.parameters(recurse=False) if param.ndim == 3]
    counts = {len(param) for param in stacks}
    if len(counts) != 1 or not all(param.is_floating_point() for param in stacks):
        return 0
    (count,) = counts
    _, *arguments = inspect.signature(type(module).forward).parameters.values()
    positional = [each for each in arguments if each.kind in (each.POSITIONAL_ONLY, each.POSITIONAL_OR_KEYWORD)]
    required = [each for each in positional if each.default is each.empty]
    # A ViT's embeddings have a 3-D parameter and three arguments too, but two of those are optional.
    declares_experts = len(positional) >= 3 and getattr(module, "num_experts", None) == count
    return count if len(required) == 3 or declares_experts else 0


def _can_cut(param: Tensor, count: int) -> bool:
    """Whether it has one entry for each expert, and each entry is one range of its memory."""
    order = memory_order(param.shape, param.stride())  # With gaps it is None, and the shards are contiguous.
    return param.is_floating_point() and param.shape[:1] == (count,) and (order is None or order[0] == 0)
