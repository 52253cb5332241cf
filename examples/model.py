"""The LightningModule. Nothing in it depends on the strategy."""

import torch
from lightning.pytorch import LightningModule
from lightning.pytorch.utilities.types import OptimizerLRScheduler
from torch import Tensor
from torch.nn import functional as F
from torchmetrics.text import Perplexity

from examples.data import VOCABULARY
from examples.gpt import GPT
from examples.optimizer import scheduled_adamw


class LanguageModel(LightningModule):
    """Predicts the next byte of a text.

    Args:
        context: How many bytes the model sees at once.
        width: Size of the residual stream, a multiple of 32.
        layers: Number of transformer blocks.
        learning_rate: Peak rate, reached after a warm-up and followed by a cosine decay.
        weight_decay: Applies to matrices, not to biases and normalization weights.
        experts: Replaces each block's MLP by a mixture of this many experts. 0 keeps the MLP.
    """

    def __init__(
        self,
        context: int = 64,
        width: int = 128,
        layers: int = 4,
        learning_rate: float = 3e-3,
        weight_decay: float = 0.1,
        experts: int = 0,
    ) -> None:
        super().__init__()
        self.save_hyperparameters()
        self.learning_rate = learning_rate
        self.weight_decay = weight_decay
        self.network = GPT(VOCABULARY, context, width, layers, experts)
        self.perplexity = Perplexity()

    def forward(self, tokens: Tensor) -> Tensor:
        # Perplexity needs float32, and mixed precision gives less.
        return self.network(tokens.long()).float()

    def training_step(self, batch: list[Tensor]) -> Tensor:
        tokens, targets = batch
        loss = F.cross_entropy(self(tokens).flatten(0, 1), targets.long().flatten())
        self.log("loss", loss, prog_bar=True, sync_dist=True)
        return loss

    def validation_step(self, batch: list[Tensor]) -> None:
        tokens, targets = batch
        self.perplexity.update(self(tokens), targets.long())
        self.log("perplexity", self.perplexity, prog_bar=True)

    def configure_optimizers(self) -> OptimizerLRScheduler:
        return scheduled_adamw(self, self.learning_rate, self.weight_decay)

    @torch.no_grad()
    def sample(self, prompt: str, length: int = 400, temperature: float = 0.7) -> str:
        """Returns the prompt followed by `length` sampled bytes."""
        tokens = list(prompt.encode() or b"\n")
        for _ in range(length):
            logits = self(torch.tensor([tokens[-self.network.context :]], device=self.device))[0, -1]
            tokens.append(int(torch.multinomial(torch.softmax(logits / temperature, dim=0), 1)))
        # A young model emits broken characters.
        return bytes(tokens).decode(errors="replace")
