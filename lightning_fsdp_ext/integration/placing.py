"""Where a model is built: on the GPU, as under DDP, for as long as it fits there."""

import importlib.util
import sys
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.modules.module import register_module_parameter_registration_hook
from torch.overrides import TorchFunctionMode
from torch.utils.weak import WeakIdKeyDictionary

from lightning_fsdp_ext.engine.build.spill import spill
from lightning_fsdp_ext.engine.device import HOST, backend_of
from lightning_fsdp_ext.engine.torch_compat import tree_leaves, tree_map_only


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
        spill(mode.owners, device)


class _Spilling(TorchFunctionMode):
    """When an allocation fails, it moves finished parameters to the host and tries again."""

    def __init__(self, device: torch.device) -> None:
        super().__init__()
        self.owners = WeakIdKeyDictionary()  # each parameter, with the id of its module
        self.spilled = WeakIdKeyDictionary()  # the host storages of those that have moved
        self._device = device
        self._unfinished = 0  # the id of the module that got the latest parameter

    def note(self, module: nn.Module, name: str, param: Tensor) -> None:
        if not nn.parameter.is_lazy(param):
            self.owners[param] = self._unfinished = id(module)

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        try:
            return self._call(func, args, kwargs)
        except torch.OutOfMemoryError:
            finished = [param for param, owner in self.owners.items() if owner != self._unfinished]
            moved = spill(finished, self._device) or spill(self.owners, self._device)
            if not moved:
                raise
            self.spilled.update((param.untyped_storage(), None) for param in moved)
        return self.__torch_function__(func, types, args, kwargs)

    def _call(self, func: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        """The program takes a parameter that has moved for one on the GPU, so it may combine it with others there."""
        if not self.spilled:
            return func(*args, **kwargs)
        tensors = [leaf for leaf in tree_leaves((args, kwargs)) if isinstance(leaf, Tensor)]
        is_mixed = any(map(self._is_spilled, tensors)) and any(each.device == self._device for each in tensors)
        if not is_mixed or func.__name__ == "__set__":
            return func(*args, **kwargs)
        is_in_place = func.__name__ == "__setitem__" or (func.__name__[-1] == "_" and func.__name__[-2] != "_")
        if is_in_place and self._is_spilled(tensors[0]):
            args, kwargs = tree_map_only(Tensor, Tensor.cpu, (args, kwargs))
        else:
            args, kwargs = tree_map_only(Tensor, self._on_device, (args, kwargs))
        return func(*args, **kwargs)

    def _is_spilled(self, tensor: Tensor) -> bool:
        is_plain = type(tensor) in (Tensor, nn.Parameter) and tensor.layout is torch.strided
        return is_plain and tensor.untyped_storage() in self.spilled

    def _on_device(self, tensor: Tensor) -> Tensor:
        return tensor.to(self._device) if self._is_spilled(tensor) else tensor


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
