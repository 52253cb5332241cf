"""What fills a rank's GPU, and which options would make room. The `plan` command and `OutOfMemoryError`s both say so.

The engine knows the bytes of its own tensors, and the allocator knows the total. What neither explains at the start of
a step is "the rest", and whatever comes on top during the step counts as activations. So the parts add up to the total.

For example, a step starts with 10 GiB in use, of which the model state is 9. It fails with 30 in use, 1 of them in
gathered units. Then the rest is 1 GiB, and the activations are 19.
"""

import shlex
import sys
import weakref
from collections.abc import Callable, Iterator
from contextlib import suppress
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.optim import Optimizer

from lightning_fsdp_ext.config.selection import repeated_blocks
from lightning_fsdp_ext.engine import (
    Health,
    ShardedModel,
    Unit,
    has_local_shard,
    is_out_of_memory,
    local_shard_of,
    running_models,
    torch_private,
)

from .report import size

_MEASURED_STEPS = 3  # By then libraries have made their workspaces, and callbacks their copies.
_HEADING = "fsdp_ext: when memory ran out,"


class Breakdown(NamedTuple):
    """Bytes on one device."""

    weights: int = 0
    gradients: int = 0
    optimizer_state: int = 0
    gathered_units: int = 0
    activations: int = 0
    rest: int = 0

    def filled_to(self, total: int, rest: int) -> "Breakdown":
        """With activations that bring the sum to `total`. If it is too high without them, the last parts give way."""
        parts = []
        for nbytes in (self.weights, self.optimizer_state, self.gradients, self.gathered_units, rest):
            parts.append(min(nbytes, total))
            total -= parts[-1]
        weights, optimizer_state, gradients, gathered_units, rest = parts
        return Breakdown(weights, gradients, optimizer_state, gathered_units, total, rest)

    def lines(self) -> list[str]:
        labels = "weights", "gradients", "optimizer state", "gathered units", "activations", "the rest"
        return [f"  {label:<16}{size(nbytes):>11}" for label, nbytes in zip(labels, self, strict=True)]


class Remedy(NamedTuple):
    """Arguments of the strategy that would lower the peak."""

    arguments: dict[str, Any]
    shrinks: tuple[str, ...]  # parts of the breakdown


def remedies(model: ShardedModel) -> Iterator[Remedy]:
    """Those that the model does not use yet. None of them changes a number beyond rounding."""
    settings = model.settings
    root = model.root()
    if settings.gather_budget not in (0, "auto"):
        yield Remedy({"gather_budget": 0}, ("gathered_units",))
    if settings.accumulate_locally:
        yield Remedy({"accumulation": "sharded"}, ("gradients",))
    if settings.replicate or model.mesh.replicate_group:
        arguments = {"sharding_strategy": "FULL_SHARD", "device_mesh": None}
        yield Remedy(arguments, ("weights", "gradients", "optimizer_state"))
    elif not settings.reshard_after_forward:
        yield Remedy({"sharding_strategy": "FULL_SHARD"}, ("gathered_units",))
    blocks = set(repeated_blocks(root)) if root is not None else set()
    if settings.trains and len(settings.checkpointed) < len(blocks):
        yield Remedy({"activation_checkpointing_policy": "as_needed"}, ("activations",))
    if settings.replicate:
        return
    if settings.forward_prefetch or settings.backward_prefetch:
        yield Remedy({"forward_prefetch": False, "backward_prefetch": None}, ("gathered_units",))
    if settings.trains and LEDGER.could_step_in_backward and not settings.step_in_backward:
        yield Remedy({"step_in_backward": True}, ("gradients",))
    if not settings.offload:
        yield Remedy({"cpu_offload": True}, ("weights", "gradients", "optimizer_state"))


def spelled(arguments: dict[str, Any]) -> str:
    return ", ".join(f"{key}={value!r}" for key, value in arguments.items())


class Ledger:
    """Counts the model state of all the models in this process."""

    def __init__(self) -> None:
        self.optimizers: weakref.WeakSet[Optimizer] = weakref.WeakSet()
        self.rest = 0  # the bytes that nothing explained as one of the first steps began
        self.peak_before = 0  # the allocator's peak at that moment
        self.could_step_in_backward = False  # whether the latest run would accept that option
        self.on_batch: Callable[[ShardedModel], None] | None = None  # for the `plan` command
        self._measured_step: weakref.WeakKeyDictionary[ShardedModel, int] = weakref.WeakKeyDictionary()

    def add_optimizer(self, optimizer: Optimizer, could_step_in_backward: bool) -> None:
        self.optimizers.add(optimizer)
        self.could_step_in_backward = could_step_in_backward

    def start_batch(self, model: ShardedModel) -> None:
        if self.on_batch:
            self.on_batch(model)
        backend = model.mesh.backend
        if model.steps >= _MEASURED_STEPS or not backend.counts_memory or self._measured_step.get(model) == model.steps:
            return
        self._measured_step[model] = model.steps
        # Under Fabric, another model's activations may be alive by now. So only the oldest model measures.
        if model in running_models()[:1]:
            usage = backend.usage()
            self.rest = max(0, usage.current - sum(self.model_state()))
            self.peak_before = usage.peak

    def model_state(self) -> Breakdown:
        """The parts that the engine can count, now. What is offloaded is left out."""
        models = running_models()
        if not models:
            return Breakdown()
        is_offloaded = any(model.settings.offload for model in models)
        state = [] if is_offloaded else self.optimizer_state()
        return Breakdown(
            weights=sum(map(_weight_bytes, models)),
            gradients=sum(map(_gradient_bytes, models)),
            optimizer_state=sum(
                local.nbytes for local in map(local_part, state) if local.device == models[0].mesh.device
            ),
            gathered_units=sum(unit.allocated_bytes for model in models for unit in model.runtime.units),
        )

    def optimizer_state(self) -> list[Tensor]:
        """Each tensor once, though an optimizer that wraps another shows the same state."""
        tables = [getattr(optimizer, "state", {}) for optimizer in self.optimizers]
        leaves = torch_private.tree_leaves([list(table.values()) for table in tables])
        return list({id(leaf): leaf for leaf in leaves if _is_dense(leaf)}.values())


