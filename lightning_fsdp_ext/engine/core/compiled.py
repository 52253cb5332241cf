"""Which values a compiled graph gets for each use of a weight, so that a block is one graph and equal blocks share it.

A weight that every operator may use as it is gathered is simply an input of the graph. One that is gathered in the
compute dtype, without `cast_all`, is not: see [Note: weights in the compute dtype]. There a use gets the gathered
values if the graph shows that all it does with the weight is a product in the compute dtype. Any other use gets the
master values, which are gathered only if the graph takes them.

For example, in `F.linear(x, w) @ w.T / w.norm()` under autocast, each of the two products gets the gathered bf16 values
as an input of its own, so that their gradients are summed in fp32 as under DDP. The norm gets the fp32 master values.
"""

import operator
from typing import Any

import torch
from torch import Tensor
from torch.fx import Node

from ..compat import compiler
from ..compat.graph_inputs import Input, Rules
from ..compat.guesses import CAST_FUNCTIONS
from ..compat.torch_private import is_view, tree_leaves

_PRODUCTS = {*CAST_FUNCTIONS, operator.matmul}
# The values and the gradients of these are the same, whether the weight is rounded before them or after.
_TRANSPOSES = {
    *(torch.t, torch.transpose, Tensor.t, Tensor.transpose, Tensor.permute),
    *(Tensor.T, Tensor.mT, torch.ops.aten.numpy_T, torch.ops.aten.mT),  # Releases of torch record one or the other.
}
_RESHAPES = {Tensor.view, Tensor.reshape, Tensor.flatten, Tensor.squeeze, Tensor.unsqueeze, Tensor.contiguous}
_CASTS = {Tensor.to, Tensor.type_as, Tensor.bfloat16, Tensor.half}


class Tracing:
    # For the whole process, since a graph that was traced for one model also runs for any equal one.
    has_met_weights = False


def _is_shown(weight: Any) -> bool:
    """The compiler asks this of each unsharded parameter that it meets."""
    Tracing.has_met_weights = True
    use = weight._use
    use.call.hold_hooks()  # This call may have begun before anything was compiled.
    if use.call.forward.backend.is_gpu:
        compiler.refuse_cuda_graphs()
    return use.values is not None


def _choose_inputs(weight: Any, node: Node) -> dict[Node, Input]:
    compute_dtype = weight._use.values.dtype
    if weight.dtype == compute_dtype:
        return {}
    inputs = {}
    for number, user in enumerate(_live_users(node)):
        if _leads_to_product(node, user, compute_dtype):
            inputs[user] = Input(("_use", number), compute_dtype)
        else:
            inputs[user] = Input(("_use", "master"), weight.dtype)
    return inputs


RULES = Rules(("_use", "values"), _is_shown, _choose_inputs)


def _live_users(node: Node) -> list[Node]:
    """A look at an attribute, such as `is_leaf`, leaves a node that nothing uses. That must not cost a gather."""
    for user in list(node.users):
        if user.target is getattr and not user.users:
            user.graph.erase_node(user)
    return list(node.users)


def _leads_to_product(node: Node, user: Node, dtype: torch.dtype) -> bool:
    """Whether the one thing that `user` does with the node's tensor is to bring it to one product in `dtype`."""
    if sum(argument is node for argument in tree_leaves((tuple(user.args), dict(user.kwargs)))) != 1:
        return False
    if user.target is torch.ops.higher_order.tag_activation_checkpoint:
        return _has_one_product(_inside_checkpoint(node, user), dtype)
    function = _function_of(user)
    result = user.meta.get("example_value")
    if function in _PRODUCTS:
        # Its result can have that dtype only if autocast, or a cast on the way, has given it to the weight.
        return tree_leaves(result)[0].dtype == dtype
    if not (isinstance(result, Tensor) and user.args and user.args[0] is node):
        return False
    if function in _CASTS:
        passes_on = result.dtype in (dtype, node.meta["example_value"].dtype)
    elif function is operator.getitem:
        passes_on = is_view(result)  # A list of indices may repeat an element, whose gradients would then be summed.
    else:
        passes_on = function in _TRANSPOSES or function in _RESHAPES
        passes_on &= result.dtype == node.meta["example_value"].dtype
    return passes_on and _has_one_product(user, dtype)


def _has_one_product(node: Node, dtype: torch.dtype) -> bool:
    users = _live_users(node)
    return len(users) == 1 and _leads_to_product(node, users[0], dtype)


def _function_of(node: Node) -> Any:
    """For a method or an attribute, that is the member of `Tensor`."""
    if node.op == "call_method":
        return getattr(Tensor, str(node.target), None)
    if node.target is getattr:
        return getattr(Tensor, str(node.args[1]), None)
    return node.target


def _inside_checkpoint(node: Node, checkpoint: Node) -> Node:
    """The input by which the checkpoint's own graph gets the node's tensor."""
    body, *arguments = checkpoint.args
    return compiler.subgraph(body).find_nodes(op="placeholder")[arguments.index(node)]
