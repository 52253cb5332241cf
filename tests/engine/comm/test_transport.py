"""Handles. A CPU's streams do nothing, but they show on which one a GPU would wait."""

from unittest import mock

import torch
import torch.distributed as dist

from lightning_fsdp_ext.engine.comm.world import World
from tests.support.harness import distributed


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
