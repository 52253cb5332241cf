"""Updates some of an optimizer's parameters, with the optimizer's own code.

An elementwise update gives the same numbers on any range of elements. So for the length of its step such an optimizer
is shown plain, 1-D local shards in place of its parameters, gradients and state, and its kernels run at full speed.
For example, AdamW sees a weight of 4096 x 4096 on 8 ranks as a tensor of up to 16 million elements, or of none. The
moments that it creates have that length too, and are wrapped as sharded tensors of 4096 x 4096 when the step ends.
"""

import zlib
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager, nullcontext
from functools import cache
from itertools import chain
from typing import Any

import torch
from torch import Tensor
from torch.optim import Optimizer

from ..comm import sync_points
from ..comm.copier import Transfer
from ..comm.mesh import Mesh
from ..compat.device import HOST
from ..compat.optimizers import is_torchs, runs_torchs_kernels
from ..compat.torch_private import foreach_add_
from ..errors import Unsupported
from ..tensor.local_shards import (
    from_local_shard,
    is_sharded_like,
    local_shard_of,
    local_shard_to_write,
    matching_shard,
    mesh_of,
    number_of,
    shard_like,
)
from ..tensor.sharded import ShardedTensor
from . import muon

_UPCAST_BYTES = 2**24  # Gradients that are stored in 16 bits are upcast about this much at a time.


def on_local_shards(
    optimizer: Optimizer, step: Callable[[], Any], params: list[Tensor], offloading: Mesh | None
) -> None:
    """For an elementwise optimizer. `offloading` is the mesh of a model whose shards are on the host."""
    # With a loss scaler's `found_inf`, only the device knows whether a step counts.
    if is_torchs(optimizer) and not hasattr(optimizer, "found_inf"):
        params = _without_empty_shards(optimizer, params)
    upcast = runs_torchs_kernels(optimizer)
    with _scalars_on_host(optimizer, offloading) if offloading else nullcontext():
        for batch in _batches(params) if upcast else [params]:
            with _showing_local_shards(optimizer, batch, upcast):
                step()


def on_sharded_tensors(optimizer: Optimizer, step: Callable[[], Any], params: list[Tensor]) -> None:
    """For an optimizer that treats each parameter apart, but needs its shape."""
    for batch in _batches(params) if runs_torchs_kernels(optimizer) else [params]:
        stored = [param.grad for param in batch]
        upcast_gradients(batch)
        try:
            with _showing(optimizer, {param: param for param in batch}):
                step()
        finally:
            for param, grad in zip(batch, stored, strict=True):
                param.grad = grad


def with_muon(optimizer: Optimizer, params: list[Tensor], mesh: Mesh) -> list[Tensor]:
    """Returns the parameters that are left for torch's own step."""
    matrices = [param for param in muon.suited(optimizer, params) if mesh_of(param) is mesh]
    with _showing_local_shards(optimizer, matrices, upcast=False) as shown:
        checksum = zlib.crc32(repr(list(map(number_of, matrices))).encode())
        if not mesh.schedule.sync(sync_points.MUON_STEP, checksum).is_equal:
            raise Unsupported(divides_work(optimizer))
        if matrices:
            muon.step(optimizer, {local_shard: param for param, local_shard in shown.items()}, mesh.shard_group)
    return [param for param in params if param not in shown]


def params_of(optimizer: Optimizer) -> Iterator[Tensor]:
    return chain.from_iterable(group["params"] for group in optimizer.param_groups)


def upcast_gradients(params: Iterable[Tensor]) -> None:
    for param in params:
        if param.grad is not None and param.grad.dtype != param.dtype:
            param.grad = param.grad.to(param.dtype)


def divides_work(optimizer: Optimizer) -> str:
    return (
        f"{type(optimizer).__name__} updates different tensors on each rank, but under fsdp_ext every rank holds a "
        "shard of each. Use its single-device form, or the optimizer that it wraps: the state is sharded anyway."
    )


def _without_empty_shards(optimizer: Optimizer, params: list[Tensor]) -> list[Tensor]:
    """Most of a unit's weights lie on other ranks. Only counting their steps halves the update's Python at 8 ranks."""
    remaining, empty, step_counts = [], [], []
    for param in params:
        state = isinstance(param, ShardedTensor) and not local_shard_of(param).numel() and optimizer.state.get(param)
        if state and list(map(type, state.values())) == _kinds_of_state(*state):
            local_shard_to_write(param)  # type: ignore[arg-type]  # The other ranks' writes make gathered copies stale.
            empty.append(param)
            if "step" in state:
                step_counts.append(state["step"])
        else:
            remaining.append(param)
    if step_counts:
        foreach_add_(step_counts, 1)
    torch.autograd.graph.increment_version(empty)
    return remaining


@cache
def _kinds_of_state(*keys: str) -> list[type]:
    """The classes of a state in which nothing but the step count can change on a rank with an empty local shard."""
    return [Tensor if key == "step" else ShardedTensor for key in keys]


