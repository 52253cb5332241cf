"""Whether all ranks do the same to a sharded tensor. Only then may each work on its piece alone."""

import math
import zlib
from collections.abc import Callable, Iterable
from typing import Any

import torch
from torch import Tensor
from torch.distributed import ReduceOp

from ..comm.mesh import Mesh
from ..compat.device import HOST
from ..errors import Unsupported, users_line
from ..guard.late_checks import refusal
from ..state import STEPPING
from .storage import ShardedStorage, checksum

Inputs = Iterable[Tensor | float]  # what decides a result and may differ between ranks
ONE_COPY = (
    "Under DDP each rank would keep its own, but sharded ranks share one copy. Broadcast or reduce the values first, "
    "seed random fills alike, or list the module in ignored_modules, which keeps a copy on each rank."
)
_PRECISE, _ROUGH = 1e5, 1e3  # one over the relative difference that counts: in fp32 or wider, and in 16 bits
_ON_GPU = 2**61  # stands for a fingerprint that the host does not know. It is above any real one
_TRIALS = 2  # times that the host reads an operation's inputs from the GPU to compare them
_NAN = 1.2345e300  # stands for NaN, which a collective's maximum may drop


def is_alike(action: object, storages: list[ShardedStorage], inputs: Inputs, writes: bool) -> bool:
    """An optional rendezvous, whose name holds all that decides the operation's result.

    Once all ranks have given an operation equal scalars on their GPUs a few times in a run, the scalars are compared
    there, so that the host does not wait.
    """
    mesh, inputs = storages[0].mesh, list(inputs)
    if mesh.world_group.size == 1 or not mesh.groups.are_open:
        return mesh.world_group.size == 1
    is_running = bool(mesh.schedule.threads.runs)  # after a run, nothing would read a late check
    on_gpu = [value for value in inputs if is_running and _is_gpu_scalar(value)]
    kind = repr((action, [each.label for each in storages])) if on_gpu else ""
    compares_later = mesh.writes.agreements.get(kind, 0) >= _TRIALS
    if compares_later:
        inputs = [value for value in inputs if not _is_gpu_scalar(value)]
    operands = [each.request or each.label for each in storages]
    described = repr((action, operands, [_exactly(value, mesh) for value in inputs], compares_later))
    name = f"an operation on {storages[0].label} #{zlib.crc32(described.encode()):x}"
    # A rank that also logs something must not shake the others off a running average that all of them keep.
    lasting = any(not each.owner and (each.request or 0) < mesh.writes.watermark for each in storages)
    agreed = mesh.schedule.try_rendezvous(name, patience=3 if writes else 1 + lasting)
    if on_gpu:
        mesh.writes.agreements[kind] = mesh.writes.agreements.get(kind, 0) + 1 if agreed else -math.inf
    if agreed and compares_later:
        message = (
            f"At {users_line()}, the ranks combined {storages[0].label} with different scalars, where earlier steps "
            "used equal ones. Each rank holds only a piece of the result. "
            "Call .item() on the scalar, or reduce it first."
        )
        _compare_on_gpu(mesh, on_gpu, 0, refusal(message))
    return agreed


def ranks_agree(mesh: Mesh, name: str, total: Any, kind: str | None, message: str) -> bool:
    """The rendezvous before a write. `total` is the fingerprint of what goes into that write.

    Once the ranks have agreed on writes of this `kind` a few times, a fingerprint on the GPU is compared there, so that
    the host does not wait. If they differ after all, the error with this message comes later.
    """
    agreements = mesh.writes.agreements
    compares_later = kind is not None and _is_on_gpu(total) and agreements.get(kind, 0) >= _TRIALS
    spread = mesh.writes.before_one(name, _ON_GPU if compares_later else rounded(total))
    if spread.least == _ON_GPU:
        _compare_on_gpu(mesh, [total], 1, refusal(f"At {users_line()}: {message}"))
        return True
    if spread.greatest == _ON_GPU:  # only on some ranks
        spread = mesh.writes.before_one(name, rounded(total))
    agreed = spread.greatest - spread.least <= 1
    if kind is not None and (_is_on_gpu(total) or not agreed):
        agreements[kind] = agreements.get(kind, 0) + 1 if agreed else -math.inf
    return agreed


def _compare_on_gpu(mesh: Mesh, scalars: list[Any], tolerance: float, if_different: Callable[[], object]) -> None:
    """Only after a rendezvous."""
    if mesh.world_group.size == 1:
        return
    with mesh.schedule.committed:
        values = torch.stack([scalar.detach().double() for scalar in scalars]).nan_to_num(_NAN)
        extremes = torch.stack([values, -values])
        mesh.world_group.all_reduce(extremes, ReduceOp.MAX)
    greatest, minus_least = extremes.unbind()
    mesh.checks.add((greatest + minus_least > tolerance).any(), if_different)


