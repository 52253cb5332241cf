"""Whether all ranks do the same to a sharded tensor. Only then may each work on its piece alone."""

import itertools
import math
import zlib
from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor

from ..alerts import warn
from ..state import STEPPING
from .storage import ShardedStorage, checksum

Inputs = Iterable[Tensor | float]  # what decides a result and may differ between ranks
_COMPARED = 6  # inputs of a write that the ranks compare; a list operator has thousands


def _described(action: object, storages: list[ShardedStorage], inputs: Inputs) -> str:
    """All that decides an operation's result."""
    operands = [each.request or each.label for each in storages]
    return repr((action, operands, [_exactly(value) for value in inputs]))


def is_alike(action: object, storages: list[ShardedStorage], inputs: Inputs, writes: bool) -> bool:
    """An optional rendezvous."""
    mesh = storages[0].mesh
    if mesh.everyone.size == 1 or not mesh.groups.are_open:
        return mesh.everyone.size == 1
    # A rank that also logs something must not shake the others off a running average that all of them keep.
    lasting = any(not each.origin and (each.request or 0) < mesh.writes.watermark for each in storages)
    name = f"an operation on {storages[0].label} #{zlib.crc32(_described(action, storages, inputs).encode()):x}"
    return mesh.schedule.try_rendezvous(name, patience=3 if writes else 1 + lasting)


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
            spread = mesh.writes.before_one(f"a write to {bound[0].label}", rounded(fingerprint(inputs)))
            if spread.greatest - spread.least > 1:
                warn_of_mixing(f"to {bound[0].label}, which is sharded")
        elif not is_alike(action, targets + sources, inputs, writes=True):
            for each in targets:
                each.make_local()
    for each in targets:
        each.before_write(in_call=True)


def warn_of_mixing(where: str) -> None:
    warn(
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


def _exactly(value: Tensor | float) -> Any:
    if not isinstance(value, Tensor) or value.is_meta:
        return value
    return checksum(value) if value.ndim else value.item()
