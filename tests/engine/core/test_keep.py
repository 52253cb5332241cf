"""Which units stay gathered."""

from functools import partial

import pytest
import torch
from torch import nn

from tests.support.harness import distributed
from tests.support.hostile import tracing
from tests.support.internals import gathered, shard, twins
from tests.support.parity import WIDTH, Task, assert_close, ddp, fit, loader, ours
from tests.support.steps import loss_of, run


@distributed(ranks=2)
def test_with_enough_budget_a_window_gathers_each_unit_once_and_frozen_ones_stay():
    def make():
        module = Task()
        module.net.blocks[1].requires_grad_(False)
        return module

    def gathers(budget):
        options = {"accumulate_grad_batches": 3, "data": partial(loader, 6)}
        with tracing() as trace:
            actual = fit(make, ours(gather_budget=budget), **options)
        assert_close(actual, fit(make, ddp(), **options))
        return [[event.unit for event in trace.of("gather")].count(f"net.blocks.{index}") for index in range(3)]

    assert gathers("1 MiB") == [2, 1, 2]
    assert gathers(4096) == [12, 12, 2]  # room for one block


@distributed(ranks=2)
@pytest.mark.parametrize(("width", "gathers"), [(13, 2), (200, 1)])
def test_the_unit_before_a_much_smaller_last_one_stays_for_backward(width, gathers):
    module = nn.Sequential(nn.Linear(5, width), nn.Linear(width, width), nn.Linear(width, 13))
    shard(module, (nn.Linear,))
    for step in range(3):
        with tracing() as trace:
            run(module, step)
    assert [event.unit for event in trace.of("gather")].count("1") == gathers


@distributed(ranks=2)
def test_a_last_unit_that_backward_will_not_need_is_gone_as_backward_starts():
    module, engine, _ = twins()
    seen = []
    for step in range(3):
        loss = loss_of(module, step)
        with torch.no_grad():
            module.blocks[0](torch.ones(1, WIDTH))
        loss.register_hook(lambda _: engine.reducer.start() or seen.append(gathered(engine)))
        loss.backward()
    assert ["blocks.0" in units for units in seen] == [True, False, False]  # the first step cannot know


@distributed(ranks=2)
def test_nothing_stays_gathered_after_a_backward_that_needed_no_weight():
    module = nn.Sequential(nn.Embedding(7, 3))
    engine = shard(module, (nn.Embedding,))
    loss = module(torch.tensor([1])).sum()
    assert gathered(engine) == ["0"]
    loss.backward()
    assert gathered(engine) == []
