"""Shows torch.compile a sharded weight as the plain parameter that it would be under DDP.

The compiler has no hook for that, so this module extends the table by which it wraps values. It then traces the user's
code on a copy of the weight, and every operator, method and attribute works as it does on a parameter. When the graph
is complete, each use of the copy gets a real input, which a `Path` of attributes leads to from the weight.

The invariant is that the compiler takes the weight itself for the source of that parameter. So outside the graph, as
after a graph break or in a guard on `weight.grad`, the code finds the weight and none of its copies.

A weight that a graph would write to, or return a view of, is *opaque*: the compiler treats it as any Python object, and
breaks the graph at each use. For example, a trace of `weight.data.clamp_(-1, 1)` writes to the copy. So the trace
starts again with that weight opaque, and the write runs uncompiled, where it reaches the shard.
"""

from collections.abc import Callable
from functools import partial, reduce
from types import SimpleNamespace
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch._dynamo.exc import RestartAnalysis
from torch._dynamo.guards import GuardBuilder, install_guard
from torch._dynamo.source import AttrSource, GetItemSource
from torch._dynamo.variables import ConstantVariable, TorchInGraphFunctionVariable, UserDefinedObjectVariable
from torch._dynamo.variables.builder import VariableBuilder
from torch.fx import Node

from .compiler import refuse_full_graph
from .guesses import TARGET, takes
from .torch_private import share_memory, tree_leaves, version

Path = tuple[str | int, ...]  # attributes, and indices


class Input(NamedTuple):
    """What a graph reads from a weight each time that it runs. No guard reads it, so reading may do real work."""

    path: Path
    dtype: torch.dtype


class Rules(NamedTuple):
    values: tuple[str, ...]  # the path to the plain tensor that guards read, and that a use gets by default
    is_shown: Callable[[Any], bool]  # If not, the weight is opaque.
    choose_inputs: Callable[[Any, Node], dict[Node, Input]]  # takes a weight and its node. The keys use that node


def show_as_parameter(kind: type[Tensor], rules: Rules) -> None:
    """For the weights of exactly this class."""
    VariableBuilder._type_dispatch()[kind] = partial(_wrap, rules)


def show_as_opaque(kind: type[Tensor]) -> None:
    """Unless it is told so here, the compiler would also conclude that such an object is no tensor."""
    handlers = TorchInGraphFunctionVariable._get_handlers()
    own_answer = handlers[torch.is_tensor]

    def is_tensor(function: Any, tracer: Any, argument: Any) -> Any:
        if isinstance(argument, UserDefinedObjectVariable) and isinstance(argument.value, kind):
            return ConstantVariable.create(True)
        return own_answer(function, tracer, argument)

    handlers[torch.is_tensor] = is_tensor
    handlers[torch.overrides.is_tensor_like] = is_tensor
    VariableBuilder._type_dispatch()[kind] = _wrap_opaque


class _Opaque(UserDefinedObjectVariable):
    # On meeting a module, the compiler marks the graph inputs of those of its parameters that it has met already. This
    # one is no input, so its mark goes nowhere.
    proxy = SimpleNamespace(node=SimpleNamespace(meta={"tensor_dict": {}}))

    def as_proxy(self) -> Any:
        """The compiler asks this of an operator's arguments, and breaks the graph on the error that follows."""
        refuse_full_graph()
        return super().as_proxy()


def _wrap_opaque(builder: Any, value: Tensor) -> Any:
    builder.install_guards(GuardBuilder.TYPE_MATCH)
    return builder.tx.output.side_effects.track_object_existing(value, _Opaque(value, source=builder.source))


def _wrap(rules: Rules, builder: Any, weight: Tensor) -> Any:
    tracer = builder.tx.output.root_tx
    if not rules.is_shown(weight) or id(weight) in _opaque_weights(tracer):
        return _wrap_opaque(builder, weight)
    traced = _TracedWeight(tracer, builder.source, weight, rules)
    _traced_weights(tracer.output).append(traced)
    return traced.variable


