"""Gradients that travel in the low dtype have the sums of an fp32 reduce."""

from functools import partial

import pytest
import torch
import torch.distributed as dist
from torch import nn

from tests.support.harness import on_cpus_and_gpus, on_gpus
from tests.support.hostile import tracing
from tests.support.models import Experts, Talking, Wandering
from tests.support.parity import SGD, WIDTH, Block, Language, Net, Task, casting_all, ddp, fit, fp16_mixed, loader, ours

# The weights stay put, so that no rounding of one can magnify the last bit of a sum.
STILL = partial(SGD, lr=0.0)


class Twice(Block):
    def forward(self, x):
        return super().forward(super().forward(x))


class Tied(Block):
    def __init__(self):
        super().__init__()
        self.first, self.second = nn.Linear(WIDTH, WIDTH), nn.Linear(WIDTH, WIDTH)
        self.second.weight = self.first.weight

    def forward(self, x):
        return super().forward(self.second(self.first(x).tanh()))


class Penalized(Block):
    """On one rank a matrix also has a gradient that really is fp32."""

    def forward(self, x):
        with torch.autocast(x.device.type, enabled=False):
            penalty = self.up.weight.square().mean() if dist.get_rank() == 1 else 0
        return super().forward(x) + penalty


class Hooked(Net):
    def __init__(self):
        super().__init__()
        self.blocks[1].up.weight.register_hook(lambda grad: grad / 3)


class Straying(Wandering):
    calls = 1


NETS = {
    "plain": Net,
    "tied head": Language,
    "block used twice": partial(Net, Twice),
    "tied inside a block": partial(Net, Tied),
    "fp32 on one rank": partial(Net, Penalized),
    "hooked": Hooked,
    "experts": partial(Net, Experts),
    "blocks in any order": Straying,
    "own collectives": Talking,
}


def assert_fp32_sums(net, strategy=ours, **options):
    make, options = partial(Task, net, STILL), {"data": partial(loader, 6), **options}
    expected = fit(make, ddp(unused=True), **options)["gradients"]
    with tracing() as trace:
        actual = fit(make, strategy(), **options)["gradients"]
    # One rounding to bf16 would be off by 4e-3 of the value, and one to fp16 by 5e-4.
    torch.testing.assert_close(actual, expected, rtol=1e-5, atol=1e-6)
    return {event.summed_in for event in trace.of("reduce")}


@on_gpus(ranks=3)
@pytest.mark.parametrize("net", NETS)
def test_sums(net):
    strategy = partial(ours, auto_wrap_policy={Block, nn.Embedding})
    for window in (1, 3):
        summed_in = assert_fp32_sums(NETS[net], strategy, accumulate_grad_batches=window, precision="bf16-mixed")
        assert None in summed_in or net == "block used twice"
        assert summed_in <= {None, torch.float32}


@on_cpus_and_gpus()
@pytest.mark.parametrize("options", [{}, {"accumulation": "local"}, {"cpu_offload": True}], ids=str)
def test_with_a_loss_scale_and_accumulation(options):
    def plugins():
        return [fp16_mixed(256.0)]

    assert_fp32_sums(Language, partial(ours, **options), plugins=plugins, accumulate_grad_batches=2)


@on_gpus(ranks=4)
def test_with_replicas():
    strategy = partial(ours, sharding_strategy="HYBRID_SHARD", device_mesh=(2, 2))
    assert assert_fp32_sums(Net, strategy, accumulate_grad_batches=2, precision="bf16-mixed") == {None}


@on_gpus()
def test_a_sum_that_the_low_dtype_cannot_hold():
    class Huge(Task):
        def loss(self, batch):
            return self.net.head(torch.ones(1, WIDTH, device=self.device)).float().sum() * 60000

    def plugins():
        return [fp16_mixed(1.0)]

    (step,) = fit(partial(Huge, Net, STILL), ours(), data=partial(loader, 1), plugins=plugins)["gradients"]
    assert (step["net.head.weight"] == 60000).all()


@on_gpus()
def test_a_tied_head_and_its_embedding_are_reduced_apart_in_the_low_dtype():
    with tracing() as trace:
        fit(partial(Task, Language), casting_all(), data=partial(loader, 1), precision="bf16-mixed")
    table = [(event.nbytes, event.summed_in) for event in trace.of("reduce") if event.unit == "(root)"]
    assert table == [(2 * 384 * WIDTH, None)] * 2
