"""Whether all ranks do the same to a sharded tensor. Only then may each work on its piece alone."""

import itertools
import math
import zlib
from collections.abc import Callable, Iterable
from typing import Any

import torch
from torch import Tensor
from torch.distributed import ReduceOp

from ..alerts import users_line, warning_from_here
from ..comm.late_checks import refusal
from ..comm.mesh import Mesh
from ..device import HOST
from ..state import STEPPING
from .storage import ShardedStorage, checksum

Inputs = Iterable[Tensor | float]  # what decides a result and may differ between ranks
_COMPARED = 6  # inputs of a write that the ranks compare; a list operator has thousands
_ON_GPU = 2**61  # stands for a fingerprint that the host does not know. It is above any real one
_TRIALS = 2  # times that the host reads the scalars with which an operation scales gradients
_NAN = 1.2345e300  # stands for NaN, which a collective's maximum may drop


def is_alike(
    action: object, storages: list[ShardedStorage], inputs: Inputs, writes: bool, scales: bool = False
) -> bool:
    """An optional rendezvous, whose name holds all that decides the operation's result.

    `scales` says that the operation multiplies or divides gradients. Once all ranks have done that by equal scalars on
    their GPUs a few times, the scalars are compared there, so that the host does not wait.
    """
    mesh, inputs = storages[0].mesh, list(inputs)
    if mesh.everyone.size == 1 or not mesh.groups.are_open:
        return mesh.everyone.size == 1
    on_gpu = [value for value in inputs if scales and _is_on_gpu(value)]
    kind = repr((action, [each.label for each in storages])) if on_gpu else ""
    compares_later = mesh.writes.agreements.get(kind, 0) >= _TRIALS
    if compares_later:
        inputs = [value for value in inputs if not _is_on_gpu(value)]
    operands = [each.request or each.label for each in storages]
    described = repr((action, operands, [_exactly(value, mesh) for value in inputs], compares_later))
    name = f"an operation on {storages[0].label} #{zlib.crc32(described.encode()):x}"
    # A rank that also logs something must not shake the others off a running average that all of them keep.
    lasting = any(not each.origin and (each.request or 0) < mesh.writes.watermark for each in storages)
    agreed = mesh.schedule.try_rendezvous(name, patience=3 if writes else 1 + lasting)
    if on_gpu:
        mesh.writes.agreements[kind] = mesh.writes.agreements.get(kind, 0) + 1 if agreed else -math.inf
    if agreed and compares_later:
        message = (
            f"At {users_line()}, the ranks scaled {storages[0].label} by different scalars, where earlier steps used "
            "equal ones. Each rank holds only a piece of the result. Call .item() on the scalar, or reduce it first."
        )
        _compare_on_gpu(mesh, on_gpu, 0, refusal(message))
    return agreed


def warn_if_ranks_differ(mesh: Mesh, name: str, total: Any, where: str) -> None:
    """The rendezvous before a write. `total` is the fingerprint of what goes into that write."""
    spread = mesh.writes.before_one(name, _ON_GPU if _is_on_gpu(total) else rounded(total))
    if spread.least == _ON_GPU:
        _compare_on_gpu(mesh, [total], 1, _mixing_warning(where))
        return
    if spread.greatest == _ON_GPU:  # only on some ranks
        spread = mesh.writes.before_one(name, rounded(total))
    if spread.greatest - spread.least > 1:
        _mixing_warning(where)()


def _compare_on_gpu(mesh: Mesh, scalars: list[Any], tolerance: float, if_different: Callable[[], object]) -> None:
    """Only after a rendezvous."""
    if mesh.everyone.size == 1:
        return
    with mesh.schedule.committed:
        values = torch.stack([scalar.detach().double() for scalar in scalars]).nan_to_num(_NAN)
        extremes = torch.stack([values, -values])
        mesh.everyone.all_reduce(extremes, ReduceOp.MAX)
    greatest, minus_least = extremes.unbind()
    mesh.checks.add((greatest + minus_least > tolerance).any(), if_different)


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
    targets = [each for each in targets if not each.is_local]
    if not targets:
        return
    mesh, bound = targets[0].mesh, [each for each in targets if each.is_bound]
    if mesh.phases.current is STEPPING:
        mesh.writes.checksum += sum(zlib.crc32(each.label.encode()) for each in targets)
    else:
        for each in targets:
            each.keep_for_backward(rebinding)
        if bound:
            label = bound[0].label
            warn_if_ranks_differ(mesh, f"a write to {label}", fingerprint(inputs), f"to {label}, which is sharded")
        elif not is_alike(action, targets + sources, inputs, writes=True):
            for each in targets:
                each.make_local()
    for each in targets:
        each.before_write(in_call=True)


def _mixing_warning(where: str) -> Callable[[], None]:
    return warning_from_here(
        f"The ranks wrote different values {where}. Under DDP each would keep its own, but here each keeps only its "
        "piece of them. Broadcast or reduce the values first, seed random fills alike, or list the module in "
        "ignored_modules."
    )


def fingerprint(inputs: Inputs, limit: int | None = _COMPARED) -> Any:
    """A number that rounding errors change by under one, and other values by more. It stays on their device."""
    total: Any = 0.0
    for value in itertools.islice(inputs, limit):
        if not isinstance(value, Tensor):
            total += zlib.crc32(repr(value).encode()) if isinstance(value, int) else 1e3 * math.asinh(1e4 * value)
        elif not value.is_meta:
            values = (torch.view_as_real(value) if value.is_complex() else value).detach().float()
            norm = values.norm()
            total = total + (1e3 * (values.sum() / norm + torch.asinh(1e4 * norm))).nan_to_num(0, 0, 0).double()
    return total


def rounded(total: Any) -> int:
    return int(total) if math.isfinite(total := float(total)) else 0


def _exactly(value: Tensor | float, mesh: Mesh) -> Any:
    if not isinstance(value, Tensor) or value.is_meta:
        return value
    return checksum(value) if value.ndim else mesh.checks.scalar_on_host(value).item()
