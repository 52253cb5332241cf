"""Steps optimizers on sharded parameters.

At rest an optimizer's groups hold the parameters and its state is sharded tensors of their shapes. For the length of
an update, one that is known to be elementwise is shown plain pieces instead, so it runs its own kernels at full speed.
Any other runs unmodified on the sharded tensors.
"""

import zlib
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack, contextmanager, nullcontext
from functools import partial, wraps
from types import MethodType
from typing import Any

import torch
from torch import Tensor
from torch.optim import Optimizer

from ..comm.copier import Transfer
from ..comm.mesh import Mesh
from ..compat.optimizers import INNER, author, can_step_in_parts, is_elementwise, runs_torchs_kernels
from ..compat.torch_private import foreach_add_, has_load_hooks, has_step_hooks
from ..core.early_step import EarlyStep
from ..errors import Unsupported, warn
from ..model import live_models
from ..state import STEPPING
from ..tensor.agreement import ONE_COPY, fingerprint, ranks_agree, rounded
from ..tensor.local_shards import (
    from_local_shard,
    full_tensor,
    has_local_shard,
    is_sharded,
    is_sharded_like,
    local_shard_of,
    local_shard_to_write,
    matching_shard,
    mesh_of,
    number_of,
    shard_like,
)
from ..tensor.sharded import ShardedTensor
from ..tensor.storage import after_update
from ..world import World
from . import muon, placement

_STEP = "an optimizer step"
_COUNTED = 2**38
_HAS_OWN = 2**60  # in place of a fingerprint, and above any: this rank has a whole gradient of its own
_UPCAST_BYTES = 2**24  # low-precision gradients are upcast about this much at a time


def adapt(optimizer: Optimizer, world: World) -> None:
    """Replace the instance's `step`, as learning-rate schedulers do."""
    inner = optimizer.step
    if hasattr(inner, INNER):
        return
    if any(kind.__name__ == "ZeroRedundancyOptimizer" for kind in type(optimizer).__mro__):
        raise ValueError(_divides_work(optimizer))

    @wraps(inner)
    def step(self: Optimizer, closure: Callable[[], Any] | None = None, **kwargs: Any) -> Any:
        loss = _step(self, inner, world, closure, kwargs)
        after_update(world.writes)
        world.writes.is_torn = False
        return loss

    del step.__wrapped__
    setattr(step, INNER, inner)
    optimizer.step = MethodType(step, optimizer)  # type: ignore[method-assign]
    if author(optimizer) == ("torch", "Muon"):
        for mesh in dict.fromkeys(mesh_of(param) for param in _params(optimizer) if has_local_shard(param)):
            mesh.shard_group.connect(all_to_all=True)
    # A wrapper that never called Optimizer.__init__ has no hooks, and leaves its state to the one inside.
    for each in (optimizer, *vars(optimizer).values()):
        if isinstance(each, Optimizer) and has_load_hooks(each):
            each.register_load_state_dict_pre_hook(placement.shard_loaded_state)


