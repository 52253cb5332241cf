"""What the strategy says at start-up."""

import itertools

from lightning_fsdp_ext.engine.flat import Flat
from lightning_fsdp_ext.engine.model import ShardedModel
from lightning_fsdp_ext.engine.unit import ShardedFlat, Unit

_ROWS = 8
_LARGE_BYTES = 64 * 2**20


def table(model: ShardedModel, sharding_strategy: str) -> str:
    """The units, equal neighbours in one row, and the model state of a rank against DDP's."""
    runs = [list(run) for _, run in itertools.groupby(model.units, _numel)]
    if len(runs) > _ROWS:
        runs[_ROWS - 1 :] = [list(itertools.chain(*runs[_ROWS - 1 :]))]
    rows = [("modules", "units", "parameters each", "gathered")]
    for run in runs:
        name = " .. ".join(dict.fromkeys((run[0].name.split(" .. ")[0], run[-1].name.split(" .. ")[-1])))
        bound = "" if len(set(map(_numel, run))) == 1 else "up to "
        largest = max(run, key=_numel)
        rows.append((name, str(len(run)), f"{bound}{_numel(largest):,}", _size(largest.gathered_bytes)))
    replicated = [flat for flat in model.flats if not isinstance(flat, ShardedFlat)]
    if replicated:
        rows.append(("(replicated)", "-", f"{sum(s.cut.numel for flat in replicated for s in flat.slots):,}", "-"))
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    lines = ["  ".join([row[0].ljust(widths[0]), *map(str.rjust, row[1:], widths[1:])]) for row in rows]
    ours, theirs = (sum(_state_bytes(flat, as_ddp) for flat in model.flats) for as_ddp in (False, True))
    return "\n".join(
        [
            f"fsdp_ext: {sharding_strategy}, {_count(len(model.units), 'unit')}, {_count(model.world.size, 'rank')}",
            *(f"  {line}" for line in lines),
            f"Model state per rank: {_size(ours)}, against {_size(theirs)} under DDP (counting Adam's state)",
            *model.notices,
        ]
    )


def imbalance(model: ShardedModel) -> str | None:
    """A warning, if one unit holds most of a large model."""
    total = sum(unit.gathered_bytes for unit in model.units)
    largest = max(model.units, key=lambda unit: unit.gathered_bytes, default=None)
    if largest is None or total < _LARGE_BYTES or 2 * largest.gathered_bytes <= total:
        return None
    return (
        f"One unit, {largest.name}, holds {largest.gathered_bytes / total:.0%} of the model "
        f"({_size(largest.gathered_bytes)}). Every rank gathers it whole, so sharding saves less than it could. Set "
        "auto_wrap_policy to the classes of smaller modules inside it."
    )


def _numel(unit: Unit) -> int:
    return sum(slot.cut.numel for flat in unit.flats for slot in flat.slots)


def _state_bytes(flat: Flat, as_ddp: bool) -> int:
    master = flat.dtypes.master.itemsize
    sharded = isinstance(flat, ShardedFlat) and not as_ddp
    gradient = flat.dtypes.gradient.itemsize if sharded else master
    nbytes = sum(slot.cut.numel * (master + slot.param.requires_grad * (gradient + 2 * master)) for slot in flat.slots)
    return nbytes // flat.mesh.shards.size if sharded else nbytes


def _count(number: int, noun: str) -> str:
    return f"{number} {noun}{'' if number == 1 else 's'}"


def _size(nbytes: int) -> str:
    power = min(max((nbytes.bit_length() - 1) // 10, 1), 4)
    return f"{nbytes / 1024**power:.1f} {' KMGT'[power]}iB"
