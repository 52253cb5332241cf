"""One call of an operator on sharded tensors: its arguments by name, and the way to run it on other tensors.

Each path in `dispatch` swaps the sharded arguments for plain tensors, and hands those to `OpCall.run`. For
`p.grad.mul_(0.5)`, `arguments` is `{"self": p.grad, "other": 0.5}`, and `operands` and `written` are both `[p.grad]`.
`run({"self": local_shard, "other": 0.5})` then scales the local shard.
"""

from collections.abc import Callable, Iterable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.overrides import enable_reentrant_dispatch

from ..state import STEPPING
from .local_shards import StorageView
from .ops import Kind, Op
from .storage import ShardedStorage

# The tensors that an operator combines with each other, by argument name. `a.add_(b)` has one such set,
# `{"self": a, "other": b}`. A foreach operator has one for each position in its lists.
OperandSet = dict[str, Any]


class OpCall:
    """An operator and the arguments that it was called with, of which at least one is a `StorageView`."""

    def __init__(self, func: Any, op: Op, args: Sequence[Any], kwargs: dict[str, Any]) -> None:
        self.func = func
        self.op = op
        self.arguments: dict[str, Any] = dict(zip(op.arguments, args, strict=False), **kwargs)
        # The arguments that are of our tensor class, whether sharded or rank-local, and those that the operator writes.
        self.operands = views_in(self.arguments.values())
        self.written = views_in(map(self.arguments.get, op.written))
        self.mesh = self.operands[0]._storage.mesh
        # In an optimizer's step or a load, all ranks are known to run the same operators.
        self.is_stepping = self.mesh.phases.current is STEPPING
        # In forward and backward, a plain tensor holds this rank's own data, such as its batch.
        self.in_forward_or_backward = self.mesh.phases.computing
        self._positional_names = op.arguments[: len(args)]
        self._keyword_names = kwargs.keys()
        self._operand_sets: list[OperandSet] | None = None

    def run(self, arguments: dict[str, Any]) -> Any:
        """Run the operator on `arguments`, which holds a plain replacement for each sharded tensor."""
        args = [arguments[name] for name in self._positional_names]
        kwargs = {name: arguments[name] for name in self._keyword_names}
        is_foreign = self.func.namespace not in ("aten", "c10d")
        if is_foreign and not self.op.written and self.op.kind is not Kind.ELEMENTWISE:
            # Another library's kernel may call torch's operators and expect autocast to apply to them, but autocast
            # is off inside `__torch_dispatch__`. This restores the dispatcher's state from before that.
            with enable_reentrant_dispatch(), torch.no_grad():
                return self.func(*args, **kwargs)
        return self.func(*args, **kwargs)

    def in_place_result(self) -> Any:
        """What an in-place or `out=` operator returns: the caller's own tensors, and not their replacements."""
        tensors = tuple(self.arguments[name] for name in self.op.returned)
        return tensors[0] if len(tensors) == 1 else tensors

    def sharded_storages(self) -> list[ShardedStorage]:
        """The storages of the operands that are not rank-local."""
        return [operand._storage for operand in self.operands if not operand._storage.is_rank_local]

    def operand_sets(self) -> list[OperandSet]:
        """A tensor beside a foreach operator's lists, such as a learning rate, is in none of the sets."""
        if self._operand_sets is None:
            self._operand_sets = self._split_into_sets()
        return self._operand_sets

    def _split_into_sets(self) -> list[OperandSet]:
        if not self.op.on_lists:
            return [{name: value for name, value in self.arguments.items() if tensors_in([value])}]
        lists = {name: value for name, value in self.arguments.items() if _is_tensor_list(value)}
        return [dict(zip(lists, tensors, strict=False)) for tensors in zip(*lists.values(), strict=True)]


def _is_tensor_list(value: Any) -> bool:
    return isinstance(value, (list, tuple)) and len(value) > 0 and isinstance(value[0], Tensor)


def tensors_in(values: Iterable[Any]) -> list[Tensor]:
    """The tensors among `values`, at any depth, since collectives take lists of lists."""
    found: list[Tensor] = []
    for value in values:
        if isinstance(value, Tensor):
            found.append(value)
        elif isinstance(value, (list, tuple)):
            found += tensors_in(value)
    return found


def views_in(values: Iterable[Any]) -> list[StorageView]:
    return [tensor for tensor in tensors_in(values) if isinstance(tensor, StorageView)]


def replace_views(value: Any, replacement: Callable[[StorageView], Tensor]) -> Any:
    """One argument, with `replacement(tensor)` in place of each `StorageView` in it."""
    if isinstance(value, (list, tuple)):
        return [replace_views(item, replacement) for item in value]
    return replacement(value) if isinstance(value, StorageView) else value
