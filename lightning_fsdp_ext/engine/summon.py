"""Whole weights and gradients, for a while or for good."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import TypeVar

import torch
from torch import Tensor, nn
from torch.autograd.graph import get_gradient_edge

from .comm.transport import Transport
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
    params = [part for layer in (module.modules() if recurse else [module]) for part in own_weights(layer)]
    params = list(dict.fromkeys(params))
    together = writeback and mesh.schedule.try_rendezvous(f"summon_full_params on {len(params)} parameters")
    for model in models:
        model.residency.valley.clear()
        if with_grads:
            model.finish_reduce()
    shown = not rank0_only or mesh.world_group.rank == 0
    copies: list[_Copy] = []
    try:
        with mesh.schedule.noting_out_of_memory():
            for param in params:
                copies.append(_Copy(param, with_grads, offload_to_cpu, shown))
            with mesh.phases.begin(SUMMONED):
                yield
    finally:
        for copy in copies:
            copy.put_away()
    # A rank that is alone may look, since the others serve it. It may not write.
    if together or (writeback and any(copy.is_edited() for copy in copies)):
        with mesh.writes.together("the end of summon_full_params, which writes edits back"), torch.no_grad():
            for copy in copies:
                copy.write_back(mesh.world_group if rank0_only else None)


def unshard(module: _Module) -> _Module:
    """Turn a sharded module back into an ordinary one, in place, and return it.

    Given a part of a sharded model, it unshards all of that model.
    """
    models = models_of(module)
    # A rank that is alone goes on serving its shards.
    together = bool(models) and models[0].world.schedule.try_rendezvous("unshard")
    roots: list[nn.Module] = [root for model in models if (root := model.root()) is not None]
    for model in models:
        model.finish_reduce()
        model.release()
        model.detach(alone=not together)
    with torch.inference_mode(False):
        for param in weights_of(nn.ModuleList([module, *roots])):
            unshard_parameter(param)
    return module


class _Copy:
    """A whole copy of one parameter, which the parameter shows until it is put away."""

    def __init__(self, param: Tensor, with_grad: bool, offload: bool, shown: bool) -> None:
        self.param = param
        self.with_grad = with_grad
        self.other: Tensor | None = None  # whichever contents the parameter does not show
        with torch.inference_mode(False):
            device = torch.device("cpu") if offload else param.device
            other = nn.Parameter(_copied(param, device), param.requires_grad)
            other.__class__ = getattr(param, "plain_class", None) or nn.Parameter
            if param.grad is not None and (with_grad or device == param.device):
                other.grad_dtype = None  # type: ignore[attr-defined]
                other.grad = _copied(param.grad, device) if with_grad else param.grad
            self._had_grad = other.grad is not None
            if shown:
                self.other = other
                swap_contents(param, other)
                if param.requires_grad:
                    self._node = get_gradient_edge(param).node
                    self._node.register_prehook(_refuse_backward)

    def put_away(self) -> None:
        if self.other is not None:
            swap_contents(self.param, self.other)

    def is_edited(self) -> bool:
        if self.other is None:
            return False
        return _differ(self.other, self.param) or (self.with_grad and _differ(self.other.grad, self.param.grad))

    def write_back(self, from_first: Transport | None) -> None:
        param = self.param
        values, grad = (None, None) if self.other is None else (self.other, self.other.grad)
        cleared = grad is None and (self.with_grad or self._had_grad)
        if from_first:
            values = _from_first_rank(values, param, from_first)
            grad = _from_first_rank(grad, param, from_first) if self.with_grad else None
            cleared = self.with_grad and grad is None
        assert values is not None
        param.data.copy_(values)
        if cleared:
            param.grad = None
        elif grad is not None and grad is not param.grad:
            if param.grad is not None:
                param.grad.copy_(grad)
            else:
                param.grad = shard_like(grad, param) if isinstance(param, ShardedTensor) else grad.to(param)


def _copied(tensor: Tensor, device: torch.device) -> Tensor:
    return full_tensor(tensor).to(device, copy=not isinstance(tensor, ShardedTensor))


def _differ(first: Tensor | None, second: Tensor | None) -> bool:
    if first is None or second is None:
        return first is not second
    first, second = (full_tensor(tensor).cpu().reshape(-1).view(torch.uint8) for tensor in (first, second))
    return not torch.equal(first, second)


def _from_first_rank(tensor: Tensor | None, param: Tensor, transport: Transport) -> Tensor | None:
    present = torch.tensor([tensor is not None], dtype=torch.uint8, device=transport.device)
    transport.broadcast([present])
    if not present.item():
        return None
    values = torch.empty(param.shape, dtype=param.dtype, device=transport.device)
    if tensor is not None:
        values.copy_(tensor)
    transport.broadcast([values])
    return values


def _refuse_backward(grads: object) -> None:
    raise RuntimeError(
        "Backward reached a weight that was used inside summon_full_params, where its gradient would not be averaged. "
        "Run that forward outside the block, or use torch.autograd.grad."
    )
