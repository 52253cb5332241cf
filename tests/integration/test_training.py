"""A real Trainer gives DDP's weights, gradients and metrics."""

from functools import partial

import pytest
from lightning.pytorch.utilities.model_summary import ModelSummary
from torch import nn
from torch.distributed.fsdp.wrap import ModuleWrapPolicy, size_based_auto_wrap_policy

from tests.support.harness import TRANSPORTS, distributed
from tests.support.models import Normalized, Odd
from tests.support.parity import (
    ADAMW,
    SGD,
    Block,
    Task,
    assert_close,
    assert_like_ddp,
    build,
    ddp,
    is_sharded,
    loader,
    ours,
    trainer,
    weights,
)


@distributed(ranks=(1, 2, 3), transports=["direct", "nccl"])
@pytest.mark.parametrize("sharding", ["FULL_SHARD", "SHARD_GRAD_OP", "NO_SHARD"])
def test_sharding_strategies(sharding):
    for optimizer in (SGD, ADAMW):
        assert_like_ddp(partial(Task, optimizer=optimizer), partial(ours, sharding_strategy=sharding), max_epochs=2)


@distributed()
def test_by_name():
    assert_like_ddp(strategy=lambda: "fsdp_ext")


@distributed()
@pytest.mark.parametrize("backward", ["BACKWARD_PRE", "BACKWARD_POST", None])
@pytest.mark.parametrize("forward", [True, False])
def test_prefetch_modes(forward, backward):
    assert_like_ddp(strategy=partial(ours, forward_prefetch=forward, backward_prefetch=backward), val=loader)


@distributed()
def test_policies():
    policies = [
        Block,
        ["Block", "torch.nn.Linear"],
        nn.ModuleList,
        ModuleWrapPolicy({Block}),
        partial(size_based_auto_wrap_policy, min_num_params=200),
        lambda module: isinstance(module, nn.LayerNorm),
    ]
    for wrap in policies:
        assert_like_ddp(strategy=partial(ours, auto_wrap_policy=wrap))


@distributed(ranks=3, transports=TRANSPORTS)
def test_odd_parameters():
    for optimizer in (SGD, ADAMW):
        assert_like_ddp(partial(Task, Odd, optimizer), gradient_clip_val=0.5)


@distributed()
def test_parameters_keep_names_identities_and_shapes():
    module = build(partial(Task, Odd))
    module.net.stem.weight.no_decay = True
    before = {name: (param, param.shape) for name, param in module.named_parameters()}
    count = ModelSummary(module).total_parameters
    trainer(ours()).fit(module, loader())
    assert list(before) == [name for name, _ in module.named_parameters()]
    for name, param in module.named_parameters():
        assert param is before[name][0] and param.shape == before[name][1] and isinstance(param, nn.Parameter)
        assert is_sharded(param) if param.numel() > 1 else type(param) is nn.Parameter
        assert param.grad is None if not param.requires_grad else param.grad.shape == param.shape
    assert module.net.blocks[2].up.weight is module.net.blocks[0].up.weight
    assert module.net.stem.weight.no_decay
    assert ModelSummary(module).total_parameters == count


@distributed()
def test_ignored_modules_stay_whole():
    for ignored in (lambda module: [module.net.blocks[1]], lambda _: "net.blocks.1"):
        module, expected = build(), build()
        trainer(ours(ignored_modules=ignored(module))).fit(module, loader())
        trainer(ddp()).fit(expected, loader())
        assert_close(weights(module), weights(expected))
        assert type(module.net.blocks[1].up.weight) is nn.Parameter
        assert is_sharded(module.net.blocks[0].up.weight)


@distributed(ranks=3, transports=TRANSPORTS)
@pytest.mark.parametrize("algorithm", ["norm", "value"])
def test_clipping(algorithm):
    assert_like_ddp(partial(Task, Odd), gradient_clip_val=0.05, gradient_clip_algorithm=algorithm)


@distributed()
@pytest.mark.parametrize("sharding", ["FULL_SHARD", "SHARD_GRAD_OP", "NO_SHARD"])
@pytest.mark.parametrize("accumulation", ["sharded", "local"])
def test_accumulation(sharding, accumulation):
    strategy = partial(ours, sharding_strategy=sharding, accumulation=accumulation)
    options = {"accumulate_grad_batches": 3, "gradient_clip_val": 0.5, "val_check_interval": 2}
    assert_like_ddp(partial(Task, Odd), strategy, data=partial(loader, 8), val=partial(loader, 1), **options)


@distributed()
@pytest.mark.parametrize("window", [1, 2])
def test_buffers_and_metrics_follow_ddp(window):
    result = assert_like_ddp(Normalized, val=loader, max_epochs=2, accumulate_grad_batches=window)
    assert set(result["metrics"]) == {"val", "error"}
