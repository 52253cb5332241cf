"""Launches collectives on one process group. Only this module and `control` move tensors between ranks.

An asynchronous collective needs its buffers kept alive, and often some work once it ends, such as adding a reduced
gradient to its shard. A `Handle` holds both. Invariant: the handles of one transport complete in the order of their
launch, whichever is waited for first. The order of launches is not checked here: `schedule` makes the ranks agree.

    gather = transport.all_gather(full, shard)
    reduce = transport.reduce_scatter(grad_shard, full_grad, accumulate)
    reduce.wait()  # completes the gather, then the reduce, and then calls accumulate()
"""

from collections import deque
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, nullcontext
from datetime import timedelta
from functools import cached_property, partial
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor
from torch.profiler import record_function

from ..compat import torch_private
from ..compat.device import backend_of
from ..guard.stalls import StallMonitor
from ..layout import ShardSpec

_BROADCAST_BUCKET_BYTES = 250 * 2**20  # as in DDP's broadcast of a module's state
_NOTHING = nullcontext()

# One step of completing a collective: a wait for the backend, or work on the result.
Finisher = Callable[[], object]
# For an all-to-all with unequal parts: the elements to receive from each rank, and the elements to send to each.
SplitSizes = tuple[list[int], list[int]]


class Link:
    """One of the engine's process groups, with point-to-point messages and errors that name their cause."""

    def __init__(self, group: dist.ProcessGroup, monitor: StallMonitor) -> None:
        self.group = group
        self.rank = group.rank()
        self.size = group.size()
        self._monitor = monitor

    def _swap(self, receives: dict[int, Tensor], sends: dict[int, Tensor]) -> list[Finisher]:
        """Launch a receive from each rank in `receives`, and a send to each rank in `sends`."""
        tag = 0
        works = [self._attempt(self.group.recv, [tensor.data], peer, tag) for peer, tensor in receives.items()]
        works += [self._attempt(self.group.send, [tensor.data], peer, tag) for peer, tensor in sends.items()]
        # Changing a group's timeout does not reach its sends and receives, so each wait is given the current one.
        return [self._waiter(work, self._monitor.timeout) for work in works]

    def _attempt(self, action: Callable[..., Any], *args: Any) -> Any:
        """Call into the backend. Its errors speak of sockets, so they are replaced by what is known of the ranks."""
        try:
            return action(*args)
        except RuntimeError as error:
            if failure := self._monitor.failures.first():
                raise RuntimeError(failure) from error
            timed_out = "timed out" in str(error).lower()
            cause = "timed out" if timed_out else "lost another rank, whose own error is the first cause"
            raise RuntimeError(f"fsdp_ext {cause}. {self._monitor.explain()}") from error

    def _waiter(self, work: Any, timeout: timedelta | None = None) -> Finisher:
        wait = partial(work.wait, timeout) if timeout else work.wait
        return partial(self._attempt, wait)


class Handle:
    """A collective in flight, which keeps its buffers alive. Nothing else may use those buffers until `wait`."""

    def __init__(self, queue: "deque[Handle]", finish: Finisher | None) -> None:
        self._queue = queue  # all pending handles of one transport, oldest first
        self._finish = finish  # None once this handle is complete

    @property
    def is_pending(self) -> bool:
        return self._finish is not None

    def wait(self) -> None:
        """Complete this collective and all earlier ones in its queue. NCCL blocks the stream, and not the host."""
        while self._finish:
            oldest = self._queue.popleft()
            finish = oldest._finish
            oldest._finish = None  # before the call, which may raise or wait for this same handle
            finish()  # type: ignore[misc]


DONE = Handle(deque(), None)


