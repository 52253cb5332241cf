"""Programs on which a fast path could guess wrong, and tensors that share memory under DDP."""

import ctypes
import functools
import random
from contextlib import nullcontext
from functools import partial

import pytest
import torch
import torch.distributed as dist
from lightning.pytorch.callbacks import LambdaCallback
from torch import nn

from lightning_fsdp_ext import MixedPrecisionPolicy, Unsupported
from tests.support import fabric as fabrics
from tests.support.harness import distributed, on_cpus_and_gpus, on_gpus
from tests.support.parity import (
    SGD,
    WIDTH,
    Block,
    Net,
    Task,
    assert_like_ddp,
    build,
    fit,
    is_sharded,
    loader,
    ours,
    plain,
    trainer,
    weights,
)


def clip(optimizer):
    nn.utils.clip_grad_norm_(optimizer.param_groups[0]["params"], 0.01)


def assigned(params):
    optimizer = SGD(params)
    inner = optimizer.step

    @functools.wraps(inner)
    def step(closure=None):
        loss = closure and closure()
        clip(optimizer)
        inner()
        return loss

    optimizer.step = step
    return optimizer


class Wrapping(torch.optim.SGD):
    @functools.wraps(torch.optim.SGD.step)
    def step(self, closure=None):
        loss = closure and closure()
        clip(self)
        super().step()
        return loss


class Helping(torch.optim.SGD):
    def _init_group(self, *args):
        clip(self)
        return super()._init_group(*args)


@distributed()
@pytest.mark.parametrize("optimizer", [assigned, partial(Wrapping, lr=0.5), partial(Helping, lr=0.5)])
def test_the_users_code_inside_a_step_sees_whole_parameters(optimizer):
    assert_like_ddp(partial(Task, optimizer=optimizer))


class Swapping(torch.optim.Optimizer):
    """Like pytorch_optimizer's ScheduleFreeWrapper, it makes only some of what `Optimizer.__init__` would."""

    def __init__(self, params):
        self.inner = SGD(params)
        self._optimizer_step_pre_hooks, self._optimizer_step_post_hooks = {}, {}
        self.state, self.defaults, self.param_groups = {}, self.inner.defaults, self.inner.param_groups
        self.zero_grad = self.inner.zero_grad

    def step(self, closure):
        loss = closure()
        with torch.no_grad():
            params = self.param_groups[0]["params"]
            for param in params:
                x, y = (t.view(torch.uint8) for t in (param, self.state.setdefault(param, {"z": param.clone()})["z"]))
                x.bitwise_xor_(y), y.bitwise_xor_(x), x.bitwise_xor_(y)
            self.inner.step()
            for param in params:
                param.lerp_(self.state[param]["z"], 0.1)
        return loss


@distributed()
def test_a_wrapper_that_is_only_partly_an_optimizer_trains():
    assert_like_ddp(partial(Task, optimizer=Swapping))


def recompute(ctx, grad):
    x, *params = ctx.saved_tensors
    with torch.enable_grad():
        output = ctx.layers[0](x := x.detach().requires_grad_())
    return torch.autograd.grad(output, [x, *params], grad, allow_unused=True)


class Checkpoint(torch.autograd.Function):
    @staticmethod
    def forward(ctx, layers, x, *params):
        ctx.layers = layers
        ctx.save_for_backward(x, *params)
        return layers[0](x)

    @staticmethod
    def backward(ctx, grad):
        return None, *recompute(ctx, grad)


class Recomputing(nn.Module):
    def __init__(self):
        super().__init__()
        self.block = Block()

    def forward(self, x):
        return Checkpoint.apply([self.block], x, *self.block.parameters())


@on_cpus_and_gpus()
@pytest.mark.parametrize("units", [{Block}, {Recomputing}])
def test_a_hand_written_checkpoint_may_recompute_in_a_helper(units):
    assert_like_ddp(partial(Task, partial(Net, Recomputing)), partial(ours, auto_wrap_policy=units))


