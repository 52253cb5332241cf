"""The simulated GPU finds the mistakes that it is there for, and none in their mended twins."""

import subprocess
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from datetime import timedelta

import pytest
import torch
import torch.distributed as dist
from torch import nn

from tests.support import gpu
from tests.support.checkpoints import run_ranks
from tests.support.harness import TIMEOUT, on_gpus

pytestmark = gpu.simulated_only


def ones(size=8):
    return torch.ones(size, device="cuda")


def read_too_early(mended):
    side = torch.cuda.Stream()
    x = ones()
    if mended:
        side.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(side):
        x.sum()
    torch.cuda.current_stream().wait_stream(side)


def free_too_early(mended):
    side = torch.cuda.Stream()
    x = ones()
    side.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(side):
        x.sum()
    if mended:
        x.record_stream(side)


def host_reads_a_download(mended):
    host = ones().to("cpu", non_blocking=True)
    if mended:
        torch.cuda.current_stream().synchronize()
    host.add(1)


def host_overwrites_an_upload(mended):
    host = torch.ones(8).pin_memory()
    host.to("cuda", non_blocking=True)
    if mended:
        torch.cuda.current_stream().record_event().synchronize()
    host.zero_()


def read_a_result_before_wait(mended):
    x = ones()
    work = dist.all_reduce(x, async_op=True)
    if mended:
        work.wait()
    x.add(1)
    work.wait()


def write_a_source_before_wait(mended):
    part = ones()
    work = dist.all_gather_single(ones(16), part, async_op=True)
    if mended:
        work.wait()
    part.zero_()
    work.wait()


@on_gpus()
@pytest.mark.parametrize(
    "mistake",
    [
        read_too_early,
        free_too_early,
        host_reads_a_download,
        host_overwrites_an_upload,
        read_a_result_before_wait,
        write_a_source_before_wait,
    ],
)
def test_a_race_is_found_whatever_the_timing(mistake):
    with gpu.expected_races() as races:
        mistake(mended=True)
        assert races == []
        mistake(mended=False)
        assert races


@on_gpus()
def race_on_the_last_rank():
    read_too_early(mended=dist.get_rank() == 0)


def test_a_race_on_one_rank_fails_a_test():
    with pytest.raises(pytest.fail.Exception, match=r"(?s)Races on the simulated GPU.*test_simulated_gpu\.py"):
        race_on_the_last_rank((2, "nccl"))


def test_a_race_in_a_subprocess_fails_a_test():
    script = "import torch; torch.ones(8, device='cuda').to('cpu', non_blocking=True).add(1)"
    subprocess.run([sys.executable, "-c", script], env=gpu.environment(), check=True, timeout=TIMEOUT)
    with pytest.raises(pytest.fail.Exception, match="reads on the host what a copy may still be writing"):
        gpu.fail_on_races()


@on_gpus()
def test_an_operator_takes_no_cpu_tensor_but_a_scalar():
    assert (ones(2) + torch.ones(())).tolist() == [2, 2]
    with pytest.raises(RuntimeError, match="same device"):
        ones(2) + torch.ones(2)


@on_gpus()
def test_waits_are_counted_and_can_be_forbidden():
    before = gpu.waits()
    total = ones().sum()
    dist.all_reduce(total)
    assert gpu.waits() == before
    assert total.item() == 16
    assert gpu.waits() == before + 1
    torch.cuda.set_sync_debug_mode("error")
    with pytest.raises(RuntimeError, match="synchronizing"):
        total.item()


@on_gpus()
def test_memory_is_counted_and_runs_out():
    before = torch.cuda.memory_allocated()
    fresh = torch.empty(1024, device="cuda")
    assert torch.cuda.memory_allocated() == before + 4096
    assert fresh.isnan().all()
    with pytest.raises(torch.OutOfMemoryError):
        torch.empty(2**37, dtype=torch.uint8, device="cuda")


@on_gpus()
def test_a_chosen_allocation_fails_and_no_other():
    before = gpu.allocations()
    gpu.fail_allocation(1)
    ones()
    with pytest.raises(torch.OutOfMemoryError):
        ones()
    ones()
    assert gpu.allocations() == before + 3


@on_gpus()
def test_pinned_memory_is_rounded_up_to_a_power_of_two():
    before = gpu.pinned_bytes()
    pinned = torch.empty(4097, dtype=torch.uint8, pin_memory=True)
    assert gpu.pinned_bytes() == before + 8192
    del pinned
    assert gpu.pinned_bytes() == before


