"""Ways in which compiled code can use the weight of a square linear layer."""

import torch
from torch import nn
from torch.nn import functional as F
from torch.utils.checkpoint import checkpoint

from tests.support.parity import WIDTH


class Scale(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x, scale):
        ctx.save_for_backward(x, scale)
        return x * scale

    @staticmethod
    def backward(ctx, grad):
        x, scale = ctx.saved_tensors
        return grad * scale, (grad * x).sum(0)


def _with_one_transpose(layer, x):
    transposed = layer.weight.T
    return (x @ transposed).tanh() @ transposed


def _without_autocast(layer, x):
    with torch.autocast(x.device.type, enabled=False):
        return layer(x)


# Under autocast these need the weight in the compute dtype alone.
PRODUCTS = {
    "once": lambda layer, x: layer(x),
    "twice": lambda layer, x: layer(layer(x).tanh()),
    "on_the_left": lambda layer, x: (layer.weight @ x.T).T + layer(x),
    "transposed": lambda layer, x: x @ layer.weight.T + torch.addmm(layer.bias, x, layer.weight.t()),
    "by_keyword": lambda layer, x: F.linear(x, weight=layer.weight.transpose(0, 1), bias=layer.bias),
    "method": lambda layer, x: layer.weight.mT.matmul(x.T).T + layer(x),
    "cast": lambda layer, x: F.linear(x, layer.weight.to(layer(x).dtype), layer.bias),
    "sliced": lambda layer, x: F.pad(F.linear(x, layer.weight[:5]), (0, WIDTH - 5)) + layer(x),
    "reshaped": lambda layer, x: F.conv1d(x[..., None], layer.weight.view(WIDTH, WIDTH, 1), layer.bias)[..., 0],
    "checkpointed": lambda layer, x: checkpoint(layer, layer(x), use_reentrant=False),
    "after_a_look": lambda layer, x: layer(x) * layer.weight.is_leaf / layer.weight.size(0),
}

# These would give other numbers than DDP's if they got the weight in the compute dtype.
OTHER_USES = {
    "norm": lambda layer, x: layer(x) / layer.weight.norm(),
    "arithmetic": lambda layer, x: layer(x) * (1 - layer.bias) * -layer.bias / 2 + (layer.bias > 0),
    "in_a_list": lambda layer, x: layer(x) * torch.cat([layer.weight, layer.weight]).mean(),
    "squared": lambda layer, x: layer(x) @ (layer.weight @ layer.weight),
    "one_transpose_twice": lambda layer, x: _with_one_transpose(layer, x) + layer.bias,
    "repeated_rows": lambda layer, x: F.linear(x, layer.weight[[0] * WIDTH], layer.bias),
    "twice_in_a_checkpoint": lambda layer, x: checkpoint(lambda x: layer(layer(x)), x, use_reentrant=False),
    "without_autocast": _without_autocast,
    "detached": lambda layer, x: layer(x) * layer.weight.detach().abs().max() + layer.weight.data[0],
    "in_a_function": lambda layer, x: Scale.apply(layer(x).float(), layer.bias),
    "in_a_branch": lambda layer, x: torch.cond(x.sum() > 0, lambda x: layer(x), lambda x: -layer(x), (x,)),
}


class Uses(nn.Module):
    """A block with a layer for each use."""

    def __init__(self, uses):
        super().__init__()
        self.uses = uses
        self.layers = nn.ModuleDict({name: nn.Linear(WIDTH, WIDTH) for name in uses})

    def forward(self, x):
        x = x.float()
        return x + sum(use(self.layers[name], x).float() for name, use in self.uses.items()) / len(self.uses)
