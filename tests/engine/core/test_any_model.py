"""Autograd patterns that sharded engines tend to break. The oracle is an unsharded twin, averaged by hand."""

from dataclasses import dataclass
from functools import partial

import pytest
import torch
from torch import nn
from torch.nn import functional as F
from torch.nn.utils import parametrizations

from tests.support.harness import distributed
from tests.support.hostile import tracing
from tests.support.internals import assert_like_replicas, engine_of, gradient_shards, shard, twins
from tests.support.models import Routed
from tests.support.parity import WIDTH, Block, Net, assert_close, average_by_hand, batch
from tests.support.steps import loss_of, run, steady_trace


@distributed()
def test_blocks_called_twice_out_of_order_or_not_at_all():
    routes = [(0, 1, 2), (2, 0, 0, 1, 0), (1,), (), (2, 2), (0, 1, 2)]

    def step(module, index):
        module.route = routes[index]
        run(module, index)
        assert [block.up.weight.grad is not None for block in module.blocks] == [i in routes[index] for i in range(3)]

    assert_like_replicas(step, Routed, len(routes))


class Spare(Block):
    def __init__(self):
        super().__init__()
        self.unused = nn.Linear(3, 3)


@distributed(ranks=2)
def test_unused_parameters_do_not_hold_back_their_units_reduce():
    assert_like_replicas(run, partial(Net, Spare))
    trace = steady_trace(twins(partial(Net, Spare))[0])
    assert trace.index_of("reduce blocks.2") < trace.index_of("backward blocks.0")


@distributed()
def test_retain_graph():
    def step(module, index):
        output = module(batch(index))
        output.square().mean().backward(retain_graph=True)
        output.abs().mean().backward()

    assert_like_replicas(step)


@distributed()
def test_autograd_grad_gives_local_whole_gradients_and_reduces_nothing():
    def step(module, index):
        with tracing() as trace:
            grads = torch.autograd.grad(loss_of(module, index), list(module.parameters()))
        assert not trace.of("reduce") and all(type(grad) is torch.Tensor for grad in grads)
        loss_of(module, index).backward(inputs=list(module.blocks[1].parameters()))
        return grads

    assert_like_replicas(step)


@distributed()
@pytest.mark.parametrize("of", ["inputs", "weights"])
def test_gradient_penalty(of):
    def step(module, index):
        x = batch(index).requires_grad_()
        loss = module(x).square().mean()
        grads = torch.autograd.grad(loss, [x] if of == "inputs" else list(module.parameters()), create_graph=True)
        (loss + 0.05 * sum(grad.square().sum() for grad in grads)).backward()

    assert_like_replicas(step)


@dataclass
class Bundle:
    parts: dict


class Structured(Block):
    def forward(self, bundle):
        self.hidden = self.up(self.norm(bundle.parts["x"][0]))
        return Bundle({"x": [self.down(self.hidden.tanh())], "note": "text"})


class StructuredNet(Net):
    def __init__(self):
        super().__init__(Structured)

    def forward(self, x):
        bundle = Bundle({"x": [self.stem(x)]})
        for block in self.blocks:
            bundle = block(bundle)
            bundle.parts["x"][0].mul_(2).relu_()
        return self.head(bundle.parts["x"][0])


@distributed()
def test_nested_outputs_in_place_edits_and_losses_on_stored_intermediates():
    def step(module, index):
        loss = loss_of(module, index)
        side = module.blocks[1].hidden.square().mean()
        (side if index == 2 else loss + side).backward()

    assert_like_replicas(step, StructuredNet)


class FusedLoss(torch.autograd.Function):
    """Makes the weight's gradient during forward, in a buffer like the weight, as chunked losses do."""

    @staticmethod
    def forward(ctx, x, weight):
        ctx.grad_weight = torch.zeros_like(weight)
        for chunk in x.chunk(2):
            ctx.grad_weight += 2 * (chunk @ weight.t()).t() @ chunk
        ctx.grad_x = 2 * x @ weight.t() @ weight
        return (x @ weight.t()).square().sum()

    @staticmethod
    def backward(ctx, grad):
        return grad * ctx.grad_x, grad * ctx.grad_weight


