"""Weights that stay gathered from a backward to the next forward."""

import gc
import itertools
import weakref
from contextlib import nullcontext
from functools import partial

import pytest
import torch
import torch.distributed as dist
from lightning.pytorch.callbacks import LambdaCallback
from torch import nn
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from lightning_fsdp_ext.engine.core.between_batches import BetweenBatches
from tests.support import gpu
from tests.support.harness import distributed, on_cpus_and_gpus, on_gpus
from tests.support.hostile import tracing
from tests.support.internals import assert_like_replicas, engine_of, gathered, twins
from tests.support.parity import WIDTH, Net, Task, assert_like_ddp, batch, build, loader, ours, trainer

DEPTH, ROWS = 6, 256  # a block's activations then outweigh its weights many times


class Adapted(Net):
    """Only the norms of its blocks train."""

    def __init__(self):
        super().__init__(depth=DEPTH)
        for block in self.blocks:
            block.up.requires_grad_(False)
            block.down.requires_grad_(False)


def large_batches(count=4):
    return loader(count, batch_size=ROWS)


def backward(module, step=0, rows=ROWS, **options):
    module(batch(step, rows)).square().mean().backward(**options)


def large_gathers(trace):
    """Of the blocks' matrices."""
    return [event.unit for event in trace.of("gather") if event.unit.count("blocks") and event.nbytes > 3000]


class Live(TorchDispatchMode):
    """The peak of the memory that operators allocate."""

    def __init__(self):
        super().__init__()
        self.storages, self.peak = weakref.WeakSet(), 0

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        result = func(*args, **(kwargs or {}))
        self.storages.update(t.untyped_storage() for t in tree_leaves(result) if type(t) is torch.Tensor)
        self.peak = max(self.peak, sum(storage.nbytes() for storage in self.storages))
        return result


@on_cpus_and_gpus()
def test_frozen_weights_are_gathered_once_a_step():
    module, _, _ = twins(Adapted)
    for step in range(4):
        with tracing() as trace:
            backward(module, step)
    assert sorted(large_gathers(trace)) == [f"blocks.{index}" for index in range(DEPTH)], trace


@on_cpus_and_gpus()
@pytest.mark.parametrize("sharding", ["FULL_SHARD", "SHARD_GRAD_OP"])
def test_a_window_gathers_once_a_micro_batch(sharding):
    options = {"accumulate_grad_batches": 4, "data": partial(large_batches, 8)}
    with tracing() as trace:
        assert_like_ddp(partial(Task, partial(Net, depth=DEPTH)), partial(ours, sharding_strategy=sharding), **options)
    assert large_gathers(trace).count("net.blocks.2") == 2 * (5 if sharding == "FULL_SHARD" else 1)


@distributed(ranks=2)
def test_a_window_that_is_made_by_hand_is_noticed():
    class Manual(Task):
        automatic_optimization = False

        def training_step(self, batch, batch_idx):
            self.manual_backward(self.loss(batch))
            if batch_idx % 3 == 2:
                self.optimizers().step()
                self.optimizers().zero_grad()
                assert not hasattr(self.trainer.strategy, "sharding_strategy") or not gathered(engine_of(self))

    with tracing() as trace:
        assert_like_ddp(Manual, data=partial(large_batches, 9))
    assert large_gathers(trace).count("net.blocks.1") == 6 + 4 + 4


@distributed(ranks=2, transports=["collective"])
@pytest.mark.parametrize("rows", [2, 8, 16, ROWS])
@pytest.mark.parametrize("in_window", [False, True])
def test_the_peak_is_no_higher(rows, in_window):
    def peak():
        with Live() as live:
            module, engine, _ = twins(partial(Net, depth=DEPTH) if in_window else Adapted)
            gc.collect()  # Otherwise the peak would depend on when garbage from the set-up is freed.
            for step in range(4):
                live.peak *= step > 2
                with engine.no_sync() if in_window else nullcontext():
                    backward(module, step, rows)
        return live.peak, len(gathered(engine))

    actual, kept = peak()
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(BetweenBatches, "start_backward", lambda *args: None)
        expected, none = peak()
    assert actual <= expected and none == 0 and (kept > 0 or rows < 16), (actual, expected, kept, none)


