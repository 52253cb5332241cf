"""What the floor, FSDP1 and FSDP2 need in order to run through the Trainer."""

from typing import Any

import torch
import torch.distributed as dist
from lightning.pytorch.strategies import FSDPStrategy, ModelParallelStrategy, SingleDeviceStrategy
from torch import nn
from torch.distributed.fsdp import FullyShardedDataParallel, fully_shard

from benchmarks.workloads import Task
from examples.gpt import Block


def floor_strategy() -> SingleDeviceStrategy:
    """Each rank trains alone, so not even the Trainer communicates."""
    return SingleDeviceStrategy(torch.cuda.current_device() if dist.get_backend() == "nccl" else "cpu")


class FloorTask(Task):
    """The whole forward and backward, and 1/N of the update. Its losses are therefore not the others'."""

    def updated_parameters(self) -> list[nn.Parameter]:
        shares: list[list[nn.Parameter]] = [[] for _ in range(dist.get_world_size())]
        sizes = [0] * len(shares)
        for parameter in sorted(self.parameters(), key=torch.numel, reverse=True):
            smallest = sizes.index(min(sizes))
            shares[smallest].append(parameter)
            sizes[smallest] += parameter.numel()
        return shares[dist.get_rank()]

    def configure_optimizers(self) -> torch.optim.Optimizer:
        self.all_parameters = list(self.parameters())
        return super().configure_optimizers()

    def optimizer_zero_grad(self, *args: Any, **kwargs: Any) -> None:
        # Backward would otherwise pay to add into the gradients that the optimizer does not own.
        for parameter in self.all_parameters:
            parameter.grad = None


class FSDP1Strategy(FSDPStrategy):
    """The stock strategy with one unit per block, given the device itself because a CPU has no index."""

    def __init__(self, **kwargs: Any) -> None:
        super().__init__(auto_wrap_policy={Block}, forward_prefetch=True, **kwargs)

    def _setup_model(self, model: nn.Module) -> nn.Module:
        return FullyShardedDataParallel(
            model,
            cpu_offload=self.cpu_offload,
            mixed_precision=self.mixed_precision_config,
            sharding_strategy=self.sharding_strategy,
            device_id=self.root_device,
            **self.kwargs,
        )


def fsdp2_strategy() -> ModelParallelStrategy:
    return ModelParallelStrategy(data_parallel_size=dist.get_world_size(), tensor_parallel_size=1)


class FSDP2Task(Task):
    """One unit per block and one for the rest, as torch's tutorial has it."""

    def configure_model(self) -> None:
        assert self.device_mesh is not None
        for module in (*self.network.blocks, self.network):
            fully_shard(module, mesh=self.device_mesh["data_parallel"])
