"""GPUs for the tests: real ones where there are any, and otherwise simulated ones in torch's CPU build.

Importing this package neither compiles nor installs the simulator. CONTRIBUTING.md says what it can show.
"""

import functools
import os
import sys
from collections import Counter
from pathlib import Path

import pytest

from . import build

ROOT = Path(__file__).parents[3]
STARTUP = ROOT / "tests" / "support" / "startup"  # has the sitecustomize.py of the tests' processes
RACES = "SIMULATED_GPU_RACES"  # names the file to which every process appends its races
REQUIRED = "REQUIRE_GPU"  # if it is set, a test that finds no GPU of either kind fails instead of skipping

simulated_only = pytest.mark.simulated_only


def is_real():
    import torch

    return torch.backends.cuda.is_built() and not is_simulated() and torch.cuda.is_available()


def is_simulated():
    """Whether the simulator is installed in this process. It is in the ranks, and not in pytest's own."""
    return f"{__name__}.simulator" in sys.modules


@functools.cache
def _why_unavailable():
    if is_real():
        return None
    try:
        build.library()
    except build.Unavailable as error:
        return f"There is no GPU, and {error}"
    return None


def require():
    """Skip the running test where there is no GPU of either kind."""
    if reason := _why_unavailable():
        if os.environ.get(REQUIRED):
            pytest.fail(reason, pytrace=False)
        pytest.skip(reason)


def environment():
    """The variables under which a Python subprocess gets GPUs. Its races fail the running test."""
    require()
    return _environment(simulated=not is_real())


def _environment(simulated):
    paths = [str(STARTUP), str(ROOT), *filter(None, os.environ.get("PYTHONPATH", "").split(os.pathsep))]
    return {
        "OMP_NUM_THREADS": "1",
        **os.environ,
        "PYTHONPATH": os.pathsep.join(dict.fromkeys(paths)),
        "SIMULATED_GPU": "1" if simulated else "",
        "GLOO_SOCKET_IFNAME": "lo",
        "NCCL_SOCKET_IFNAME": "lo",
        "USE_HUB_KERNELS": "0",  # or transformers would fetch CUDA kernels
    }


def rank_environment(rank, size):
    """NCCL refuses two ranks of one host on a GPU, so where real GPUs are too few, each rank poses as a node."""
    import torch

    if not is_real() or size <= torch.cuda.device_count():
        return {"NCCL_SOCKET_IFNAME": "lo", "LOCAL_RANK": str(rank)}
    node = {"NCCL_HOSTID": f"node{rank}", "NODE_RANK": str(rank), "TEST_NODES": str(size)}
    return {"NCCL_SOCKET_IFNAME": "lo", "LOCAL_RANK": "0", **node}


def take_races(path):
    """Empty the file of races, and return a report of what it held, or an empty string."""
    races = Counter(Path(path).read_text(encoding="utf-8").splitlines())
    if not races:
        return ""
    Path(path).write_bytes(b"")
    lines = [f"{count} x {race}" for race, count in races.most_common(20)]
    return "\n".join(["Races on the simulated GPU:", *lines])


def fail_on_races():
    """Fail the running test if any of its processes has found a race."""
    if report := take_races(os.environ[RACES]):
        pytest.fail(report, pytrace=False)


def reset():
    """Undo what a test may have set on its rank."""
    import torch

    torch.cuda.set_per_process_memory_fraction(1.0)
    if torch.cuda.get_sync_debug_mode():  # setting it draws a warning on a real GPU
        torch.cuda.set_sync_debug_mode("default")
    if is_simulated():
        fail_allocation(None)
        set_foreign_bytes(0)


# What follows works only inside a process that has the simulator. Mark its tests `simulated_only`.


def _simulator():
    assert is_simulated(), "This needs the simulated GPU. Call it on a rank, and mark the test gpu.simulated_only."
    return sys.modules[f"{__name__}.simulator"]


def waits():
    """How often the host has waited for the GPU: for a stream, an event or the device, or in a blocking copy."""
    return _simulator().native.waits()


def allocations():
    """How many allocations on the GPU have been asked for, including those that failed."""
    return _simulator().native.allocations()


def fail_allocation(index):
    """Make one allocation on the GPU raise torch.OutOfMemoryError. 0 is the next one, and None is none."""
    _simulator().native.set_failing_allocation(None if index is None else allocations() + index)


def set_foreign_bytes(size):
    """Let something outside torch's allocator, such as NCCL or another process, hold this much of the GPU."""
    _simulator().set_foreign_bytes(size)


def pinned_bytes():
    """The host memory that is locked. torch rounds each of its pinned allocations up to a power of two."""
    return _simulator().native.pinned_bytes()


def traffic():
    """This rank's NCCL calls so far by kind, such as "all_gather", and their inputs' size as "all_gather_bytes"."""
    return _simulator().nccl.traffic.copy()


def expected_races():
    """A context that gives a list of the races found inside it. They do not fail the test."""
    return _simulator().expected_races()