def _traced_weights(output: Any) -> "list[_TracedWeight]":
    """Those of one graph. The compiler removes unused inputs once the graph is complete, so they finish just before."""
    if "traced_weights" not in vars(output):
        remove_unused_inputs = output.remove_unused_graphargs

        def finish() -> None:
            for traced in output.traced_weights:
                traced.finish()
            remove_unused_inputs()

        output.traced_weights = []
        output.remove_unused_graphargs = finish
    return output.traced_weights


def _opaque_weights(tracer: Any) -> set[int]:
    """Their ids. The log is the one object that lasts from one attempt to trace a function to the next."""
    return vars(tracer.speculation_log).setdefault("opaque_weights", set())


class _Unguarded(VariableBuilder):
    """Its own guards would describe the copy that it is given, and would read each input, which may gather."""

    def install_guards(self, *guards: Any) -> dict[str, Any]:
        return {}


class _TracedWeight:
    """One weight in one graph."""

    def __init__(self, tracer: Any, source: Any, weight: Tensor, rules: Rules) -> None:
        self._tracer = tracer
        self._source = source
        self._weight = weight
        self._rules = rules

        self._copy, self.variable = self._add_input(Input(rules.values, weight.dtype))
        self.variable.source = source
        self._node = self.variable.as_proxy().node
        if self._node.op != "placeholder":  # Inductor's freezing would make a constant of the copy.
            self._start_again()
        self._memory = self._node.meta["example_value"].untyped_storage()

        install_guard(
            source.make_guard(GuardBuilder.TYPE_MATCH),
            AttrSource(source, "dtype").make_guard(GuardBuilder.EQUALS_MATCH),
            self._source_at(rules.values).make_guard(GuardBuilder.TENSOR_MATCH),
        )

    def finish(self) -> None:
        """Give each use of the weight its input."""
        if self._needs_weight_itself():
            self._start_again()
        nodes: dict[Input, Node] = {}
        for user, chosen in self._rules.choose_inputs(self._weight, self._node).items():
            if chosen not in nodes:
                _, variable = self._add_input(chosen)
                nodes[chosen] = variable.as_proxy().node
            user.replace_input_with(self._node, nodes[chosen])
        if not self._node.users:
            self._copy.untyped_storage().resize_(0)  # The compiler holds on to the copy while it compiles.

    def _add_input(self, new: Input) -> tuple[Tensor, Any]:
        """Its example is a copy. Given the gathered buffer, the compiler would see that all weights share memory."""
        values: Any = reduce(getattr, self._rules.values, self._weight)
        with torch.inference_mode(False):
            copy = nn.Parameter(values.detach().to(new.dtype, copy=True), values.requires_grad)
        return copy, _Unguarded(self._tracer, self._source_at(new.path))(copy)

    def _source_at(self, path: Path) -> Any:
        source = self._source
        for step in path:
            source = AttrSource(source, step) if isinstance(step, str) else GetItemSource(source, step)
        return source

    def _needs_weight_itself(self) -> bool:
        has_other_data = self._node.meta["example_value"].untyped_storage() is not self._memory
        return has_other_data or _is_written_or_returned(self._node)

    def _start_again(self) -> None:
        refuse_full_graph()
        _opaque_weights(self._tracer).add(id(self._weight))
        self._tracer.speculation_log.clear()
        raise RestartAnalysis(restart_reason="a sharded weight cannot be an input of this graph")


def _is_written_or_returned(node: Node) -> bool:
    """Whether the graph writes to the node's memory or returns it, which must then be the weight's and not a copy's.

    A write that this misses, such as a kernel's, reaches a gathered copy, and is refused when the call ends.
    """
    tensors = _results(node)
    if any(map(version, tensors)):
        return True
    for user in node.users:
        if user.op == "output":
            return True
        if takes(user.target) is TARGET and node in tree_leaves(user.args[:1]):  # A foreach operator bumps no version.
            return True
        is_alias = any(share_memory(result, tensor) for result in _results(user) for tensor in tensors)
        if is_alias and _is_written_or_returned(user):
            return True
    return False


def _results(node: Node) -> list[Tensor]:
    return [value for value in tree_leaves(node.meta.get("example_value")) if isinstance(value, Tensor)]
