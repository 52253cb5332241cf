"""Who takes part. To add a variant, add a row, and name it in a workload or after --contenders."""

from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass, replace
from functools import partial
from inspect import isfunction
from unittest import mock

import torch
from lightning.pytorch import Callback
from lightning.pytorch.strategies import DDPStrategy, Strategy

from benchmarks import peers
from benchmarks.lora import Adapter
from benchmarks.workloads import Precision, Task
from examples.gpt import Block
from lightning_fsdp_ext import FSDPExtStrategy, MixedPrecisionPolicy
from lightning_fsdp_ext.callbacks import GradientMonitor
from lightning_fsdp_ext.engine.comm.transport import DirectTransport, Transport

FLOOR = "floor"


@dataclass(frozen=True)
class Contender:
    label: str
    strategy: Callable[..., Strategy] = FSDPExtStrategy
    task: type[Task] = Task
    precision: Precision | None = None  # replaces the workload's
    # How it departs from what its precision promises. Losses must agree where both of these do.
    lossy: str | None = None
    callbacks: Callable[[], list[Callback]] = list
    budget: float | None = None  # gather_budget, as a share of the model's bytes
    compiled: bool = False
    context: Callable[[], AbstractContextManager[object]] = nullcontext  # entered for the whole of each run


def ours(**arguments: object) -> Callable[..., Strategy]:
    return partial(FSDPExtStrategy, **arguments)  # type: ignore[arg-type]


def backend_collectives() -> AbstractContextManager[object]:
    """Make CPU ranks call the backend's own collectives, as GPU ranks and the peers do, and not point-to-point sends.

    The contenders of a process share their transport objects, so this undoes the overrides in the transport's class.
    """
    inherited = {name: method for name, method in vars(Transport).items() if isfunction(method)}
    return mock.patch.multiple(DirectTransport, **inherited)  # type: ignore[call-overload]


ALL_UNITS = 2.0  # a budget with room for their padding

# DDP and FSDP1 each have a switch that Lightning leaves off and that can help them, so they run both ways.
CONTENDERS = {
    FLOOR: Contender("floor", peers.floor_strategy, peers.FloorTask, lossy="partial update"),
    "ddp": Contender("DDP", DDPStrategy),
    "ddp-views": Contender("DDP, gradient_as_bucket_view", partial(DDPStrategy, gradient_as_bucket_view=True)),
    "fsdp1": Contender("FSDP1", peers.FSDP1Strategy),
    "fsdp1-flat": Contender("FSDP1, use_orig_params=False", partial(peers.FSDP1Strategy, use_orig_params=False)),
    "fsdp1-adapters": Contender(
        "FSDP1, use_orig_params=False, adapters as units",
        partial(peers.FSDP1Strategy, auto_wrap_policy={Block, Adapter}, use_orig_params=False),
    ),
    "fsdp1-kept": Contender("FSDP1, SHARD_GRAD_OP and no_sync", peers.KeptFSDP1Strategy),
    "fsdp2": Contender("FSDP2", peers.fsdp2_strategy, peers.FSDP2Task),
    "fsdp2-kept": Contender("FSDP2, no reshard or sync until the update", peers.fsdp2_strategy, peers.KeptFSDP2Task),
    "fsdp2-bf16-reduce": Contender("FSDP2, bf16 reduce", peers.fsdp2_strategy, peers.BF16ReduceFSDP2Task),
    "ours": Contender("fsdp_ext"),
    "ours-blocks": Contender("fsdp_ext, one unit per block", ours(auto_wrap_policy={Block})),
    "ours-like-for-like": Contender(
        "fsdp_ext, one unit per block, the backend's collectives",
        ours(auto_wrap_policy={Block}),
        context=backend_collectives,
    ),
    "ours-early": Contender("fsdp_ext, step_in_backward", ours(step_in_backward=True)),
    **{
        f"ours-budget-{percent}": Contender(f"fsdp_ext, gather_budget of {percent}% of the model", budget=percent / 100)
        for percent in (0, 25, 50, 75)
    },
    "ours-budget": Contender("fsdp_ext, gather_budget for all units", budget=ALL_UNITS),
    "ours-auto": Contender("fsdp_ext, gather_budget='auto'", ours(gather_budget="auto")),
    "ours-local": Contender(
        "fsdp_ext, gather_budget and local accumulation", ours(accumulation="local"), budget=ALL_UNITS
    ),
    "ours-experts": Contender("fsdp_ext, expert_parallel", ours(expert_parallel=True)),
    "ours-monitor": Contender(
        "fsdp_ext, with GradientMonitor on every step", callbacks=lambda: [GradientMonitor(every_n_steps=1)]
    ),
    "ours-bf16-reduce": Contender(
        "fsdp_ext, bf16 reduce", ours(mixed_precision=MixedPrecisionPolicy(reduce_dtype=torch.bfloat16))
    ),
    "ours-bf16": Contender("fsdp_ext, bf16-mixed", precision="bf16-mixed"),
    "ours-bf16-grads": Contender(
        "fsdp_ext, bf16-mixed, bf16 gradients",
        ours(mixed_precision=MixedPrecisionPolicy(keep_low_precision_grads=True)),
        precision="bf16-mixed",
        lossy="bf16 gradients",
    ),
}
CONTENDERS |= {
    f"{name}-compiled": replace(CONTENDERS[name], label=f"{CONTENDERS[name].label}, compiled blocks", compiled=True)
    for name in ("ddp", "fsdp1", "fsdp2", "ours")
}
