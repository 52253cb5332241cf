"""Runs an elementwise operator on local shards, so that nothing is gathered.

A local shard is a range of the flattened tensor, so shards can be combined only if they cover the same range. Each set
of operands therefore has a *template*: the sharded tensor that is written, or else the first sharded one. Invariant:
every other operand reaches the kernel either as a scalar, or as exactly the elements in the template's range.

Example: `p` has shape (2, 4), and this rank holds elements 3:8. In `p.add_(row)` the template is `p`. The plain `row`
is expanded to (2, 4), flattened and sliced to 3:8, and the kernel adds two vectors of five elements.

Whether the other ranks run the same operator is for `dispatch` to settle, before it calls `run`.
"""

from typing import Any

import torch
from torch import Tensor
from torch.distributed import ReduceOp

from ..compat.device import HOST
from ..compat.torch_private import UNSCALE
from .call import OpCall, OperandSet, views_in
from .local_shards import StorageView, from_local_shard, full_tensor, is_sharded_like, matching_shard

# One for each set of operands. None stands for a set of plain tensors, which a foreach operator may have.
Templates = list[StorageView | None]


def find_templates(call: OpCall) -> Templates | None:
    """The template of each set of operands, or None if this call needs the full tensors."""
    operand_sets = call.operand_sets()
    if not operand_sets:
        return None
    names = operand_sets[0].keys()
    beside_the_lists = [value for name, value in call.arguments.items() if name not in names]
    if views_in(beside_the_lists):
        return None
    written_names = [name for name in names if name in call.op.written]
    templates: Templates = []
    for operands in operand_sets:
        sharded = [tensor for tensor in operands.values() if isinstance(tensor, StorageView)]
        template = None
        if sharded:
            template = operands[written_names[0]] if written_names else sharded[0]
            if not _can_be_template(template, operands, written_names, call):
                return None
        templates.append(template)
    # A result in another memory format would have other elements in this rank's range.
    memory_format = call.arguments.get("memory_format")
    if memory_format in (None, torch.preserve_format):
        return templates
    keeps_order = all(each is None or each.is_contiguous(memory_format=memory_format) for each in templates)
    return templates if keeps_order else None


def _can_be_template(template: Tensor, operands: OperandSet, written_names: list[str], call: OpCall) -> bool:
    if not isinstance(template, StorageView) or not template._dense:
        return False
    for name, tensor in operands.items():
        if tensor is template or _covers_same_range(tensor, template):
            continue
        if name in written_names:
            # A write to a slice of a copy would be lost. A scalar, such as Adam's step count, is passed as it is.
            fits = _is_plain_scalar(tensor)
        elif written_names:
            # An input of a write can be sliced, because `dispatch` has the ranks compare the inputs of each write.
            fits = True
        else:
            # A plain input may differ between ranks, and each rank then needs a full result of its own. Only a scalar
            # outside forward and backward is both likely to be equal and cheap to compare.
            fits = _is_plain_scalar(tensor) and not call.in_forward_or_backward
        if not fits:
            return False
    return True


def run(call: OpCall, templates: Templates) -> Any:
    """Run the operator on this rank's range of each template. New tensors are sharded like their templates."""
    op = call.op
    arguments = _local_arguments(call, templates)
    storage = next(template for template in templates if template is not None)._storage

    # An offloaded tensor reports the GPU as its device, while its local shard is on the host. A result that is asked
    # for on that same GPU is offloaded too. A result that is asked for on another device really goes there.
    device = arguments.get("device")
    changes_device = device is not None and _with_index(device) != storage.device
    if device is not None and not changes_device:
        arguments["device"] = storage.local_shard.device

    is_offloaded = storage.local_shard.device != storage.device
    result: Any = _run_once_per_device(call, arguments) if is_offloaded and op.on_lists else call.run(arguments)
    if op.name == UNSCALE and not storage.is_rank_local:
        # GradScaler skips the step if it finds an overflow, and all ranks must skip the same steps.
        storage.mesh.shard_group.all_reduce(call.arguments["found_inf"], ReduceOp.MAX)
    if op.written:
        return call.in_place_result() if op.returned else None

    def as_sharded(local_shard: Tensor, template: StorageView | None) -> Tensor:
        if template is None:
            return local_shard
        return from_local_shard(local_shard, template, local_shard.device if changes_device else None)

    if op.on_lists:
        return [as_sharded(local_shard, template) for local_shard, template in zip(result, templates, strict=True)]
    if isinstance(result, tuple):  # as from `frexp`
        return tuple(as_sharded(local_shard, templates[0]) for local_shard in result)
    return as_sharded(result, templates[0])


