"""What torch.compile traces of a weight, so that a block is one graph and equal blocks share it.

A weight that every operator may use as it is gathered is simply an input of the graph. One that is gathered in the
compute dtype, without `cast_all`, is not: there it depends on the operator which values give DDP's numbers. The
compiler then traces `in_graph`, which chooses between two inputs for each use.

For example, in `F.linear(F.linear(x, w), w) + (x @ w.t())` the first product gets the gathered bf16 values. The second
gets fp32 master values, which autocast casts, so that the two gradients are summed in fp32 as under DDP. The transpose
gets them too, since a graph cannot tell what will use it. The master values are gathered only if the graph takes them.
"""

from typing import Any

import torch

from ..compat import compiler, guesses
from ..compat.guesses import Takes

GATHERED_VALUES = ("_use", "values")  # the attributes that lead there from an unsharded parameter
MASTER_VALUES = ("tensor", "_use", "master")  # from a `Param`. Reading the last one gathers them


class Tracing:
    # For the whole process, since a graph that was traced for one model also runs for any equal one.
    has_met_weights = False


def is_graph_input(tensor: Any) -> bool:
    """The compiler asks this of each unsharded parameter that it meets."""
    Tracing.has_met_weights = True
    use = tensor._use
    use.call.hold_hooks()  # This call may have begun before anything was compiled.
    if use.call.forward.backend.is_gpu:
        compiler.refuse_cuda_graphs()
    return use.values is not None and (use.call.forward.cast_all or not use.flat.is_cast)


def in_graph(kind: type, func: Any, args: Any, kwargs: dict[str, Any]) -> Any:
    """The traced `__torch_function__` of the class `kind`. After a graph break, the eager one runs in its place."""
    # In a traced autograd.Function, the gradient of an argument that is not a plain tensor would be dropped.
    if compiler.in_traced_function() or not _only_reads(func):
        compiler.break_graph()
    is_cast_function = func in guesses.CAST_FUNCTIONS

    def traced(value: Any) -> Any:
        if type(value) is list or type(value) is tuple:
            return type(value)([traced(item) for item in value])
        return _values(value, is_cast_function) if type(value) is kind else value

    if type(kwargs.get("out")) is kind:
        compiler.break_graph()
    return func(*traced(args), **{key: traced(value) for key, value in kwargs.items()})


def _values(weight: Any, is_cast_function: bool) -> Any:
    use = weight._use
    if use.values is None:
        compiler.break_graph()
    master = use.param  # The compiler takes a `Param` for the tensor at `MASTER_VALUES`.
    if not (is_cast_function and use.autocast_would_cast()):
        return master
    if use.values.requires_grad and torch.is_grad_enabled():
        if use.is_taken:
            return master
        compiler.with_side_effects(_mark_taken, use)
    return use.values


def _mark_taken(use: Any) -> None:
    use.is_taken = True


@torch.compiler.assume_constant_result
def _only_reads(func: Any) -> bool:
    return guesses.takes(func) in (Takes.VALUES, Takes.CAST_VALUES)
