"""Buckets: parameters whose gradients are reduced in one collective."""

from abc import ABC, abstractmethod
from collections.abc import Iterator, Sequence

import torch
from torch import Tensor

from ..comm.mesh import Mesh
from ..state import COLLECTING, COMPLETE, HELD, UNAVERAGED
from .flat import Dtypes, FlatBuffer, dense
from .gradient_sync import GradientSync


class Bucket(ABC):
    """Subclasses differ in where the average lives."""

    def __init__(self, name: str, flats: Sequence[FlatBuffer], mesh: Mesh) -> None:
        self.name = name
        self.flats = flats
        self.slots = [slot for flat in flats for slot in flat.slots]
        self.mesh = mesh
        register = mesh.schedule.register
        self.number = register(self._launch_reduce, f"the reduce of {name}")  # the same on every rank
        self.sync = GradientSync(mesh, register(self._finish, f"the reduce of {name}'s accumulated gradients"))

    def open(self) -> None:
        """A backward starts, and all ranks are here. Take up the gradients as the user left them."""
        if self.sync.state is not COMPLETE or any(flat.is_trainable for flat in self.flats):
            self.sync.move_to(COLLECTING)

    def close(self, reduced: bool, ends_window: bool) -> None:
        """That backward has ended on all ranks."""
        if self.sync.state is COLLECTING:
            self.sync.move_to(UNAVERAGED if reduced else HELD)
            if reduced and (ends_window or not self.mesh.replicate_group):
                self.average()

    def show_own(self, present: Iterator[int]) -> None:
        """In place of `publish` and `close`, where a backward has reduced nothing and `.grad` is to show that."""
        for _ in self.slots:
            next(present)
        self.sync.move_to(COMPLETE)

    def average(self) -> None:
        """Launch the average over replicas, if reducing did not include it."""
        self.sync.move_to(COMPLETE)

    @abstractmethod
    def reduce_request(self) -> int | None:
        """What to ask the schedule for, if this rank has gradients that no reduce has taken yet."""

    @abstractmethod
    def present(self) -> list[bool]:
        """Which parameters have a gradient on this rank."""

    @abstractmethod
    def publish(self, present: Iterator[int]) -> None:
        """Give a `.grad` to the parameters that have a gradient on any rank. Takes one flag for each."""

    @abstractmethod
    def drop_gradients(self) -> None:
        """Free all that it holds on the device. Each `.grad` keeps its values."""

    @abstractmethod
    def _reduce(self, wanted: bool, variant: int) -> None:
        """Variant 0 takes whatever any rank may hold."""

    def _launch_reduce(self, wanted: bool, variant: int) -> None:
        with self.mesh.schedule.committed:  # a reduce lets go of gradients before its last allocation
            self._reduce(wanted, variant)

    def _finish(self, wanted: bool, variant: int) -> None:
        """Some rank reads the gradients in the middle of an accumulation window."""
        with self.mesh.schedule.committed:
            if self.sync.state in (COLLECTING, HELD):
                self._reduce(wanted, 0)
                self.mesh.wait()
                self.publish(iter([False] * len(self.slots)))
                self.sync.move_to(UNAVERAGED)
            self.average()
            self.mesh.wait()


class ReplicatedBucket(Bucket):
    """Ordinary parameters, whole on every rank. Autograd accumulates their gradients, and a reduce averages a copy."""

    def __init__(self, params: dict[str, Tensor], dtypes: Dtypes, mesh: Mesh) -> None:
        super().__init__(next(iter(params)), [FlatBuffer(params, dtypes, ranks=1)], mesh)
        self.has_unreduced = False
        self._mean: Tensor | None = None

    def reduce_request(self) -> int | None:
        return self.number if self.has_unreduced else None

    def open(self) -> None:
        super().open()
        self._mean = None

    def present(self) -> list[bool]:
        return [slot.param.grad is not None for slot in self.slots]

    def publish(self, present: Iterator[int]) -> None:
        self.sync.handle.wait()
        for slot, anywhere in zip(self.slots, present, strict=False):
            if anywhere and slot.param.grad is None:
                slot.param.grad = torch.zeros_like(slot.param)
            if self._mean is not None and slot.param.grad is not None:
                slot.param.grad.detach().copy_(self._mean.as_strided(*slot.geometry))
        self._mean = None

    def drop_gradients(self) -> None:
        self._mean = None

    def _reduce(self, wanted: bool, variant: int) -> None:
        self.sync.handle.wait()  # the new copy includes all that the last one did
        (flat,) = self.flats
        self._mean = mean = self.mesh.world_group.empty(flat.layout.size, flat.dtypes.reduce).zero_()
        for slot in self.slots:
            if slot.param.grad is not None:
                mean.as_strided(*slot.geometry).copy_(dense(slot, slot.param.grad))
        self.sync.handle = self.mesh.world_group.all_reduce_mean(mean)
        self.has_unreduced = False
