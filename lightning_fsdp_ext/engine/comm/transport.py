"""Launches the collectives. No other module but `control` moves bytes between ranks."""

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

_BUCKET_BYTES = 250 * 2**20

Finisher = Callable[[], object]


class Link:
    """One of the engine's process groups."""

    def __init__(self, group: dist.ProcessGroup, monitor: StallMonitor) -> None:
        self.group = group
        self.rank = group.rank()
        self.size = group.size()
        self._monitor = monitor

    def _swap(self, receives: dict[int, Tensor], sends: dict[int, Tensor]) -> list[Finisher]:
        works = [self._attempt(self.group.recv, [tensor.data], peer, 0) for peer, tensor in receives.items()]
        works += [self._attempt(self.group.send, [tensor.data], peer, 0) for peer, tensor in sends.items()]
        # A group keeps the time-out that it was made with for these.
        return [self._waiter(work, *filter(None, [self._monitor.timeout])) for work in works]

    def _attempt(self, action: Callable[..., Any], *args: Any) -> Any:
        try:
            return action(*args)
        except RuntimeError as error:
            if failure := self._monitor.failures.first():
                raise RuntimeError(failure) from error
            cause = "timed out" if "imed out" in str(error) else "lost another rank, whose own error is the first cause"
            raise RuntimeError(f"fsdp_ext {cause}. {self._monitor.explain()}") from error

    def _waiter(self, work: Any, *timeout: timedelta) -> Finisher:
        return partial(self._attempt, partial(work.wait, *timeout))


class Handle:
    """A collective in flight, which keeps its buffers alive. They must be left alone until `wait`."""

    def __init__(self, queue: "deque[Handle]", finish: Finisher | None) -> None:
        self._queue, self._finish = queue, finish

    @property
    def is_pending(self) -> bool:
        return self._finish is not None

    def wait(self) -> None:
        """Complete it, and all that its communicator launched before. On CUDA this blocks the stream, not the host."""
        while self._finish:
            first = self._queue.popleft()
            finish, first._finish = first._finish, None
            finish()  # type: ignore[misc]


DONE = Handle(deque(), None)


