"""Lets one process pose as rank 0 of many, so that the `plan` command can measure a rank without starting the others.

The invariant: each collective keeps its buffers alive from its launch to its `wait()`, as NCCL does, so memory is that
of a real rank. The values are not real. For example, a gather on 8 ranks fills its buffer with rank 0's shard 8 times.
"""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from ..compat.torch_private import register_fake_backend
from ..guard.stalls import StallMonitor
from . import transport
from .transport import Finisher, SplitSizes, Transport

# Called as each collective is launched, with the bytes that it gathers and those that it reduces.
Observer = Callable[[int, int], None]


def pose_as_rank_zero(ranks: int, observer: Observer) -> None:
    """This lasts for the rest of the process."""
    register_fake_backend()
    dist.init_process_group("fake", store=dist.HashStore(), rank=0, world_size=ranks)
    new_group = dist.new_group

    def new_fake_group(ranks: Any = None, timeout: Any = None, backend: Any = None, *args: Any, **kwargs: Any) -> Any:
        return new_group(ranks, timeout)  # A real backend would wait for the other ranks.

    vars(dist).update(new_group=new_fake_group, init_process_group=lambda *args, **kwargs: None)
    vars(transport).update(choose=partial(_PretendTransport, observer=observer))
    for name in vars(dist).keys() & {"all_gather_single", "all_gather_into_tensor"}:
        setattr(dist, name, partial(_gather_flat, getattr(dist, name)))


def _gather_flat(
    gather: Callable[..., Any], output_tensor: Tensor, input_tensor: Tensor, *args: Any, **kwargs: Any
) -> Any:
    """NCCL takes any shape of the right size, and SyncBatchNorm relies on that. The fake backend does not."""
    return gather(output_tensor.view(-1), input_tensor.reshape(-1), *args, **kwargs)


class _PretendTransport(Transport):
    def __init__(
        self, group: dist.ProcessGroup, device: torch.device, monitor: StallMonitor, observer: Observer
    ) -> None:
        super().__init__(group, device, monitor)
        self._observer = observer

    def _all_gather(self, whole: Tensor, shard: Tensor) -> list[Finisher]:
        rows = whole.data.view(self.size, -1)
        rows[0].copy_(shard.data)
        rows[1:].copy_(rows[0])
        return self._launched([whole, shard], gathered=whole.nbytes)

    def _reduce_scatter(self, shard: Tensor, whole: Tensor) -> list[Finisher]:
        shard.data.copy_(self.part(whole.data, 0))
        return self._launched([whole, shard], reduced=whole.nbytes)

    def _all_to_all(self, received: Tensor, sent: Tensor, sizes: SplitSizes | None = None) -> list[Finisher]:
        if sizes and len(received) == len(sent):  # As many tokens come to this rank's experts as it has sent out.
            received.data.copy_(sent.data)
        elif sizes:
            received.data.zero_()
        else:
            received.data.view(self.size, -1).copy_(self.part(sent.data.view(-1), 0))
        return self._launched([received, sent], reduced=sent.nbytes)

    def _all_reduce_mean(self, tensor: Tensor) -> list[Finisher]:
        return self._launched([tensor], reduced=tensor.nbytes)

    def _broadcast(self, tensor: Tensor, source: int) -> list[Finisher]:
        if source != self.rank:
            tensor.data.zero_()
        return self._launched([tensor], gathered=tensor.nbytes)

    def _launched(self, buffers: list[Tensor], gathered: int = 0, reduced: int = 0) -> list[Finisher]:
        if self.size > 1:
            self._observer(gathered, reduced)
        written = self._backend.mark()

        def finish() -> None:
            if self._backend.is_gpu:
                written.wait()  # The copy may have run on the stream of an upload.
            buffers.clear()

        return [finish]
