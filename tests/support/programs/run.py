"""Runs a program under DDP and under the strategy, on one rank of a group."""

import warnings
from contextlib import ExitStack
from functools import partial

import lightning as L
import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.fsdp.wrap import size_based_auto_wrap_policy
from torch.nn import functional as F
from torch.utils.data import DataLoader

from lightning_fsdp_ext import FSDPExtStrategy
from tests.support import parity
from tests.support.programs.data import leaves_parameters_unused
from tests.support.programs.hooks import BETWEEN, Actor
from tests.support.programs.modules import Block, Network

TOLERANCE = 1e-9


class InvalidProgram(Exception):
    """The generator's fault, and not the strategy's."""


class Own(torch.optim.Optimizer):
    """Not elementwise: it takes norms and means of rows."""

    def __init__(self, params):
        super().__init__(params, {"lr": 0.1})

    @torch.no_grad()
    def step(self, closure):
        with torch.enable_grad():
            closure()
        for p in (p for p in self.param_groups[0]["params"] if p.grad is not None):
            if not self.state[p]:
                self.state[p]["momentum"] = torch.zeros_like(p)
            momentum = self.state[p]["momentum"].mul_(0.8).add_(p.grad - 0.5 * p.grad.mean(-1, keepdim=True))
            p.sub_(momentum * ((1 + p.norm()) / (1 + momentum.norm())), alpha=self.defaults["lr"])


OPTIMIZERS = {"sgd": parity.SGD, "sgd_foreach": partial(parity.SGD, foreach=True), "adamw": parity.ADAMW, "own": Own}


class Task(L.LightningModule):
    def __init__(self, program):
        super().__init__()
        self.program, self.network, self.seen = program, Network(program), {}
        self.body, self.head = self.network.body, self.network.head
        self.actors = [Actor(hook, self) for hook in program.hooks]

    def see(self, what, values):
        """In order, so that the first difference is the earliest."""
        for name, value in values.items() if isinstance(values, dict) else enumerate(values):
            self.seen[f"{what}[{name}] at batch {self.network.batch} (#{len(self.seen)})"] = parity.plain(value)

    def act(self, at):
        for actor in self.actors:
            actor.act(at)

    def loss(self, batch):
        x, y = batch
        return F.mse_loss(self.head(self.body(x)), y) + self.network.penalty(x)

    def training_step(self, batch, batch_idx):
        with ExitStack() as stack:
            for actor in self.actors:
                stack.enter_context(actor.around_forward())
            loss = self.loss(batch)
        self.see("loss", [loss])
        return loss

    def validation_step(self, batch, batch_idx):
        self.see("validation loss", [self.loss(batch)])

    def on_train_start(self):
        if self.network.batch == 0:
            kernels = [p for p in self.network.params if p.dim() == 4]
            self.see("layout", [torch.tensor(p.is_contiguous(memory_format=torch.channels_last)) for p in kernels])

    def on_train_batch_start(self, *_):
        self.act("batch_start")

    def on_train_batch_end(self, *_):
        self.act("batch_end")
        self.network.batch += 1

    def on_train_epoch_end(self):
        self.act("epoch_end")

    def on_train_end(self):
        for actor in self.actors:
            actor.finish()

    def configure_optimizers(self):
        return OPTIMIZERS[self.program.optimizer](self.parameters())


class BeforeStep(L.Callback):
    """Apart from the module, since step_in_backward refuses whatever has this hook."""

    def on_before_optimizer_step(self, trainer, task, optimizer):
        if task.program.watch:
            task.see("gradient", dict(sorted((name, p.grad) for name, p in task.named_parameters())))
        task.act("before_step")


def ddp(task):
    return parity.ddp(unused=leaves_parameters_unused(task.program))


def ours(task):
    program, network, size = task.program, task.network, dist.get_world_size()
    policies = {
        "auto": "auto",
        "blocks": {Block},
        "nodes": [module for _, module in network.made],
        "marked": network.marked("unit"),
        "linears": {nn.Linear},
        "size": partial(size_based_auto_wrap_policy, min_num_params=program.width * program.hidden),
    }
    same = (
        "sharding_strategy forward_prefetch backward_prefetch accumulation gather_budget cpu_offload step_in_backward"
    )
    return FSDPExtStrategy(
        auto_wrap_policy=policies[program.wrap] or "auto",
        activation_checkpointing_policy="auto" if program.recompute_auto else network.marked("recomputed") or None,
        ignored_modules=network.marked("ignored") or None,
        device_mesh=(2, size // 2) if "HYBRID" in program.sharding_strategy and size % 2 == 0 else None,
        **{key: getattr(program, key) for key in same.split()},
    )


def batches(program, count, seed):
    draw = partial(torch.randn, dtype=torch.float64, generator=torch.Generator().manual_seed(seed + dist.get_rank()))
    return DataLoader([(draw(2, 3, program.width), draw(2, 3, program.hidden)) for _ in range(count)], batch_size=None)


def fit(task, strategy, seed):
    program = task.program
    trainer = parity.trainer(
        strategy(task),
        precision="64-true",
        use_distributed_sampler=False,
        max_epochs=program.epochs,
        accumulate_grad_batches=program.accumulate,
        gradient_clip_val={"": None, "norm": 0.3, "value": 0.05}[program.clip],
        gradient_clip_algorithm=program.clip or None,
        limit_val_batches=int(program.validate),
        callbacks=[] if program.step_in_backward else [BeforeStep()],
    )
    count = program.steps * program.accumulate - (program.accumulate > 2)  # windows of three end with a short one
    trainer.fit(task, batches(program, count, seed), batches(program, 1, seed + 100))
    if strategy is ddp:
        _check_replicas(task)


def _check_replicas(task):
    own = torch.cat([p.detach().flatten() for p in task.network.params]).to(parity.device())
    first = own.clone()
    dist.broadcast(first, 0)
    assert own.isfinite().all(), "the weights are not finite"
    assert torch.equal(own, first), "DDP's replicas differ"


def observe(program, strategy):
    with warnings.catch_warnings(record=True) as caught:
        task = parity.build(partial(Task, program))
        fit(task, strategy, seed=0)
        if program.between:
            if not program.between_alone or dist.get_rank() == 0:
                BETWEEN[program.between](task)
            fit(task, strategy, seed=1000)
        task.see("weight", dict(sorted(task.state_dict().items())))
    return task.seen, {str(warning.message) for warning in caught}


def difference(program, strategy=ours):
    """The first thing that this rank sees otherwise than under DDP, or None."""
    try:
        expected, expected_warnings = observe(program, ddp)
    except Exception as error:
        raise InvalidProgram(f"It fails under DDP: {error}") from error
    actual, actual_warnings = observe(program, strategy)
    for (name, value), (expected_name, expected_value) in zip(actual.items(), expected.items(), strict=False):
        if name != expected_name:
            return f"Mismatch: {name} in place of {expected_name}"
        try:
            parity.assert_close(value, expected_value, TOLERANCE)
        except (AssertionError, TypeError) as error:
            return f"Mismatch: {name}: {' '.join(str(error).split())}"
    if len(actual) != len(expected):
        return f"Mismatch: {len(actual)} values in place of {len(expected)}"
    return next((f"Warning: {message}" for message in sorted(actual_warnings - expected_warnings)), None)
