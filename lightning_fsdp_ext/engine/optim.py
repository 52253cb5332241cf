"""Steps optimizers on sharded parameters.

At rest an optimizer's groups hold the parameters and its state is sharded tensors of their shapes. For the length of
an update, one that is known to be elementwise is shown plain pieces instead, so it runs its own kernels at full speed.
Any other runs unmodified on the sharded tensors.
"""

import functools
from collections import defaultdict
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from types import MethodType
from typing import Any

import torch
from torch import Tensor
from torch.optim import Optimizer
from torch.optim import optimizer as torch_optimizer

from .store import Store
from .tensor import ShardedTensor, cut_like, piece_of, wrap
from .world import World

# By the package and the name of the class that defines `step`.
_ELEMENTWISE = {
    "torch": {"SGD", "Adam", "AdamW", "Adamax", "NAdam", "RAdam", "RMSprop", "Rprop", "Adagrad", "Adadelta", "ASGD"},
    "deepspeed": {"FusedAdam", "DeepSpeedCPUAdam"},
    "apex": {"FusedAdam"},
}
_STEP = "an optimizer step"
_UPCAST_BYTES = 2**24  # low-precision gradients are upcast about this much at a time


def adapt(optimizer: Optimizer, world: World) -> None:
    """Replace the instance's `step`, as learning-rate schedulers do."""
    inner = optimizer.step
    if getattr(inner, "_sharded", False):
        return

    @functools.wraps(inner)
    def step(self: Optimizer, closure: Callable[[], Any] | None = None, **kwargs: Any) -> Any:
        return _step(self, inner, world, closure, kwargs)

    del step.__wrapped__
    step._sharded = True  # type: ignore[attr-defined]
    optimizer.step = MethodType(step, optimizer)  # type: ignore[method-assign]
    optimizer.register_load_state_dict_pre_hook(_cut_loaded_state)


def _step(optimizer: Optimizer, inner: Callable[..., Any], world: World, closure: Any, kwargs: dict[str, Any]) -> Any:
    package, name = _author(optimizer)
    hooks = (
        *(optimizer._optimizer_step_pre_hooks, torch_optimizer._global_optimizer_pre_hooks),
        *(optimizer._optimizer_step_post_hooks, torch_optimizer._global_optimizer_post_hooks),
    )
    # Step hooks must see parameters and not pieces, and must run once.
    on_pieces = name in _ELEMENTWISE.get(package, ()) and not any(hooks)
    # torch's optimizers want gradients in their parameters' dtype. Others are made for low-precision ones.
    upcast = package == "torch"

    def evaluate() -> Any:
        with torch.enable_grad():
            loss = closure() if closure else None
        for model in World.live_models():
            if model.owns_any(_params(optimizer)):
                model.settle()
        return loss

    if not on_pieces:

        def paused() -> Any:
            with world.pause_writing(_STEP):
                loss = evaluate()
            if upcast:
                _upcast_gradients(optimizer)
            return loss

        with world.write(_STEP):
            if closure:
                return inner(closure=paused, **kwargs)
            paused()
            return inner(**kwargs)

    loss = evaluate()
    with world.write(_STEP):
        params = [param for param in _params(optimizer) if param.grad is not None]
        for batch in _batches(params) if upcast else [params]:
            with _as_pieces(optimizer, batch, upcast):
                inner(**kwargs)
    return loss


def _author(optimizer: Optimizer) -> tuple[str, str]:
    """The package and the class in which the optimizer's `step` was written."""
    step = type(optimizer).step
    return step.__module__.partition(".")[0], step.__qualname__.partition(".")[0]


def _params(optimizer: Optimizer) -> Iterator[Tensor]:
    return (param for group in optimizer.param_groups for param in group["params"])


def _upcast_gradients(optimizer: Optimizer) -> None:
    for param in _params(optimizer):
        if param.grad is not None and param.grad.dtype != param.dtype:
            param.grad = param.grad.to(param.dtype)


def _batches(params: list[Tensor]) -> list[list[Tensor]]:
    """One batch, unless gradients need an upcast: all of them at once would undo the saving."""
    batches: list[list[Tensor]] = [[]]
    size = 0
    for param in params:
        if isinstance(param, ShardedTensor) and param.grad is not None and param.grad.dtype != param.dtype:
            if size >= _UPCAST_BYTES:
                batches.append([])
                size = 0
            size += param._store.piece.nbytes
        batches[-1].append(param)
    return batches


@contextmanager
def _as_pieces(optimizer: Optimizer, params: list[Tensor], upcast: bool) -> Iterator[None]:
    """Show the optimizer only `params`, with a plain piece in the place of each sharded tensor."""
    state, groups = optimizer.state, [group["params"] for group in optimizer.param_groups]
    shown: dict[Tensor, Tensor] = {}
    local: defaultdict[Tensor, Any] = defaultdict(dict)
    for param in params:
        shown[param] = piece = param
        values = state.get(param)
        if isinstance(param, ShardedTensor) and param.grad is not None:
            store = param._store
            store.before_write()
            shown[param] = piece = store.piece.data
            grad = piece_of(param.grad, store)
            if grad.dtype != piece.dtype and not upcast:
                piece.grad_dtype = grad.dtype  # type: ignore[attr-defined]
            piece.grad = grad.to(piece.dtype) if upcast else grad
            values = values and {key: _state_piece(values, key, param) for key in values}
        if values:
            local[piece] = values
    optimizer.state = local
    for group, members in zip(optimizer.param_groups, groups, strict=True):
        group["params"] = [shown[param] for param in members if param in shown]
    try:
        yield
    finally:
        optimizer.state = state
        for group, members in zip(optimizer.param_groups, groups, strict=True):
            group["params"] = members
        for param, piece in shown.items():
            if piece in local and piece is param:
                state[param] = local[piece]
            elif piece in local:
                _keep_state(state[param], local[piece], param)
        torch.autograd.graph.increment_version(params)


def _state_piece(values: dict[str, Any], key: str, param: ShardedTensor) -> Any:
    value = values[key]
    if not isinstance(value, Tensor) or not value.ndim:
        return value
    if not (isinstance(value, ShardedTensor) and value._store.is_cut_like(param._store)):
        value = values[key] = cut_like(value, param)
    return value._store.piece


def _keep_state(values: dict[str, Any], local: dict[str, Any], param: Any) -> None:
    for key, value in local.items():
        kept = values.get(key)
        if not isinstance(value, Tensor) or not value.ndim:
            values[key] = value
        elif kept is None or kept._store.piece is not value:
            values[key] = wrap(Store(value, param._store.cut, param._store.mesh), param.shape)


def _cut_loaded_state(optimizer: Optimizer, state_dict: dict[str, Any]) -> dict[str, Any]:
    """Keep only this rank's piece of whatever has its parameter's shape, before torch moves it to the device."""
    keys = [key for group in state_dict["param_groups"] for key in group["params"]]
    params = dict(zip(keys, _params(optimizer), strict=False))  # torch reports a mismatch itself

    def cut(value: Any, param: Tensor | None) -> Any:
        fits = (
            isinstance(param, ShardedTensor) and type(value) in (Tensor, ShardedTensor) and value.shape == param.shape
        )
        return cut_like(value, param) if fits else value  # type: ignore[arg-type]

    state = {
        key: {name: cut(value, params.get(key)) for name, value in values.items()}
        if isinstance(values, dict)
        else values
        for key, values in state_dict["state"].items()
    }
    return {**state_dict, "state": state}
