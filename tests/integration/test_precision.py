"""The four dtypes, and Lightning's precision plugins."""

from functools import partial

import pytest
import torch
from lightning.pytorch.plugins import DoublePrecision, FSDPPrecision, HalfPrecision, MixedPrecision, Precision
from torch import nn
from torch.utils.checkpoint import checkpoint

from tests.support.harness import TRANSPORTS, distributed
from tests.support.models import Overflowing
from tests.support.parity import (
    ADAMW,
    SGD,
    WIDTH,
    Block,
    Net,
    Task,
    assert_close,
    assert_like_ddp,
    ddp,
    fit,
    loader,
    ours,
)
from tests.support.precision import BF16, LOW_GRADS, Encoded, exact, rounding


@distributed(ranks=2, transports=TRANSPORTS)
def test_bf16_mixed_equals_ddp():
    assert_like_ddp(val=loader, gradient_clip_val=5.0, **BF16)


@distributed(ranks=3)
def test_bf16_mixed_on_three_ranks():
    assert_like_ddp(data=partial(loader, 1), **BF16)
    assert_like_ddp(tolerance=torch.finfo(torch.bfloat16).eps, **BF16)


def _optimi(params):
    from optimi import AdamW

    return AdamW(params, lr=0.01, eps=1e-3, foreach=False)


def _torchao(params):
    from torchao.optim import _AdamW

    return _AdamW(params, lr=0.01, eps=1e-3)


@exact
@pytest.mark.parametrize("optimizer", [_optimi, _torchao])
def test_low_precision_optimizers_get_the_gradients_as_they_are(optimizer):
    seen = set()

    def spied(params):
        instance = optimizer(params)
        instance.register_step_post_hook(lambda _, *args: seen.add(instance.param_groups[0]["params"][0].grad.dtype))
        return instance

    make = partial(Task, optimizer=spied)
    with torch.compiler.set_stance("force_eager"):
        actual = fit(make, ours(mixed_precision=LOW_GRADS), **BF16)
        assert seen == {torch.bfloat16}
        # They square the gradient, or use it as scratch space, in its own dtype.
        expected = fit(make, ddp(), callbacks=rounding, **BF16)
        assert_close(actual["weights"], expected["weights"], 0.01 * 4 * 4 * torch.finfo(torch.bfloat16).eps)
        assert_like_ddp(make, precision="bf16-true")


@exact
@pytest.mark.parametrize("precision", ["32-true", "64-true", "bf16-mixed", "bf16-true", "16-true"])
def test_precision_by_flag_and_by_plugin(precision):
    plugins = {
        "32-true": Precision,
        "64-true": DoublePrecision,
        "bf16-mixed": partial(MixedPrecision, precision, "cpu"),
    }
    expected = assert_like_ddp(precision=precision, val=loader)
    plugin = plugins.get(precision, partial(HalfPrecision, precision))
    assert_close(fit(Task, ours(), plugins=lambda: [plugin()], val=loader), expected)
    if precision != "64-true":
        assert_close(fit(Task, ours(precision_plugin=FSDPPrecision(precision)), val=loader), expected)


@distributed()
@pytest.mark.parametrize("fused", [False, True])
def test_all_ranks_skip_the_same_steps_and_keep_the_same_scale(fused):
    def plugins():
        return [MixedPrecision("16-mixed", "cpu", torch.amp.GradScaler("cpu", 256.0, growth_interval=2))]

    for optimizer in (SGD, ADAMW):
        result = assert_like_ddp(
            partial(Overflowing, partial(optimizer, fused=fused)), plugins=plugins, data=partial(loader, 5)
        )
        assert result["seen"] == [256, 256, 128, 128, 256]
    assert_like_ddp(plugins=plugins, gradient_clip_val=0.5, data=partial(loader, 1))


class Mixed(Block):
    def __init__(self):
        super().__init__()
        self.wide = nn.Linear(WIDTH, WIDTH, dtype=torch.float64)
        self.low = nn.Linear(WIDTH, WIDTH, dtype=torch.bfloat16)

    def forward(self, x):
        return super().forward(x + self.wide(x.double()).float() * 0.1 + self.low(x.bfloat16()) * 0.1)


class Peeking(Block):
    """Checkpoints inside its forward, as Hugging Face's layers do. The recompute must see what DDP's does."""

    def forward(self, x):
        weight = self.down.weight

        def inner(x):
            assert self.down.weight is weight and self.down.weight.dtype == torch.float32
            return Block.forward(self, x)

        return checkpoint(inner, x, use_reentrant=False)


@exact
def test_mixed_dtypes_and_delicate_layers():
    assert_like_ddp(partial(Task, partial(Net, Mixed)))
    assert_like_ddp(partial(Task, partial(Net, Mixed)), **BF16)
    assert_like_ddp(partial(Task, partial(Net, Peeking)), **BF16)
    assert_like_ddp(Encoded, val=loader, **BF16)
    assert_like_ddp(Encoded, partial(ours, activation_checkpointing_policy=nn.Linear), **BF16)
