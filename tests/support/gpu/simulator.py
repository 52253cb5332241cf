"""Gives torch.cuda what it lacks in the CPU build. Importing this module installs the simulated GPUs for good."""

import functools
import os
import sys
import time
import traceback
import types
from contextlib import contextmanager

import torch

from . import RACES, build, kernels, nccl
from .bindings import native

COUNT = int(os.environ.get("SIMULATED_GPUS", 4))
TOTAL_BYTES = int(float(os.environ.get("SIMULATED_GPU_BYTES", 80 * 2**30)))
CUDA = 1  # c10's number for the type of device
_printed = set()
_expecting = []  # a list of races for each open `expected_races`
_fractions = {}
_foreign_bytes = 0


def report(race):
    """native.cpp calls this for each race."""
    hidden = os.path.dirname(torch.__file__), str(build.HERE)
    frames = [frame for frame in reversed(traceback.extract_stack()) if not frame.filename.startswith(hidden)]
    places = [f"{os.path.basename(frame.filename)}:{frame.lineno}" for frame in frames[:5]]
    text = f"{race}, at {' < '.join(places)}"
    if _expecting:
        _expecting[-1].append(text)
        return
    if text not in _printed:
        _printed.add(text)
        print(f"RACE: {text}", file=sys.stderr, flush=True)
    if path := os.environ.get(RACES):
        with open(path, "a", encoding="utf-8") as file:
            print(text, file=file)


@contextmanager
def expected_races():
    _expecting.append([])
    try:
        yield _expecting[-1]
    finally:
        _expecting.pop()


def finish_collectives():
    """Block until the peers have joined every collective that was launched, or its communicator is aborted."""
    for communicator in list(nccl.communicators):
        communicator.finish()


def _route_operators():
    """Give CUDA each operator that the CPU has a kernel for."""
    has_kernel = torch._C._dispatch_has_kernel_for_dispatch_key
    written_by_hand = {"empty.memory_format", "empty_strided", "set_", "record_stream", "histc"}
    # These choose a kernel by the device of their arguments, so the choice has to be made on the CPU's side.
    choosing = {"convolution", "convolution_backward", "_convolution", "native_group_norm"}
    choosing.add("native_group_norm_backward")
    computing = []
    views = []
    for qualified in torch._C._dispatch_get_all_op_names():
        namespace, _, name = qualified.partition("::")
        if namespace != "aten" or name in written_by_hand or has_kernel(qualified, "CUDA"):
            continue
        if not has_kernel(qualified, "CPU") and name not in choosing:
            continue
        base, _, overload = name.partition(".")
        results = torch._C._get_schema(f"aten::{base}", overload).returns
        is_view = any(result.alias_info and not result.alias_info.is_write for result in results)
        if is_view or base in ("set_", "resize_", "is_set_to"):
            views.append(name)
        else:
            computing.append(name)
    native.install(sys.modules[__name__], COUNT, computing, views)


class Event(torch.Event):
    def __new__(cls, enable_timing=False, blocking=False, interprocess=False, external=False):
        return super().__new__(cls, device="cuda", enable_timing=enable_timing)

    def record(self, stream=None):
        super().record(stream or torch.cuda.current_stream())
        self.time = time.perf_counter()

    def elapsed_time(self, end):
        return 1e3 * (end.time - self.time)

    def wait(self, stream=None):
        super().wait(stream or torch.cuda.current_stream())


class Stream(torch.Stream):
    def __new__(cls, device=None, priority=0, **existing):
        if existing:
            return super().__new__(cls, **existing)
        index = torch.cuda._get_device_index(device, optional=True)
        return super().__new__(cls, torch.device("cuda", index), priority=priority)

    @property
    def cuda_stream(self):
        return self.stream_id

    def record_event(self, event=None):
        if event is None:
            event = Event()
        event.record(self)
        return event

    def wait_event(self, event):
        event.wait(self)

    def wait_stream(self, stream):
        stream.record_event().wait(self)


class Runtime:
    """What torch.cuda.cudart() returns."""

    cudaError = types.SimpleNamespace(success=0)

    def cudaMemGetInfo(self, index):
        return TOTAL_BYTES - _foreign_bytes - native.live_bytes(index), TOTAL_BYTES

    def cudaHostRegister(self, address, size, flags):
        native.pin(address, size)
        return self.cudaError.success

    def cudaHostUnregister(self, address):
        native.unpin(address)
        return self.cudaError.success


def _nothing(*args, **kwargs):
    return None


def _exchange_device(index):
    if index < 0:
        return -1
    old = native.get_device()
    native.set_device(index)
    return old


def _memory_stats(index):
    """There is no cache, so all that is reserved is in use."""
    sizes = {"all": {"current": native.live_bytes(index), "peak": native.peak_bytes(index), "allocated": 0, "freed": 0}}
    kinds = "allocated_bytes", "reserved_bytes", "active_bytes", "requested_bytes"
    return {**dict.fromkeys(kinds, sizes), "num_alloc_retries": 0, "num_ooms": 0}


