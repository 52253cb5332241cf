"""All that the package knows about kinds of device. No other module names CUDA.

`backend_of(device)` gives the backend of a CPU or of a GPU, and raises for any other device.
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

HOST = torch.device("cpu")
_NO_SWITCH = nullcontext()


class Usage(NamedTuple):
    """The bytes that this process's tensors take on a GPU."""

    current: int
    peak: int


class Backend(ABC):
    """The engine queues all its work on one stream, the device's default stream, and allocates its buffers there.

    The user's code may run on any stream. `on_engine_stream` and `share` connect the two.
    """

    is_gpu: bool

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
        """Start `usage().peak` again."""

    def empty_cache(self) -> None:  # noqa: B027
        """Give the allocator's unused memory back. It waits for all kernels, also for a stuck collective."""

    def empty_on_host(self, numel: int, dtype: torch.dtype) -> Tensor:
        """Host memory that this device can copy to and from without blocking the host."""
        with torch.inference_mode(False):
            return torch.empty(numel, dtype=dtype, device=HOST, pin_memory=self.is_gpu)

    # Streams.

    def on_engine_stream(self) -> AbstractContextManager[None]:
        """Work in this context follows all that the current stream has queued, and that stream then waits for it."""
        return _NO_SWITCH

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
        """An event at the present end of the current stream."""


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
        torch.cuda.init()  # or there would be no generators yet
        self._engine_stream = torch.cuda.default_stream(device)

    @property
    def generator(self) -> torch.Generator:
        return torch.cuda.default_generators[self.device.index]

    def capacity(self) -> int:
        # Other processes and NCCL take their share outside torch's allocator, at any time.
        free, total = torch.cuda.mem_get_info(self.device)
        allowed = int(total * torch.cuda.get_per_process_memory_fraction(self.device))
        return min(allowed, free + torch.cuda.memory_reserved(self.device))

    def free_bytes(self) -> int:
        return self.capacity() - self.usage().current

    def usage(self) -> Usage:
        allocated = torch.cuda.memory_stats_as_nested_dict(self.device)["allocated_bytes"]["all"]
        return Usage(allocated["current"], allocated["peak"])

    def reset_peak(self) -> None:
        torch.cuda.reset_peak_memory_stats(self.device)

    def empty_cache(self) -> None:
        torch.cuda.empty_cache()

    def on_engine_stream(self) -> AbstractContextManager[None]:
        side_stream = self._side_stream()
        return _NO_SWITCH if side_stream is None else self._switched_from(side_stream)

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
        """The current stream, unless it is the engine's. Each use of a weight asks, so the common answer is quick."""
        if torch.accelerator.current_stream(self.device.index).stream_id == self._engine_stream.stream_id:
            return None
        return torch.cuda.current_stream(self.device)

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


def check_supported(device: torch.device) -> None:
    """It does not touch the device, so a process may still fork afterwards."""
    if device.type not in _BACKENDS:
        raise ValueError(f"fsdp_ext does not support the device {device.type!r}. Use accelerator='cuda' or 'cpu'.")


@cache
def backend_of(device: torch.device) -> Backend:
    check_supported(device)
    return _BACKENDS[device.type](device)


def is_out_of_memory(error: BaseException) -> bool:
    # torch's host allocator has no class of error of its own.
    is_of_host = isinstance(error, RuntimeError) and "DefaultCPUAllocator" in str(error)
    return is_of_host or isinstance(error, (torch.OutOfMemoryError, MemoryError))
