"""Layers and losses that hand a sharded weight to a kernel of their own."""

from functools import partial

import pytest
import torch
import torch.nn.functional as F
from torch import nn

from tests.support import gpu
from tests.support.harness import distributed, on_gpus
from tests.support.parity import Task, assert_like_ddp, build, loader, ours, trainer


class Wide(nn.Module):
    """float8 needs sizes that 16 divides."""

    def __init__(self):
        super().__init__()
        self.up = nn.Linear(16, 32, bias=False)
        self.down = nn.Linear(32, 16)

    def forward(self, x):
        return x + self.down(self.up(x).tanh())


@distributed()
@pytest.mark.parametrize("compiled", [False, True])
def test_float8_under_mixed_precision(compiled):
    from torchao.float8 import Float8LinearConfig, convert_to_float8_training

    def net():
        torch.compiler.reset()
        blocks = nn.Sequential(Wide(), Wide())
        convert_to_float8_training(blocks, config=Float8LinearConfig(emulate=True))
        for block in blocks if compiled else ():
            block.compile(backend="aot_eager", fullgraph=True)
        return nn.Sequential(nn.Linear(5, 16), blocks, nn.Linear(16, 3))

    assert_like_ddp(partial(Task, net), partial(ours, auto_wrap_policy={Wide}), precision="bf16-mixed")


class Predicting(Task):
    """Its loss takes the head's weight, and never calls the head."""

    VOCABULARY = 1001

    def __init__(self, tied=False, chunked=True):
        super().__init__()
        self.table = nn.Embedding(self.VOCABULARY, 5)
        self.head = nn.Linear(3, self.VOCABULARY, bias=False)
        if tied:
            self.net.head = nn.Linear(self.net.head.in_features, 5)
            self.head = nn.Linear(5, self.VOCABULARY, bias=False)
            self.head.weight = self.table.weight
        self.options = nn.LinearCrossEntropyOptions(batch_chunk_size=3) if chunked else None

    def loss(self, batch):
        tokens = (batch[0].abs() * 200).long().flatten()
        hidden = self.net(self.table(tokens)).float()
        return F.linear_cross_entropy(hidden, self.head.weight, tokens.flip(0), options=self.options)


has_linear_cross_entropy = pytest.mark.skipif(not hasattr(F, "linear_cross_entropy"), reason="It came in torch 2.13.")


@has_linear_cross_entropy
@distributed()
@pytest.mark.parametrize("precision", ["32-true", "bf16-mixed"])
@pytest.mark.parametrize("tied", [False, True])
def test_a_loss_without_logits(tied, precision):
    assert_like_ddp(partial(Predicting, tied), precision=precision)


@has_linear_cross_entropy
@gpu.simulated_only
@on_gpus()
@pytest.mark.parametrize("tied", [False, True])
def test_a_loss_without_logits_saves_their_memory(tied):
    def peak(chunked):
        module = build(partial(Predicting, tied, chunked))
        torch.cuda.reset_peak_memory_stats()
        before = torch.cuda.memory_allocated()
        trainer(ours()).fit(module, loader(2, batch_size=16))
        return torch.cuda.max_memory_allocated() - before

    logits = 16 * 5 * Predicting.VOCABULARY * 4
    assert peak(chunked=True) < peak(chunked=False) - 2 * logits
