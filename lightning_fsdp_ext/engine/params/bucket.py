"""Buckets: parameters whose gradients are reduced in one collective."""

from collections.abc import Iterator, Sequence

import torch
from torch import Tensor

from ..comm.mesh import Mesh
from ..comm.transport import DONE
from .flat import Dtypes, FlatBuffer, dense


class Bucket:
    """Subclasses differ in where the average lives."""

    def __init__(self, name: str, flats: Sequence[FlatBuffer], mesh: Mesh) -> None:
        self.name = name
        self.flats = flats
        self.slots = [slot for flat in flats for slot in flat.slots]
        self.mesh = mesh
        self.unreduced = False  # some rank may hold gradients; all ranks agree on this and on the next
        self.unaveraged = False  # replicas may differ
        self.reducing = DONE
        register = mesh.schedule.register
        self.number = register(self._reduce, f"the reduce of {name}")  # the same on every rank
        self._finish_request = register(self._finish, f"the reduce of {name}'s accumulated gradients")

    def reduce_request(self) -> int | None:
        """What to ask the schedule for, if this rank has gradients that no reduce has taken yet."""
        raise NotImplementedError

    def finish_reduce(self) -> None:
        """Make the gradients so far readable, in the middle of an accumulation window."""
        if self.unreduced or self.unaveraged:
            self.mesh.schedule.launch(self._finish_request)

    def open(self) -> None:
        """Take up the gradients as the user left them. All ranks are here."""
        raise NotImplementedError

    def present(self) -> list[bool]:
        """Which parameters have a gradient on this rank."""
        raise NotImplementedError

    def publish(self, present: Iterator[int]) -> None:
        """Give a `.grad` to the parameters that have a gradient on any rank. Takes one flag for each."""
        raise NotImplementedError

    def average(self) -> None:
        """Launch the average over replicas, if reducing did not include it."""

    def _reduce(self, wanted: bool, variant: int) -> None:
        raise NotImplementedError

    def _reduce_all(self, wanted: bool) -> None:
        """A reduce that takes whatever any rank may hold."""
        self._reduce(wanted, 0)

    def _finish(self, wanted: bool, variant: int) -> None:
        if self.unreduced:
            self._reduce_all(wanted)
            self.mesh.wait()
            self.publish(iter([False] * len(self.slots)))
        self.average()
        self.mesh.wait()
        self.unreduced = self.unaveraged = False


class ReplicatedBucket(Bucket):
    """Ordinary parameters, whole on every rank. Autograd accumulates their gradients, and a reduce averages a copy."""

    def __init__(self, params: dict[str, Tensor], dtypes: Dtypes, mesh: Mesh) -> None:
        super().__init__(next(iter(params)), [FlatBuffer(params, dtypes, ranks=1)], mesh)
        self.holding = False
        self._mean: Tensor | None = None

    def reduce_request(self) -> int | None:
        return self.number if self.holding else None

    def open(self) -> None:
        self._mean = None
        if self.flats[0].is_trainable:
            self.unreduced = self.unaveraged = True

    def present(self) -> list[bool]:
        return [slot.param.grad is not None for slot in self.slots]

    def publish(self, present: Iterator[int]) -> None:
        self.reducing.wait()
        for slot, anywhere in zip(self.slots, present, strict=False):
            if anywhere and slot.param.grad is None:
                slot.param.grad = torch.zeros_like(slot.param)
            if self._mean is not None and slot.param.grad is not None:
                slot.param.grad.detach().copy_(self._mean.as_strided(*slot.geometry))
        self._mean = None

    def _reduce(self, wanted: bool, variant: int) -> None:
        self.reducing.wait()  # the new copy includes all that the last one did
        (flat,) = self.flats
        self._mean = mean = self.mesh.everyone.empty(flat.layout.size, flat.dtypes.reduce).zero_()
        for slot in self.slots:
            if slot.param.grad is not None:
                mean.as_strided(*slot.geometry).copy_(dense(slot, slot.param.grad))
        self.reducing = self.mesh.everyone.all_reduce_mean(mean)
        self.holding = False
