"""Text as windows of tokens. The demo's tokens are bytes, which cover every script with no tokenizer to fit."""

import torch
from lightning.pytorch import LightningDataModule
from torch import Tensor
from torch.utils.data import DataLoader, TensorDataset

from examples.text import TextError, read_text

VOCABULARY = 256
VALIDATE_ONE_IN = 10


def load_text(path: str | None, context: int) -> bytes:
    data = read_text(path).encode()
    check_length(path, len(data), "bytes", context)
    return data


def check_length(path: str | None, length: int, unit: str, context: int) -> None:
    needed = VALIDATE_ONE_IN * context + 1
    if length < needed:
        raise TextError(path, f"is too short: it has {length} {unit}, and a context of {context} needs {needed}")


class Windows(LightningDataModule):
    """Batches of (tokens, next tokens), with every tenth window held out for validation."""

    def __init__(self, tokens: Tensor, context: int, batch_size: int) -> None:
        super().__init__()
        if context < 1 or batch_size < 1:
            raise ValueError(f"context and batch_size must be at least 1, not {context} and {batch_size}")
        self.batch_size = batch_size
        windows = tokens.unfold(0, context + 1, context)
        held_out = torch.arange(1, len(windows) + 1) % VALIDATE_ONE_IN == 0
        self.train_windows, self.val_windows = windows[~held_out], windows[held_out]

    def train_dataloader(self) -> DataLoader:
        return self._loader(self.train_windows, shuffle=True)

    def val_dataloader(self) -> DataLoader:
        return self._loader(self.val_windows, shuffle=False)

    def _loader(self, windows: Tensor, shuffle: bool) -> DataLoader:
        return DataLoader(TensorDataset(windows[:, :-1], windows[:, 1:]), self.batch_size, shuffle=shuffle)


class TextData(Windows):
    """A text as windows of bytes.

    Args:
        path: A UTF-8 text file. By default, the documentation that ships with Python.
        context: Bytes in a window.
        batch_size: Windows in a batch, on each rank.
    """

    def __init__(self, path: str | None = None, context: int = 64, batch_size: int = 16) -> None:
        data = load_text(path, context)
        super().__init__(torch.frombuffer(bytearray(data), dtype=torch.uint8), context, batch_size)
        # The cut may fall inside a character.
        self.opening = data[: context // 2].decode(errors="ignore")