def _batches(params: list[Tensor]) -> list[list[Tensor]]:
    """One batch, unless gradients need an upcast. All of those at once would undo the saving of storing them narrow."""
    batches: list[list[Tensor]] = [[]]
    nbytes = 0
    for param in params:
        if isinstance(param, ShardedTensor) and param.grad is not None and param.grad.dtype != param.dtype:
            if nbytes >= _UPCAST_BYTES:
                batches.append([])
                nbytes = 0
            nbytes += param.nbytes // mesh_of(param).shard_group.size
        batches[-1].append(param)
    return batches


@contextmanager
def _scalars_on_host(optimizer: Optimizer, mesh: Mesh) -> Iterator[None]:
    """A fused step on the host would fetch a loss scale or a learning rate from the GPU, and read it too early."""
    originals = []
    for table in (vars(optimizer), *optimizer.param_groups):
        for key in ("grad_scale", "found_inf", "lr"):
            value = table.get(key)
            if isinstance(value, Tensor):
                originals.append((table, key, value))
                table[key] = torch.empty_like(value, device=HOST)
                mesh.copier.download([Transfer(table[key], value)]).wait()
    for group in optimizer.param_groups:
        if group.get("capturable"):  # torch refuses that on the host, and it changes only where step counts are kept.
            originals.append((group, "capturable", group["capturable"]))
            group["capturable"] = False
    try:
        yield
    finally:
        for table, key, value in originals:
            table[key] = value


@contextmanager
def _showing(optimizer: Optimizer, shown: dict[Tensor, Tensor]) -> Iterator[None]:
    """Leave only some parameters in the groups, each replaced by what stands in for it."""
    originals = [group["params"] for group in optimizer.param_groups]
    by_id = {id(param): stand_in for param, stand_in in shown.items()}  # A tensor's hash runs Python.
    for group, members in zip(optimizer.param_groups, originals, strict=True):
        group["params"] = [by_id[key] for key in filter(by_id.__contains__, map(id, members))]
    try:
        yield
    finally:
        for group, members in zip(optimizer.param_groups, originals, strict=True):
            group["params"] = members


@contextmanager
def _showing_local_shards(optimizer: Optimizer, params: list[Tensor], upcast: bool) -> Iterator[dict[Tensor, Tensor]]:
    """Show the optimizer a plain local shard in place of each sharded tensor. Yields those by their parameters."""
    state = optimizer.state
    pads_empty = not is_torchs(optimizer)  # Other libraries' kernels drop updates from a list with an empty tensor.
    shown: dict[Tensor, Tensor] = {}
    local_state: defaultdict[Tensor, Any] = defaultdict(dict)
    for param in params:
        stand_in, values = param, state.get(param)
        if isinstance(param, ShardedTensor) and param.grad is not None:
            stand_in, values = _local_shard_and_state(param, values or {}, upcast, pads_empty)
        shown[param] = stand_in
        if values:
            local_state[stand_in] = values
    optimizer.state = local_state
    try:
        with _showing(optimizer, shown):
            yield shown
    finally:
        optimizer.state = state
        for param, stand_in in shown.items():
            if stand_in is not param:
                stand_in.grad = None
                if stand_in in local_state:
                    _keep_state(state[param], local_state[stand_in], param)
            elif param in local_state:
                state[param] = local_state[param]
        torch.autograd.graph.increment_version(params)


def _local_shard_and_state(
    param: ShardedTensor, state: dict[str, Any], upcast: bool, pads_empty: bool
) -> tuple[Tensor, dict[str, Any]]:
    local_shard = local_shard_to_write(param).data
    grad = matching_shard(param.grad, param)
    if grad.dtype != local_shard.dtype or grad.device != local_shard.device:
        grad = grad.to(local_shard.device, local_shard.dtype if upcast else None)
    local_state = {key: _local_state(state, key, param) for key in state}
    if pads_empty and not local_shard.numel():
        local_shard = local_shard.new_zeros(1)
        grad = grad.new_zeros(1)
        local_state = {key: v.new_zeros(1) if _is_local_shard(v) else v for key, v in local_state.items()}
    local_shard.grad_dtype = None  # type: ignore[attr-defined]
    local_shard.grad = grad
    return local_shard, local_state


def _local_state(state: dict[str, Any], key: str, param: ShardedTensor) -> Any:
    value = state[key]
    if not isinstance(value, Tensor):
        return value
    if not value.ndim:  # torch loads a fused optimizer's step count onto the device that the parameter shows.
        return value.cpu() if local_shard_of(param).is_cpu else value
    if not is_sharded_like(value, param):
        state[key] = shard_like(value, param)
    return local_shard_of(state[key])


def _keep_state(state: dict[str, Any], local_state: dict[str, Any], param: Any) -> None:
    for key, value in local_state.items():
        if not _is_local_shard(value):
            state[key] = value
        elif state.get(key) is None or local_shard_of(state[key]) is not value:
            state[key] = from_local_shard(value[: local_shard_of(param).numel()], param)  # without any padding


def _is_local_shard(value: Any) -> bool:
    return isinstance(value, Tensor) and value.ndim > 0
