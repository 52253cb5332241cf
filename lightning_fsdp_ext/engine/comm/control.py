"""Small messages on a CPU group, so that agreeing never waits for a device.

A rank talks only to those whose distance from it is a power of two, which takes log N messages and sockets.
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


class ControlGroup(Link):
    def all_reduce_max(self, values: Sequence[int]) -> list[int]:
        """The largest of each value over the ranks."""
        message = torch.frombuffer(array("q", values), dtype=torch.int64)
        # Each pass doubles the ranks heard from. On busy cores this takes a quarter of the time of gloo's all-reduce.
        distance = 1
        while distance < self.size:
            heard = message.clone()
            before, after = (self.rank - distance) % self.size, (self.rank + distance) % self.size
            self._now({before: heard}, {after: message})
            message = torch.maximum(message, heard)
            distance *= 2
        return message.tolist()

    def reduce(self, value: _T, merge: Callable[[_T, _T], _T]) -> _T:
        """On rank zero, all ranks' values merged in their order. The others get a part of that."""
        for child in self._children():
            for theirs in self._receive(child):
                value = merge(value, theirs)
        if self.rank:
            self._send(value, [self._parent])
        return value

    def broadcast(self, value: _T) -> _T:
        """Rank zero's value."""
        for theirs in self._receive(self._parent) if self.rank else ():
            value = theirs
        self._send(value, self._children())
        return value

    def all_reduce(self, value: _T, merge: Callable[[_T, _T], _T]) -> _T:
        return self.broadcast(self.reduce(value, merge))

    def all_gather_object(self, value: Any) -> list[Any]:
        """Every rank's value. Its bytes grow with the world, so it is for explaining errors."""
        return self.all_reduce([value], operator.add)

    @property
    def _parent(self) -> int:
        return self.rank & (self.rank - 1)

    def _children(self) -> list[int]:
        reach = min(self.rank & -self.rank or self.size, self.size - self.rank)
        return [self.rank + (1 << bit) for bit in range((reach - 1).bit_length())]

    def _send(self, value: Any, peers: list[int]) -> None:
        if peers:
            data = torch.frombuffer(bytearray(pickle.dumps(value)), dtype=torch.uint8)
            for message in (torch.tensor([len(data)], device="cpu"), data):
                self._now({}, dict.fromkeys(peers, message))

    def _receive(self, peer: int) -> list[Any]:
        """One value. torch's fake group delivers none."""
        self._now({peer: (size := torch.zeros(1, dtype=torch.int64, device="cpu"))}, {})
        data = bytearray(int(size))
        self._now({peer: torch.frombuffer(data or bytearray(1), dtype=torch.uint8)}, {})
        return [pickle.loads(data)] if data else []

    def _now(self, receives: dict[int, Tensor], sends: dict[int, Tensor]) -> None:
        for finish in self._swap(receives, sends):
            finish()
