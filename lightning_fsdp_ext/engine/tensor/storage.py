"""The values behind a sharded tensor and its views: this rank's local shard, and the way to the other ranks' shards.

A storage is one of four things:

    a weight       `weight_of` is its parameter, and the local shard is a slice of a flat buffer's shard
    a gradient     `gradient_of` is its parameter, likewise
    derived        all ranks computed it alike from those, as `p.grad.abs()` or an optimizer's state
    rank-local     it is whole, and this rank's own, because the ranks did different things to it

Each but the last has a number that is the same on all ranks. So one rank alone can read it, and the others serve.

[Note: followers]
Under DDP some plain tensors share a weight's memory: `t` after `p.data = t`, and a view of `p` that a module keeps from
its forward. Here those are whole copies. We call them followers, and keep them equal to the weight: a write to the
weight is gathered into each, and a write to a follower is found between steps and refused.
"""

import ctypes
import weakref
import zlib
from collections.abc import Container

import torch
from torch import Tensor

from ..comm import sync_points
from ..comm.copier import Transfer
from ..comm.mesh import Mesh
from ..comm.requests import Collective, Request
from ..comm.writes import Writes
from ..errors import Unsupported
from ..guard.late_checks import differ, refusal
from ..layout import ShardSpec
from ..state import STEPPING, Lifecycle
from .owner import Owner, Window

GRADIENT_OF = "the gradient of "  # with the name of its weight, the name of a gradient


