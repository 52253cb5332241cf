"""Which token goes to which rank, and the all-to-alls that carry it there and back.

A *pair* is a token and one of its experts. A *row* is a token and a rank that holds at least one of its experts. Rows
are what travels, so a token with several experts on one rank travels once. That rank spreads its rows over their pairs,
and sums the pairs' results before it sends the rows back.

For example, rank 0 holds experts 0 and 1, and rank 1 holds 2 and 3. Token a chooses (0, 1), and token b (1, 2):

    pairs   a0  a1  b1 | b2
    rows    a       b  | b         rank 0 gets two rows and three pairs, and rank 1 one of each

Invariant: the host waits for the device once, to read the numbers of rows and pairs. All other sizes follow from those.
"""

from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn import functional as F

from ..comm.transport import Transport


def experts_of(rank: int, count: int, ranks: int) -> range:
    """The experts whose weights lie in the rank's shards. The last ranks may have fewer, or none."""
    most = -(-count // ranks)
    return range(count)[rank * most : (rank + 1) * most]


class Fan:
    """Maps a few sources to many copies. Each of its two methods is the other's backward."""

    def __init__(self, source_of_copy: Tensor, sources: int) -> None:
        in_order, copies_by_source = source_of_copy.sort(stable=True)
        # These last until backward, so they take 32 bits.
        self._source_of_copy = source_of_copy.int()
        self._copies_by_source = copies_by_source.int()
        self._starts = torch.searchsorted(in_order, torch.arange(sources, device=in_order.device), out_int32=True)

    def spread(self, sources: Tensor) -> Tensor:
        return sources.index_select(0, self._source_of_copy)

    def sum(self, copies: Tensor) -> Tensor:
        """On a GPU, `index_add_` would sum in an arbitrary order, and round to 16 bits after each term."""
        if not len(copies):
            return copies.new_zeros(len(self._starts), copies.shape[1])
        return F.embedding_bag(self._copies_by_source, copies.contiguous(), self._starts, mode="sum")


class Sizes(NamedTuple):
    """The rows or the pairs of one call, for each rank of the shard group."""

    own: list[int]  # of this rank's tokens, for that rank's experts
    hosted: list[int]  # of that rank's tokens, for this rank's experts


Arrival = Callable[[], Tensor]  # waits for an all-to-all, and gives what it has brought


class Route:
    """All ranks of the group call each method together."""

    # `send_pairs` sets these.
    rows_of_tokens: Fan  # this rank's tokens, and the rows that it sends
    pairs_of_rows: Fan  # the rows that it hosts, and their pairs

    def __init__(self, group: Transport, index: Tensor, count: int, checksum: Tensor) -> None:
        """`index` has the choices of each of this rank's tokens, among `count` experts. Ranks compare `checksum`."""
        self._group = group
        self._shape = index.shape
        most = len(experts_of(0, count, group.size))
        choices = index.flatten().long()
        experts = choices.clamp(0, count - 1)

        # Sort the pairs by rank. Those of one token and rank are then neighbours, and the first of them starts a row.
        ranks, order = (experts // most).sort(stable=True)
        tokens = order // index.shape[1]
        starts_row = torch.ones_like(ranks)
        starts_row[1:] = (ranks[1:] != ranks[:-1]) | (tokens[1:] != tokens[:-1])
        self._order = order.int()
        self._unsent = [tokens, experts[order] % most, starts_row]

        zeros = ranks.new_zeros(group.size)
        rows = zeros.index_add(0, ranks, starts_row)
        pairs = zeros.index_add(0, ranks, torch.ones_like(ranks))
        strays = (experts != choices).sum().expand(group.size)
        own = torch.stack([rows, pairs, strays, checksum.expand(group.size)], dim=1)
        one_each = [1] * group.size
        hosted = self.to_experts(own, Sizes(one_each, one_each))()
        columns = torch.cat([own[:, :2], hosted], dim=1).T.tolist()
        own_rows, own_pairs, hosted_rows, hosted_pairs, all_strays, checksums = columns
        self.rows = Sizes(own_rows, hosted_rows)
        self.pairs = Sizes(own_pairs, hosted_pairs)
        # Only the module knows what a number means that is no expert's. All ranks of the group get the same answer.
        self.is_usable = not any(all_strays) and len(set(checksums)) == 1

    def send_pairs(self, scores: Tensor) -> tuple[Tensor, Tensor]:
        """Returns the pairs that this rank hosts, as two columns: the numbers of their local experts, and scores."""
        dtype = torch.promote_types(scores.dtype, torch.float32)  # It holds these small integers exactly too.
        tokens, local_experts, starts_row = self._unsent
        self._unsent = []
        codes = 2 * local_experts + starts_row
        sent = torch.stack([codes.to(dtype), scores.flatten()[self._order].to(dtype)], dim=1)
        arrival = self.to_experts(sent, self.pairs)

        row_of_pair = starts_row.cumsum(0) - 1
        token_of_row = tokens.new_empty(sum(self.rows.own)).scatter_(0, row_of_pair, tokens)
        self.rows_of_tokens = Fan(token_of_row, self._shape[0])

        hosted_codes, hosted_scores = arrival().split(1, dim=1)
        hosted_codes = hosted_codes.long()
        self.pairs_of_rows = Fan((hosted_codes % 2).flatten().cumsum(0) - 1, sum(self.rows.hosted))
        return hosted_codes // 2, hosted_scores.to(scores.dtype).contiguous()

    def in_router_order(self, pairs: Tensor) -> Tensor:
        """A column with a value for each of this rank's own pairs, rearranged like the router's scores."""
        values = pairs.flatten()
        return torch.empty_like(values).scatter_(0, self._order.long(), values).view(self._shape)

    def to_experts(self, values: Tensor, sizes: Sizes) -> Arrival:
        """Launch the all-to-all of a matrix with a line for each row or pair."""
        return self._send(values, sizes.own, sizes.hosted)

    def to_tokens(self, values: Tensor, sizes: Sizes) -> Arrival:
        return self._send(values, sizes.hosted, sizes.own)

    def _send(self, values: Tensor, sent: list[int], received: list[int]) -> Arrival:
        width = values.shape[1]
        buffer = self._group.empty(sum(received) * width, values.dtype)
        sizes = [lines * width for lines in received], [lines * width for lines in sent]
        handle = self._group.exchange(buffer, values.contiguous().view(-1), sizes)

        def arrival() -> Tensor:
            handle.wait()
            return buffer.view(-1, width)

        return arrival