class Tagging(Net):
    """Like a language model, it has an output that outweighs a block's activations."""

    def __init__(self, outputs):
        super().__init__(depth=DEPTH)
        self.head = nn.Sequential(nn.Linear(WIDTH, outputs))
        self.blocks[:-1].requires_grad_(False)


@on_gpus()
@gpu.simulated_only
def test_nor_is_it_by_the_count_of_a_gpus_allocator():
    def peak(make, rows, in_window):
        module, engine, _ = twins(make)
        before = torch.cuda.memory_allocated()
        for step in range(4):
            torch.cuda.reset_peak_memory_stats()
            with engine.no_sync() if in_window else nullcontext():
                backward(module, step, rows)
        engine.mesh.wait()  # The buffers of a last reduce must not count towards the next case's start.
        return torch.cuda.max_memory_allocated() - before, len(gathered(engine))

    cases = [(Adapted, False), (partial(Net, depth=DEPTH), True), (partial(Tagging, 300), False)]
    for (make, in_window), rows in itertools.product(cases, [2, 16, 32]):
        actual, kept = peak(make, rows, in_window)
        with pytest.MonkeyPatch.context() as patch:
            patch.setattr(BetweenBatches, "start_backward", lambda *args: None)
            expected, none = peak(make, rows, in_window)
        assert actual <= expected and none == 0 and (kept > 0 or rows < 32), (make, rows, actual, expected, kept)


@distributed(ranks=2)
def test_a_retained_graph_leaves_no_room():
    module, engine, _ = twins(Adapted)
    loss = module(batch(0, ROWS)).sum()
    loss.backward(retain_graph=True)
    assert not gathered(engine)


@on_cpus_and_gpus()
def test_ranks_with_unequal_batches_keep_the_same_units():
    def run(module, step):
        backward(module, step, ROWS if dist.get_rank() else 6 + 3 * step)

    _, engine = assert_like_replicas(run, Adapted)
    everywhere = [None] * dist.get_world_size()
    dist.all_gather_object(everywhere, gathered(engine))
    assert everywhere[0] and everywhere == [everywhere[0]] * len(everywhere)


@on_cpus_and_gpus()
def test_what_is_kept_never_goes_stale():
    def run(module, step):
        backward(module, step)
        module.blocks[1].up.weight.data.mul_(0.5)
        module.blocks[2].down.weight.data = module.blocks[2].down.weight.data + 0.1
        module.blocks[3].requires_grad_(step % 2 == 1)

    assert_like_replicas(run, Adapted)


@distributed(ranks=2)
def test_it_is_let_go_before_validation_a_save_and_the_end_of_an_epoch(tmp_path):
    seen = {}

    def note(name):
        return lambda trainer, module, *args: seen.setdefault(name, []).append(bool(gathered(engine_of(module))))

    def save(trainer, module, *args):
        note("batch")(trainer, module)
        if trainer.global_step == 4:
            trainer.save_checkpoint(tmp_path / "a.ckpt")
            note("save")(trainer, module)

    hooks = LambdaCallback(on_train_batch_end=save, on_validation_batch_start=note("validation"))
    trainer(ours(), callbacks=hooks, val_check_interval=3).fit(
        build(partial(Task, Adapted)), large_batches(5), loader(1)
    )
    assert seen == {"batch": [True] * 4 + [False], "validation": [False], "save": [False]}


@distributed(ranks=2)
def test_a_forward_looks_past_kept_units_for_one_to_prefetch():
    module = nn.Sequential(Adapted(), nn.Linear(3, 3))
    module, _, _ = twins(lambda: module)
    for step in range(3):
        backward(module, step)
    with tracing() as trace:
        module[0].blocks[0].up.register_forward_hook(lambda *args: trace.note("compute"))
        module(batch(0, ROWS))
    assert trace.index_of(f"gather 0.blocks.{DEPTH - 1}") < trace.index_of("compute")
