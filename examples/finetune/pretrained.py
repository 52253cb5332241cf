"""From a model's name to its files, and from those to a model whose weights are not read yet."""

import functools
import os
from pathlib import Path

import torch
from huggingface_hub import snapshot_download
from transformers import AutoConfig, AutoModelForCausalLM, GenerationConfig, PreTrainedModel

from lightning_fsdp_ext import load_checkpoint

# A repository may hold its weights in several other formats too.
_WANTED = ["model*.safetensors", "*.json", "*.txt", "*.model", "*.jinja"]


@functools.cache
def locate(name: str) -> Path:
    """A local folder, or else the download of the Hub's model of that name."""
    folder = Path(os.path.expanduser(name))
    if not folder.is_dir():
        try:
            folder = Path(snapshot_download(name, allow_patterns=_WANTED, ignore_patterns="*/*"))
        except (OSError, ValueError) as error:
            cause = " ".join(str(error).split())
            raise ValueError(f"model.name={name!r} is no folder, and cannot be downloaded: {cause}") from error
    if not ((folder / "config.json").is_file() and any(folder.glob(_WANTED[0]))):
        raise ValueError(f"model.name={name!r} needs a config.json and a model.safetensors, whole or in parts")
    return folder


def on_meta_device(folder: Path) -> PreTrainedModel:
    """`from_pretrained`, but each rank will read only its share of the weights, when the model is sharded."""
    with torch.device("meta"):
        model = AutoModelForCausalLM.from_config(AutoConfig.from_pretrained(folder), dtype=torch.float32)
    weights = load_checkpoint(folder)["state_dict"]
    # Some files, such as GPT-2's, were saved from the model without its head.
    has_head = any(key.startswith(f"{model.base_model_prefix}.") for key in weights)
    (model if has_head else model.base_model).load_state_dict(weights, strict=False)
    # Not `missing_keys`, which lists a tied weight's second name too.
    if missing := [name for name, param in model.named_parameters() if param.is_meta]:
        raise ValueError(
            f"The files lack {len(missing)} of the model's weights, such as {missing[0]}. If from_pretrained renames "
            "them as it loads, add --model.meta_device=false."
        )
    if (folder / "generation_config.json").is_file():
        model.generation_config = GenerationConfig.from_pretrained(folder)
    return model
