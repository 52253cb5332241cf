import copy
import pickle
from functools import partial

import lightning as L
import pytest
import torch
import torch.distributed as dist
from lightning.pytorch.callbacks import LambdaCallback
from torch import nn

from lightning_fsdp_ext import MixedPrecisionPolicy, summon_full_params, unshard
from lightning_fsdp_ext.engine.tensor.sharded import ShardedTensor
from tests.support.harness import distributed, on_cpus_and_gpus, on_gpus
from tests.support.hostile import tracing
from tests.support.internals import SoFar, twins
from tests.support.models import NextToken, Odd, gpt2
from tests.support.parity import (
    Net,
    Task,
    assert_close,
    assert_like_ddp,
    average_by_hand,
    batch,
    build,
    ddp,
    device,
    fit,
    gradients,
    loader,
    ours,
    trainer,
    weights,
)

SETTINGS = [{}, {"reshard_after_forward": False}, {"replicate": True}]


def make():
    module = Odd()
    module.unused = nn.Linear(4, 4)
    return module


def step(*models):
    for model in models:
        model(batch()).square().mean().backward()
    average_by_hand(models[-1])


def state(module):
    return weights(module), gradients(module)


def trained(**settings):
    module, _, twin = twins(make, **settings)
    step(module, twin)
    return module, twin


def edit(module):
    with torch.no_grad():
        module.stem.weight.mul_(2)
        module.scale.add_(1)
    module.head.bias.data = torch.ones(3, device=device())
    module.blocks[0].up.weight.grad.clamp_(-0.01, 0.01)
    module.head.weight.grad = torch.ones(3, 13, device=device())
    module.unused.bias.grad = torch.ones(4, device=device())
    module.stem.bias.grad = None
    module.scale.grad = None


@on_cpus_and_gpus()
@pytest.mark.parametrize("settings", SETTINGS, ids=str)
def test_whole_ordinary_tensors_and_forward_without_communication(settings):
    module, twin = trained(**settings)
    with summon_full_params(module, with_grads=True, offload_to_cpu=bool(settings)), tracing() as trace:
        assert {type(param) for param in module.parameters()} == {nn.Parameter}
        assert {type(param.grad) for param in module.parameters()} == {torch.Tensor, type(None)}
        assert module.unused.weight.grad is None
        assert module.blocks[0].up.weight.grad is module.blocks[2].up.weight.grad
        output = module(batch().to(module.stem.weight.device))
        assert_close((state(module), output.cpu()), (state(twin), twin(batch()).cpu()))
        assert not trace


@on_gpus()
@pytest.mark.parametrize("settings", SETTINGS, ids=str)
@pytest.mark.parametrize("rank0_only", [False, True])
def test_edits_persist_with_writeback_and_only_then(settings, rank0_only):
    module, twin = trained(**settings)
    before = state(module)
    for writeback in (False, True):
        with summon_full_params(module, writeback=writeback, rank0_only=rank0_only, with_grads=True):
            if dist.get_rank() == 0 or not rank0_only:
                edit(module)
            else:
                assert isinstance(module.stem.weight, ShardedTensor) or settings.get("replicate")
        if not writeback:
            assert_close(state(module), before, 0)
    edit(twin)
    assert_close(state(module), state(twin))
    step(module, twin)
    assert_close(state(module), state(twin))


@on_cpus_and_gpus()
def test_submodules_nesting_and_exceptions():
    module, twin = trained()
    with summon_full_params(module, recurse=False, with_grads=True):
        assert (type(module.pair), type(module.stem.weight)) == (nn.Parameter, ShardedTensor)
        with summon_full_params(module.blocks[0].up, with_grads=True):
            assert isinstance(module.blocks[0].down.weight, ShardedTensor)
            assert_close(module(batch()), twin(batch()))
            with summon_full_params(module, with_grads=True):
                edit(module)
            with summon_full_params(module, writeback=False):
                module.pair.data.zero_()
    edit(twin)
    with pytest.raises(KeyError), summon_full_params(module):
        raise KeyError
    assert isinstance(module.pair, ShardedTensor)
    step(module, twin)
    assert_close(state(module), state(twin))
    with summon_full_params(module), pytest.raises(RuntimeError, match="inside summon_full_params"):
        step(module)


def test_it_does_nothing_to_a_module_that_is_not_sharded():
    module = Net()
    pointer = module.stem.weight.data_ptr()
    with summon_full_params(module, with_grads=True, rank0_only=True):
        assert module.stem.weight.data_ptr() == pointer
    assert unshard(module) is module


