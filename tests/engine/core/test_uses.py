"""Inside its block, `module.weight` is the parameter itself, and whatever is done with it gives DDP's numbers."""

import ctypes
from functools import partial

import pytest
import torch
from torch import nn
from torch.func import functional_call
from torch.nn import functional as F
from torch.nn.utils import parametrize
from torch.utils.checkpoint import checkpoint

from tests.support.harness import distributed
from tests.support.hostile import live_buffers, tracing
from tests.support.internals import assert_like_replicas, twins
from tests.support.parity import WIDTH, Block, Net, Task, assert_like_ddp, batch, ours, with_compiled_blocks
from tests.support.steps import run


def first_through_pointer(tensor):
    """What a kernel would read."""
    assert tensor.dtype == torch.float32
    return ctypes.c_float.from_address(tensor.data_ptr()).value


class Kernel(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x, weight):
        assert first_through_pointer(weight) == weight[0, 0].item()
        ctx.save_for_backward(x, weight)
        with torch.autocast("cpu", enabled=False):
            return x.float() @ weight.T

    @staticmethod
    def backward(ctx, grad):
        x, weight = ctx.saved_tensors
        assert first_through_pointer(weight) == weight[0, 0].item()
        return (grad @ weight).to(x.dtype), grad.T @ x.float()


class Doubled(nn.Module):
    def forward(self, weight):
        return 2 * weight


def substituted(block, x):
    return block.down(functional_call(block.up, {"weight": block.up.weight.flip(0)}, x) + block.up(block.norm(x)))


def frozen_for_a_call(block, x):
    block.down.requires_grad_(False)
    block.norm.weight.requires_grad = False
    y = block.plain(x)
    block.requires_grad_(True)
    return y + 0.3 * block.plain(x.flip(0))


def keyed(block, x):
    up, norm = block.up.weight, block.norm.weight
    assert isinstance(norm, nn.Parameter) and norm.is_leaf and any(norm is param for param in block.parameters())
    return block.plain(x) * block.by_weight[up] * block.by_weight[norm] * block.by_id[id(up)]


def written(block, x):
    block.up.weight.data.mul_(0.9)
    block.norm.weight.data = block.norm.weight.data.clamp(0.9, 1.05)
    block.down.weight.data[0] = 0.1
    return block.plain(x)


def swapped(block, x):
    clean = [param.data for param in block.parameters()]
    for param in block.parameters():
        param.data = param.data * 1.5
    y = block.plain(x)
    for param, values in zip(block.parameters(), clean, strict=True):
        param.data = values
    return y


def shaken(block, x):
    block.down.weight.data.add_(0.25)
    y = block.plain(x)
    block.down.weight.data.sub_(0.25)
    return y


def parametrized(block, x):
    parametrize.register_parametrization(block.fixed, "weight", Doubled())
    y = block.fixed(block.plain(x))
    parametrize.remove_parametrizations(block.fixed, "weight", leave_parametrized=False)
    return y


def read(block, x):
    weight = block.up.weight
    return block.plain(x.to(weight.dtype)) * weight.norm() / 3 + block.down.bias + (x @ weight.T)[:, :WIDTH]


def kept(block, x):
    if not hasattr(block, "alias"):
        block.alias = block.norm.weight.detach(), block.up.weight.data[0]
    return block.plain(x) + block.alias[0] * block.alias[1]


def by_kernel(block, x):
    assert first_through_pointer(block.up.weight) == block.up.weight[0, 0].item()
    return block.down(Kernel.apply(block.norm(x), block.up.weight)) + block.up.bias[:WIDTH]


class Using(Block):
    def __init__(self, how, recomputed=False):
        super().__init__()
        self.how, self.recomputed = how, recomputed
        self.fixed = nn.Linear(WIDTH, WIDTH).requires_grad_(False) if how is parametrized else None
        self.by_weight = {self.up.weight: 0.5, self.norm.weight: 1.5}
        self.by_id = {id(self.up.weight): 0.7}

    def plain(self, x):
        return super().forward(x)

    def forward(self, x):
        return checkpoint(self.how, self, x, use_reentrant=False) if self.recomputed else self.how(self, x)


