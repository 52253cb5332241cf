"""Small messages between the ranks' hosts, by which they agree on what to do next.

The messages travel on a CPU group, so that agreeing never waits for a GPU. Invariant: a rank talks only to ranks whose
distance from it is a power of two. So an exchange takes log N steps, and a rank opens about log N sockets.

Python objects travel along a binomial tree. With eight ranks, rank 0 has the children 1, 2 and 4, rank 2 has 3, rank 4
has 5 and 6, and rank 6 has 7. `reduce` goes up that tree, and `broadcast` goes down.
"""

import operator
import pickle
from array import array
from collections.abc import Callable, Sequence
from typing import Any, TypeVar

import torch
from torch import Tensor

from .transport import Link

_T = TypeVar("_T")
_NOTHING = object()  # what a receive gives on torch's fake group, which delivers no messages


class ControlGroup(Link):
    """Every rank must call each method, and each blocks the host."""

    def all_reduce_max(self, values: Sequence[int]) -> list[int]:
        """The largest of each value over the ranks."""
        message = torch.frombuffer(array("q", values), dtype=torch.int64)
        # Each pass doubles the number of ranks heard from. Hearing from a rank twice does no harm to a maximum.
        # On busy cores this takes a quarter of the time of gloo's all-reduce.
        distance = 1
        while distance < self.size:
            source = (self.rank - distance) % self.size
            destination = (self.rank + distance) % self.size
            received = message.clone()  # torch's fake group leaves it as it is.
            self._swap_and_wait({source: received}, {destination: message})
            message = torch.maximum(message, received)
            distance *= 2
        return message.tolist()

    def reduce(self, value: _T, merge: Callable[[_T, _T], _T]) -> _T:
        """Rank 0 gets all ranks' values, merged in rank order. Any other rank gets only those of its subtree."""
        for child in self._children():
            received = self._receive(child)
            if received is not _NOTHING:
                value = merge(value, received)
        if self.rank > 0:
            self._send(value, [self._parent])
        return value

    def broadcast(self, value: _T) -> _T:
        """Rank 0's value."""
        if self.rank > 0:
            received = self._receive(self._parent)
            if received is not _NOTHING:
                value = received
        self._send(value, self._children())
        return value

    def all_reduce(self, value: _T, merge: Callable[[_T, _T], _T]) -> _T:
        return self.broadcast(self.reduce(value, merge))

    def all_gather_object(self, value: Any) -> list[Any]:
        """Every rank's value. The messages grow with the number of ranks, so use this only to explain an error."""
        return self.all_reduce([value], operator.add)

    @property
    def _parent(self) -> int:
        """This rank's number without its lowest set bit."""
        return self.rank & (self.rank - 1)

    def _children(self) -> list[int]:
        """The ranks whose `_parent` is this one: its number plus a power of two that is below its lowest set bit."""
        subtree_size = self.size if self.rank == 0 else self.rank - self._parent
        children = []
        distance = 1
        while distance < subtree_size and self.rank + distance < self.size:
            children.append(self.rank + distance)
            distance *= 2
        return children

    def _send(self, value: Any, peers: list[int]) -> None:
        """A value travels as two messages: the length of its pickle, and then the pickle."""
        if not peers:
            return
        data = torch.frombuffer(bytearray(pickle.dumps(value)), dtype=torch.uint8)
        length = torch.tensor([len(data)], device="cpu")
        self._swap_and_wait({}, dict.fromkeys(peers, length))
        self._swap_and_wait({}, dict.fromkeys(peers, data))

    def _receive(self, peer: int) -> Any:
        length = torch.zeros(1, dtype=torch.int64, device="cpu")
        self._swap_and_wait({peer: length}, {})
        data = bytearray(max(int(length), 1))  # torch cannot make a tensor from an empty buffer.
        self._swap_and_wait({peer: torch.frombuffer(data, dtype=torch.uint8)}, {})
        return pickle.loads(data) if length > 0 else _NOTHING

    def _swap_and_wait(self, receives: dict[int, Tensor], sends: dict[int, Tensor]) -> None:
        for finish in self._swap(receives, sends):
            finish()