class Everywhere(L.Callback):
    """Summons in every hook that is given the module."""

    def __init__(self):
        def hook(trainer, module, *args, **kwargs):
            with summon_full_params(module, with_grads=True):
                assert not any(isinstance(param, ShardedTensor) for param in module.parameters())
                module.seen = [*getattr(module, "seen", []), module.net.stem.weight.sum().item()]

        for name in vars(L.Callback):
            if name.startswith("on_") and name != "on_exception":
                setattr(self, name, hook)


@on_gpus()
@pytest.mark.parametrize("accumulation", ["sharded", "local"])
def test_in_every_hook(accumulation):
    options = {"accumulate_grad_batches": 2, "val": partial(loader, 1), "callbacks": lambda: [Everywhere()]}
    assert_like_ddp(strategy=partial(ours, accumulation=accumulation), **options)


@on_cpus_and_gpus()
@pytest.mark.parametrize("options", [{}, {"accumulation": "local"}, {"sharding_strategy": "NO_SHARD"}], ids=str)
def test_the_gradient_so_far_in_an_accumulation_window(options):
    assert_like_ddp(partial(SoFar, Odd), partial(ours, **options), accumulate_grad_batches=3, data=partial(loader, 5))


@distributed(ranks=2)
def test_master_weights_and_stored_gradients_after_fit():
    module = build()
    policy = MixedPrecisionPolicy(keep_low_precision_grads=True)
    trainer(ours(mixed_precision=policy), precision="bf16-mixed").fit(module, loader(1))
    weight = module.net.stem.weight
    with summon_full_params(module, with_grads=True):
        assert (weight.dtype, weight.grad.dtype) == (torch.float32, torch.bfloat16)
        weight.grad = torch.ones(13, 5)
    assert weight.grad.dtype == torch.bfloat16 and weight.grad.sum() == 65


@distributed()
def test_unshard_gives_back_an_ordinary_module():
    module = build(partial(Task, Odd))
    trainer(ours(activation_checkpointing_policy="auto"), precision="bf16-mixed").fit(module, loader(1))
    before, params = state(module), list(module.parameters())
    assert unshard(module) is module
    assert all(a is b and type(a) is nn.Parameter for a, b in zip(params, module.parameters(), strict=True))
    assert_close(state(module), before, 0)
    with tracing() as trace:
        assert b"lightning_fsdp_ext" not in pickle.dumps(module.net)
        twin = copy.deepcopy(module.net)
        assert_close(torch.export.export(module.net, (batch(),)).module()(batch()), twin(batch()))
        for model in (module.net, twin):
            model.zero_grad()
            model(batch()).sum().backward()
        assert_close(gradients(module.net), gradients(twin))
    assert not trace


@on_cpus_and_gpus()
@pytest.mark.parametrize("hook", ["on_train_start", "on_train_batch_end", "on_before_optimizer_step"])
def test_training_goes_on_after_unshard_between_steps(hook):
    def callbacks():
        return [LambdaCallback(**{hook: lambda trainer, module, *args: unshard(module)})]

    assert_like_ddp(callbacks=callbacks, accumulate_grad_batches=2)


@distributed(ranks=2)
def test_unshard_inside_a_training_step_raises():
    class Manual(Task):
        def training_step(self, batch, batch_idx):
            unshard(self).loss(batch).backward()

    manual = build(Manual)
    manual.automatic_optimization = False
    late = LambdaCallback(on_before_backward=lambda trainer, module, loss: unshard(module))
    for module, callbacks in ((manual, []), (build(), [late])):
        with pytest.raises(RuntimeError, match=r"unshard\(\) was called inside a training step"):
            trainer(ours(), callbacks=callbacks).fit(module, loader())


@distributed(ranks=2)
def test_a_parameter_that_is_resized_between_two_fits():
    def run(strategy):
        module = build()
        trainer(strategy()).fit(module, loader(2))
        block = unshard(module).net.blocks[0]
        block.up.weight.data, block.up.bias.data = block.up.weight.data[:7].clone(), block.up.bias.data[:7].clone()
        block.down.weight.data = block.down.weight.data[:, :7].clone()
        trainer(strategy()).fit(module, loader(2))
        return weights(module)

    assert_close(run(ours), run(ddp))


@distributed(ranks=2)
def test_generate_inside_a_summon():
    class Generating(NextToken):
        def on_train_end(self):
            with summon_full_params(self), tracing() as trace:
                prompt = torch.tensor([[dist.get_rank() + 1]])
                self.seen = [self.net.eval().generate(prompt, max_new_tokens=4, do_sample=False)]
                assert not trace

    assert_close(fit(partial(Generating, gpt2), "fsdp_ext")["seen"], fit(partial(Generating, gpt2), ddp())["seen"])
