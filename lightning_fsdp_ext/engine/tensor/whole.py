"""The one way to get all the values of a sharded tensor.

Callers differ only in the dtype that they want, and in how long the result must last. The shorter the lifetime, the
cheaper it can be. For example, a loss that reads `head.weight` asks for READ, and gets a slice of the buffer that the
head's unit has gathered anyway. A kernel that takes `weight.data_ptr()` in a callback asks for STEP, and gets a copy
that the storage keeps until the next batch, since a pointer keeps nothing alive.
"""

import enum
import weakref

import torch
from torch import Tensor

from ..compat.device import HOST, backend_of
from .storage import ShardedStorage, checksum


class Lifetime(enum.Enum):
    READ = enum.auto()  # For the operator at hand. It may be the engine's own memory, so it must not be written.
    COPY = enum.auto()  # A new tensor, which is the caller's.
    CALL = enum.auto()  # Like READ, and its memory lasts until the innermost call, step or backward ends.
    STEP = enum.auto()  # A copy that lasts until the next write or batch. A write to it is found, and refused.
    FOREVER = enum.auto()  # The storage itself becomes rank-local, and the result is its memory.


def whole(
    storage: ShardedStorage, lifetime: Lifetime, dtype: torch.dtype | None = None, device: torch.device | None = None
) -> Tensor:
    """All the values, flattened and outside autograd. A rank may call this alone, since the others serve it.

    Args:
        storage: What to read.
        lifetime: How long the result must last.
        dtype: For READ and COPY. The default is the storage's.
        device: For STEP and FOREVER. The other lifetimes give the device that the storage shows.
    """
    storage.finish_reduce()
    dtype = dtype or storage.local_shard.dtype
    if lifetime is Lifetime.READ:
        return _for_reading(storage, dtype).to(dtype)
    if lifetime is Lifetime.COPY:
        return storage.all_gather().to(dtype)
    if lifetime is Lifetime.CALL:
        return _for_call(storage)
    if lifetime is Lifetime.STEP:
        return _for_step(storage, device or storage.device)
    return _forever(storage, device)


def _for_reading(storage: ShardedStorage, dtype: torch.dtype) -> Tensor:
    if storage.is_rank_local and storage.local_shard.device == storage.device:
        return storage.local_shard
    # While the model computes, its unit is gathered already or soon will be. At other times that would be a waste.
    if storage.weight_of and storage.mesh.phases.computing:
        storage.mesh.threads.admit(storage.label)
        in_unit = storage.weight_of.gather(dtype)
        if in_unit is not None:
            return in_unit
    return storage.all_gather()


def _for_call(storage: ShardedStorage) -> Tensor:
    phases = storage.mesh.phases
    for values, source in phases.kept():
        if source is storage:
            return values
    values = whole(storage, Lifetime.READ)
    phases.keep((values, storage))
    return values


def _for_step(storage: ShardedStorage, device: torch.device) -> Tensor:
    """Where a GPU could not hold all such weights, the copy is in pinned host memory, which its kernels can address."""
    if device not in storage.pointer_copies:
        backend, owner = backend_of(device), storage.weight_of
        fits = not (backend.is_gpu and owner) or 2 * owner.kind_bytes.nbytes <= backend.free_bytes()  # type: ignore[union-attr]
        _reserve(storage, device if fits else HOST)
        values = storage.all_gather()
        values = values.to(device) if fits else backend.empty_on_host(values.numel(), values.dtype).copy_(values)
        storage.pointer_copies[device] = values, checksum(values)
        storage.mesh.writes.with_pointers.append(weakref.ref(storage))
    values, _ = storage.pointer_copies[device]
    return values


def _forever(storage: ShardedStorage, device: torch.device | None) -> Tensor:
    if storage.is_rank_local:
        storage.local_shard = storage.local_shard.to(device or storage.local_shard.device)
        return storage.local_shard
    storage.drop_pointer_copies()
    # A whole model may not fit on the GPU, so weights and gradients go to the host unless the caller says otherwise.
    device = device or (HOST if storage.owner else storage.local_shard.device)
    _reserve(storage, device)
    values = storage.all_gather().to(device)
    window = None
    if storage.gradient_of and storage.is_bound:
        if storage.gradient_of.window.averaged_early:
            window = storage.window  # The values are still an average where DDP has this rank's own.
        storage.gradient_of.disown_gradient()  # The next backward needs a sharded gradient with this one's number.
    storage.become_rank_local(values)
    storage.window = window
    return values


def _reserve(storage: ShardedStorage, device: torch.device) -> None:
    """Code that wants one weight whole usually wants all of its kind. So fail at the first if those do not fit."""
    own_bytes = storage.spec.numel * storage.local_shard.itemsize
    kind = storage.weight_of.kind_bytes if storage.weight_of else None
    needed = max(own_bytes, kind.nbytes) if kind else own_bytes
    if device == HOST and needed > (free := backend_of(HOST).free_bytes()):
        raise RuntimeError(
            f"This needs {storage.label} whole, and so the model, which would take {needed / 2**30:.1f} GiB of host "
            f"memory where {free / 2**30:.1f} GiB are free. Save a checkpoint with state_dict_type='sharded', and "
            "convert it with `python -m lightning_fsdp_ext export`."
        )
    if kind:
        kind.nbytes -= own_bytes
