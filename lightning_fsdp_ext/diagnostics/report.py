"""What the strategy says at start-up."""

import itertools

from lightning_fsdp_ext.engine import Bucket, FlatBuffer, ShardedBucket, ShardedModel

_ROWS = 8
_LARGE_BYTES = 64 * 2**20


def table(model: ShardedModel, sharding_strategy: str) -> str:
    """The units, equal neighbours in one row, and the model state of a rank against DDP's."""
    units = [bucket for bucket in model.parts.buckets if isinstance(bucket, ShardedBucket)]
    runs = [list(run) for _, run in itertools.groupby(units, _numel)]
    if len(runs) > _ROWS:
        runs[_ROWS - 1 :] = [list(itertools.chain(*runs[_ROWS - 1 :]))]
    rows = [("modules", "units", "parameters each", "gathered")]
    for run in runs:
        name = " .. ".join(dict.fromkeys((run[0].name.split(" .. ")[0], run[-1].name.split(" .. ")[-1])))
        bound = "" if len(set(map(_numel, run))) == 1 else "up to "
        largest = max(run, key=_numel)
        rows.append((name, str(len(run)), f"{bound}{_numel(largest):,}", size(_gathered_bytes(largest))))
    if replicated := model.parts.buckets[len(units) :]:
        rows.append(("(replicated)", "-", f"{sum(map(_numel, replicated)):,}", "-"))
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    lines = ["  ".join([row[0].ljust(widths[0]), *map(str.rjust, row[1:], widths[1:])]) for row in rows]
    ours, theirs = (
        sum(
            _state_bytes(flat, sharded and isinstance(b, ShardedBucket))
            for b in model.parts.buckets
            for flat in b.flats
        )
        for sharded in (True, False)
    )
    return "\n".join(
        [
            f"fsdp_ext: {sharding_strategy}, {_count(len(units), 'unit')}, {_count(model.world.size, 'rank')}",
            *(f"  {line}" for line in lines),
            f"Model state per rank: {size(ours)}, against {size(theirs)} under DDP (counting Adam's state)",
            *model.notices,
        ]
    )


def imbalance(model: ShardedModel) -> str | None:
    """A warning, if one unit holds most of a large model."""
    units = [bucket for bucket in model.parts.buckets if isinstance(bucket, ShardedBucket)]
    total, largest = sum(map(_gathered_bytes, units)), max(units, key=_gathered_bytes, default=None)
    if largest is None or total < _LARGE_BYTES or 2 * _gathered_bytes(largest) <= total:
        return None
    return (
        f"One unit, {largest.name}, holds {_gathered_bytes(largest) / total:.0%} of the model "
        f"({size(_gathered_bytes(largest))}). Every rank gathers it whole, so sharding saves less than it could. Set "
        "auto_wrap_policy to the classes of smaller modules inside it."
    )


def _numel(bucket: Bucket) -> int:
    return sum(slot.spec.numel for slot in bucket.slots)


def _gathered_bytes(bucket: Bucket) -> int:
    return sum(flat.layout.size * flat.dtypes.compute.itemsize for flat in bucket.flats)


def _state_bytes(flat: FlatBuffer, sharded: bool) -> int:
    master = flat.dtypes.master.itemsize
    gradient = flat.dtypes.gradient.itemsize if sharded else master
    nbytes = sum(slot.spec.numel * (master + slot.param.requires_grad * (gradient + 2 * master)) for slot in flat.slots)
    return nbytes * flat.layout.shard_size // flat.layout.size if sharded else nbytes


def _count(number: int, noun: str) -> str:
    return f"{number} {noun}{'' if number == 1 else 's'}"


def size(nbytes: int) -> str:
    power = min(max((nbytes.bit_length() - 1) // 10, 1), 4)
    return f"{nbytes / 1024**power:.1f} {' KMGT'[power]}iB"
