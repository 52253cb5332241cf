"""Who takes part. To add a variant, add a row."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Literal

from lightning.pytorch import Callback
from lightning.pytorch.strategies import DDPStrategy, Strategy

import lightning_fsdp_ext as ext
from benchmarks.peers import FloorTask, FSDP1Strategy, FSDP2Task, floor_strategy, fsdp2_strategy
from benchmarks.workloads import Measure, Task
from examples.gpt import Block
from lightning_fsdp_ext.callbacks import GradientMonitor

FLOOR = "floor"


@dataclass(frozen=True)
class Contender:
    label: str
    strategy: Callable[[], Strategy]
    task: type[Task] = Task
    precision: Literal["32-true", "bf16-mixed"] = "32-true"
    # How it departs from what its precision promises. Losses must agree where both of these do.
    lossy: str | None = None
    # Unless it is asked for by name, it joins only the workloads that measure this.
    only: Measure | None = None
    callbacks: Callable[[], list[Callback]] = list


def ours_with_bf16_gradients() -> Strategy:
    return ext.FSDPExtStrategy(mixed_precision=ext.MixedPrecisionPolicy(keep_low_precision_grads=True))


# DDP and FSDP1 each have a switch that Lightning leaves off and that can help them, so they run both ways.
CONTENDERS = {
    FLOOR: Contender("floor", floor_strategy, FloorTask, lossy="partial update", only="time"),
    "ddp": Contender("DDP", DDPStrategy),
    "ddp-views": Contender("DDP, gradient_as_bucket_view", lambda: DDPStrategy(gradient_as_bucket_view=True)),
    "fsdp1": Contender("FSDP1", FSDP1Strategy),
    "fsdp1-flat": Contender("FSDP1, use_orig_params=False", lambda: FSDP1Strategy(use_orig_params=False)),
    "fsdp2": Contender("FSDP2", fsdp2_strategy, FSDP2Task),
    "ours": Contender("fsdp_ext", lambda: ext.FSDPExtStrategy()),
    "ours-blocks": Contender("fsdp_ext, one unit per block", lambda: ext.FSDPExtStrategy(auto_wrap_policy={Block})),
    "ours-early": Contender("fsdp_ext, step_in_backward", lambda: ext.FSDPExtStrategy(step_in_backward=True)),
    "ours-budget": Contender(
        "fsdp_ext, gather_budget for all units", lambda: ext.FSDPExtStrategy(gather_budget="64GiB")
    ),
    "ours-monitor": Contender(
        "fsdp_ext, with GradientMonitor on every step",
        lambda: ext.FSDPExtStrategy(),
        only="time",
        callbacks=lambda: [GradientMonitor(every_n_steps=1)],
    ),
    "ours-bf16": Contender(
        "fsdp_ext, bf16-mixed", lambda: ext.FSDPExtStrategy(), precision="bf16-mixed", only="memory"
    ),
    "ours-bf16-grads": Contender(
        "fsdp_ext, bf16-mixed, bf16 gradients",
        ours_with_bf16_gradients,
        precision="bf16-mixed",
        lossy="bf16 gradients",
        only="memory",
    ),
}
