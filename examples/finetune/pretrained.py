"""From a model's name to its files, and from those to a model whose weights are not read yet."""

import functools
import json
import os
from contextlib import suppress
from pathlib import Path
from typing import Any

import torch
from huggingface_hub import hf_hub_download
from huggingface_hub.errors import EntryNotFoundError
from transformers import AutoConfig, AutoModelForCausalLM, AutoTokenizer, GenerationConfig, PreTrainedModel

from lightning_fsdp_ext import load_checkpoint

_INDEX = "model.safetensors.index.json"


@functools.cache
def locate(name: str) -> Path:
    """Where the configuration and weights are: a local folder, or else the download of the Hub's model."""
    folder = Path(os.path.expanduser(name))
    if not folder.is_dir():
        try:
            folder = _download(name)
        except (OSError, ValueError) as error:
            cause = " ".join(str(error).split())
            raise ValueError(f"model.name={name!r} is no folder, and cannot be downloaded: {cause}") from error
    if not ((folder / "config.json").is_file() and any(folder.glob("model*.safetensors"))):
        raise ValueError(f"model.name={name!r} needs a config.json and a model.safetensors, whole or in parts")
    return folder


def tokenizer_of(name: str) -> Any:
    return AutoTokenizer.from_pretrained(os.path.expanduser(name))


def _download(name: str) -> Path:
    """File by file, as from_pretrained does. A snapshot needs a listing, which mirrors of the Hub may lack."""
    folder = Path(hf_hub_download(name, "config.json")).parent

    def fetch(*files: str) -> None:
        for file in files:
            with suppress(EntryNotFoundError):  # whoever needs the file says so
                hf_hub_download(name, file)

    fetch("generation_config.json", "model.safetensors", _INDEX)
    if (folder / _INDEX).is_file():
        fetch(*set(json.loads((folder / _INDEX).read_bytes())["weight_map"].values()))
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
