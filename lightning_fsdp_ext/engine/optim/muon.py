"""Runs a step of torch's Muon on sharded parameters, with each matrix orthogonalised by only one rank.

Momentum and the weight update are elementwise, so they run on local shards. Only the orthogonalisation needs a full
matrix. Gathering every matrix on every rank would repeat that work N times, so each matrix is given one *owner*.
Invariant: all ranks work out the same batches and owners from shapes alone, so they need no message to agree on them.

Example: matrix A is owned by rank 0 and B by rank 1. One all-to-all brings all shards of A's update to rank 0, and
those of B's to rank 1. Each rank orthogonalises its matrix. A second all-to-all takes the shards of the results back,
and each rank applies them to its local shards of A and B. Updates travel in bf16, in which torch orthogonalises anyway.
"""

import itertools
from collections.abc import Iterator
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.optim import Optimizer

from ..comm.transport import Transport
from ..compat.torch_private import foreach_copy_, muon_learning_rate, orthogonalise
from ..layout import ShardSpec
from ..tensor.local_shards import has_local_shard, in_memory_order, spec_of

# The size of a batch for each rank, in multiples of the largest matrix. Several are needed to even out the loads.
_MATRICES_PER_RANK = 3


class _Matrix(NamedTuple):
    param: Tensor
    spec: ShardSpec
    local_shard: Tensor
    group: dict[str, Any]  # the optimizer's parameter group

    @property
    def cost(self) -> int:
        """The multiplications in one Newton-Schulz iteration: X X^T, its square, and their product with X."""
        short, long = sorted(self.param.shape)
        product_with_matrix = short * short * long
        square_of_gram_matrix = short**3
        return 2 * product_with_matrix + square_of_gram_matrix


def suited(optimizer: Optimizer, params: list[Tensor]) -> list[Tensor]:
    """The parameters that `step` can update. The others are left to torch's own step."""
    groups = optimizer.param_groups
    without_nesterov = {param for group in groups if not group["nesterov"] for param in group["params"]}

    def needs_full_momentum(param: Tensor) -> bool:
        # Without Nesterov's term, torch orthogonalises the momentum itself, and in bf16 it normalises that in place.
        return param in without_nesterov and param.dtype == torch.bfloat16

    return [param for param in params if has_local_shard(param) and param.ndim == 2 and not needs_full_momentum(param)]


@torch.no_grad()
def step(optimizer: Optimizer, params: dict[Tensor, Tensor], transport: Transport) -> None:
    """The optimizer's groups hold local shards during this call, and `params` maps each to its parameter."""
    matrices = [
        _Matrix(params[local_shard], spec_of(params[local_shard]), local_shard, group)
        for group in optimizer.param_groups
        for local_shard in group["params"]
    ]
    loads = [0] * transport.size
    running: list[Iterator[bool]] = []
    for batch in _batches(matrices, transport.size):
        by_owner = _assign_owners(batch, loads)
        # The newest batch goes first, so that it travels while the batch before it is orthogonalised.
        running = _advance([_update_batch(optimizer, by_owner, transport), *running])
    while running:
        running = _advance(running)


