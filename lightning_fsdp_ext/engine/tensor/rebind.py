"""`tensor.data = value`, for a sharded tensor.

In torch this points the tensor at the memory of `value`, and earlier views keep the old values. Here a weight cannot
leave its flat buffer during a run, since its unit gathers from there. So the tensor gets a new storage, the new storage
takes over the slice of the flat buffer, `value` is copied into it, and the old storage goes on with a copy.

For example, an EMA callback runs `old = p.data; p.data = average; ...; p.data = old`. `old` keeps the trained values
in between, and the flat buffer holds the average. A `value` of another dtype or device cannot go into the flat buffer.
The model is then stale, and is sharded again before its next training step.
"""

import weakref
from typing import Any

import torch
from torch import Tensor, nn

from ..comm import sync_points
from ..compat.device import HOST
from ..compat.torch_private import set_data
from ..errors import Unsupported, users_line
from ..state import STEPPING
from .agreement import before_writes, fingerprint, is_alike, refuse_write_in_recompute, refuse_write_in_window
from .contents import as_plain, sharing_memory_with, swap_contents
from .local_shards import StorageView, full_tensor, has_local_shard, is_sharded_like, shard_like, view_of, wrap
from .owner import Owner, Tie, write_refused
from .storage import ShardedStorage


def rebind(tensor: StorageView, value: Tensor) -> None:
    with tensor._storage.mesh.failures.committed:  # The other ranks may be doing the same to their local shards.
        _Assignment(tensor, value).run()


