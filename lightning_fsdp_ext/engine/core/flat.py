"""Flat buffers: parameters of one dtype, end to end. Users never see one."""

import bisect
from typing import NamedTuple

import torch
from torch import Tensor

from ..layout import Layout, ShardSpec, memory_order
from ..tensor.local_shards import full_tensor


class Dtypes(NamedTuple):
    master: torch.dtype
    compute: torch.dtype
    reduce: torch.dtype
    gradient: torch.dtype


class Slot:
    """One parameter's range of a flat buffer."""

    def __init__(self, name: str, param: Tensor, spec: ShardSpec) -> None:
        self.name = name
        self.param = param
        self.spec = spec
        # It keeps its order in memory, such as channels_last.
        strides = memory_order(param.shape, param.stride()) is not None and param.stride()
        self.geometry = tuple(param.shape), strides or torch.empty(param.shape, device="meta").stride(), spec.offset
        self.was_frozen = not param.requires_grad
        self.node: torch.autograd.graph.Node | None = None  # where autograd delivers the gradient


class FlatBuffer:
    """Where some parameters lie. It holds no values."""

    def __init__(self, params: dict[str, Tensor], dtypes: Dtypes, ranks: int) -> None:
        self.dtypes = dtypes
        self.layout = Layout((param.numel() for param in params.values()), ranks)
        self.slots = [Slot(*item, spec) for item, spec in zip(params.items(), self.layout.specs, strict=True)]
        self._offsets = [spec.offset for spec in self.layout.specs]

    @property
    def is_trainable(self) -> bool:
        return any(slot.param.requires_grad for slot in self.slots)

    def slot_at(self, offset: int) -> Slot:
        return self.slots[bisect.bisect(self._offsets, offset) - 1]


def dense(slot: Slot, grad: Tensor) -> Tensor:
    if grad.layout is not torch.strided:
        raise RuntimeError(f"{slot.name} got a sparse gradient, which cannot be sharded. Use sparse=False.")
    return full_tensor(grad) if grad.requires_grad or type(grad) is not Tensor else grad