LEDGER = Ledger()


@torch_private.never_compiled
def explain(error: BaseException) -> None:
    """Add the breakdown and the advice to an out-of-memory error, once. Any other error is left alone."""
    if not is_out_of_memory(error) or _HEADING in str(error):
        return
    with suppress(Exception):  # The error may have struck at any point, and no other error must take its place.
        models = running_models()
        is_of_host = not isinstance(error, torch.OutOfMemoryError)
        if is_of_host and not (models and all(not model.mesh.backend.is_gpu for model in models)):
            return
        error.args = ("\n".join([str(error), "", *_explanation(models)]),)


def _explanation(models: list[ShardedModel]) -> list[str]:
    if not models:
        return [
            f"{_HEADING} no model was sharded. If its shards do not fit, use more GPUs or cpu_offload=True. A unit "
            "must fit on one GPU whole, so auto_wrap_policy may have to name smaller modules."
        ]
    model = max(models, key=_weight_bytes)
    backend = model.mesh.backend
    heading = f"{_HEADING} rank {model.world.control.rank} held"
    parts = LEDGER.model_state()
    command = f"python -m lightning_fsdp_ext plan --ranks {model.world.size}"
    if backend.counts_memory:
        parts = _at_failure(parts, model)
        breakdown = [f"{heading} {size(sum(parts))}:", *parts.lines()]
        command += f" --memory {size(backend.capacity()).replace(' ', '')}"
    else:
        breakdown = [f"{heading}, beside its activations:", *parts.lines()[:-2]]
    return [
        *breakdown,
        "To make room, use a smaller batch, more GPUs, or these arguments of FSDPExtStrategy:",
        *_advice(model, parts),
        "This measures the peak with each of them:",
        f"  {command} {shlex.join(sys.argv)}",
    ]


def _advice(model: ShardedModel, parts: Breakdown) -> Iterator[str]:
    """The remedies for the largest parts come first."""

    def nbytes(remedy: Remedy) -> int:
        return sum(getattr(parts, name) for name in remedy.shrinks)

    for remedy in sorted(remedies(model), key=nbytes, reverse=True):
        names = ", ".join(remedy.shrinks).replace("_", " ")
        amount = f" (now {size(nbytes(remedy))})" if nbytes(remedy) else ""
        yield f"  {spelled(remedy.arguments)} shrinks the {names}{amount}"


def _at_failure(state: Breakdown, model: ShardedModel) -> Breakdown:
    """The model state, with all else that the GPU held."""
    usage = model.mesh.backend.usage()
    if model.world.failures.health is Health.HALF_WRITTEN:  # In an update, all else is the optimizer's temporaries.
        return state.filled_to(usage.current, rest=usage.current)
    # A backward that fails frees tensors before its error arrives here. A peak that the steps have set still has them.
    total = usage.peak if usage.peak > LEDGER.peak_before else usage.current
    return state.filled_to(total, LEDGER.rest)


def local_part(tensor: Tensor) -> Tensor:
    return local_shard_of(tensor) if has_local_shard(tensor) else tensor


def _is_dense(value: Any) -> bool:
    return isinstance(value, Tensor) and value.layout is torch.strided


def _weight_bytes(model: ShardedModel) -> int:
    nbytes = 0
    for bucket in model.runtime.buckets:
        if not isinstance(bucket, Unit):
            nbytes += sum(param.tensor.nbytes for param in bucket.params)
        elif not model.settings.offload:
            nbytes += sum(flat.shard.nbytes for flat in bucket.flats)
    return nbytes


def _gradient_bytes(model: ShardedModel) -> int:
    """The shards, the whole gradients that wait for their reduce, and the buffers of the reduces in flight."""
    nbytes = 0
    for bucket in model.runtime.buckets:
        for flat in bucket.flats:
            whole = [*flat.unreduced.values(), *(param.tensor.grad for param in flat.params)]
            nbytes += sum(grad.nbytes for grad in whole if type(grad) is Tensor and _is_dense(grad))
            if flat.gradient_shard is not None and not model.settings.offload:
                nbytes += flat.gradient_shard.nbytes
            if bucket.reducing.is_pending and flat.is_trainable:
                nbytes += flat.layout.size * flat.dtypes.reduce.itemsize
    return nbytes
