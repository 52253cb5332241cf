"""Where a model is built: on the GPU, as under DDP, for as long as it fits there."""

import importlib.util
import sys
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, nullcontext
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.modules.module import register_module_parameter_registration_hook
from torch.overrides import TorchFunctionMode
from torch.utils.weak import WeakIdKeyDictionary

from lightning_fsdp_ext.checkpoint.lazy import LazyTensor, make_spilled
from lightning_fsdp_ext.engine import HOST, backend_of, spill


@contextmanager
def on_device(device: torch.device) -> Iterator[None]:
    """New tensors are made on `device` and draw from its generator. If it fills up, parameters move to the host."""
    if not backend_of(device).is_gpu:
        yield
        return
    mode = _Spilling(device)
    pretrained = _pretrained_on_host_if_too_large() if "transformers" in sys.modules else nullcontext()
    with device, register_module_parameter_registration_hook(mode.note), pretrained, mode:
        yield
    if mode.spilled:  # the model does not fit, so the rest of it would only be in the way of sharding
        _spill(mode.owners, device)


class _Spilling(TorchFunctionMode):
    """When an allocation fails, it moves finished parameters to the host and tries again."""

    def __init__(self, device: torch.device) -> None:
        super().__init__()
        self.owners = WeakIdKeyDictionary()  # each parameter, with the id of its module
        self.spilled = False
        self._device = device
        self._unfinished = 0  # the id of the module that got the latest parameter

    def note(self, module: nn.Module, name: str, param: Tensor) -> None:
        if not nn.parameter.is_lazy(param):
            self.owners[param] = self._unfinished = id(module)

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
    """Whether any has moved. An ordinary one still shows the GPU, and operators still run on it there."""
    ordinary = [param for param in params if type(param) in (nn.Parameter, LazyTensor) and param.device == device]
    moved = [make_spilled(param) for param in ordinary if param.layout is torch.strided]
    others = [param for param in params if type(param) not in (nn.Parameter, LazyTensor)]
    return bool(spill(others, device)) or any(moved)


@contextmanager
def _pretrained_on_host_if_too_large() -> Iterator[None]:
    """transformers loads onto the GPU from other threads, where `_Spilling` does not see its allocations fail."""
    from transformers import PreTrainedModel

    original = vars(PreTrainedModel)["from_pretrained"]

    def from_pretrained(cls: Any, *args: Any, **kwargs: Any) -> Any:
        if importlib.util.find_spec("accelerate"):  # without it, transformers refuses to load onto a GPU
            try:
                return original.__func__(cls, *args, **kwargs)
            except torch.OutOfMemoryError:
                pass  # The error's traceback holds what was loaded, so the next attempt starts outside this block.
        with HOST:
            return original.__func__(cls, *args, **kwargs)

    PreTrainedModel.from_pretrained = classmethod(from_pretrained)  # type: ignore[method-assign, assignment]
    try:
        yield
    finally:
        PreTrainedModel.from_pretrained = original  # type: ignore[method-assign]
