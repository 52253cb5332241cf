"""How flat buffers of several dtypes share one collective.

A collective moves one row for each rank, so a row holds that rank's shard of every flat buffer. No flat buffer is then
in one piece, and each must be copied out after an all-gather, or in before a reduce. But one of them, the *main* one,
is usually far larger than the rest, and that copy can be spared. With `t` bytes of the others in a row, row `r` starts
`r * t` bytes after the position where shard `r` belongs. So that shard travels rotated by `r * t` bytes. All but those
bytes then land where they belong, and those land at the start of the next shard:

    main flat buffer   | a a a a a a | B b b b b b | C C c c c c |
    rows               | a a a a a a x | b b b b b B y | c c c c C C z |
"""

from collections.abc import Callable, Iterator, Sequence
from functools import cache

import torch
from torch import Tensor

WORD = torch.int64  # rows are copied as words, which every backend takes and which divide any shard


class Packing:
    """Rows for flat buffers whose shards have these sizes and dtypes. Offsets here count words."""

    def __init__(self, sizes: Sequence[int], dtypes: Sequence[torch.dtype], ranks: int, rank: int) -> None:
        self.dtypes = dtypes
        self._ranks = ranks
        self._widths = [size * dtype.itemsize // WORD.itemsize for size, dtype in zip(sizes, dtypes, strict=True)]
        self.row = sum(self._widths)
        largest, *rest = sorted(range(len(sizes)), key=self._widths.__getitem__, reverse=True)
        self._others = self.row - self._widths[largest]
        # Past this, moving the rotated bytes would cost more than copying the whole.
        self._main = largest if 2 * (ranks - 1) * self._others <= self._widths[largest] else None
        self._starts, start = [0] * len(sizes), 0
        for index in (largest, *rest):
            self._starts[index], start = start, start + self._widths[index]

        # Each part of this rank's row: its flat buffer, its range of that shard, and its range of the row.
        self._parts: list[tuple[int, slice, slice]] = []
        for index, (start, width) in enumerate(zip(self._starts, self._widths, strict=True)):
            turn = rank * self._others if index == self._main else 0
            scale = sizes[index] // width
            for first, last in ((turn, width), (0, turn)):
                if first < last:
                    self._parts.append((index, slice(first * scale, last * scale), slice(start, start + last - first)))
                    start += last - first
        self._parts.sort(key=lambda part: part[2].start)
        self._lengths = [in_row.stop - in_row.start for _, _, in_row in self._parts]

    def parts(self, shards: Sequence[Tensor]) -> list[Tensor]:
        """The parts of this rank's shards, in the order of its row."""
        return list(shards) if len(self._parts) == 1 else [shards[index][part] for index, part, _ in self._parts]

    def in_rows(self, rows: Tensor) -> list[Tensor]:
        """Where those lie in `rows`, whose last dimension is this rank's row."""
        if len(self._parts) == 1:
            return [rows.view(self.dtypes[0])]
        local_shards = zip(self._parts, rows.split_with_sizes(self._lengths, -1), strict=True)
        return [local_shard.view(self.dtypes[index]) for (index, _, _), local_shard in local_shards]

    def pairs(self, shards: Sequence[Tensor], rows: Tensor) -> Iterator[tuple[int, Tensor, Tensor]]:
        return zip((index for index, _, _ in self._parts), self.parts(shards), self.in_rows(rows), strict=True)

    def unpack(self, rows: Tensor, empty: Callable[[int, torch.dtype], Tensor]) -> list[Tensor]:
        """The flat buffers, from all ranks' rows. The main one keeps their memory."""
        buffers = self._buffers(rows, empty)
        for buffer, column in self._columns(buffers, rows):
            buffer.copy_(column)
        self._shift(rows, source=1)
        return [buffer.view(dtype) for buffer, dtype in zip(buffers, self.dtypes, strict=True)]

    def pack(self, fills: Sequence[Callable[[Tensor], None]], empty: Callable[[int, torch.dtype], Tensor]) -> Tensor:
        """All ranks' rows, from flat buffers that `fills` write."""
        rows = empty(self._ranks * self.row, WORD)
        buffers = self._buffers(rows, empty)
        for fill, buffer, dtype in zip(fills, buffers, self.dtypes, strict=True):
            fill(buffer.view(dtype))
        self._shift(rows, source=0)
        for buffer, column in self._columns(buffers, rows):
            column.copy_(buffer)
        return rows

    def _buffers(self, rows: Tensor, empty: Callable[[int, torch.dtype], Tensor]) -> list[Tensor]:
        if not self._others:
            return [rows]
        sizes = [self._ranks * width for width in self._widths]
        return [rows[:size] if index == self._main else empty(size, WORD) for index, size in enumerate(sizes)]

    def _columns(self, buffers: list[Tensor], rows: Tensor) -> Iterator[tuple[Tensor, Tensor]]:
        for index, (buffer, start, width) in enumerate(zip(buffers, self._starts, self._widths, strict=True)):
            if index != self._main:
                yield buffer.view(-1, width), rows.as_strided((self._ranks, width), (self.row, 1), start)

    def _shift(self, rows: Tensor, source: int) -> None:
        """Move each rotated part between its own shard's position (0) and the next one's (1)."""
        if self._main is None or not self._others or self._ranks == 1:
            return
        width, count, others = self._widths[self._main], self._ranks - 1, self._others
        if count < 16 and 64 * count * others > width:
            # One copy for each rank moves a quarter of the bytes. In this order none overwrites what another reads.
            for rank in range(1, self._ranks) if source else range(count, 0, -1):
                old, new = (rows.narrow(0, (rank + place) * width, rank * others) for place in (source, 1 - source))
                new.copy_(old)
            return
        shape, strides = (count, count, others), (width, others, 1)
        old, new = (rows.as_strided(shape, strides, (1 + place) * width) for place in (source, 1 - source))
        new.copy_(torch.where(_triangle(count, rows.device), old, new))


@cache
def _triangle(size: int, device: torch.device) -> Tensor:
    return torch.ones(size, size, dtype=torch.bool, device=device).tril_().unsqueeze(-1)
