"""Low-rank adapters on a frozen GPT."""

from torch import Tensor, nn

from examples.gpt import GPT


class Adapter(nn.Sequential):
    """The trainable part. It is a module so that a wrap policy can name it."""

    def __init__(self, inputs: int, outputs: int, rank: int) -> None:
        up = nn.Linear(rank, outputs, bias=False)
        nn.init.zeros_(up.weight)
        super().__init__(nn.Linear(inputs, rank, bias=False), up)


class Adapted(nn.Module):
    def __init__(self, frozen: nn.Linear, rank: int) -> None:
        super().__init__()
        self.frozen = frozen
        self.adapter = Adapter(frozen.in_features, frozen.out_features, rank)

    def forward(self, x: Tensor) -> Tensor:
        return self.frozen(x) + self.adapter(x)


def add_adapters(network: GPT, rank: int) -> None:
    """Freezes the network, and adapts the attention of each block."""
    network.requires_grad_(False)
    for block in network.blocks:
        for name in ("qkv", "projection"):
            setattr(block, name, Adapted(getattr(block, name), rank))
