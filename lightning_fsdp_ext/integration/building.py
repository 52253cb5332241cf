"""`init_module(empty_init=True)`: a model whose weights take no memory until it is sharded.

Writes to a new parameter are recorded instead of made (see `unwritten.py`), and replayed when its values are needed,
as when it is sharded. Under DDP this context skips the functions of `torch.nn.init` and makes all other writes. So
here those functions draw from a generator of their own, and every other write and draw is the same as under DDP.

For example, `nn.Linear(4096, 4096)` records one `uniform_` for its weight. Sharding replays that, keeps the local
shard and frees the rest before it turns to the next weight. If a checkpoint is loaded first, nothing is replayed.
"""

from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.modules.module import (
    register_module_module_registration_hook,
    register_module_parameter_registration_hook,
)
from torch.overrides import TorchFunctionMode
from torch.utils.weak import WeakIdKeyDictionary

from lightning_fsdp_ext.checkpoint import hugging_face
from lightning_fsdp_ext.checkpoint.lazy import make_blank, make_computed
from lightning_fsdp_ext.engine import HOST, backend_of, torch_private, transformers

from .unwritten import Recorder, is_plain

# These reach a tensor's memory without an operator, so the recorder would not see them.
_RAW_ACCESS = {
    Tensor.numpy,
    Tensor.__array__,
    Tensor.__dlpack__,
    Tensor.data_ptr,
    Tensor.tolist,
    Tensor.apply_,
    Tensor.storage,
    Tensor.__reduce_ex__,
    Tensor.__repr__,
}


@contextmanager
def uninitialised() -> Iterator[None]:
    """On exit, each new parameter becomes a lazy tensor that replays its writes, or a blank one if it had none."""
    recorder = Recorder()
    mode = _EmptyInit(recorder)
    try:
        with (
            register_module_parameter_registration_hook(mode.note_parameter),
            register_module_module_registration_hook(mode.note_module),
            recorder,
            mode,
            _until_pretrained(mode.stop_recording),
        ):
            yield
        for param in list(mode.params):
            _defer(param, recorder)
    finally:
        for storage in list(recorder.records):
            recorder.end(storage)


def _until_pretrained(stop_recording: Callable[[], object]) -> AbstractContextManager[None]:
    """Recording stops at a `from_pretrained`. What is built on top, such as adapters, is small and needs its values."""
    return hugging_face.deferring(stop_recording) if transformers.is_imported() else nullcontext()


def _defer(param: Tensor, recorder: Recorder) -> None:
    """Hand the parameter's record over to a lazy tensor, if the parameter is the only user of its storage."""
    if not (is_plain(param) and param.numel() and param.is_contiguous()):
        return
    storage = param.untyped_storage()
    record = recorder.records.get(storage)
    if record is None:
        return
    # A parameter that shares its memory, as after `a.weight.data = b.weight.data`, must keep that memory.
    if record.nbytes != param.nbytes or torch_private.storage_users(storage) > 1:
        return
    del recorder.records[storage]
    if record.writes:
        make_computed(param, partial(record.read, param.dtype))
    else:
        make_blank(param)


class _EmptyInit(TorchFunctionMode):
    """Begins a record at `torch.empty` or a function of `torch.nn.init`, and ends it at a raw access to the memory."""

    def __init__(self, recorder: Recorder) -> None:
        super().__init__()
        self.params = WeakIdKeyDictionary()  # a weak set of the parameters that were made
        self._recorder = recorder
        self._is_recording = True
        with torch.random.fork_rng([]):
            self._seed = int(torch.randint(2**62, (), device=HOST))

    def stop_recording(self) -> None:
        self._is_recording = False

    def note_parameter(self, module: nn.Module, name: str, param: Tensor) -> None:
        self.params[param] = None
        if nn.parameter.is_lazy(param) or torch_private.has_python_dispatch(param) or param.layout is not torch.strided:
            return
        if is_plain(param):
            self._recorder.release(param.untyped_storage())
        else:  # The recorder does not watch a subclass.
            self._recorder.end(param.untyped_storage())

    def note_module(self, parent: nn.Module, name: str, module: nn.Module | None) -> None:
        """`copy.deepcopy` of a layer registers no parameter, so those are found when the layer is registered."""
        if module is not None:
            self.params.update(dict.fromkeys(module.parameters()))

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        used = self._recorder.storages_in((args, kwargs))
        released = [storage for storage in used if not storage.nbytes()]
        for storage in released:
            self._recorder.allocate(storage)  # Even a view checks that its storage is large enough.
        result = self._call(func, args, kwargs, used)
        if released:
            for storage in (*released, *self._recorder.storages_in(result)):
                self._recorder.release(storage)
        return result

    def _call(self, func: Any, args: Any, kwargs: dict[str, Any], used: list[torch.UntypedStorage]) -> Any:
        if func in _RAW_ACCESS:
            for storage in used:
                self._recorder.end(storage)
        if self._is_recording and getattr(func, "__module__", None) == "torch.nn.init":
            return self._initialise(func, args, kwargs)
        result = func(*args, **kwargs)
        if self._is_recording and func in (torch.empty, torch.empty_like) and is_plain(result):
            self._recorder.begin(result)
        return result

    def _initialise(self, func: Any, args: Any, kwargs: dict[str, Any]) -> Tensor:
        """Run a function of `torch.nn.init` with a seed of its own, so that the user's generator does not advance."""
        tensor = kwargs["tensor"] if "tensor" in kwargs else args[0]
        if tensor.is_meta:
            return func(*args, **kwargs)
        if torch_private.has_python_dispatch(tensor):
            return tensor
        if is_plain(tensor) and tensor.is_contiguous() and tensor.nbytes == tensor.untyped_storage().nbytes():
            self._recorder.begin(tensor)  # The whole storage is about to be overwritten.
        self._seed += 1
        self._recorder.advances_generator = False
        try:
            with backend_of(tensor.device).forked_random_state(self._seed):
                return func(*args, **{key: value for key, value in kwargs.items() if key != "generator"})
        finally:
            self._recorder.advances_generator = True
