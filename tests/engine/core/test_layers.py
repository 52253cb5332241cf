"""The fast path for linear layers and norms gives what the general path gives, and steps aside where it could not."""

from contextlib import contextmanager
from functools import partial
from unittest import mock

import pytest
import torch
from torch import nn
from torch.nn import functional as F
from torch.utils.checkpoint import checkpoint

from lightning_fsdp_ext.engine.core import autograd, layers, unsharded
from tests.support.harness import distributed, on_gpus
from tests.support.internals import assert_like_replicas, not_compiled, twins
from tests.support.parity import WIDTH, Block, Net, assert_close, batch, device, gradients

LOW = {"compute_dtype": torch.bfloat16}


class Marked(torch.Tensor):
    pass


def without_autocast(x, weight, bias):
    with torch.autocast(x.device.type, enabled=False):
        return F.linear(x.float(), weight, bias)


def expanded(x, weight, bias):
    """An input that torch cannot fold into a matrix, so that it saves a batch of views of the weight."""
    return F.linear(x.expand(2, 3, *x.shape).transpose(0, 2), weight).mean((1, 2))


FAST = {
    "linear": F.linear,
    "no bias": lambda x, weight, bias: F.linear(x, weight),
    "keywords": lambda x, weight, bias: F.linear(input=x, weight=weight, bias=bias),
    "one vector": lambda x, weight, bias: x + F.linear(x[0], weight),
    "expanded": expanded,
    "a vector of weights": lambda x, weight, bias: x + F.linear(x, bias)[:, None],
    "norm": lambda x, weight, bias: F.layer_norm(x.float(), (WIDTH,), bias),
    "norm with only a bias": lambda x, weight, bias: F.layer_norm(x.float(), (WIDTH,), bias=bias),
    "norm with one weight twice": lambda x, weight, bias: F.layer_norm(x.float(), (WIDTH,), bias, bias),
    "weight first": lambda x, weight, bias: bias * x,
    "weight second": lambda x, weight, bias: x * bias,
}
GENERAL = {
    "other names": lambda x, weight, bias: F.linear(x=x, weight=weight) + bias.mul(x2=x),
    "plain bias": lambda x, weight, bias: F.linear(x, weight, x[0]),
    "weight as the input": lambda x, weight, bias: x + F.linear(bias, weight),
    "only the bias": lambda x, weight, bias: F.linear(x, x.T @ x, bias),
    "subclass": lambda x, weight, bias: F.linear(x.as_subclass(Marked), weight).as_subclass(torch.Tensor),
    "two weights": lambda x, weight, bias: x + bias * bias,
    "a number": lambda x, weight, bias: x + bias * 2,
}
OTHERS = {
    "twice": lambda x, weight, bias: F.linear(F.linear(x, weight, bias).tanh(), weight, bias),
    "after a view": lambda x, weight, bias: F.linear(x @ weight.t(), weight) * bias,
    "without autocast": without_autocast,
}


class Using(Block):
    def __init__(self, use):
        nn.Module.__init__(self)
        self.layer = nn.Linear(WIDTH, WIDTH)
        self.use = use

    def forward(self, x):
        return self.use(x, self.layer.weight, self.layer.bias).tanh()


def net(use):
    return partial(Net, partial(Using, use), depth=2)


def step(module, number=0, autocast=False):
    with torch.autocast(device().type, torch.bfloat16, enabled=autocast):
        loss = module(batch(number)).float().square().mean()
    loss.backward()
    return loss


@contextmanager
def counting(owner, name):
    """Yields a list with an entry for each call. A mock would keep the arguments, and with them gathered buffers."""
    calls, original = [], getattr(owner, name)

    def counted(*args):
        calls.append(name)
        return original(*args)

    with mock.patch.object(owner, name, counted):
        yield calls


@distributed()
def test_each_use_takes_its_path_and_gives_the_twins_numbers():
    not_compiled()
    for name, use in {**FAST, **GENERAL}.items():

        def run(module, number):
            loss = module(batch(number)).square().mean()
            for block in module.blocks[:1] if type(module.stem.weight) is not nn.Parameter else []:
                assert not block.layer.weight._storage.weight_of.escaped_buffers()
            loss.backward()
            return loss

        with counting(unsharded._Operator, "run") as general:
            assert_like_replicas(run, net(use), steps=1)
        assert bool(general) == (name in GENERAL), name


@on_gpus()
@pytest.mark.parametrize("settings", [LOW, {**LOW, "cast_all": True}], ids=["mixed", "cast_all"])
def test_in_the_compute_dtype_it_equals_the_general_path_to_the_bit(settings):
    not_compiled()

    def result(use):
        module, _, _ = twins(net(use), **settings)
        return step(module, autocast=True), gradients(module)

    for use in (*FAST.values(), *OTHERS.values()):
        fast = result(use)
        with mock.patch.dict(layers.FAST_PATHS, clear=True):
            assert_close(fast, result(use), tolerance=0)


@distributed()
@pytest.mark.parametrize("name", ["linear", "norm", "weight first"])
def test_backward_refuses_an_operand_that_has_changed_since(name):
    not_compiled()

    def overwriting(x, weight, bias):
        x = x.clone()
        result = FAST[name](x, weight, bias)
        x.zero_()
        return result

    module, _, _ = twins(net(overwriting))
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        step(module)

    module, _, _ = twins(net(FAST[name]))
    loss = module(batch()).sum()
    with torch.no_grad():
        for param in module.blocks[1].parameters():
            param.add_(1)
    with pytest.raises(RuntimeError, match=r"modified by an inplace operation: blocks\.1\.layer"):
        loss.backward()


class Recomputed(Block):
    """Its recompute runs outside its call, as under transformers' gradient checkpointing."""

    def forward(self, x):
        return checkpoint(super().forward, x, use_reentrant=False)


@distributed()
@pytest.mark.parametrize("block", [Block, Recomputed])
def test_a_steady_step_builds_no_tables_and_asks_no_parameter_about_itself(block):
    not_compiled()
    module, _, _ = twins(partial(Net, block))
    step(module)
    module.zero_grad()
    with counting(autograd.Unsharding, "__init__") as built, counting(unsharded, "_on_parameter") as asked:
        step(module)
    assert not built and not asked


@distributed()
def test_the_tables_follow_weights_that_are_frozen_and_thawed():
    def run(module, number):
        for index, param in enumerate(module.blocks[1].parameters()):
            param.requires_grad_((index + number) % 3 > 0)
        return step(module, number)

    assert_like_replicas(run)


def own_derivative(x, weight, bias):
    with torch.enable_grad():
        (derivative,) = torch.autograd.grad((bias * bias[5]).sum() + F.linear(weight[3:6], weight).sum(), bias)
    return x * derivative


def transformed(x, weight, bias):
    return torch.func.grad(lambda y: F.linear(y, weight, bias).tanh().sum())(x)


@distributed()
@pytest.mark.parametrize("use", [own_derivative, transformed])
def test_a_call_that_began_without_gradients_may_take_some(use):
    not_compiled()
    module, _, twin = twins(net(use))
    with torch.no_grad():
        assert_close(module(batch()), twin(batch()))
