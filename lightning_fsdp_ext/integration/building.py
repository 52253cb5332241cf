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
from lightning_fsdp_ext.engine.torch_compat import INITIALISERS, tree_leaves

from .._lightning import rank_zero_warn

_MAY_WRITE = re.compile(r".*[^_]_|__setitem__|numpy|__array__|__dlpack__|data_ptr")
_GIVES_NO_VALUES = re.compile(r"(_foreach_)?(mul|div|add|sub|clamp|requires_grad|detach|share_memory)_")


@contextmanager
def on_host(device: torch.device) -> Iterator[None]:
    """Not on `device`, where the whole model may not fit."""
    before = torch.get_rng_state()
    yield
    if device.type != "cpu" and not torch.equal(before, torch.get_rng_state()):
        rank_zero_warn(
            "fsdp_ext builds modules on the CPU, where DDP builds them on the GPU, so a seed gives other initial "
            "weights. If they are not loaded later and must be DDP's, build them under `with torch.device('cuda')`."
        )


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
    mode, params = _SkippingInitialisers(), WeakIdKeyDictionary()
    noting = register_module_parameter_registration_hook(lambda module, name, param: params.update({param: None}))
    with noting, mode, _until_pretrained(lambda: setattr(mode, "skips", False)):
        yield
    for param in list(params):
        if type(param) is nn.Parameter and param.is_cpu and param.numel() and param.untyped_storage() in mode.unwritten:
            make_blank(param)


def _until_pretrained(build_for_real: Callable[[], object]) -> AbstractContextManager[None]:
    """What is built on top of a pretrained model, such as adapters or a head, is small and needs its values."""
    return hugging_face.deferring(build_for_real) if "transformers" in sys.modules else nullcontext()


class _SkippingInitialisers(TorchFunctionMode):
    def __init__(self) -> None:
        super().__init__()
        self.skips = True
        self.unwritten = WeakIdKeyDictionary()  # storages, whose pages nothing has touched

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs, name = kwargs or {}, getattr(func, "__name__", "")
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
