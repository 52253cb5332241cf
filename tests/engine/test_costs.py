"""A steady step's collectives, bytes and live memory, against formulas."""

from functools import partial
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from torch import nn

from lightning_fsdp_ext.engine.optim import update
from lightning_fsdp_ext.engine.optim.step import adapt
from tests.support.harness import distributed, on_gpus
from tests.support.hostile import live_buffers, tracing
from tests.support.internals import gathered, gradient_shards, shard
from tests.support.parity import SGD, batch

DEPTH, WIDTH = 6, 384  # nothing needs padding on 2 or 3 ranks
MATRIX = WIDTH * WIDTH
LOW = {"compute_dtype": torch.bfloat16}
ALL = {**LOW, "cast_all": True}


class Layer(nn.Module):
    """Under autocast it has four flat buffers: low and fp32, trainable and frozen."""

    def __init__(self):
        super().__init__()
        self.norm = nn.LayerNorm(WIDTH)
        self.norm.bias.requires_grad_(False)
        self.trained = nn.Linear(WIDTH, WIDTH, bias=False)
        self.frozen = nn.Linear(WIDTH, WIDTH, bias=False).requires_grad_(False)

    def forward(self, x):
        return x + self.frozen(self.trained(self.norm(x)))


def stack(**settings):
    module = nn.Sequential(*(Layer() for _ in range(DEPTH)))
    return module, shard(module, (Layer,), **settings)


def loss_of(module, low):
    with torch.autocast("cpu", enabled=low):
        return module(batch().repeat(1, 77)[:, :WIDTH]).float().square().mean()


def step(module, engine, optimizer, before_backward=lambda: None):
    """In Lightning's order, which clears gradients between forward and backward."""

    def closure():
        with engine.batch():
            loss = loss_of(module, engine.settings.compute_dtype is not None)
        optimizer.zero_grad()
        loss.register_hook(lambda _: engine.reducer.start() or before_backward())
        loss.backward()

    optimizer.step(closure)


def warmed_up(make_optimizer=SGD, **settings):
    module, engine = stack(**settings)
    optimizer = make_optimizer([param for param in module.parameters() if param.requires_grad])
    adapt(optimizer, engine.world)
    for _ in range(3):
        step(module, engine, optimizer)
    return module, engine, optimizer


def sizes(matrix, vector):
    """The bytes of a layer's weights and of its gradients, from those of an element."""
    return 2 * (matrix * MATRIX + vector * WIDTH), matrix * MATRIX + vector * WIDTH


@distributed(ranks=3)
@pytest.mark.parametrize(
    ("settings", "gather", "reduce"),
    [
        ({}, (4, 4), (4, 4)),
        (LOW, (2, 4), (2, 4)),
        (ALL, (2, 2), (2, 2)),
        ({**LOW, "node_size": 1}, (2, 4), (2, 4)),
        ({**LOW, "offload": True}, (2, 4), (2, 4)),
    ],
    ids=str,
)
def test_one_collective_for_each_unit_and_direction(settings, gather, reduce):
    training = warmed_up(**settings)
    with tracing() as trace:
        step(*training)
    # The last unit of forward is still there for backward.
    assert [event.nbytes for event in trace.of("gather")] == [sizes(*gather)[0]] * (2 * DEPTH - 1)
    assert [event.nbytes for event in trace.of("reduce")] == [sizes(*reduce)[1]] * DEPTH
    assert len(trace) == 3 * DEPTH - 1, trace


@distributed(ranks=4)
def test_between_nodes_of_several_ranks_gradients_are_summed_on_the_way():
    training = warmed_up(node_size=2, **LOW)
    with tracing() as trace:
        step(*training)
    assert [event.summed_in for event in trace.of("reduce")] == [torch.float32] * DEPTH


@distributed(ranks=2)
def test_traffic_of_the_other_sharding_strategies():
    def moved(**settings):
        training = warmed_up(**settings)
        kept = sum(unit.present_bytes for unit in training[1].runtime.keep.between_batches.kept)
        with tracing() as trace:
            step(*training)
        return [nbytes / DEPTH for nbytes in (kept + trace.nbytes("gather"), *map(trace.nbytes, ("reduce", "average")))]

    weights, gradients = sizes(4, 4)
    assert moved(reshard_after_forward=False) == [weights, gradients, 0]
    assert moved(replicate=True) == [0, 0, gradients]


@distributed(ranks=3)
@pytest.mark.parametrize(("settings", "itemsizes"), [({}, (4, 4)), (LOW, (2, 4)), (ALL, (2, 2))], ids=str)
def test_nothing_is_idle_as_backward_starts(settings, itemsizes):
    ranks, seen = dist.get_world_size(), []
    with live_buffers() as buffers:
        module, engine, optimizer = warmed_up(**settings)
        step(
            module, engine, optimizer, lambda: seen.append((buffers.nbytes, gathered(engine), gradient_shards(engine)))
        )
    masters, gradients = (DEPTH * nbytes // ranks for nbytes in sizes(4, 4))
    assert seen == [(masters + sizes(*itemsizes)[0], [str(DEPTH - 1)], [])]
    assert buffers.nbytes == masters + gradients


@distributed(ranks=3)
def test_forward_runs_without_gradients_that_were_cleared_before_it():
    module, engine, optimizer = warmed_up()
    optimizer.zero_grad()
    with engine.batch():
        loss_of(module, False)
    assert not gradient_shards(engine)


@on_gpus(ranks=3)
def test_the_peak_is_the_shards_two_gathered_units_and_one_reduce():
    ranks, (weights, gradients) = dist.get_world_size(), sizes(2, 2)
    with live_buffers() as buffers:
        training = warmed_up(**ALL)
        buffers.peak = 0
        step(*training)
    shards = DEPTH * sum(sizes(4, 4)) // ranks
    # What is sent and what is received. A unit that has just arrived is in its rows and in its flat buffers.
    assert shards < buffers.peak <= shards + 3 * weights + 2 * gradients


@distributed(ranks=3)
@pytest.mark.parametrize("fused", [False, True])
def test_a_fused_optimizer_updates_the_other_units_beside_the_last_reduce(fused):
    calls, showing = [], update._showing

    def spied(optimizer, shown):
        calls.append((len(shown), bool(training[1].mesh.shard_group._pending)))
        return showing(optimizer, shown)

    training = warmed_up(partial(SGD, fused=fused), **LOW)
    with mock.patch.object(update, "_showing", spied):
        step(*training)
    assert calls == ([(2 * DEPTH - 2, True), (2, False)] if fused else [(2 * DEPTH, False)])


@distributed(ranks=2)
def test_reduces_do_not_pile_up_where_no_gather_waits_for_them():
    module, engine, optimizer = warmed_up(reshard_after_forward=False)
    in_flight, shards = [], engine.mesh.shard_group  # a hook that held the engine would keep it alive
    for layer in module:
        layer.trained.weight.register_hook(lambda _: in_flight.append(len(shards._pending)))
    step(module, engine, optimizer)
    assert in_flight == [0] + [1] * (DEPTH - 1)
