"""Whether all ranks do the same to a sharded tensor. Only then may each work on its local shard alone.

Under DDP, `p.mul_(x)` with another `x` on each rank gives each rank its own `p`. On local shards it would give a mix
that no rank meant. So before such an operation the ranks compare what goes into it, at a sync point. If they agree,
each works on its local shard. If not, the tensor becomes rank-local, which gives DDP's numbers. A weight that is being
trained cannot, and that write is refused.

For example, `p.grad.mul_(0.5)` agrees and sends nothing but the round. `p.grad.mul_(rank)` makes `p.grad` whole on each
rank, and the next backward averages it again. `p.data.mul_(rank)` raises.
"""

import math
import zlib
from collections.abc import Callable, Iterable
from typing import Any

import torch
from torch import Tensor
from torch.distributed import ReduceOp

from ..comm import sync_points
from ..comm.mesh import Mesh
from ..comm.sync_points import SyncPoint
from ..compat.device import HOST
from ..errors import Unsupported, users_line
from ..guard.late_checks import refusal
from ..state import STEPPING
from .storage import ShardedStorage, checksum
from .whole import Lifetime, whole

Inputs = Iterable[Tensor | float]  # what decides a result and may differ between ranks
ONE_COPY = (
    "Under DDP each rank would keep its own, but sharded ranks share one copy. Broadcast or reduce the values first, "
    "seed random fills alike, or list the module in ignored_modules, which keeps a copy on each rank."
)
# One over the relative difference that counts in a fingerprint.
_PRECISE = 1e5  # in fp32 or wider
_ROUGH = 1e3  # in 16 bits
_CODES = 2**24  # An integer adds less than this, so that a sum of many still shows a difference of one.
_GOLDEN_RATIO = 1.618033988749895  # The fractional parts of its multiples lie far apart.
_ON_GPU = 2**61  # Stands for a fingerprint that the host does not know. It is above any real one.
_NAN = 1.2345e300  # Stands for NaN, which a collective's maximum may drop.
# Reading a value from the GPU makes the host wait. Once the ranks have agreed on an operation this many times, its
# values are compared on the GPU instead, and a difference raises when the news has reached the host.
_TRIALS = 2


def is_alike(action: object, storages: list[ShardedStorage], inputs: Inputs, writes: bool) -> bool:
    """Whether all ranks are about to do the same. It is a sync point, named by all that decides the result."""
    mesh, inputs = storages[0].mesh, list(inputs)
    if mesh.world_group.size == 1:
        return True
    if not mesh.groups.are_open:
        return False
    is_in_run = bool(mesh.threads.runs)  # After a run, nothing would read a late check.
    gpu_scalars = [value for value in inputs if is_in_run and _is_gpu_scalar(value)]
    kind = repr((action, [each.label for each in storages])) if gpu_scalars else ""
    compares_later = mesh.writes.agreements.get(kind, 0) >= _TRIALS
    if compares_later:
        inputs = [value for value in inputs if not _is_gpu_scalar(value)]
    code = code_of((action, operand_names(storages), [_exactly(value, mesh) for value in inputs], compares_later))
    point = _point_for(storages, writes).of(f"{storages[0].label} #{code:x}")
    agreed = mesh.schedule.try_sync(point) is not None
    if gpu_scalars:
        _count_agreement(mesh, kind, agreed)
    if agreed and compares_later:
        message = (
            f"At {users_line()}, the ranks combined {storages[0].label} with different scalars, where earlier steps "
            "used equal ones. Each rank holds only a shard of the result. "
            "Call .item() on the scalar, or reduce it first."
        )
        _compare_on_gpu(mesh, gpu_scalars, 0, refusal(message))
    return agreed


def operand_names(storages: list[ShardedStorage]) -> list[int | str]:
    """The same on all ranks that bring the same sharded tensors."""
    return [each.number or each.label for each in storages]


def _point_for(storages: list[ShardedStorage], writes: bool) -> SyncPoint:
    if writes:
        return sync_points.DERIVED_WRITE
    first_of_batch = storages[0].mesh.writes.first_number_of_batch
    is_lasting = any(not each.owner and each.number < first_of_batch for each in storages)
    return sync_points.LASTING_READ if is_lasting else sync_points.READ


