"""Gives a tensor other contents, sharded or plain, while it stays the same object."""

from typing import Any

import torch
from torch import Tensor, nn

from ..compat.torch_private import PARAMETER_MARK, swap_tensors
from .local_shards import StorageView, full_tensor, shaped

# Attributes that are not the user's.
INTERNAL = frozenset({"_storage", "_dense", "_source", "_memory", "_use", PARAMETER_MARK})


class Deferred(Tensor):
    """A tensor that reads its values on demand, as from a checkpoint. Sharding reads only this rank's piece."""

    is_common: bool  # every rank would read the same values, so they need no broadcast
    blank: Tensor | None  # the meta tensor that it stands for, if it has no values at all
    is_empty: bool  # it is blank, or its values are still to be computed by this rank's initialisers
    needs_memory: bool  # it was written to, or another tensor shows some of its values and must follow it

    def realise(self) -> None:
        """Become an ordinary tensor, which shares its memory with every tensor that shared its values."""
        raise NotImplementedError

    def give_memory(self) -> None:
        """Ahead of `plain.data = self`."""
        raise NotImplementedError


def user_attributes(tensor: Tensor) -> dict[str, Any]:
    return {key: value for key, value in vars(tensor).items() if key not in INTERNAL}


def as_plain(tensor: Tensor, values: Tensor) -> Tensor:
    """`values` in the role of `tensor`."""
    wanted = tensor.requires_grad
    plain = nn.Parameter(values, wanted) if isinstance(tensor, nn.Parameter) else values.requires_grad_(wanted)
    vars(plain).update(user_attributes(tensor))
    if isinstance(tensor, StorageView) and tensor.plain_class:
        plain.__class__ = tensor.plain_class
    return plain


def swap_contents(param: Tensor, other: Tensor) -> None:
    """Swap the contents and gradients of two leaves. `param` keeps its identity, flags, attributes and hooks."""
    other.requires_grad_(param.requires_grad)
    held = [{key: vars(tensor).pop(key) for key in INTERNAL if key in vars(tensor)} for tensor in (param, other)]
    vars(param).update(held[1])
    vars(other).update(held[0])
    param.__class__, other.__class__ = type(other), type(param)
    swap_tensors(param, other)
    if isinstance(param, StorageView):
        setattr(param, PARAMETER_MARK, True)


def become(tensor: Tensor, values: Tensor) -> None:
    """Give a parameter or buffer other contents. It stays the same object, so ties survive."""
    is_parameter = isinstance(tensor, nn.Parameter)
    with torch.inference_mode(False):
        swap_contents(tensor, nn.Parameter(values, False) if is_parameter else values)
    if is_parameter and isinstance(tensor, Deferred):
        setattr(tensor, PARAMETER_MARK, True)
    elif not is_parameter:
        vars(tensor).pop(PARAMETER_MARK, None)


def unshard_parameter(param: Tensor, device: torch.device | None = None) -> None:
    """Turn a sharded parameter into an ordinary one, gradient included. Its views go on following it."""
    if isinstance(param, StorageView):
        plain = as_plain(param, made_whole(param, device or param.device))
        plain.grad = None if param.grad is None else full_tensor(param.grad).to(plain)
        swap_contents(param, plain)


def made_whole(tensor: Tensor, device: torch.device) -> Tensor:
    if not isinstance(tensor, StorageView):
        return tensor.detach()
    with torch.inference_mode(False):
        tensor._storage.make_rank_local(device)
        return shaped(tensor._storage.local_shard, tensor).data