class ShardedStorage:
    # Escaped buffers that were alive when a weight was given other `.data`: those that go on showing this storage,
    # and those that show another.
    _own_buffers: Container[torch.UntypedStorage] = ()
    _foreign_buffers: Container[torch.UntypedStorage] = ()

    def __init__(self, local_shard: Tensor, spec: ShardSpec, mesh: Mesh, device: torch.device, name: str) -> None:
        self.local_shard = local_shard
        self.spec = spec
        self.mesh = mesh
        self.device = device  # what its tensors show, also while the local shard is offloaded to the host
        self.name = name  # of the weight or gradient that it is, or is derived from
        self.is_rank_local = False
        self.weight_of: Owner | None = None
        self._gradient_of: weakref.ref[Owner] | None = None
        self._gradients_lifecycle: Lifecycle | None = None  # It outlasts that parameter, which may die first.
        self.anchor = 0  # the id() of the parameter or gradient itself, as opposed to its views
        self.window: Window | None = None  # of a gradient, also after it has become rank-local inside a window
        self.pointer_copies: dict[torch.device, tuple[Tensor, int]] = {}  # whole, each with its checksum
        self._read: Collective | None = None

    def __del__(self) -> None:
        if self._read is not None:
            # A bound storage dies only with its model, in the middle of a run that no rank can go on with.
            lifecycle = self.weight_of.lifecycle if self.weight_of else self._gradients_lifecycle
            self._retire(server=None if lifecycle and lifecycle.is_in_run else self)

    @property
    def gradient_of(self) -> Owner | None:
        """Held weakly. The parameter holds its `.grad` in C++, where the collector could not see a cycle."""
        return self._gradient_of() if self._gradient_of else None

    @gradient_of.setter
    def gradient_of(self, owner: Owner | None) -> None:
        self._gradient_of = weakref.ref(owner) if owner else None
        self._gradients_lifecycle = owner.lifecycle if owner else None

    @property
    def owner(self) -> Owner | None:
        return self.weight_of or self.gradient_of

    @property
    def is_bound(self) -> bool:
        """Whether training rests on it, so that it must stay sharded, and the same on all ranks."""
        owner = self.owner
        return owner is not None and owner.lifecycle.is_in_run

    @property
    def number(self) -> int:
        """The same on all ranks. It is 0 if the storage has none yet, or is rank-local."""
        return self._read.number if self._read else 0

    @property
    def is_unnumbered(self) -> bool:
        return self._read is None and not self.is_rank_local

    @property
    def label(self) -> str:
        return self.name if self.owner else f"a tensor made from {self.name}"

    @property
    def span(self) -> slice:
        """The local shard, as a range of the flattened tensor."""
        return self.spec.span(0 if self.is_rank_local else self.mesh.shard_group.rank)

    def is_sharded_like(self, other: "ShardedStorage") -> bool:
        if self.spec != other.spec or self.is_rank_local != other.is_rank_local:
            return False
        return self.mesh.shard_group is other.mesh.shard_group

    # Birth and death.

    def derive(self, local_shard: Tensor, device: torch.device | None = None) -> "ShardedStorage":
        """A derived storage that is sharded like this one. It shows `device`, or else this one's."""
        storage = ShardedStorage(local_shard, self.spec, self.mesh, device or self.device, self.name)
        storage.is_rank_local = self.is_rank_local
        self.mesh.registry.note_new(storage)
        return storage

    def register(self, number: int | None = None) -> None:
        """Take a number. All ranks must do so in the same order, unless they give it."""
        self._read = self.mesh.registry.register(self._launch_read, f"a read of {self.label}", number)

    def pass_on_role(self, successor: "ShardedStorage") -> None:
        """The successor takes the owner and the number. This storage goes on as a derived one."""
        successor._retire(server=successor._stand_in())
        successor.weight_of = self.weight_of
        successor.gradient_of = self.gradient_of
        successor.anchor = self.anchor
        successor.window = self.window
        successor.name = self.name
        successor.register(self.number or None)
        self._disown()
        self._read = None
        self.mesh.registry.note_new(self)

    def pass_on_role_and_memory(self, successor: "ShardedStorage") -> None:
        """The successor also takes the slice of the flat buffer. This storage goes on with a copy of its values."""
        # As in torch, earlier views stay with this storage. They follow the weight again if it gets this one back.
        escaped = [buffer.untyped_storage() for buffer in self._escaped_buffers()]
        self._own_buffers = _weakly([each for each in escaped if each not in self._foreign_buffers])
        successor._foreign_buffers = _weakly([each for each in escaped if each not in successor._own_buffers])
        self.pass_on_role(successor)
        successor.local_shard = self.local_shard
        self.local_shard = self.local_shard.clone()

    def become(self, other: "ShardedStorage") -> None:
        """Take its contents and its number, so that this storage's views show those."""
        self._retire(server=None)
        vars(self).update(vars(other))
        other._read = None
        if self._read is not None:
            self.register(self._read.number)

    def become_rank_local(self, values: Tensor) -> None:
        """Hold all the `values`. The old local shard goes on serving the other ranks."""
        self._retire(server=self._stand_in())
        self._disown()
        self.local_shard = values
        self.spec = ShardSpec(0, self.spec.numel, self.spec.numel)
        self.is_rank_local = True

    def _disown(self) -> None:
        self.weight_of = None
        self.gradient_of = None
        self.window = None
        self.anchor = 0

    def _stand_in(self) -> "ShardedStorage":
        return ShardedStorage(self.local_shard, self.spec, self.mesh, self.device, self.name)

    def _retire(self, server: "ShardedStorage | None") -> None:
        """Give up the number. `server` answers the ranks that have not given it up yet."""
        read, mesh = self._read, self.mesh
        if read is None:
            return
        self._read = None
        # While stepping, all ranks drop the same tensors together.
        may_be_asked = mesh.shard_group.size > 1 and mesh.phases.current is not STEPPING and mesh.groups.are_open
        mesh.registry.retire(read, server._launch_read if server and may_be_asked else None)

    # Reads. `whole.py` builds on these.

    def note_read(self) -> None:
        if self.window:
            self.window.note_read(self.label)

    def finish_reduce(self) -> None:
        if owner := self.gradient_of:
            owner.finish_reduce()
            self.mesh.backend.share(self.local_shard)

    def all_gather(self) -> Tensor:
        """A new flat tensor with all the values."""
        mesh = self.mesh
        if self.weight_of:
            self.weight_of.note_use()
        if self.is_rank_local or mesh.shard_group.size == 1:
            return self.local_shard.to(self.device, copy=True)
        if not mesh.groups.are_open:
            raise RuntimeError(
                f"Cannot read {self.label}: its shards are on other ranks, and the process group was destroyed. Save "
                "the model, or call unshard(model) on all ranks, before destroy_process_group()."
            )
        mesh.threads.admit(self.label)
        if self._read is not None:
            values = mesh.schedule.launch(Request(self._read))
        else:  # Without a number it cannot be asked for, so all ranks must want it.
            mesh.schedule.sync(sync_points.UNNUMBERED_GATHER.of(self.label))
            with mesh.backend.on_engine_stream(), mesh.failures.committed:
                values = self._launch_read()
        mesh.backend.share(values)
        return values.to(self.device)

    def _launch_read(self, is_wanted: bool = True, variant: int = 0) -> Tensor:
        """The result is on the device of the collectives."""
        self.mesh.wait()  # A reduce may still be writing the local shard.
        return self.mesh.shard_group.all_gather_uneven(self.local_shard.to(self.mesh.device), self.spec)

    def differs_from(self, values: Tensor) -> Tensor:
        """Whether `values`, a copy of this weight's local shard, was overwritten. The answer stays on the device."""
        owner, mesh = self.weight_of, self.mesh
        assert owner is not None
        if self.local_shard.device == values.device or not owner.compute_dtypes:
            return differ(values, self.local_shard.to(values))
        # The shard is offloaded, and a plain copy to the GPU would block the host.
        with mesh.backend.on_engine_stream():
            uploaded = torch.empty_like(values)
            owner.note_upload(mesh.copier.upload([Transfer(uploaded, self.local_shard)]))
            mesh.copier.hold_back_stream()
        mesh.backend.share(uploaded)
        return differ(values, uploaded)

    def drop_pointer_copies(self) -> None:
        """Free the whole copies that were made for pointers, and refuse a write that went through one."""
        while self.pointer_copies:
            _, (copy, checksum_before) = self.pointer_copies.popitem()
            if self.weight_of:
                self.weight_of.kind_bytes.nbytes += copy.nbytes
            if checksum(copy) != checksum_before:
                raise Unsupported(
                    f"{self.label} was written through its pointer, which leads to a copy, so the write is lost. Make "
                    "it inside summon_full_params(module), or list the module in ignored_modules."
                )

    # Writes.

    def keep_for_backward(self, rebinding: bool) -> None:
        """Call this ahead of a write's sync point. Under DDP, a graph with a copy or a view would not see the write."""
        owner = self.weight_of
        saved = owner.saved() if owner else None
        if owner and saved and (rebinding or saved.is_copy):
            saved.values = self.all_gather()
            saved.is_rebound = rebinding
            owner.saved = lambda: None

    def before_write(self, in_call: bool = False) -> None:
        """Call this only after a sync point. A write that is allowed `in_call` must be followed by `after_write`."""
        if self.pointer_copies:
            self.drop_pointer_copies()
        if self.gradient_of:
            self.mesh.wait()
        if self.weight_of:
            self.weight_of.before_write(in_call)
            if self.weight_of.may_have_followers and self.mesh.phases.current is STEPPING and self.followers():
                self.mesh.writes.followers_due[self] = None  # One gather at the end serves all of the step's writes.

    def after_write(self) -> None:
        """Show a weight's new values to the calls that are running, and in its followers."""
        if not self.weight_of:
            return
        copies = self.weight_of.gathered_copies()
        if self.mesh.phases.current is not STEPPING and (followers := self.followers()):
            copies += followers
            self.mesh.writes.with_followers.add(self)
        for copy in copies:
            copy.copy_(self.all_gather())

    def followers(self) -> list[Tensor]:
        """Flattened. See [Note: followers]."""
        if not self.weight_of:
            return []
        assigned = self.weight_of.assigned()
        found = [] if assigned is None else [assigned]
        for buffer in self._escaped_buffers():
            if buffer.untyped_storage() not in self._foreign_buffers:
                found.append(buffer.narrow(0, self.spec.offset, self.spec.numel))
        return found

    def add_follower(self, assigned: Tensor) -> None:
        """After `p.data = assigned`. Only its memory is referred to, and weakly, since any view keeps that alive."""
        assert self.weight_of is not None
        memory = weakref.ref(assigned.untyped_storage())
        offset, numel, dtype = assigned.storage_offset(), assigned.numel(), assigned.dtype

        def flattened() -> Tensor | None:
            alive = memory()
            if alive is None:
                return None
            return torch.empty(0, dtype=dtype, device=alive.device).set_(alive, offset, [numel], [1])  # type: ignore[call-overload]

        self.weight_of.assigned = flattened
        self.mesh.writes.with_followers.add(self)

    def _escaped_buffers(self) -> list[Tensor]:
        return self.weight_of.escaped_buffers() if self.weight_of else []


