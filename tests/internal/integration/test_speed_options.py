"""What stepping during backward and compiled blocks hold in memory, and the profiler's ranges."""

from functools import partial

import pytest
import torch
from torch._dynamo.testing import CompileCounterWithBackend

from lightning_fsdp_ext.engine.model import models_of
from tests.support.harness import distributed
from tests.support.hostile import live_buffers
from tests.support.internals import gathered, gradient_shards, twins
from tests.support.parity import (
    Net,
    Task,
    assert_close,
    batch,
    build,
    ddp,
    loader,
    ours,
    trained,
    trainer,
)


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
def test_the_profiler_names_each_gather_wait_and_reduce():
    module, _, _ = twins()
    with torch.profiler.profile() as profile:
        module(batch()).sum().backward()
    names = {event.name for event in profile.events()}
    assert {
        f"fsdp_ext: {action} blocks.1" for action in ("gather", "wait for gather", "reduce", "wait for reduce")
    } <= names
