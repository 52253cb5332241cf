"""Runs a test's body on every rank of a group of real processes.

Starting ranks takes longer than most tests, so there is one group for each size and backend, and tests reuse it. A
group in which a test has failed is killed, since its ranks may be out of step, and the next test starts a new one.
Between its tests a group is suspended.

    @distributed(ranks=(2, 3))
    def test_something():  # runs on two ranks and then on three, and fails if any rank raises or warns
        assert dist.get_rank() < dist.get_world_size()
"""

import atexit
import faulthandler
import functools
import gc
import importlib
import inspect
import logging
import multiprocessing
import os
import signal
import sys
import tempfile
import time
import traceback
import warnings
from contextlib import contextmanager, suppress
from datetime import timedelta
from multiprocessing.connection import wait

import pytest

from tests.support import gpu
from tests.support.gpu import forks

# The first three run on CPUs over gloo: `HostileTransport`, `DirectTransport`, and the `Transport` that NCCL uses too.
TRANSPORTS = ("hostile_direct", "direct", "collective", "nccl")
TIMEOUT = int(os.environ.get("TEST_TIMEOUT", 180))
# Processes are forked from a server that has done the imports, which take longer than most tests.
PRELOADED = ["lightning_fsdp_ext", "torch._dynamo", "pytest"]
FORKS = multiprocessing.get_context("forkserver")
FORKS.set_forkserver_preload(PRELOADED)
_MANY_MODULES = 50  # An import of this many is a library, such as transformers.
_groups = {}  # by size and backend
warning_filters = []  # those of the running test, as pytest spells them

# Tests run more threads than there are cores. A gloo thread that wakes up then preempts a sender that holds gloo's
# lock, and spins on that lock for a whole time slice. Under SCHED_BATCH a waking thread preempts nobody. conftest.py
# imports this module first, so every rank, thread and subprocess that a test starts inherits the policy.
if sys.platform == "linux":
    with suppress(OSError):  # A sandbox may forbid the call, which only makes the tests slower.
        os.sched_setscheduler(0, os.SCHED_BATCH, os.sched_param(0))


def distributed(ranks=2, transports=("hostile_direct",)):
    """Run the test once for each number of ranks and each transport. Its arguments must be picklable."""
    sizes = [ranks] if isinstance(ranks, int) else ranks
    return _on_layouts([(size, name) for size in sizes for name in transports])


def on_gpus(ranks=2):
    """`distributed` over NCCL: on real GPUs if there are any, and otherwise on simulated ones."""
    return distributed(ranks, transports=["nccl"])


def on_cpus_and_gpus():
    """For a test in which the order of collectives, copies and kernels matters."""
    return _on_layouts([(2, "hostile_direct"), (3, "nccl")])


def _on_layouts(cases):
    def decorate(body):
        @pytest.mark.parametrize("layout", cases, ids=lambda case: f"{case[0]}ranks-{case[1]}")
        @functools.wraps(body)
        def test(layout, **kwargs):
            size, transport = layout
            backend = "nccl" if transport == "nccl" else "gloo"
            if (size, backend) not in _groups:
                _groups[size, backend] = _Group(size, backend)
            _groups[size, backend].run((body.__module__, body.__name__, transport, warning_filters, kwargs))

        # pytest reads the signature to learn which fixtures and parameters to pass.
        layout = inspect.Parameter("layout", inspect.Parameter.POSITIONAL_OR_KEYWORD)
        test.__signature__ = inspect.Signature([layout, *inspect.signature(body).parameters.values()])
        return test

    return decorate


def processes_for(backend):
    """The multiprocessing context for ranks. For NCCL, it skips the running test where there is no GPU."""
    if backend == "gloo":
        return FORKS
    gpu.require()
    return forks.processes(PRELOADED)


def join_group(rank, size, backend, store_path, seconds):
    """Make this process a rank of the default group."""
    import torch
    import torch.distributed as dist

    os.environ.update(LOCAL_RANK=str(rank), MASTER_ADDR="127.0.0.1", OMP_NUM_THREADS="1")
    os.environ["GLOO_SOCKET_IFNAME"] = "lo0" if sys.platform == "darwin" else "lo"
    torch.set_num_threads(1)
    device = None
    if backend == "nccl":
        os.environ.update(gpu.rank_environment(rank, size))
        device = torch.device("cuda", int(os.environ["LOCAL_RANK"]))
        torch.cuda.set_device(device)
    store = dist.FileStore(store_path, size)
    timeout = timedelta(seconds=seconds)
    # Lightning binds the default group to the rank's GPU too. Without that, each of its bare barriers warns.
    dist.init_process_group(backend, store=store, rank=rank, world_size=size, timeout=timeout, device_id=device)


