"""Starts fresh ranks on this machine and collects what they measured."""

import ctypes
import logging
import multiprocessing
import os
import pickle
import sys
import tempfile
import warnings
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import TypeVar
from unittest import mock

import torch
import torch.distributed as dist

Result = TypeVar("Result")
Job = Callable[[torch.device], list[Result]]
M_MMAP_THRESHOLD = -3  # from glibc's malloc.h


@dataclass(frozen=True)
class Machine:
    accelerator: str
    ranks: int

    def run(self, job: Job[Result], prompt_free: bool = False) -> list[Result]:
        """Runs the job on every rank. If one rank fails, all are stopped.

        With `prompt_free`, glibc returns each freed tensor to the system, so that resident memory follows what is used.
        """
        loopback = "lo0" if sys.platform == "darwin" else "lo"
        variables = {"OMP_NUM_THREADS": "1", "GLOO_SOCKET_IFNAME": loopback, "NCCL_SOCKET_IFNAME": loopback}
        # Ranks are forked from a server that has done the imports, which take longer than many a job.
        multiprocessing.set_forkserver_preload([__name__, "torch._dynamo"])
        with tempfile.TemporaryDirectory() as name, mock.patch.dict(os.environ, variables):
            folder = Path(name)
            arguments = job, folder, prompt_free
            torch.multiprocessing.start_processes(self._run_rank, arguments, self.ranks, start_method="forkserver")
            return [run for rank in range(self.ranks) for run in pickle.loads((folder / f"{rank}.pkl").read_bytes())]

    def _run_rank(self, rank: int, job: Job, folder: Path, prompt_free: bool) -> None:
        if prompt_free:
            ctypes.CDLL(None).mallopt(M_MMAP_THRESHOLD, 65536)
        # This tells Lightning not to launch ranks of its own.
        os.environ.update(LOCAL_RANK=str(rank), NODE_RANK="0", GROUP_RANK="0")
        torch.set_num_threads(1)
        # Each of the many Trainers would print its banner and its advice.
        for package in ("lightning.pytorch", "lightning.fabric", "lightning_fsdp_ext"):
            logging.getLogger(package).setLevel(logging.WARNING)
        warnings.filterwarnings("ignore", module=r"lightning\.")
        warnings.filterwarnings("ignore", ".* has both parameters with requires_grad")  # FSDP1, for each LoRA block
        # Meeting in a file leaves no port to listen on, or to race for.
        store = dist.FileStore(str(folder / "store"), self.ranks)
        if self.accelerator == "cuda":
            device = torch.device("cuda", rank)
            torch.cuda.set_device(device)
            dist.init_process_group("nccl", store=store, rank=rank, world_size=self.ranks, device_id=device)
        else:
            device = torch.device("cpu")
            dist.init_process_group("gloo", store=store, rank=rank, world_size=self.ranks)
        (folder / f"{rank}.pkl").write_bytes(pickle.dumps(job(device)))
        dist.barrier()
        dist.destroy_process_group()
