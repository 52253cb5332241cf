"""The values behind a sharded tensor and its views: this rank's piece, and the way to the other pieces."""

import itertools
import math
import warnings
import zlib
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor
from torch.utils.hooks import RemovableHandle

from ..comm.mesh import Mesh
from ..layout import Cut
from ..state import STEPPING
from ..units.gradient_sync import GradientSync
from ..units.residency import Residency
from ..units.unit import Unit, Weights, write_refused

_COMPARED = 6  # inputs of a write that the ranks compare; a list operator has thousands
ALONE = (
    "It was computed from sharded tensors, so all ranks must use it together. To work on some ranks only, start "
    "from a whole copy, such as p.detach().cpu() or p.grad.cpu()."
)


@dataclass(eq=False)
class Origin:
    """A weight or a gradient of a model. Every rank has it under the same request, so one rank can read it alone."""

    label: str
    anchor: int = 0  # id() of the parameter or gradient itself, as opposed to its aliases
    sync: GradientSync | None = None  # a gradient has this,
    copies: Sequence[tuple[Unit, Weights]] = ()  # and a weight these, in which it is gathered
    request: int | None = None
    residency: Callable[[], Residency | None] = lambda: None  # weak: a tensor does not keep its whole model alive
    refusal: RemovableHandle | None = None  # the hook on a weight that was converted

    def detach(self) -> None:
        self.residency, self.copies = lambda: None, ()
        if self.refusal:
            self.refusal.remove()


class ShardedStorage:
    """One without an origin is a temporary, such as `p.grad.abs()` or an optimizer's state."""

    __slots__ = ("__weakref__", "cut", "device", "is_local", "mesh", "origin", "piece")

    def __init__(self, piece: Tensor, cut: Cut, mesh: Mesh, device: torch.device | None = None) -> None:
        self.piece = piece
        self.device = device or piece.device  # what its tensors show, also while the piece is offloaded to the host
        self.cut = cut
        self.mesh = mesh
        self.origin: Origin | None = None
        self.is_local = False  # the piece is the whole, and this rank's own

    @property
    def span(self) -> slice:
        return self.cut.span(0 if self.is_local else self.mesh.shards.rank)

    @property
    def is_weight(self) -> bool:
        return self.origin is not None and self.origin.sync is None

    @property
    def label(self) -> str:
        cut = self.cut
        return self.origin.label if self.origin else f"a sharded temporary of {cut.numel} elements @{cut.offset}"

    def beside(self, piece: Tensor) -> "ShardedStorage":
        """A temporary that is cut like this storage, and is offloaded like it if its piece is on the same device."""
        storage = ShardedStorage(piece, self.cut, self.mesh, self.device if piece.device == self.piece.device else None)
        storage.is_local = self.is_local
        return storage

    def make_local(self) -> None:
        """Stop being sharded, so as to hold values that differ from rank to rank."""
        if not self.is_local and self.mesh.shards.size > 1:
            self.piece, self.cut, self.is_local = self.all_gather(), Cut(0, self.cut.numel, self.cut.numel), True

    def is_cut_like(self, other: "ShardedStorage") -> bool:
        return self.cut == other.cut and self.mesh.shards is other.mesh.shards and self.is_local == other.is_local

    def register(self, origin: Origin) -> None:
        self.origin = origin
        origin.request = self.mesh.schedule.register(self._assemble, f"a read of {origin.label}", origin.request)

    def hand_over(self, successor: "ShardedStorage") -> None:
        """Leave the origin to another storage, which takes this one's memory. This one goes on with a copy."""
        assert self.origin is not None
        successor.register(self.origin)
        successor.piece, self.piece, self.origin = self.piece, self.piece.clone(), None

    def before_read(self) -> None:
        if (origin := self.origin) and origin.sync and origin.residency():
            origin.sync.finish(wait=True)

    def before_write(self) -> None:
        """Only after a rendezvous."""
        if (origin := self.origin) and origin.sync:
            self.mesh.shards.wait()
        for unit, weights in origin.copies if origin else ():
            if unit.running:
                raise write_refused(self.label)
            unit.reshard(weights)

    def in_unit(self, dtype: torch.dtype) -> Tensor | None:
        """A weight that is read outside its module's call, flattened, from its unit's buffer if that will do."""
        if self.origin and (residency := self.origin.residency()) and not residency.stale:
            for unit, weights in reversed(self.origin.copies):
                if weights.dtype in (dtype, weights.shard.dtype):
                    residency.need(unit)
                    return weights.buffer.data[self.cut.offset : self.cut.offset + self.cut.numel]
        return None

    def all_gather(self) -> Tensor:
        """A new flat tensor with all the values."""
        if self.is_local or self.mesh.shards.size == 1:
            return self.piece.to(self.device, copy=True)
        if not self.mesh.groups.are_open:
            raise RuntimeError(
                f"Cannot read {self.label}: its pieces are on other ranks, and the process group was destroyed. Save "
                "the model, or call unshard(model) on all ranks, before destroy_process_group()."
            )
        if self.origin and self.origin.request:
            return self.mesh.schedule.launch(self.origin.request)
        self.mesh.schedule.rendezvous(f"a gather of {self.label}", remedy=ALONE)
        return self._assemble()

    def _assemble(self, wanted: bool = True, variant: int = 0) -> Tensor:
        self.mesh.shards.wait()  # a reduce may still be writing the piece
        return self.mesh.shards.all_gather_pieces(self.piece.to(self.mesh.device), self.cut).to(self.device)


def before_writes(storages: list[ShardedStorage], inputs: Iterable[Tensor | float] = ()) -> None:
    """A rendezvous, if a model's shards are about to change, from these plain `inputs` among others."""
    mesh = storages[0].mesh
    in_model = [storage for storage in storages if storage.origin]
    if mesh.phases.current is STEPPING:
        mesh.writes.checksum += sum(zlib.crc32(storage.label.encode()) for storage in storages if not storage.is_local)
    elif in_model:
        spread = mesh.writes.before_one(f"a write to {in_model[0].label}", _fingerprint(inputs))
        if spread.greatest - spread.least > 1:
            warnings.warn(
                f"The ranks wrote different values to {in_model[0].label}, which is sharded. Under DDP each would keep "
                "its own, but here each keeps only its piece of them. Broadcast or reduce the values before you write "
                "them, seed random fills alike, or list the module in ignored_modules.",
                stacklevel=2,
            )
    for storage in in_model:
        storage.before_write()


def _fingerprint(inputs: Iterable[Tensor | float]) -> int:
    """A number that rounding errors change by at most one, and other values by more. It costs a pass over them."""
    total = 0.0
    for value in itertools.islice(inputs, _COMPARED):
        if not isinstance(value, Tensor):
            total += zlib.crc32(repr(value).encode()) if isinstance(value, int) else 1e3 * math.asinh(1e4 * value)
        elif not value.is_meta:
            values = value.detach().float()
            norm = values.norm()
            total += float((1e3 * (values.sum() / norm + torch.asinh(1e4 * norm))).nan_to_num(0, 0, 0))
    return int(total) if math.isfinite(total) else 0