class Transport(Link):
    """One process group's own collectives: NCCL on CUDA, gloo on CPU. Those that return a handle only launch."""

    def __init__(self, group: dist.ProcessGroup, device: torch.device, monitor: StallMonitor) -> None:
        super().__init__(group, monitor)
        self.device = device
        self._backend = backend_of(device)
        self._connects_all = False
        self._pending: deque[Handle] = deque()
        self.timer: Callable[[], AbstractContextManager[Any]] | None = (
            None  # around each wait, while those are measured
        )
        # NCCL's average is faulty on a single rank.
        self._mean = dist.ReduceOp.AVG if self.size > 1 else dist.ReduceOp.SUM

    def empty(self, numel: int, dtype: torch.dtype) -> Tensor:
        """A buffer for a collective. None is kept for later: the allocator is a pool that activations share."""
        if torch.is_inference_mode_enabled():
            with torch.inference_mode(False):
                return self.empty(numel, dtype)
        return torch.empty(numel, dtype=dtype, device=self.device)

    def part(self, whole: Tensor, rank: int) -> Tensor:
        size = whole.numel() // self.size
        return whole[rank * size : (rank + 1) * size]

    def all_gather(self, whole: Tensor, shard: Tensor, stream: Any = None) -> Handle:
        """All-gather: fill `whole` with every rank's shard. This rank's may lie there, or be on its way on `stream`."""
        with self._on(stream):
            finishers = self._all_gather(whole, shard)
        return self._track(finishers)

    def reduce_scatter(self, shard: Tensor, whole: Tensor, *then: Finisher) -> Handle:
        """Reduce-scatter: fill `shard` with this rank's part of the average of `whole`. `then` runs on completion."""
        return self._track([*self._reduce_scatter(shard, whole), *then])

    def all_to_all(self, received: Tensor, sent: Tensor, *then: Finisher) -> Handle:
        """All-to-all: fill `received` with this rank's part of each rank's `sent`."""
        return self._track([*self._all_to_all(received, sent), *then])

    def exchange(self, received: Tensor, sent: Tensor, sizes: tuple[list[int], list[int]]) -> Handle:
        """An all-to-all whose parts differ in size. `sizes` has those that are received, and those that are sent."""
        return self._track(self._all_to_all(received, sent, sizes))

    def all_reduce_mean(self, tensor: Tensor, stream: Any = None, *then: Finisher) -> Handle:
        """All-reduce: replace `tensor` by its average over the ranks."""
        with self._on(stream):
            finishers = self._all_reduce_mean(tensor)
        return self._track([*finishers, *then])

    def wait(self) -> None:
        """Complete all that is in flight."""
        if self._pending:
            self._pending[-1].wait()

    def all_reduce(self, tensor: Tensor, op: Any) -> None:
        """Replace a small tensor by its sum or maximum over the ranks, now."""
        self._monitor.issued += 1
        dist.all_reduce(tensor, op, self.group)

    def all_gather_uneven(self, local_shard: Tensor, spec: ShardSpec) -> Tensor:
        """One tensor, flattened, from its pieces, now."""
        whole = self.empty(spec.numel, local_shard.dtype)
        rows = whole.view(torch.uint8).view(-1, local_shard.itemsize)  # the backends do not know every dtype
        rows[spec.span(self.rank)] = local_shard.contiguous().view(torch.uint8).view(-1, local_shard.itemsize)
        # The pieces differ in size. Broadcasts use the connections that exist, where an all-to-all would make more.
        finishers: list[Finisher] = []
        for holder in spec.holders():
            finishers += self._broadcast(rows[spec.span(holder)], holder)
        self._track(finishers).wait()
        return whole

    def connect(self, all_to_all: bool = False) -> None:
        """NCCL allocates for a pattern at its first use, so use it now, before torch's cache fills the GPU."""
        if not self._backend.is_gpu or self.size == 1:
            return
        sent = self.empty(self.size, torch.float32).zero_()
        self.all_reduce(sent, dist.ReduceOp.SUM)
        if all_to_all and not self._connects_all:
            self._connects_all = True
            self.all_to_all(torch.empty_like(sent), sent).wait()

    def broadcast(self, tensors: Sequence[Tensor]) -> None:
        """Overwrite the tensors with those of the group's first rank, now."""
        if tensors and self.size > 1:
            # The backends know few of the one-byte dtypes.
            known = [each.detach().view(torch.uint8) if each.itemsize == 1 else each.detach() for each in tensors]
            with self._monitor.failures.committed:  # it allocates between its collectives
                torch_private.broadcast_coalesced(self.group, known, _BUCKET_BYTES, 0)

    def _all_gather(self, whole: Tensor, shard: Tensor) -> list[Finisher]:
        return [self._waiter(torch_private.all_gather(whole, shard, self.group, async_op=True))]

    def _reduce_scatter(self, shard: Tensor, whole: Tensor) -> list[Finisher]:
        return [self._waiter(torch_private.reduce_scatter(shard, whole, self._mean, self.group, async_op=True))]

    def _all_to_all(self, received: Tensor, sent: Tensor, sizes: Any = ()) -> list[Finisher]:
        ins, outs = sizes or (None, None)
        return [self._waiter(dist.all_to_all_single(received, sent, ins, outs, self.group, async_op=True))]

    def _all_reduce_mean(self, tensor: Tensor) -> list[Finisher]:
        return [self._waiter(dist.all_reduce(tensor, self._mean, self.group, async_op=True))]

    def _broadcast(self, tensor: Tensor, source: int) -> list[Finisher]:
        return [self._waiter(dist.broadcast(tensor, group=self.group, async_op=True, group_src=source))]

    def _on(self, stream: Any) -> AbstractContextManager[Any]:
        return nullcontext() if stream is None else self._backend.streams.stream(stream)

    def _waiter(self, work: Any, *timeout: timedelta) -> Finisher:
        return partial(self._timed, super()._waiter(work, *timeout))

    def _timed(self, wait: Finisher) -> None:
        with self.timer() if self.timer else nullcontext():
            wait()

    def _track(self, finishers: list[Finisher]) -> Handle:
        self._monitor.issued += 1
        self._pending.append(Handle(self._pending, partial(self._finish, finishers)))
        return self._pending[-1]

    def _finish(self, finishers: list[Finisher]) -> None:
        """The engine's stream needs the result, even if one of the user's is the first to wait."""
        with self._backend.on_engine_stream(), self._monitor.failures.committed:
            for finish in finishers:
                finish()


