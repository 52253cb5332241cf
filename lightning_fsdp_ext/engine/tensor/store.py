"""The values behind a sharded tensor and its views: this rank's piece, and the way to the other pieces."""

import weakref
from dataclasses import dataclass
from typing import Protocol

import torch
from torch import Tensor

from ..comm.world import Mesh
from ..layout import Cut

ALONE = (
    "It was computed from sharded tensors, so all ranks must use it together. To work on some ranks only, start "
    "from a whole copy, such as p.detach().cpu() or p.grad.cpu()."
)


class Owner(Protocol):
    """The model whose weights and gradients lie in stores."""

    def before_read(self, home: "Home") -> None: ...

    def before_write(self, home: "Home") -> None: ...

    def resident(self, home: "Home", dtype: torch.dtype) -> Tensor | None: ...

    def after_conversion(self, home: "Home") -> None: ...


@dataclass(eq=False)
class Home:
    """A place in a model's shards. Every rank has it under the same request, so one rank can read it alone."""

    label: str
    is_gradient: bool
    anchor: int = 0  # id() of the parameter or gradient itself, as opposed to its aliases
    request: int | None = None
    owner: "weakref.ref[Owner] | None" = None


class Store:
    """A store without a home is a temporary, such as `p.grad.abs()` or an optimizer's state."""

    __slots__ = ("__weakref__", "cut", "device", "home", "is_local", "mesh", "piece")

    def __init__(self, piece: Tensor, cut: Cut, mesh: Mesh, device: torch.device | None = None) -> None:
        self.piece = piece
        self.device = device or piece.device  # what its tensors show, also while the piece is offloaded to the host
        self.cut = cut
        self.mesh = mesh
        self.home: Home | None = None
        self.is_local = False  # the piece is the whole, and this rank's own

    @property
    def span(self) -> slice:
        return self.cut.span(0 if self.is_local else self.mesh.shards.rank)

    @property
    def is_weight(self) -> bool:
        return self.home is not None and not self.home.is_gradient

    @property
    def owner(self) -> Owner | None:
        return self.home.owner() if self.home and self.home.owner else None

    @property
    def label(self) -> str:
        return self.home.label if self.home else f"a sharded temporary of {self.cut.numel} elements @{self.cut.offset}"

    def beside(self, piece: Tensor) -> "Store":
        """A temporary that is cut like this store, and is offloaded like it if its piece lies in the same place."""
        store = Store(piece, self.cut, self.mesh, self.device if piece.device == self.piece.device else None)
        store.is_local = self.is_local
        return store

    def make_local(self) -> None:
        """Stop being sharded, so as to hold values that differ from rank to rank."""
        if not self.is_local and self.mesh.shards.size > 1:
            self.piece, self.cut, self.is_local = self.whole(), Cut(0, self.cut.numel, self.cut.numel), True

    def is_cut_like(self, other: "Store") -> bool:
        return self.cut == other.cut and self.mesh.shards is other.mesh.shards and self.is_local == other.is_local

    def settle_in(self, home: Home) -> None:
        self.home = home
        home.request = self.mesh.world.schedule.offer(self._assemble, f"a read of {home.label}", home.request)

    def hand_over(self, successor: "Store") -> None:
        """Leave the home to another store, which takes this one's memory. This one goes on with a copy."""
        assert self.home is not None
        successor.settle_in(self.home)
        successor.piece, self.piece, self.home = self.piece, self.piece.clone(), None

    def before_read(self) -> None:
        if self.home and (owner := self.owner):
            owner.before_read(self.home)

    def before_write(self) -> None:
        """The caller has met the other ranks."""
        if self.home and (owner := self.owner):
            owner.before_write(self.home)

    def whole(self) -> Tensor:
        """A new flat tensor with all the values."""
        world = self.mesh.world
        if self.is_local or self.mesh.shards.size == 1:
            return self.piece.to(self.device, copy=True)
        if not world.is_open:
            raise RuntimeError(
                f"Cannot read {self.label}: its pieces are on other ranks, and the process group was destroyed. Save "
                "the model, or call unshard(model) on all ranks, before destroy_process_group()."
            )
        if self.home and self.home.request:
            return world.schedule.ask(self.home.request)
        world.schedule.meet(f"a gather of {self.label}", remedy=ALONE)
        return self._assemble()

    def _assemble(self, wanted: bool = True, variant: int = 0) -> Tensor:
        self.mesh.shards.wait()  # a reduce may still be writing the piece
        return self.mesh.shards.assemble(self.piece.to(self.mesh.device), self.cut).to(self.device)
