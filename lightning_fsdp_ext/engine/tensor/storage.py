"""The values behind a sharded tensor and its views: this rank's piece, and the way to the other pieces."""

import ctypes
import weakref
import zlib
from collections.abc import Container, Iterable

import torch
from torch import Tensor

from ..comm.copier import Transfer
from ..comm.mesh import Mesh
from ..comm.writes import Writes
from ..compat.device import HOST, backend_of
from ..core.gradient_sync import GradientSync
from ..core.unit import Weights, write_refused
from ..errors import Unsupported
from ..guard.late_checks import differ, refusal
from ..layout import ShardSpec
from ..state import STEPPING
from .owner import Owner

ALONE = "Not all ranks made it, or kept it. To work on some ranks only, start from a whole copy, as .cpu() gives."


class ShardedStorage:
    """One without an origin is a temporary, such as `p.grad.abs()` or an optimizer's state."""

    # Old gathered buffers that were alive when a weight was given other `.data`: of this storage, and of others.
    _own_buffers: Container[torch.UntypedStorage] = ()
    _foreign_buffers: Container[torch.UntypedStorage] = ()

    def __init__(self, local_shard: Tensor, spec: ShardSpec, mesh: Mesh, device: torch.device, name: str) -> None:
        self.request: int | None = None  # the same on all ranks, so that one can read it alone
        self.local_shard = local_shard
        self.device = device  # what its tensors show, also while the piece is offloaded to the host
        self.spec = spec
        self.mesh = mesh
        self.name = name  # of the weight or gradient that it is, or comes from
        self.owner: Owner | None = None
        self.window: GradientSync | None = None  # of a gradient that became local with an early average in it
        self.is_rank_local = False  # the piece is the whole, and this rank's own
        self.lent: dict[torch.device, tuple[Tensor, int]] = {}  # whole copies that somebody may point to, and checksums

    def __del__(self) -> None:
        self._retire(self)

    @property
    def span(self) -> slice:
        return self.spec.span(0 if self.is_rank_local else self.mesh.shard_group.rank)

    @property
    def is_weight(self) -> bool:
        return self.owner is not None and self.owner.sync is None

    @property
    def sync(self) -> GradientSync | None:
        """What knows whether these values are a gradient that was averaged earlier than under DDP."""
        return self.owner.sync if self.owner else self.window

    @property
    def is_bound(self) -> bool:
        """Whether training rests on it, so that it must stay sharded and the same on all ranks."""
        return self.owner is not None and not self.owner.released

    @property
    def is_unnumbered(self) -> bool:
        return self.request is None and not self.is_rank_local

    @property
    def label(self) -> str:
        return self.name if self.owner else f"a tensor made from {self.name}"

    def is_sharded_like(self, other: "ShardedStorage") -> bool:
        return (
            self.spec == other.spec
            and self.mesh.shard_group is other.mesh.shard_group
            and self.is_rank_local == other.is_rank_local
        )

    # Birth and death.

    def beside(self, local_shard: Tensor, device: torch.device | None = None) -> "ShardedStorage":
        """A temporary that is cut like this storage. It shows `device`, or else the same one as this storage."""
        storage = ShardedStorage(local_shard, self.spec, self.mesh, device or self.device, self.name)
        storage.is_rank_local = self.is_rank_local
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
        successor.local_shard = self.local_shard
        self.local_shard = self.local_shard.clone()

    def pass_on_role(self, successor: "ShardedStorage") -> None:
        """The successor takes the origin and the number. This storage goes on as a temporary."""
        successor._retire()
        successor.owner = self.owner
        successor.name = self.name
        successor.register(self.request)
        self.owner = self.request = None
        self.mesh.schedule.services.newcomers.append(weakref.ref(self))

    def become(self, other: "ShardedStorage") -> None:
        """Take its contents and its number, so that this one's views show those."""
        if self.request is not None:
            self.mesh.schedule.services.keep(self.request, None, "")
        vars(self).update(vars(other))
        other.request = None
        if self.request is not None:
            self.register(self.request)

    def make_rank_local(self, device: torch.device | None = None) -> None:
        """Stop being sharded on this rank, so as to hold values of its own. It goes on serving its old piece."""
        self.finish_reduce()
        if self.is_rank_local:
            self.local_shard = self.local_shard.to(device or self.local_shard.device)
            return
        self.take_back()
        device = device or (HOST if self.owner else self.local_shard.device)
        self._reserve(device)
        whole = self.all_gather().to(device)
        if self.is_bound and (disown := self.owner.disown()):  # type: ignore[union-attr]
            self.window = self.sync if self.sync and self.sync.early else None
            disown()  # the next backward needs a sharded gradient with this one's number
        self.hold(whole)

    def hold(self, whole: Tensor) -> None:
        self._retire()
        if self.owner:
            self.owner.anchor = 0
        self.local_shard, self.spec, self.is_rank_local, self.owner = (
            whole,
            ShardSpec(0, self.spec.numel, self.spec.numel),
            True,
            None,
        )

    def _retire(self, server: "ShardedStorage | None" = None) -> None:
        """Give up the number. Another rank may still ask for it, unless all drop it together."""
        number, self.request = self.request, None
        if number is not None:
            wanted = self.mesh.shard_group.size > 1 and not (server and self.is_bound)
            wanted &= self.mesh.phases.current is not STEPPING and self.mesh.groups.are_open
            server = server or ShardedStorage(self.local_shard, self.spec, self.mesh, self.device, self.name)
            self.mesh.schedule.services.keep(number, server._assemble if wanted else None, f"a read of {self.label}")

    # Reads.

    def note_read(self) -> None:
        if self.sync:
            self.sync.note_read(self.label)

    def finish_reduce(self) -> None:
        if (owner := self.owner) and owner.sync and owner.residency():
            owner.sync.finish(wait=True)
            self.mesh.backend.share(self.local_shard)

    def in_unit(self, dtype: torch.dtype) -> Tensor | None:
        """A weight that is read outside its module's call, flattened, from its unit's buffer if that will do."""
        if self.owner and (residency := self.owner.residency()) and not residency.stale:
            self.owner.note_use()
            for unit, weights in reversed(self.owner.copies):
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
        if self.owner:
            self.owner.note_use()
        if self.is_rank_local or self.mesh.shard_group.size == 1:
            return self.local_shard.to(self.device, copy=True)
        if not self.mesh.groups.are_open:
            raise RuntimeError(
                f"Cannot read {self.label}: its pieces are on other ranks, and the process group was destroyed. Save "
                "the model, or call unshard(model) on all ranks, before destroy_process_group()."
            )
        self.mesh.schedule.threads.admit(self.label)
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
        return self.mesh.shard_group.all_gather_uneven(self.local_shard.to(self.mesh.device), self.spec)

    def differs_from(self, values: Tensor) -> Tensor:
        """Whether a gathered copy of this weight's piece was overwritten. The answer stays on the device."""
        assert self.owner is not None
        if self.local_shard.device == values.device or not self.owner.copies:
            return differ(values, self.local_shard.to(values))
        with self.mesh.backend.on_engine_stream():
            uploaded = torch.empty_like(values)
            upload = self.mesh.copier.upload([Transfer(uploaded, self.local_shard)])
            self.mesh.copier.hold_back_stream()
        for _, weights in self.owner.copies:
            weights.upload = upload
        self.mesh.backend.share(uploaded)
        return differ(values, uploaded)

    def _within(self, weights: Weights) -> Tensor:
        return weights.buffer.data[self.spec.offset : self.spec.offset + self.spec.numel]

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
        bulk = self.owner and self.owner.bulk
        backend = backend_of(device)
        fits = not (backend.is_gpu and bulk) or 2 * bulk.nbytes <= backend.free_bytes()
        self._reserve(device if fits else HOST)
        whole = self.all_gather()
        return whole.to(device) if fits else backend.empty_on_host(whole.numel(), whole.dtype).copy_(whole)

    def take_back(self) -> None:
        while self.lent:
            lent, before = self.lent.popitem()[1]
            if self.owner and self.owner.bulk:
                self.owner.bulk.nbytes += lent.nbytes
            if checksum(lent) != before:
                raise Unsupported(
                    f"{self.label} was written through its pointer, which leads to a copy, so the write is lost. Make "
                    "it inside summon_full_params(module), or list the module in ignored_modules."
                )

    def _reserve(self, device: torch.device) -> None:
        """Who wants one weight whole usually wants all of its kind, so fail before the first if those do not fit."""
        own, bulk = self.spec.numel * self.local_shard.itemsize, self.owner and self.owner.bulk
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
        saved = self.owner and self.owner.saved()
        if self.owner and saved and (rebinding or saved.is_copy):
            saved.values, saved.is_rebound, self.owner.saved = self.all_gather(), rebinding, lambda: None

    def before_write(self, in_call: bool = False) -> None:
        """Only after a rendezvous. A write that is allowed `in_call` must be followed by `after_write`."""
        if self.lent:
            self.take_back()
        if not (owner := self.owner):
            return
        owner.note_use()
        if owner.sync:
            self.mesh.wait()
        if owner.tie:
            raise Unsupported(owner.tie.message)
        for unit, weights in owner.copies:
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
        if not self.owner:
            return []
        found = [] if (given := self.owner.given()) is None else [given]
        for buffer in self._escaped():
            if buffer.untyped_storage() not in self._foreign_buffers:
                found.append(buffer[self.spec.offset :][: self.spec.numel])
        return found

    def _escaped(self) -> list[Tensor]:
        return [buffer for _, weights in self.owner.copies for buffer in weights.escaped()] if self.owner else []

    def after_write(self) -> None:
        """Show the new values to the calls that are running, and in its followers."""
        if not self.owner:
            return
        wholes = [self._within(weights) for _, weights in self.owner.copies if weights.buffer is not None]
        if self.mesh.phases.current is not STEPPING and (followers := self.followers()):
            wholes += followers
            self.mesh.writes.shared.add(self)
        for whole in wholes:
            whole.copy_(self.all_gather())

    def share_with(self, given: Tensor) -> None:
        """Under DDP, `p.data = t` makes `t` follow `p`. Here that takes a gather for each write, while `t` lives."""
        assert self.owner is not None
        memory = weakref.ref(given.untyped_storage())
        place, options = (given.storage_offset(), [given.numel()], [1]), {"dtype": given.dtype, "device": given.device}
        self.owner.given = lambda: None if (own := memory()) is None else torch.empty(0, **options).set_(own, *place)  # type: ignore[call-overload]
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
