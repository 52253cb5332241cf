"""Weights in the user's own autograd: the arguments of an autograd.Function, and the `inputs` of a backward.

torch shows neither call to a tensor subclass, so `compat/patches.py` sends them here. For example, a fused norm calls
`Norm.apply(x, self.weight)` and hands the weight's pointer to a kernel. So the function gets a plain tensor with real
memory, and what it saves of that tensor becomes a position.
"""

from typing import Any

import torch
from torch import Tensor

from ..comm.mesh import Mesh
from ..compat import guesses
from ..compat.torch_private import (
    apply_function,
    in_functorch_transform,
    never_traced,
    saved_by,
    saved_tensors_hooks_in_force,
    tree_leaves,
    version,
    without_torch_function,
)
from ..guard.late_checks import refusal
from ..tensor.contents import user_attributes
from ..tensor.local_shards import (
    has_local_shard,
    is_weight,
    local_shard_differs,
    matching_shard,
    mesh_of,
    source_of,
    weight_name,
)
from ..tensor.owner import write_refused
from ..tensor.sharded import ShardedTensor, stand_in_for, stands_for
from .autograd import parameter_of_unsharded
from .positions import Position, position_in_copies
from .promotion import Promoting
from .unsharded import UnshardedParameter


def parameter_behind(value: Any) -> Any:
    """For the `inputs` of a backward: the weight for which a plain tensor stands, or else that very value.

    To the user's code the two are one tensor, so its gradient includes every use of the weight.
    """
    if type(value) is not Tensor or value.grad_fn is None:
        return value
    tensor = parameter_of_unsharded(value.grad_fn, value.output_nr)
    if tensor is None:
        tensor = stands_for(value.grad_fn)
    return value if tensor is None else tensor


@never_traced
def apply_to_plain_weights(function: Any, *args: Any, **kwargs: Any) -> Any:
    """Apply an autograd.Function. It may hand its arguments to a kernel, so weights among them get real memory."""
    if not any(isinstance(value, ShardedTensor) for value in args) or in_functorch_transform():
        return apply_function(function, *args, **kwargs)
    copies: list[tuple[Tensor, Any]] = []  # each whole copy that is no unsharded parameter, with its weight
    with without_torch_function():
        may_recompute = guesses.may_recompute(function, args)
        plain = [_plain_argument(value, may_recompute, copies) for value in args]
        sources = [(values, source_of(weight, values.dtype)) for values, weight in copies if has_local_shard(weight)]
    if not copies:
        return apply_function(function, *plain, **kwargs)
    has_saved_tensor_hooks = saved_tensors_hooks_in_force()
    with mesh_of(copies[0][1]).phases.keeping(*sources):
        result = apply_function(function, *plain, **kwargs)
    for values, weight in copies:
        refuse_write_to_copy(values, weight)
    if not has_saved_tensor_hooks:
        _save_as_positions(result, sources)
    return result


def _plain_argument(value: Any, may_recompute: bool, copies: list[tuple[Tensor, Any]]) -> Any:
    if not isinstance(value, ShardedTensor):
        return value
    if may_recompute and value.requires_grad and value.is_leaf:
        return value  # A checkpoint only passes it on, and would hold the gathered values until backward.
    plain: Tensor = value
    if type(value) is UnshardedParameter:
        plain = value._use.take(value, False)
        value._use.note_result(plain)
        if value._use.flat.is_cast and plain is not value:
            plain = plain.as_subclass(Promoting)
    if isinstance(plain, ShardedTensor):
        plain = stand_in_for(value)
        if plain is not value and is_weight(value):
            copies.append((plain, value))
    if plain is not value:
        vars(plain).update(user_attributes(value))
    return plain


def refuse_write_to_copy(values: Tensor, weight: Any) -> None:
    name = weight_name(weight)
    if not values.is_inference() and version(values):
        raise write_refused(name)
    if has_local_shard(weight):  # A write through `.data` or a pointer bumps no version.
        refuse_write_later(mesh_of(weight), local_shard_differs(weight, matching_shard(values, weight)), name)


def refuse_write_later(mesh: Mesh, is_written: Tensor, name: str) -> None:
    mesh.checks.add(is_written, refusal(str(write_refused(name))))


def _save_as_positions(result: Any, sources: list[Any]) -> None:
    """Hook what the function has saved, after the fact. Hooks around the call would keep torch.func out of it."""
    nodes = {output.grad_fn for output in tree_leaves(result) if isinstance(output, Tensor)}
    functions = [node for node in nodes if isinstance(node, torch.autograd.function.FunctionCtx)]
    for saved in (each for node in functions for each in saved_by(node)):
        if not isinstance(saved.data, Tensor) or saved.unpack_hook is not None:
            continue
        if position := position_in_copies(saved.data, sources):
            saved.register_hooks(lambda _, position=position: position, Position.values)