class DirectTransport(Transport):
    """Point-to-point sends between the final buffers, which on gloo takes half the time of its own collectives."""

    @cached_property
    def _peers(self) -> list[int]:
        return [(self.rank + step) % self.size for step in range(1, self.size)]

    def all_reduce(self, tensor: Tensor, op: Any) -> None:
        parts = tensor.expand(self.size, *tensor.shape).clone(memory_format=torch.contiguous_format)
        self._track(self._swap({p: parts[p] for p in self._peers}, dict.fromkeys(self._peers, tensor))).wait()
        tensor.copy_(parts.sum(0) if op == dist.ReduceOp.SUM else parts.amax(0))

    def all_gather_uneven(self, local_shard: Tensor, spec: ShardSpec) -> Tensor:
        whole = local_shard.new_empty(spec.numel)
        holders = spec.holders()
        receives = {peer: whole[spec.span(peer)] for peer in self._peers if peer in holders}
        finishers = self._swap(receives, dict.fromkeys(self._peers if self.rank in holders else (), local_shard))
        whole[spec.span(self.rank)] = local_shard
        self._track(finishers).wait()
        return whole

    def _all_gather(self, whole: Tensor, shard: Tensor) -> list[Finisher]:
        finishers = self._swap(self._parts(whole), dict.fromkeys(self._peers, shard))
        self.part(whole, self.rank).copy_(shard)  # free if it is there already
        return finishers

    def _reduce_scatter(self, shard: Tensor, whole: Tensor) -> list[Finisher]:
        spares = [self.empty(shard.numel(), shard.dtype) for _ in self._peers[1:]]
        finishers = self._swap(dict(zip(self._peers, [shard, *spares], strict=False)), self._parts(whole))
        return [*finishers, partial(self._sum, shard, whole, spares)]

    def _all_to_all(self, received: Tensor, sent: Tensor, sizes: Any = ()) -> list[Finisher]:
        ins, outs = map(Tensor.split, (received, sent), sizes or [len(sent) // self.size] * 2)
        finishers = self._swap(*({p: parts[p] for p in self._peers if len(parts[p])} for parts in (ins, outs)))
        ins[self.rank].copy_(outs[self.rank])
        return finishers

    def _parts(self, whole: Tensor) -> dict[int, Tensor]:
        return {peer: self.part(whole, peer) for peer in self._peers}

    def _sum(self, shard: Tensor, whole: Tensor, spares: list[Tensor]) -> None:
        own = self.part(whole, self.rank)
        if not self._peers:
            shard.copy_(own)
            return
        shard.mul_(1 / self.size)  # before the sum, which could overflow in half precision
        for part in (own, *spares):
            shard.add_(part, alpha=1 / self.size)


def choose(group: dist.ProcessGroup, device: torch.device, monitor: StallMonitor) -> Transport:
    """The fastest transport for the group. gloo cannot send CUDA tensors directly."""
    direct = device.type == "cpu" and "gloo" in dist.get_backend(group)
    return (DirectTransport if direct else Transport)(group, device, monitor)


def named(action: str, unit: str) -> AbstractContextManager[Any]:
    """A range in the profiler's trace, if the profiler is on."""
    return record_function(f"fsdp_ext: {action} {unit}") if torch_private.is_profiling() else nullcontext()
