"""Starts the ranks of a whole job, and counts what a process holds."""

import gc
import os
import socket
import threading

import torch
import torch.distributed as dist

from tests.support import scenario
from tests.support.harness import FORKS, TIMEOUT

ENVIRONMENT = {**os.environ, "OMP_NUM_THREADS": "1", "GLOO_SOCKET_IFNAME": "lo", "MASTER_ADDR": "127.0.0.1"}


def free_port():
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return probe.getsockname()[1]


def run_forked(folder, *arguments, ranks=(0, 1)):
    """As under a cluster's launcher that ends nobody, and with no time spent on imports. Returns each rank's status."""
    shared = {**ENVIRONMENT, "MASTER_PORT": str(free_port())}
    variables = [shared | {"LOCAL_RANK": str(rank)} for rank in ranks] or [shared]
    processes = [FORKS.Process(target=forked, args=(own, folder, *arguments)) for own in variables]
    try:
        for process in processes:
            process.start()
        for process in processes:
            process.join(TIMEOUT)
            assert process.exitcode is not None, "a process was left"
        return [process.exitcode for process in processes], (folder / "log").read_text()
    finally:
        for process in processes:
            process.kill()


def forked(variables, folder, script, detail=""):
    """`script` is a function, or the name of one in `scenario`."""
    os.environ.update(variables)
    torch.set_num_threads(1)
    log = os.open(folder / "log", os.O_WRONLY | os.O_CREAT | os.O_APPEND)
    for descriptor in (1, 2):
        os.dup2(log, descriptor)
    main = script if callable(script) else getattr(scenario, script)
    main(folder, detail)


def resources(module=None):
    gc.collect()
    dist.barrier()  # The shards of a deleted model are freed once the ranks know that all have deleted it.
    gc.collect()
    tensors = [item for item in gc.get_objects() if type(item) is torch.Tensor]
    hooks = sum(len(m._forward_hooks) + len(m._forward_pre_hooks) for m in module.modules()) if module else 0
    files, threads = (len(os.listdir(f"/proc/self/{name}")) for name in ("fd", "task"))
    groups = len(dist.distributed_c10d._world.pg_map)
    return len(tensors), hooks, files, threads, threading.active_count(), groups
