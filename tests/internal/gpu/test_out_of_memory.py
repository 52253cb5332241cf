"""One rank runs out of memory. The run goes on to DDP's numbers, or ends on all ranks with that error."""

import os
import time
from datetime import timedelta
from multiprocessing.connection import wait

import pytest
import torch
import torch.distributed as dist
from lightning.pytorch.callbacks import LambdaCallback
from torch import nn

from lightning_fsdp_ext.engine import world
from lightning_fsdp_ext.engine.guard import failures
from tests.support import fabric as fabrics
from tests.support import gpu, harness
from tests.support.parity import assert_close, build, loader, ours, trainer, weights

pytestmark = gpu.simulated_only
ERROR = "out of memory"


def job(folder, target, *args):
    """Each rank's messages. A failure aborts NCCL, so each job has processes of its own."""
    context, store = harness.processes_for("nccl"), str(folder / f"store{time.monotonic_ns()}")
    pipes, processes = [], []
    for rank in range(2):
        ours, theirs = context.Pipe()
        processes.append(context.Process(target=serve, args=(rank, store, theirs, target, args), daemon=True))
        processes[-1].start()
        pipes.append(ours)
        theirs.close()
    try:
        assert all(wait([pipe], harness.TIMEOUT) for pipe in pipes), "a rank hangs"
        return [pipe.recv() for pipe in pipes]
    finally:
        for process in processes:
            process.kill()
            process.join()


def serve(rank, store, pipe, target, args):
    failures.POLL, failures.GRACE, failures.LAST_CHANCE = 0.02, 0.1, 60
    harness.join_group(rank, 2, "nccl", store, 10 * harness.TIMEOUT)
    progress = {}
    try:
        target(progress, *args)
        pipe.send((progress, None))
    except Exception as error:
        pipe.send((progress, f"{type(error).__name__}: {error}"))
    os._exit(1)


def make():
    torch.manual_seed(0)
    return nn.Sequential(nn.Linear(8, 8, bias=False), nn.Linear(8, 8, bias=False), nn.Linear(8, 8, bias=False))


def data(rank):
    return torch.randn(2, 8, generator=torch.Generator().manual_seed(rank))


def retried(action):
    try:
        return action()
    except torch.OutOfMemoryError:
        return action()


def fail_each(progress, first, what, folder):
    """Fail rank 1's allocations in turn, from the `first` on, for as long as the job survives."""
    fabric = fabrics.launched(fabrics.ours(auto_wrap_policy={nn.Linear}, timeout=timedelta(minutes=10)))
    module, twin = make(), make()
    model, optimizer = fabric.setup(module, torch.optim.SGD(module.parameters(), 0.05))
    oracle, x = torch.optim.SGD(twin.parameters(), 0.05), data(fabric.global_rank).to(fabric.device)

    def differentiate():
        optimizer.zero_grad()
        fabric.backward(model(x).square().mean())

    def step():
        retried(differentiate)
        retried(optimizer.step)
        oracle.zero_grad()
        twin(torch.cat([data(0), data(1)])).square().mean().backward()
        oracle.step()

    def save():
        try:
            fabric.save(folder / "a.ckpt", {"model": model})
        except torch.OutOfMemoryError:  # every rank gets it
            fabric.save(folder / "a.ckpt", {"model": model})
        assert_close(torch.load(folder / "a.ckpt")["model"], twin.state_dict())

    def snapshot():
        copies = [retried(param.detach().clone) for param in module.parameters()]
        assert_close([retried(copy.cpu) for copy in copies], list(twin.parameters()))

    for index in range(first, 1000):
        for _ in range(3):  # from the third step on, collectives are planned ahead
            step()
        progress["index"], before = index, gpu.allocations()
        if fabric.global_rank == 1:
            gpu.fail_allocation(index)
        {"step": step, "save": save, "snapshot": snapshot}[what]()
        gpu.fail_allocation(None)
        has_failed = fabric.broadcast(gpu.allocations() - before > index, src=1)
        assert_close(weights(model), twin.state_dict())
        if not has_failed:
            return
        progress["survived"] = progress.get("survived", 0) + 1


@pytest.mark.parametrize("what", ["step", "save", "snapshot"])
def test_each_allocation_fails_in_turn(what, tmp_path):
    first = survived = 0
    while True:
        (progress, of_first), (_, of_second) = job(tmp_path, fail_each, first, what, tmp_path)
        survived += progress.get("survived", 0)
        if of_first is None and of_second is None:
            break
        assert ERROR in str(of_first) and ERROR in str(of_second), (progress, of_first, of_second)
        first = progress["index"] + 1
    assert survived >= 3, "each of the three weights has a gather that can start again"


def save_on_a_full_gpu(progress, folder):
    def save(fitter, module):
        if dist.get_rank() == 1:
            torch.cuda.set_per_process_memory_fraction(0.0)
        fitter.save_checkpoint(folder / "a.ckpt")

    world.GRACE = 0.2
    trainer(ours(), callbacks=LambdaCallback(on_train_end=save)).fit(build(), loader(1))


def test_a_gpu_that_stays_full_ends_a_save_on_all_ranks(tmp_path):
    assert all(ERROR in error for _, error in job(tmp_path, save_on_a_full_gpu, tmp_path))


def fail_beside_a_collective(progress):
    def strike(*args):
        if dist.get_rank() == 0:
            time.sleep(0.5)
        else:  # nobody joins this one
            progress["launched"] = bool(dist.all_reduce(values, group=group, async_op=True))
        raise ZeroDivisionError

    world.GRACE = 0.2
    group = dist.new_group([0, 1])
    values = torch.ones(1, device="cuda")
    world.World.get().groups.own.add(group)  # as one of the engine's, it is launched without a sync point
    try:
        trainer(ours(), callbacks=LambdaCallback(on_train_batch_end=strike)).fit(build(), loader(1))
    finally:
        progress["ended"] = time.monotonic()
        if dist.get_rank() == 0:
            time.sleep(3)  # its closed socket would end the simulated collective


def test_teardown_aborts_a_stuck_collective_before_it_waits_for_the_gpu(tmp_path):
    (of_first, _), (progress, error) = job(tmp_path, fail_beside_a_collective)
    assert progress["launched"] and error.startswith("ZeroDivisionError")
    assert progress["ended"] < of_first["ended"] + 2.5