def ranks_agree(mesh: Mesh, point: SyncPoint, total: Any, kind: str | None, message: str) -> bool:
    """The required sync point before a write. `total` is the fingerprint of that write, and of what goes into it.

    Writes of one `kind` come to be compared on the GPU, and a difference then raises later, with this `message`.
    """
    is_trusted = kind is not None and mesh.writes.agreements.get(kind, 0) >= _TRIALS
    spread = mesh.schedule.sync(point, _ON_GPU if is_trusted and _is_on_gpu(total) else rounded(total))
    if spread.least == _ON_GPU:
        _compare_on_gpu(mesh, [total], 1, refusal(f"At {users_line()}: {message}"))
        return True
    if spread.greatest == _ON_GPU:  # Only some ranks would compare on the GPU.
        spread = mesh.schedule.sync(point, rounded(total))
    agreed = spread.greatest - spread.least <= 1
    if kind is not None and (_is_on_gpu(total) or not agreed):
        _count_agreement(mesh, kind, agreed)
    return agreed


def _count_agreement(mesh: Mesh, kind: str, agreed: bool) -> None:
    """After one disagreement, this kind of operation is compared on the host for the rest of the run."""
    agreements = mesh.writes.agreements
    agreements[kind] = agreements.get(kind, 0) + 1 if agreed else -math.inf


def _compare_on_gpu(mesh: Mesh, scalars: list[Any], tolerance: float, if_different: Callable[[], object]) -> None:
    """Call this only after a sync point."""
    if mesh.world_group.size == 1:
        return
    with mesh.failures.committed:
        values = torch.stack([scalar.detach().double() for scalar in scalars]).nan_to_num(_NAN)
        extremes = torch.stack([values, -values])
        mesh.world_group.all_reduce(extremes, ReduceOp.MAX)
    greatest, minus_least = extremes.unbind()
    mesh.checks.add((greatest + minus_least > tolerance).any(), if_different)


def _is_gpu_scalar(value: Any) -> bool:
    return _is_on_gpu(value) and not value.ndim and not value.is_complex()


def _is_on_gpu(value: Any) -> bool:
    return isinstance(value, Tensor) and value.device != HOST and not value.is_meta


# Writes.


def before_writes(
    targets: list[ShardedStorage],
    inputs: Inputs,
    action: object,
    sources: list[ShardedStorage],
    rebinding: bool = False,
) -> None:
    """Agree on a write. Where ranks differ, the targets become rank-local, or else the write is refused."""
    targets = [each for each in targets if not each.is_rank_local]
    if not targets:
        return
    mesh = targets[0].mesh
    if mesh.phases.current is STEPPING:  # The ranks compare once, when the step ends.
        mesh.writes.checksum += sum(zlib.crc32(each.label.encode()) for each in targets)
    else:
        for each in targets:
            each.keep_for_backward(rebinding)
        if any(each.is_bound for each in targets):
            code = code_of((action, operand_names(targets + sources)))
            _agree_on_bound(targets, fingerprint([*inputs, code]), action)
        elif not is_alike(action, targets + sources, inputs, writes=True):
            for each in targets:
                whole(each, Lifetime.FOREVER)
    for each in targets:
        each.before_write(in_call=True)


def _agree_on_bound(targets: list[ShardedStorage], total: Any, action: object) -> None:
    """If the ranks differ, a gradient becomes this rank's own, as under DDP. So does a weight that nothing trains."""
    bound = [each for each in targets if each.is_bound]
    mesh, label = bound[0].mesh, bound[0].label
    point = sync_points.WRITE.of(label)
    message = f"The ranks write different values to {label}. {ONE_COPY}"
    # A weight that may differ must become rank-local before the write, so its comparison cannot wait.
    may_differ = any(each.weight_of and each.weight_of.may_differ for each in bound)
    if ranks_agree(mesh, point, total, None if may_differ else f"{point.name} {action}", message):
        return
    for each in bound:
        if each.window and each.window.shows_average:
            raise each.window.refusal(f"The ranks write different values to {each.label}")
        if each.weight_of and (not each.weight_of.may_differ or each.weight_of.is_in_call):
            raise Unsupported(message)
    for each in targets:
        whole(each, Lifetime.FOREVER, device=each.device)


