"""Divides a model's parameters into units, and finds the modules whose calls need them. It changes nothing.

A *unit* is a set of parameters that are gathered together. A *hooked* module is one whose call needs the weights below
it, down to the next hooked module. Each sharded parameter is in exactly one unit, and a tied one is in the first that
uses it.

The user may choose the modules that become units, as with `fully_shard`. Otherwise the planner walks down the tree,
stops at each block of a ModuleList or Sequential, and then merges small neighbours. For a GPT that gives a unit for the
embeddings, one for each block, and one for the head. The final norm is too small to be worth a collective, so it joins
the last block.
"""

from collections.abc import Collection, Iterator
from dataclasses import dataclass, field

from torch import Tensor, nn

from ..compat.libraries import holds_parents_weights, indivisible_modules
from ..compat.torch_private import COMPILED_CHILD
from ..layout import ALIGNMENT

MERGE_BYTES = 10 * 2**20  # below this size, a collective's latency costs more than its bytes
SEQUENCES = (nn.ModuleList, nn.Sequential)
_LARGE_DIVISOR = 4  # a module with more than 1/4 of the model's bytes is worth splitting
_GROWTH_DIVISOR = 16  # a unit takes in small neighbours until it has grown by 1/16

Hooked = list[nn.Module]
Parts = dict[Tensor, list[Tensor]]  # for each quantised weight, the tensors that are sharded in its place


@dataclass
class UnitPlan:
    """Parameters that are gathered together, and the names of the modules that they come from."""

    names: list[str] = field(default_factory=list)
    params: list[Tensor] = field(default_factory=list)
    alignment: int = ALIGNMENT  # Shards are cut at multiples of this many elements.
    is_on_demand: bool = False  # See `Unit`.

    @property
    def nbytes(self) -> int:
        return sum(param.nbytes for param in self.params)

    @property
    def name(self) -> str:
        first = self.names[0] or "(root)"
        return first if len(self.names) == 1 else f"{first} .. {self.names[-1]}"


def plan(
    root: nn.Module, sharded: Collection[Tensor], chosen: Collection[nn.Module] | None, parts: Parts | None = None
) -> tuple[list[UnitPlan], Hooked]:
    """Divide the `sharded` parameters into units: one for each `chosen` module, or automatically for None."""
    planner = _Planner(root, sharded, chosen, parts or {})
    root_unit = UnitPlan([""])  # takes the parameters outside every chosen module
    planner.visit("", root, root_unit, in_sequence=False)
    units = [unit for unit in (root_unit, *planner.units) if unit.params]
    if chosen is None:
        units = _merged(units)
    return units, list(planner.hooked)


def below(module: nn.Module, hooked: Collection[nn.Module]) -> Iterator[nn.Module]:
    """`module` and its descendants, without those that belong to another hooked module."""
    yield module
    for child in module.children():
        if child not in hooked:
            yield from below(child, hooked)


def uncompiled(module: nn.Module) -> nn.Module:
    """The module inside a `torch.compile` wrapper, or the module itself."""
    return dict(module.named_children()).get(COMPILED_CHILD, module)


def is_callable(module: nn.Module) -> bool:
    """Whether the module has a forward. A container such as ModuleList has none."""
    return "forward" in vars(module) or type(module).forward is not nn.Module.forward


class _Planner:
    def __init__(
        self, root: nn.Module, sharded: Collection[Tensor], chosen: Collection[nn.Module] | None, parts: Parts
    ) -> None:
        self.root = root
        self.sharded = set(sharded)
        self.chosen = None if chosen is None else set(chosen)
        self.parts = parts
        self.indivisible = indivisible_modules(root)
        self.large_bytes = max(MERGE_BYTES, self._nbytes(root) // _LARGE_DIVISOR)
        self.unassigned = set(sharded)
        self.units: list[UnitPlan] = []
        self.hooked: dict[nn.Module, None] = {}  # an ordered set

    def visit(self, name: str, module: nn.Module, unit: UnitPlan, in_sequence: bool) -> None:
        """Assign the parameters below `module`. They go to the parent's `unit`, unless the module starts its own."""
        if not self._nbytes(module):
            return
        if self.chosen is None or module in self.chosen:
            unit = UnitPlan([name])
            self.units.append(unit)
        separate = self._separate_children(module, in_sequence)
        members = below(module, set(separate.values()))
        needed = [param for member in members for param in self._sharded_of(member, recurse=False)]
        if needed and is_callable(module):
            self.hooked[module] = None
        for param in needed:
            if param in self.unassigned:
                self.unassigned.remove(param)
                unit.params.append(param)
        for key, child in separate.items():
            self.visit(f"{name}.{key}" if name else key, child, unit, isinstance(module, SEQUENCES))

    def _separate_children(self, module: nn.Module, in_sequence: bool) -> dict[str, nn.Module]:
        """The children whose weights a call of `module` does not gather."""
        if self._gathers_all_below(module, in_sequence):
            return {}
        return {key: child for key, child in module.named_children() if not holds_parents_weights(key, child)}

    def _gathers_all_below(self, module: nn.Module, in_sequence: bool) -> bool:
        # The root's methods, such as a training step, call its children without going through its forward.
        if module is self.root or not is_callable(module):
            return False
        if self.chosen is not None:
            return not any(each in self.chosen for each in module.modules() if each is not module)
        inner = uncompiled(module)
        if inner in self.indivisible:
            return True
        is_large = self._nbytes(module) > self.large_bytes
        has_blocks = any(isinstance(each, SEQUENCES) and self._nbytes(each) for each in module.modules())
        is_compiled = inner is not module
        if in_sequence or is_compiled:
            # This is a block. A Sequential inside it is likely its MLP, unless the block is a large stage of the model.
            return not (is_large and has_blocks)
        return not (is_large or has_blocks)

    def _nbytes(self, module: nn.Module) -> int:
        return sum(param.nbytes for param in self._sharded_of(module, recurse=True))

    def _sharded_of(self, module: nn.Module, recurse: bool) -> Iterator[Tensor]:
        for param in module.parameters(recurse):
            for part in self.parts.get(param, [param]):
                if part in self.sharded:
                    yield part


def _merged(units: list[UnitPlan]) -> list[UnitPlan]:
    """Join neighbours while they are small together, or while the others add little to the largest of them."""
    merged: list[UnitPlan] = []
    total = 0  # the bytes of the last merged unit
    largest = 0  # the bytes of the largest unit that went into it
    for unit in units:
        size = unit.nbytes
        total += size
        largest = max(largest, size)
        limit = max(MERGE_BYTES, largest + largest // _GROWTH_DIVISOR)
        if merged and total <= limit:
            merged[-1].names += unit.names
            merged[-1].params += unit.params
        else:
            merged.append(unit)
            total = size
            largest = size
    return merged
