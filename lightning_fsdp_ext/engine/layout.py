"""Where parameters lie in a flat buffer, and which part of each a rank holds. Pure arithmetic.

Tensors lie end to end, and the buffer is split into equal shards whatever their boundaries. A rank's local shard of a
tensor is therefore one range of the flattened tensor, and may be empty. For example, tensors of 100 and 60 elements
start at 0 and 128 in a buffer of 256. Of two ranks, rank 0 holds all of the first and rank 1 all of the second.
"""

from collections.abc import Iterable, Sequence
from typing import NamedTuple

ALIGNMENT = 64  # elements; kernels want aligned weights


class ShardSpec(NamedTuple):
    """How one tensor is divided among the ranks. Tensors with equal specs combine local shard by local shard."""

    offset: int
    numel: int
    shard_size: int

    def span(self, rank: int) -> slice:
        """The rank's local shard, as a range of the flattened tensor."""
        start = rank * self.shard_size - self.offset
        return slice(_clamp(start, self.numel), _clamp(start + self.shard_size, self.numel))

    def in_shard(self, rank: int) -> slice:
        """The rank's local shard, as a range of that rank's shard of the flat buffer."""
        start = self.offset - rank * self.shard_size
        return slice(_clamp(start, self.shard_size), _clamp(start + self.numel, self.shard_size))

    def holders(self) -> range:
        """The ranks whose local shard is not empty."""
        return range(self.offset // self.shard_size, (self.offset + self.numel - 1) // self.shard_size + 1)


class Layout:
    """Non-empty tensors end to end, each aligned, padded to `ranks` equal shards."""

    def __init__(self, numels: Iterable[int], ranks: int, alignment: int = ALIGNMENT) -> None:
        """Each tensor and each shard starts at a multiple of `alignment`."""
        extents = []
        end = 0
        for numel in numels:
            extents.append((end, numel))
            end += _round_up(numel, alignment)
        self.size = _round_up(end, ranks * alignment)
        self.shard_size = self.size // ranks
        self.specs = [ShardSpec(offset, numel, self.shard_size) for offset, numel in extents]

    def gaps(self) -> list[range]:
        """The padding after each tensor."""
        ends = [spec.offset for spec in self.specs[1:]] + [self.size]
        return [range(spec.offset + spec.numel, end) for spec, end in zip(self.specs, ends, strict=True)]


def _clamp(value: int, top: int) -> int:
    return max(0, min(value, top))


def _round_up(value: int, multiple: int) -> int:
    return -(-value // multiple) * multiple


def extent(shape: Sequence[int], strides: Sequence[int]) -> int:
    """Elements from a non-empty tensor's first to its last. An expanded tensor spans fewer than it shows."""
    return 1 + sum((size - 1) * stride for size, stride in zip(shape, strides, strict=True))


def memory_order(shape: Sequence[int], strides: Sequence[int]) -> tuple[int, ...] | None:
    """The dimensions from outermost to innermost, as under channels_last. None if there are gaps or overlaps."""
    wide = [dim for dim, size in enumerate(shape) if size != 1]
    moved = iter(sorted(wide, key=strides.__getitem__, reverse=True))
    order = tuple(next(moved) if size != 1 else dim for dim, size in enumerate(shape))
    step = 1
    for dim in reversed(order):
        if shape[dim] != 1 and strides[dim] != step:
            return None
        step *= shape[dim]
    return order
