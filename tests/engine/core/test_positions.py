"""The saved-tensor hooks are on wherever autograd can meet a gathered weight, and nowhere else."""

import gc
from contextlib import nullcontext, suppress
from functools import partial

import pytest
import torch
from torch import nn
from torch.nn import functional as F

from lightning_fsdp_ext.engine.compat.torch_private import saved_tensors_hooks_in_force
from tests.support.harness import distributed
from tests.support.internals import assert_like_replicas, not_compiled, twins
from tests.support.parity import WIDTH, Block, Net, batch


class Product(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x, weight):
        ctx.save_for_backward(x, weight)
        return x @ weight.T

    @staticmethod
    def backward(ctx, grad):
        x, weight = ctx.saved_tensors
        return grad @ weight, grad.T @ x


def after_other_hooks(x, weight):
    with torch.autograd.graph.saved_tensors_hooks(torch.clone, torch.clone):
        x = x.sin()
    return x @ weight.t()


def before_other_hooks(x, weight):
    transposed = weight.t()
    with torch.autograd.graph.saved_tensors_hooks(torch.clone, torch.clone):
        x = x.sin()
    return x @ transposed


def view_under_other_hooks(x, weight):
    with torch.autograd.graph.saved_tensors_hooks(torch.clone, torch.clone):
        transposed = weight.t()
    return x @ transposed


def derivative(x, weight):
    (gradient,) = torch.autograd.grad(F.linear(x, weight).tanh().sum(), x, create_graph=True)
    return gradient


PRODUCTS = {
    "operator": F.linear,
    "view": lambda x, weight: x @ weight.t(),
    "parts": lambda x, weight: torch.cat([F.linear(x, part) for part in weight.chunk(2)], -1),
    "no cast": lambda x, weight: F.linear(x, weight.float()),
    "function": Product.apply,
    "after other hooks": after_other_hooks,
    "before other hooks": before_other_hooks,
    "view under other hooks": view_under_other_hooks,
    "derivative": derivative,
}


class Multiplying(Block):
    def __init__(self, product):
        nn.Module.__init__(self)
        self.weight = nn.Parameter(torch.randn(WIDTH, WIDTH) / WIDTH)
        self.product = product

    def forward(self, x):
        x = self.product(x, self.weight)
        self.were_hooks_on = saved_tensors_hooks_in_force() is not None
        return x.tanh()


@distributed()
def test_no_graph_holds_a_gathered_buffer():
    not_compiled()
    for name, product in PRODUCTS.items():

        def run(module, step):
            loss = module(batch(step)).square().mean()
            assert saved_tensors_hooks_in_force() is None
            for block in module.blocks if type(module.stem.weight) is not nn.Parameter else []:
                assert not block.weight._storage.weight_of.escaped_buffers()
            loss.backward()
            return loss

        module, _ = assert_like_replicas(run, partial(Net, partial(Multiplying, product)), steps=2)
        assert module.blocks[0].were_hooks_on == (name not in ("operator", "derivative")), name


@distributed()
@pytest.mark.parametrize("outer", [nullcontext, torch.autograd.graph.save_on_cpu])
def test_an_error_leaves_the_hooks_as_they_were(outer):
    not_compiled()
    for product in (lambda x, weight: F.linear(x[:, 1:], weight), lambda x, weight: x[:, 1:] @ weight.t()):
        module, _, _ = twins(partial(Net, partial(Multiplying, product)))
        with outer():
            before = saved_tensors_hooks_in_force()
            with pytest.raises(RuntimeError, match="cannot be multiplied"):
                module(batch())
            assert saved_tensors_hooks_in_force() == before


@distributed()
def test_so_does_an_interrupt():
    def interrupt(x, weight):
        raise KeyboardInterrupt

    module, engine, _ = twins(partial(Net, partial(Multiplying, interrupt)))
    with pytest.raises(KeyboardInterrupt), engine.batch(), torch.autograd.graph.save_on_cpu():
        module(batch())
    assert saved_tensors_hooks_in_force() is None


@distributed()
def test_so_does_an_interrupt_that_an_enclosing_module_catches():
    def interrupt(x, weight):
        weight.t()  # The call holds the hooks from here on.
        raise KeyboardInterrupt

    class Catching(Net):
        def forward(self, x):
            x = self.stem(x)
            with suppress(KeyboardInterrupt):
                x = self.blocks[0](x)
            return self.head(x)

    def run(module, step):
        loss = module(batch(step)).square().mean()
        assert saved_tensors_hooks_in_force() is None
        loss.backward()
        return loss

    assert_like_replicas(run, partial(Catching, partial(Multiplying, interrupt)), steps=2)


@distributed()
def test_the_first_compiled_call_leaves_no_gathered_buffer():
    """One that waited for the collector would be gathered again by each update, and on some ranks only."""
    not_compiled()
    module, _, _ = twins(compute_dtype=torch.bfloat16)
    first = module.blocks[0]
    first.compile(backend="aot_eager")
    gc.disable()
    try:
        with torch.autocast("cpu"):
            output = module(batch())
        for param in first.parameters():
            assert not param._storage.weight_of.escaped_buffers()
        output.sum().backward()
    finally:
        gc.enable()
