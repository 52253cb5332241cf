"""What the engine asks of torch.compile, with the private names of torch's that this takes.

The engine's own steps, such as a gather, run outside graphs. So a graph ends where a hooked module begins or ends, and
the weights are inputs of the graph. `tests/internal/test_private_names.py` checks that torch still has these names.
"""

from collections.abc import Callable, Sequence
from functools import reduce, wraps
from types import SimpleNamespace
from typing import Any, TypeVar

import torch
from torch._C._dynamo import eval_frame
from torch._dynamo.guards import GuardBuilder
from torch._dynamo.source import AttrSource
from torch._dynamo.symbolic_convert import InstructionTranslator
from torch._dynamo.utils import _disable_side_effect_safety_checks_for_current_subtracer
from torch._dynamo.variables.builder import VariableBuilder
from torch._dynamo.variables.user_defined import UserDefinedObjectVariable

from ..errors import Unsupported
from .torch_private import never_compiled, never_traced

_Function = TypeVar("_Function", bound=Callable[..., Any])

# Calls its first argument with the others. That call may assign attributes even inside a traced `checkpoint`.
with_side_effects = _disable_side_effect_safety_checks_for_current_subtracer
_COMPILE_BLOCKS = """
    for block in model.blocks:
        block.compile(fullgraph=True)
"""


class _RefusedWhileTracing(Unsupported, AssertionError):
    """The compiler wraps most errors in one of its own, but lets an AssertionError through."""

    __module__ = Unsupported.__module__
    __qualname__ = Unsupported.__qualname__


def break_graph() -> None:
    torch._dynamo.graph_break(msg="a sharded weight is written, or handed to code that a graph cannot follow")


@torch.compiler.assume_constant_result
def refuse_full_graph() -> None:
    """Call this only while tracing, ahead of a step that cannot be in a graph."""
    tracer: Any = InstructionTranslator.current_tx()
    if tracer.one_graph or tracer.error_on_graph_break:
        raise _RefusedWhileTracing(
            "fullgraph=True cannot hold this code in one graph, because fsdp_ext gathers, recomputes or updates "
            f"weights in the middle of it. Remove fullgraph=True, or compile each block:\n{_COMPILE_BLOCKS}\n"
            "A block must lie within one unit, and activation_checkpointing_policy must name the block itself. With "
            "expert_parallel=True, a block that has experts is never one graph."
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


@torch.compiler.assume_constant_result
def in_traced_function() -> bool:
    """Whether the compiler is tracing the forward or the backward of an autograd.Function."""
    tracer: Any = InstructionTranslator.current_tx().output.current_tracer
    while tracer and tracer.source_target != "autograd.Function":
        tracer = tracer.parent
    return tracer is not None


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


class _Opaque(UserDefinedObjectVariable):
    """A parameter that the compiler treats as any Python object.

    On meeting a module, the compiler marks the graph inputs of those of its parameters that it has met already. This
    one is no input, so its mark goes nowhere.
    """

    proxy = SimpleNamespace(node=SimpleNamespace(meta={"tensor_dict": {}}))


def show_as_attribute(kind: type, path: Sequence[str], is_shown: Callable[[Any], bool]) -> None:
    """Have the compiler take the tensor at the attributes `path` for a value of this kind, if it `is_shown`.

    Otherwise the compiler treats the value as any Python object. The attributes are read each time that the graph or
    its guards run, and are not traced. So one of them may be a property that does real work.
    """

    def wrap(builder: Any, value: Any) -> Any:
        builder.install_guards(GuardBuilder.TYPE_MATCH)
        if not is_shown(value):
            return builder.tx.output.side_effects.track_object_existing(value, _Opaque(value, source=builder.source))
        # The compiler must not remember the value. Meeting it again under another name, it would take it for the very
        # tensor that is an input of the graph. It does remember that tensor, and so still sees two names as one.
        builder._can_lift_attrs_to_inputs = lambda variable: False
        source = reduce(AttrSource, path, builder.source)
        return VariableBuilder(builder.tx, source)(reduce(getattr, path, value))

    VariableBuilder._type_dispatch()[kind] = wrap