@on_gpus()
def test_gradients_equal_those_on_the_cpu():
    x = torch.randn(5, 2, 3, dtype=torch.float64)
    for layer in (nn.LSTM(3, 4), nn.GRU(3, 4), nn.Conv1d(2, 2, 1), nn.TransformerEncoderLayer(3, 1, 4, 0.0)):
        gradients = {}
        for device in ("cpu", "cuda"):
            layer.to(device, torch.float64).zero_grad()
            layer(x.to(device))[0].sin().sum().backward()
            gradients[device] = [param.grad.cpu().clone() for param in layer.parameters()]
        torch.testing.assert_close(gradients["cuda"], gradients["cpu"])


def results_of_collectives(device, group):
    rank = dist.get_rank()
    own = torch.arange(6.0, device=device) + 10 * rank
    results = {}
    for op in (dist.ReduceOp.SUM, dist.ReduceOp.AVG, dist.ReduceOp.MIN, dist.ReduceOp.MAX, dist.ReduceOp.PRODUCT):
        results[op.name] = own.clone()
        dist.all_reduce(results[op.name], op, group)
    results["broadcast"] = own.clone()
    dist.broadcast(results["broadcast"], 1, group)
    results["all_gather"] = own.new_empty(18)
    dist.all_gather_single(results["all_gather"], own, group)
    results["list"] = [own.new_empty(6) for _ in range(3)]
    dist.all_gather(results["list"], own, group)
    results["reduce_scatter"] = own.new_empty(2)
    dist.reduce_scatter_single(results["reduce_scatter"], own, group=group)
    results["scatter"] = own.new_empty(2)
    dist.scatter(results["scatter"], list(own.chunk(3)) if rank == 2 else None, 2, group)
    sent = [0, 2, 4]
    results["all_to_all"] = own.new_empty(3 * sent[rank])
    dist.all_to_all_single(results["all_to_all"], own, [sent[rank]] * 3, sent, group)
    results["ring"] = own.new_empty(6)
    sending = dist.isend(own, (rank + 1) % 3, group)
    dist.recv(results["ring"], (rank - 1) % 3, group)
    sending.wait()
    return results


@on_gpus(ranks=3)
def test_collectives_give_the_results_of_gloo():
    gloo = dist.new_group(backend="gloo")
    expected = results_of_collectives("cpu", gloo)
    torch.testing.assert_close(results_of_collectives("cuda", None), expected, check_device=False)
    dist.destroy_process_group(gloo)


@on_gpus()
def test_a_collective_is_counted_and_only_an_asynchronous_one_returns_work():
    before = gpu.traffic()
    assert dist.all_reduce(ones()) is None
    assert dist.all_reduce(ones(), async_op=True).wait()
    assert gpu.traffic() - before == {"all_reduce": 2, "all_reduce_bytes": 64}


@on_gpus()
def test_nccl_refuses_what_it_cannot_run():
    with pytest.raises(ValueError, match="contiguous"):
        dist.all_reduce(ones()[::2])
    with pytest.raises(TypeError, match="int16"):
        dist.all_reduce(ones().short())
    with pytest.raises(RuntimeError, match="No backend type associated with device type cpu"):
        dist.all_reduce(torch.ones(8))
    with pytest.raises(dist.DistBackendError, match="unlike collectives"):
        dist.all_reduce(ones(8 + dist.get_rank()))


@on_gpus()
def test_a_collective_without_its_peer_times_out():
    group = dist.new_group(timeout=timedelta(seconds=0.3))
    if dist.get_rank() == 0:
        # On the main thread, the engine would notice the missing peer first, if an earlier test had left a model.
        with ThreadPoolExecutor(1) as pool, pytest.raises(dist.DistBackendError, match="timeout"):
            pool.submit(dist.all_reduce, ones(), group=group).result()


def empty_the_cache_beside_a_stuck_collective():
    if dist.get_rank() == 1:
        return  # like a dead rank, it never joins
    work = dist.all_reduce(ones(), async_op=True)
    emptying = threading.Thread(target=torch.cuda.empty_cache, daemon=True)
    emptying.start()
    time.sleep(0.5)
    assert emptying.is_alive()
    assert not work.is_completed()
    dist.distributed_c10d._abort_process_group()
    emptying.join(TIMEOUT / 3)
    assert not emptying.is_alive()
    work.wait()  # it returns too


def test_empty_cache_waits_for_a_stuck_collective_until_the_abort(tmp_path):
    assert run_ranks(empty_the_cache_beside_a_stuck_collective, 2, tmp_path, backend="nccl") == [0, 0]
