"""The values behind a sharded tensor and its views: this rank's piece, and the way to the other pieces."""

import ctypes
import weakref
import zlib
from collections.abc import Container, Iterable

import torch
from torch import Tensor

from ..alerts import Unsupported
from ..comm.copier import Transfer
from ..comm.late_checks import differ, refusal
from ..comm.mesh import Mesh
from ..comm.writes import Writes
from ..device import HOST, backend_of
from ..layout import Cut
from ..state import STEPPING
from ..units.gradient_sync import GradientSync
from ..units.unit import Weights, write_refused
from .origin import Origin

ALONE = "Not all ranks made it, or kept it. To work on some ranks only, start from a whole copy, as .cpu() gives."


class ShardedStorage:
    """One without an origin is a temporary, such as `p.grad.abs()` or an optimizer's state."""

    # Old gathered buffers that were alive when a weight was given other `.data`: of this storage, and of others.
    _own_buffers: Container[torch.UntypedStorage] = ()
    _foreign_buffers: Container[torch.UntypedStorage] = ()

    def __init__(self, piece: Tensor, cut: Cut, mesh: Mesh, device: torch.device, name: str) -> None:
        self.request: int | None = None  # the same on all ranks, so that one can read it alone
        self.piece = piece
        self.device = device  # what its tensors show, also while the piece is offloaded to the host
        self.cut = cut
        self.mesh = mesh
        self.name = name  # of the weight or gradient that it is, or comes from
        self.origin: Origin | None = None
        self.window: GradientSync | None = None  # of a gradient that became local with an early average in it
        self.is_local = False  # the piece is the whole, and this rank's own
        self.lent: dict[torch.device, tuple[Tensor, int]] = {}  # whole copies that somebody may point to, and checksums

    def __del__(self) -> None:
        self._retire(self)

    @property
    def span(self) -> slice:
        return self.cut.span(0 if self.is_local else self.mesh.shards.rank)

    @property
    def is_weight(self) -> bool:
        return self.origin is not None and self.origin.sync is None

    @property
    def sync(self) -> GradientSync | None:
        """What knows whether these values are a gradient that was averaged earlier than under DDP."""
        return self.origin.sync if self.origin else self.window

    @property
    def is_bound(self) -> bool:
        """Whether training rests on it, so that it must stay sharded and the same on all ranks."""
        return self.origin is not None and not self.origin.released

    @property
    def is_unnumbered(self) -> bool:
        return self.request is None and not self.is_local

    @property
    def label(self) -> str:
        return self.name if self.origin else f"a tensor made from {self.name}"

    def is_cut_like(self, other: "ShardedStorage") -> bool:
        return self.cut == other.cut and self.mesh.shards is other.mesh.shards and self.is_local == other.is_local

    # Birth and death.

    def beside(self, piece: Tensor, device: torch.device | None = None) -> "ShardedStorage":
        """A temporary that is cut like this storage. It shows `device`, or else the same one as this storage."""
        storage = ShardedStorage(piece, self.cut, self.mesh, device or self.device, self.name)
        storage.is_local = self.is_local
        self.mesh.schedule.services.newcomers.append(weakref.ref(storage))
        return storage

    def register(self, number: int | None = None) -> None:
        self.request = self.mesh.schedule.register(self._assemble, f"a read of {self.label}", number)

    def hand_over(self, successor: "ShardedStorage") -> None:
        """Leave the origin to another storage, which takes this one's memory. This one goes on with a copy."""
        # As in torch, earlier views stay with this storage. They follow the weight again if it gets this one back.
        escaped = [buffer.untyped_storage() for buffer in self._escaped()]
        self._own_buffers = _weakly(each for each in escaped if each not in self._foreign_buffers)
        successor._foreign_buffers = _weakly(each for each in escaped if each not in successor._own_buffers)
        self.pass_on_role(successor)
        successor.piece = self.piece
        self.piece = self.piece.clone()

    def pass_on_role(self, successor: "ShardedStorage") -> None:
        """The successor takes the origin and the number. This storage goes on as a temporary."""
        successor._retire()
        successor.origin = self.origin
        successor.name = self.name
        successor.register(self.request)
        self.origin = self.request = None
        self.mesh.schedule.services.newcomers.append(weakref.ref(self))

    def become(self, other: "ShardedStorage") -> None:
        """Take its contents and its number, so that this one's views show those."""
        if self.request is not None:
            self.mesh.schedule.services.keep(self.request, None, "")
        vars(self).update(vars(other))
        other.request = None
        if self.request is not None:
            self.register(self.request)

    def make_local(self, device: torch.device | None = None) -> None:
        """Stop being sharded on this rank, so as to hold values of its own. It goes on serving its old piece."""
        self.finish_reduce()
        if self.is_local:
            self.piece = self.piece.to(device or self.piece.device)
            return
        self.take_back()
        device = device or (HOST if self.origin else self.piece.device)
        self._reserve(device)
        whole = self.all_gather().to(device)
        if self.is_bound and (disown := self.origin.disown()):  # type: ignore[union-attr]
            self.window = self.sync if self.sync and self.sync.early else None
            disown()  # the next backward needs a sharded gradient with this one's number
        self.hold(whole)

    def hold(self, whole: Tensor) -> None:
        self._retire()
        if self.origin:
            self.origin.anchor = 0
        self.piece, self.cut, self.is_local, self.origin = whole, Cut(0, self.cut.numel, self.cut.numel), True, None

    def _retire(self, server: "ShardedStorage | None" = None) -> None:
        """Give up the number. Another rank may still ask for it, unless all drop it together."""
        number, self.request = self.request, None
        if number is not None:
            wanted = self.mesh.shards.size > 1 and not (server and self.is_bound)
            wanted &= self.mesh.phases.current is not STEPPING and self.mesh.groups.are_open
            server = server or ShardedStorage(self.piece, self.cut, self.mesh, self.device, self.name)
            self.mesh.schedule.services.keep(number, server._assemble if wanted else None, f"a read of {self.label}")

    # Reads.

    def note_read(self) -> None:
        if self.sync:
            self.sync.note_read(self.label)

    def finish_reduce(self) -> None:
        if (origin := self.origin) and origin.sync and origin.residency():
            origin.sync.finish(wait=True)
            self.mesh.backend.share(self.piece)

    def in_unit(self, dtype: torch.dtype) -> Tensor | None:
        """A weight that is read outside its module's call, flattened, from its unit's buffer if that will do."""
        if self.origin and (residency := self.origin.residency()) and not residency.stale:
            self.origin.note_use()
            for unit, weights in reversed(self.origin.copies):
                if weights.dtype in (dtype, weights.shard.dtype):
                    residency.need(unit)
                    return self._within(weights)
        return None

    def for_compute(self, dtype: torch.dtype) -> Tensor:
        """All the values, flattened, in `dtype`. They must not be written."""
        self.finish_reduce()
        resident = self.in_unit(dtype) if self.mesh.phases.computing else None
        return (self.all_gather() if resident is None else resident).to(dtype)

    def all_gather(self) -> Tensor:
        """A new flat tensor with all the values."""
        if self.origin:
            self.origin.note_use()
        if self.is_local or self.mesh.shards.size == 1:
            return self.piece.to(self.device, copy=True)
        if not self.mesh.groups.are_open:
            raise RuntimeError(
                f"Cannot read {self.label}: its pieces are on other ranks, and the process group was destroyed. Save "
                "the model, or call unshard(model) on all ranks, before destroy_process_group()."
            )
        self.mesh.schedule.callers.admit(self.label)
        if self.request is not None:
            whole = self.mesh.schedule.launch(self.request)
        else:
            self.mesh.schedule.rendezvous(f"a gather of {self.label}", remedy=ALONE)
            with self.mesh.backend.on_engine_stream(), self.mesh.schedule.committed:
                whole = self._assemble()
        self.mesh.backend.share(whole)
        return whole.to(self.device)

    def _assemble(self, wanted: bool = True, variant: int = 0) -> Tensor:
        """The result is on the device of the collectives."""
        self.mesh.wait()  # a reduce may still be writing the piece
        return self.mesh.shards.all_gather_pieces(self.piece.to(self.mesh.device), self.cut)

    def differs_from(self, values: Tensor) -> Tensor:
        """Whether a gathered copy of this weight's piece was overwritten. The answer stays on the device."""
        assert self.origin is not None
        if self.piece.device == values.device or not self.origin.copies:
            return differ(values, self.piece.to(values))
        with self.mesh.backend.on_engine_stream():
            uploaded = torch.empty_like(values)
            upload = self.mesh.copier.upload([Transfer(uploaded, self.piece)])
            self.mesh.copier.hold_back_stream()
        for _, weights in self.origin.copies:
            weights.upload = upload
        self.mesh.backend.share(uploaded)
        return differ(values, uploaded)

    def _within(self, weights: Weights) -> Tensor:
        return weights.buffer.data[self.cut.offset : self.cut.offset + self.cut.numel]

    # Whole copies for code that wants a pointer.

    def lend(self, device: torch.device) -> Tensor:
        """A whole copy that code on `device` can address. It lasts until a write, or the next step."""
        if device not in self.lent:
            self.finish_reduce()
            whole = self._all_gather_for(device)
            self.lent[device] = whole, checksum(whole)
            self.mesh.writes.lent.append(weakref.ref(self))
        return self.lent[device][0]

    def _all_gather_for(self, device: torch.device) -> Tensor:
        """Where a GPU has no room for all weights, the copy is in pinned host memory, which its kernels can address."""
        bulk = self.origin and self.origin.bulk
        backend = backend_of(device)
        fits = not (backend.is_gpu and bulk) or 2 * bulk.nbytes <= backend.free_bytes()
        self._reserve(device if fits else HOST)
        whole = self.all_gather()
        return whole.to(device) if fits else backend.empty_on_host(whole.numel(), whole.dtype).copy_(whole)

    def take_back(self) -> None:
        while self.lent:
            lent, before = self.lent.popitem()[1]
            if self.origin and self.origin.bulk:
                self.origin.bulk.nbytes += lent.nbytes
            if checksum(lent) != before:
                raise Unsupported(
                    f"{self.label} was written through its pointer, which leads to a copy, so the write is lost. Make "
                    "it inside summon_full_params(module), or list the module in ignored_modules."
                )

    def _reserve(self, device: torch.device) -> None:
        """Who wants one weight whole usually wants all of its kind, so fail before the first if those do not fit."""
        own, bulk = self.cut.numel * self.piece.itemsize, self.origin and self.origin.bulk
        needed = max(own, bulk.nbytes if bulk else 0)
        if device == HOST and needed > (free := backend_of(HOST).free_bytes()):
            raise RuntimeError(
                f"This needs {self.label} whole, and so the model, which would take {needed / 2**30:.1f} GiB of host "
                f"memory where {free / 2**30:.1f} GiB are free. Save a checkpoint with state_dict_type='sharded', and "
                "convert it with `python -m lightning_fsdp_ext export`."
            )
        if bulk:
            bulk.nbytes -= own

    # Writes.

    def keep_for_backward(self, rebinding: bool) -> None:
        """Ahead of a write's rendezvous. Under DDP, graphs that hold a copy or a view would not see the write."""
        saved = self.origin and self.origin.saved()
        if self.origin and saved and (rebinding or saved.is_copy):
            saved.values, saved.is_rebound, self.origin.saved = self.all_gather(), rebinding, lambda: None

    def before_write(self, in_call: bool = False) -> None:
        """Only after a rendezvous. A write that is allowed `in_call` must be followed by `after_write`."""
        if self.lent:
            self.take_back()
        if not (origin := self.origin):
            return
        origin.note_use()
        if origin.sync:
            self.mesh.wait()
        if origin.tie:
            raise Unsupported(origin.tie.message)
        for unit, weights in origin.copies:
            weights.upload.wait()
            if not unit.running:
                unit.reshard(weights)
            elif not in_call:
                raise write_refused(self.label)
        if self.mesh.phases.current is STEPPING and self.followers():
            self.mesh.writes.updated[self] = None

    def followers(self) -> list[Tensor]:
        """Plain tensors, flattened, that share this weight's memory under DDP, and so must be kept up to date here.

        Those are `t` of `p.data = t`, and this weight's range of each old gathered buffer that a view keeps alive.
        """
        if not self.origin:
            return []
        found = [] if (given := self.origin.given()) is None else [given]
        for buffer in self._escaped():
            if buffer.untyped_storage() not in self._foreign_buffers:
                found.append(buffer[self.cut.offset :][: self.cut.numel])
        return found

    def _escaped(self) -> list[Tensor]:
        return [buffer for _, weights in self.origin.copies for buffer in weights.escaped()] if self.origin else []

    def after_write(self) -> None:
        """Show the new values to the calls that are running, and in its followers."""
        if not self.origin:
            return
        wholes = [self._within(weights) for _, weights in self.origin.copies if weights.buffer is not None]
        if self.mesh.phases.current is not STEPPING and (followers := self.followers()):
            wholes += followers
            self.mesh.writes.shared.add(self)
        for whole in wholes:
            whole.copy_(self.all_gather())

    def share_with(self, given: Tensor) -> None:
        """Under DDP, `p.data = t` makes `t` follow `p`. Here that takes a gather for each write, while `t` lives."""
        assert self.origin is not None
        memory = weakref.ref(given.untyped_storage())
        place, options = (given.storage_offset(), [given.numel()], [1]), {"dtype": given.dtype, "device": given.device}
        self.origin.given = lambda: None if (own := memory()) is None else torch.empty(0, **options).set_(own, *place)  # type: ignore[call-overload]
        self.mesh.writes.shared.add(self)


