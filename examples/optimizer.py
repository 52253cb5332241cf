"""The optimizer and the schedule of both examples."""

import math

import torch
from lightning.pytorch import LightningModule
from lightning.pytorch.utilities.types import OptimizerLRScheduler


def scheduled_adamw(module: LightningModule, learning_rate: float, weight_decay: float) -> OptimizerLRScheduler:
    """A warm-up, then a cosine decay to a tenth. Only matrices decay."""
    trained = [p for p in module.parameters() if p.requires_grad]
    groups = [
        {"params": [p for p in trained if p.ndim >= 2], "weight_decay": weight_decay},
        {"params": [p for p in trained if p.ndim < 2], "weight_decay": 0.0},
    ]
    optimizer = torch.optim.AdamW(groups, lr=learning_rate, betas=(0.9, 0.95))
    steps = max(1, module.trainer.estimated_stepping_batches)

    def factor(step: int) -> float:
        warm_up = min(1.0, (step + 1) / (0.05 * steps))
        return warm_up * (0.55 + 0.45 * math.cos(math.pi * step / steps))

    scheduler = torch.optim.lr_scheduler.LambdaLR(optimizer, factor)
    return {"optimizer": optimizer, "lr_scheduler": {"scheduler": scheduler, "interval": "step"}}
