"""From a model's name to its files."""

import functools
import json
import os
from http import HTTPStatus
from pathlib import Path
from typing import Any

from huggingface_hub import hf_hub_download
from huggingface_hub.errors import LocalEntryNotFoundError, RemoteEntryNotFoundError
from transformers import AutoTokenizer

_INDEX = "model.safetensors.index.json"


@functools.cache
def locate(name: str) -> Path:
    """Where the configuration and weights are: a local folder, or else the download of the Hub's model."""
    folder = Path(os.path.expanduser(name))
    if not folder.is_dir():
        try:
            folder = _download(name)
        except Exception as error:  # the Hub's client has errors of its own, and so has its HTTP library
            cause = " ".join(f"{error} {error.__cause__ or ''}".split())
            raise ValueError(f"model.name={name!r} is no folder, and cannot be downloaded: {cause}") from error
    if not ((folder / "config.json").is_file() and any(folder.glob("model*.safetensors"))):
        raise ValueError(f"model.name={name!r} needs a config.json and a model.safetensors, whole or in parts")
    return folder


def tokenizer_of(name: str) -> Any:
    return AutoTokenizer.from_pretrained(os.path.expanduser(name))


def _download(name: str) -> Path:
    """File by file, as from_pretrained does. A snapshot needs a listing, which mirrors of the Hub may lack."""
    folder = Path(hf_hub_download(name, "config.json")).parent
    _fetch(name, "generation_config.json")
    if not _fetch(name, "model.safetensors") and _fetch(name, _INDEX):
        for file in set(json.loads((folder / _INDEX).read_bytes())["weight_map"].values()):
            hf_hub_download(name, file)
    return folder


def _fetch(name: str, file: str) -> bool:
    """Whether the model has this file. Any other failure raises."""
    try:
        hf_hub_download(name, file)
    except RemoteEntryNotFoundError:
        return False
    except LocalEntryNotFoundError as error:  # a mirror's plain 404 comes as this, as a lost connection does
        if getattr(getattr(error.__cause__, "response", None), "status_code", None) != HTTPStatus.NOT_FOUND:
            raise
        return False
    return True