READS = [substituted, frozen_for_a_call, keyed, parametrized, read, kept, by_kernel]


@distributed()
@pytest.mark.parametrize("how", [*READS, written, swapped, shaken])
def test_a_use_inside_a_block(how):
    for precision in ("32-true", "bf16-mixed"):
        assert_like_ddp(partial(Task, partial(Net, partial(Using, how), 2)), precision=precision, tolerance=2e-5)


@distributed(ranks=2)
@pytest.mark.parametrize("how", [substituted, frozen_for_a_call, keyed, read])
def test_a_use_in_a_recompute(how):
    for inside, policy in ((True, None), (False, {Block})):
        make = partial(Task, partial(Net, partial(Using, how, inside), 2))
        assert_like_ddp(make, partial(ours, activation_checkpointing_policy=policy), precision="bf16-mixed")


def through_compiled_function(block, x):
    return scaled(block.plain(x), block.norm.weight)


@torch.compile(backend="aot_eager", fullgraph=True)
def scaled(x, weight):
    return x * weight.float().flip(0)


class Straight(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x, weight):
        ctx.save_for_backward(x)
        return F.linear(x, weight)

    @staticmethod
    def backward(ctx, grad):
        return grad[:, :WIDTH].float(), grad.float().T @ ctx.saved_tensors[0].float().sign()


def straight(block, x):
    return x + block.down(Straight.apply(block.norm(x), block.up.weight) + block.up.bias)


def like_lora(block, x):
    hidden = block.up(block.norm(x.to(block.up.weight.dtype))) / block.up.weight.size(0)
    return torch.addmm(block.down.bias, hidden, block.down.weight.T)


def normalized(block, x):
    return block.plain(x) / block.up.weight.norm()


@distributed(ranks=2)
@pytest.mark.filterwarnings("ignore:.*(should not be instantiated|not a leaf Tensor)")
@pytest.mark.parametrize("how", [through_compiled_function, like_lora, normalized, straight, substituted])
def test_a_use_in_compiled_code(how):
    def make():
        torch.compiler.reset()
        task = Task(partial(Net, partial(Using, how), 1))
        for block in task.net.blocks if how is not through_compiled_function else ():
            block.forward = torch.compile(block.forward, backend="eager", fullgraph=how is like_lora)
        return task

    assert_like_ddp(make, precision="bf16-mixed")


class FusedLoss(torch.autograd.Function):
    @staticmethod
    def forward(ctx, hidden, weight):
        assert first_through_pointer(weight) == weight[0, 0].item()
        grads, loss = torch.func.grad_and_value(squared, (0, 1))(hidden, weight)
        ctx.save_for_backward(*grads)
        return loss

    @staticmethod
    def backward(ctx, scale):
        return tuple(scale * grad for grad in ctx.saved_tensors)


def squared(hidden, weight):
    return (hidden @ weight.T).float().square().mean()


def by_func(hidden, weight):
    return (torch.func.grad(squared)(hidden, weight) * hidden).sum()


def by_pointer(hidden, weight):
    return squared(hidden, weight) * first_through_pointer(weight)


@distributed()
@pytest.mark.parametrize("loss", [FusedLoss.apply, by_func, by_pointer], ids=["function", "func", "pointer"])
def test_a_fused_loss_outside_any_block(loss):
    class Fusing(Task):
        def loss(self, batch):
            return loss(self.net.blocks[0](self.net.stem(batch[0])), self.net.head.weight)

    for precision in ("32-true", "bf16-mixed"):
        assert_like_ddp(Fusing, unused=True, precision=precision)


