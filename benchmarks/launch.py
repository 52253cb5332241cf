"""Starts fresh ranks on this machine and collects what they measured."""

import logging
import os
import pickle
import sys
import tempfile
import warnings
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from unittest import mock

import torch
import torch.distributed as dist

from benchmarks.measure import Run

Job = Callable[[torch.device], list[Run]]


@dataclass(frozen=True)
class Machine:
    accelerator: str
    ranks: int

    def run(self, job: Job, **variables: str) -> list[Run]:
        """Runs the job on every rank, with these environment variables. If one rank fails, all are stopped."""
        loopback = "lo0" if sys.platform == "darwin" else "lo"
        variables |= {"OMP_NUM_THREADS": "1", "GLOO_SOCKET_IFNAME": loopback, "NCCL_SOCKET_IFNAME": loopback}
        with tempfile.TemporaryDirectory() as name, mock.patch.dict(os.environ, variables):
            folder = Path(name)
            torch.multiprocessing.spawn(self._run_rank, (job, folder), nprocs=self.ranks)
            return [run for rank in range(self.ranks) for run in pickle.loads((folder / f"{rank}.pkl").read_bytes())]

    def _run_rank(self, rank: int, job: Job, folder: Path) -> None:
        # This tells Lightning not to launch ranks of its own.
        os.environ.update(LOCAL_RANK=str(rank), NODE_RANK="0", GROUP_RANK="0")
        torch.set_num_threads(1)
        # Each of the many Trainers would print its banner and its advice.
        for package in ("lightning.pytorch", "lightning.fabric", "lightning_fsdp_ext"):
            logging.getLogger(package).setLevel(logging.WARNING)
        warnings.filterwarnings("ignore", module=r"lightning\.")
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
