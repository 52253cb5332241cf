"""Fabric programs, with DDP as their oracle."""

import lightning as L
import torch
from lightning.fabric.strategies import DDPStrategy
from torch import nn
from torch.nn import functional as F

from lightning_fsdp_ext.fabric import FSDPExtStrategy
from tests.support.parity import SGD, Block, Net, assert_close, batch, build, gradients, placement, weights


def ours(**options):
    return FSDPExtStrategy(**{"auto_wrap_policy": {Block}, **options})


def launched(strategy, kind=L.Fabric, **options):
    fabric = kind(strategy=strategy, **{**placement(), **options})
    fabric.launch()
    return fabric


def loss_of(model, step):
    return F.mse_loss(model(x := batch(step)), x[:, :3].to(torch.get_default_dtype()))


def train(fabric, model, optimizer, steps=range(3), window=1, **clipping):
    """Returns the gradients of each step."""
    seen = []
    for step in steps:
        for index in range(window):
            with fabric.no_backward_sync(model, enabled=index < window - 1):
                fabric.backward(loss_of(model, window * step + index))
        if clipping:
            fabric.clip_gradients(model, optimizer, **clipping)
        seen.append(gradients(model.module))
        optimizer.step()
        optimizer.zero_grad()
    return seen


def program(fabric, net=Net, make_optimizer=SGD, **options):
    module = build(net)
    model, optimizer = fabric.setup(module, make_optimizer(module.parameters()))
    return train(fabric, model, optimizer, **options), weights(model)


def assert_like_ddp(run, strategy=ours, unused=False, tolerance=1e-5, plugins=list, **options):
    """`run(fabric)` returns all that must be equal."""
    expected = run(launched(DDPStrategy(find_unused_parameters=unused), plugins=plugins(), **options))
    assert_close(run(launched(strategy(), plugins=plugins(), **options)), expected, tolerance)


class Masked(Net):
    def __init__(self):
        super().__init__()
        self.table = nn.Embedding(9, 3, padding_idx=1)
        self.gain = nn.Parameter(torch.empty(3))
        self.gain.data.fill_(0.5)
        self.register_buffer("mask", torch.arange(3.0), persistent=False)

    def forward(self, x):
        return super().forward(x) * self.mask * self.gain + self.table.weight.sum(0)
