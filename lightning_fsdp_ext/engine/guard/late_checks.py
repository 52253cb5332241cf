"""Checks on values that are on the GPU. Reading one at once would stall the host until the GPU has caught up."""

from collections import deque
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.utils.weak import WeakIdKeyDictionary

from ..compat.device import HOST, Backend
from ..compat.torch_private import version
from ..errors import Unsupported, users_line

_BATCH = 256  # flags that are copied to the host together

Action = Callable[[], object]


class _Download(NamedTuple):
    flags: Tensor
    actions: list[Action]
    end: Any  # an event


class LateChecks:
    """Each check is a boolean on the device, and an action that raises or warns if it turns out to be true."""

    def __init__(self, backend: Backend) -> None:
        self._backend = backend
        self._waiting: list[tuple[Tensor, Action]] = []
        self._downloads: deque[_Download] = deque()
        self._scalars = WeakIdKeyDictionary()  # those read in this batch: version, copy on the device, copy on the host

    def add(self, flag: Tensor, action: Action) -> None:
        if flag.device == HOST:
            if flag:
                action()
            return
        self._backend.adopt(flag)
        self._waiting.append((flag, action))
        if len(self._waiting) >= _BATCH:
            self.poll()

    def poll(self, wait: bool = False) -> None:
        """Act on the flags that have reached the host. With `wait`, that is all of them."""
        self._scalars.clear()
        self._start_download()
        while self._downloads and (wait or self._downloads[0].end.query()):
            download = self._downloads.popleft()
            if wait:
                download.end.synchronize()
            for is_set, action in zip(download.flags.tolist(), download.actions, strict=True):
                if is_set:
                    action()

    def forget(self) -> None:
        self._waiting = []
        self._downloads.clear()

    def scalar_on_host(self, scalar: Tensor) -> Tensor:
        """A loop that gives one scalar to each weight waits for the GPU only once. The copy must not be written."""
        if scalar.device == HOST or scalar.is_inference():
            return scalar.to(HOST)
        if scalar not in self._scalars or self._scalars[scalar][0] != version(scalar):
            self._scalars[scalar] = version(scalar), scalar.detach().clone(), scalar.detach().to(HOST)
            return self._scalars[scalar][2]
        # A write through `.data` leaves the version as it was, so the values are compared too.
        _, as_read, on_host = self._scalars[scalar]
        message = (
            f"The scalar on the GPU that {users_line()} applies to a sharded tensor was changed through its .data "
            "since an earlier use in the same step, and its old value was used. Change it without .data."
        )
        self.add(differ(scalar, as_read), refusal(message))
        return on_host

    def _start_download(self) -> None:
        if not self._waiting:
            return
        with self._backend.on_engine_stream():
            on_host = self._backend.empty_on_host(len(self._waiting), torch.bool)
            on_host.copy_(torch.stack([flag for flag, _ in self._waiting]), non_blocking=True)
            self._downloads.append(_Download(on_host, [action for _, action in self._waiting], self._backend.mark()))
        self._waiting = []


def differ(first: Tensor, second: Tensor) -> Tensor:
    """Whether any bit differs, so that a NaN equals itself."""
    first, second = (tensor.detach().reshape(-1).view(torch.uint8) for tensor in (first, second))
    return first.ne(second).any()


def refusal(message: str) -> Action:
    def refuse() -> None:
        raise Unsupported(message)

    return refuse
