"""Two replicas of two shards."""

import os
from functools import partial

import pytest
import torch
import torch.distributed as dist
from torch.distributed.device_mesh import init_device_mesh

from tests.support.harness import distributed, on_gpus
from tests.support.hostile import tracing
from tests.support.internals import SoFar, twins
from tests.support.models import Odd, Wandering
from tests.support.parity import ADAMW, Net, Task, assert_like_ddp, build, loader, ours, trainer
from tests.support.steps import steady_trace

hybrid = partial(ours, sharding_strategy="HYBRID_SHARD", device_mesh=(2, 2))
WINDOWS = {"accumulate_grad_batches": 2, "gradient_clip_val": 0.5, "data": partial(loader, 5)}


@on_gpus(ranks=4)
@pytest.mark.parametrize(
    "options",
    [{}, {"sharding_strategy": "_hybrid_shard_zero2", "accumulation": "local"}, {"cpu_offload": True}],
    ids=str,
)
def test_hybrid_sharding(options):
    assert_like_ddp(partial(Task, Odd, ADAMW), partial(hybrid, **options), **WINDOWS)
    assert_like_ddp(partial(SoFar, Odd), partial(hybrid, **options), **WINDOWS)
    assert_like_ddp(partial(Task, Wandering), partial(hybrid, **options), unused=True, **WINDOWS)


@distributed(ranks=4)
def test_replicas_exchange_gradients_once_per_optimizer_step():
    module, mesh = build(), init_device_mesh("cpu", (2, 2))
    with tracing() as trace:
        trainer(hybrid(device_mesh=mesh), accumulate_grad_batches=3).fit(module, loader(6))
    assert module.net.stem.weight._storage.mesh.shard_group.size == 2
    assert (len(trace.of("reduce")), len(trace.of("average"))) == (6 * 4, 2 * 4)


@distributed(ranks=4)
def test_hybrid_sharding_stays_within_a_node_by_default():
    with pytest.MonkeyPatch.context() as patch:
        patch.setitem(os.environ, "LOCAL_RANK", str(dist.get_rank() % 2))
        patch.setitem(os.environ, "NODE_RANK", str(dist.get_rank() // 2))
        module = build()
        trainer(hybrid(device_mesh=None), devices=2, num_nodes=2).fit(module, loader(1))
    mesh = module.net.stem.weight._storage.mesh
    assert dist.get_process_group_ranks(mesh.shard_group.group) == [dist.get_rank() // 2 * 2 + i for i in (0, 1)]


@on_gpus(ranks=4)
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
def test_a_unit_is_averaged_in_the_reduce_dtype_while_backward_goes_on(dtype):
    module, engine, _ = twins(partial(Net, depth=4), shards=2, reduce_dtype=dtype)
    trace = steady_trace(module)
    assert trace.index_of("reduce blocks.3") < trace.index_of("average blocks.3") < trace.index_of("backward blocks.1")
    assert [event.summed_in for event in trace.of("average")] == [dtype] * len(engine.runtime.units)


@on_gpus(ranks=4)
def test_ranks_that_differ_launch_on_both_groups_in_one_order():
    with tracing() as trace:
        trainer(hybrid()).fit(build(partial(Task, Wandering)), loader(6))
    orders = [None] * 4
    dist.all_gather_object(orders, [(event.kind, event.nbytes) for event in trace])
    assert trace.of("average") and orders == [orders[0]] * 4


@on_gpus(ranks=4)
@pytest.mark.parametrize("options", [{"device_mesh": (4, 1)}, {"cpu_offload": True}], ids=str)
def test_without_clipping(options):
    assert_like_ddp(partial(Task, partial(Net, depth=6)), partial(hybrid, **options))


class FrozenOnRankZero(Task):
    def on_train_batch_start(self, batch, batch_idx):
        self.net.blocks[1].requires_grad_(self.global_rank != 0 or batch_idx == 0)


@distributed(ranks=4)
def test_one_rank_freezes_a_unit():
    assert_like_ddp(FrozenOnRankZero, hybrid, unused=True)
