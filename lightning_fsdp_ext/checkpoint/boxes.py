"""A piece of a flattened tensor, as the rectangular chunks that torch.distributed.checkpoint stores."""

import math
from collections.abc import Sequence
from typing import NamedTuple


class Box(NamedTuple):
    """A rectangular part of a tensor."""

    offsets: tuple[int, ...]
    sizes: tuple[int, ...]


def boxes(shape: Sequence[int], span: slice) -> list[Box]:
    """A range of the flattened tensor as at most 2 * ndim - 1 boxes, in order. Each is itself such a range."""
    if not shape:
        return [Box((), ())] if span.start < span.stop else []
    strides = [math.prod(shape[dim + 1 :]) for dim in range(len(shape))]
    found, start = [], span.start
    while start < span.stop:
        # The longest step that starts here and fits, taken as often as it fits within its dimension.
        dim = next(dim for dim, stride in enumerate(strides) if start % stride == 0 and start + stride <= span.stop)
        offsets = tuple(start // stride % size for stride, size in zip(strides, shape, strict=True))
        count = min((span.stop - start) // strides[dim], shape[dim] - offsets[dim])
        found.append(Box(offsets, (*[1] * dim, count, *shape[dim + 1 :])))
        start += count * strides[dim]
    return found