class Transport(Link):
    """The collectives of one process group, as its backend implements them.

    A method that returns a `Handle` only launches, and runs the finishers in `then` when that handle completes. The
    other methods complete before they return.
    """

    def __init__(self, group: dist.ProcessGroup, device: torch.device, monitor: StallMonitor) -> None:
        super().__init__(group, monitor)
        self.device = device
        self._backend = backend_of(device)
        self._has_used_all_to_all = False
        self._pending: deque[Handle] = deque()
        # While diagnostics measure the time spent waiting, this makes the context around each wait.
        self.timer: Callable[[], AbstractContextManager[Any]] | None = None
        # NCCL's average is faulty on a single rank.
        self._mean = dist.ReduceOp.AVG if self.size > 1 else dist.ReduceOp.SUM

    def empty(self, numel: int, dtype: torch.dtype) -> Tensor:
        """A new buffer. There is no pool of them here, so that activations can reuse their memory."""
        if torch.is_inference_mode_enabled():  # An inference tensor could not be used in a later training step.
            with torch.inference_mode(False):
                return self.empty(numel, dtype)
        return torch.empty(numel, dtype=dtype, device=self.device)

    def part(self, whole: Tensor, rank: int) -> Tensor:
        """The rank's equal share of a flat buffer, in the same memory."""
        size = whole.numel() // self.size
        return torch_private.alias(whole, (size,), (1,), rank * size)

    def all_gather(self, whole: Tensor, shard: Tensor, stream: Any = None) -> Handle:
        """Fill `whole` with every rank's shard. `shard` may be this rank's part of `whole`.

        Given a `stream`, the collective starts after the work on that stream, such as the upload of `shard`.
        """
        with self._on(stream):
            finishers = self._all_gather(whole, shard)
        return self._track(finishers)

    def reduce_scatter(self, shard: Tensor, whole: Tensor, *then: Finisher) -> Handle:
        """Fill `shard` with this rank's part of the average of `whole` over the ranks."""
        return self._track([*self._reduce_scatter(shard, whole), *then])

    def all_to_all(self, received: Tensor, sent: Tensor, *then: Finisher) -> Handle:
        """Fill `received` with this rank's part of each rank's `sent`."""
        return self._track([*self._all_to_all(received, sent), *then])

    def exchange(self, received: Tensor, sent: Tensor, sizes: SplitSizes) -> Handle:
        """An all-to-all whose parts differ in size."""
        return self._track(self._all_to_all(received, sent, sizes))

    def all_reduce_mean(self, tensor: Tensor, stream: Any = None, *then: Finisher) -> Handle:
        """Replace `tensor` by its average over the ranks. `stream` is as in `all_gather`."""
        with self._on(stream):
            finishers = self._all_reduce_mean(tensor)
        return self._track([*finishers, *then])

    def wait(self) -> None:
        """Complete all that is in flight."""
        if self._pending:
            self._pending[-1].wait()

    def all_reduce(self, tensor: Tensor, op: Any) -> None:
        """Replace a small tensor by its sum or maximum over the ranks."""
        self._monitor.issued += 1
        dist.all_reduce(tensor, op, self.group)

    def all_gather_uneven(self, local_shard: Tensor, spec: ShardSpec) -> Tensor:
        """Gather one flattened tensor from its local shards, which differ in size and may be empty."""
        whole = self.empty(spec.numel, local_shard.dtype)
        elements = _as_bytes(whole)
        elements[spec.span(self.rank)] = _as_bytes(local_shard.contiguous())
        # Broadcasts use the connections that NCCL has already. An all-to-all would connect every pair of ranks.
        finishers: list[Finisher] = []
        for holder in spec.holders():
            finishers += self._broadcast(elements[spec.span(holder)], holder)
        self._track(finishers).wait()
        return whole

    def connect(self, all_to_all: bool = False) -> None:
        """NCCL allocates GPU memory at a collective's first use. Make that happen before torch's cache takes it all."""
        if not self._backend.is_gpu or self.size == 1:
            return
        sent = self.empty(self.size, torch.float32).zero_()
        self.all_reduce(sent, dist.ReduceOp.SUM)
        if all_to_all and not self._has_used_all_to_all:
            self._has_used_all_to_all = True
            self.all_to_all(torch.empty_like(sent), sent).wait()

    def broadcast(self, tensors: Sequence[Tensor], source: int = 0) -> None:
        """Overwrite the tensors with those of one rank of the group."""
        if tensors and self.size > 1:
            # As under DDP, the write counts in no version, since an earlier forward's graph may have saved a buffer.
            uncounted = [each.data for each in tensors]
            # The backends know few of the one-byte dtypes.
            known = [each.view(torch.uint8) if each.itemsize == 1 else each for each in uncounted]
            # This allocates between its collectives, and running out of memory there would leave the others waiting.
            with self._monitor.failures.committed:
                torch_private.broadcast_coalesced(self.group, known, _BROADCAST_BUCKET_BYTES, source)

    def _all_gather(self, whole: Tensor, shard: Tensor) -> list[Finisher]:
        return [self._waiter(torch_private.all_gather(whole, shard, self.group, async_op=True))]

    def _reduce_scatter(self, shard: Tensor, whole: Tensor) -> list[Finisher]:
        return [self._waiter(torch_private.reduce_scatter(shard, whole, self._mean, self.group, async_op=True))]

    def _all_to_all(self, received: Tensor, sent: Tensor, sizes: SplitSizes | None = None) -> list[Finisher]:
        receive_sizes, send_sizes = sizes or (None, None)
        work = dist.all_to_all_single(received, sent, receive_sizes, send_sizes, self.group, async_op=True)
        return [self._waiter(work)]

    def _all_reduce_mean(self, tensor: Tensor) -> list[Finisher]:
        return [self._waiter(dist.all_reduce(tensor, self._mean, self.group, async_op=True))]

    def _broadcast(self, tensor: Tensor, source: int) -> list[Finisher]:
        return [self._waiter(dist.broadcast(tensor, group=self.group, async_op=True, group_src=source))]

    def _on(self, stream: Any) -> AbstractContextManager[Any]:
        return _NOTHING if stream is None else self._backend.streams.stream(stream)

    def _waiter(self, work: Any, timeout: timedelta | None = None) -> Finisher:
        return partial(self._timed, super()._waiter(work, timeout))

    def _timed(self, wait: Finisher) -> None:
        with self.timer() if self.timer else _NOTHING:
            wait()

    def _track(self, finishers: list[Finisher]) -> Handle:
        self._monitor.issued += 1
        handle = Handle(self._pending, partial(self._finish, finishers))
        self._pending.append(handle)
        return handle

    def _finish(self, finishers: list[Finisher]) -> None:
        """A handle completes only once. So the engine's stream must wait for it, even if a user's stream asks first."""
        with self._backend.on_engine_stream(), self._monitor.failures.committed_values:
            for finish in finishers:
                finish()


