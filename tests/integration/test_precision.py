"""The four dtypes, and Lightning's precision plugins."""

from functools import partial

import pytest
import torch
from lightning.pytorch.callbacks import LambdaCallback
from lightning.pytorch.plugins import DoublePrecision, FSDPPrecision, HalfPrecision, MixedPrecision, Precision
from torch import nn
from torch.nn import functional as F
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils.checkpoint import checkpoint

from lightning_fsdp_ext import MixedPrecisionPolicy
from lightning_fsdp_ext.engine.optim import update
from tests.support.harness import TRANSPORTS, distributed
from tests.support.hostile import tracing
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
    average_by_hand,
    build,
    ddp,
    fit,
    loader,
    ours,
    trainer,
)

BF16 = {"precision": "bf16-mixed"}
LOW_GRADS = MixedPrecisionPolicy(keep_low_precision_grads=True)
# With three ranks the order of a sum differs from DDP's in the last bit, which rounding to bf16 can magnify.
exact = distributed(ranks=2)


@distributed(ranks=2, transports=TRANSPORTS)
def test_bf16_mixed_equals_ddp():
    assert_like_ddp(val=loader, gradient_clip_val=5.0, **BF16)


@distributed(ranks=3)
def test_bf16_mixed_on_three_ranks():
    assert_like_ddp(data=partial(loader, 1), **BF16)
    assert_like_ddp(tolerance=torch.finfo(torch.bfloat16).eps, **BF16)


@exact
def test_param_dtype():
    def strategy(dtype):
        return ours(mixed_precision=MixedPrecisionPolicy(param_dtype=dtype))

    with tracing() as trace:
        assert_like_ddp(strategy=partial(strategy, torch.float32), **BF16)
    fp32 = 4 * sum(param.numel() for param in Block().parameters())
    assert all(event.nbytes >= fp32 for event in trace.of("gather") if "blocks" in event.unit)
    assert_close(fit(Task, strategy("bf16")), fit(Task, ddp(), **BF16))


class Sometimes(Net):
    calls = 0

    def forward(self, x):
        self.calls += 1
        x = self.stem(x)
        for block in self.blocks[: 2 if self.calls % 48 == 0 else 3]:
            x = block(x)
        return self.head(x)


@distributed()
@pytest.mark.parametrize("accumulation", ["sharded", "local"])
def test_gradients_accumulate_in_fp32(accumulation):
    options = {"accumulate_grad_batches": 48, "data": partial(loader, 48, batch_size=1), **BF16}
    expected = fit(partial(Task, Sometimes), ddp(unused=True), **options)
    with tracing() as trace:
        mark = [LambdaCallback(on_train_batch_start=lambda *args: trace.note("batch", str(args[-1])))]
        actual = fit(partial(Task, Sometimes), ours(accumulation=accumulation), callbacks=lambda: mark, **options)
    # One rounding to bf16 would be off by 4e-3 of the value.
    torch.testing.assert_close(actual, expected, rtol=1e-5, atol=1e-6)
    last = trace.index_of("batch 47")
    early, late = ([event.unit for event in part if event.kind == "reduce"] for part in (trace[:last], trace[last:]))
    if accumulation == "local":
        assert not early and "net.blocks.2" in late
    else:
        assert early.count("net.blocks.2") == 47


class Keeping(Task):
    def optimizer_zero_grad(self, epoch, batch_idx, optimizer):
        optimizer.zero_grad(set_to_none=False)


def rounding():
    """DDP with gradients rounded as a bf16 shard rounds them."""

    def round_all(_, module):
        average_by_hand(module)
        for param in module.parameters():
            param.grad.copy_(param.grad.bfloat16())

    return [LambdaCallback(on_after_backward=round_all)]


def upcast(result):
    return [{name: grad.float() for name, grad in step.items()} for step in result["gradients"]], result["weights"]


@exact
@pytest.mark.parametrize("task", [Task, Keeping])
@pytest.mark.parametrize("window", [1, 2])
def test_low_precision_gradients(task, window):
    for optimizer in (SGD, partial(ADAMW, fused=True), partial(torch.optim.Adafactor, lr=0.05)):
        make, options = partial(task, optimizer=optimizer), {"accumulate_grad_batches": window, **BF16}
        with pytest.MonkeyPatch.context() as patch:
            patch.setattr(update, "_UPCAST_BYTES", 1000)
            actual = fit(make, ours(mixed_precision=LOW_GRADS), **options)
        assert {grad.dtype for step in actual["gradients"] for grad in step.values()} == {torch.bfloat16}
        assert_close(upcast(actual), upcast(fit(make, ddp(), callbacks=rounding, **options)))