@distributed()
@pytest.mark.parametrize("in_step", [False, True])
def test_weights_read_without_calling_their_module(in_step):
    def loss(module, index):
        hidden = module.blocks[1].down(module.blocks[0].up(module.stem(batch(index))))
        total = F.linear(hidden, module.head.weight, module.head.bias).square().mean()
        total = total + 0.1 * FusedLoss.apply(hidden, module.head.weight) + module.stem.weight[1:3].t().sum()
        penalty = sum(param.pow(2).sum() + param.norm() for param in module.parameters())
        return total + 0.1 * penalty * hidden.detach().abs().mean()

    def step(module, index):
        engine = engine_of(module)
        with engine.batch() if engine and in_step else torch.enable_grad():
            value = loss(module, index)
        value.backward()
        return value

    assert_like_replicas(step)


class Attention(Block):
    def __init__(self):
        super().__init__()
        self.attention = nn.MultiheadAttention(WIDTH, 1)

    def forward(self, x):
        return super().forward(self.attention(x, x, x)[0])


class Recurrent(Block):
    def __init__(self):
        super().__init__()
        self.lstm = nn.LSTM(WIDTH, WIDTH, num_layers=2)

    def forward(self, x):
        self.lstm.flatten_parameters()
        return super().forward(self.lstm(x)[0])


class Normed(Block):
    def __init__(self):
        super().__init__()
        parametrizations.weight_norm(self.up)
        parametrizations.spectral_norm(self.down)


class HookNormed(Block):
    def __init__(self):
        super().__init__()
        nn.utils.weight_norm(self.up)
        nn.utils.spectral_norm(self.down)
        self.up.weight = self.up.weight.detach()  # so that the twin can be copied


class Listed(Block):
    def __init__(self):
        super().__init__()
        self.shifts = nn.ParameterList(torch.randn(WIDTH) / 3 for _ in range(3))
        self.scales = nn.ParameterDict({"all": torch.rand(WIDTH)})

    def forward(self, x):
        return super().forward(x * self.scales["all"] + sum(self.shifts))


class KeepOnContext(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x, weight):
        ctx.x, ctx.weight = x, weight
        return x @ weight.t()

    @staticmethod
    def backward(ctx, grad):
        return grad @ ctx.weight, grad.t() @ ctx.x


class Keeping(Block):
    def forward(self, x):
        return x + self.down(KeepOnContext.apply(self.norm(x), self.up.weight).tanh())


class Recompute(torch.autograd.Function):
    """The checkpoint of diffusion code bases: parameters are inputs, and backward calls autograd.grad."""

    @staticmethod
    def forward(ctx, function, x, *params):
        ctx.function, ctx.x, ctx.params = function, x, params
        return function(x)

    @staticmethod
    def backward(ctx, grad):
        x = ctx.x.detach().requires_grad_()
        with torch.enable_grad():
            output = ctx.function(x.view_as(x))
        return None, *torch.autograd.grad(output, (x, *ctx.params), grad, allow_unused=True)


class HandWritten(Spare):
    def forward(self, x):
        return Recompute.apply(super().forward, x, *self.parameters())


class Flagged(Block):
    def __init__(self):
        super().__init__()
        self.temperature = nn.Parameter(torch.tensor(2.0))

    def forward(self, x):
        self.temperature.data.clamp_(max=1.5)
        return super().forward(x) / self.temperature


@distributed()
@pytest.mark.parametrize("block", [Attention, Recurrent, Normed, HookNormed, Listed, Keeping, HandWritten, Flagged])
@pytest.mark.filterwarnings("ignore:`torch.nn.utils.weight_norm` is deprecated")
def test_blocks(block):
    for units in ((Block,), (nn.Linear, nn.LSTM)):
        assert_like_replicas(run, partial(Net, block), units=units)


class Table(Block):
    def forward(self, x):
        return self.up.weight[: len(x)]


class Escaping(Net):
    def forward(self, x):
        rows = self.table(x)
        x = self.stem(x)
        for block in self.blocks:
            x = block(x)
        return self.head(x * rows)


