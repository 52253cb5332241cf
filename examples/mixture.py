"""A mixture of experts in plain torch, with the call that `expert_parallel=True` looks for."""

import torch
from torch import Tensor, nn
from torch.nn import functional as F

TOP_K = 2


class Experts(nn.Module):
    """Small MLPs, whose weights are stacked along the first dimension."""

    def __init__(self, width: int, count: int) -> None:
        super().__init__()
        self.up = nn.Parameter(torch.empty(count, 2 * width, width))
        self.down = nn.Parameter(torch.empty(count, width, 2 * width))
        self.reset_parameters()

    def reset_parameters(self) -> None:
        for weight in (self.up, self.down):
            bound = weight.shape[2] ** -0.5  # as in nn.Linear
            nn.init.uniform_(weight, -bound, bound)

    def forward(self, hidden_states: Tensor, top_k_index: Tensor, top_k_weights: Tensor) -> Tensor:
        output = torch.zeros_like(hidden_states)
        for expert, (up, down) in enumerate(zip(self.up.unbind(), self.down.unbind(), strict=True)):
            tokens, slots = torch.where(top_k_index == expert)
            result = F.linear(F.gelu(F.linear(hidden_states[tokens], up)), down)
            output.index_add_(0, tokens, (result * top_k_weights[tokens, slots, None]).to(output.dtype))
        return output


class Mixture(nn.Module):
    """Gives each token to the experts that a router scores highest."""

    def __init__(self, width: int, count: int) -> None:
        super().__init__()
        self.router = nn.Linear(width, count, bias=False)
        self.experts = Experts(width, count)

    def forward(self, x: Tensor) -> Tensor:
        tokens = x.flatten(0, -2)
        logits, index = self.router(tokens).topk(min(TOP_K, self.router.out_features))
        return self.experts(tokens, index, logits.softmax(-1)).view_as(x)
