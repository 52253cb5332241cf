"""From a module tree to units, and to the modules whose calls need them. Pure: it changes nothing."""

from collections.abc import Collection, Iterator
from dataclasses import dataclass, field

from torch import Tensor, nn

from ..compat.torch_private import COMPILED_CHILD

Hooked = list[nn.Module]  # a call of one of these needs the weights below it, down to the next one
Parts = dict[Tensor, list[Tensor]]  # the tensors that take the place of a quantised weight
MERGE_BYTES = 10 * 2**20  # below this, a collective's fixed cost outweighs its bytes
SEQUENCES = (nn.ModuleList, nn.Sequential)


@dataclass
class UnitPlan:
    """Parameters that are gathered together, and the names of the modules that they come from."""

    names: list[str] = field(default_factory=list)
    params: list[Tensor] = field(default_factory=list)

    @property
    def nbytes(self) -> int:
        return sum(param.nbytes for param in self.params)

    @property
    def name(self) -> str:
        first, last = self.names[0] or "(root)", self.names[-1]
        return first if len(self.names) == 1 else f"{first} .. {last}"


def plan(
    root: nn.Module, sharded: Collection[Tensor], chosen: Collection[nn.Module] | None, parts: Parts | None = None
) -> tuple[list[UnitPlan], Hooked]:
    """Divide the `sharded` parameters into units: one for each `chosen` module, or automatically for None."""
    planner = _Planner(root, set(sharded), None if chosen is None else set(chosen), parts or {})
    leftovers = UnitPlan([""])
    planner.visit("", root, leftovers, in_sequence=False)
    units = [unit for unit in (leftovers, *planner.units) if unit.params]
    return _merged(units) if chosen is None else units, list(planner.hooked)


def below(module: nn.Module, hooked: Collection[nn.Module]) -> Iterator[nn.Module]:
    """`module` and its descendants, without those that belong to another hooked module."""
    yield module
    for child in module.children():
        if child not in hooked:
            yield from below(child, hooked)


def uncompiled(module: nn.Module) -> nn.Module:
    """The module inside a `torch.compile` wrapper, or the module itself."""
    return dict(module.named_children()).get(COMPILED_CHILD, module)


class _Planner:
    def __init__(self, root: nn.Module, sharded: set[Tensor], chosen: set[nn.Module] | None, parts: Parts) -> None:
        self.parts = parts
        self.root = root
        self.sharded = sharded
        self.unowned = set(sharded)
        self.chosen = chosen
        self.units: list[UnitPlan] = []
        self.hooked: dict[nn.Module, None] = {}
        self.large = max(MERGE_BYTES, self._nbytes(root) // 4)
        self.no_split = {name for module in root.modules() for name in getattr(module, "_no_split_modules", None) or ()}

    def visit(self, name: str, module: nn.Module, unit: UnitPlan, in_sequence: bool) -> None:
        if not self._nbytes(module):
            return
        if self.chosen is None or module in self.chosen:
            unit = UnitPlan([name])
            self.units.append(unit)
        # A child that is never called, or that serves its parent's own weights, stays with the parent.
        whole = self._is_whole(module, in_sequence)
        apart = {
            key: child for key, child in module.named_children() if not whole and not _holds_for_parent(key, child)
        }
        own = [p for m in below(module, set(apart.values())) for p in self._sharded_of(m, recurse=False)]
        if own and is_callable(module):
            self.hooked[module] = None
        for param in own:
            if param in self.unowned:  # a tied parameter belongs to the first unit that names it
                self.unowned.remove(param)
                unit.params.append(param)
        for key, child in apart.items():
            self.visit(f"{name}.{key}" if name else key, child, unit, isinstance(module, SEQUENCES))

    def _is_whole(self, module: nn.Module, in_sequence: bool) -> bool:
        """Whether one call of `module` should hold all the weights below it."""
        # The root's methods, such as a training step, call its children without going through its forward.
        if module is self.root or not is_callable(module):
            return False
        if self.chosen is not None:
            return not any(m in self.chosen for m in module.modules() if m is not module)
        inner = uncompiled(module)
        if type(inner).__name__ in self.no_split or isinstance(inner, nn.MultiheadAttention):
            return True
        large = self._nbytes(module) > self.large
        has_blocks = any(isinstance(m, SEQUENCES) and self._nbytes(m) for m in module.modules())
        is_block = in_sequence or inner is not module
        return not (large and has_blocks) if is_block else not (large or has_blocks)

    def _nbytes(self, module: nn.Module) -> int:
        return sum(param.nbytes for param in self._sharded_of(module, recurse=True))

    def _sharded_of(self, module: nn.Module, recurse: bool) -> Iterator[Tensor]:
        return (p for param in module.parameters(recurse) for p in self.parts.get(param, (param,)) if p in self.sharded)


def is_callable(module: nn.Module) -> bool:
    return "forward" in vars(module) or type(module).forward is not nn.Module.forward


def _holds_for_parent(name: str, child: nn.Module) -> bool:
    return name == "parametrizations" or isinstance(child, (nn.ParameterList, nn.ParameterDict))


def _merged(units: list[UnitPlan]) -> list[UnitPlan]:
    """Join neighbours while they are small together, or while all but one are a sliver of that one."""
    merged: list[UnitPlan] = []
    total = largest = 0
    for unit in units:
        size = unit.nbytes
        total, largest = total + size, max(largest, size)
        if merged and total <= max(MERGE_BYTES, largest + largest // 16):
            merged[-1].names += unit.names
            merged[-1].params += unit.params
        else:
            merged.append(unit)
            total = largest = size
    return merged
