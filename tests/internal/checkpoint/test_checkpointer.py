"""A Checkpointer needs a module and optimizers, and no Trainer."""

import pytest

from lightning_fsdp_ext.checkpoint.checkpointer import Checkpointer
from lightning_fsdp_ext.engine.optim.step import adapt
from tests.support.harness import distributed
from tests.support.internals import twins
from tests.support.parity import ADAMW, assert_close, weights
from tests.support.steps import run


def start():
    module, engine, _ = twins()
    optimizer = ADAMW(module.parameters())
    adapt(optimizer, engine.world)
    return module, optimizer


def train(module, optimizer, steps):
    for step in steps:
        optimizer.zero_grad()
        run(module, step)
        optimizer.step()


@distributed(ranks=2)
@pytest.mark.parametrize("kind", ["full", "sharded"])
def test_a_plain_loop_resumes_exactly(kind, tmp_path):
    checkpointer, (module, optimizer), (resumed, its_optimizer) = Checkpointer(), start(), start()
    train(module, optimizer, (0, 1))
    state = {"state_dict": module.state_dict(), "optimizer_states": [optimizer.state_dict()]}
    checkpointer.save(state, tmp_path / "a", module, [optimizer], state_dict_type=kind, background=True)
    train(module, optimizer, (2, 3))
    loaded = checkpointer.load(checkpointer.locate(tmp_path / "a"))
    checkpointer.restore_weights(resumed, loaded["state_dict"])
    checkpointer.restore_optimizers(resumed, [its_optimizer], loaded["optimizer_states"])
    train(resumed, its_optimizer, (2, 3))
    assert_close(weights(resumed), weights(module), 0)
