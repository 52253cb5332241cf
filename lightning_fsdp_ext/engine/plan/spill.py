"""Moves the parameters of a model that is not sharded yet to the host, when the GPU has no memory to spare."""

from collections.abc import Iterable

import torch
from torch import Tensor, nn

from ..compat.device import HOST, backend_of
from ..compat.torch_private import has_python_dispatch, storage_users

_HEADROOM = 0.1  # of the GPU, for NCCL and for the first shards


def spill(params: Iterable[Tensor], device: torch.device) -> list[Tensor]:
    """Move those on `device`, and return them.

    One whose storage has another user stays. That would keep the memory anyway, and must go on following the parameter.
    """
    moved: list[Tensor] = []
    for param in list(params):
        if param.device == device and param.layout is torch.strided and not has_python_dispatch(param):
            storage = param.untyped_storage()
            if storage.nbytes() and storage_users(storage) == 1:
                param.data = param.data.to(HOST)
                moved.append(param)
    return moved


def make_room(root: nn.Module, device: torch.device, for_a_copy: bool = False) -> None:
    """Sharding frees each whole parameter only after it has allocated that parameter's shard."""
    backend = backend_of(device)
    if not backend.is_gpu:
        return
    params = [param for param in root.parameters() if not nn.parameter.is_lazy(param)]
    sizes = [param.nbytes for param in params if param.layout is torch.strided and param.device == device]
    needed = sum(sizes) if for_a_copy else 2 * max(sizes, default=0)
    if sizes and backend.free_bytes() < needed + _HEADROOM * backend.capacity():
        spill(params, device)
        backend.empty_cache()
