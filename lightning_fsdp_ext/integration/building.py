"""The contexts in which users build a model."""

import re
import sys
import traceback
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.modules.module import register_module_parameter_registration_hook
from torch.overrides import TorchFunctionMode
from torch.utils.weak import WeakIdKeyDictionary

from lightning_fsdp_ext.checkpoint import hugging_face
from lightning_fsdp_ext.checkpoint.lazy import make_blank
from lightning_fsdp_ext.engine.device import HOST
from lightning_fsdp_ext.engine.torch_compat import INITIALISERS, has_python_dispatch, tree_leaves

_MAY_WRITE = re.compile(r".*[^_]_|__setitem__|numpy|__array__|__dlpack__|data_ptr")
_GIVES_NO_VALUES = re.compile(r"(_foreach_)?(mul|div|add|sub|clamp|requires_grad|detach|share_memory)_")


@contextmanager
def on_meta_device() -> Iterator[None]:
    with (
        torch.device("meta"),
        ExitStack() as later,
        _until_pretrained(lambda: later.enter_context(torch.device("cpu"))),
    ):
        yield


@contextmanager
def uninitialised() -> Iterator[None]:
    """As under Fabric's DDP, which skips torch's initialisers, since programs go on to write weights before `setup`.

    A parameter that is left without values becomes blank. It takes no memory, and is initialised when it is sharded.
    """
    mode = _SkippingInitialisers()
    noting = register_module_parameter_registration_hook(mode.note)
    try:
        with noting, mode, _until_pretrained(lambda: setattr(mode, "skips", False)):
            yield
        mode.blank_unwritten()
    finally:
        for storage in list(mode.released):
            mode.restore(storage)


def _until_pretrained(build_for_real: Callable[[], object]) -> AbstractContextManager[None]:
    """What is built on top of a pretrained model, such as adapters or a head, is small and needs its values."""
    return hugging_face.deferring(build_for_real) if "transformers" in sys.modules else nullcontext()


class _SkippingInitialisers(TorchFunctionMode):
    def __init__(self) -> None:
        super().__init__()
        self.skips = True
        self.unwritten = WeakIdKeyDictionary()  # storages, whose pages nothing has touched
        # A GPU has no untouched pages. There an unwritten parameter has memory only while a function is using it.
        self.released = WeakIdKeyDictionary()  # their storages, with the sizes that they should have
        self._params = WeakIdKeyDictionary()

    def note(self, module: nn.Module, name: str, param: Tensor) -> None:
        self._params[param] = None
        if not _has_storage(param) or param.device == HOST:
            return
        storage = param.untyped_storage()
        if not _is_plain(param):  # a subclass does not become blank, so it needs its memory
            self.unwritten.pop(storage, None)
            self.restore(storage)
        elif self.unwritten.get(storage) == "empty":
            self._release(storage)

    def restore(self, storage: torch.UntypedStorage) -> None:
        if (nbytes := self.released.pop(storage, None)) is not None:
            torch.empty(nbytes, dtype=torch.uint8, device=storage.device)  # if the GPU is full, this makes room
            storage.resize_(nbytes)

    def blank_unwritten(self) -> None:
        for param in list(self._params):
            has_memory = type(param) is nn.Parameter and not param.is_meta and param.numel()
            if has_memory and param.untyped_storage() in self.unwritten:
                make_blank(param)

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        tensors = filter(_has_storage, tree_leaves((args, kwargs))) if self.released else ()
        needed = {storage for tensor in tensors if (storage := tensor.untyped_storage()) in self.released}
        for storage in needed:
            self.restore(storage)
        result = self._call(func, args, kwargs or {})
        for storage in needed:
            if storage in self.unwritten:
                self._release(storage)
        return result

    def _release(self, storage: torch.UntypedStorage) -> None:
        self.released.setdefault(storage, storage.nbytes())
        storage.resize_(0)

    def _call(self, func: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        name = getattr(func, "__name__", "")
        if self.skips and getattr(func, "__module__", None) == "torch.nn.init":
            if _is_plain(tensor := kwargs["tensor"] if "tensor" in kwargs else args[0]):
                self.unwritten[tensor.untyped_storage()] = "skipped"
            return tensor
        result = func(*args, **kwargs)
        if func in (torch.empty, torch.empty_like) and self.skips and _is_plain(result):
            self.unwritten[result.untyped_storage()] = "empty"
        is_write = _MAY_WRITE.fullmatch(name) and not _GIVES_NO_VALUES.fullmatch(name)
        for target in filter(
            _is_plain, tree_leaves([kwargs.get("out"), (args[:1] or kwargs.get("tensor")) if is_write else None])
        ):
            storage = target.untyped_storage()
            is_part = name == "__setitem__" or target.nbytes < storage.nbytes()
            # An initialiser runs again, so the part that it writes, such as a padding row, is not lost.
            if not (self.unwritten.get(storage) == "skipped" and is_part and _in_initialiser()):
                self.unwritten.pop(storage, None)
        return result


def _in_initialiser() -> bool:
    """Nothing but the stack says so."""
    return any(frame.f_code.co_name in (*INITIALISERS, "_init_weights") for frame, _ in traceback.walk_stack(None))


def _is_plain(value: Any) -> bool:
    return type(value) in (Tensor, nn.Parameter) and value.layout is torch.strided


def _has_storage(value: Any) -> bool:
    if not isinstance(value, Tensor) or nn.parameter.is_lazy(value):
        return False
    return value.layout is torch.strided and not has_python_dispatch(value)