def _set_memory_fraction(fraction, index):
    _fractions[index] = fraction
    _limit_memory(index)


def set_foreign_bytes(size):
    global _foreign_bytes
    _foreign_bytes = size
    _limit_memory(native.get_device())


def _limit_memory(index):
    allowed = int(_fractions.get(index, 1.0) * TOTAL_BYTES)
    native.set_capacity(min(allowed, TOTAL_BYTES - _foreign_bytes))


def _properties(index):
    """Those of an H100."""
    return types.SimpleNamespace(
        name="Simulated GPU",
        major=9,
        minor=0,
        total_memory=TOTAL_BYTES,
        multi_processor_count=132,
        uuid=f"simulated{index}",
        gcnArchName="",
        memory_clock_rate=2619000,
        memory_bus_width=5120,
    )


def _forbid_cuda_after_a_fork():
    if torch.cuda._initialized:
        torch.cuda._initialized = False
        torch.cuda._is_in_bad_fork = lambda: True


def _patch_bindings():
    functions = {
        "getDeviceCount": lambda: COUNT,
        "getDevice": native.get_device,
        "setDevice": native.set_device,
        "getCurrentStream": lambda index: (native.stream_id(index), index, CUDA),
        "getDefaultStream": lambda index: (0, index, CUDA),
        "setStream": lambda stream_id, device_index, device_type: native.set_stream(device_index, stream_id),
        "getCurrentRawStream": native.stream_id,
        "synchronize": native.synchronize,
        "emptyCache": finish_collectives,  # cudaFree waits for every kernel, and so for one whose peers never come
        "memoryStats": _memory_stats,
        "resetPeakMemoryStats": native.reset_peak,
        "setMemoryFraction": _set_memory_fraction,
        "getMemoryFraction": lambda index: _fractions.get(index, 1.0),
        "set_sync_debug_mode": native.set_sync_mode,
        "get_sync_debug_mode": native.sync_mode,
        "getAllocatorBackend": lambda: "native",
        "getArchFlags": lambda: "sm_90",
        "getCompiledVersion": lambda: 13000,
    }
    for name in ("init", "clearCublasWorkspaces", "resetAccumulatedMemoryStats", "ipc_collect", "sleep"):
        functions[name] = _nothing
    for name, function in functions.items():
        setattr(torch._C, f"_cuda_{name}", function)
    torch._C._has_cuda = True
    # torch.compile imports these two.
    torch._C._cuda_CUDAAllocator_AllocatorState = object
    torch._C._set_cached_tensors_enabled = _nothing


def _patch_cuda():
    cuda = torch.cuda
    cuda._cudart = Runtime()
    cuda._device_count_nvml = lambda: -1
    cuda._exchange_device = _exchange_device
    cuda._maybe_exchange_device = lambda index: _exchange_device(index)  # dynamo refuses one function under two names
    cuda._get_device_properties = _properties
    cuda._queued_calls.clear()
    cuda.graphs._cuda_isCurrentStreamCapturing = lambda: False
    cuda.default_generators = tuple(map(native.default_generator, range(COUNT)))
    cuda.Stream = cuda.streams.Stream = Stream
    cuda.Event = cuda.streams.Event = Event
    for name in ("range_push", "range_pop", "mark"):
        setattr(cuda.nvtx, name, _nothing)
    torch.backends.cudnn.enabled = False
    os.register_at_fork(after_in_child=_forbid_cuda_after_a_fork)
    native.set_capacity(TOTAL_BYTES)


def _patch_storages():
    """torch's CPU build refuses to make or resize a CUDA storage."""
    base = torch._C.StorageBase

    def new(cls, *args, **kwargs):
        device = kwargs.get("device")
        if device is None or torch.device(device).type != "cuda":
            return base.__new__(cls, *args, **kwargs)
        with torch._C._DisableTorchDispatch():
            return torch.empty(args[0] if args else 0, dtype=torch.uint8, device=device).untyped_storage()

    def resize(storage, size):
        if storage.device.type != "cuda":
            return base.resize_(storage, size)
        with torch._C._DisableTorchDispatch():
            native.resize(torch.empty(0, dtype=torch.uint8, device=storage.device).set_(storage), size)
        return storage

    torch.UntypedStorage.__new__ = staticmethod(new)
    torch.UntypedStorage.resize_ = resize


def _build_ddp_on_the_default_stream():
    """Lightning builds DDP on a side stream and never waits for it. That race is the oracle's, and would hide ours."""
    initialise = torch.nn.parallel.DistributedDataParallel.__init__

    @functools.wraps(initialise)
    def on_default_stream(*args, **kwargs):
        with torch.cuda.stream(torch.cuda.default_stream()):
            initialise(*args, **kwargs)

    torch.nn.parallel.DistributedDataParallel.__init__ = on_default_stream


_route_operators()
_patch_bindings()
_patch_cuda()
_patch_storages()
_build_ddp_on_the_default_stream()
kernels.install()
nccl.install()