class _Assignment:
    def __init__(self, tensor: StorageView, value: Tensor) -> None:
        self.tensor = tensor
        self.value = value
        self.old = tensor._storage
        self.mesh = self.old.mesh
        self.source: ShardedStorage | None = value._storage if has_local_shard(value) else None  # type: ignore[attr-defined]
        self.is_anchor = self.old.anchor == id(tensor)  # The tensor is a weight or a gradient itself, and no view.
        self.is_stepping = self.mesh.phases.current is STEPPING
        self.fits = value.shape == tensor.shape and bool(tensor._dense)
        self.is_converted = value.dtype != tensor.dtype or value.device != tensor.device
        # As by `module.to(memory_format=torch.channels_last)`. To keep that order, the model is sharded again.
        becomes_strided = value.ndim > 3 and tensor.is_contiguous() and not value.is_contiguous()
        self.is_reordered = becomes_strided and not self.mesh.phases.computing

    def run(self) -> None:
        if self.fits and self.source is self.old and self.value.stride() == self.tensor.stride():
            return
        if self.is_anchor and self.old.is_bound:
            self._assign_during_run()
        elif self.fits and self._can_stay_sharded():
            self._replace_storage(has_synced=not self.is_stepping)
        else:
            self._make_plain()

    def _assign_during_run(self) -> None:
        old, source = self.old, self.source
        self._refuse_what_ddp_would_do_otherwise()
        inputs = self._inputs()
        if self.is_stepping and self.mesh.writes.inputs is not None:
            self.mesh.writes.inputs.append(fingerprint(inputs))
        is_alone = source is None and self._is_moved_alone()
        if not is_alone:
            before_writes([old], inputs, "data", [source] if source else [], rebinding=True)
        if old.is_rank_local:  # The ranks gave it different values.
            rebind(self.tensor, self.value)
            return
        if source and source.weight_of and old.weight_of:
            tie = Tie(old.weight_of, source.weight_of, _tie_message(old.weight_of, source.weight_of))
            tie.first.tie = tie
            tie.second.tie = tie
        self._replace_storage(has_synced=not (self.is_stepping or is_alone))

    def _refuse_what_ddp_would_do_otherwise(self) -> None:
        old, owner = self.old, self.old.weight_of
        if not self.fits:
            raise Unsupported(f"Cannot give {old.label} another shape during training. Call unshard(model) first.")
        if (self.is_converted or self.is_reordered) and owner and owner.is_in_call:
            raise write_refused(old.label)
        if not self.is_stepping:
            refuse_write_in_window(old, keeps_average=True, has_input=True)
        refuse_write_in_recompute(old)
        if owner is None:
            return
        # `a.data = b.data` ties two weights under DDP, where sharded ones are copied. That does no harm until one of
        # them is written, which swapping averaged weights in for an evaluation never does. An update writes both.
        if owner.tie:
            owner.tie.end()
        other = self.source.weight_of if self.source else None
        if other and other.was_trainable and owner.was_trainable:
            raise Unsupported(_tie_message(owner, other))

    def _inputs(self) -> list[Tensor]:
        """The values that may differ from rank to rank."""
        return [] if self.source else [full_tensor(self.value)]

    def _is_moved_alone(self) -> bool:
        """Whether only some ranks assign values that the tensor has already, as in `module.cpu()` on rank zero."""
        if self.is_stepping or self.value.dtype != self.tensor.dtype:
            return False
        if self.mesh.schedule.try_sync(sync_points.SETTING_DATA.of(self.old.label)):
            return False
        return torch.equal(full_tensor(self.tensor).cpu(), self.value.cpu())

    def _can_stay_sharded(self) -> bool:
        """For a tensor that training does not rest on. If it says yes for a weight, the write has been agreed."""
        old, source = self.old, self.source
        if old.is_rank_local:
            return False
        if not self.is_anchor:
            return self.is_stepping or (source is not None and is_sharded_like(self.value, self.tensor))
        if source and source.owner:  # It is a tie, which only plain tensors can keep.
            return False
        inputs = self._inputs()
        if not self.is_stepping:
            old.keep_for_backward(rebinding=True)
            storages = [old, source] if source else [old]
            if not is_alike(("data", self.value.dtype), storages, inputs, writes=True):
                return False
        old.before_write()
        return True

    def _make_plain(self) -> None:
        tensor = self.tensor
        plain = as_plain(tensor, sharing_memory_with(self.value, self.value.device))
        if tensor.is_leaf and tensor.grad is not None and plain.shape == tensor.shape:
            plain.grad = full_tensor(tensor.grad).to(plain)
        swap_contents(tensor, plain)

    def _replace_storage(self, has_synced: bool) -> None:
        tensor, old = self.tensor, self.old
        takes_new_order = self.is_reordered and self.source is None
        like = torch.empty_like(self.value, device="meta") if takes_new_order else tensor
        leaves_flat_buffer = self.is_converted or takes_new_order
        new = self._new_storage(like)
        if self.is_anchor:
            values = new.local_shard
            old.pass_on_role_and_memory(new)
            new.local_shard = values if leaves_flat_buffer else new.local_shard.copy_(values)
        tensor._storage = new
        if leaves_flat_buffer:
            converted = wrap(tensor._kind, new, like)
            set_data(tensor, converted)
            tensor._dense = converted._dense
        if self.is_anchor:
            self._tell_owner(new, leaves_flat_buffer)
            if has_synced:  # All ranks are here, so the old values can get their number at once.
                old.register()
            new.after_write()
            is_plain = type(self.value) in (Tensor, nn.Parameter)
            if new.weight_of and is_plain and self.value.stride() == tensor.stride():
                new.add_follower(self.value)

    def _new_storage(self, like: Tensor) -> ShardedStorage:
        """The storage of `value` itself if the tensor can share it, as in torch. Otherwise a copy."""
        tensor, value, source = self.tensor, self.value, self.source
        if source and is_sharded_like(value, tensor) and not (self.is_anchor and source.owner):
            same_devices = value.device == tensor.device and source.local_shard.device == self.old.local_shard.device
            if same_devices:
                return source
        return shard_like(value, wrap(tensor._kind, self.old, like), value.device)._storage

    def _tell_owner(self, new: ShardedStorage, leaves_flat_buffer: bool) -> None:
        assert new.owner is not None
        if leaves_flat_buffer:
            new.owner.lifecycle.invalidate()
        if new.weight_of:
            new.weight_of.assigned = lambda: None
            if leaves_flat_buffer and new.is_bound:
                new.weight_of.note_conversion(self.tensor)


def _tie_message(target: Owner, source: Owner) -> str:
    return (
        f"At {users_line()}, {target.name} is given the .data of {source.name}. Under DDP that ties them, but "
        "sharded weights would go apart. Tie them before the Trainer call or fabric.setup(), or use copy_() if a copy "
        "is meant."
    )


def move_to_host(tensor: Any) -> None:
    """`tensor.data = tensor.data.to("cpu")` for a sharded tensor, which all ranks do alike. It sends nothing."""
    if not isinstance(tensor, StorageView) or tensor.device == HOST:
        return
    old = tensor._storage
    new = old.derive(old.local_shard.to(HOST), HOST)
    if old.number and (old.owner is None or old.anchor == id(tensor)):
        old.pass_on_role(new)
    tensor._storage = new
    set_data(tensor, view_of(tensor, tensor))
    left_behind = weakref.ref(old)
    del old
    if viewed := left_behind():  # An earlier view keeps today's values, but must not keep all of the flat shard alive.
        viewed.local_shard = viewed.local_shard.clone()
