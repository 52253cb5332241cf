"""The units and local shards under a real Trainer."""

from functools import partial

import pytest
import torch
import torch.distributed as dist
from lightning.pytorch.callbacks import LambdaCallback
from torch import nn

from lightning_fsdp_ext.engine.model import models_of
from lightning_fsdp_ext.engine.plan import policy
from lightning_fsdp_ext.engine.tensor import sharded
from tests.support.harness import distributed
from tests.support.models import Grouped, NextToken, gpt2
from tests.support.parity import (
    ADAMW,
    SGD,
    WIDTH,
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


@distributed()
@pytest.mark.parametrize("merge_bytes", [1, 8000])
def test_automatic_units(merge_bytes):
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(policy, "MERGE_BYTES", merge_bytes)
        assert_like_ddp(partial(Task, partial(Net, depth=6)), partial(ours, auto_wrap_policy=None))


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
@pytest.mark.parametrize("kernel", [{}, {"foreach": True}, {"fused": True}], ids=str)
def test_elementwise_optimizers_step_on_plain_pieces(kernel):
    for optimizer in (SGD, ADAMW):
        make = partial(Grouped, optimizer=partial(optimizer, **kernel))
        assert_like_ddp(make)
        with pytest.MonkeyPatch.context() as patch:
            forbid = LambdaCallback(on_train_start=lambda *_: patch.setattr(sharded, "dispatch", None))
            trainer(ours(), callbacks=forbid).fit(build(make), loader())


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
