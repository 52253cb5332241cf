"""The dtypes of collectives and of gradients' local shards."""

from functools import partial

import pytest
import torch
from lightning.pytorch.callbacks import LambdaCallback
from torch.utils._python_dispatch import TorchDispatchMode

from lightning_fsdp_ext import MixedPrecisionPolicy
from lightning_fsdp_ext.engine.optim import update
from tests.support.harness import distributed
from tests.support.hostile import tracing
from tests.support.parity import (
    ADAMW,
    SGD,
    Block,
    Net,
    Task,
    assert_close,
    assert_like_ddp,
    build,
    ddp,
    fit,
    loader,
    ours,
    trainer,
)
from tests.support.precision import BF16, LOW_GRADS, Encoded, exact, rounding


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
