"""The trees along which small messages travel."""

import operator
from types import SimpleNamespace

import pytest
import torch.distributed as dist

from lightning_fsdp_ext.engine.comm.control import ControlGroup
from lightning_fsdp_ext.engine.world import World
from tests.support.harness import distributed


@pytest.mark.parametrize("size", [1, 2, 3, 7, 8, 100, 4096])
def test_each_rank_is_the_child_of_its_parent_at_a_distance_that_rounds_use_too(size):
    groups = [ControlGroup(SimpleNamespace(rank=lambda r=rank: r, size=lambda: size), None) for rank in range(size)]
    pairs = [(group.rank, child) for group in groups for child in group._children()]
    assert sorted(pairs) == sorted((group._parent, group.rank) for group in groups[1:])
    assert all((child - parent).bit_count() == 1 for parent, child in pairs)


@distributed(ranks=(3, 4), transports=["direct"])
def test_values_merge_in_the_order_of_the_ranks():
    control, ranks = World.get().control, list(range(dist.get_world_size()))
    assert control.all_reduce([control.rank], operator.add) == ranks
    assert control.broadcast({"from": control.rank}) == {"from": 0}