@distributed(ranks=2)
@pytest.mark.parametrize("how", [by_kernel, read])
def test_a_copy_of_a_weight_is_not_held_for_backward(how):
    module, _, _ = twins(partial(Net, partial(Using, how)), compute_dtype=torch.bfloat16)
    shapes = []
    hooks = torch.autograd.graph.saved_tensors_hooks(lambda t: (shapes.append((type(t), t.numel())), t)[1], lambda t: t)
    with hooks, torch.autocast("cpu"):
        module(batch())
    assert shapes and (torch.Tensor, module.blocks[0].up.weight.numel()) not in shapes


@distributed(ranks=2)
def test_a_function_outside_any_block_saves_a_weight_as_a_position():
    def step(module, index):
        with live_buffers() as buffers:
            output = Kernel.apply(Kernel.apply(batch(index), module.stem.weight), module.blocks[1].up.weight)
            held = len(buffers.storages)
        output.square().mean().backward()
        assert held <= 2

    assert_like_replicas(step)
    module, engine, _ = twins()
    with engine.batch(), live_buffers() as buffers:
        output = Kernel.apply(batch(), module.stem.weight)
    engine.runtime.reshard()
    assert output.grad_fn is not None and buffers.peak and not buffers.nbytes


class Clamping(torch.autograd.Function):
    @staticmethod
    def forward(ctx, weight, limit):
        weight.data.clamp_(-limit, limit)
        return weight.sum()


@distributed(ranks=2)
@pytest.mark.parametrize("where", ["view", "function", "low function"])
def test_a_late_write_to_a_gathered_copy_raises(where):
    def through_view(block, x):
        block.norm.weight[:].data.clamp_(-limit, limit)
        return block.plain(x)

    class Viewing(Using):
        forward = through_view

    def through_function(block, x):
        return x + Clamping.apply(block.up.weight, limit)

    make = partial(Viewing if where == "view" else Using, through_function)
    settings = {"compute_dtype": torch.bfloat16} if where == "low function" else {}
    module, _, _ = twins(partial(Net, make, 1), **settings)
    limit = 9.0
    module(batch())
    limit = 0.0
    raised = torch.zeros(1)
    try:
        module(batch())
    except RuntimeError as error:  # on the ranks that hold a piece of it
        raised += "was modified inside its module's forward" in str(error)
    torch.distributed.all_reduce(raised)
    assert raised


@distributed(ranks=2)
def test_a_modules_own_weight_has_real_memory_in_its_call():
    class Raw(nn.Module):
        def __init__(self):
            super().__init__()
            self.weight = nn.Parameter(torch.randn(WIDTH))

        def forward(self, x):
            seen = torch.from_dlpack(torch.utils.dlpack.to_dlpack(self.weight))  # C++ takes it, past every hook
            return x * seen.clone() + self.weight + self.weight.detach()[1]

    assert_like_replicas(run, partial(Net, Raw), units=(Raw,))


@distributed(ranks=2)
def test_plain_use_of_low_weights_reads_no_master():
    module, _, _ = twins(partial(Net, partial(Using, like_lora)), compute_dtype=torch.bfloat16)
    with tracing() as trace, torch.autocast("cpu"):
        module(batch()).sum().backward()
    assert trace.of("gather") and not trace.of("read")


class Aliased(Block):
    """Two of its parameters each have a second name."""

    def __init__(self):
        super().__init__()
        self.gain = self.norm.weight
        self.again = nn.Linear(WIDTH, self.up.out_features, bias=False)
        self.again.weight = self.up.weight

    def forward(self, x):
        return super().forward(x * self.gain) + self.again(x)[..., :WIDTH]


@distributed(ranks=2)
@pytest.mark.parametrize("precision", ["32-true", "bf16-mixed"])
def test_a_compiled_block_may_hold_a_parameter_under_two_names(precision):
    make = partial(with_compiled_blocks, Aliased)
    assert_like_ddp(make, precision=precision)
