"""Times saves and loads beside FSDP2's, and weighs the start of a model that is built on the meta device."""

import gc
import tempfile
import time
import warnings
from collections.abc import Callable
from concurrent.futures import Future
from dataclasses import replace
from functools import partial
from pathlib import Path
from statistics import median
from typing import Any

import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from lightning.pytorch import Callback, Trainer
from lightning.pytorch.callbacks import LambdaCallback
from lightning.pytorch.plugins import AsyncCheckpointIO
from lightning.pytorch.plugins.environments import LightningEnvironment
from lightning.pytorch.strategies import ModelParallelStrategy, Strategy
from torch.distributed.checkpoint.state_dict import get_state_dict
from torch.utils.data import DataLoader

from benchmarks import report
from benchmarks.launch import Machine
from benchmarks.measure import PROCESS_STATUS, _status_bytes
from benchmarks.peers import FSDP2Task
from benchmarks.workloads import WORKLOADS, Task, Workload
from examples.gpt import Block
from lightning_fsdp_ext import FSDPExtStrategy

NAME = "checkpoints"
ROUNDS = 3
CONTENDERS = [(engine, kind) for kind in ("full", "sharded") for engine in ("FSDP2", "fsdp_ext")]
COLUMNS = ("save", "async pause", "resume")
_TITLES = {"wide": "checkpoints: time", "big": "checkpoints: start from the meta device"}
Timing = tuple[tuple[str, str], str, float]


def section(machine: Machine, changes: dict[str, Any], rounds: int) -> str:
    timed, big = (replace(WORKLOADS[name], **{**changes, "name": title}) for name, title in _TITLES.items())
    # The system's temporary folder is the storage that is measured. TMPDIR chooses another.
    with tempfile.TemporaryDirectory() as folder:
        timings: list[Any] = machine.run(partial(take_turns, workload=timed, folder=Path(folder), rounds=rounds))
    parts = [
        report.heading(timed),
        f"Weights and AdamW's state. Medians of {rounds} rounds, until the slowest rank is done. A resume is the time "
        "from fit() to on_train_start. FSDP2's async sharded save is torch's async_save, which Lightning does not use.",
        _time_table(timings),
    ]
    if machine.accelerator == "cuda" or PROCESS_STATUS.exists():
        peaks: list[Any] = machine.run(partial(weigh_start, workload=big), prompt_free=True)
        parts += [report.heading(big), _memory_table(max(peaks), big, machine)]
    return "\n\n".join(parts)


def take_turns(device: torch.device, workload: Workload, folder: Path, rounds: int) -> list[Any]:
    group = dist.new_group(backend="gloo")  # for torch's async_save
    warnings.filterwarnings("ignore", "Detected an existing checkpoint")
    timings: list[Timing] = []
    for index in range(rounds):
        first = index % len(CONTENDERS)
        for contender in CONTENDERS[first:] + CONTENDERS[:first]:
            seconds = _turn(device, workload, contender, folder / "-".join(contender), group)
            timings += [(contender, column, value) for column, value in seconds.items()]
            gc.collect()
    return timings if dist.get_rank() == 0 else []


