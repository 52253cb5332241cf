"""Weights that stay gathered from a backward to the next forward, in the room that activations have left.

Memory is lowest between the two. Weights that no update will change can wait there, and go as the forward passes them.
If they never outweigh the activations that backward has freed so far, the peak is no higher.
"""

import weakref
from collections.abc import Iterator

import torch
from torch import Tensor

from .unit import Unit


class Activations:
    """The memory that autograd has saved, followed until it is really freed."""

    def __init__(self) -> None:
        self.live = self.level = 0  # bytes now, and after the latest save
        self.output = 0  # bytes that the latest call returned
        self._sizes: dict[weakref.ref[torch.UntypedStorage], int] = {}

    def note(self, tensor: Tensor) -> None:
        storage = tensor.untyped_storage()
        reference = weakref.ref(storage, self._forget)
        if reference not in self._sizes:
            self._sizes[reference] = nbytes = storage.nbytes()
            self.live += nbytes
        self.level = self.live

    def _forget(self, reference: "weakref.ref[torch.UntypedStorage]") -> None:
        self.live -= self._sizes.pop(reference)


class Valley:
    def __init__(self, units: int, held_at_peak: bool) -> None:
        """Weights that are `held_at_peak` anyway need no room."""
        self.activations = Activations()
        self.credit = 0  # by how much the loss outweighed backward
        self.kept: dict[Unit, int] = {}  # with the room that each takes
        self._units, self._held_at_peak = units, held_at_peak
        self._lasting: set[Tensor] = set()
        self._reserve = self._passed = self._level = 0

    def open(self, lasting: set[Tensor], reserve: int) -> None:
        """A backward starts. These shards will not change, and gradients will need `reserve` bytes of the room."""
        self._lasting, self._reserve, self._passed = lasting, reserve, 0
        # A loss holds two tensors like its input. If those outweigh a unit's backward, as logits do, it is the peak.
        self.credit = 2 * max(0, self.activations.output - self.activations.level // max(1, self._units))

    def close(self) -> None:
        self._lasting = set()

    def reshard(self, unit: Unit) -> None:
        """All of the unit but what may stay."""
        if self._lasting:
            unit.wait_for_all_gather()
            for each in unit.weights:
                if each.shard not in self._lasting:
                    unit.reshard(each)
            cost = 0 if self._held_at_peak else unit.present_bytes
            if cost <= self._room() and unit.present_bytes:
                self.kept[unit] = cost
                return
        unit.reshard()

    def agree(self, units: list[Unit], absent: Iterator[int]) -> None:
        """Let go of what some other rank has not kept, since all would gather it. Takes one flag for each unit."""
        self.close()
        for unit, somewhere in zip(units, absent, strict=False):
            if somewhere and self.kept.pop(unit, None) is not None:
                unit.reshard()

    def clear(self) -> None:
        while self.kept:
            self.kept.popitem()[0].reshard()

    def _room(self) -> float:
        """Backward may peak as late as its third unit, when gathers and reduces are all under way."""
        activations, self._passed = self.activations, self._passed + 1
        if self._passed <= 2:
            self._level = activations.live
        freed, most = self.credit + self._level - activations.live, self.credit + self._level
        return freed - self._reserve * (freed / most if most else 1) - sum(self.kept.values())