def _step(optimizer: Optimizer, inner: Callable[..., Any], world: World, closure: Any, kwargs: dict[str, Any]) -> Any:
    package, name = author(optimizer)
    on_pieces = is_elementwise(optimizer)
    # torch's own code wants gradients in their parameters' dtype. Other optimizers get them as they are.
    upcast = runs_torchs_kernels(optimizer)

    models = [model for model in live_models() if model.owns_any(_params(optimizer))]
    released = bool(models) and all(m.reducer.released or not m.settings.trains for m in models)  # ranks may differ

    # These treat each parameter apart and call the closure once. Step hooks must see all parameters, and run once.
    closure_first = (on_pieces or (package == "torch" and name != "LBFGS")) and not has_step_hooks(optimizer)
    # Only these overlap with the final reduce: the temporaries of any other would come on top of its buffers.
    fused = package == "torch" and all(group.get("fused") for group in optimizer.param_groups)

    def update(params: list[Tensor]) -> None:
        # A loss scaler's `found_inf` decides on the device whether a step counts.
        if on_pieces and package == "torch" and not hasattr(optimizer, "found_inf"):
            params = _without_idle(optimizer, params)
        if (package, name) == ("torch", "Muon") and models and not released:
            params = _muon_on_pieces(optimizer, params, models[0].mesh)
        offloaded = [model.mesh for model in models if model.settings.offload and on_pieces]
        with _scalars_on_host(optimizer, offloaded[0]) if offloaded else nullcontext():
            for batch in _batches(params) if upcast else [params]:
                with _as_pieces(optimizer, batch, upcast) if on_pieces else _as_they_are(optimizer, batch):
                    inner(**kwargs)

    updated: set[Tensor] = set()

    def update_early(clip_value: float | None, params: list[Any]) -> None:
        for param in params if clip_value else ():
            local_shard_of(param.grad).clamp_(-clip_value, clip_value)  # type: ignore[operator]
        members = set(_params(optimizer))
        updated.update(params)
        update([param for param in params if param in members])

    def run_closure() -> Any:
        with torch.enable_grad(), ExitStack() as stack:
            for model in models:
                if model.settings.step_in_backward and can_step_in_parts(optimizer):
                    early_step = EarlyStep(partial(update_early, model.settings.clip_value))
                    stack.enter_context(model.reducer.overlapping_step(early_step))
                elif fused and closure_first:
                    stack.enter_context(model.reducer.overlapping_step(early_step=None))
            loss = closure() if closure else None
        for model in models:
            model.before_update(_params(optimizer))
        return loss

    if released:
        if closure or not closure_first:
            return inner(closure=closure, **kwargs) if closure else inner(**kwargs)
        on_pieces = False
        return update([param for param in _params(optimizer) if param.grad is not None])
    if closure_first:
        loss = run_closure()
        params = [param for param in _params(optimizer) if param.grad is not None and param not in updated]
        late = {param for model in models for param in model.reducer.still_reducing()}
        _compare_inputs(optimizer, params, world)
        world.writes.is_torn = True
        with world.phases.begin(STEPPING), world.schedule.committed:
            update([param for param in params if param not in late] if late else params)
            if late:
                update([param for param in params if param in late])
        for model in models:
            model.mesh.wait()
        world.schedule.number_newcomers()
        return loss

    same_options = True

    def paused() -> Any:
        nonlocal same_options
        world.writes.is_torn = bool(world.writes.checksum)  # whether the optimizer has written anything yet
        with world.writes.paused(_STEP):
            loss = run_closure()
        same_options = _compare_inputs(optimizer, _params(optimizer), world)
        world.writes.is_torn = True
        if upcast:
            _upcast_gradients(_params(optimizer))
        return loss

    writes, outer = world.writes, world.writes.inputs
    writes.checksum, writes.inputs = 0, []
    try:
        with writes.together(_STEP):
            writes.is_torn = True
            if closure:
                loss = inner(closure=paused, **kwargs)
            else:
                paused()
                loss = inner(**kwargs)
        inputs = sum(writes.inputs)
    finally:
        writes.inputs = outer
    spread = world.schedule.rendezvous(f"the end of {_STEP}", writes.checksum)
    if spread.least != spread.greatest:
        raise Unsupported(_divides_work(optimizer))
    if writes.checksum and same_options:  # it has written to shards
        message = f"The ranks write different values in {type(optimizer).__name__}.step(). {ONE_COPY}"
        if not ranks_agree(_mesh(world), f"the inputs of {_STEP}", inputs, message, message):
            raise Unsupported(message)
    return loss


def _mesh(world: World) -> Mesh:
    """For a collective over all ranks, which each of the world's meshes can run."""
    return next(mesh for mesh in world.meshes.values() if mesh.backend is world.schedule.backend)


