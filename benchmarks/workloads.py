"""What is trained: the sizes, the data and the LightningModule that all contenders share."""

from dataclasses import dataclass, field
from typing import Literal

import torch
from lightning.pytorch import LightningModule
from torch import Tensor, nn
from torch.nn import functional as F

from benchmarks.lora import add_adapters
from examples.gpt import GPT

Precision = Literal["32-true", "bf16-mixed"]

# Every contender gets the same one. Left to itself, torch loops over the tensors on a CPU and uses foreach on a GPU.
ADAMW_KERNELS: dict[str, dict] = {"default": {}, "fused": {"fused": True}, "foreach": {"foreach": True}}


@dataclass(frozen=True)
class Workload:
    name: str
    width: int
    layers: int
    vocabulary: int
    batch_size: int
    context: int
    contenders: tuple[str, ...]  # those that take part, unless others are asked for
    measure: Literal["time", "memory", "both"] = "time"
    rounds: int = 3
    steps: int = 4
    warmup: int = 3
    precision: Precision = "32-true"
    micro_batches: int = 1
    lora_rank: int = 0
    experts: int = 0  # in each block, in place of its MLP
    new_tokens: int = 0  # a step decodes this many, and nothing is trained
    muon: bool = False  # it updates the blocks' matrices, and the other weights are frozen
    needs_gpu: bool = False
    unable: dict[str, str] = field(default_factory=dict)  # contenders that cannot run it, and why
    adamw: str = "default"
    compile_backend: str = "inductor"

    def network(self) -> GPT:
        network = GPT(self.vocabulary, self.context, self.width, self.layers, self.experts)
        if self.lora_rank:
            add_adapters(network, self.lora_rank)
        for name, parameter in network.named_parameters() if self.muon else ():
            parameter.requires_grad_(name.startswith("blocks.") and parameter.ndim == 2)
        return network

    def parameter_count(self) -> int:
        with torch.device("meta"):
            return sum(p.numel() for p in self.network().parameters())

    def batches(self, count: int, rank: int) -> list[Tensor]:
        """Tokens that differ by rank and follow Zipf's law: with something to learn, a bad update shows in the loss."""
        generator = torch.Generator().manual_seed(rank)
        weights = (1 / torch.arange(1, self.vocabulary + 1)).expand(self.batch_size, -1)
        return [torch.multinomial(weights, self.context + 1, True, generator=generator) for _ in range(count)]


_PEERS = ("ddp", "ddp-views", "fsdp1", "fsdp1-flat", "fsdp2")
_OURS = ("ours", "ours-blocks", "ours-like-for-like", "ours-early", "ours-budget")
_TIMED = ("floor", *_PEERS, *_OURS, "ours-monitor")
_WEIGHED = (*_PEERS, *_OURS, "ours-bf16", "ours-bf16-grads")
_SHARDED = ("fsdp1", "fsdp2", "ours")
_KEPT = ("floor", "ddp", *_SHARDED, "fsdp1-kept", "fsdp2-kept", "ours-auto")
_BF16 = (*_SHARDED, "fsdp2-bf16-reduce", "ours-bf16-reduce")
_COMPILED = ("fsdp1-compiled", "fsdp2-compiled", "ours-compiled")
_BUDGETS = ("ours-budget-0", "ours-budget-25", "ours-budget-50", "ours-budget-75", "ours-budget")
_MIXED_UNIT = {"fsdp1-flat": "a block's unit would hold both frozen and trainable parameters"}
_NO_MATRICES = {"fsdp1": "its optimizer sees 1-D slices"}

# Name, width, layers, vocabulary, batch size, context, contenders.
WORKLOADS = {
    workload.name: workload
    for workload in (
        Workload("deep", 128, 48, 512, 1, 64, _TIMED, rounds=5, steps=8),
        Workload("wide", 512, 8, 4096, 2, 128, _TIMED, rounds=5, steps=8),
        # Its kernels take almost no time, so on any device it measures Python and dispatch.
        Workload(
            "host", 32, 32, 64, 1, 8, ("floor", "ddp", "fsdp1", "fsdp2", "ours-like-for-like"), steps=8, adamw="fused"
        ),
        Workload("big", 768, 24, 4096, 1, 64, _WEIGHED, measure="memory"),
        Workload("lora", 256, 12, 512, 1, 64, (*_KEPT, "fsdp1-adapters"), lora_rank=8, unable=_MIXED_UNIT),
        Workload("accumulation", 256, 6, 512, 1, 32, (*_KEPT, "ours-local"), micro_batches=4, steps=3),
        Workload("bf16", 128, 8, 512, 1, 16, ("floor", "ddp", *_BF16), precision="bf16-mixed"),
        Workload("generate", 256, 8, 512, 1, 16, _KEPT, new_tokens=8, steps=3, warmup=1),
        Workload("muon", 64, 4, 512, 1, 64, ("ddp", "fsdp2", "ours"), muon=True, unable=_NO_MATRICES),
        Workload("experts", 256, 4, 512, 1, 128, ("ddp", *_SHARDED, "ours-experts"), experts=16),
        Workload("compile", 128, 12, 512, 1, 64, ("floor", "ddp", *_SHARDED, "ddp-compiled", *_COMPILED)),
        Workload("budget", 512, 8, 512, 1, 16, _BUDGETS, measure="both", micro_batches=4, steps=3, warmup=2),
        Workload(
            "billion", 2048, 18, 32000, 2, 1024, (*_BF16, *_COMPILED), precision="bf16-mixed", steps=8, needs_gpu=True
        ),
    )
}


class Task(LightningModule):
    """Next-token prediction, from the same initial weights every time."""

    def __init__(self, workload: Workload) -> None:
        super().__init__()
        torch.manual_seed(0)
        self.network = workload.network()
        self.workload = workload

    def training_step(self, batch: Tensor) -> Tensor:
        # On the CPU, FSDP1 computes in bf16 without autocast, which would have made this cast.
        return F.cross_entropy(self.network(batch[:, :-1]).flatten(0, 1).float(), batch[:, 1:].flatten())

    def predict_step(self, batch: Tensor) -> Tensor:
        """Greedy decoding over a sliding window. The logits come too, since a wrong one seldom changes the token."""
        chosen = []
        for _ in range(self.workload.new_tokens):
            logit, token = self.network(batch[:, -self.workload.context :])[:, -1].max(-1, keepdim=True)
            batch = torch.cat([batch, token], 1)
            chosen += [token.float(), logit.float()]
        return torch.cat(chosen)

    def updated_parameters(self) -> list[nn.Parameter]:
        return [parameter for parameter in self.parameters() if parameter.requires_grad]

    def configure_optimizers(self) -> torch.optim.Optimizer:
        if self.workload.muon:
            return torch.optim.Muon(self.updated_parameters(), lr=3e-3)
        return torch.optim.AdamW(self.updated_parameters(), lr=3e-4, **ADAMW_KERNELS[self.workload.adamw])
