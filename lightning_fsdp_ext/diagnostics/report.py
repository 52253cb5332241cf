"""What the strategy says at start-up: the table of units, and a warning if one unit dominates the model."""

import itertools

from lightning_fsdp_ext.engine import Bucket, Flat, ShardedModel, Traffic, Unit, traffic_of

_MAX_ROWS = 8
_LARGE_BYTES = 64 * 2**20  # In a smaller model, a dominant unit costs too little to warn of.
_RANGE = " .. "  # between the first and the last module of a unit's name


def table(model: ShardedModel, sharding_strategy: str) -> str:
    """The units, with equal neighbours in one row, and a rank's model state compared with DDP's."""
    units = _units(model)
    in_place = [unit for unit in model.runtime.units if unit.is_on_demand]
    replicated = [bucket for bucket in model.runtime.buckets if not isinstance(bucket, Unit)]
    rows = [("modules", "units", "parameters each", "gathered"), *map(_row, _runs(units))]
    if in_place:
        rows.append(("(experts)", "-", f"{sum(map(_numel, in_place)):,}", "-"))
    if replicated:
        rows.append(("(replicated)", "-", f"{sum(map(_numel, replicated)):,}", "-"))
    sharded_state = sum(_sharded_state_bytes(flat) for unit in (*units, *in_place) for flat in unit.flats)
    replicated_state = sum(_ddp_state_bytes(flat) for bucket in replicated for flat in bucket.flats)
    state = sharded_state + replicated_state
    ddp_state = sum(_ddp_state_bytes(flat) for bucket in model.runtime.buckets for flat in bucket.flats)
    return "\n".join(
        [
            f"fsdp_ext: {sharding_strategy}, {_count(len(units), 'unit')}, {_count(model.world.size, 'rank')}",
            *_aligned(rows),
            f"Model state per rank: {size(state)}, against {size(ddp_state)} under DDP (counting Adam's state)",
            *_experts(model),
            *model.notices,
        ]
    )


def expert_traffic(model: ShardedModel) -> list[Traffic]:
    root = model.root()
    return traffic_of(root) if model.settings.expert_parallel and root is not None else []


def _experts(model: ShardedModel) -> list[str]:
    """The number of tokens is not known yet, so their bytes are given for one."""
    layers = expert_traffic(model)
    if not layers:
        return []
    largest = max(layers, key=lambda layer: layer.experts)
    weights = sum(layer.weights for layer in layers)
    per_token = sum(layer.per_token for layer in layers)
    return [
        f"Experts: {_count(len(layers), 'layer')}, with up to {largest.on_a_rank} of {largest.experts} on each rank",
        f"Sent per rank and batch: at most {size(per_token)} for each token, in place of {size(weights)} of weights. "
        f"That is less for batches of up to {weights // per_token:,} tokens.",
    ]


def imbalance(model: ShardedModel) -> str | None:
    """A warning, if one unit holds most of a large model."""
    units = _units(model)
    model_bytes = sum(map(_gathered_bytes, units))
    if model_bytes < _LARGE_BYTES:
        return None
    unit = max(units, key=_gathered_bytes)
    unit_bytes = _gathered_bytes(unit)
    if unit_bytes <= model_bytes / 2:
        return None
    finding = f"One unit, {unit.name}, holds {unit_bytes / model_bytes:.0%} of the model ({size(unit_bytes)})."
    return f"{finding} {_advice(unit)}"


def _advice(unit: Bucket) -> str:
    """A wrap policy can divide a unit between its modules, but never within a weight."""
    unit_bytes = _gathered_bytes(unit)
    weights = {
        param.name: param.spec.numel * flat.dtypes.compute.itemsize for flat in unit.flats for param in flat.params
    }
    largest = max(weights, key=weights.__getitem__)
    if weights[largest] <= unit_bytes / 2:
        return (
            "Every rank gathers it whole, so sharding saves less than it could. Set auto_wrap_policy to the classes "
            "of smaller modules inside it."
        )
    advice = (
        f"Most of that is one weight, {largest} ({size(weights[largest])}). A single weight is gathered whole, so it "
        "must fit on one GPU. If it does not, split it among several smaller modules, each a unit of its own."
    )
    in_other_modules = sum(nbytes for name, nbytes in weights.items() if _module_of(name) != _module_of(largest))
    if in_other_modules >= unit_bytes / 4:
        advice += (
            f" To gather the unit's other modules ({size(in_other_modules)}) apart from that weight, set "
            "auto_wrap_policy to their classes."
        )
    return advice


def _module_of(weight_name: str) -> str:
    return weight_name.rpartition(".")[0]


def _units(model: ShardedModel) -> list[Bucket]:
    return [unit for unit in model.runtime.reduced_units if not unit.is_on_demand]


def _runs(units: list[Bucket]) -> list[list[Bucket]]:
    """The units of each row: neighbours of equal size. The last row takes all that do not fit in the table."""
    runs = [list(run) for _, run in itertools.groupby(units, _numel)]
    if len(runs) <= _MAX_ROWS:
        return runs
    rest = [unit for run in runs[_MAX_ROWS - 1 :] for unit in run]
    return [*runs[: _MAX_ROWS - 1], rest]


def _row(run: list[Bucket]) -> tuple[str, str, str, str]:
    first = run[0].name.split(_RANGE)[0]
    last = run[-1].name.split(_RANGE)[-1]
    name = first if first == last else f"{first}{_RANGE}{last}"
    largest = max(run, key=_numel)
    bound = "" if len(set(map(_numel, run))) == 1 else "up to "
    return name, str(len(run)), f"{bound}{_numel(largest):,}", size(_gathered_bytes(largest))


def _aligned(rows: list[tuple[str, str, str, str]]) -> list[str]:
    name_width, *number_widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    lines = []
    for name, *numbers in rows:
        cells = [name.ljust(name_width), *map(str.rjust, numbers, number_widths)]
        lines.append("  " + "  ".join(cells))
    return lines


def _numel(bucket: Bucket) -> int:
    return sum(param.spec.numel for param in bucket.params)


def _gathered_bytes(bucket: Bucket) -> int:
    return sum(flat.layout.size * flat.dtypes.compute.itemsize for flat in bucket.flats)


def _ddp_state_bytes(flat: Flat) -> int:
    return _state_bytes(flat, gradient_itemsize=flat.dtypes.master.itemsize)


def _sharded_state_bytes(flat: Flat) -> int:
    on_all_ranks = _state_bytes(flat, gradient_itemsize=flat.dtypes.gradient.itemsize)
    # The padding of experts is whole experts, all on the last ranks.
    elements = _numel(flat.unit) if flat.unit.is_on_demand else flat.layout.size
    return on_all_ranks * flat.layout.shard_size // elements


def _state_bytes(flat: Flat, gradient_itemsize: int) -> int:
    """The master weights, and for the trainable ones the gradients and Adam's two moments."""
    master_itemsize = flat.dtypes.master.itemsize
    numel = sum(param.spec.numel for param in flat.params)
    trainable_numel = sum(param.spec.numel for param in flat.params if param.tensor.requires_grad)
    weights = numel * master_itemsize
    gradients = trainable_numel * gradient_itemsize
    moments = 2 * trainable_numel * master_itemsize
    return weights + gradients + moments


def _count(number: int, noun: str) -> str:
    return f"{number} {noun}{'' if number == 1 else 's'}"


def size(nbytes: int) -> str:
    amount = nbytes / 1024
    for prefix in "KMG":
        if amount < 1024:
            return f"{amount:.1f} {prefix}iB"
        amount /= 1024
    return f"{amount:.1f} TiB"
