"""Handles. A CPU's streams do nothing, but they show on which one a GPU would wait."""

from unittest import mock

import torch
import torch.distributed as dist

from lightning_fsdp_ext.engine.comm.world import World
from tests.support.harness import distributed
from tests.support.parity import twins
from tests.support.steps import run


@distributed(ranks=2)
def test_a_collective_finishes_on_the_stream_that_launched_it():
    shards, seen = World.get().mesh(torch.device("cpu"), 2).shards, []
    mean, main, side = torch.empty(1), torch.cpu.current_stream(), mock.Mock()
    whole = torch.full((2,), float(dist.get_rank()))
    handle = shards.reduce_scatter(mean, whole, lambda: seen.append(torch.cpu.current_stream()))
    with torch.cpu.stream(side):
        handle.wait()
    assert seen == [main] and mean.item() == 0.5
    side.wait_stream.assert_called_once_with(main)


@distributed(ranks=2)
def test_no_prefetch_is_in_flight_beside_a_collective_of_the_users():
    module, engine, _ = twins()
    in_flight = []

    def talk(*args):
        in_flight.append(len(engine.mesh.shards._pending))
        dist.barrier()
        in_flight.append(len(engine.mesh.shards._pending))

    run(module, 0)
    module.blocks[0].up.register_forward_hook(talk)
    run(module, 1)
    assert in_flight == [1, 0]