def _compare_inputs(optimizer: Optimizer, params: Iterable[Tensor], world: World) -> bool:
    """The rendezvous before an update. It returns whether the ranks agree on the optimizer's options."""
    options = [value for group in optimizer.param_groups for value in group.values() if type(value) is float]
    sharded = [param for param in params if is_sharded(param) and param.grad is not None]
    own: list[Any] = [param.grad for param in sharded if not is_sharded(param.grad)]
    # The fingerprint is far smaller than `_COUNTED`, so ranks that step unequal numbers of parameters stand out.
    summary = rounded(fingerprint(options)) + len(sharded) * _COUNTED
    spread = world.writes.before_one(_STEP, _HAS_OWN if own else summary)
    if spread.greatest == _HAS_OWN:
        message = (
            f"{type(optimizer).__name__} steps on gradients that differ from rank to rank. They were assigned or "
            "changed on each rank, or come from a backward that DDP would not average either. Under DDP the ranks' "
            "weights would drift apart, but sharded ranks share one copy. Use self.manual_backward(loss), or under "
            "Fabric call the module that setup() returned, or all-reduce the gradients before the step. If each rank "
            "is to take a step of its own, list those modules in ignored_modules."
        )
        total = fingerprint(map(full_tensor, own))
        if not ranks_agree(_mesh(world), f"the gradients of {_STEP}", total, message, message):
            raise Unsupported(message)
        spread = world.writes.before_one(_STEP, summary)
    if spread.greatest - spread.least > _COUNTED // 2:
        raise Unsupported(
            f"Some ranks have cleared gradients on which {type(optimizer).__name__} steps on other ranks. Under DDP "
            "their weights would drift apart, but sharded ranks share one copy. Clear them on all ranks, or on none."
        )
    if spread.greatest - spread.least <= 1:
        return True
    warn(
        f"The ranks give {type(optimizer).__name__} different learning rates or other options. Under DDP their weights "
        "would drift apart. Here each rank updates its piece with its own. If a scheduler follows a metric, log that "
        "with sync_dist=True."
    )
    return False


def _muon_on_pieces(optimizer: Optimizer, params: list[Tensor], mesh: Mesh) -> list[Tensor]:
    """Returns the parameters that are left for torch's own step."""
    matrices = [param for param in muon.suited(optimizer, params) if mesh_of(param) is mesh]
    with _as_pieces(optimizer, matrices, upcast=False) as shown:
        spread = mesh.schedule.rendezvous("a step of Muon", zlib.crc32(repr(list(map(number_of, matrices))).encode()))
        if spread.least != spread.greatest:
            raise Unsupported(_divides_work(optimizer))
        if matrices:
            muon.step(optimizer, {local_shard: param for param, local_shard in shown.items()}, mesh.shard_group)
    return [param for param in params if param not in shown]


@contextmanager
def _scalars_on_host(optimizer: Optimizer, mesh: Mesh) -> Iterator[None]:
    """A fused step would fetch a loss scale or a learning rate from the device, and read it before it arrives."""
    tables = [vars(optimizer), *optimizer.param_groups]
    found = [
        (t, key, t[key]) for t in tables for key in ("grad_scale", "found_inf", "lr") if torch.is_tensor(t.get(key))
    ]
    for table, key, value in found:
        table[key] = torch.empty_like(value, device="cpu")
        mesh.copier.download([Transfer(table[key], value)]).wait()
    capturable = [group for group in optimizer.param_groups if group.get("capturable")]
    for group in capturable:  # torch refuses that on the host, and it changes only where step counts are kept
        group["capturable"] = False
    try:
        yield
    finally:
        for table, key, value in found:
            table[key] = value
        for group in capturable:
            group["capturable"] = True


def _divides_work(optimizer: Optimizer) -> str:
    return (
        f"{type(optimizer).__name__} updates different tensors on each rank, but under fsdp_ext every rank holds a "
        "piece of each. Use its single-device form, or the optimizer that it wraps: the state is sharded anyway."
    )


def _params(optimizer: Optimizer) -> Iterator[Tensor]:
    return (param for group in optimizer.param_groups for param in group["params"])


def _upcast_gradients(params: Iterable[Tensor]) -> None:
    for param in params:
        if param.grad is not None and param.grad.dtype != param.dtype:
            param.grad = param.grad.to(param.dtype)


def _without_idle(optimizer: Optimizer, params: list[Tensor]) -> list[Tensor]:
    """Most pieces lie on other ranks. For those only count the step, which halves the update's Python at 8 ranks."""
    busy, idle, counts = [], [], []
    for param in params:
        values = isinstance(param, ShardedTensor) and not local_shard_of(param).numel() and optimizer.state.get(param)
        if values and all(type(value) is (Tensor if key == "step" else ShardedTensor) for key, value in values.items()):
            local_shard_to_write(param)  # type: ignore[arg-type]
            idle.append(param)
            counts += [values["step"]] if "step" in values else []
        else:
            busy.append(param)
    if counts:
        foreach_add_(counts, 1)
    torch.autograd.graph.increment_version(idle)
    return busy


