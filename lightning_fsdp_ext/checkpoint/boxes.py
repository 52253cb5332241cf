"""Expresses a local shard as the rectangular chunks that torch.distributed.checkpoint stores.

A local shard is a range of the flattened tensor, and may begin and end inside a row. For example, elements 2 to 8 of a
3x4 tensor are three boxes: the last two elements of row 0, all of row 1, and the first element of row 2.
"""

import math
from collections.abc import Sequence
from typing import NamedTuple


class Box(NamedTuple):
    """A rectangular part of a tensor."""

    offsets: tuple[int, ...]
    sizes: tuple[int, ...]


def boxes(shape: Sequence[int], span: slice) -> list[Box]:
    """A range of the flattened tensor as at most 2 * ndim - 1 boxes, in order. Each box is contiguous in that range."""
    if not shape:
        return [Box((), ())] if span.start < span.stop else []
    strides = [math.prod(shape[dim + 1 :]) for dim in range(len(shape))]
    found = []
    start = span.start
    while start < span.stop:
        # The box extends along the outermost dimension of which a whole slice starts here and fits in the range.
        dim = next(dim for dim, stride in enumerate(strides) if start % stride == 0 and start + stride <= span.stop)
        offsets = tuple(start // stride % size for stride, size in zip(strides, shape, strict=True))
        left_in_span = (span.stop - start) // strides[dim]
        left_in_dim = shape[dim] - offsets[dim]
        count = min(left_in_span, left_in_dim)
        found.append(Box(offsets, (*[1] * dim, count, *shape[dim + 1 :])))
        start += count * strides[dim]
    return found
