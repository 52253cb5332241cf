"""Flat buffers: parameters end to end, whose gradients are reduced together. Users never see one."""

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from .layout import Cut, Layout
from .tensor import whole
from .world import Mesh


class Dtypes(NamedTuple):
    master: torch.dtype
    compute: torch.dtype
    reduce: torch.dtype
    gradient: torch.dtype


class Slot:
    """One parameter's place in a flat buffer."""

    def __init__(self, name: str, param: Tensor, cut: Cut) -> None:
        self.name = name
        self.param = param
        self.cut = cut
        self.geometry = tuple(param.shape), torch.empty(param.shape, device="meta").stride(), cut.offset
        self.node: torch.autograd.graph.Node | None = None  # where autograd delivers the gradient


class Flat:
    """Parameters whose gradients are reduced in one collective. Subclasses differ in where the result lives."""

    def __init__(self, name: str, params: dict[str, Tensor], dtypes: Dtypes, mesh: Mesh, ranks: int) -> None:
        self.name = name
        self.dtypes = dtypes
        self.mesh = mesh
        self.layout = Layout((param.numel() for param in params.values()), ranks)
        self.slots = [Slot(*item, cut) for item, cut in zip(params.items(), self.layout.cuts, strict=True)]
        self.holding = False  # this rank has gradients that no reduce has taken yet
        self.unreduced = False  # some rank may have; all ranks agree on this and on the next
        self.unaveraged = False  # replicas may differ
        offer = mesh.world.schedule.offer
        self.reduce_request = offer(self._reduce, f"the reduce of {name}")
        self._settle_request = offer(self._settle, f"the reduce of {name}'s accumulated gradients")

    def settle(self) -> None:
        """Make the gradients so far readable, in the middle of an accumulation window."""
        if self.unreduced or self.unaveraged:
            self.mesh.world.schedule.ask(self._settle_request)

    def open(self) -> None:
        """Take up the gradients as the user left them. All ranks are here."""

    def present(self) -> list[bool]:
        """Which parameters have a gradient on this rank."""
        return [slot.param.grad is not None for slot in self.slots]

    def publish(self, present: Sequence[int]) -> None:
        """Give a `.grad` to the parameters that have a gradient on any rank."""
        raise NotImplementedError

    def average(self) -> None:
        """Launch the average over replicas, if reducing did not include it."""

    def _reduce(self, wanted: bool) -> None:
        raise NotImplementedError

    def _settle(self, wanted: bool) -> None:
        if self.unreduced:
            self._reduce(wanted)
            self.finish()
            self.publish([False] * len(self.slots))
        self.average()
        self.finish()
        self.unreduced = self.unaveraged = False

    def finish(self) -> None:
        """Wait for the collectives that write gradients."""
        for transport in (self.mesh.shards, self.mesh.replicas, self.mesh.everyone):
            if transport:
                transport.wait()


class ReplicatedFlat(Flat):
    """Ordinary parameters, whole on every rank. Autograd accumulates their gradients, and a reduce averages a copy."""

    def __init__(self, name: str, params: dict[str, Tensor], dtypes: Dtypes, mesh: Mesh) -> None:
        super().__init__(name, params, dtypes, mesh, ranks=1)
        self._mean: Tensor | None = None
        self._ticket = 0

    def open(self) -> None:
        self._drop_mean()

    def publish(self, present: Sequence[int]) -> None:
        for slot, anywhere in zip(self.slots, present, strict=True):
            if anywhere and slot.param.grad is None:
                slot.param.grad = torch.zeros_like(slot.param)
            if self._mean is not None and slot.param.grad is not None:
                slot.param.grad.detach().copy_(self._mean.as_strided(*slot.geometry))
        self._drop_mean()

    def _reduce(self, wanted: bool) -> None:
        self._drop_mean()  # the new copy includes all that the last one did
        self._mean = mean = self.mesh.pool.take(self.layout.size, self.dtypes.reduce).zero_()
        for slot in self.slots:
            if slot.param.grad is not None:
                mean.as_strided(*slot.geometry).copy_(dense(slot, slot.param.grad))
        self._ticket = self.mesh.everyone.average(mean)
        self.holding = False

    def _drop_mean(self) -> None:
        if self._mean is not None:
            self.mesh.everyone.wait(self._ticket)
            self.mesh.pool.give(self._mean)
            self._mean = None


def dense(slot: Slot, grad: Tensor) -> Tensor:
    if grad.layout is not torch.strided:
        raise RuntimeError(f"{slot.name} got a sparse gradient, which cannot be sharded. Use sparse=False.")
    return whole(grad) if grad.requires_grad or type(grad) is not Tensor else grad