def _weakly(items: list[torch.UntypedStorage]) -> Container[torch.UntypedStorage]:
    return weakref.WeakSet(items) if items else ()


def checksum(tensor: Tensor) -> int:
    values = tensor.detach().cpu().to_dense().contiguous()
    return zlib.crc32((ctypes.c_char * values.nbytes).from_address(values.data_ptr()))


def update_followers(writes: Writes) -> None:
    """After an optimizer's step or a load."""
    while writes.followers_due:
        storage, _ = writes.followers_due.popitem()
        storage.after_write()


def drop_pointers_to_gradients(writes: Writes) -> None:
    """A backward is about to change the gradients, so the next pointer must lead to a new copy."""
    for reference in writes.with_pointers:
        storage = reference()
        if storage and storage.gradient_of:
            storage.drop_pointer_copies()


def check_copies(mesh: Mesh, wait: bool = False) -> None:
    """Between steps: refuse any write to a whole copy of a weight, since it has not reached the weight."""
    writes = mesh.writes
    update_followers(writes)  # A load may have written the weights since the last step.
    while writes.with_pointers:
        if storage := writes.with_pointers.pop()():
            storage.drop_pointer_copies()
    for storage in list(writes.with_followers):
        followers = storage.followers()
        writes.with_followers.discard(storage)  # If a check raises, the write is not reported a second time.
        for follower in followers:
            message = (
                f"A tensor that shares the memory of {storage.label} under DDP, as its .data or as a view, has been "
                "written. A sharded weight is a copy, and would not change with it. Write to the weight itself."
            )
            mesh.checks.add(storage.differs_from(follower[storage.span]), refusal(message))
        if followers and storage.is_bound:
            writes.with_followers.add(storage)
    mesh.checks.poll(wait)
