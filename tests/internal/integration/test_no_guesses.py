"""Which optimizers are known to be elementwise."""

import torch
from torch import nn

from lightning_fsdp_ext.engine.compat.optimizers import is_elementwise


def test_torchs_own_steps_are_known_through_its_wrappers():
    class Renamed(torch.optim.AdamW):
        def zero_grad(self):
            super().zero_grad(False)

    for kind in torch.optim.SGD, torch.optim.AdamW, torch.optim.RMSprop, Renamed:
        optimizer = kind([nn.Parameter(torch.ones(2))])
        assert is_elementwise(optimizer)
        torch.optim.lr_scheduler.StepLR(optimizer, 1)
        assert is_elementwise(optimizer)
