"""The collective transport and its handles."""

from unittest import mock

import torch
import torch.distributed as dist

from lightning_fsdp_ext.engine.layout import ShardSpec
from lightning_fsdp_ext.engine.world import World
from tests.support.harness import distributed, on_gpus
from tests.support.internals import twins
from tests.support.parity import device
from tests.support.steps import run


@on_gpus()
def test_a_collective_finishes_on_the_stream_that_launched_it():
    shards = World.get().mesh(device(), 2).shard_group
    launching = torch.cuda.current_stream()
    seen = []
    mean = torch.empty(1, device=device())
    whole = torch.full((2,), float(dist.get_rank()), device=device())
    handle = shards.reduce_scatter(mean, whole, lambda: seen.append(torch.cuda.current_stream()))
    with torch.cuda.stream(torch.cuda.Stream()):
        handle.wait()
        assert mean.item() == 0.5  # a race, unless the stream that waited follows the collective too
    assert seen == [launching]


@on_gpus()
def test_no_prefetch_is_in_flight_beside_a_collective_of_the_users():
    module, engine, _ = twins()
    in_flight = []

    def talk(*args):
        in_flight.append(len(engine.mesh.shard_group._pending))
        dist.barrier()
        in_flight.append(len(engine.mesh.shard_group._pending))

    run(module, 0)
    module.blocks[0].up.register_forward_hook(talk)
    run(module, 1)
    assert in_flight == [1, 0]


@distributed(ranks=3, transports=["collective", "nccl"])
def test_a_tensor_is_gathered_from_unequal_pieces_without_a_sum():
    shards = World.get().mesh(device(), 3).shard_group
    with mock.patch.object(dist, "all_to_all_single", None), mock.patch.object(dist, "all_reduce", None):
        for cut in (ShardSpec(0, 2, 64), ShardSpec(60, 7, 64), ShardSpec(3, 188, 64), ShardSpec(128, 64, 64)):
            for dtype in (torch.float64, torch.bfloat16, torch.bool):
                whole = (torch.arange(cut.numel) % 7).to(device(), dtype)
                assert torch.equal(shards.all_gather_uneven(whole[cut.span(shards.rank)], cut), whole)
