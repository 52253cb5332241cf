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


@gpu.simulated_only
@on_gpus()
def test_a_trial_survives_a_barrier_on_a_full_gpu():
    _, engine, _ = twins(partial(Net, Block, 1))

    def wait_on_full_gpu():
        try:
            if dist.get_rank() == 1:
                torch.cuda.set_per_process_memory_fraction(torch.cuda.memory_allocated() / torch.cuda.mem_get_info()[1])
            dist.barrier()
        finally:
            torch.cuda.set_per_process_memory_fraction(1.0)

    def is_out_of_memory(error):
        return isinstance(error, torch.OutOfMemoryError)

    assert not fits(engine.world, wait_on_full_gpu, is_out_of_memory)
    assert fits(engine.world, dist.barrier, is_out_of_memory)
