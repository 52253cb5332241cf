"""A text as windows of a pretrained model's tokens."""

import torch
from transformers import AutoConfig

from examples.data import Windows, check_length
from examples.finetune.pretrained import locate, tokenizer_of
from examples.text import read_text


class TokenData(Windows):
    """A text as windows of a pretrained model's tokens.

    Args:
        model_name: The model whose tokenizer to use.
        path: A UTF-8 text file. By default, the documentation that ships with Python.
        context: Tokens in a window.
        batch_size: Windows in a micro-batch, on each rank.
    """

    def __init__(self, model_name: str, path: str | None = None, context: int = 128, batch_size: int = 2) -> None:
        text, folder = read_text(path), locate(model_name)
        limit = getattr(AutoConfig.from_pretrained(folder), "max_position_embeddings", context)
        if context > limit:
            raise ValueError(f"data.context={context} is more than the {limit} positions of {model_name}")
        # Quietly, or it warns that the whole text is longer than the model's context.
        tokens = tokenizer_of(model_name)(text, verbose=False)["input_ids"]
        check_length(path, len(tokens), "tokens", context)
        super().__init__(torch.tensor(tokens), context, batch_size)
