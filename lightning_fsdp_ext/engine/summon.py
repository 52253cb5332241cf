"""Makes a model's parameters ordinary tensors again: for a block of code, or for good."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import TypeVar

import torch
from torch import Tensor, nn
from torch.autograd.graph import get_gradient_edge

from .comm import sync_points
from .comm.transport import Transport
from .compat.device import HOST
from .guard.late_checks import differ
from .model import models_of
from .plan.quantised import own_weights, weights_of
from .state import SUMMONED
from .tensor.contents import swap_contents, unshard_parameter
from .tensor.local_shards import full_tensor, shard_like
from .tensor.sharded import ShardedTensor

_Module = TypeVar("_Module", bound=nn.Module)


@contextmanager
def summon_full_params(
    module: nn.Module,
    recurse: bool = True,
    writeback: bool = True,
    rank0_only: bool = False,
    offload_to_cpu: bool = False,
    with_grads: bool = False,
) -> Iterator[None]:
    """Make the module's parameters ordinary, whole tensors inside the block. It does nothing to an unsharded module.

    Args:
        module: The sharded model, or any module in it.
        recurse: Include the parameters of its submodules.
        writeback: Keep the edits that are made inside the block. All ranks must then make the same ones.
        rank0_only: Only rank zero holds the whole tensors, and its edits win.
        offload_to_cpu: Keep the whole tensors in host memory.
        with_grads: Do the same for the gradients.
    """
    models = models_of(module)
    if not models:
        yield
        return
    mesh = models[0].mesh
    layers = module.modules() if recurse else [module]
    params = list(dict.fromkeys(part for layer in layers for part in own_weights(layer)))
    are_all_here = writeback and mesh.schedule.try_sync(sync_points.SUMMON_START.of(len(params)))
    for model in models:
        model.free_kept_weights()
        if with_grads:
            model.finish_reduce()
    is_shown = not rank0_only or mesh.world_group.rank == 0
    copies: list[_Copy] = []
    try:
        with mesh.failures.noting_out_of_memory():
            for param in params:
                copies.append(_Copy(param, with_grads, HOST if offload_to_cpu else param.device, is_shown))
            with mesh.phases.begin(SUMMONED):
                yield
    finally:
        for copy in copies:
            copy.put_away()
    # A rank that is alone may look, since the others serve it. If it has written, the sync point raises.
    if are_all_here or (writeback and any(copy.is_edited() for copy in copies)):
        with mesh.writes.together(sync_points.SUMMON_END), torch.no_grad():
            for copy in copies:
                copy.write_back(mesh.world_group if rank0_only else None)


def unshard(module: _Module) -> _Module:
    """Turn a sharded module back into an ordinary one, in place, and return it.

    Given a part of a sharded model, it unshards all of that model.
    """
    models = models_of(module)
    are_all_here = models and models[0].world.schedule.try_sync(sync_points.UNSHARD)
    roots = [root for model in models if (root := model.root()) is not None]
    for model in models:
        model.finish_reduce()
        model.release()
        model.detach(keep_serving=not are_all_here)
    with torch.inference_mode(False):
        for param in weights_of(nn.ModuleList([module, *roots])):
            unshard_parameter(param)
    return module


class _Copy:
    """A whole copy of one parameter, which the parameter shows until it is put away."""

    def __init__(self, param: Tensor, with_grad: bool, device: torch.device, is_shown: bool) -> None:
        """A rank on which it is not shown still takes part in the gathers."""
        self.param = param
        self.with_grad = with_grad
        self.other: Tensor | None = None  # whichever contents the parameter does not show
        with torch.inference_mode(False):
            other = nn.Parameter(_copied(param, device), param.requires_grad)
            other.__class__ = getattr(param, "plain_class", None) or nn.Parameter
            if param.grad is not None and (with_grad or device == param.device):
                other.grad_dtype = None  # type: ignore[attr-defined]
                other.grad = _copied(param.grad, device) if with_grad else param.grad
            self._had_grad = other.grad is not None
            if not is_shown:
                return
            self.other = other
            swap_contents(param, other)
            if param.requires_grad:
                self._node = get_gradient_edge(param).node  # The hook lasts only while something holds the node.
                self._node.register_prehook(_refuse_backward)

    def put_away(self) -> None:
        if self.other is not None:
            swap_contents(self.param, self.other)

    def is_edited(self) -> bool:
        if self.other is None:
            return False
        return _differ(self.other, self.param) or (self.with_grad and _differ(self.other.grad, self.param.grad))

    def write_back(self, from_first_rank: Transport | None) -> None:
        param, values = self.param, self.other
        grad = None if values is None else values.grad
        is_cleared = grad is None and (self.with_grad or self._had_grad)
        if from_first_rank:
            values = _broadcast(values, param, from_first_rank)
            grad = _broadcast(grad, param, from_first_rank) if self.with_grad else None
            is_cleared = self.with_grad and grad is None
        assert values is not None
        param.data.copy_(values)
        if is_cleared:
            param.grad = None
        if grad is None or grad is param.grad:
            return
        if param.grad is not None:
            param.grad.copy_(grad)
        else:
            param.grad = shard_like(grad, param) if isinstance(param, ShardedTensor) else grad.to(param)


def _copied(tensor: Tensor, device: torch.device) -> Tensor:
    return full_tensor(tensor).to(device, copy=not isinstance(tensor, ShardedTensor))


def _differ(first: Tensor | None, second: Tensor | None) -> bool:
    if first is None or second is None:
        return first is not second
    first, second = full_tensor(first).cpu(), full_tensor(second).cpu()
    return first.numel() != second.numel() or first.itemsize != second.itemsize or bool(differ(first, second))


def _broadcast(tensor: Tensor | None, param: Tensor, group: Transport) -> Tensor | None:
    """The first rank's `tensor`, which is None or has the shape of `param`."""
    is_present = torch.tensor([tensor is not None], dtype=torch.uint8, device=group.device)
    group.broadcast([is_present])
    if not is_present.item():
        return None
    values = torch.empty(param.shape, dtype=param.dtype, device=group.device)
    if tensor is not None:
        values.copy_(tensor)
    group.broadcast([values])
    return values


def _refuse_backward(grads: object) -> None:
    raise RuntimeError(
        "Backward reached a weight that was used inside summon_full_params, where its gradient would not be averaged. "
        "Run that forward outside the block, or use torch.autograd.grad."
    )