@distributed()
def test_low_precision_gradients_clip_and_are_never_all_in_fp32():
    class Upcasts(TorchDispatchMode):
        """The most bytes that casts to fp32 hold at once."""

        live, peak = (), 0

        def __torch_dispatch__(self, func, types, args=(), kwargs=None):
            result = func(*args, **(kwargs or {}))
            if func is torch.ops.aten._to_copy.default and result.dtype == torch.float32:
                self.live = [
                    *(s for s in self.live if torch._C._storage_Use_Count(s._cdata) > 1),
                    result.untyped_storage(),
                ]
                self.peak = max(self.peak, sum(storage.nbytes() for storage in self.live))
            return result

    module = build(partial(Task, partial(Net, depth=8), ADAMW))
    fitter = trainer(ours(mixed_precision=LOW_GRADS), gradient_clip_val=0.01, **BF16)
    fitter.fit(module, loader(2))
    grads = [param.grad for param in module.parameters()]
    assert torch.cat([grad.cpu().flatten().float() for grad in grads]).norm() == pytest.approx(0.01, rel=0.02)
    stored = sum(storage.nbytes() for storage in {grad._storage.local_shard.untyped_storage() for grad in grads})
    assert 2 * stored == sum(
        s.nbytes() for s in {p._storage.local_shard.untyped_storage() for p in module.parameters()}
    )
    with pytest.MonkeyPatch.context() as patch, Upcasts() as upcasts:
        patch.setattr(update, "_UPCAST_BYTES", 1000)
        fitter.optimizers[0].step()
    assert 0 < upcasts.peak < stored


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


class Delicate(Block):
    """What goes wrong when all weights are gathered in bf16."""

    def __init__(self):
        super().__init__()
        self.table = nn.Embedding(4, WIDTH)
        self.batch_norm = nn.BatchNorm1d(WIDTH)
        self.router = nn.Linear(WIDTH, WIDTH)
        self.gain = nn.Parameter(torch.rand(WIDTH))
        self.order = nn.Parameter(torch.randperm(WIDTH), requires_grad=False)
        self.register_buffer("angles", torch.rand(WIDTH) * 1000, persistent=False)

    def forward(self, x):
        x = self.table(torch.arange(len(x))) + x
        assert x.dtype == torch.float32
        x = self.batch_norm(x)[:, self.order] * self.gain * self.angles.cos()
        with torch.autocast("cpu", enabled=False):
            gates = self.router(x).softmax(-1) + F.linear(x, self.router.weight.float()).sigmoid()
        return super().forward(x * gates)


class Peeking(Block):
    """Checkpoints inside its forward, as Hugging Face's layers do. The recompute must see what DDP's does."""

    def forward(self, x):
        weight = self.down.weight

        def inner(x):
            assert self.down.weight is weight and self.down.weight.dtype == torch.float32
            return Block.forward(self, x)

        return checkpoint(inner, x, use_reentrant=False)


class Encoded(Task):
    def __init__(self):
        super().__init__(partial(Net, Delicate))
        self.encoder = nn.Sequential(nn.Linear(5, 9), nn.GroupNorm(3, 9), nn.Linear(9, 5)).requires_grad_(False)

    def forward(self, x):
        with torch.autocast("cpu", enabled=False):
            x = self.encoder(x)
        return self.net(x)


@exact
def test_mixed_dtypes_and_delicate_layers():
    assert_like_ddp(partial(Task, partial(Net, Mixed)))
    assert_like_ddp(partial(Task, partial(Net, Mixed)), **BF16)
    assert_like_ddp(partial(Task, partial(Net, Peeking)), **BF16)
    assert_like_ddp(Encoded, val=loader, **BF16)
    assert_like_ddp(Encoded, partial(ours, activation_checkpointing_policy=nn.Linear), **BF16)


@exact
def test_reduce_dtype_and_buffer_dtype():
    module = build(Encoded)
    policy = MixedPrecisionPolicy(reduce_dtype="bf16", buffer_dtype="bf16")
    with tracing() as trace:
        trainer(ours(mixed_precision=policy, ignored_modules="net.head"), **BF16).fit(module, loader(1))
    assert {event.summed_in for event in trace.of("reduce") + trace.of("average")} == {torch.bfloat16}
    block = module.net.blocks[0]
    assert (block.angles.dtype, block.batch_norm.running_var.dtype) == (torch.bfloat16, torch.float32)
    assert block.up.weight.grad.dtype == module.net.head.weight.grad.dtype == torch.float32
    actual = fit(Task, ours(mixed_precision=MixedPrecisionPolicy(reduce_dtype="bf16")), data=partial(loader, 1))
    assert_close(actual, fit(Task, ddp(), data=partial(loader, 1)), torch.finfo(torch.bfloat16).eps)
