"""A callback of a user's own, which edits whole gradients. It runs unchanged under DDP and on one device."""

from lightning.pytorch import Callback, LightningModule, Trainer
from torch import nn
from torch.optim import Optimizer

from lightning_fsdp_ext import summon_full_params


class CentralizeGradients(Callback):
    """Gives each row of a linear layer's gradient a mean of zero. A shard can end in the middle of a row."""

    def on_before_optimizer_step(self, trainer: Trainer, module: LightningModule, optimizer: Optimizer) -> None:
        for layer in module.modules():
            if isinstance(layer, nn.Linear):
                # One layer at a time, so that the whole model never has to fit on a rank.
                with summon_full_params(layer, with_grads=True):
                    if layer.weight.grad is not None:
                        layer.weight.grad -= layer.weight.grad.mean(dim=1, keepdim=True)