class DirectTransport(Transport):
    """For CPUs: sends straight between the callers' buffers, where gloo's own collectives copy through theirs."""

    @cached_property
    def _peers(self) -> list[int]:
        """The other ranks, starting from the next one, so that not all ranks send to the same one first."""
        return [(self.rank + step) % self.size for step in range(1, self.size)]

    def all_reduce(self, tensor: Tensor, op: Any) -> None:
        by_rank = tensor.expand(self.size, *tensor.shape).clone(memory_format=torch.contiguous_format)
        receives = {peer: by_rank[peer] for peer in self._peers}
        self._track(self._swap(receives, dict.fromkeys(self._peers, tensor))).wait()
        tensor.copy_(by_rank.sum(0) if op == dist.ReduceOp.SUM else by_rank.amax(0))

    def all_gather_uneven(self, local_shard: Tensor, spec: ShardSpec) -> Tensor:
        whole = local_shard.new_empty(spec.numel)
        holders = spec.holders()
        receives = {peer: whole[spec.span(peer)] for peer in self._peers if peer in holders}
        sends = dict.fromkeys(self._peers, local_shard) if self.rank in holders else {}
        finishers = self._swap(receives, sends)
        whole[spec.span(self.rank)] = local_shard
        self._track(finishers).wait()
        return whole

    def _all_gather(self, whole: Tensor, shard: Tensor) -> list[Finisher]:
        finishers = self._swap(self._parts(whole), dict.fromkeys(self._peers, shard))
        self.part(whole, self.rank).copy_(shard)  # torch skips this if the two are the same memory.
        return finishers

    def _reduce_scatter(self, shard: Tensor, whole: Tensor) -> list[Finisher]:
        # The first peer's contribution lands in `shard` itself, and each other peer's in a spare buffer.
        spares = [self.empty(shard.numel(), shard.dtype) for _ in self._peers[1:]]
        receives = dict(zip(self._peers, [shard, *spares], strict=False))
        finishers = self._swap(receives, self._parts(whole))
        return [*finishers, partial(self._average, shard, whole, spares)]

    def _all_to_all(self, received: Tensor, sent: Tensor, sizes: SplitSizes | None = None) -> list[Finisher]:
        equal_size = len(sent) // self.size
        receive_sizes, send_sizes = sizes or (equal_size, equal_size)
        incoming = received.split(receive_sizes)
        outgoing = sent.split(send_sizes)
        receives = {peer: incoming[peer] for peer in self._peers if len(incoming[peer])}
        sends = {peer: outgoing[peer] for peer in self._peers if len(outgoing[peer])}
        finishers = self._swap(receives, sends)
        incoming[self.rank].copy_(outgoing[self.rank])
        return finishers

    def _parts(self, whole: Tensor) -> dict[int, Tensor]:
        return {peer: self.part(whole, peer) for peer in self._peers}

    def _average(self, shard: Tensor, whole: Tensor, spares: list[Tensor]) -> None:
        own = self.part(whole, self.rank)
        if not self._peers:
            shard.copy_(own)
            return
        shard.mul_(1 / self.size)  # Scale before adding, because the sum could overflow in half precision.
        for part in (own, *spares):
            shard.add_(part, alpha=1 / self.size)


def _as_bytes(flat: Tensor) -> Tensor:
    """A view with one row of bytes for each element. The backends do not know every dtype, but all know bytes."""
    return flat.view(torch.uint8).view(-1, flat.itemsize)


def choose(group: dist.ProcessGroup, device: torch.device, monitor: StallMonitor) -> Transport:
    """The fastest transport for the group. gloo cannot send CUDA tensors directly."""
    is_gloo_on_cpu = device.type == "cpu" and "gloo" in dist.get_backend(group)
    transport_class = DirectTransport if is_gloo_on_cpu else Transport
    return transport_class(group, device, monitor)


def named(action: str, unit: str) -> AbstractContextManager[Any]:
    """A range in the profiler's trace, if the profiler is on."""
    return record_function(f"fsdp_ext: {action} {unit}") if torch_private.is_profiling() else _NOTHING
