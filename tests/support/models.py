"""Models and tasks that tests in several folders use."""

import torch
import torch.distributed as dist
import torchmetrics
from torch import nn
from torch.utils.checkpoint import checkpoint

from tests.support.parity import (
    WIDTH,
    Block,
    Net,
    Task,
)


class Odd(Net):
    """Tied, scalar, empty, frozen, integer and tiny parameters, and one of the root's own."""

    def __init__(self):
        super().__init__()
        self.blocks[2].up.weight = self.blocks[0].up.weight
        self.blocks[1].down.requires_grad_(False)
        self.blocks[1].register_parameter("order", nn.Parameter(torch.randperm(3), requires_grad=False))
        self.scale = nn.Parameter(torch.rand(()))
        self.empty = nn.Parameter(torch.empty(0, 3))
        self.pair = nn.Parameter(torch.randn(2))
        self.shift = nn.Parameter(torch.randn(1, 3))

    def forward(self, x):
        x = super().forward(x)[:, self.blocks[1].order]
        return x * self.scale + self.empty.sum(0) + self.pair.prod() + self.shift


class Grouped(Task):
    def configure_optimizers(self):
        groups = [
            {"params": [p for p in self.parameters() if p.ndim >= 2], "weight_decay": 0.5},
            {"params": [p for p in self.parameters() if p.ndim < 2], "weight_decay": 0.0},
        ]
        optimizer = self.make_optimizer(groups)
        scheduler = torch.optim.lr_scheduler.OneCycleLR(optimizer, 0.05, total_steps=5)
        return {"optimizer": optimizer, "lr_scheduler": {"scheduler": scheduler, "interval": "step"}}


class Normalized(Task):
    def __init__(self):
        super().__init__(
            lambda: nn.Sequential(nn.Linear(5, WIDTH), nn.BatchNorm1d(WIDTH), Block(), nn.Linear(WIDTH, 3))
        )
        self.register_buffer("offset", torch.randn(3))
        self.error = torchmetrics.MeanSquaredError()
        self.seen = []

    def forward(self, x):
        self.seen.append(self.net[1].running_mean.clone())
        return self.net(x) + self.offset

    def validation_step(self, batch, batch_idx):
        super().validation_step(batch, batch_idx)
        self.error(self(batch[0]), batch[1])
        self.log("error", self.error)


def gpt2():
    from transformers import GPT2Config, GPT2LMHeadModel

    return GPT2LMHeadModel(GPT2Config(vocab_size=37, n_positions=8, n_embd=18, n_layer=3, n_head=2))


class NextToken(Task):
    def loss(self, batch):
        tokens = (batch[0].abs() * 100).long() % 37
        return self.net(input_ids=tokens, labels=tokens).loss


class Experts(Block):
    def __init__(self):
        super().__init__()
        self.experts = nn.ModuleList(nn.Linear(WIDTH, WIDTH) for _ in range(4))
        self.gains = nn.ParameterList(torch.tensor(1.0) for _ in range(4))

    def forward(self, x):
        choice = int(x.abs().sum() * 10) % 4
        return super().forward(self.experts[choice](x) * self.gains[choice])


class Wandering(Net):
    """Each rank picks its own blocks, in its own order. At first all go alike, so that forecasts form."""

    calls = 0

    def forward(self, x):
        self.calls += 1
        generator = torch.Generator().manual_seed(100 * self.calls + dist.get_rank())
        order = torch.randperm(3, generator=generator)[: torch.randint(4, (), generator=generator)]
        x = self.stem(x)
        for index in order if self.calls > 3 else range(3):
            x = self.blocks[index](x)
        return self.head(x)


class Talking(Net):
    """Makes collectives of its own between blocks. After some steps alike, one rank skips a block."""

    calls = 0

    def total(self, x):
        dist.all_reduce(x)
        return x

    def forward(self, x):
        self.calls += 1
        x = self.stem(x)
        for index, block in enumerate(self.blocks):
            x = x + 0.1 * self.total(x.detach().mean(0))
            if self.calls < 5 or (index + self.calls + dist.get_rank()) % 3:
                x = block(x)
        return self.head(x)


class Routed(Net):
    route = (0, 1, 2)

    def forward(self, x):
        x = self.stem(x)
        for index in self.route:
            x = self.blocks[index](x)
        return self.head(x)


class Inside(Block):
    reentrant = False

    def forward(self, x):
        return checkpoint(super().forward, x, use_reentrant=self.reentrant)


class Recomputed(Net):
    def __init__(self, where, reentrant):
        super().__init__(Inside if where == "inside" else Block, depth=4)
        self.where, self.reentrant = where, reentrant
        for block in self.blocks:
            block.reentrant = reentrant

    def forward(self, x):
        x = self.stem(x)
        parts = self.blocks if self.where != "across" else [nn.Sequential(*self.blocks[i : i + 2]) for i in (0, 2)]
        for part in parts:
            x = part(x) if self.where == "inside" else checkpoint(part, x, use_reentrant=self.reentrant)
        return self.head(x)


class Overflowing(Task):
    """Only one tiny tensor trains, so some ranks have an empty local shard of it. One rank overflows at one step."""

    def __init__(self, optimizer):
        super().__init__(optimizer=optimizer)
        self.requires_grad_(False)
        self.net.head.weight.requires_grad_()
        self.seen = []

    def training_step(self, batch, batch_idx):
        self.seen.append(self.trainer.scaler.get_scale())
        return self.loss(batch) * (1e30 if (batch_idx, dist.get_rank()) == (1, 1) else 1)

    def on_before_optimizer_step(self, optimizer):
        self.trainer.callbacks[0].gradients[-1] = {}  # they hold NaN


def tie_by_data(net):
    first, second, third = net.blocks
    second.up.weight.data = first.up.weight.data
    third.down.weight = nn.Parameter(third.up.weight.t())
    net.head.bias = nn.Parameter(net.stem.bias[2:5])
    new_layer = nn.Linear(first.down.in_features, first.down.out_features, bias=False)
    new_layer.weight.data = first.down.weight.data
    second.down = new_layer
    return net
