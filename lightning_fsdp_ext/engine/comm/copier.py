"""Copies between offloaded shards and the device, on a stream beside the one that computes."""

from collections import deque
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from functools import cached_property
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ..compat.device import backend_of
from .transport import Finisher, Handle

_AHEAD = 64  # copies by which the host may lead the device


class Transfer(NamedTuple):
    target: Tensor
    source: Tensor
    adds: bool = False


class Copier:
    """Its handles block the host, which must not touch its side of a copy before that. Casts run on the device."""

    def __init__(self, device: torch.device) -> None:
        self._device = device
        self._streams = backend_of(device).streams
        self._pending: deque[Handle] = deque()
        self._reading: tuple[Any, object] | None = None  # the end of the latest download, and its sources

    @cached_property
    def stream(self) -> Any:
        """A collective that is launched on it starts after the uploads."""
        return self._streams.Stream()

    def upload(self, transfers: Sequence[Transfer]) -> Handle:
        with self._aside():
            for target, source, _ in transfers:
                if target.dtype != source.dtype:
                    source = source.to(self._device, non_blocking=True)
                target.copy_(source, non_blocking=True)
            return self._track(self._end().synchronize)

    def download(self, transfers: Sequence[Transfer]) -> Handle:
        if self._reading:  # that one has had a unit's backward to finish in, and its sources may be reused now
            self._reading[0].wait()
        with self._aside():
            for target, source, adds in transfers:
                if adds:
                    source = source + target.to(self._device, non_blocking=True)
                target.copy_(source.to(target.dtype), non_blocking=True)
            self._reading = (end := self._end()), transfers
            return self._track(end.synchronize)

    def hold_back_stream(self) -> None:
        """Make the current stream wait for the copies so far. The host goes on."""
        self._streams.current_stream().wait_stream(self.stream)

    def wait(self) -> None:
        if self._pending:
            self._pending[-1].wait()
        self._reading = None

    @contextmanager
    def _aside(self) -> Iterator[None]:
        self.stream.wait_stream(self._streams.current_stream())
        with self._streams.stream(self.stream):
            yield

    def _end(self) -> Any:
        event = self._streams.Event()
        event.record()
        return event

    def _track(self, finish: Finisher) -> Handle:
        if len(self._pending) >= _AHEAD:
            self._pending[0].wait()
        self._pending.append(Handle(self._pending, finish))
        return self._pending[-1]
