"""Ranks that write unlike things to one sharded tensor get DDP's numbers or an error, and never a mix of shards."""

import ctypes
from functools import partial

import pytest
import torch
import torch.distributed as dist
from lightning.pytorch.callbacks import LambdaCallback

from lightning_fsdp_ext import Unsupported
from tests.support.harness import distributed
from tests.support.parity import Task, assert_like_ddp, fit, ours, plain

# Each takes the tensor to write, two other sharded ones, and the rank. The values that go in have equal sums.
WRITES = {
    "bounds": lambda t, a, b, rank: t.clamp_(-0.01 * (1 + rank), 0.01 * (1 + rank)),
    "one bound": lambda t, a, b, rank: t.clamp_(-0.01 * (1 + rank), float("inf")),
    "operator": lambda t, a, b, rank: t.mul_(2.0) if rank else t.add_(2.0),
    "slice": lambda t, a, b, rank: t[: 1 + rank].zero_(),
    "operand": lambda t, a, b, rank: t.copy_(b if rank else a),
    "order": lambda t, a, b, rank: torch.nn.functional.threshold_(t, *((0.1, 0.2) if rank else (0.2, 0.1))),
}


def weights_of_blocks(module):
    return [block.up.weight for block in module.net.blocks]


class WritesGradient(Task):
    def on_after_backward(self):
        weight, first, second = weights_of_blocks(self)
        self.seen = []
        original = plain(weight.grad)
        for write in WRITES.values():
            weight.grad.copy_(original)
            write(weight.grad, first.grad, second.grad, self.global_rank)
            self.seen.append(plain(weight.grad))
            weight.grad = first.grad.clone()
        weight.grad = original


@distributed()
def test_each_rank_gets_the_gradient_that_it_wrote():
    assert_like_ddp(WritesGradient)


@distributed()
def test_unlike_writes_to_a_weight_are_refused():
    def on_train_start(trainer, module):
        weight, *others = weights_of_blocks(module)
        first, second = (other.detach().clone() for other in others)
        before = plain(weight)
        for write in WRITES.values():
            with pytest.raises(Unsupported, match="The ranks write different values"):
                write(weight.data, first, second, trainer.global_rank)
        with pytest.raises(Unsupported, match="The ranks write different values"):
            weight.data = second if trainer.global_rank else first
        assert torch.equal(plain(weight), before)

    fit(Task, ours(), callbacks=lambda: [LambdaCallback(on_train_start=on_train_start)], max_steps=1)


class Writing(torch.optim.Optimizer):
    def __init__(self, params, write):
        super().__init__(params, {})
        self.write = write

    def step(self, closure):
        loss = closure()
        for param in self.param_groups[0]["params"]:
            self.write(param.data, param.grad, param.data.clone(), dist.get_rank())
        return loss


@distributed()
def test_so_they_are_in_an_optimizers_step():
    for write in WRITES.values():
        with pytest.raises(Unsupported, match=r"different values in Writing\.step"):
            fit(partial(Task, optimizer=partial(Writing, write=write)), ours(), max_steps=1)


class TwoBackwards(Task):
    def __init__(self):
        super().__init__()
        self.automatic_optimization = False
        self.seen = []

    def training_step(self, batch, batch_idx):
        self.optimizers().zero_grad()
        for _ in range(2):
            self.manual_backward(self.loss(batch))
            self.seen.append(ctypes.c_float.from_address(self.net.head.weight.grad.data_ptr()).value)
        self.optimizers().step()


@distributed()
def test_a_pointer_to_a_gradient_shows_the_latest_backward():
    assert_like_ddp(TwoBackwards)