def _local_arguments(call: OpCall, templates: Templates) -> dict[str, Any]:
    """The call's arguments, with each operand narrowed to its template's range."""
    # Local shards are flat, so a memory format does not apply to them.
    arguments = {**call.arguments, "memory_format": None}
    operand_sets = call.operand_sets()
    local: dict[str, list[Tensor]] = {name: [] for name in operand_sets[0]}
    for operands, template in zip(operand_sets, templates, strict=True):
        for name, tensor in operands.items():
            local[name].append(tensor if template is None else _local_operand(tensor, template))
    for name, tensors in local.items():
        if call.op.name.endswith("lerp_"):
            # Of the operators that optimizers use, only this one refuses a gradient in another dtype than its state.
            tensors = [tensor.to(target.dtype) for tensor, target in zip(tensors, local["self"], strict=True)]
        arguments[name] = tensors if call.op.on_lists else tensors[0]
    return arguments


def _local_operand(tensor: Tensor, template: StorageView) -> Tensor:
    storage = template._storage
    if tensor is template:
        return storage.local_shard
    if isinstance(tensor, StorageView) and _covers_same_range(tensor, template):
        local = tensor._storage.local_shard
    elif _is_plain_scalar(tensor) and storage.local_shard.device == HOST:
        return storage.mesh.checks.scalar_on_host(tensor)
    elif tensor.ndim == 0:
        local = full_tensor(tensor)
    else:
        local = matching_shard(full_tensor(tensor).expand(template.shape), template)
    # If the template is offloaded, an operand on the device that it reports must join its local shard on the host.
    # An operand on any other device stays there, for torch to accept or refuse.
    return local.to(storage.local_shard.device) if tensor.device == template.device else local


def _run_once_per_device(call: OpCall, arguments: dict[str, Any]) -> list[Tensor]:
    """Run a foreach operator whose lists mix offloaded local shards with tensors on the GPU."""
    first_list = arguments[next(iter(call.operand_sets()[0]))]
    lists = {name: value for name, value in arguments.items() if isinstance(value, list) and value}
    scalars = {name: value for name, value in arguments.items() if isinstance(value, Tensor)}
    results: dict[int, Tensor] = {}
    for device in dict.fromkeys(tensor.device for tensor in first_list):
        positions = [position for position, tensor in enumerate(first_list) if tensor.device == device]
        lists_here = {name: [items[position] for position in positions] for name, items in lists.items()}
        scalars_here = {name: scalar.to(device) for name, scalar in scalars.items()}
        if outputs := call.run({**arguments, **lists_here, **scalars_here}):
            results.update(zip(positions, outputs, strict=False))
        for name in scalars.keys() & call.op.written:  # such as GradScaler's `found_inf`
            scalars[name].copy_(scalars_here[name])
    return [results[position] for position in sorted(results)]


def _with_index(device: torch.device) -> torch.device:
    """Resolve "cuda" to the current GPU, such as "cuda:1"."""
    return torch.empty(0, device=device).device


def _is_plain_scalar(tensor: Tensor) -> bool:
    return tensor.ndim == 0 and not isinstance(tensor, StorageView)


def _covers_same_range(tensor: Tensor, template: StorageView) -> bool:
    return is_sharded_like(tensor, template) and tensor.shape == template.shape
