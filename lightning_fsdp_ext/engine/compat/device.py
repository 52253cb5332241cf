"""All that the package knows about kinds of device. No other module names CUDA.

`backend_of(device)` gives the backend of a CPU or of a GPU, and raises for any other device.

The engine queues all its work on one stream, the device's default stream, and allocates its buffers there. The user's
code may run on any stream, so a tensor that passes between the two needs a wait, and must not be reused while the other
stream still reads it. For example, a forward under `torch.cuda.stream(side)` gets its gathered weights through `share`.
That makes `side` wait for the gather, and keeps the allocator from reusing the buffer until `side` is done with it.
"""

import time
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from functools import cache
from typing import Any, NamedTuple

import psutil
import torch
from torch import Tensor

from .torch_private import raw_stream_getter

HOST = torch.device("cpu")
_NO_SWITCH = nullcontext()


class Usage(NamedTuple):
    """The bytes that this process's tensors take on a GPU."""

    current: int
    peak: int
    fragmented: int = 0  # free, but in segments that the allocator cannot give back


class Backend(ABC):
    """One device's generator, memory and streams. The default methods suit a device that has no streams."""

    is_gpu: bool
    counts_memory = False  # whether it has `usage()`

    def __init__(self, device: torch.device) -> None:
        self.device = device
        self.streams = torch.get_device_module(device)

    # Random numbers.

    @property
    @abstractmethod
    def generator(self) -> torch.Generator:
        """The generator from which operators on this device draw by default."""

    @contextmanager
    def forked_random_state(self, seed: int) -> Iterator[None]:
        """Seed this device's generator, and put its state back afterwards."""
        state = self.generator.get_state()
        self.generator.manual_seed(seed)
        try:
            yield
        finally:
            self.generator.set_state(state)

    # Memory.

    @abstractmethod
    def capacity(self) -> int:
        """The bytes that this process's tensors could take in all."""

    @abstractmethod
    def free_bytes(self) -> int:
        """The bytes that could be allocated now."""

    def usage(self) -> Usage:
        raise NotImplementedError(f"torch does not count the memory of tensors on {self.device}.")

    def reset_peak(self) -> None:  # noqa: B027
        """Reset `usage().peak` to the current usage."""

    def empty_cache(self) -> None:  # noqa: B027
        """Release the allocator's unused memory. This waits for all kernels, even for a stuck collective."""

    def empty_on_host(self, numel: int, dtype: torch.dtype) -> Tensor:
        """Host memory that this device can copy to and from without blocking the host."""
        with torch.inference_mode(False):
            return torch.empty(numel, dtype=dtype, device=HOST, pin_memory=self.is_gpu)

    # Streams.

    def on_engine_stream(self) -> AbstractContextManager[None]:
        """Switch to the engine's stream, which first waits for the current one. On leaving, the current one waits."""
        return _NO_SWITCH

    def is_on_side_stream(self) -> bool:
        """If not, `share` and `adopt` have nothing to do."""
        return False

    def share(self, buffer: Tensor) -> None:  # noqa: B027
        """Let the current stream use a buffer that the engine has filled, and may free at any time."""

    def adopt(self, tensor: Tensor) -> None:  # noqa: B027
        """Let the engine use a tensor that the current stream has made."""

    def is_busy(self) -> bool:
        """Whether the engine's stream has unfinished work."""
        return False

    def synchronize(self) -> None:  # noqa: B027
        """Block the host until all streams are idle."""

    @abstractmethod
    def mark(self, timing: bool = False) -> Any:
        """An event that completes after all the work that the current stream has queued so far."""


class Cpu(Backend):
    is_gpu = False

    @property
    def generator(self) -> torch.Generator:
        return torch.default_generator

    def capacity(self) -> int:
        return int(psutil.virtual_memory().total)

    def free_bytes(self) -> int:
        return int(psutil.virtual_memory().available)

    def mark(self, timing: bool = False) -> Any:
        return _HostEvent()


