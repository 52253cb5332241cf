"""Builds a model on the GPU, as under DDP, for as long as it fits there.

Initialisers must draw from the GPU's generator to give DDP's weights, but a model that needs sharding may not fit on
one GPU. So when an allocation fails, finished parameters are spilled: their values move to the host, while their
`.device` stays the GPU. A model that fits is never spilled.

For example, block 30 of 40 runs out of memory. Blocks 0 to 29 are spilled, and block 30 is built on the second try.
"""

from collections.abc import Iterable, Iterator
from contextlib import contextmanager, nullcontext
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.modules.module import register_module_parameter_registration_hook
from torch.overrides import TorchFunctionMode
from torch.utils.weak import WeakIdKeyDictionary

from lightning_fsdp_ext.checkpoint.lazy import LazyTensor, make_spilled
from lightning_fsdp_ext.engine import backend_of, spill, transformers


@contextmanager
def on_device(device: torch.device) -> Iterator[None]:
    """New tensors are made on `device` and draw from its generator. If it fills up, parameters move to the host."""
    if not backend_of(device).is_gpu:
        yield
        return
    mode = _Spilling(device)
    pretrained = transformers.loading_on_host_if_too_large() if transformers.is_imported() else nullcontext()
    with device, register_module_parameter_registration_hook(mode.note_parameter), pretrained, mode:
        yield
    if mode.spilled:  # The model does not fit, and sharding needs the memory that the rest of it takes.
        _spill(mode.owners, device)


class _Spilling(TorchFunctionMode):
    """When an allocation fails, this mode spills parameters and tries again. The module being built goes last."""

    def __init__(self, device: torch.device) -> None:
        super().__init__()
        self.owners = WeakIdKeyDictionary()  # each parameter, with the id of its module
        self.spilled = False
        self._device = device
        self._unfinished = 0  # the id of the module that got the latest parameter

    def note_parameter(self, module: nn.Module, name: str, param: Tensor) -> None:
        if not nn.parameter.is_lazy(param):
            self._unfinished = id(module)
            self.owners[param] = id(module)

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        try:
            return func(*args, **kwargs)
        except torch.OutOfMemoryError:
            finished = [param for param, owner in self.owners.items() if owner != self._unfinished]
            if not (_spill(finished, self._device) or _spill(self.owners, self._device)):
                raise
            self.spilled = True
        return self.__torch_function__(func, types, args, kwargs)


def _spill(params: Iterable[Tensor], device: torch.device) -> bool:
    """Returns whether any values have moved. Operators on a spilled plain parameter still run on the GPU."""
    any_moved = False
    subclasses = []
    for param in list(params):
        if type(param) not in (nn.Parameter, LazyTensor):
            subclasses.append(param)
        elif param.device == device and param.layout is torch.strided:
            any_moved |= make_spilled(param)
    return bool(spill(subclasses, device)) or any_moved
