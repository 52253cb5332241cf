"""A trial that runs out of memory on one rank leaves all ranks able to train."""

from functools import partial

import pytest
import torch
import torch.distributed as dist

from lightning_fsdp_ext.engine import HostCopy, fits
from lightning_fsdp_ext.engine.optim.step import adapt
from tests.support import gpu
from tests.support.harness import on_gpus
from tests.support.internals import twins
from tests.support.parity import SGD, Block, Net, assert_close, average_by_hand, batch, weights


@gpu.simulated_only
@on_gpus()
@pytest.mark.parametrize("settings", [{}, {"checkpointed": ("blocks.1",)}], ids=["plain", "recomputed"])
def test_a_trial_survives_a_failure_at_any_allocation(settings):
    module, engine, twin = twins(partial(Net, Block, 2), **settings)
    optimizer = SGD(module.parameters())
    adapt(optimizer, engine.world)
    copy = HostCopy(engine.world, module.parameters())

    def step():
        for index in range(2):
            with engine.batch():
                loss = module(batch(index)).square().mean()
            loss.backward()
        optimizer.step()

    for index in range(0, 10_000, 11):
        if dist.get_rank() == 1:
            gpu.fail_allocation(index)
        has_fitted = fits(engine.world, step, lambda error: isinstance(error, torch.OutOfMemoryError))
        gpu.fail_allocation(None)
        optimizer.state.clear()
        copy.write_back()
        if has_fitted:
            break
    assert has_fitted and index > 100
    step()
    for index in range(2):
        twin(batch(index)).square().mean().backward()
    average_by_hand(twin)
    SGD(twin.parameters()).step()
    assert_close(weights(module), weights(twin))