def _turn(
    device: torch.device, workload: Workload, contender: tuple[str, str], path: Path, group: Any
) -> dict[str, float]:
    engine, kind = contender
    seconds: dict[str, float] = {}
    pending: list[Any] = []

    def now() -> float:
        if device.type == "cuda":
            torch.cuda.synchronize()
        dist.barrier()
        return time.perf_counter()

    def prepare(steps: int, callback: Callback, *plugins: Any) -> tuple[Trainer, Callable[..., None]]:
        strategy: Strategy = FSDPExtStrategy(auto_wrap_policy={Block}, state_dict_type=kind)
        if engine == "FSDP2":
            strategy = ModelParallelStrategy(dist.get_world_size(), 1, save_distributed_checkpoint=kind == "sharded")
        trainer = _trainer(device, strategy, steps, callback, *plugins)
        batches: Any = workload.batches(1, dist.get_rank())
        task = (FSDP2Task if engine == "FSDP2" else Task)(workload)
        return trainer, partial(trainer.fit, task, DataLoader(batches, batch_size=None))

    def save(column: str, *_: Any) -> None:
        start = now()
        if column == "async pause" and contender == ("FSDP2", "sharded"):
            model, optimizer = get_state_dict(trainer.lightning_module, trainer.optimizers)
            state = {"model": model, "optimizer": optimizer}
            pending.append(dcp.async_save(state, checkpoint_id=f"{path}-async", process_group=group))
        else:
            trainer.save_checkpoint(path)
        seconds[column] = now() - start

    for column, plugins in (("async pause", [AsyncCheckpointIO()]), ("save", [])):
        trainer, fit = prepare(1, LambdaCallback(on_train_end=partial(save, column)), *plugins)
        fit()
        trainer.strategy.checkpoint_io.teardown()  # ModelParallelStrategy does not wait for its writes
        for future in pending:
            assert isinstance(future, Future)
            future.result()
    trainer, fit = prepare(2, LambdaCallback(on_train_start=lambda *_: seconds.update(resume=now() - start)))
    start = now()
    fit(ckpt_path=path)
    return seconds


def weigh_start(device: torch.device, workload: Workload) -> list[Any]:
    """The peak from building the model to the start of training. It needs a process of its own."""
    warnings.filterwarnings("ignore", "Some writes to these tensors were lost")  # the values do not matter here
    peaks = []

    def start(workload: Workload) -> None:
        on_gpu = device.type == "cuda"
        before = 0 if on_gpu else _status_bytes("VmRSS")

        def weigh(*_: Any) -> None:
            peaks.append((torch.cuda.max_memory_allocated() if on_gpu else _status_bytes("VmHWM")) - before)

        trainer = _trainer(device, FSDPExtStrategy(auto_wrap_policy={Block}), 1, LambdaCallback(on_train_start=weigh))
        with trainer.init_module(empty_init=True):
            task = Task(workload)
        batches: Any = workload.batches(1, dist.get_rank())
        trainer.fit(task, DataLoader(batches, batch_size=None))

    start(replace(workload, width=32, layers=1, vocabulary=32))  # imports much that is no part of the model
    gc.collect()
    start(workload)
    return peaks[1:]


def _trainer(device: torch.device, strategy: Strategy, steps: int, callback: Callback, *plugins: Any) -> Trainer:
    return Trainer(
        strategy=strategy,
        accelerator=device.type,
        devices=dist.get_world_size(),
        plugins=[LightningEnvironment(), *plugins],
        callbacks=[callback],
        max_steps=steps,
        use_distributed_sampler=False,
        logger=False,
        enable_checkpointing=False,
        enable_progress_bar=False,
        enable_model_summary=False,
    )


def _time_table(timings: list[Timing]) -> str:
    def cell(*key: Any) -> str:
        return f"{1e3 * median(timing[2] for timing in timings if timing[:2] == key):.0f}"

    rows = [[", ".join(contender), *(cell(contender, column) for column in COLUMNS)] for contender in CONTENDERS]
    return report.table(["contender", *(f"{column} (ms)" for column in COLUMNS)], rows)


def _memory_table(peak: int, workload: Workload, machine: Machine) -> str:
    with torch.device("meta"):
        unit = sum(param.nbytes for param in Block(workload.width).parameters())
    whole = 4 * workload.parameter_count()
    sizes = {"the whole model": whole, "limit: shard + 3 units": whole / machine.ranks + 3 * unit, "fsdp_ext": peak}
    rows = [[label, f"{size / report.MIB:.0f}"] for label, size in sizes.items()]
    return report.table(["weights", "peak before the first step (MiB per rank)"], rows)
