"""Lets flat buffers of several dtypes share one collective.

A collective moves one *row* for each rank, so a row holds that rank's shard of every flat buffer. The shards of one
flat buffer are then not adjacent, and must be copied out after an all-gather, or in before a reduce.

One flat buffer, the *main* one, is usually far larger than the others, and most of its copy can be spared. Say the
others take `t` words of each row. Row `r` then starts `r * t` words after the position where the main buffer's shard
`r` belongs. So that shard travels rotated: its first `r * t` words, its *head*, go last. The rest then lands where it
belongs, and only the head must move, from the start of the next shard to the start of its own.

With three ranks and `t = 1`, where capitals are heads and x, y, z are the other buffers' shards:

    main flat buffer   | a a a a a a | B b b b b b | C C c c c c |
    rows               | a a a a a a x | b b b b b B y | c c c c C C z |
"""

from collections.abc import Callable, Iterator, Sequence
from functools import cache
from typing import NamedTuple

import torch
from torch import Tensor

from ..compat.torch_private import alias

WORD = torch.int64  # rows are copied as words, which every backend takes and which divide most shards
_SENT_AS_THEY_ARE = (torch.float32, torch.bfloat16, torch.float16)  # Every backend takes these too.

# Moving the heads one by one takes a kernel for each rank. Moving them at once takes two, which move four times the
# bytes. The first is chosen for few ranks, if the longest head is more than 1/64 of a shard.
_MAX_SEPARATE_COPIES = 15
_LONG_HEAD_DIVISOR = 64

Allocate = Callable[[int, torch.dtype], Tensor]  # takes a number of elements


class _Part(NamedTuple):
    """A range of one of this rank's shards that is contiguous in its row."""

    buffer: int  # the index of the flat buffer
    elements: slice  # of the shard