class _Group:
    """The processes of the ranks. Each takes a job from its pipe, and answers with None or a traceback."""

    def __init__(self, size, backend):
        context = processes_for(backend)
        self.key = size, backend
        self.folder = tempfile.TemporaryDirectory()
        self.pipes = []
        self.processes = []
        for rank in range(size):
            ours, theirs = context.Pipe()
            process = context.Process(target=_serve, args=(rank, size, backend, self.folder.name, theirs))
            process.start()
            self.processes.append(process)
            theirs.close()
            self.pipes.append(ours)
        atexit.register(self.stop)

    def run(self, job):
        self._signal(signal.SIGCONT)
        for pipe in self.pipes:
            pipe.send(job)
        pending = set(self.pipes)
        errors = []
        deadline = time.monotonic() + TIMEOUT
        while pending and (ready := wait(pending, deadline - time.monotonic())):
            for pipe in ready:
                pending.remove(pipe)
                try:
                    error = pipe.recv()
                except EOFError:
                    error = "The process died."
                if error:
                    errors.append(f"Rank {self.pipes.index(pipe)}: {error}")
                    deadline = min(deadline, time.monotonic() + 1)  # The others may be waiting for this rank.
        if pending or errors:
            self.stop()
            pytest.fail(errors[0] if errors else f"Timed out after {TIMEOUT} s.", pytrace=False)
        # Each of gloo's groups wakes a thread 100 times a second. Idle ranks would slow the other tests.
        self._signal(signal.SIGSTOP)
        gpu.fail_on_races()

    def _signal(self, number):
        for process in self.processes:
            os.kill(process.pid, number)

    def stop(self):
        atexit.unregister(self.stop)
        if _groups.get(self.key) is self:
            del _groups[self.key]
        for process in self.processes:
            process.kill()
            process.join()
        self.folder.cleanup()


def _serve(rank, size, backend, folder, pipe):
    """The main function of a rank."""
    import torch.distributed as dist
    from lightning.fabric.utilities import registry

    os.chdir(folder)
    # Each Trainer and Fabric looks for callbacks in every installed package, which is a tenth of a small test.
    registry.entry_points = functools.cache(registry.entry_points)
    gc.freeze()  # Otherwise each collection walks through all that was imported.
    logging.getLogger("lightning.pytorch").setLevel(logging.WARNING)
    logging.getLogger("lightning.fabric").setLevel(logging.WARNING)
    join_group(rank, size, backend, os.path.join(folder, "store"), TIMEOUT)
    meshes = {name: {} for name in TRANSPORTS}
    while True:
        module, name, transport, filters, kwargs = pipe.recv()
        faulthandler.dump_traceback_later(TIMEOUT - 2)
        try:
            with no_unexpected_warnings(filters), pytest.MonkeyPatch.context() as patch:
                os.environ.pop("PL_GLOBAL_SEED", None)  # A Trainer would reseed with that of an earlier test.
                _use_transport(transport, meshes[transport], patch)
                getattr(_imported(module), name).__wrapped__(**kwargs)
            if backend == "nccl":
                gpu.reset()
            dist.barrier()
            pipe.send(None)
        except BaseException:
            pipe.send(traceback.format_exc())
        faulthandler.cancel_dump_traceback_later()


@functools.cache
def _imported(module):
    """Earlier tests' garbage is collected first, since nothing that is frozen is ever freed."""
    known = len(sys.modules)
    imported = importlib.import_module(module)
    if len(sys.modules) > known + _MANY_MODULES:
        gc.collect()
        gc.freeze()
    return imported


def _use_transport(name, meshes, patch):
    """Each transport has meshes of its own, which later tests reuse."""
    from lightning_fsdp_ext.engine import world
    from lightning_fsdp_ext.engine.comm import transport
    from tests.support import hostile

    shared = world.World.get()
    patch.setattr(shared, "meshes", meshes)
    if name == "hostile_direct":
        patch.setattr(transport, "choose", hostile.HostileTransport)
    if name == "collective":
        patch.setattr(transport, "choose", transport.Transport)


@contextmanager
def no_unexpected_warnings(filters):
    """Fail on a warning that pytest's `filters` do not ignore. That waits for the end, since code may catch errors."""
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        for text in filters:
            action, _, message = text.partition(":")
            if action == "ignore":
                warnings.filterwarnings(action, message)
        yield
    assert not caught, "Unexpected warnings:\n" + "\n".join(dict.fromkeys(map(str, caught)))
