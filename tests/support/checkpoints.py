"""A run that has every kind of state, and ways to look at what it saved."""

import os
import time

import lightning as L
import pytest
import torch
import torch.distributed as dist
from lightning.pytorch.callbacks import Checkpoint
from torch import nn

from tests.support.harness import TIMEOUT, join_group, processes_for
from tests.support.parity import ADAMW, Block, Net, Task, build, loader, ours, plain, trainer, weights

FORMATS = pytest.mark.parametrize("kind", ["full", "sharded"])


class Rich(Net):
    """With a tie, buffers, a frozen weight, a scalar and a weight of three dimensions."""

    def __init__(self):
        super().__init__()
        self.blocks[2].up.weight = self.blocks[0].up.weight
        self.blocks[1].down.weight.requires_grad_(False)
        self.norm = nn.BatchNorm1d(5)
        self.cube = nn.Parameter(torch.randn(7, 9, 5))
        self.scale = nn.Parameter(torch.tensor(1.0))

    def forward(self, x):
        return super().forward(self.norm(x) + self.cube.mean((0, 1))) * self.scale


class Run(Task):
    def __init__(self, net=Rich, optimizer=ADAMW):
        super().__init__(net, optimizer)

    def configure_optimizers(self):
        # Not in the model's order, so that numbers and names can be confused.
        params = list(self.parameters())
        groups = [{"params": params[1::2]}, {"params": params[::2], "lr": 0.01}]
        optimizer = self.make_optimizer(groups)
        schedule = torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.9)
        return {"optimizer": optimizer, "lr_scheduler": {"scheduler": schedule, "interval": "step"}}


class Small(Task):
    def __init__(self):
        super().__init__(lambda: nn.Sequential(nn.Linear(5, 5), Block(5), nn.Linear(5, 3)), ADAMW)


class Average(L.Callback):
    """A hand-written EMA, whose tensors are sharded."""

    def __init__(self):
        self.values = None

    def on_train_batch_end(self, trainer, module, *args):
        params = [param.detach() for param in module.parameters()]
        self.values = [0.5 * old + 0.5 * new for old, new in zip(self.values or params, params, strict=True)]

    def state_dict(self):
        return {"values": self.values}

    def load_state_dict(self, state):
        self.values = state["values"]


def strategy(kind, **options):
    return ours(state_dict_type=kind, **options)


def train(chosen, make=Run, epochs=1, path=None, callbacks=(), weights_only=None, **options):
    saves = any(isinstance(callback, Checkpoint) for callback in callbacks)
    fitter = trainer(chosen, max_epochs=epochs, callbacks=list(callbacks), enable_checkpointing=saves, **options)
    fitter.fit(build(make), loader(2), loader(1), ckpt_path=path, weights_only=weights_only)
    return fitter


def state(fitter):
    """The weights and the optimizers' state, whole."""
    optimizers = [optimizer.state_dict()["state"] for optimizer in fitter.optimizers]
    moments = [{key: {name: plain(v) for name, v in entry.items()} for key, entry in o.items()} for o in optimizers]
    return {"weights": weights(fitter.lightning_module), "moments": moments}


def saved_state(checkpoint):
    return {"weights": checkpoint["state_dict"], "moments": [o["state"] for o in checkpoint["optimizer_states"]]}


def assert_same(actual, expected):
    torch.testing.assert_close(actual, expected, rtol=0, atol=0)


def on_first_rank(action):
    dist.barrier()
    if dist.get_rank() == 0:
        action()
    dist.barrier()


def run_ranks(body, size, folder, *args, timeout=TIMEOUT, backend="gloo"):
    """Run `body` in new processes, which may die. Once one has failed, so do the others. Returns the exit codes."""
    context = processes_for(backend)
    store = os.path.join(folder, f"store-{time.monotonic_ns()}")
    processes = [context.Process(target=_rank, args=(body, rank, size, store, backend, args)) for rank in range(size)]
    for process in processes:
        process.start()
    deadline = time.monotonic() + timeout
    try:
        for process in processes:
            process.join(max(0, deadline - time.monotonic()))
        assert not any(process.is_alive() for process in processes), f"still running after {timeout} s"
        return [process.exitcode for process in processes]
    finally:
        for process in processes:
            process.kill()
            process.join()


def _rank(body, rank, size, store, backend, args):
    join_group(rank, size, backend, store, seconds=50)
    body(*args)


class Statistics(L.Callback):
    """A mean of the weights that is updated in place, and one of the gradients that is made anew."""

    state_key = "statistics"

    def __init__(self, take=lambda tensor: tensor):
        self.means, self.squares, self.take = None, None, take

    def on_before_optimizer_step(self, trainer, module, optimizer):
        params = list(module.parameters())
        self.means = self.means or [param.detach().clone() for param in params]
        self.squares = self.squares or [torch.zeros_like(param.grad) for param in params]
        torch._foreach_lerp_(self.means, [param.detach() for param in params], 0.5)
        self.squares = [0.5 * old + param.grad**2 for old, param in zip(self.squares, params, strict=True)]

    def state_dict(self):
        return {"means": self.means, "squares": self.squares}

    def load_state_dict(self, state):
        self.means, self.squares = ([self.take(each) for each in state[key]] for key in ("means", "squares"))

    def values(self):
        return list(map(plain, self.means + self.squares))


class Trouble(L.Callback):
    """Acts in the second epoch, on some ranks."""

    def __init__(self, ranks, action):
        self.ranks, self.action = ranks, action

    def on_before_backward(self, trainer, module, loss):
        if trainer.global_step == 3 and trainer.global_rank in self.ranks:
            self.action(trainer)


def raise_first_cause(trainer):
    raise ArithmeticError("the first cause")


class Counted(Task):
    """Every part of its checkpoint tells which save it is from."""

    def __init__(self, number=0):
        super().__init__(lambda: nn.Linear(40, 40))
        self.number = number
        nn.init.constant_(self.net.weight, number)

    def on_save_checkpoint(self, checkpoint):
        checkpoint["number"] = self.number


def save_number(kind, path, number):
    fitter = trainer(strategy(kind, auto_wrap_policy="auto"), limit_val_batches=0)
    fitter.validate(Counted(number), loader(1), verbose=False)
    fitter.save_checkpoint(path)


class Varied(Net):
    def __init__(self):
        super().__init__()
        self.attention = nn.MultiheadAttention(12, 2)
        self.norm = nn.BatchNorm1d(4)
        self.tokens = nn.Embedding(40, 12, padding_idx=3)
        self.out = nn.Linear(12, 40, bias=False)
        self.out.weight = self.tokens.weight
        self.register_buffer("steps", torch.arange(5), persistent=False)

    def reset_parameters(self):
        nn.init.constant_(self.head.bias, 0.25)
        self.steps = torch.arange(5)


def validated(make, path=None, meta=True, **options):
    runner = trainer(strategy("full", **options))
    with torch.device("meta" if meta else "cpu"):
        module = build(make)
    runner.validate(module, loader(1), ckpt_path=path, verbose=False)
    return module
