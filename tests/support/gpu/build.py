"""Compiles native.cpp, once for each version of it, of torch and of Python. It does not import torch."""

import functools
import hashlib
import importlib.metadata
import importlib.util
import os
import shutil
import subprocess
import sys
import sysconfig
from pathlib import Path

HERE = Path(__file__).parent
FLAGS = ["-std=c++20", "-O1", "-shared", "-fPIC", "-fvisibility=hidden", "-w", "-DNDEBUG"]


class Unavailable(RuntimeError):
    """The simulated GPU cannot be built here."""


@functools.cache
def library():
    """The path of the compiled module."""
    torch = Path(importlib.metadata.distribution("torch").locate_file("torch"))
    version = importlib.metadata.version("torch")
    if sys.platform != "linux":
        raise Unavailable("the simulated GPU needs Linux")
    if any(torch.glob("lib/libtorch_cuda.*")) or any(torch.glob("lib/libtorch_hip.*")):
        raise Unavailable(f"the simulated GPU needs torch's CPU build, and {version} is built for GPUs")
    sources = [(HERE / name).read_text(encoding="utf-8") for name in ("native.cpp", "order.h")]
    key = hashlib.sha256(repr((sources, FLAGS, version, sys.version)).encode()).hexdigest()[:16]
    cache = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "lightning-fsdp-ext"
    path = cache / f"simulated-gpu-{key}.so"
    if not path.exists():
        _compile(torch, path)
    return path


def _compile(torch, path):
    import fcntl

    if not shutil.which("g++"):
        raise Unavailable("the simulated GPU needs g++")
    path.parent.mkdir(parents=True, exist_ok=True)
    with path.with_suffix(".lock").open("w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        if path.exists():  # another process compiled it while this one waited
            return
        print("Compiling the simulated GPU, once.", file=sys.stderr)
        headers = torch / "include", torch / "include/torch/csrc/api/include", sysconfig.get_path("include")
        linked = f"-L{torch / 'lib'}", "-lc10", "-ltorch_cpu", "-ltorch_python"
        unfinished = path.with_suffix(".unfinished")
        command = ["g++", *FLAGS, *(f"-I{each}" for each in headers), HERE / "native.cpp", *linked, "-o", unfinished]
        result = subprocess.run(command, capture_output=True, text=True, errors="replace")
        if result.returncode:
            errors = [line for line in result.stderr.splitlines() if "error" in line]
            raise Unavailable("the simulated GPU does not compile against this torch: " + "\n".join(errors[:5]))
        unfinished.rename(path)


def load():
    """torch must have been imported, since the module links against its libraries."""
    spec = importlib.util.spec_from_file_location("simulated_gpu", library())
    module = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    return module
