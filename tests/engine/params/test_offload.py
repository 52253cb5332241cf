"""Shards in host memory. On a CPU that is the same device, so these tests watch what the collectives are given."""

from functools import partial

import pytest
import torch.distributed as dist

from lightning_fsdp_ext.engine.comm.transport import Transport
from lightning_fsdp_ext.engine.tensor.pieces import own_piece
from tests.support.harness import distributed
from tests.support.hostile import live_buffers
from tests.support.models import Odd
from tests.support.parity import ADAMW, Task, assert_like_ddp, build, loader, ours, trainer


@distributed()
def test_offloading_trains_like_ddp():
    options = {"accumulate_grad_batches": 2, "gradient_clip_val": 0.5, "data": partial(loader, 5)}
    assert_like_ddp(partial(Task, Odd, ADAMW), lambda: "fsdp_ext_cpu_offload", **options)


@distributed(ranks=2)
@pytest.mark.parametrize("offload", [False, True])
@pytest.mark.filterwarnings("ignore:A view of")  # the spy keeps the buffers
@pytest.mark.parametrize("mesh", [(1, 2), (2, 1)])
def test_offloaded_shards_take_no_device_memory_and_reach_no_collective(mesh, offload):
    module, given = build(), {"all_gather": [], "reduce_scatter": [], "all_reduce_mean": []}

    def spy(name, original):
        def method(self, *args):
            given[name] += [tensor.untyped_storage() for tensor in args[:2] if hasattr(tensor, "untyped_storage")]
            return original(self, *args)

        return method

    strategy = ours(cpu_offload=offload, sharding_strategy="HYBRID_SHARD", device_mesh=mesh)
    with pytest.MonkeyPatch.context() as patch, live_buffers() as buffers:
        for name in given:
            patch.setattr(Transport, name, spy(name, getattr(Transport, name)))
        trainer(strategy).fit(module, loader(2))
    shards = {own_piece(tensor).untyped_storage() for param in module.parameters() for tensor in (param, param.grad)}
    assert shards & set(buffers.storages) == (set() if offload else shards)
    used = [bool(shards & set(storages)) for storages in given.values() if storages]
    assert used == [not offload] * (2 + (mesh[0] == dist.get_world_size()))
