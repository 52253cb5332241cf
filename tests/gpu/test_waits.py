"""A steady step waits for the GPU no more often than under DDP, and the checks that need its values still run."""

from functools import partial

import lightning as L
import pytest
import torch
import torch.distributed as dist
from torch import nn

from lightning_fsdp_ext import Unsupported
from tests.support import gpu
from tests.support.harness import on_gpus
from tests.support.parity import Block, Net, Task, assert_like_ddp, build, ddp, loader, ours, trainer


class Counting(L.Callback):
    def __init__(self, before_update=None):
        self.waits, self._before_update = [], before_update

    def on_train_batch_start(self, *args):
        self.waits.append(gpu.waits())

    @torch.no_grad()
    def on_before_optimizer_step(self, trainer, module, optimizer):
        if self._before_update:
            self._before_update(list(module.parameters()))


def waits_in_a_step(strategy, make=Task, before_update=None, **options):
    counting = Counting(before_update)
    trainer(strategy, callbacks=counting, **options).fit(build(make), loader(5))
    return counting.waits[-1] - counting.waits[-2]


class Product(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x, weight):
        ctx.save_for_backward(x, weight)
        return x @ weight.data.t()

    @staticmethod
    def backward(ctx, grad):
        x, weight = ctx.saved_tensors
        return grad.to(weight) @ weight, (grad.t() @ x.to(grad)).to(weight)


class Casting(Block):
    def forward(self, x):
        hidden = Product.apply(self.norm(x.float()).to(x.dtype) + x.data.mean(), self.up.weight)
        return x + torch.tanh(hidden) @ self.down.weight.t() + self.down.bias + self.up.bias.view(-1)[0]


def adaptively(params):
    for param in params:
        param.grad.mul_((0.1 * param.norm() / param.grad.norm()).clamp(max=1))


def out_of_place(params):
    for param in params:
        param.grad = param.grad / param.grad.norm().clamp(min=1)


def with_literals_and_statistics(params):
    for param in params:
        param.grad = torch.where(param.grad.isfinite(), param.grad, 0)
        param.mul_(param.abs() > 0.1 * param.abs().mean())


def by_one_scalar(params):
    scale = torch.nn.utils.get_total_norm([param.grad for param in params]).clamp(min=1)
    for param in params:
        param.grad.div_(scale)


class Normalised(torch.optim.Optimizer):
    def __init__(self, params):
        super().__init__(params, {})

    def step(self, closure):
        loss = closure()
        with torch.no_grad():
            for param in self.param_groups[0]["params"]:
                param.sub_(param.grad * (0.01 / param.grad.norm()))
        return loss


@gpu.simulated_only
@on_gpus()
@pytest.mark.parametrize(
    "options",
    [
        {"make": partial(Task, partial(Net, Casting))},
        {"make": partial(Task, partial(Net, Casting)), "precision": "bf16-mixed"},
        {"make": partial(Task, optimizer=Normalised)},
        {"before_update": adaptively},
        {"before_update": out_of_place},
        {"before_update": with_literals_and_statistics},
        {"gradient_clip_val": 0.1, "precision": "16-mixed"},
    ],
)
def test_a_step_waits_as_often_as_under_ddp(options):
    assert waits_in_a_step(ours(), **options) <= waits_in_a_step(ddp(), **options)


@gpu.simulated_only
@on_gpus()
@pytest.mark.parametrize(
    "options", [{"gradient_clip_val": 0.1}, {"precision": "16-mixed"}, {"before_update": by_one_scalar}]
)
def test_under_offload_scaling_gradients_waits_once_and_not_for_each_weight(options):
    def added(depth):
        make = partial(Task, partial(Net, depth=depth))
        plain = waits_in_a_step(ours(cpu_offload=True), make)
        return waits_in_a_step(ours(cpu_offload=True), make, **options) - plain

    assert added(4) == added(1)


@on_gpus()
@pytest.mark.parametrize("cpu_offload", [False, True])
@pytest.mark.parametrize("scaling", [adaptively, out_of_place, by_one_scalar])
def test_gradients_that_are_scaled_on_the_gpu_are_ddps(scaling, cpu_offload):
    class Scaling(Task):
        @torch.no_grad()
        def on_before_optimizer_step(self, optimizer):
            scaling(list(self.parameters()))

    assert_like_ddp(Scaling, partial(ours, cpu_offload=cpu_offload))


class LateWriter(Block):
    calls = 0

    def forward(self, x):
        self.calls += 1
        if self.calls == 4:
            halve(self.up.weight.view(-1))
            halve(self.down.weight.view(-1))
        return super().forward(x)


def halve(view):
    view.data.mul_(0.5)


@on_gpus()
@pytest.mark.parametrize("cpu_offload", [False, True])
def test_a_lost_write_in_the_last_step_is_still_refused(cpu_offload):
    module = build(partial(Task, lambda: nn.Sequential(nn.Linear(5, 13), LateWriter(), nn.Linear(13, 3))))
    with pytest.raises(Unsupported, match=r"1\.(up|down)\.weight was modified inside"):
        trainer(ours(cpu_offload=cpu_offload)).fit(module, loader(4))


@on_gpus()
def test_scalars_that_begin_to_differ_are_noticed():
    class Scaling(Task):
        def on_before_optimizer_step(self, optimizer):
            scale = torch.full((), 1.0 + dist.get_rank() * (self.global_step == 3), device=self.device)
            self.scale(self.net.stem.weight, scale)

    module = build(Scaling)
    module.scale = lambda param, scale: param.grad.mul_(scale)
    with pytest.raises(Unsupported, match=r"test_waits.py:\d+: The ranks write different values"):
        trainer(ours()).fit(module, loader(4))
    module.scale = lambda param, scale: param.grad * scale
    with pytest.raises(Unsupported, match=r"test_waits.py:\d+, the ranks combined the gradient of net.stem.weight"):
        trainer(ours()).fit(module, loader(4))
    module.scale = lambda param, scale: param.grad * scale.item()  # the remedy
    trainer(ours()).fit(module, loader(4))
