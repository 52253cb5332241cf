"""Gives a tensor other contents, sharded or plain, while it stays the same object.

Optimizers, ties, hooks and the user's own dictionaries all refer to a parameter by identity. So sharding and unsharding
never replace a parameter. They swap its class and its C++ contents.
"""

from typing import Any

import torch
from torch import Tensor, nn

from ..compat.torch_private import PARAMETER_MARK, swap_tensors
from .local_shards import StorageView, full_tensor, shaped
from .whole import Lifetime, whole

# The attributes that belong to a tensor's contents. All others are the user's, and stay with the object.
INTERNAL = frozenset({"_storage", "_dense", "_source", "_memory", "_use", PARAMETER_MARK})


class Deferred(Tensor):
    """A tensor that reads its values on demand, as from a checkpoint. Sharding reads only the local shard."""

    is_common: bool  # Every rank would read the same values, so they need no broadcast.
    blank: Tensor | None  # the meta tensor that it stands for, if it has no values at all
    is_empty: bool  # It is blank, or its values are still to be computed by this rank's initialisers.
    needs_memory: bool  # It was written to, or another tensor shows some of its values and must follow it.

    def realise(self) -> None:
        """Become an ordinary tensor, which shares its memory with every tensor that shared its values."""
        raise NotImplementedError

    def give_memory(self) -> None:
        """Called ahead of `plain.data = self`."""
        raise NotImplementedError


def user_attributes(tensor: Tensor) -> dict[str, Any]:
    return {key: value for key, value in vars(tensor).items() if key not in INTERNAL}


def as_plain(tensor: Tensor, values: Tensor) -> Tensor:
    """`values`, with the class, the flag and the attributes that `tensor` would have if it were not sharded."""
    if isinstance(tensor, nn.Parameter):
        plain: Tensor = nn.Parameter(values, tensor.requires_grad)
    else:
        plain = values.requires_grad_(tensor.requires_grad)
    vars(plain).update(user_attributes(tensor))
    if isinstance(tensor, StorageView) and tensor.plain_class:
        plain.__class__ = tensor.plain_class
    return plain


def swap_contents(param: Tensor, other: Tensor) -> None:
    """Swap the contents and gradients of two leaves. `param` keeps its identity, flags, attributes and hooks."""
    other.requires_grad_(param.requires_grad)
    of_param, of_other = _take_internal(param), _take_internal(other)
    vars(param).update(of_other)
    vars(other).update(of_param)
    param.__class__, other.__class__ = type(other), type(param)
    swap_tensors(param, other)
    if isinstance(param, StorageView):
        setattr(param, PARAMETER_MARK, True)


def _take_internal(tensor: Tensor) -> dict[str, Any]:
    return {key: vars(tensor).pop(key) for key in INTERNAL if key in vars(tensor)}


def become(tensor: Tensor, values: Tensor) -> None:
    """Give a parameter or a buffer other contents. It stays a parameter, or a buffer."""
    is_parameter = isinstance(tensor, nn.Parameter)
    with torch.inference_mode(False):
        swap_contents(tensor, nn.Parameter(values, False) if is_parameter else values)
    if not is_parameter:
        vars(tensor).pop(PARAMETER_MARK, None)
    elif isinstance(tensor, Deferred):
        setattr(tensor, PARAMETER_MARK, True)


def unshard_parameter(param: Tensor, device: torch.device | None = None) -> None:
    """Turn a sharded parameter into an ordinary one, gradient included. Its views go on following it."""
    if isinstance(param, StorageView):
        plain = as_plain(param, sharing_memory_with(param, device or param.device))
        plain.grad = None if param.grad is None else full_tensor(param.grad).to(plain)
        swap_contents(param, plain)


def sharing_memory_with(tensor: Tensor, device: torch.device) -> Tensor:
    """A plain tensor that shares the memory of any tensor. A sharded one becomes rank-local for that, on `device`."""
    if not isinstance(tensor, StorageView):
        return tensor.detach()
    with torch.inference_mode(False):
        return shaped(whole(tensor._storage, Lifetime.FOREVER, device=device), tensor).data
