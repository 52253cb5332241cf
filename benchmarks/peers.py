"""What the floor, FSDP1 and FSDP2 need in order to run through the Trainer."""

from contextlib import AbstractContextManager
from typing import Any

import torch
import torch.distributed as dist
from lightning.pytorch.strategies import FSDPStrategy, ModelParallelStrategy, SingleDeviceStrategy
from torch import nn
from torch.distributed.fsdp import FSDPModule, FullyShardedDataParallel, MixedPrecisionPolicy, fully_shard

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
        for parameter in sorted(super().updated_parameters(), key=torch.numel, reverse=True):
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
        kwargs.setdefault("auto_wrap_policy", {Block})
        super().__init__(forward_prefetch=True, **kwargs)

    def _setup_model(self, model: nn.Module) -> nn.Module:
        return FullyShardedDataParallel(
            model,
            cpu_offload=self.cpu_offload,
            mixed_precision=self.mixed_precision_config,
            sharding_strategy=self.sharding_strategy,
            device_id=self.root_device,
            **self.kwargs,
        )


class KeptFSDP1Strategy(FSDP1Strategy):
    """Spends memory on speed: weights stay gathered after forward, and a window is reduced once."""

    def __init__(self) -> None:
        super().__init__(sharding_strategy="SHARD_GRAD_OP")

    def block_backward_sync(self) -> AbstractContextManager[None]:  # type: ignore[override]
        assert isinstance(self.model, FullyShardedDataParallel)
        return self.model.no_sync()


def fsdp2_strategy() -> ModelParallelStrategy:
    return ModelParallelStrategy(data_parallel_size=dist.get_world_size(), tensor_parallel_size=1)


class FSDP2Task(Task):
    """One unit per block and one for the rest, as torch's tutorial has it."""

    reduce_dtype = torch.float32
    reshard_after_forward: bool | None = None  # torch's default

    def configure_model(self) -> None:
        assert self.device_mesh is not None
        # Autocast alone would leave it gathering in fp32.
        low = self.trainer.precision == "bf16-mixed"
        policy = MixedPrecisionPolicy(torch.bfloat16, self.reduce_dtype) if low else MixedPrecisionPolicy()
        mesh = self.device_mesh["data_parallel"]
        for module in (*self.network.blocks, self.network):
            fully_shard(module, mesh=mesh, mp_policy=policy, reshard_after_forward=self.reshard_after_forward)


class BF16ReduceFSDP2Task(FSDP2Task):
    reduce_dtype = torch.bfloat16


class KeptFSDP2Task(FSDP2Task):
    """Spends memory on speed: weights stay gathered until the update, and a window is reduced once."""

    reshard_after_forward = False

    def on_train_batch_start(self, batch: Any, index: int) -> None:
        assert isinstance(self.network, FSDPModule)
        last = (index + 1) % self.workload.micro_batches == 0
        self.network.set_requires_gradient_sync(last)
        self.network.set_reshard_after_backward(last)
        self.network.set_is_last_backward(last)
