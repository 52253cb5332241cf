"""torch's Muon, with one owner for each matrix.

Momentum and the update itself are elementwise, and run on pieces. Only the orthogonalisation needs a whole matrix,
which it takes in bf16. So an all-to-all brings each owner the pieces of its matrices, and another takes results back.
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

_SHARE = 3  # a batch gives each owner this many times the largest matrix, so that their loads can be even


class _Matrix(NamedTuple):
    param: Tensor
    spec: ShardSpec
    local_shard: Tensor
    group: dict[str, Any]

    @property
    def cost(self) -> int:
        short, long = sorted(self.param.shape)
        return short * short * (2 * long + short)


def suited(optimizer: Optimizer, params: list[Tensor]) -> list[Tensor]:
    """Without Nesterov's term, torch normalises a bf16 momentum in place, which needs it whole."""
    plain = {param for group in optimizer.param_groups if not group["nesterov"] for param in group["params"]}
    return [p for p in params if has_local_shard(p) and p.ndim == 2 and not (p in plain and p.dtype == torch.bfloat16)]


@torch.no_grad()
def step(optimizer: Optimizer, params: dict[Tensor, Tensor], transport: Transport) -> None:
    """The optimizer shows pieces, and `params` has the parameter of each."""
    members = [(local_shard, group) for group in optimizer.param_groups for local_shard in group["params"]]
    matrices = [
        _Matrix(params[local_shard], spec_of(params[local_shard]), local_shard, group) for local_shard, group in members
    ]
    loads = [0] * transport.size
    running: list[Iterator[None]] = []
    for batch in _batches(matrices, transport.size):
        owned: list[list[_Matrix]] = [[] for _ in loads]
        for matrix in sorted(batch, key=lambda matrix: -matrix.cost):
            owner = loads.index(min(loads))
            owned[owner].append(matrix)
            loads[owner] += matrix.cost
        # One batch travels while the one before it is orthogonalised.
        running = [each for each in (_update(optimizer, owned, transport), *running) if next(each, True) is None]
    while running:
        running = [each for each in running if next(each, True) is None]


def _batches(matrices: list[_Matrix], ranks: int) -> Iterator[list[_Matrix]]:
    """Neighbours in the model, of which every rank holds about as much."""
    size = _SHARE * ranks * max(matrix.spec.numel for matrix in matrices)
    starts = itertools.accumulate((matrix.spec.numel for matrix in matrices), initial=0)
    for _, batch in itertools.groupby(zip(matrices, starts, strict=False), lambda pair: pair[1] // size):
        yield [matrix for matrix, _ in batch]


def _update(optimizer: Optimizer, owned: list[list[_Matrix]], transport: Transport) -> Iterator[None]:
    """It yields after each launch."""
    own, matrices = owned[transport.rank], list(itertools.chain(*owned))
    sending = [sum(matrix.local_shard.numel() for matrix in each) for each in owned]
    held = transport.empty(sum(sending), torch.bfloat16)
    parts = list(zip(matrices, held.split([matrix.local_shard.numel() for matrix in matrices]), strict=True))
    for (_, _, local_shard, group), part in parts:
        state, grad = optimizer.state[local_shard], local_shard.grad.to(local_shard.dtype)  # type: ignore[union-attr]
        if "momentum_buffer" not in state:
            state["momentum_buffer"] = torch.zeros_like(grad)
        if local_shard.numel():
            momentum = state["momentum_buffer"].lerp_(grad, 1 - group["momentum"])
            part.copy_(grad.lerp(momentum, group["momentum"]) if group["nesterov"] else momentum)

    segments = sorted((rank, index) for index, matrix in enumerate(own) for rank in matrix.spec.holders())
    lengths = [(span := own[index].spec.span(rank)).stop - span.start for rank, index in segments]
    arrived = transport.empty(sum(lengths), torch.bfloat16)
    receiving, local_shards = [0] * transport.size, [list[Tensor]() for _ in own]
    for (rank, index), part in zip(segments, arrived.split(lengths) if own else (), strict=True):
        receiving[rank] += len(part)
        local_shards[index].append(part)
    handle = transport.exchange(arrived, held, (receiving, sending))
    yield

    handle.wait()
    for (param, _, _, group), of_one in zip(own, local_shards, strict=True):
        whole = torch.cat(of_one).as_strided(param.shape, param.stride())
        result = orthogonalise(whole, group["ns_coefficients"], group["ns_steps"], group["eps"])
        foreach_copy_(of_one, in_memory_order(result, param).reshape(-1).split(list(map(len, of_one))))
    handle = transport.exchange(held, arrived, (sending, receiving))
    yield

    handle.wait()
    for (param, _, local_shard, group), part in parts:
        if local_shard.numel():
            rate: Any = group["lr"].squeeze() if isinstance(group["lr"], Tensor) else group["lr"]
            local_shard.mul_(1 - rate * group["weight_decay"])
            local_shard.add_(
                part.to(local_shard.device), alpha=-muon_learning_rate(rate, group["adjust_lr_fn"], param.shape)
            )