class Packing:
    """The rows for flat buffers whose shards have these sizes and dtypes. Widths and offsets count words."""

    def __init__(self, sizes: Sequence[int], dtypes: Sequence[torch.dtype], ranks: int, rank: int) -> None:
        self.dtypes = dtypes
        self._ranks = ranks
        nbytes = [size * dtype.itemsize for size, dtype in zip(sizes, dtypes, strict=True)]
        # A flat buffer that is alone is its own rows, which spares the host some views. Only such a one can have
        # an alignment of its own, and so shards that words do not divide.
        self.is_plain = len(sizes) == 1 and (dtypes[0] in _SENT_AS_THEY_ARE or nbytes[0] % WORD.itemsize > 0)
        self.word = dtypes[0] if self.is_plain else WORD
        self._widths = [each // self.word.itemsize for each in nbytes]
        self.row = sum(self._widths)
        self.row_bytes = sum(nbytes)

        order = sorted(range(len(sizes)), key=self._widths.__getitem__, reverse=True)  # of the shards in a row
        largest = order[0]
        self._others_width = self.row - self._widths[largest]
        longest_head = (ranks - 1) * self._others_width
        # With heads longer than half a shard, moving them would cost more than copying the whole buffer.
        self._main = largest if 2 * longest_head <= self._widths[largest] else None

        self._starts = [0] * len(sizes)  # of each flat buffer's shard in a row
        self._parts: list[_Part] = []  # in the order of this rank's row
        self._part_widths: list[int] = []
        start = 0
        for index in order:
            width = self._widths[index]
            self._starts[index] = start
            start += width
            head = rank * self._others_width if index == self._main else 0
            per_word = sizes[index] // width
            for first, end in ((head, width), (0, head)):
                if first < end:
                    self._parts.append(_Part(index, slice(first * per_word, end * per_word)))
                    self._part_widths.append(end - first)

    def parts(self, shards: Sequence[Tensor]) -> list[Tensor]:
        """The parts of this rank's shards, in the order of its row."""
        if len(self._parts) == 1:
            return list(shards)
        return [shards[buffer][elements] for buffer, elements in self._parts]

    def in_rows(self, rows: Tensor) -> list[Tensor]:
        """For each of the `parts`, its view in `rows`, whose last dimension is this rank's row."""
        if self.is_plain:
            return [rows]
        views = rows.split_with_sizes(self._part_widths, -1)
        return [view.view(self.dtypes[part.buffer]) for part, view in zip(self._parts, views, strict=True)]

    def pairs(self, shards: Sequence[Tensor], rows: Tensor) -> Iterator[tuple[int, Tensor, Tensor]]:
        """For each part: the index of its flat buffer, its view in `shards`, and its view in `rows`."""
        return zip((part.buffer for part in self._parts), self.parts(shards), self.in_rows(rows), strict=True)

    def unpack(self, rows: Tensor, empty: Allocate) -> list[Tensor]:
        """The flat buffers, from all ranks' rows. The main one takes over the memory of `rows`."""
        if self.is_plain:
            return [rows]
        buffers = self._buffers(rows, empty)
        for buffer, in_rows in self._copied_buffers(buffers, rows):
            buffer.copy_(in_rows)
        self._move_heads(rows, unpacking=True)
        return [buffer.view(dtype) for buffer, dtype in zip(buffers, self.dtypes, strict=True)]

    def pack(self, fills: Sequence[Callable[[Tensor], None]], empty: Allocate) -> Tensor:
        """All ranks' rows. Each of `fills` writes one flat buffer into the tensor that it is given."""
        rows = empty(self._ranks * self.row, self.word)
        if self.is_plain:
            fills[0](rows)
            return rows
        buffers = self._buffers(rows, empty)
        for fill, buffer, dtype in zip(fills, buffers, self.dtypes, strict=True):
            fill(buffer.view(dtype))
        self._move_heads(rows, unpacking=False)
        for buffer, in_rows in self._copied_buffers(buffers, rows):
            in_rows.copy_(buffer)
        return rows

    def _buffers(self, rows: Tensor, empty: Allocate) -> list[Tensor]:
        """Memory for each flat buffer, as words: the start of `rows` for the main one, and new memory for the rest."""
        sizes = [self._ranks * width for width in self._widths]
        return [rows[:size] if index == self._main else empty(size, WORD) for index, size in enumerate(sizes)]

    def _copied_buffers(self, buffers: list[Tensor], rows: Tensor) -> Iterator[tuple[Tensor, Tensor]]:
        """Each flat buffer but the main one, and its shards in `rows`. Both have the shape (ranks, width)."""
        for index, (buffer, start, width) in enumerate(zip(buffers, self._starts, self._widths, strict=True)):
            if index != self._main:
                shape = self._ranks, width
                yield alias(buffer, shape, (width, 1), 0), alias(rows, shape, (self.row, 1), start)

    def _move_heads(self, rows: Tensor, unpacking: bool) -> None:
        """Unpacking moves each head from the start of the next shard to the start of its own. Packing moves it back."""
        if self._main is None or not self._others_width or self._ranks == 1:
            return
        width = self._widths[self._main]
        heads = self._ranks - 1  # rank zero's head is empty
        source = width if unpacking else 0  # where a head is, counted from the start of its own shard
        target = 0 if unpacking else width
        longest_head = heads * self._others_width

        if heads <= _MAX_SEPARATE_COPIES and _LONG_HEAD_DIVISOR * longest_head > width:
            # In this order, no copy overwrites a head that has yet to move.
            ranks = range(1, self._ranks) if unpacking else range(heads, 0, -1)
            for rank in ranks:
                start = rank * width
                length = rank * self._others_width
                alias(rows, (length,), (1,), start + target).copy_(alias(rows, (length,), (1,), start + source))
            return

        # View the longest head's worth of each shard from rank 1 on. The heads are the lower triangle of that view.
        shape = (heads, heads, self._others_width)
        strides = (width, self._others_width, 1)
        sources = alias(rows, shape, strides, width + source)
        targets = alias(rows, shape, strides, width + target)
        targets.copy_(torch.where(_lower_triangle(heads, rows.device), sources, targets))


@cache
def _lower_triangle(size: int, device: torch.device) -> Tensor:
    return torch.ones(size, size, dtype=torch.bool, device=device).tril_().unsqueeze(-1)
