"""Copies offloaded shards between the host and the GPU, on a side stream, so that the copies overlap with compute.

Invariant: a copy starts after all that the current stream has queued, and the host leaves its own side of the copy
alone until it has waited for the handle. Casts and sums run on the GPU, where they are much faster.

Example: backward calls `download([Transfer(host_grad, reduced_grad)])` for one unit, and goes on with the next unit
while the copy runs. The optimizer, which runs on the host, waits for the handle before it reads `host_grad`.
"""

from collections import deque
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from functools import cached_property
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ..compat.device import backend_of
from .transport import Finisher, Handle

_MAX_PENDING = 64  # handles. Beyond that the host waits for the oldest, so that the queue cannot grow without bound


class Transfer(NamedTuple):
    target: Tensor
    source: Tensor
    adds: bool = False  # add to the target instead of overwriting it. Only downloads can


class _Download(NamedTuple):
    end: Any  # an event on the side stream
    transfers: Sequence[Transfer]  # held so that the allocator does not reuse the sources while they are being read


class Copier:
    """Unlike those of a collective on the GPU, its handles block the host when they are waited for."""

    def __init__(self, device: torch.device) -> None:
        self._device = device
        self._streams = backend_of(device).streams
        self._pending: deque[Handle] = deque()
        self._last_download: _Download | None = None

    @cached_property
    def stream(self) -> Any:
        """The side stream. A collective that is launched on it starts after the uploads."""
        return self._streams.Stream()

    def upload(self, transfers: Sequence[Transfer]) -> Handle:
        """Start copies from the host to the GPU."""
        with self._on_side_stream():
            for target, source, _ in transfers:
                if target.dtype != source.dtype:  # `copy_` would cast on the host.
                    source = source.to(self._device, non_blocking=True)
                target.copy_(source, non_blocking=True)
            return self._track(self._record_event().synchronize)

    def download(self, transfers: Sequence[Transfer]) -> Handle:
        """Start copies from the GPU to the host."""
        if self._last_download:
            # This call lets go of the last download's sources, so the current stream must not reuse them before that
            # download ends. The wait is short, since a unit's backward has run in between.
            self._last_download.end.wait()
        with self._on_side_stream():
            for target, source, adds in transfers:
                if adds:
                    source = source + target.to(self._device, non_blocking=True)
                target.copy_(source.to(target.dtype), non_blocking=True)
            end = self._record_event()
            self._last_download = _Download(end, transfers)
            return self._track(end.synchronize)

    def hold_back_stream(self) -> None:
        """Make the current stream wait for the copies so far. The host goes on."""
        self._streams.current_stream().wait_stream(self.stream)

    def wait(self) -> None:
        """Block the host until all copies have ended."""
        if self._pending:
            self._pending[-1].wait()
        self._last_download = None

    @contextmanager
    def _on_side_stream(self) -> Iterator[None]:
        self.stream.wait_stream(self._streams.current_stream())
        with self._streams.stream(self.stream):
            yield

    def _record_event(self) -> Any:
        event = self._streams.Event()
        event.record()
        return event

    def _track(self, finish: Finisher) -> Handle:
        if len(self._pending) >= _MAX_PENDING:
            self._pending[0].wait()
        handle = Handle(self._pending, finish)
        self._pending.append(handle)
        return handle