def refuse_write_in_recompute(target: ShardedStorage) -> None:
    if target.mesh.writes.is_recomputing and target.weight_of:
        raise Unsupported(
            f"A checkpointed module writes {target.label} in its forward, so its recompute would write it again. If it "
            "is not trained, make it a buffer. Otherwise leave that module out of activation_checkpointing_policy."
        )


def refuse_write_in_window(target: ShardedStorage, keeps_average: bool, has_input: bool) -> None:
    """Refuse a write whose result under DDP would depend on this rank's own gradient, where only an average is left.

    Args:
        target: What is written.
        keeps_average: Whether the write does to an average what it would do to each of its terms, as scaling does.
        has_input: Whether other tensors go into the write.
    """
    if target.owner and not target.is_bound:
        return
    window = target.window
    if window and window.shows_average and (window.was_read or not keeps_average):
        raise window.refusal(f"The program changes {target.label}")
    owner = target.weight_of
    if owner and owner.was_trainable and has_input and owner.window.was_read and owner.window.shows_average:
        remedy = (
            "If all ranks are to make the same change, give FSDPExtStrategy accumulation='local'. If each makes its "
            "own, as SAM does, use sharding_strategy='NO_SHARD', or let that backward average its gradients."
        )
        raise owner.window.refusal(f"The program changes {target.label} after it has read its gradient", remedy)


# Fingerprints.


def fingerprint(inputs: Inputs) -> Any:
    """A number that rounding errors change by under one, and other values by more. It stays on their device.

    Each input counts with a weight that depends on its position. In a plain sum, the bounds of `clamp_(-c, c)` would
    cancel out, and so would two values that have changed places.
    """
    total: Any = 0.0
    for position, value in enumerate(inputs):
        weight = _weight_of(position)
        if isinstance(value, int):
            total += code_of((position, value)) % _CODES
        elif not isinstance(value, Tensor):
            total += weight * _PRECISE * _logarithm(value)
        elif not value.is_meta:
            total = total + weight * _tensor_fingerprint(value)
    return total


def combined(fingerprints: Iterable[Any]) -> Any:
    """One fingerprint for those of a sequence of operations."""
    return sum(_weight_of(position) * total for position, total in enumerate(fingerprints))


def code_of(description: object) -> int:
    """An input for `fingerprint` that stands for what must be exactly equal, such as an operator and its operands."""
    return zlib.crc32(repr(description).encode())


def _weight_of(position: int) -> float:
    """Between a half and one."""
    return 1 - (position * _GOLDEN_RATIO % 1) / 2


def _logarithm(value: float) -> float:
    """asinh is a logarithm that also takes zero and signs. An infinite term would hide all the others in a sum."""
    return math.asinh(1e4 * value) if math.isfinite(1e4 * value) else code_of(value) % 1000


def _tensor_fingerprint(tensor: Tensor) -> Tensor:
    values = (torch.view_as_real(tensor) if tensor.is_complex() else tensor).detach().float().flatten()
    norm = values.norm().double()
    size = torch.asinh(1e4 * norm)
    direction = _along_a_wave(values) / norm
    scale = _ROUGH if tensor.is_floating_point() and tensor.itemsize < 4 else _PRECISE
    return (scale * (size + direction)).nan_to_num(0, 0, 0)


def _along_a_wave(values: Tensor) -> Tensor:
    """A sum in which each position has a weight of its own, so that the same values in another order differ."""
    if len(values) == 1:
        return values[0]
    weights = torch.arange(len(values), dtype=values.dtype, device=values.device).cos_()
    return weights.mul_(values).sum()


def rounded(total: Any) -> int:
    """A fingerprint as an integer for a round. This reads it from the GPU."""
    value = float(total)
    return int(value) if math.isfinite(value) else 0


def _exactly(value: Tensor | float, mesh: Mesh) -> Any:
    if not isinstance(value, Tensor) or value.is_meta:
        return value
    return checksum(value) if value.ndim else mesh.checks.scalar_on_host(value).item()