def _batches(matrices: list[_Matrix], ranks: int) -> list[list[_Matrix]]:
    """Runs of consecutive matrices. Every rank holds about an equal part of such a run, so all send about as much."""
    largest = max(matrix.spec.numel for matrix in matrices)
    batch_numel = _MATRICES_PER_RANK * ranks * largest
    batches: dict[int, list[_Matrix]] = {}
    start = 0
    for matrix in matrices:
        batches.setdefault(start // batch_numel, []).append(matrix)
        start += matrix.spec.numel
    return list(batches.values())


def _assign_owners(batch: list[_Matrix], loads: list[int]) -> list[list[_Matrix]]:
    """The matrices of each rank. The costliest goes first, to the rank with the least load. Adds to `loads`."""
    by_owner: list[list[_Matrix]] = [[] for _ in loads]
    for matrix in sorted(batch, key=lambda matrix: -matrix.cost):
        owner = loads.index(min(loads))
        by_owner[owner].append(matrix)
        loads[owner] += matrix.cost
    return by_owner


def _advance(updates: list[Iterator[bool]]) -> list[Iterator[bool]]:
    """Run each batch's update up to its next all-to-all, and return those that have not ended."""
    return [update for update in updates if next(update, False)]


def _update_batch(optimizer: Optimizer, by_owner: list[list[_Matrix]], transport: Transport) -> Iterator[bool]:
    """Yields True after launching each all-to-all, so that the caller can work on other batches meanwhile."""
    # The local buffer holds this rank's shard of every matrix's update, ordered by owner.
    matrices = list(itertools.chain(*by_owner))
    numel_by_owner = [sum(matrix.local_shard.numel() for matrix in owned) for owned in by_owner]
    local_buffer = transport.empty(sum(numel_by_owner), torch.bfloat16)
    local_updates = local_buffer.split([matrix.local_shard.numel() for matrix in matrices])
    for matrix, update in zip(matrices, local_updates, strict=True):
        _update_momentum(optimizer, matrix, update)

    # The owner's buffer holds every rank's shard of the updates that this rank owns, ordered by sender.
    owned = by_owner[transport.rank]
    owner_buffer = transport.empty(sum(matrix.spec.numel for matrix in owned), torch.bfloat16)
    shards_by_matrix, numel_by_sender = _split_by_sender(owner_buffer, owned, transport.size)
    handle = transport.exchange(owner_buffer, local_buffer, (numel_by_sender, numel_by_owner))
    yield True

    handle.wait()
    for matrix, shards in zip(owned, shards_by_matrix, strict=True):
        _orthogonalise_in_place(matrix, shards)
    handle = transport.exchange(local_buffer, owner_buffer, (numel_by_owner, numel_by_sender))
    yield True

    handle.wait()
    for matrix, update in zip(matrices, local_updates, strict=True):
        _apply(matrix, update)


def _update_momentum(optimizer: Optimizer, matrix: _Matrix, update: Tensor) -> None:
    """Also fills `update` with this rank's shard of the matrix that is to be orthogonalised."""
    local_shard = matrix.local_shard
    assert local_shard.grad is not None
    grad = local_shard.grad.to(local_shard.dtype)
    state = optimizer.state[local_shard]
    if "momentum_buffer" not in state:
        state["momentum_buffer"] = torch.zeros_like(grad)
    if local_shard.numel():
        beta = matrix.group["momentum"]
        momentum = state["momentum_buffer"].lerp_(grad, 1 - beta)
        update.copy_(grad.lerp(momentum, beta) if matrix.group["nesterov"] else momentum)


def _split_by_sender(buffer: Tensor, owned: list[_Matrix], ranks: int) -> tuple[list[list[Tensor]], list[int]]:
    """The views of the owner's buffer that make up each matrix, and the number of elements that each rank sends."""
    shards_by_matrix: list[list[Tensor]] = [[] for _ in owned]
    numel_by_sender = [0] * ranks
    start = 0
    for rank, index in sorted((rank, index) for index, matrix in enumerate(owned) for rank in matrix.spec.holders()):
        span = owned[index].spec.span(rank)
        numel = span.stop - span.start
        shards_by_matrix[index].append(buffer[start : start + numel])
        numel_by_sender[rank] += numel
        start += numel
    return shards_by_matrix, numel_by_sender


def _orthogonalise_in_place(matrix: _Matrix, shards: list[Tensor]) -> None:
    group = matrix.group
    full = torch.cat(shards).as_strided(matrix.param.shape, matrix.param.stride())
    result = orthogonalise(full, group["ns_coefficients"], group["ns_steps"], group["eps"])
    flat = in_memory_order(result, matrix.param).reshape(-1)
    foreach_copy_(shards, flat.split([len(shard) for shard in shards]))


def _apply(matrix: _Matrix, update: Tensor) -> None:
    local_shard = matrix.local_shard
    if not local_shard.numel():
        return
    group = matrix.group
    lr: Any = group["lr"].squeeze() if isinstance(group["lr"], Tensor) else group["lr"]
    adjusted_lr = muon_learning_rate(lr, group["adjust_lr_fn"], matrix.param.shape)
    local_shard.mul_(1 - lr * group["weight_decay"])
    local_shard.add_(update.to(local_shard.device), alpha=-adjusted_lr)
