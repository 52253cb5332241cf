"""What the tests of GradientMonitor share: a logger that remembers, and the same statistics by hand."""

from functools import partial

import lightning as L
import pytest
import torch
from lightning.pytorch.loggers import Logger
from matplotlib.image import imread
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

from tests.support import parity
from tests.support.parity import Task


class Awkward(parity.Net):
    """With zeros in a gradient, and a single-element, an unused, a frozen and a tied parameter."""

    def __init__(self):
        super().__init__()
        self.gain = nn.Parameter(torch.tensor(1.5))
        self.unused = nn.Linear(2, 2)
        self.head.bias.requires_grad_(False)
        self.blocks[2].up.weight = self.blocks[0].up.weight

    def forward(self, x):
        return self.gain * super().forward(x * torch.tensor([1, 0, 1, 0, 1]))


class Memory(Logger):
    """Unlike the stock loggers, it listens on every rank."""

    name, version = "memory", 0

    def __init__(self):
        super().__init__()
        self.logs = {}

    def log_metrics(self, metrics, step=None):
        assert step not in self.logs
        self.logs[step] = metrics

    def log_hyperparams(self, params):
        pass


def by_hand(grads, weights, group=str):
    names = [name for name, grad in grads.items() if grad is not None]
    groups = {"total": names} | {group(name): [n for n in names if group(n) == group(name)] for name in names}
    logs = {}
    for key, members in groups.items():
        grad, weight = (
            torch.cat([t[name].to_dense().double().flatten() for name in members]) for t in (grads, weights)
        )
        logs[f"grad_norm/{key}"] = grad.norm().item()
        logs[f"grad_max/{key}"] = grad.abs().max().item()
        logs[f"grad_zeros/{key}"] = (grad == 0).double().mean().item()
        if weight.any():
            logs[f"grad_to_weight/{key}"] = (grad.norm() / weight.norm()).item()
    return logs


class ByHand(L.Callback):
    def __init__(self, group=str):
        self.group, self.logs, self.dtypes = group, {}, set()

    def on_before_optimizer_step(self, trainer, module, optimizer):
        grads = parity.gradients(module)
        self.dtypes |= {grad.dtype for grad in grads.values() if grad is not None}
        self.logs[trainer.global_step] = by_hand(grads, parity.weights(module), self.group)


class Poison(L.Callback):
    """Sets the last element of some gradients, which only one rank holds."""

    def __init__(self, values, steps):
        self.values, self.steps = values, steps

    def on_before_optimizer_step(self, trainer, module, optimizer):
        if trainer.global_step in self.steps:
            for name, value in self.values.items():
                module.get_parameter(name).grad.view(-1)[-1] = value


def monitored(make, strategy, callbacks, **options):
    logger = Memory()
    parity.trainer(strategy, logger=logger, callbacks=callbacks, **options).fit(parity.build(make), parity.loader())
    return logger.logs


def one_device(module, callbacks, folder):
    logger = Memory()
    quiet = {"enable_checkpointing": False, "enable_progress_bar": False, "enable_model_summary": False}
    fitter = L.Trainer(
        accelerator="cpu",
        max_epochs=1,
        limit_val_batches=0,
        logger=logger,
        callbacks=callbacks,
        default_root_dir=folder,
        **quiet,
    )
    fitter.fit(module, DataLoader(TensorDataset(torch.randn(4, 5), torch.randn(4, 3))))
    return fitter, logger.logs


def assert_logs_equal(actual, expected):
    assert list(actual) == list(expected) != []
    for step in expected:
        assert actual[step] == pytest.approx(expected[step], rel=1e-5)


AWKWARD = partial(Task, Awkward)


def has_red(folder):
    pixels = torch.tensor(imread(folder / "gradient_flow.png"))
    return bool((pixels == torch.tensor([1, 0, 0, 1])).all(-1).any())
