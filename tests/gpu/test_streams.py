"""Modules on side streams, with the waits that torch asks for. A race fails the test."""

from functools import partial

import pytest
import torch
from torch import nn

from tests.support.harness import on_gpus
from tests.support.parity import WIDTH, Block, Task, assert_like_ddp, ours

pytestmark = pytest.mark.filterwarnings("ignore:The AccumulateGrad node's stream does not match")  # also under DDP


class Towers(nn.Module):
    def __init__(self):
        super().__init__()
        self.stem = nn.Linear(5, WIDTH)
        self.first = nn.Sequential(Block(), Block(), nn.Linear(WIDTH, 1))
        self.second = nn.Sequential(Block(), Block())
        self.head = nn.Linear(WIDTH, 3)
        self.side = torch.cuda.Stream()

    def forward(self, x):
        main, x = torch.cuda.current_stream(), self.stem(x)
        self.side.wait_stream(main)
        x.record_stream(self.side)
        with torch.cuda.stream(self.side):
            first = self.first(x) + self.head.bias.sum()
        second = self.second(x)
        main.wait_stream(self.side)
        first.record_stream(main)
        return self.head(first + second)


class AllOnOneSide(Task):
    def training_step(self, batch, batch_idx):
        main, side = torch.cuda.current_stream(), torch.cuda.Stream()
        side.wait_stream(main)
        with torch.cuda.stream(side):
            for tensor in batch:
                tensor.record_stream(side)
            loss = self.loss(batch)
        main.wait_stream(side)
        loss.record_stream(main)
        return loss


@on_gpus()
@pytest.mark.parametrize(
    ("options", "of_trainer"),
    [
        ({}, {}),
        ({"auto_wrap_policy": None}, {"accumulate_grad_batches": 2}),
        ({"activation_checkpointing_policy": {Block}, "accumulation": "local"}, {"accumulate_grad_batches": 2}),
        ({"cpu_offload": True}, {"gradient_clip_val": 0.1}),
    ],
)
@pytest.mark.parametrize("make", [partial(Task, Towers), AllOnOneSide])
def test_a_side_stream_gives_ddps_numbers(make, options, of_trainer):
    assert_like_ddp(make, partial(ours, **options), **of_trainer)


@on_gpus(ranks=3)
def test_so_it_does_in_mixed_precision():
    assert_like_ddp(partial(Task, Towers), precision="bf16-mixed", tolerance=1e-2)
