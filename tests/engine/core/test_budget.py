"""gather_budget="auto", with the host's free memory under the test's control."""

import gc
from contextlib import contextmanager
from functools import partial
from types import SimpleNamespace
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from lightning.pytorch.callbacks import LambdaCallback

from lightning_fsdp_ext.engine.core import budget
from tests.support import gpu
from tests.support.harness import distributed, on_gpus
from tests.support.hostile import tracing
from tests.support.internals import engine_of
from tests.support.parity import Task, assert_like_ddp, build, device, loader, logged, ours, trainer

auto = partial(ours, gather_budget="auto")
BLOCK = 4700  # bytes, with room for padding


@contextmanager
def room(spare):
    """`spare()` is what this rank could keep."""

    def look(self, kept):
        self.nbytes = min(self.nbytes, spare())

    with mock.patch.object(budget.SpareMemory, "look", look), mock.patch.object(budget, "_CPU_INTERVAL", 0):
        yield


def kept(module):
    engine = engine_of(module)
    return sorted(unit.name for unit in engine.runtime.keep.in_budget if "blocks" in unit.name) if engine else None


@distributed()
def test_it_chooses_after_the_first_steps_says_so_once_and_then_sends_what_ddp_does():
    with tracing() as trace:
        marks = LambdaCallback(on_train_batch_start=lambda trainer, module, batch, index: index <= 6 and trace.clear())
        options = {"accumulate_grad_batches": 2, "data": partial(loader, 10), "callbacks": lambda: [marks]}
        said = logged(partial(assert_like_ddp, Task, auto, **options))
    notices = [text.endswith("locally too.") for text in said if "'auto' keeps 4 of 4 units" in text]
    assert notices == [True] * (dist.get_rank() == 0)
    assert (len(trace.of("gather")), len(trace.of("reduce"))) == (2 * 4, 2 * 4), trace


@distributed()
def test_all_ranks_keep_what_the_fullest_has_room_for_and_give_it_back():
    seen, step = [], [0]

    def note(trainer, module, *args):
        step[0] = trainer.global_step if engine_of(module) else 0
        seen.extend([kept(module)] if engine_of(module) else [])

    with room(lambda: 10**9 if dist.get_rank() != 1 else 2 * BLOCK if step[0] < 4 else BLOCK):
        assert_like_ddp(
            Task, auto, data=partial(loader, 6), callbacks=lambda: [LambdaCallback(on_train_batch_end=note)]
        )
    assert seen == [[]] * 2 + [["net.blocks.1", "net.blocks.2"]] * 2 + [["net.blocks.2"]] * 2, seen


@distributed(ranks=2)
def test_a_rank_gives_room_back_in_the_middle_of_a_larger_batch():
    spare, seen = [10**9], []

    class Growing(Task):
        def training_step(self, batch, batch_idx):
            spare[0] = 0 if batch_idx == 4 and dist.get_rank() == 0 and engine_of(self) else spare[0]
            loss = self.loss(batch)
            seen.extend([len(kept(self))] if engine_of(self) else [])
            return loss

    with room(lambda: spare[0]):
        assert_like_ddp(Growing, auto, data=partial(loader, 6))
    assert seen == [0, 0, 3, 3, 3 * dist.get_rank(), 0]


@distributed(ranks=2)
def test_generation_gathers_once_also_where_ranks_have_unequal_batches():
    class Generating(Task):
        def predict_step(self, batch, batch_idx):
            return [self(batch[0]) for _ in range(5)]

    with tracing() as trace:
        trainer(auto(), use_distributed_sampler=False).predict(build(Generating), loader(1 + dist.get_rank()))
    assert len(trace.of("gather")) == 4


def test_the_host_is_shared_among_its_ranks_less_a_margin():
    host = budget.SpareMemory(torch.device("cpu"), node_size=4)
    with mock.patch("psutil.virtual_memory", lambda: SimpleNamespace(total=1000, available=500)):
        host.look(kept=30)
    assert host.nbytes == (500 - 100) // 4 + 30


@gpu.simulated_only
@on_gpus(ranks=1)
@pytest.mark.parametrize("limited_by", ["a fraction", "other processes"])
@pytest.mark.parametrize(("peak", "spare"), [(700, 500), (850, 350)])
def test_a_gpu_counts_its_peak_less_what_was_kept_then(peak, spare, limited_by):
    """Sizes are in KiB, and 900 are left after the margin."""

    def allocate(size):
        return torch.empty(size * 1024, dtype=torch.uint8, device=device())

    gc.collect()  # what earlier tests left must not make room later
    _, total = torch.cuda.mem_get_info()
    limit = round((torch.cuda.memory_allocated() + 900 * 1024) / 0.9)
    if limited_by == "a fraction":
        torch.cuda.set_per_process_memory_fraction(limit / total)
    else:
        gpu.set_foreign_bytes(total - limit)
    watched = budget.SpareMemory(device(), node_size=4)
    watched.measure_capacity()
    held = [allocate(100)]
    allocate(300)
    watched.look(kept=0)
    held.append(allocate(300))
    watched.look(kept=300 * 1024)
    allocate(peak - 400)
    held.pop()  # an update has dropped what was kept
    watched.look(kept=0)
    assert round(watched.nbytes / 1024) == spare
