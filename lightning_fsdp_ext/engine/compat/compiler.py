"""What the engine asks of torch.compile, with the private names of torch's that this takes.

The engine's own steps, such as a gather, run outside graphs. So a graph ends where a hooked module begins or ends, and
the weights are inputs of the graph. `tests/internal/test_private_names.py` checks that torch still has these names.
"""

from collections.abc import Callable
from functools import wraps
from typing import Any, TypeVar

import torch
from torch._C._dynamo import eval_frame
from torch._dynamo.eval_frame import innermost_fn
from torch._dynamo.symbolic_convert import InstructionTranslator

from ..errors import Unsupported
from .torch_private import never_compiled, never_traced

_Function = TypeVar("_Function", bound=Callable[..., Any])

uncompiled = innermost_fn  # the function inside torch.compile's wrapper. It returns any other function as it is
_COMPILE_BLOCKS = """
    for block in model.blocks:
        block.compile(fullgraph=True)
"""


class _RefusedWhileTracing(Unsupported, AssertionError):
    """The compiler wraps most errors in one of its own, but lets an AssertionError through."""

    __module__ = Unsupported.__module__
    __qualname__ = Unsupported.__qualname__


def break_graph() -> None:
    refuse_full_graph()
    torch._dynamo.graph_break(msg="a sharded weight cannot be an input of this graph")


@torch.compiler.assume_constant_result
def refuse_full_graph() -> None:
    """Call this only while tracing, ahead of a step that cannot be in a graph."""
    tracer: Any = InstructionTranslator.current_tx()
    if tracer.one_graph or tracer.error_on_graph_break:
        raise _RefusedWhileTracing(
            "fullgraph=True cannot hold this code in one graph, because fsdp_ext gathers, recomputes or updates "
            f"weights in the middle of it. Remove fullgraph=True, or compile each block:\n{_COMPILE_BLOCKS}\n"
            "A block must lie within one unit, use only its own weights, and write to or return none of them. "
            "activation_checkpointing_policy must name the block itself. With expert_parallel=True, a block that has "
            "experts is never one graph."
        )


def outside_graphs(function: _Function) -> _Function:
    """The compiler ends its graph at a call of the function, and compiles nothing that the function calls."""
    disabled = never_compiled(function)

    @wraps(function)
    def call(*args: Any, **kwargs: Any) -> Any:
        if torch.compiler.is_dynamo_compiling():
            refuse_full_graph()
            return disabled(*args, **kwargs)
        return function(*args, **kwargs)

    return never_traced(call)


def not_a_graph_of_its_own(function: _Function) -> _Function:
    """The compiler traces the function as part of a caller's graph. Otherwise it compiles only what that calls."""
    actions = eval_frame._FrameAction
    eval_frame.set_code_exec_strategy(function.__code__, eval_frame._FrameExecStrategy(actions.SKIP, actions.DEFAULT))
    return function


active_compiler = eval_frame.get_eval_frame_callback  # what compiles the functions that its caller calls, or None


def call_with_compiler(compiler: Any, function: Callable[..., Any], args: Any, kwargs: dict[str, Any]) -> Any:
    """Compile again, as at the place that `active_compiler` was asked. torch's `checkpoint` turns the compiler off."""
    outer = eval_frame.set_eval_frame(compiler)
    try:
        return function(*args, **kwargs)
    finally:
        eval_frame.set_eval_frame(outer)


def subgraph(node: Any) -> torch.fx.Graph:
    """Call this only while tracing. `node` names the body of an operator, such as a checkpoint."""
    return InstructionTranslator.current_tx().output.nn_modules[node.target].graph


def refuse_cuda_graphs() -> None:
    """Call this only while tracing code that uses a sharded weight on a GPU."""
    from torch._inductor import config

    backend: Any = InstructionTranslator.current_tx().output.compiler_fn
    while hasattr(backend, "_torchdynamo_orig_backend"):
        backend = backend._torchdynamo_orig_backend
    name = getattr(backend, "compiler_name", None)
    options = getattr(backend, "config", {})
    if name == "cudagraphs" or (name == "inductor" and options.get("triton.cudagraphs", config.triton.cudagraphs)):
        raise _RefusedWhileTracing(
            "A sharded weight has a new address each time that it is gathered, so a CUDA graph would be recorded again "
            "at every step. Compile with the default mode, or with mode='max-autotune-no-cudagraphs'. For "
            "transformers' generate(), pass disable_compile=True."
        )
