"""Options, layers and an oracle for the tests of dtypes."""

from functools import partial

import torch
from lightning.pytorch.callbacks import LambdaCallback
from torch import nn
from torch.nn import functional as F

from lightning_fsdp_ext import MixedPrecisionPolicy
from tests.support.harness import distributed
from tests.support.parity import (
    WIDTH,
    Block,
    Net,
    Task,
    average_by_hand,
)

BF16 = {"precision": "bf16-mixed"}
LOW_GRADS = MixedPrecisionPolicy(keep_low_precision_grads=True)
# With three ranks the order of a sum differs from DDP's in the last bit, which rounding to bf16 can magnify.
exact = distributed(ranks=2)


def rounding():
    """DDP with gradients rounded as a bf16 shard rounds them."""

    def round_all(_, module):
        average_by_hand(module)
        for param in module.parameters():
            param.grad.copy_(param.grad.bfloat16())

    return [LambdaCallback(on_after_backward=round_all)]


class Delicate(Block):
    """What goes wrong when all weights are gathered in bf16."""

    def __init__(self):
        super().__init__()
        self.table = nn.Embedding(4, WIDTH)
        self.batch_norm = nn.BatchNorm1d(WIDTH)
        self.router = nn.Linear(WIDTH, WIDTH)
        self.gain = nn.Parameter(torch.rand(WIDTH))
        self.order = nn.Parameter(torch.randperm(WIDTH), requires_grad=False)
        self.register_buffer("angles", torch.rand(WIDTH) * 1000, persistent=False)

    def forward(self, x):
        x = self.table(torch.arange(len(x))) + x
        assert x.dtype == torch.float32
        x = self.batch_norm(x)[:, self.order] * self.gain * self.angles.cos()
        with torch.autocast("cpu", enabled=False):
            gates = self.router(x).softmax(-1) + F.linear(x, self.router.weight.float()).sigmoid()
        return super().forward(x * gates)


class Encoded(Task):
    def __init__(self):
        super().__init__(partial(Net, Delicate))
        self.encoder = nn.Sequential(nn.Linear(5, 9), nn.GroupNorm(3, 9), nn.Linear(9, 5)).requires_grad_(False)

    def forward(self, x):
        with torch.autocast("cpu", enabled=False):
            x = self.encoder(x)
        return self.net(x)
