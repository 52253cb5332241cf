"""NCCL's rules for the simulated GPU.

At launch, each rank sends its inputs to all ranks. When it has to have the result, it computes that from what they all
sent. Until then the output holds NaN, and to the race detector the collective runs on the communicator's own stream.
"""

import functools
import threading
import time
import types
from collections import Counter, deque
from contextlib import contextmanager
from datetime import timedelta

import torch
import torch.distributed as dist
from torch.distributed import device_mesh, distributed_c10d

from .bindings import native
from .mail import Mail

DEFAULT_TIMEOUT = timedelta(minutes=10)
MAX_PENDING = 128  # a launch beyond these waits for the oldest, as it does when CUDA's queue is full
POLL_SECONDS = 0.05  # between a blocked rank's looks for an abort
INTEGERS = {torch.bool, torch.int8, torch.uint8, torch.int32, torch.int64}
FLOATS = {torch.float8_e4m3fn, torch.float8_e5m2, torch.float16, torch.bfloat16, torch.float32, torch.float64}
REDUCTIONS = {
    int(dist.ReduceOp.SUM): torch.add,
    int(dist.ReduceOp.AVG): torch.add,
    int(dist.ReduceOp.PRODUCT): torch.mul,
    int(dist.ReduceOp.MIN): torch.minimum,
    int(dist.ReduceOp.MAX): torch.maximum,
}

communicators = []  # those that have not been shut down
traffic = Counter()
_backends = []  # without a reference to the Python object, torch would hand out its C++ base class


@contextmanager
def _unseen():
    """No mode that the test has switched on sees the work on the host, or changes it."""
    with (
        torch._C._DisableTorchDispatch(),
        torch._C.DisableTorchFunction(),
        torch.inference_mode(False),
        torch.no_grad(),
        torch._C._DisableAutocast(),
    ):
        yield


def _bytes_of(tensor):
    """A CPU tensor over the memory of a dense one on the GPU."""
    if not tensor.numel():
        return torch.empty(0, dtype=torch.uint8)
    return native.as_host(tensor).as_strided((tensor.numel(),), (1,)).view(torch.uint8)


def _reduced(parts, dtype, op):
    """Like NCCL, it divides floating-point numbers before it sums them, and rounds each partial sum to the dtype."""
    if not len(parts[0]):
        return parts[0]
    values = [part.clone().view(dtype) for part in parts]  # the clone is aligned for the dtype
    averages = op == int(dist.ReduceOp.AVG)
    if averages and dtype in FLOATS:
        values = [value * (1 / len(parts)) for value in values]
    result = functools.reduce(REDUCTIONS[op], values)
    if averages and dtype in INTEGERS:
        result = result.div(len(parts), rounding_mode="trunc")
    return result.view(torch.uint8)