def _weakly(items: Iterable[torch.UntypedStorage]) -> Container[torch.UntypedStorage]:
    found = list(items)
    return weakref.WeakSet(found) if found else ()


def checksum(tensor: Tensor) -> int:
    values = tensor.detach().cpu().to_dense().contiguous()
    return zlib.crc32((ctypes.c_char * values.nbytes).from_address(values.data_ptr()))


def after_update(writes: Writes) -> None:
    while writes.updated:
        writes.updated.popitem()[0].after_write()


def check_copies(mesh: Mesh, wait: bool = False) -> None:
    """Between steps: a write to a whole copy of a weight has not reached the weight."""
    after_update(mesh.writes)  # a load may have written the weights since the last step
    while mesh.writes.lent:
        if storage := mesh.writes.lent.pop()():
            storage.take_back()
    for storage in list(mesh.writes.shared):
        followers = storage.followers()
        mesh.writes.shared.discard(storage)  # a write is reported once
        for follower in followers:
            message = (
                f"A tensor that shares the memory of {storage.label} under DDP, as its .data or as a view, has been "
                "written. A sharded weight is a copy, and would not change with it. Write to the weight itself."
            )
            mesh.checks.add(storage.differs_from(follower[storage.span]), refusal(message))
        if followers and storage.is_bound:
            mesh.writes.shared.add(storage)
    mesh.checks.poll(wait)
