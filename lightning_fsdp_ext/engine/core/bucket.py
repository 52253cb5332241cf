"""Buckets: parameters whose gradients are reduced in one collective, as in DDP.

A `Unit` is the bucket of its sharded parameters. Those that stay whole, such as ignored modules, have a
`ReplicatedBucket`. A bucket's `GradientState` is the same on all ranks, so that any rank can finish a reduce that an
accumulation window has put off. For example, rank 0 alone reads `p.grad` while the bucket is HELD. It asks for
`_finish`, every rank serves that by reducing what it holds, and the bucket is COMPLETE on all.
"""

from abc import ABC, abstractmethod
from collections.abc import Sequence

import torch
from torch import Tensor

from ..comm.mesh import Mesh
from ..comm.requests import Request
from ..comm.transport import DONE
from ..state import COLLECTING, COMPLETE, HELD, NEXT_GRADIENT_STATES, UNAVERAGED, GradientState, Lifecycle
from ..tensor.owner import Window
from .flat import Flat, dense
from .param import Dtypes


class Bucket(ABC):
    def __init__(self, name: str, flats: list[Flat], mesh: Mesh) -> None:
        self.name = name
        self.flats = flats
        self.params = [param for flat in flats for param in flat.params]
        self.mesh = mesh
        self.state = COMPLETE
        self.expected_gradients = 0  # that the graphs of its calls have yet to deliver
        self.window = Window(mesh.world_group.size)
        # The latest work in flight. Each can start the next as it completes.
        self.reducing = DONE
        self.averaging = DONE  # over the replicate group
        self.downloading = DONE  # into offloaded gradient shards
        self._reduce = mesh.registry.register(self._launch_reduce, f"the reduce of {name}")
        self._finish = mesh.registry.register(self._launch_finish, f"the reduce of {name}'s accumulated gradients")

    @property
    def number(self) -> int:
        """The same on every rank."""
        return self._reduce.number

    def adopt_params(self) -> None:
        for param in self.params:
            param.bucket = self
            param.window = self.window

    def start_backward(self, trainable: set[Flat], cleared: set[Flat]) -> None:
        """All ranks are here, and agree on the flat buffers that are `trainable`. `cleared` ones have no `.grad`."""
        if self.state is not COMPLETE or not trainable.isdisjoint(self.flats):
            self._move_to(COLLECTING)

    def end_backward(self, was_reduced: bool, ends_window: bool) -> None:
        """The backward has ended on all ranks, and the gradients are published."""
        if self.state is not COLLECTING:
            return
        self._move_to(UNAVERAGED if was_reduced else HELD)
        if was_reduced and (ends_window or not self.mesh.replicate_group):
            self.average()

    def end_backward_unreduced(self) -> None:
        """In place of `publish` and `end_backward`, where `.grad` is to show this rank's own gradient."""
        self._move_to(COMPLETE)

    def average(self) -> None:
        """Launch the average over the replicate group, if the reduce did not include it."""
        self._move_to(COMPLETE)

    def finish(self) -> None:
        """Launch what an accumulation window has put off. A running backward is left to itself."""
        if self.state is COLLECTING and self.mesh.phases.running_pass:
            return
        if self.state is not COMPLETE:
            self.mesh.schedule.launch(Request(self._finish))

    def forget_step(self) -> None:
        """Drop the gradients, in whatever state a step that raised has left them. No reduce is in flight."""
        self.state = COMPLETE
        self.expected_gradients = 0
        self.window.close()
        for flat in self.flats:
            flat.clear_gradients()

    def wait(self) -> None:
        """Until the gradients may be used."""
        self.reducing.wait()
        self.averaging.wait()
        self.downloading.wait()

    @abstractmethod
    def reduce_request(self) -> Request | None:
        """What to ask the schedule for, if this rank has gradients that no reduce has taken yet."""

    @abstractmethod
    def have_gradients(self) -> list[bool]:
        """For each parameter, whether it has a gradient on this rank."""

    @abstractmethod
    def publish(self, have_gradients: Sequence[int]) -> None:
        """Give a `.grad` to the parameters that have a gradient on any rank."""

    @abstractmethod
    def _reduce_gradients(self, is_wanted: bool, variant: int) -> None:
        """Variant 0 takes whatever any rank may hold."""

    def _move_to(self, state: GradientState) -> None:
        assert state in NEXT_GRADIENT_STATES[self.state], (self.state, state)
        self.state = state

    def _launch_reduce(self, is_wanted: bool, variant: int) -> None:
        with self.mesh.failures.committed:  # A reduce lets go of gradients before its last allocation.
            self._reduce_gradients(is_wanted, variant)

    def _launch_finish(self, is_wanted: bool, variant: int) -> None:
        with self.mesh.failures.committed:
            if self.state in (COLLECTING, HELD):
                self._reduce_gradients(is_wanted, 0)
                self.mesh.wait()
                self.publish([False] * len(self.params))
                self._move_to(UNAVERAGED)
            self.average()
            self.mesh.wait()


class ReplicatedBucket(Bucket):
    """Ordinary parameters, whole on every rank. Autograd accumulates their gradients, and a reduce averages a copy."""

    def __init__(self, tensors: dict[str, Tensor], dtypes: Dtypes, mesh: Mesh, lifecycle: Lifecycle) -> None:
        super().__init__(next(iter(tensors)), [Flat(tensors, dtypes, 1, lifecycle)], mesh)
        self.adopt_params()
        self.has_unreduced = False
        self._mean: Tensor | None = None

    def start_backward(self, trainable: set[Flat], cleared: set[Flat]) -> None:
        super().start_backward(trainable, cleared)
        self._mean = None

    def forget_step(self) -> None:
        super().forget_step()
        self.has_unreduced = False

    def reduce_request(self) -> Request | None:
        return Request(self._reduce) if self.has_unreduced else None

    def have_gradients(self) -> list[bool]:
        return [param.tensor.grad is not None for param in self.params]

    def publish(self, have_gradients: Sequence[int]) -> None:
        self.reducing.wait()
        for param, has_gradient in zip(self.params, have_gradients, strict=True):
            tensor = param.tensor
            if has_gradient and tensor.grad is None:
                tensor.grad = torch.zeros_like(tensor)
            if self._mean is not None and tensor.grad is not None:
                tensor.grad.detach().copy_(self._mean.as_strided(*param.geometry))
        self._mean = None

    def _reduce_gradients(self, is_wanted: bool, variant: int) -> None:
        self.reducing.wait()  # The new copy includes all that the last one did.
        (flat,) = self.flats
        self._mean = self.mesh.world_group.empty(flat.layout.size, flat.dtypes.reduce).zero_()
        for param in self.params:
            if param.tensor.grad is not None:
                self._mean.as_strided(*param.geometry).copy_(dense(param, param.tensor.grad))
        self.reducing = self.mesh.world_group.all_reduce_mean(self._mean)
        self.has_unreduced = False