class Collective:
    """One call on one rank. The method that `kind` names returns the bytes of each output."""

    def __init__(self, kind, outputs, inputs, arguments, rank, size):
        self.kind = kind
        self.outputs = outputs
        self.inputs = inputs
        self.arguments = arguments
        self.rank = rank
        self.size = size
        self.messages = []  # one from each of `senders` that has been heard
        self.senders = range(size)
        self.receivers = range(size)
        if kind == "send":
            self.senders = []
            self.receivers = arguments
        if kind == "recv":
            self.senders = arguments
            self.receivers = []
        is_root = kind in ("broadcast", "reduce") and arguments[-1] == rank
        if (kind == "broadcast" and is_root) or (kind == "reduce" and not is_root):
            self.outputs = []
        self._validate()
        self.header = self._header()

    def _validate(self):
        for tensor in (*self.outputs, *self.inputs):
            if not tensor.is_cuda:
                raise ValueError(f"NCCL takes CUDA tensors, not one on {tensor.device}")
            if tensor.dtype not in INTEGERS | FLOATS:
                raise TypeError(f"NCCL does not know {tensor.dtype}")
            has_gaps = not torch.ops.aten.is_non_overlapping_and_dense(tensor)
            if has_gaps or (self.kind == "all_to_all" and not tensor.is_contiguous()):
                raise ValueError(f"Tensors must be contiguous, and this one has strides {tensor.stride()}")
        if self.kind == "all_gather":
            self._validate_parts(wholes=self.outputs, parts=self.inputs)
        if self.kind == "reduce_scatter":
            self._validate_parts(wholes=self.inputs, parts=self.outputs)

    def _validate_parts(self, wholes, parts):
        for whole, part in zip(wholes, parts, strict=True):
            if whole.dtype != part.dtype:
                raise TypeError("output tensor must have the same type as input tensor")
            if whole.numel() != self.size * part.numel():
                raise ValueError(f"{whole.numel()} elements are not {self.size} parts of {part.numel()}")

    def _header(self):
        """Ranks must agree on "call". Where they do not, NCCL hangs or corrupts memory."""
        if self.kind == "all_to_all":
            _, sent_rows = self.arguments
            return {"call": self.kind, "parts": self._part_bytes(self.inputs[0], sent_rows)}
        if self.kind in ("send", "recv"):
            (tensor,) = self.inputs or self.outputs
            return {"call": f"a send of {tensor.nbytes} bytes"}
        compared = self.outputs if self.kind == "scatter" else self.inputs
        sizes = [(tensor.numel(), tensor.dtype) for tensor in compared]
        return {"call": f"{self.kind} of {sizes} with {self.arguments}"}

    def _part_bytes(self, tensor, rows):
        if not rows:
            return [tensor.nbytes // self.size] * self.size
        row_bytes = tensor.nbytes // max(len(tensor), 1)
        return [count * row_bytes for count in rows]

    def poison(self):
        """An output that holds an input is spared, since reading that input in flight is allowed."""
        sources = {tensor.untyped_storage().data_ptr() for tensor in self.inputs}
        for output in self.outputs:
            if output.untyped_storage().data_ptr() not in sources:
                _bytes_of(output).fill_(255)

    def deliver(self):
        for sender, message in zip(self.senders, self.messages, strict=True):
            self._compare(sender, message.header["call"], self.header["call"])
        if self.outputs:
            results = getattr(self, self.kind)(*self.arguments)
            for output, result in zip(self.outputs, results, strict=True):
                _bytes_of(output).copy_(result)

    def _compare(self, sender, theirs, ours):
        if theirs != ours:
            raise dist.DistBackendError(
                f"Ranks launched unlike collectives. Rank {self.rank}: {ours}. Rank {sender}: {theirs}."
            )

    def _by_input(self):
        """For each input, its bytes on every rank."""
        sizes = [tensor.nbytes for tensor in self.inputs]
        return zip(*(message.payload.split(sizes) for message in self.messages), strict=True)

    def all_reduce(self, op):
        for tensor, parts in zip(self.inputs, self._by_input(), strict=True):
            yield _reduced(parts, tensor.dtype, op)

    def reduce(self, op, root):
        return self.all_reduce(op)

    def reduce_scatter(self, op):
        for tensor, wholes in zip(self.inputs, self._by_input(), strict=True):
            parts = [whole.tensor_split(self.size)[self.rank] for whole in wholes]
            yield _reduced(parts, tensor.dtype, op)

    def all_gather(self):
        return [torch.cat(parts) for parts in self._by_input()]

    def all_gather_list(self):
        return [message.payload for message in self.messages]

    def broadcast(self, root):
        return [self.messages[root].payload]

    def scatter(self, root):
        return [self.messages[root].payload.tensor_split(self.size)[self.rank]]

    def all_to_all(self, received_rows, sent_rows):
        parts = [message.payload.split(message.header["parts"])[self.rank] for message in self.messages]
        for sender, expected in enumerate(self._part_bytes(self.outputs[0], received_rows)):
            self._compare(sender, f"a part of {len(parts[sender])} bytes", f"a part of {expected} bytes")
        return [torch.cat(parts)]

    def recv(self, peer):
        return [self.messages[0].payload]


class Work:
    """native.cpp wraps it in a torch.distributed.Work."""

    def __init__(self, communicator, collective, stream):
        self.collective = collective  # until its result has been delivered
        self.deadline = time.monotonic() + communicator.timeout.total_seconds()
        self._communicator = communicator
        self._stream = stream
        self._end = stream.record_event()
        self._tensors = [*collective.outputs, *collective.inputs]  # torch keeps them from the allocator until wait()

    def wait(self, blocks_host=False):
        self._communicator.finish(self)
        if blocks_host:
            self._end.synchronize()
        else:
            self._end.wait()
        self._tensors = []

    def for_future(self):
        """The stream on which the future completes."""
        self._communicator.finish(self)
        for tensor in self._tensors:
            tensor.record_stream(self._stream)
        return self._stream

    def is_completed(self):
        self._communicator.finish(self, blocking=False)
        return self.collective is None and self._end.query()


class Communicator:
    def __init__(self, store, rank, size, timeout):
        self.timeout = timeout
        self._rank = rank
        self._size = size
        self._mail = Mail(store, rank, size)
        self._streams = {}  # by device
        self._pending = deque()
        self._is_aborted = False
        self._finishing = threading.RLock()
        communicators.append(self)

    def set_timeout(self, timeout):
        self.timeout = timeout

    def abort(self):
        """Collectives that are stuck return, with whatever is in their outputs. Any thread may call it."""
        self._is_aborted = True

    def shutdown(self):
        self.finish()
        self._mail.close()
        if self in communicators:
            communicators.remove(self)

    def launch(self, kind, outputs, inputs, is_async, *arguments):
        if self._is_aborted:
            raise dist.DistBackendError("NCCL communicator was aborted")
        if len(self._pending) >= MAX_PENDING:
            self.finish(self._pending[0])
        with _unseen():
            collective = Collective(kind, outputs, inputs, arguments, self._rank, self._size)
            traffic[kind] += 1
            traffic[f"{kind}_bytes"] += sum(tensor.nbytes for tensor in inputs)
            stream = self._enqueue(collective, is_async)
            self._mail.send(collective.receivers, collective.header, map(_bytes_of, inputs))
            collective.poison()
        work = Work(self, collective, stream)
        self._pending.append(work)
        if kind == "barrier" or not is_async:
            work.wait(blocks_host=kind == "barrier")
        return work

    def _enqueue(self, collective, is_async):
        """Tell the race detector of it. It follows the current stream's work, and the communicator's earlier calls."""
        tensors = [*collective.outputs, *collective.inputs]
        current = torch.cuda.current_stream(tensors[0].device if tensors else None)
        if current.device not in self._streams:
            self._streams[current.device] = torch.cuda.Stream(current.device)
        own = self._streams[current.device]
        stream = own if is_async else current
        own.wait_stream(current)
        stream.wait_stream(own)
        native.use(collective.outputs, collective.inputs, stream, collective.kind)
        own.wait_stream(stream)
        return stream

    def finish(self, last=None, blocking=True):
        """Deliver the results up to that of `last`, or all. The host has to wait, since later kernels run at once."""
        if not self._finishing.acquire(blocking):
            return
        try:
            with _unseen():
                self._deliver(last, blocking)
        finally:
            self._finishing.release()

    def _deliver(self, last, blocking):
        while self._pending and (last is None or last.collective):
            work = self._pending[0]
            has_arrived = self._receive(work, blocking)
            if not (has_arrived or self._is_aborted):
                return
            collective = work.collective
            try:
                if has_arrived:
                    collective.deliver()
            finally:
                self._pending.popleft()
                work.collective = None

    def _receive(self, work, blocking):
        """Whether all peers have joined. Without one of them, NCCL waits until it is aborted or timed out."""
        collective = work.collective
        for sender in collective.senders[len(collective.messages) :]:
            message = self._mail.receive(sender, 0)
            while message is None:
                if self._is_aborted or not blocking:
                    return False
                if time.monotonic() > work.deadline:
                    self.abort()
                    raise dist.DistBackendError(f"Watchdog caught collective operation timeout: {collective.kind}")
                message = self._mail.receive(sender, POLL_SECONDS)
            collective.messages.append(message)
        return True


class ProcessGroupNCCL(native.Nccl):
    class Options(types.SimpleNamespace):
        _timeout = DEFAULT_TIMEOUT
        is_high_priority_stream = False

    def __init__(self, store, rank, size, options):
        self.options = options
        self._communicator = Communicator(store, rank, size, options._timeout)
        super().__init__(rank, size, self._communicator)
        _backends.append(self)

    def _set_default_timeout(self, timeout):
        self._communicator.set_timeout(timeout)

    def _group_start(self):
        """torch aborts all groups between this and `_group_end`, so that no abort waits for another. None does here."""

    def _group_end(self):
        pass


def _split_group(parent_pg=None, split_ranks=None, timeout=None, **others):
    """The simulated communicators cannot split, so this makes new ones."""
    return dist.new_subgroups_by_enumeration(split_ranks, timeout)[0]


def install():
    dist.ProcessGroupNCCL = ProcessGroupNCCL
    distributed_c10d.ProcessGroupNCCL = ProcessGroupNCCL
    distributed_c10d._NCCL_AVAILABLE = True
    distributed_c10d.default_pg_nccl_timeout = DEFAULT_TIMEOUT
    device_mesh.split_group = _split_group
    torch._C._nccl_version = lambda: 2 << 32 | 28 << 16  # 2.28.0
    torch._C._nccl_version_suffix = lambda: b""