def _batches(params: list[Tensor]) -> list[list[Tensor]]:
    """One batch, unless gradients need an upcast: all of them at once would undo the saving."""
    batches: list[list[Tensor]] = [[]]
    size = 0
    for param in params:
        if isinstance(param, ShardedTensor) and param.grad is not None and param.grad.dtype != param.dtype:
            if size >= _UPCAST_BYTES:
                batches.append([])
                size = 0
            size += param.nbytes // mesh_of(param).shard_group.size
        batches[-1].append(param)
    return batches


@contextmanager
def _showing(optimizer: Optimizer, shown: dict[Tensor, Tensor]) -> Iterator[None]:
    """Leave only some parameters in the groups, each replaced by what stands in for it."""
    groups = [group["params"] for group in optimizer.param_groups]
    for group, members in zip(optimizer.param_groups, groups, strict=True):
        group["params"] = [shown[param] for param in members if param in shown]
    try:
        yield
    finally:
        for group, members in zip(optimizer.param_groups, groups, strict=True):
            group["params"] = members


@contextmanager
def _as_they_are(optimizer: Optimizer, params: list[Tensor]) -> Iterator[None]:
    stored = [param.grad for param in params]
    _upcast_gradients(params)
    try:
        with _showing(optimizer, {param: param for param in params}):
            yield
    finally:
        for param, grad in zip(params, stored, strict=True):
            param.grad = grad


@contextmanager
def _as_pieces(optimizer: Optimizer, params: list[Tensor], upcast: bool) -> Iterator[dict[Tensor, Tensor]]:
    """Show the optimizer a plain piece instead of each sharded tensor."""
    state = optimizer.state
    pad = author(optimizer)[0] != "torch"  # the others' kernels drop updates from a list with an empty tensor
    shown: dict[Tensor, Tensor] = {}
    local: defaultdict[Tensor, Any] = defaultdict(dict)
    for param in params:
        local_shard, values = param, state.get(param)
        if isinstance(param, ShardedTensor) and param.grad is not None:
            local_shard = local_shard_to_write(param).data
            grad = matching_shard(param.grad, param).to(local_shard.device, local_shard.dtype if upcast else None)
            values = values and {key: _state_piece(values, key, param) for key in values}
            if pad and not local_shard.numel():
                local_shard, grad = local_shard.new_zeros(1), grad.new_zeros(1)
                values = values and {key: v.new_zeros(1) if _is_piece(v) else v for key, v in values.items()}
            local_shard.grad_dtype = None  # type: ignore[attr-defined]
            local_shard.grad = grad
        shown[param] = local_shard
        if values:
            local[local_shard] = values
    optimizer.state = local
    try:
        with _showing(optimizer, shown):
            yield shown
    finally:
        optimizer.state = state
        for param, local_shard in shown.items():
            if local_shard in local and local_shard is param:
                state[param] = local[local_shard]
            elif local_shard in local:
                _keep_state(state[param], local[local_shard], param)
            if local_shard is not param:
                local_shard.grad = None
        torch.autograd.graph.increment_version(params)


def _state_piece(values: dict[str, Any], key: str, param: ShardedTensor) -> Any:
    value = values[key]
    if not isinstance(value, Tensor):
        return value
    if not value.ndim:  # torch loads a fused optimizer's step count onto the device that the parameter shows
        return value.cpu() if local_shard_of(param).is_cpu else value
    if not is_sharded_like(value, param):
        value = values[key] = shard_like(value, param)
    return local_shard_of(value)


def _keep_state(values: dict[str, Any], local: dict[str, Any], param: Any) -> None:
    for key, value in local.items():
        kept = values.get(key)
        if not _is_piece(value):
            values[key] = value
        elif kept is None or local_shard_of(kept) is not value:
            values[key] = from_local_shard(value[: local_shard_of(param).numel()], param)


def _is_piece(value: Any) -> bool:
    return isinstance(value, Tensor) and value.ndim > 0
