"""Stepping during backward, compiled blocks, the profiler's ranges, and cost at scale. Times are in the benchmark."""

from functools import partial

import lightning as L
import pytest
import torch
from lightning.pytorch.plugins import MixedPrecision
from torch._dynamo.testing import CompileCounterWithBackend
from torch.utils.checkpoint import checkpoint

from lightning_fsdp_ext.engine.model import models_of
from tests.support.harness import distributed
from tests.support.hostile import live_buffers
from tests.support.models import Grouped, Odd, Recomputed, Wandering
from tests.support.parity import (
    ADAMW,
    SGD,
    Net,
    Task,
    assert_close,
    batch,
    build,
    ddp,
    gathered,
    gradient_shards,
    loader,
    ours,
    trainer,
    twins,
    weights,
)


def trained(make, strategy, batches=4, **options):
    module = build(make)
    trainer(strategy, **options).fit(module, loader(batches))
    return weights(module)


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
def test_step_in_backward_frees_gradients_as_it_goes():
    module, counts = build(partial(Task, partial(Net, depth=8))), []

    def count(*args):
        counts.append(len(gradient_shards(models_of(module)[0])))

    for block in module.net.blocks:
        block.up.register_full_backward_hook(count)
    trainer(ours(step_in_backward=True)).fit(module, loader())
    assert 0 < max(counts) <= 2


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
@pytest.mark.parametrize("precision", ["32-true", "bf16-mixed"])
@pytest.mark.parametrize("in_place", [False, True])
def test_blocks_compiled_one_by_one_keep_one_graph_and_release_their_weights(in_place, precision):
    torch._dynamo.reset()
    counter, most = CompileCounterWithBackend("aot_eager"), []

    class Compiled(Task):
        def configure_model(self):
            for index, block in enumerate(self.net.blocks):
                if in_place:
                    block.compile(backend=counter)
                else:
                    self.net.blocks[index] = torch.compile(block, backend=counter, fullgraph=True)

        def on_before_backward(self, loss):
            most.append((len(gathered(models_of(self)[0])), buffers.nbytes))

    with live_buffers() as buffers:
        result = trained(Compiled, ours(), 6, precision=precision)
    actual = {name.replace("_orig_mod.", ""): value for name, value in result.items()}
    assert_close(actual, trained(Task, ddp(), 6, precision=precision))
    # Under autocast the first block's input has another dtype than the others'.
    assert counter.frame_count <= (1 if precision == "32-true" else 2)
    assert most[-1] == most[-2] and most[-1][0] <= 2


@distributed(ranks=2)
def test_a_compiled_lightning_module():
    torch._dynamo.reset()
    module = build()
    trainer(ours()).fit(torch.compile(module, backend="aot_eager"), loader(), loader())
    assert_close(weights(module), trained(Task, ddp()))


@distributed(ranks=2)
def test_the_profiler_names_each_gather_wait_and_reduce():
    module, _, _ = twins()
    with torch.profiler.profile() as profile:
        module(batch()).sum().backward()
    names = {event.name for event in profile.events()}
    assert {
        f"fsdp_ext: {action} blocks.1" for action in ("gather", "wait for gather", "reduce", "wait for reduce")
    } <= names