@distributed()
def test_a_weight_returned_as_an_output():
    def make():
        module = Escaping()
        module.table = Table()
        return module

    assert_like_replicas(run, make)


@distributed()
def test_tensor_hooks_see_and_change_this_ranks_whole_gradient():
    seen = {}

    def step(module, index):
        if not index:
            for name, param in module.named_parameters():
                param.register_hook(lambda grad, name=name: seen.update({name: grad.clone()}) or grad.clamp(max=0.1))
        run(module, index)
        return dict(seen)

    assert_like_replicas(step)


@distributed(ranks=2)
def test_hooks_and_attributes_from_before_sharding_survive():
    module, seen = Net(), []
    module.head.weight.register_hook(lambda grad: seen.append(type(grad)))
    module.head.weight.label = "mine"
    module.head.register_forward_pre_hook(lambda head, _: seen.append(head.weight.label))
    shard(module)
    run(module, 0)
    assert seen == ["mine", torch.Tensor]
    module.head.weight.register_post_accumulate_grad_hook(print)
    with pytest.raises(RuntimeError, match=r"head\.weight has a post-accumulate-grad hook.*on_after_backward"):
        run(module, 0)


@distributed()
def test_freezing_and_unfreezing_between_steps():
    def make():
        module = Net()
        module.blocks[0].requires_grad_(False)
        return module

    def step(module, index):
        module.blocks[0].up.requires_grad_(index >= 2)
        module.blocks[1].requires_grad_(index % 2 == 0)
        module.blocks[2].down.bias.requires_grad_(index != 3)
        run(module, index)

    assert_like_replicas(step, make, steps=5)


@distributed()
def test_lora_gradient_memory_and_traffic_scale_with_the_adapters():
    from peft import LoraConfig, get_peft_model

    def make():
        layers = nn.Sequential(nn.Linear(5, 200), nn.Sequential(nn.Linear(200, 200)), nn.Linear(200, 3))
        return get_peft_model(layers, LoraConfig(r=2, target_modules=["1.0"], init_lora_weights=False))

    module, engine = assert_like_replicas(run, make, units=(nn.Sequential,))
    with tracing() as trace:
        run(module, 0)
    trainable = sum(param.numel() for param in module.parameters() if param.requires_grad)
    assert trainable * 4 <= trace.nbytes("reduce") <= trainable * 4 * 1.5
    assert 0 < sum(shard.nbytes for shard in gradient_shards(engine)) < trainable * 4


@distributed()
def test_gradients_kept_past_zero_grad_keep_their_values():
    def step(module, index):
        run(module, index)
        if not hasattr(module.head.weight, "_storage"):
            average_by_hand(module)
        kept = [module.head.weight.grad, module.stem.weight.grad.detach(), module.head.bias.grad[1:]]
        module.zero_grad()
        run(module, index + 10)
        module.head.weight.grad = kept[0] + module.head.weight.grad
        module.stem.weight.grad = torch.ones(WIDTH, 5)
        module.stem.bias.grad = None
        run(module, index + 20)
        return [tensor.cpu() for tensor in kept]

    assert_like_replicas(step)


@distributed(ranks=2)
def test_functional_call_and_function_transforms():
    module, _, twin = twins()
    zeros = {"blocks.1.up.weight": torch.zeros(2 * WIDTH + 3, WIDTH)}
    for use in (
        lambda model: torch.func.functional_call(model, zeros, batch()),
        lambda model: torch.func.vmap(torch.func.jacrev(model))(batch()),
    ):
        assert_close(use(module), use(twin))


@distributed(ranks=2)
def test_outer_saved_tensor_hooks_get_activations_and_no_weights():
    def step(module, index):
        shapes = []
        with torch.autograd.graph.saved_tensors_hooks(lambda t: shapes.append(t.shape) or [t.detach()], lambda p: p[0]):
            loss = loss_of(module, index)
        loss.backward()
        assert shapes and (hasattr(module.head.weight, "_storage") == all(shape[0] == 4 for shape in shapes))

    assert_like_replicas(step)