def _is_gpu_scalar(value: Any) -> bool:
    return _is_on_gpu(value) and not value.ndim and not value.is_complex()


def _is_on_gpu(value: Any) -> bool:
    return isinstance(value, Tensor) and value.device != HOST and not value.is_meta


def before_writes(
    targets: list[ShardedStorage],
    inputs: Inputs,
    action: object,
    sources: list[ShardedStorage],
    rebinding: bool = False,
) -> None:
    """Agree on a write. Where ranks differ, a target that training does not rest on becomes this rank's own."""
    targets = [each for each in targets if not each.is_rank_local]
    if not targets:
        return
    mesh, bound = targets[0].mesh, [each for each in targets if each.is_bound]
    if mesh.phases.current is STEPPING:
        mesh.writes.checksum += sum(zlib.crc32(each.label.encode()) for each in targets)
    else:
        for each in targets:
            each.keep_for_backward(rebinding)
        if bound:
            _agree_on_bound(bound, targets, fingerprint(inputs), action)
        elif not is_alike(action, targets + sources, inputs, writes=True):
            for each in targets:
                each.make_rank_local()
    for each in targets:
        each.before_write(in_call=True)


def _agree_on_bound(bound: list[ShardedStorage], targets: list[ShardedStorage], total: Any, action: object) -> None:
    """If the ranks differ, a gradient becomes this rank's own, as under DDP. So does a weight that nothing trains."""
    mesh, label = bound[0].mesh, bound[0].label
    owners = [each.owner for each in bound if each.owner]
    name, message = f"a write to {label}", f"The ranks write different values to {label}. {ONE_COPY}"
    is_evaluated = any(owner.may_differ for owner in owners)
    if ranks_agree(mesh, name, total, None if is_evaluated else f"{name} {action}", message):
        return
    for owner in owners:
        if owner.sync and owner.sync.is_early:
            raise owner.sync.refusal(f"The ranks write different values to {owner.label}")
        if not owner.sync and (not owner.may_differ or any(unit.running for unit, _ in owner.copies)):
            raise Unsupported(message)
    for each in targets:
        each.make_rank_local(each.device)


def refuse_write_in_recompute(target: ShardedStorage) -> None:
    if target.mesh.writes.is_recomputing and target.is_weight:
        raise Unsupported(
            f"A checkpointed module writes {target.label} in its forward, so its recompute would write it again. If it "
            "is not trained, make it a buffer. Otherwise leave that module out of activation_checkpointing_policy."
        )


def refuse_write_in_window(target: ShardedStorage, keeps_average: bool, has_input: bool) -> None:
    """Refuse a write whose result under DDP would depend on this rank's own gradient, where only an average is left."""
    if target.owner and not target.is_bound:
        return
    sync = target.sync
    of_gradient = target.owner and target.owner.of_gradient
    if sync and sync.is_early and (sync.was_read or not keeps_average):
        raise sync.refusal(f"The program changes {target.label}")
    if of_gradient and of_gradient.was_read and of_gradient.is_early and has_input:
        remedy = (
            "If all ranks are to make the same change, give FSDPExtStrategy accumulation='local'. If each makes its "
            "own, as SAM does, use sharding_strategy='NO_SHARD', or let that backward average its gradients."
        )
        raise of_gradient.refusal(f"The program changes {target.label} after it has read its gradient", remedy)


def fingerprint(inputs: Inputs) -> Any:
    """A number that rounding errors change by under one, and other values by more. It stays on their device."""
    total: Any = 0.0
    for value in inputs:
        if not isinstance(value, Tensor):
            is_exact = isinstance(value, int)
            total += zlib.crc32(repr(value).encode()) if is_exact else _PRECISE * math.asinh(1e4 * value)
        elif not value.is_meta:
            values = (torch.view_as_real(value) if value.is_complex() else value).detach().float().flatten()
            norm = values.norm().double()
            summary = torch.asinh(1e4 * norm) + _along_a_wave(values) / norm
            scale = _ROUGH if value.is_floating_point() and value.itemsize < 4 else _PRECISE
            total = total + (scale * summary).nan_to_num(0, 0, 0)
    return total


def _along_a_wave(values: Tensor) -> Tensor:
    """A sum in which each position has a weight of its own, so that the same values in another order differ."""
    if len(values) == 1:
        return values[0]
    weights = torch.arange(len(values), dtype=values.dtype, device=values.device).cos_()
    return weights.mul_(values).sum()


def rounded(total: Any) -> int:
    return int(total) if math.isfinite(total := float(total)) else 0


def _exactly(value: Tensor | float, mesh: Mesh) -> Any:
    if not isinstance(value, Tensor) or value.is_meta:
        return value
    return checksum(value) if value.ndim else mesh.checks.scalar_on_host(value).item()