@distributed()
def test_a_pointer_leads_to_values_of_the_dtype_that_the_weight_shows():
    def check(module, args):
        weight = module.weight
        assert (weight.dtype, weight.element_size(), weight.nbytes) == (torch.bfloat16, 2, 2 * weight.numel())
        for pointer in weight.data_ptr(), weight.untyped_storage().data_ptr():
            values = torch.frombuffer(bytearray(ctypes.string_at(pointer, weight.nbytes)), dtype=weight.dtype)
            assert torch.equal(values, weight.flatten())

    module = build()
    module.net.blocks[1].up.register_forward_pre_hook(check)
    strategy = ours(mixed_precision=MixedPrecisionPolicy(cast_all=True))
    trainer(strategy, precision="bf16-mixed").fit(module, loader(1))


class Stateful(Block):
    def __init__(self):
        super().__init__()
        self.up = nn.utils.parametrizations.spectral_norm(self.up)
        self.norm = nn.Sequential(nn.BatchNorm1d(WIDTH), nn.Dropout(0.2))
        self.register_buffer("large", torch.ones(2**19))
        self.gain, self.level, self.history = 1.0, torch.ones(()), []
        self.generator = torch.Generator().manual_seed(1)
        random.seed(0)

    def forward(self, x):
        self.large.mul_(0.9)
        self.level.mul_(0.95)
        self.history.append(random.random() + torch.rand((), generator=self.generator).item())
        return super().forward(x * self.large[0] * self.level * self.history[-1] / len(self.history)) * self.gain


class Changing(Task):
    """Before backward, it undoes what the forward saw."""

    def __init__(self):
        super().__init__(partial(Net, Stateful))

    def training_step(self, batch, batch_idx):
        block = self.net.train().blocks[1]
        block.gain, hook = 0.5, block.down.register_forward_hook(lambda module, args, output: output.sin())
        scaled = {name: param * 0.8 for name, param in self.net.named_parameters()}
        loss = torch.func.functional_call(self.net, scaled, batch[0]).square().mean()
        block.gain = 1.0
        hook.remove()
        self.net.eval()
        return loss


@on_cpus_and_gpus()
def test_a_recompute_sees_what_the_forward_saw_and_changes_no_buffer():
    assert_like_ddp(Changing, partial(ours, activation_checkpointing_policy={Stateful}), tolerance=1e-4)


@distributed()
def test_a_recompute_does_not_add_to_a_cache_of_keys_and_values_again():
    import transformers as hf

    class Padded(Task):
        def __init__(self):
            sizes = {"hidden_size": 8, "intermediate_size": 12, "num_hidden_layers": 2, "num_attention_heads": 2}
            super().__init__(lambda: hf.LlamaForCausalLM(hf.LlamaConfig(vocab_size=20, **sizes)))

        def loss(self, batch):
            tokens = (batch[0].abs() * 5).long()
            return self.net(tokens, attention_mask=torch.arange(5).expand(4, 5) < 4, labels=tokens).loss

    assert_like_ddp(Padded, partial(ours, auto_wrap_policy="auto", activation_checkpointing_policy="auto"))


@distributed()
def test_a_checkpointed_module_that_writes_a_sharded_weight_is_refused():
    class Averaging(Block):
        def __init__(self, make_state):
            super().__init__()
            self.mean = make_state(torch.ones(WIDTH))

        def forward(self, x):
            self.mean.data.mul_(0.9)
            return super().forward(x + self.mean)

    def task(make_state):
        return partial(Task, partial(Net, partial(Averaging, make_state)))

    strategy = partial(ours, activation_checkpointing_policy={Block})
    with pytest.raises(Unsupported, match="make it a buffer"):
        fit(task(partial(nn.Parameter, requires_grad=False)), strategy())
    assert_like_ddp(task(nn.Buffer), strategy)


