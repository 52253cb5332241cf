"""Takes and restores a rank's random state and its position in the training data, for `ExactResume`."""

import copy
import io
import random
from typing import Any

import numpy as np
import torch
from torch.utils.data import DataLoader, IterableDataset

from lightning_fsdp_ext.engine import backend_of

# The states of Python's, NumPy's, the CPU's and the GPU's generators, and a list of those of the loaders' generators.
# Checkpoints store it in this order.
RandomState = list[Any]


def random_state(device: torch.device, loaders: list[Any]) -> RandomState:
    backend = backend_of(device)
    gpu = backend.generator.get_state() if backend.is_gpu else None
    of_loaders = [generator.get_state() for generator in _generators(loaders)]
    return [random.getstate(), np.random.get_state(), torch.get_rng_state(), gpu, of_loaders]


def set_random_state(state: RandomState, device: torch.device, loaders: list[Any]) -> None:
    python, numpy, cpu, gpu, of_loaders = state
    random.setstate(python)
    np.random.set_state(numpy)
    torch.set_rng_state(cpu)
    backend = backend_of(device)
    if gpu is not None and backend.is_gpu:
        backend.generator.set_state(gpu)
    for generator, saved in zip(_generators(loaders), of_loaders, strict=False):
        generator.set_state(saved)


def comparable(state: RandomState) -> object:
    """A value that is equal for equal random states. Their arrays and tensors do not compare with `==`."""
    python, numpy, cpu, gpu, of_loaders = state
    _, numpy_keys, *numpy_position = numpy
    torch_states = [each.numpy().tobytes() for each in (cpu, gpu, *of_loaders) if each is not None]
    return python, numpy_keys.tobytes(), numpy_position, torch_states


def packed(states: dict[str, RandomState]) -> bytes:
    """The states as one value that `weights_only` allows, and that only the rank it belongs to needs to unpack."""
    plain = {}
    for moment, (python, numpy, *torch_states) in states.items():
        algorithm, keys, *position = numpy
        # `weights_only` refuses NumPy's arrays.
        plain[moment] = [python, (algorithm, list(map(int, keys)), *position), *torch_states]
    stream = io.BytesIO()
    torch.save(plain, stream)
    return stream.getvalue()


def unpacked(data: bytes) -> dict[str, RandomState]:
    return torch.load(io.BytesIO(data), weights_only=True)


def loader_states(loaders: list[Any]) -> list[Any] | None:
    """The state of each loader, or None unless all are stateful."""
    if all(hasattr(loader, "state_dict") and hasattr(loader, "load_state_dict") for loader in loaders):
        return copy.deepcopy([loader.state_dict() for loader in loaders])
    return None


def skip(fetcher: Any, batches: int) -> None:
    """Pass over the first batches of an epoch, without loading them where that gives the same result."""
    loader, *others = fetcher.combined_loader.flattened
    is_plain = type(loader).__iter__ is DataLoader.__iter__ and not isinstance(loader.dataset, IterableDataset)
    # Workers have generators of their own, which reach the saved position only by loading the batches.
    if is_plain and not others and not loader.num_workers:
        iterator = fetcher.iterator._iterator.iterators[0]._sampler_iter
    elif fetcher.length is None:
        iterator = fetcher  # For a loader with no length, the fetcher holds one batch ahead.
    else:
        iterator = fetcher.iterator
    for _ in range(batches):
        next(iterator, None)


def wrapped_samplers(loaders: list[Any]) -> list[Any]:
    """The wrappers with which the Trainer divides custom samplers among the ranks. `reset` draws an epoch's order."""
    datasets = [getattr(_sampler_of(loader), "dataset", None) for loader in loaders]
    return [dataset for dataset in datasets if hasattr(dataset, "_sampler")]


def _sampler_of(loader: Any) -> Any:
    batch_sampler = getattr(loader, "batch_sampler", None)
    return getattr(batch_sampler, "sampler", getattr(loader, "sampler", None))


def _generators(loaders: list[Any]) -> list[torch.Generator]:
    custom_samplers = [wrapper._sampler for wrapper in wrapped_samplers(loaders)]
    owners = [*loaders, *map(_sampler_of, loaders), *custom_samplers]
    found = [getattr(owner, "generator", None) for owner in owners]
    return [generator for generator in found if isinstance(generator, torch.Generator)]
