"""What runs on each rank: runs through the Trainer, timed or weighed."""

import gc
import sys
import time
from collections.abc import Sequence
from dataclasses import dataclass, replace
from itertools import pairwise
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist
from lightning.pytorch import Callback, LightningModule, Trainer
from lightning.pytorch.plugins.environments import LightningEnvironment
from torch.utils.data import DataLoader

from benchmarks.contenders import CONTENDERS
from benchmarks.workloads import Workload

PROCESS_STATUS = Path("/proc/self/status")


@dataclass(frozen=True)
class Run:
    """One fit of one contender, as one rank saw it."""

    contender: str
    rank: int
    losses: list[float]  # or what was generated
    step_seconds: list[float]
    peak_bytes: int = 0
    host_seconds: Sequence[float] = ()  # the processor time that each step took, without the wait for a GPU at its end


class Recorder(Callback):
    """Times each step from its start to the next one's, so that no work can hide between two steps."""

    def __init__(self, warmup_batches: int) -> None:
        self.times: list[float] = []
        self.host_times: list[float] = []
        self._waited = 0.0  # processor time in `synchronize`, which spins
        self.outputs: list[torch.Tensor] = []
        self._warmup_batches = warmup_batches

    def on_train_batch_start(self, trainer: Trainer, module: LightningModule, *args: Any) -> None:
        self._note_time(trainer)

    def on_train_batch_end(self, trainer: Trainer, module: LightningModule, outputs: Any, *args: Any) -> None:
        self.outputs.append(outputs["loss"])

    def on_train_epoch_end(self, trainer: Trainer, module: LightningModule) -> None:
        self._note_time(trainer)

    def on_predict_batch_start(self, trainer: Trainer, pl_module: LightningModule, *args: Any, **kwargs: Any) -> None:
        self._note_time(trainer)

    def on_predict_batch_end(
        self, trainer: Trainer, pl_module: LightningModule, outputs: Any, *args: Any, **kwargs: Any
    ) -> None:
        self.outputs.append(outputs)

    def on_predict_epoch_end(self, trainer: Trainer, module: LightningModule) -> None:
        self._note_time(trainer)

    def _note_time(self, trainer: Trainer) -> None:
        if len(self.times) == self._warmup_batches > 0:
            torch.compiler.set_stance("fail_on_recompile")  # no timed step may compile
        self.host_times.append(time.process_time() - self._waited)
        if trainer.strategy.root_device.type == "cuda":
            torch.cuda.synchronize()
            self._waited = time.process_time() - self.host_times[-1]
        self.times.append(time.perf_counter())


def fit(device: torch.device, workload: Workload, name: str, steps: int, warmup: int) -> Run:
    """Runs a new model with a new Trainer. The warm-up steps count for the losses and not for the times."""
    contender, rank, window = CONTENDERS[name], dist.get_rank(), workload.micro_batches
    recorder, task = Recorder(warmup * window), contender.task(workload)
    if contender.compiled:
        for block in task.network.blocks:
            block.compile(backend=workload.compile_backend, dynamic=False)
    size = sum(parameter.nbytes for parameter in task.parameters())
    budget = {} if contender.budget is None else {"gather_budget": int(contender.budget * size)}
    trainer = Trainer(
        strategy=contender.strategy(**budget),
        precision=contender.precision or workload.precision,
        accumulate_grad_batches=window,
        inference_mode=False,  # which leaves no_grad
        accelerator=device.type,
        devices=dist.get_world_size(),
        # The ranks exist already, whatever a cluster's variables may say.
        plugins=[LightningEnvironment()],
        callbacks=[recorder, *contender.callbacks()],
        max_epochs=1,
        use_distributed_sampler=False,
        logger=False,
        enable_checkpointing=False,
        enable_progress_bar=False,
        enable_model_summary=False,
    )
    batches: Any = workload.batches((warmup + steps) * window, rank)
    loader = DataLoader(batches, batch_size=None)
    # Nothing else lines up the floor's ranks, which must compete for the machine as the others do.
    dist.barrier()
    # The contenders share dynamo's cache. Past its limit, the later ones would run eagerly without a word.
    limits = torch._dynamo.config.patch(recompile_limit=256, fail_on_recompile_limit_hit=True)
    with limits, torch.compiler.set_stance("default"), contender.context():
        if workload.new_tokens:
            trainer.predict(task, loader)
        else:
            trainer.fit(task, loader)
    seconds = [end - start for start, end in pairwise(recorder.times[::window])]
    host_seconds = [end - start for start, end in pairwise(recorder.host_times[::window])]
    losses = torch.stack(recorder.outputs).flatten().tolist()
    return Run(name, rank, losses, seconds[warmup:], host_seconds=host_seconds[warmup:])


def take_turns(device: torch.device, workload: Workload, names: list[str]) -> list[Run]:
    """Fits each contender once a round, in a rotating order, so that a drift in the machine's speed falls on all."""
    runs = []
    for index in range(workload.rounds):
        _announce(f"{workload.name}: round {index + 1} of {workload.rounds}")
        first = index % len(names)
        for name in names[first:] + names[:first]:
            runs.append(fit(device, workload, name, workload.steps, workload.warmup))
            # Trainers hold cycles. Collect this one now, not in the next contender's time.
            gc.collect()
    return runs


def weigh(device: torch.device, workload: Workload, name: str, steps: int) -> list[Run]:
    """Finds one contender's peak, from building the model to the last step. It needs a process of its own."""
    _announce(f"{workload.name}: {name}")
    # A first fit imports and loads much that is no part of a contender's memory.
    fit(device, replace(workload, width=32, layers=1, vocabulary=32), name, steps=1, warmup=0)
    gc.collect()
    on_gpu = device.type == "cuda"
    before = 0 if on_gpu else _status_bytes("VmRSS")
    run = fit(device, workload, name, steps, warmup=0)
    peak = torch.cuda.max_memory_allocated() if on_gpu else _status_bytes("VmHWM")
    return [replace(run, peak_bytes=peak - before)]


def _status_bytes(field: str) -> int:
    fields = dict(line.split(":", 1) for line in PROCESS_STATUS.read_text().splitlines())
    return int(fields[field].split()[0]) * 1024


def _announce(message: str) -> None:
    if dist.get_rank() == 0:
        print(message, file=sys.stderr, flush=True)
