"""Text as windows of bytes. Bytes cover every script with no tokenizer to fit or to save."""

import os
from pathlib import Path
from pydoc_data.topics import topics

import torch
from lightning.pytorch import LightningDataModule
from torch import Tensor
from torch.utils.data import DataLoader, TensorDataset

VOCABULARY = 256
VALIDATE_ONE_IN = 10


class TextError(ValueError):
    """The text cannot be trained on. The message is one line, for the user."""


def load_text(path: str | None, context: int) -> bytes:
    """Returns a UTF-8 file, or by default Python's own documentation, with no BOM and with Unix line ends."""
    name = "the default text" if path is None else repr(path)
    try:
        text = "\n".join(topics.values()) if path is None else Path(os.path.expanduser(path)).read_text("utf-8-sig")
    except OSError as error:
        raise TextError(f"cannot read {name}: {error.strerror}") from error
    except UnicodeDecodeError as error:
        raise TextError(f"{name} is not UTF-8 text: convert it first, for example with iconv") from error
    if not text.strip():
        raise TextError(f"{name} is empty")
    data = text.encode()
    needed = VALIDATE_ONE_IN * context + 1
    if len(data) < needed:
        raise TextError(f"{name} is too short: it has {len(data)} bytes, and a context of {context} needs {needed}")
    return data


class TextData(LightningDataModule):
    """Batches of (bytes, next bytes), with every tenth window held out for validation.

    Args:
        path: A UTF-8 text file. By default, the documentation that ships with Python.
        context: Bytes in a window.
        batch_size: Windows in a batch, on each rank.
    """

    def __init__(self, path: str | None = None, context: int = 64, batch_size: int = 16) -> None:
        super().__init__()
        self.batch_size = batch_size
        data = load_text(path, context)
        # The cut may fall inside a character.
        self.opening = data[: context // 2].decode(errors="ignore")
        windows = torch.frombuffer(bytearray(data), dtype=torch.uint8).unfold(0, context + 1, context)
        held_out = torch.arange(1, len(windows) + 1) % VALIDATE_ONE_IN == 0
        self.train_windows, self.val_windows = windows[~held_out], windows[held_out]

    def train_dataloader(self) -> DataLoader:
        return self._loader(self.train_windows, shuffle=True)

    def val_dataloader(self) -> DataLoader:
        return self._loader(self.val_windows, shuffle=False)

    def _loader(self, windows: Tensor, shuffle: bool) -> DataLoader:
        return DataLoader(TensorDataset(windows[:, :-1], windows[:, 1:]), self.batch_size, shuffle=shuffle)
