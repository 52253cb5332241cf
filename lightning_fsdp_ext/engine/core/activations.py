"""Measures the memory that activations take, so that `BetweenBatches` knows how much a backward has freed so far.

A GPU's allocator counts its bytes, and is asked once for each unit. Where none does, as on a CPU, the saved-tensor
hooks follow each saved tensor until it is really freed, which costs the host far more. Either way, a graph that is
retained, or an activation that the user keeps, does not count as freed.
"""

import weakref
from abc import ABC, abstractmethod

import torch
from torch import Tensor

from ..compat.device import Backend


class Activations(ABC):
    """The methods take `weight_bytes`, which is what gathered weights take now."""

    @abstractmethod
    def start_forward(self, weight_bytes: int) -> None: ...

    @abstractmethod
    def live_bytes(self, weight_bytes: int) -> int: ...


class SavedActivations(Activations):
    def __init__(self) -> None:
        self._live_bytes = 0
        self._sizes: dict[weakref.ref[torch.UntypedStorage], int] = {}

    def start_forward(self, weight_bytes: int) -> None:
        pass

    def live_bytes(self, weight_bytes: int) -> int:
        return self._live_bytes

    def note(self, tensor: Tensor) -> None:
        """Autograd saves the tensor."""
        storage = tensor.untyped_storage()
        reference = weakref.ref(storage, self._forget)
        if reference not in self._sizes:
            self._sizes[reference] = storage.nbytes()
            self._live_bytes += storage.nbytes()

    def _forget(self, reference: "weakref.ref[torch.UntypedStorage]") -> None:
        self._live_bytes -= self._sizes.pop(reference)


class AllocatedActivations(Activations):
    """All that has been allocated since the forward began, but for weights. Gradients make it err on the high side."""

    def __init__(self, backend: Backend) -> None:
        self._backend = backend
        self._bytes_before_forward = 0

    def start_forward(self, weight_bytes: int) -> None:
        self._bytes_before_forward = self._backend.usage().current - weight_bytes

    def live_bytes(self, weight_bytes: int) -> int:
        return self._backend.usage().current - weight_bytes - self._bytes_before_forward


def activations_on(backend: Backend) -> Activations:
    return AllocatedActivations(backend) if backend.counts_memory else SavedActivations()
