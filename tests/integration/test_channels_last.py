"""Weights keep their order in memory."""

from functools import partial

import pytest
import torch
from lightning.pytorch.callbacks import LambdaCallback
from torch import nn

from lightning_fsdp_ext import load_checkpoint
from tests.support.harness import distributed
from tests.support.parity import (
    ADAMW,
    Task,
    assert_close,
    assert_like_ddp,
    build,
    ddp,
    fit,
    loader,
    ours,
    trainer,
    weights,
)

LAST = {"memory_format": torch.channels_last}


class Convolutions(nn.Module):
    def __init__(self, last=True):
        super().__init__()
        self.layers = nn.Sequential(nn.Conv2d(5, 11, (3, 2), padding=1), nn.Tanh(), nn.Conv2d(11, 3, 3, padding=1))
        self.mix = nn.Parameter(torch.randn(3, 3).t())
        self.to(**LAST) if last else None

    def forward(self, x):
        y = self.layers((x[..., None, None] * torch.arange(6.0).view(2, 3).cos()).contiguous())
        assert y.is_contiguous(**LAST) and not y.is_contiguous()  # which only the weights can have caused
        return y.mean((2, 3)) @ self.mix


class Strided(Task):
    def on_before_optimizer_step(self, optimizer):
        self.seen = [(param.stride(), param.grad.stride(), (param * 2).stride()) for param in self.parameters()]
        self.seen += [param.detach() + torch.arange(param.numel()).view(param.shape) for param in self.parameters()]
        self.seen += [(param.detach().contiguous() + param.grad).cpu() for param in self.parameters()]


@distributed(ranks=3)
@pytest.mark.parametrize("optimizer", [ADAMW, torch.optim.Adafactor], ids=["adamw", "adafactor"])
def test_it_is_kept(optimizer):
    assert_like_ddp(partial(Strided, Convolutions, optimizer), partial(ours, auto_wrap_policy="auto"))


@distributed(ranks=2)
def test_a_callback_can_ask_for_it():
    convert = LambdaCallback(on_fit_start=lambda trainer, module: module.to(**LAST))
    make = partial(Task, partial(Convolutions, last=False))
    actual = fit(make, ours(auto_wrap_policy="auto"), callbacks=lambda: [convert])
    assert_close(actual, fit(partial(Task, Convolutions), ddp()))


@distributed(ranks=3)
@pytest.mark.parametrize("kind", ["full", "sharded"])
def test_saving_and_resuming(kind, tmp_path):
    def run(epochs, ckpt_path=None):
        module = build(partial(Task, Convolutions, ADAMW))
        fitter = trainer(ours(auto_wrap_policy="auto", state_dict_type=kind), max_epochs=epochs)
        fitter.fit(module, loader(2), ckpt_path=ckpt_path)
        return fitter, weights(module)

    fitter, first = run(1)
    fitter.save_checkpoint(tmp_path / "saved")
    assert_close(
        {key: value.clone() for key, value in load_checkpoint(tmp_path / "saved")["state_dict"].items()}, first
    )
    assert_close(run(2, tmp_path / "saved")[1], run(2)[1])
