"""A real Trainer gives DDP's weights, gradients and metrics."""

from functools import partial

import pytest
import torch
import torch.distributed as dist
from lightning.pytorch.callbacks import LambdaCallback
from lightning.pytorch.utilities.model_summary import ModelSummary
from torch import nn
from torch.distributed.fsdp.wrap import ModuleWrapPolicy, size_based_auto_wrap_policy

from lightning_fsdp_ext.engine.model import models_of
from lightning_fsdp_ext.engine.plan import policy
from lightning_fsdp_ext.engine.tensor import sharded
from lightning_fsdp_ext.engine.tensor.sharded import ShardedTensor
from tests.support.harness import TRANSPORTS, distributed
from tests.support.models import Grouped, NextToken, Normalized, Odd, gpt2
from tests.support.parity import (
    ADAMW,
    SGD,
    WIDTH,
    Block,
    Net,
    Task,
    assert_close,
    assert_like_ddp,
    build,
    ddp,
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


@distributed()
@pytest.mark.parametrize("merge_bytes", [1, 8000])
def test_automatic_units(merge_bytes):
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(policy, "MERGE_BYTES", merge_bytes)
        assert_like_ddp(partial(Task, partial(Net, depth=6)), partial(ours, auto_wrap_policy=None))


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
        assert isinstance(param, ShardedTensor) == (param.numel() > 1)
        assert param.grad is None if not param.requires_grad else param.grad.shape == param.shape
    assert module.net.blocks[2].up.weight is module.net.blocks[0].up.weight
    assert module.net.stem.weight.no_decay
    assert ModelSummary(module).total_parameters == count


@distributed(ranks=3)
def test_each_rank_holds_its_share():
    module = build(
        partial(Task, lambda: nn.Sequential(nn.Linear(5, 256), nn.Linear(256, 256), nn.Linear(256, 3)), ADAMW)
    )
    fitter = trainer("fsdp_ext")
    fitter.fit(module, loader())
    state = [value for values in fitter.optimizers[0].state.values() for value in values.values() if value.ndim]
    tensors = [*module.parameters(), *(param.grad for param in module.parameters()), *state]
    storages = {tensor._storage.local_shard.untyped_storage() for tensor in tensors}
    share = 16 * sum(param.numel() for param in module.parameters()) / dist.get_world_size()
    assert sum(storage.nbytes() for storage in storages) == pytest.approx(share, rel=0.02)


@distributed()
def test_ignored_modules_stay_whole():
    for ignored in (lambda module: [module.net.blocks[1]], lambda _: "net.blocks.1"):
        module, expected = build(), build()
        trainer(ours(ignored_modules=ignored(module))).fit(module, loader())
        trainer(ddp()).fit(expected, loader())
        assert_close(weights(module), weights(expected))
        assert type(module.net.blocks[1].up.weight) is nn.Parameter
        assert isinstance(module.net.blocks[0].up.weight, ShardedTensor)


@distributed()
@pytest.mark.parametrize("kernel", [{}, {"foreach": True}, {"fused": True}], ids=str)
def test_elementwise_optimizers_step_on_plain_pieces(kernel):
    for optimizer in (SGD, ADAMW):
        make = partial(Grouped, optimizer=partial(optimizer, **kernel))
        assert_like_ddp(make)
        with pytest.MonkeyPatch.context() as patch:
            forbid = LambdaCallback(on_train_start=lambda *_: patch.setattr(sharded, "dispatch", None))
            trainer(ours(), callbacks=forbid).fit(build(make), loader())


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


class Late(Task):
    def __init__(self):
        super().__init__(net=lambda: None)

    def configure_model(self):
        self.net = self.net or Net()


@distributed()
@pytest.mark.parametrize("make", [Task, Late])
def test_entry_points_in_any_order_and_with_a_second_trainer(make):
    def run(first, second):
        module, seen = build(make), []
        one, two = trainer(first), trainer(second, max_epochs=2)
        seen.append(one.validate(module, loader(), verbose=False))
        one.fit(module, loader(), loader())
        seen.append(one.test(module, loader(), verbose=False))
        seen.append(one.predict(module, loader()))
        one.fit_loop.max_epochs += 1
        one.fit(module, loader())
        module.net.head = build(partial(nn.Linear, WIDTH, 3))
        seen.append(two.predict(module, loader()))
        two.fit(module, loader())
        seen.append(one.validate(module, loader(), verbose=False))
        with torch.inference_mode():
            seen.append(two.test(module, loader(), verbose=False))
        seen.append(module(torch.ones(2, 5)))
        assert len(models_of(module)) <= 1
        return seen, weights(module)

    assert_close(run(ours(), ours(auto_wrap_policy=nn.Linear)), run(ddp(), ddp()))


def _t5():
    from transformers import T5Config, T5ForConditionalGeneration

    sizes = {"vocab_size": 37, "d_model": 18, "d_kv": 5, "d_ff": 23, "num_layers": 2, "num_heads": 2}
    return T5ForConditionalGeneration(T5Config(**sizes, decoder_start_token_id=0))


@distributed()
@pytest.mark.parametrize("net", [gpt2, _t5])
@pytest.mark.parametrize("merge_bytes", [1, policy.MERGE_BYTES])
def test_hugging_face_models(net, merge_bytes):
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(policy, "MERGE_BYTES", merge_bytes)
        for optimizer in (partial(SGD, lr=0.03), partial(ADAMW, lr=0.005)):
            assert_like_ddp(partial(NextToken, net, optimizer), lambda: "fsdp_ext", val=loader)
