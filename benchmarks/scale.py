"""What the engine itself costs as ranks and units grow, with one process posing as rank 0 of a fake world."""

import gc
import time
import tracemalloc
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from statistics import median
from typing import Any, NamedTuple
from unittest import mock

import torch
import torch.distributed as dist
import torch.testing._internal.distributed.fake_pg  # registers the backend
from torch import Tensor, nn
from torch._C._distributed_c10d import FakeWork

from benchmarks import report
from lightning_fsdp_ext.engine.compat import torch_private
from lightning_fsdp_ext.engine.model import ShardedModel
from lightning_fsdp_ext.engine.optim import step as optim
from lightning_fsdp_ext.engine.settings import Settings
from lightning_fsdp_ext.engine.sharding import shard
from lightning_fsdp_ext.engine.world import World

NAME = "scale"
RANKS = (8, 64, 512, 4096)
BLOCKS = (48, 480)
WIDTH = 16
STEPS = 5
# The schedule forecasts from two earlier steps, and the first step has no prefetch to learn from.
WARMUP = 3
CPU = torch.device("cpu")


class Retained(NamedTuple):
    """Bytes."""

    python: int
    tensors: int


class Training:
    """Blocks with next to no compute, and an optimizer. Without a Trainer, all other work is the engine's."""

    def __init__(self, blocks: int) -> None:
        self.network = nn.Sequential(
            *(nn.Sequential(nn.LayerNorm(WIDTH), nn.Linear(WIDTH, WIDTH)) for _ in range(blocks))
        )
        self.optimizer = torch.optim.AdamW(self.network.parameters(), fused=True)
        self.engine: ShardedModel | None = None

    def shard(self) -> None:
        units = tuple(name for name, _ in self.network.named_children())
        self.engine = shard(self.network, World.get(), CPU, Settings(units=units))
        optim.adapt(self.optimizer, World.get())

    def step(self) -> None:
        self.optimizer.step(self._closure)

    def _closure(self) -> Any:
        self.optimizer.zero_grad()
        if self.engine is None:
            return self._loss().backward()
        with self.engine.batch():
            loss = self._loss()
        self.engine.expect_backward(loss)
        return loss.backward()

    def _loss(self) -> Tensor:
        return self.network(torch.ones(1, WIDTH)).sum()


@contextmanager
def fake_world(ranks: int) -> Iterator[None]:
    """The fake group's own gather and reduce loop over all ranks, so these two touch only this rank's slice."""

    def gather(whole: Tensor, shard: Tensor, *args: Any, **kwargs: Any) -> FakeWork:
        whole[: len(shard)] = shard
        return FakeWork()

    def reduce(shard: Tensor, whole: Tensor, *args: Any, **kwargs: Any) -> FakeWork:
        shard.copy_(whole[: len(shard)])
        return FakeWork()

    dist.init_process_group("fake", store=dist.HashStore(), rank=0, world_size=ranks)
    try:
        with mock.patch.multiple(torch_private, all_gather=gather, reduce_scatter=reduce):
            yield
    finally:
        dist.destroy_process_group()


def run_once() -> None:
    """A first run imports much that is no part of any figure."""
    with fake_world(RANKS[0]):
        training = Training(1)
        training.shard()
        training.step()


def make_groups() -> None:
    """The part of start-up that a process pays once, whatever its models."""
    World.get().mesh(CPU, dist.get_world_size())


def retained(blocks: int, sharded: bool = True) -> Retained:
    """What a model and its optimizer hold after the first steps."""
    gc.freeze()  # hides all earlier objects from the search below
    tracemalloc.start()
    try:
        training = Training(blocks)
        if sharded:
            training.shard()
        for _ in range(WARMUP):
            training.step()
        if training.engine:
            training.engine.runtime.reshard()
        gc.collect()
        python, _ = tracemalloc.get_traced_memory()
        storages = [item.untyped_storage() for item in gc.get_objects() if type(item) in (Tensor, nn.Parameter)]
        return Retained(python, sum({storage.data_ptr(): storage.nbytes() for storage in storages}.values()))
    finally:
        tracemalloc.stop()
        gc.unfreeze()


def section(sizes: tuple[int, ...], steps: int) -> str:
    torch.set_num_threads(1)
    torch.set_flush_denormal(True)  # what no rank sent is uninitialised, and denormal numbers are slow
    run_once()
    rows = []
    for blocks in sizes:
        plain, plain_bytes = _step_seconds(Training(blocks), steps), retained(blocks, sharded=False).python
        rows.append([str(blocks), "unsharded", "-", "-", f"{1e3 * plain:.1f}", "-", "-"])
        for ranks in RANKS:
            with fake_world(ranks):
                training = Training(blocks)
                seconds = [_seconds(make_groups), _seconds(training.shard), _step_seconds(training, steps)]
                del training
                python = retained(blocks).python - plain_bytes
            own = f"{1e6 * (seconds[-1] - plain) / blocks:.0f}"
            rows.append([str(blocks), str(ranks), *(f"{1e3 * s:.1f}" for s in seconds), own, f"{python / 1024:.0f}"])
    header = ["blocks", "ranks", "making groups (ms)", "sharding (ms)", "median step (ms)"]
    return "\n\n".join(
        [
            f"### {NAME}",
            "One CPU process as rank 0 of torch's fake process group, so no bytes travel. One unit per block of 4 tiny "
            f"parameters. Steps: {WARMUP} to warm up, {steps} timed. The last two columns are less the unsharded run.",
            report.table([*header, "engine's step per unit (µs)", "engine's Python memory (KiB)"], rows),
        ]
    )


def _step_seconds(training: Training, steps: int) -> float:
    return median([_seconds(training.step) for _ in range(WARMUP + steps)][WARMUP:])


def _seconds(action: Callable[[], object]) -> float:
    gc.collect()  # earlier models
    start = time.perf_counter()
    action()
    return time.perf_counter() - start
