"""A rank's random state, and its place in the training data."""

import copy
import io
import random
from typing import Any

import numpy as np
import torch
from torch.utils.data import DataLoader, IterableDataset

from lightning_fsdp_ext.engine import backend_of


def random_state(device: torch.device, loaders: list[Any]) -> list[Any]:
    backend = backend_of(device)
    card = backend.generator.get_state() if backend.is_gpu else None
    own = [generator.get_state() for generator in _generators(loaders)]
    return [random.getstate(), np.random.get_state(), torch.get_rng_state(), card, own]


def set_random_state(state: list[Any], device: torch.device, loaders: list[Any]) -> None:
    python, numpy, host, card, own = state
    random.setstate(python)
    np.random.set_state(numpy)
    torch.set_rng_state(host)
    if card is not None and (backend := backend_of(device)).is_gpu:
        backend.generator.set_state(card)
    for generator, saved in zip(_generators(loaders), own, strict=False):
        generator.set_state(saved)


def comparable(state: list[Any]) -> object:
    """Equal for equal random states, which as arrays and tensors do not compare with `==`."""
    python, (_, keys, *position), host, device, own = state
    generators = [each.numpy().tobytes() for each in (host, device, *own) if each is not None]
    return python, keys.tobytes(), position, generators


def packed(states: dict[str, list[Any]]) -> bytes:
    """One value that `weights_only` allows, which only its own rank needs to take apart."""
    plain = {
        when: [python, (kind, list(map(int, keys)), *rest), *others]
        for when, (python, (kind, keys, *rest), *others) in states.items()
    }
    torch.save(plain, stream := io.BytesIO())
    return stream.getvalue()


def unpacked(data: bytes) -> dict[str, list[Any]]:
    return torch.load(io.BytesIO(data), weights_only=True)


def loader_states(loaders: list[Any]) -> list[Any] | None:
    """None unless all of them can say where they are."""
    if all(hasattr(loader, "state_dict") and hasattr(loader, "load_state_dict") for loader in loaders):
        return copy.deepcopy([loader.state_dict() for loader in loaders])
    return None


def skip(fetcher: Any, batches: int) -> None:
    """Pass over the first batches of an epoch. Workers draw random numbers of their own, so they must load them."""
    loader, *others = fetcher.combined_loader.flattened
    is_plain = type(loader).__iter__ is DataLoader.__iter__ and not isinstance(loader.dataset, IterableDataset)
    if is_plain and not others and not loader.num_workers:
        skipped = fetcher.iterator._iterator.iterators[0]._sampler_iter
    else:
        skipped = fetcher if fetcher.length is None else fetcher.iterator  # which holds no batch ahead
    for _ in range(batches):
        next(skipped, None)


def wrapped_samplers(loaders: list[Any]) -> list[Any]:
    """What the Trainer puts around a sampler to divide it among the ranks. Its `reset` draws an epoch's order."""
    return [each.dataset for each in _samplers(loaders) if hasattr(getattr(each, "dataset", None), "_sampler")]


def _samplers(loaders: list[Any]) -> list[Any]:
    return [
        getattr(getattr(each, "batch_sampler", None), "sampler", getattr(each, "sampler", None)) for each in loaders
    ]


def _generators(loaders: list[Any]) -> list[torch.Generator]:
    owners = *loaders, *_samplers(loaders), *(each._sampler for each in wrapped_samplers(loaders))
    found = [getattr(owner, "generator", None) for owner in owners]
    return [generator for generator in found if isinstance(generator, torch.Generator)]
