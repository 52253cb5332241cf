"""A GPT in plain torch. It knows nothing of Lightning or of sharding."""

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from examples.mixture import Mixture

HEAD_WIDTH = 32


class Block(nn.Module):
    """A pre-norm transformer block with causal attention. With `experts`, a mixture of that many replaces its MLP."""

    def __init__(self, width: int, experts: int = 0) -> None:
        super().__init__()
        self.attention_norm = nn.LayerNorm(width)
        self.qkv = nn.Linear(width, 3 * width)
        self.projection = nn.Linear(width, width)
        self.mlp_norm = nn.LayerNorm(width)
        self.mixture = Mixture(width, experts) if experts else None
        if not experts:
            self.up = nn.Linear(width, 4 * width)
            self.down = nn.Linear(4 * width, width)

    def forward(self, x: Tensor) -> Tensor:
        q, k, v = self.qkv(self.attention_norm(x)).unflatten(-1, (3, -1, HEAD_WIDTH)).permute(2, 0, 3, 1, 4)
        attended = F.scaled_dot_product_attention(q, k, v, is_causal=True)
        x = x + self.projection(attended.transpose(1, 2).flatten(2))
        if self.mixture is not None:
            return x + self.mixture(self.mlp_norm(x))
        return x + self.down(F.gelu(self.up(self.mlp_norm(x))))


class GPT(nn.Module):
    """Maps (batch, time) tokens to (batch, time, vocabulary) logits for the token that follows each."""

    def __init__(self, vocabulary: int, context: int, width: int, layers: int, experts: int = 0) -> None:
        super().__init__()
        if width <= 0 or width % HEAD_WIDTH:
            raise ValueError(f"width must be a positive multiple of {HEAD_WIDTH}, not {width}")
        if experts < 0:
            raise ValueError(f"experts must be 0 or more, not {experts}")
        self.context = context
        self.tokens = nn.Embedding(vocabulary, width)
        self.positions = nn.Embedding(context, width)
        self.blocks = nn.ModuleList(Block(width, experts) for _ in range(layers))
        self.norm = nn.LayerNorm(width)
        self.head = nn.Linear(width, vocabulary, bias=False)
        self.reset_parameters()

    def reset_parameters(self) -> None:
        # At their default scale of 1, the embeddings drown what the blocks add and a short run learns little.
        for embedding in (self.tokens, self.positions):
            nn.init.normal_(embedding.weight, std=0.1)

    def forward(self, tokens: Tensor) -> Tensor:
        x = self.tokens(tokens) + self.positions(torch.arange(tokens.size(1), device=tokens.device))
        for block in self.blocks:
            x = block(x)
        return self.head(self.norm(x))
