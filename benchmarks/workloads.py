"""What is trained: the sizes, the data and the LightningModule that all contenders share."""

from dataclasses import dataclass
from typing import Literal

import torch
from lightning.pytorch import LightningModule
from torch import Tensor, nn
from torch.nn import functional as F

from examples.gpt import GPT

Measure = Literal["time", "memory"]

# Every contender gets the same one. Fused is the default, since it spares the peers their cost per tensor.
ADAMW_KERNELS: dict[str, dict] = {"fused": {"fused": True}, "foreach": {"foreach": True}, "loop": {"foreach": False}}


@dataclass(frozen=True)
class Workload:
    name: str
    width: int
    layers: int
    vocabulary: int
    batch_size: int
    context: int
    measure: Measure
    adamw: str = "fused"

    def network(self) -> GPT:
        return GPT(self.vocabulary, self.context, self.width, self.layers)

    def parameter_count(self) -> int:
        with torch.device("meta"):
            return sum(p.numel() for p in self.network().parameters())

    def batches(self, count: int, rank: int) -> list[Tensor]:
        """Tokens that differ by rank and follow Zipf's law: with something to learn, a bad update shows in the loss."""
        generator = torch.Generator().manual_seed(rank)
        weights = (1 / torch.arange(1, self.vocabulary + 1)).expand(self.batch_size, -1)
        return [torch.multinomial(weights, self.context + 1, True, generator=generator) for _ in range(count)]


WORKLOADS = {
    workload.name: workload
    for workload in (
        Workload("deep", width=128, layers=48, vocabulary=512, batch_size=1, context=64, measure="time"),
        Workload("wide", width=512, layers=8, vocabulary=4096, batch_size=2, context=128, measure="time"),
        Workload("big", width=768, layers=24, vocabulary=4096, batch_size=1, context=64, measure="memory"),
    )
}


class Task(LightningModule):
    """Next-token prediction, from the same initial weights every time."""

    def __init__(self, workload: Workload) -> None:
        super().__init__()
        torch.manual_seed(0)
        self.network = workload.network()
        self.adamw = workload.adamw

    def training_step(self, batch: Tensor) -> Tensor:
        return F.cross_entropy(self.network(batch[:, :-1]).flatten(0, 1), batch[:, 1:].flatten())

    def updated_parameters(self) -> list[nn.Parameter]:
        return list(self.parameters())

    def configure_optimizers(self) -> torch.optim.Optimizer:
        return torch.optim.AdamW(self.updated_parameters(), lr=3e-4, **ADAMW_KERNELS[self.adamw])
