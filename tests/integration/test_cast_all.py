"""`cast_all`, against an unsharded model that computes with low copies of its fp32 masters."""

from functools import partial

import pytest
import torch
from lightning.pytorch.plugins import MixedPrecision
from torch import nn

from lightning_fsdp_ext import MixedPrecisionPolicy
from tests.support.harness import distributed
from tests.support.models import Experts
from tests.support.parity import (
    ADAMW,
    SGD,
    WIDTH,
    Block,
    Language,
    Net,
    Rounded,
    Task,
    assert_close,
    build,
    casting_all,
    ddp,
    fit,
    loader,
    ours,
    trainer,
)

BF16 = {"precision": "bf16-mixed"}


class Awkward(Block):
    """BatchNorm, an fp32 buffer, a bare parameter, and a layer that runs in fp32."""

    def __init__(self):
        super().__init__()
        self.batch_norm = nn.BatchNorm1d(WIDTH)
        self.gain = nn.Parameter(torch.rand(WIDTH))
        self.router = nn.Linear(WIDTH, WIDTH)
        self.router.takes_fp32 = self.norm.takes_fp32 = True
        self.register_buffer("angles", torch.rand(WIDTH) * 1000)

    def forward(self, x):
        x = self.batch_norm(x) * self.gain * self.angles.cos()
        with torch.autocast("cpu", enabled=False):
            gates = self.router(x).softmax(-1)
        return super().forward(x * gates)


def assert_like_rounded(net, optimizer=SGD, strategy=casting_all, **options):
    expected = fit(partial(Rounded, net, optimizer), ddp(unused=True), **options)
    actual = fit(partial(Task, net, optimizer), strategy(), **options)
    assert_close(actual, expected)
    assert {value.dtype for value in actual["gradients"][-1].values() if value is not None} == {torch.float32}
    return actual


# With three ranks the order of a sum differs in the last bit, which a later step's rounding can magnify.
@distributed(ranks=2)
@pytest.mark.parametrize("net", [Net, Language, partial(Net, Awkward), partial(Net, Experts)])
def test_it_trains_like_the_twin(net):
    for optimizer in (SGD, ADAMW):
        assert_like_rounded(net, optimizer, accumulate_grad_batches=2, gradient_clip_val=50.0, val=loader, **BF16)


@distributed(ranks=3)
@pytest.mark.parametrize("net", [Language, partial(Net, Awkward)])
def test_on_three_ranks(net):
    assert_like_rounded(net, accumulate_grad_batches=4, **BF16)


@distributed(ranks=2)
@pytest.mark.parametrize(
    "options",
    [
        {"activation_checkpointing_policy": Block},
        {"sharding_strategy": "SHARD_GRAD_OP", "accumulation": "local"},
        {"cpu_offload": True, "gather_budget": "1MiB"},
        {"auto_wrap_policy": None},
    ],
    ids=str,
)
def test_with_other_options(options):
    assert_like_rounded(Language, strategy=partial(casting_all, **options), accumulate_grad_batches=2, **BF16)


@distributed(ranks=2)
def test_with_a_loss_scale():
    def plugins():
        return [MixedPrecision("16-mixed", "cpu", torch.amp.GradScaler("cpu", 256.0))]

    assert_like_rounded(Net, plugins=plugins)


@distributed(ranks=2)
def test_compiled_blocks():
    class Compiled(Language):
        def __init__(self):
            super().__init__()
            for block in self.blocks:
                block.compile(backend="aot_eager")

    torch._dynamo.reset()
    assert_close(fit(partial(Task, Compiled), casting_all(), **BF16), fit(partial(Rounded, Language), ddp(), **BF16))


@distributed(ranks=2)
def test_every_weight_is_low_in_forward_and_fp32_at_rest():
    module, seen = build(partial(Task, Language)), set()
    for layer in (module.net.table, module.net.blocks[1].norm, module.net.blocks[1].up):
        layer.register_forward_pre_hook(lambda layer, _: seen.add(layer.weight.dtype))
    trainer(casting_all(auto_wrap_policy={Language}), **BF16).fit(module, loader(1))
    assert seen == {torch.bfloat16}
    assert {value.dtype for value in module.state_dict().values()} == {torch.float32}


@distributed(ranks=2, transports=["direct"])
def test_where_nothing_is_gathered_low_it_is_an_error():
    for precision in ("32-true", "bf16-true"):
        with pytest.raises(ValueError, match=f"cast_all=True.*precision='{precision}'.*Use precision='bf16-mixed'"):
            trainer(casting_all(), precision=precision).fit(build(), loader())
    with pytest.raises(ValueError, match=r"cast_all=True.*param_dtype=float32"):
        trainer(ours(mixed_precision=MixedPrecisionPolicy("fp32", cast_all=True)), **BF16).fit(build(), loader())
    with pytest.raises(ValueError, match="cast_all"):
        casting_all(sharding_strategy="NO_SHARD")
    with pytest.raises((TypeError, ValueError), match="cast_all"):
        MixedPrecisionPolicy(cast_all="yes")