class Cuda(Backend):
    is_gpu = True

    def __init__(self, device: torch.device) -> None:
        super().__init__(device)
        torch.cuda.init()  # creates the default generators
        self.counts_memory = torch.cuda.get_allocator_backend() != "pluggable"
        self._engine_stream = torch.cuda.default_stream(device)
        self._current_raw_stream = raw_stream_getter(self._engine_stream.device_index)
        with torch.cuda.stream(self._engine_stream):
            self._raw_engine_stream = self._current_raw_stream()

    @property
    def generator(self) -> torch.Generator:
        return torch.cuda.default_generators[self.device.index]

    def capacity(self) -> int:
        # Other processes and NCCL can allocate at any time outside torch's allocator, so this is measured anew.
        free, total = torch.cuda.mem_get_info(self.device)
        allowed = int(total * torch.cuda.get_per_process_memory_fraction(self.device))
        obtainable = free + torch.cuda.memory_reserved(self.device)
        return min(allowed, obtainable)

    def free_bytes(self) -> int:
        return self.capacity() - self.usage().current

    def usage(self) -> Usage:
        stats = torch.cuda.memory_stats_as_nested_dict(self.device)
        allocated = stats["allocated_bytes"]["all"]
        split = stats.get("inactive_split_bytes")  # Not every allocator reports it.
        return Usage(allocated["current"], allocated["peak"], split["all"]["current"] if split else 0)

    def reset_peak(self) -> None:
        torch.cuda.reset_peak_memory_stats(self.device)

    def empty_cache(self) -> None:
        torch.cuda.empty_cache()

    def on_engine_stream(self) -> AbstractContextManager[None]:
        if self._current_raw_stream() == self._raw_engine_stream:
            return _NO_SWITCH
        return self._switched_from(torch.cuda.current_stream(self.device))

    def is_on_side_stream(self) -> bool:
        return self._current_raw_stream() != self._raw_engine_stream

    def share(self, buffer: Tensor) -> None:
        side_stream = self._side_stream()
        if side_stream is not None and buffer.device == self.device:
            side_stream.wait_stream(self._engine_stream)
            buffer.record_stream(side_stream)

    def adopt(self, tensor: Tensor) -> None:
        side_stream = self._side_stream()
        if side_stream is not None and tensor.device == self.device and tensor.layout is torch.strided:
            self._engine_stream.wait_stream(side_stream)
            tensor.record_stream(self._engine_stream)

    def is_busy(self) -> bool:
        return not self._engine_stream.query()

    def synchronize(self) -> None:
        torch.cuda.synchronize(self.device)

    def mark(self, timing: bool = False) -> Any:
        event = torch.cuda.Event(enable_timing=timing)
        event.record(torch.cuda.current_stream(self.device))
        return event

    def _side_stream(self) -> Any:
        """The current stream, or None if it is the engine's."""
        return torch.cuda.current_stream(self.device) if self.is_on_side_stream() else None

    @contextmanager
    def _switched_from(self, side_stream: Any) -> Iterator[None]:
        self._engine_stream.wait_stream(side_stream)
        try:
            with torch.cuda.stream(self._engine_stream):
                yield
        finally:
            side_stream.wait_stream(self._engine_stream)


class _HostEvent:
    """A CPU runs each operator at once, so its events are complete when they are made."""

    def __init__(self) -> None:
        self.time = time.perf_counter()

    def query(self) -> bool:
        return True

    def synchronize(self) -> None:
        pass

    def elapsed_time(self, end: "_HostEvent") -> float:
        return end.time - self.time


_BACKENDS: dict[str, Callable[[torch.device], Backend]] = {"cpu": Cpu, "cuda": Cuda}


def has_gpu() -> bool:
    return torch.cuda.is_available()


def can_fork() -> bool:
    """Whether a forked process could still use a GPU."""
    return not torch.cuda.is_initialized()


def check_supported(device: torch.device) -> None:
    """Raise for a device that has no backend. This does not initialise the device, so the process can still fork."""
    if device.type not in _BACKENDS:
        raise ValueError(f"fsdp_ext does not support the device {device.type!r}. Use accelerator='cuda' or 'cpu'.")


@cache
def backend_of(device: torch.device) -> Backend:
    check_supported(device)
    return _BACKENDS[device.type](device)


def is_out_of_memory(error: BaseException) -> bool:
    # torch's host allocator raises a plain RuntimeError.
    is_host_error = isinstance(error, RuntimeError) and "DefaultCPUAllocator" in str(error)
    return is_host_error or isinstance(error, (torch.OutOfMemoryError, MemoryError))
