"""`tensor.data = value`, for a sharded tensor."""

import weakref
from typing import Any

import torch
from torch import Tensor, nn

from ..compat.device import HOST
from ..compat.torch_private import set_data
from ..core.unit import write_refused
from ..errors import Unsupported, users_line
from ..state import STEPPING
from .agreement import before_writes, fingerprint, is_alike, refuse_write_in_recompute, refuse_write_in_window
from .contents import as_plain, made_whole, swap_contents
from .local_shards import StorageView, full_tensor, has_local_shard, is_sharded_like, shard_like, view_of, wrap
from .owner import Owner, Tie
from .storage import ShardedStorage


def rebind(tensor: StorageView, value: Tensor) -> None:
    """As in torch, earlier aliases keep the old values."""
    with tensor._storage.mesh.schedule.committed:  # the other ranks may be doing the same to their pieces
        _rebind(tensor, value)


def _rebind(tensor: StorageView, value: Tensor) -> None:
    old, mesh = tensor._storage, tensor._storage.mesh
    source = value._storage if isinstance(value, StorageView) and has_local_shard(value) else None
    fits = value.shape == tensor.shape and tensor._dense
    if fits and source is old and value.stride() == tensor.stride():
        return
    owner = old.owner if old.owner and old.owner.anchor == id(tensor) else None
    converted = (value.dtype, value.device) != (tensor.dtype, tensor.device)
    # To keep channels_last, the model is cut anew.
    reordered = value.ndim > 3 and tensor.is_contiguous() and not value.is_contiguous() and not mesh.phases.computing
    together = mesh.phases.current is not STEPPING  # at a rendezvous
    if owner and old.is_bound:
        if not fits:
            raise Unsupported(f"Cannot give {old.label} another shape during training. Call unshard(model) first.")
        if (converted or reordered) and any(unit.running for unit, _ in owner.copies):
            raise write_refused(old.label)
        if together:
            refuse_write_in_window(old, keeps_average=True, has_input=True)
        refuse_write_in_recompute(old)
        _untie(owner, source)
        inputs = [] if source else [full_tensor(value)]
        if mesh.phases.current is STEPPING and mesh.writes.inputs is not None:
            mesh.writes.inputs.append(fingerprint(inputs))
        if not source and _is_moved_alone(tensor, value):
            together = False
        else:
            before_writes([old], inputs, "", [], rebinding=True)
        if old.is_rank_local:  # the ranks gave it different values
            rebind(tensor, value)
            return
        if source and source.owner and source.is_weight and old.is_weight:
            owner.tie = source.owner.tie = Tie(owner, source.owner, _tie_message(old, source))
    elif not (fits and _stays_sharded(tensor, value, source)):
        plain = as_plain(tensor, made_whole(value, value.device))
        if tensor.is_leaf and tensor.grad is not None and plain.shape == tensor.shape:
            plain.grad = full_tensor(tensor.grad).to(plain)
        swap_contents(tensor, plain)
        return
    like = torch.empty_like(value, device="meta") if reordered and not source else tensor
    adoptable = source and is_sharded_like(value, tensor) and source.local_shard.device == old.local_shard.device
    if source is None or not adoptable or (owner and source.owner) or value.device != tensor.device:
        source = shard_like(value, wrap(tensor._kind, old, like), value.device)._storage
    if owner:
        local_shard = source.local_shard
        old.hand_over(source)
        owner.given = lambda: None
        source.local_shard = local_shard if converted or like is not tensor else source.local_shard.copy_(local_shard)
    tensor._storage = source
    if converted or like is not tensor:
        set_data(tensor, new := wrap(tensor._kind, source, like))
        tensor._dense = new._dense
        if owner and (residency := owner.residency()):
            residency.stale = True
            if tensor.requires_grad and source.is_weight and source.is_bound and not owner.refusal:
                owner.refusal = tensor.register_post_accumulate_grad_hook(_refuse_converted)
    if owner:
        if together:
            old.register()
        source.after_write()
        if type(value) in (Tensor, nn.Parameter) and source.is_weight and value.stride() == tensor.stride():
            source.share_with(value)


def _untie(owner: Owner, source: ShardedStorage | None) -> None:
    """`a.data = b.data` ties two weights under DDP, where sharded ones are copied.

    That does no harm until one of them is written, and swapping averaged weights in for an evaluation never does so.
    """
    if owner.tie:
        owner.tie.end()
    if owner.of_gradient and source and source.owner and source.owner.of_gradient:  # the next step writes both
        raise Unsupported(_tie_message(owner, source))


def _tie_message(target: Owner | ShardedStorage, source: ShardedStorage) -> str:
    return (
        f"At {users_line()}, {target.label} is given the .data of {source.label}. Under DDP that ties them, but "
        "sharded weights would go apart. Tie them before the Trainer call or fabric.setup(), or use copy_() if a copy "
        "is meant."
    )


def move_to_host(tensor: Any) -> None:
    """`tensor.data = tensor.data.to("cpu")` for a sharded tensor, which all ranks do alike. It sends nothing."""
    if not isinstance(tensor, StorageView) or tensor.device == HOST:
        return
    old = tensor._storage
    new = old.beside(old.local_shard.to(HOST), HOST)
    if old.request is not None and (old.owner is None or old.owner.anchor == id(tensor)):
        old.pass_on_role(new)
    tensor._storage = new
    set_data(tensor, view_of(tensor, tensor))
    left_behind = weakref.ref(old)
    del old
    if aliased := left_behind():  # an earlier alias keeps today's values, and must not keep the whole shard alive
        aliased.local_shard = aliased.local_shard.clone()


def _stays_sharded(tensor: StorageView, value: Tensor, source: ShardedStorage | None) -> bool:
    """Whether `tensor.data = value` can keep to pieces, where training does not rest on `tensor`."""
    old = tensor._storage
    if old.is_rank_local:
        return False
    if not (old.owner and old.owner.anchor == id(tensor)):
        return old.mesh.phases.current is STEPPING or (source is not None and is_sharded_like(value, tensor))
    if source and source.owner:  # a tie
        return False
    inputs = [] if source else [full_tensor(value)]
    if not (stepping := old.mesh.phases.current is STEPPING):
        old.keep_for_backward(rebinding=True)
    if not (stepping or is_alike(("data", value.dtype), [old, *filter(None, [source])], inputs, writes=True)):
        return False
    old.before_write()
    return True


def _refuse_converted(param: Tensor) -> None:
    raise Unsupported(
        "A parameter changed its dtype or device after it was sharded, so its gradient cannot be averaged. Convert the "
        "model before the step, or call unshard(model) first."
    )


def _is_moved_alone(tensor: StorageView, value: Tensor) -> bool:
    """Whether only some ranks assign values that the tensor has already, as in `module.cpu()` on rank zero."""
    mesh, label = tensor._storage.mesh, tensor._storage.label
    together = mesh.phases.current is STEPPING or value.dtype != tensor.dtype
    if together or mesh.schedule.try_rendezvous(f"setting {label}"):
        return False
    return torch.equal(full_tensor(tensor).cpu(), value.cpu())
