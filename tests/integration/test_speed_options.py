"""Stepping during backward, and a compiled module. Times are in the benchmark."""

from functools import partial

import lightning as L
import pytest
import torch
from lightning.pytorch.plugins import MixedPrecision
from torch.utils.checkpoint import checkpoint

from tests.support.harness import distributed
from tests.support.models import Grouped, Odd, Recomputed, Wandering
from tests.support.parity import (
    ADAMW,
    SGD,
    Net,
    Task,
    assert_close,
    build,
    ddp,
    loader,
    ours,
    trained,
    trainer,
    weights,
)


class Reusing(Net):
    def forward(self, x):
        return super().forward(x + self.blocks[1](self.stem(x))[:, :5])


@distributed()
@pytest.mark.parametrize("net", [Odd, Reusing, Wandering, partial(Recomputed, "around", True)])
def test_step_in_backward_equals_an_ordinary_step(net):
    for optimizer, options in (
        (SGD, {"gradient_clip_val": 0.1, "gradient_clip_algorithm": "value"}),
        (ADAMW, {"accumulate_grad_batches": 2}),
    ):
        make = partial(Grouped, net, optimizer)
        unused = net is Wandering
        assert_close(trained(make, ours(step_in_backward=True), 5, **options), trained(make, ddp(unused), 5, **options))


@distributed(ranks=4)
def test_step_in_backward_with_replicas():
    strategy = ours(step_in_backward=True, sharding_strategy="HYBRID_SHARD", device_mesh=(2, 2))
    assert_close(trained(Task, strategy, accumulate_grad_batches=2), trained(Task, ddp(), accumulate_grad_batches=2))


@distributed(ranks=2)
def test_what_cannot_combine_with_step_in_backward_is_refused_by_name():
    class Looking(Task):
        def on_after_backward(self): ...

    class Watcher(L.Callback):
        def on_before_optimizer_step(self, *args): ...

    class Twice(Net):
        def forward(self, x):
            return super().forward(x + checkpoint(self.blocks[2], self.stem(x), use_reentrant=True)[:, :5])

    for make, options, message in (
        (Task, {"gradient_clip_val": 1}, "clipping by norm"),
        (Task, {"plugins": MixedPrecision("16-mixed", "cpu")}, "loss scaler"),
        (Looking, {}, "Looking.on_after_backward"),
        (Task, {"callbacks": Watcher()}, "Watcher.on_before_optimizer_step"),
        (partial(Task, optimizer=torch.optim.Adafactor), {}, "optimizer Adafactor"),
        (partial(Task, Twice), {}, "has updated net.blocks.2, but the step uses it again"),
    ):
        with pytest.raises((ValueError, RuntimeError), match=f"step_in_backward.*{message}"):
            trained(make, ours(step_in_backward=True), **options)


@distributed(ranks=2)
def test_a_compiled_lightning_module():
    torch._dynamo.reset()
    module = build()
    trainer(ours()).fit(torch.compile(module, backend="aot_eager"), loader(), loader())
    assert_close(weights(module), trained(Task, ddp()))