class Fused(nn.Module):
    def __init__(self):
        super().__init__()
        self.all = nn.Parameter(0.2 * torch.randn(3 * WIDTH, WIDTH))
        self.parts = nn.ParameterList(map(nn.Parameter, self.all.data.chunk(3)))

    def forward(self, x):
        return x + (x @ self.all.T)[:, :WIDTH].tanh() + sum((x @ part).tanh() for part in self.parts)


@on_cpus_and_gpus()
def test_slices_of_a_fused_weight_share_its_memory_where_they_do_under_ddp():
    assert_like_ddp(partial(Task, partial(Net, Fused)), partial(ours, auto_wrap_policy={Fused}))


@distributed()
def test_a_state_dict_that_one_rank_took_early_follows_training():
    def run(fabric):
        module = build(Net)
        state = module.stem.state_dict() if fabric.global_rank == 1 else {}
        model, optimizer = fabric.setup(module, SGD(module.parameters()))
        fabrics.train(fabric, model, optimizer)
        sharded.append([is_sharded(module.stem.weight), is_sharded(module.head.weight)])
        return weights(module), state

    sharded = []
    with pytest.warns(UserWarning, match="memory of stem.weight") if dist.get_rank() == 0 else nullcontext():
        fabrics.assert_like_ddp(run)
    assert sharded[1] == [False, True]


@on_gpus()
def test_the_move_to_a_gpu_ends_an_alias_so_nothing_stays_whole():
    module = build()
    state = module.state_dict()
    trainer(ours()).fit(module, loader(1))
    assert is_sharded(module.net.stem.weight) and not torch.equal(state["net.stem.weight"], module.net.stem.weight)


class Caching(Block):
    kept = None

    def forward(self, x):
        if self.kept is None:
            self.kept = self.up.weight.t()[:, :WIDTH].detach(), self.norm.weight.view(1, -1).detach()
        return super().forward(x) + (x @ self.kept[0]).tanh() * self.kept[1]


@on_cpus_and_gpus()
@pytest.mark.parametrize("cpu_offload", [False, True])
def test_a_view_that_is_kept_from_a_forward_follows_training(cpu_offload):
    shrink = LambdaCallback(on_train_batch_end=lambda _, task, *args: task.net.blocks[0].up.weight.data.mul_(0.9))
    make = partial(Task, partial(Net, Caching))
    assert_like_ddp(make, partial(ours, cpu_offload=cpu_offload), callbacks=lambda: [shrink])


@distributed()
def test_a_write_through_such_a_view_is_refused():
    class Keeping(Block):
        def forward(self, x):
            self.kept = [layer.weight.t().detach() for layer in (self.up, self.down)]  # each rank holds some of these
            return super().forward(x)

    def write(_, task, *args):
        for view in task.net.blocks[0].kept:
            view.zero_()

    module = build(partial(Task, partial(Net, Keeping)))
    with pytest.raises(Unsupported, match="as a view, has been written"):
        trainer(ours(), callbacks=LambdaCallback(on_train_batch_end=write)).fit(module, loader(2))


class WithAverage(Task):
    def __init__(self):
        super().__init__(partial(Net, Caching))
        self.average, self.seen = Net().requires_grad_(False), []

    def pairs(self):
        return zip(self.net.parameters(), self.average.parameters(), strict=True)

    def on_train_batch_end(self, *args):
        kept = [param.data for param in self.net.parameters()]
        for param, average in self.pairs():
            param.data = average.data
        with torch.no_grad():
            self.seen.append(plain(self(torch.ones(1, 5))))
        for (param, average), values in zip(self.pairs(), kept, strict=True):
            param.data = values
            average.data.lerp_(param.data, 0.5)


@distributed()
def test_weights_may_be_swapped_through_data_but_not_tied():
    assert_like_ddp(WithAverage)

    def tie(_, task):
        task.average.stem.weight.data = task.net.stem.weight.data

    with pytest.raises(Unsupported, match=r"test_no_guesses.py:\d+, average.stem.weight is given the .data of net"):
        fit(WithAverage, ours(), callbacks=lambda: [LambdaCallback(on_train_start=tie)])
