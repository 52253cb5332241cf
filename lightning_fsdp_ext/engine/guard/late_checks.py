"""Checks on values that are on the GPU. Reading such a value at once would stall the host until the GPU catches up.

A check is a boolean flag on the GPU, and an action that raises or warns. The flags are copied to the host in the
background, and the action of a flag that is set runs at a later `poll`. Invariant: only `poll(wait=True)` makes the
host wait for a flag. The error comes after its cause, so its message should name the user's line.

    checks.add(differ(copy, original), refusal("The copy was written."))  # in one step; queues a few kernels
    checks.poll()  # between steps; starts the copy to the host
    checks.poll()  # a step later; finds that the flag has arrived, and raises if it is set
"""

from collections import deque
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.utils.weak import WeakIdKeyDictionary

from ..compat.device import HOST, Backend
from ..compat.torch_private import version
from ..errors import Unsupported, users_line

_MAX_WAITING = 256  # flags. At this many, they are copied to the host without waiting for the next `poll`
_INTEGERS = {1: torch.uint8, 2: torch.int16, 4: torch.int32, 8: torch.int64}  # by their bytes

Action = Callable[[], object]


class _Download(NamedTuple):
    flags: Tensor  # on the host, and valid once `end` has passed
    actions: list[Action]
    end: Any  # an event


class _ReadScalar(NamedTuple):
    """A scalar on the GPU, as it was when the host read it."""

    version: int
    on_device: Tensor
    on_host: Tensor


class LateChecks:
    """The checks of one device. A flag that is on the host already is acted on at once."""

    def __init__(self, backend: Backend) -> None:
        self._backend = backend
        self._waiting: list[tuple[Tensor, Action]] = []  # flags whose copy to the host has not started
        self._downloads: deque[_Download] = deque()
        self._scalars = WeakIdKeyDictionary()  # a `_ReadScalar` for each scalar that was read since the last poll

    def add(self, flag: Tensor, action: Action) -> None:
        if flag.device == HOST:
            if flag:
                action()
            return
        self._backend.adopt(flag)
        self._waiting.append((flag, action))
        if len(self._waiting) >= _MAX_WAITING:
            self.poll()

    def poll(self, wait: bool = False) -> None:
        """Act on the flags that have reached the host. With `wait`, first wait until all of them have."""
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
        """Drop all open checks without acting on them."""
        self._waiting = []
        self._downloads.clear()

    def scalar_on_host(self, scalar: Tensor) -> Tensor:
        """A copy of the scalar on the host, which the caller must not write.

        The copy is cached until the next poll, so a loop that applies one scalar to every offloaded shard waits for
        the GPU only once.
        """
        if scalar.device == HOST or scalar.is_inference():  # An inference tensor has no version to cache by.
            return scalar.to(HOST)
        read = self._scalars.get(scalar)
        if read is None or read.version != version(scalar):
            read = _ReadScalar(version(scalar), scalar.detach().clone(), scalar.detach().to(HOST))
            self._scalars[scalar] = read
            return read.on_host
        # A write through `.data` leaves the version as it was, so a late check compares the values too.
        message = (
            f"The scalar on the GPU that {users_line()} applies to a sharded tensor was changed through its .data "
            "since an earlier use in the same step, and its old value was used. Change it without .data."
        )
        self.add(differ(scalar, read.on_device), refusal(message))
        return read.on_host

    def _start_download(self) -> None:
        if not self._waiting:
            return
        flags = [flag for flag, _ in self._waiting]
        actions = [action for _, action in self._waiting]
        with self._backend.on_engine_stream():
            on_host = self._backend.empty_on_host(len(flags), torch.bool)
            on_host.copy_(torch.stack(flags), non_blocking=True)
            self._downloads.append(_Download(on_host, actions, self._backend.mark()))
        self._waiting = []


def differ(first: Tensor, second: Tensor) -> Tensor:
    """A flag on the tensors' device: whether any bit differs. Comparing bits makes a NaN equal to itself."""
    return _bits_of(first).ne(_bits_of(second)).any()


def _bits_of(tensor: Tensor) -> Tensor:
    """As integers of the elements' size. A comparison of single bytes would write a result as large as the tensor."""
    return tensor.detach().reshape(-1).view(_INTEGERS[min(tensor.itemsize, 8)])


def refusal(message: str) -> Action:
    """The action that raises `Unsupported`."""

    def refuse() -> None:
        raise Unsupported(message)

    return refuse
