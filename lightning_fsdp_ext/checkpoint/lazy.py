"""A tensor whose values are read on demand, so that each rank fetches only its piece of a saved weight.

It behaves as an ordinary tensor. Views stay lazy, a read fetches the range that it shows, and the first write
brings the whole into memory.
"""

import weakref
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode
from torch.utils.weak import WeakIdKeyDictionary

from lightning_fsdp_ext.engine import HOST, Deferred, as_plain, become, extent, ops, patch_torch, torch_private

from .files import OpenFile

Reader = Callable[[slice], Tensor]  # a range of the flattened values; the result is never written to
_from_file = WeakIdKeyDictionary()  # plain tensors that all ranks have loaded alike, each with its `_Loaded`
_converting: list[None] = []


class _Loaded(NamedTuple):
    version: int
    mapped: OpenFile | None


class Waiting(NamedTuple):
    """Labels a checkpoint's tensor that is to be sharded like a weight, and every copy that is made of it meanwhile."""

    position: int
    weight: str


_waiting: "weakref.WeakKeyDictionary[Source, Waiting]" = weakref.WeakKeyDictionary()


@dataclass(eq=False)
class Source:
    read: Reader
    numel: int
    dtype: torch.dtype
    values: Tensor | None = None  # all of them, once something was written
    blank: Tensor | None = None  # the meta tensor that it stands for, if it has no values to read
    device: torch.device = HOST
    is_common: bool = True  # whether `read` gives all ranks the same
    _tensors: WeakIdKeyDictionary = field(default_factory=WeakIdKeyDictionary, init=False)

    def add(self, tensor: Tensor) -> None:
        self._tensors[tensor] = None

    def tensors(self) -> "list[LazyTensor]":
        """Those that show it now. A tensor can get other contents and stay the same object."""
        return [each for each in list(self._tensors) if isinstance(each, LazyTensor) and each._source is self]

    def fetch(self, span: slice) -> Tensor:
        if self.values is not None:
            return self.values[span]
        if span.start >= span.stop:
            return torch.empty(0, dtype=self.dtype, device=self.device)
        return self.read(span).to(self.device, self.dtype)


class LazyTensor(Deferred):
    _source: Source

    @property
    def is_common(self) -> bool:  # type: ignore[override]
        return self._source.values is None and self._source.is_common

    @property
    def is_empty(self) -> bool:  # type: ignore[override]
        return self._source.values is None and not self._source.is_common

    @property
    def needs_memory(self) -> bool:  # type: ignore[override]
        if self._source.values is not None:
            return True
        own = _span(self)
        others = [_span(each) for each in self._source.tensors() if each is not self]
        return any(other.start < own.stop and own.start < other.stop for other in others)

    @property
    def blank(self) -> Tensor | None:  # type: ignore[override]
        return self._source.blank if self._source.values is None else None

    def realise(self) -> None:
        _make_writable(self)
        _become(self, _shown(self).data)

    def give_memory(self) -> None:
        _make_writable(self)
        with torch_private.without_torch_function(), torch_private.without_dispatch():
            torch_private.set_data(self, _shown(self))

    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        with torch_private.without_torch_function():
            if func is Tensor.copy_ and (args[0].device.type == "meta" or _can_defer(args[0], args[1], False)):
                return _defer_copy(*args[:2])
            return func(*args, **(kwargs or {}))

    @classmethod
    def __torch_dispatch__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        op, first, kwargs = ops.describe(func), args[0], kwargs or {}
        if op.kind is ops.Kind.COMPOSITE:
            return func.decompose(*args, **kwargs)
        if op.kind is ops.Kind.VIEW:
            flat = torch.empty(first._source.numel, dtype=first.dtype, device="meta")
            views = func(flat.as_strided(first.shape, first.stride(), first.storage_offset()), *args[1:], **kwargs)
            if not isinstance(views, Tensor) or views.dtype == first.dtype:
                return torch_private.tree_map_only(Tensor, lambda view: _view(first._source, view, type(first)), views)
        # Converting a model must not read it.
        if op.name in (torch_private.TO_COPY, "clone"):
            dtype = kwargs.get("dtype") or first.dtype
            device = _with_index(kwargs.get("device") or first.device)
            is_converted = (dtype, device) != (first.dtype, first.device) and device in (first.device, HOST)
            keeps_order = kwargs.get("memory_format") in (None, torch.preserve_format)
            if (is_converted and _is_unread(first)) or (is_waiting(first) and keeps_order and device.type != "meta"):
                return _unread_copy(first, dtype, device)
        if (put_off := _put_off(func, op, args, kwargs) if _converting else None) is not None:
            return put_off
        named = {**dict(zip(op.arguments, args, strict=False)), **kwargs}
        torch_private.tree_map_only(LazyTensor, _make_writable, [named.get(name) for name in op.written])
        torch_private.tree_map_only(LazyTensor, _keep_if_computing, (args, kwargs))
        args, kwargs = torch_private.tree_map_only(LazyTensor, _shown, (args, kwargs))
        result = func(*args, **kwargs)
        return named[op.returned[0]] if len(op.returned) == 1 else result

    @property  # type: ignore[override]
    def data(self) -> Tensor:
        return self.detach()

    @data.setter
    def data(self, value: Tensor) -> None:
        _become(self, value.detach())

    def cpu(self, *args: Any, **kwargs: Any) -> Tensor:  # type: ignore[override]
        return Tensor.cpu(self.clone())

    def numpy(self, *, force: bool = False) -> Any:
        _make_writable(self)
        return _shown(self).numpy(force=force)

    def tolist(self) -> Any:
        return _shown(self).tolist()

    def untyped_storage(self) -> Any:
        _make_writable(self)
        return _shown(self).untyped_storage()

    def data_ptr(self) -> int:
        _make_writable(self)
        return _shown(self).data_ptr()

    def __repr__(self) -> str:  # type: ignore[override]
        return f"LazyTensor(shape={tuple(self.shape)}, dtype={self.dtype})"

    def __reduce_ex__(self, protocol: Any) -> Any:
        values = read(self) if self.blank is None else self.blank.detach()
        return as_plain(self, values).__reduce_ex__(protocol)

    def __deepcopy__(self, memo: dict[int, Any]) -> Tensor:
        if _is_unread(self) or is_waiting(self):
            return as_plain(self, _unread_copy(self, self.dtype, self.device))
        return as_plain(self, read(self))


class PretrainedTensor(LazyTensor):
    """For the user's own `load_state_dict`, which would warn that copying anything else to a meta tensor is a no-op."""

    is_meta = True


class DeferredCopies(TorchFunctionMode):
    """Under this mode `load_state_dict` leaves an unsharded parameter lazy, and drops its old values."""

    def __init__(self, of_ordinary: bool) -> None:
        """Unless it is `of_ordinary` parameters too, a module that has values keeps ordinary ones."""
        super().__init__()
        self._of_ordinary = of_ordinary

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func is Tensor.copy_ and _can_defer(args[0], args[1], self._of_ordinary):
            return _defer_copy(*args[:2])
        return func(*args, **(kwargs or {}))


def lazy(
    reader: Reader,
    shape: Sequence[int],
    dtype: torch.dtype,
    kind: type[LazyTensor] = LazyTensor,
    device: torch.device = HOST,
) -> LazyTensor:
    like = torch.empty(shape, dtype=dtype, device="meta")
    return _view(Source(reader, like.numel(), dtype, device=device), like, kind)


def make_blank(tensor: Tensor) -> None:
    """It looks like an ordinary tensor and takes no memory. Unless it is written, sharding takes it for a meta one."""
    like = tensor.detach() if tensor.device.type == "meta" else torch.empty_like(tensor, device="meta")
    _become(tensor, _blank(like, _real_device(tensor)))


def make_computed(tensor: Tensor, reader: Reader) -> None:
    """It frees its memory. `reader` computes its values, which may differ from rank to rank."""
    computed = lazy(reader, tensor.shape, tensor.dtype, device=tensor.device)
    computed._source.is_common = False
    _become(tensor, computed)


def make_spilled(param: Tensor) -> bool:
    """Keep a parameter's values on the host, while it goes on showing the GPU. False if that would free nothing."""
    values = param._source.values if isinstance(param, LazyTensor) else param
    if values is None or values.device == HOST or not values.is_contiguous():
        return False
    if not values.untyped_storage().nbytes() or torch_private.storage_users(values.untyped_storage()) > 1:
        return False
    reader = values.detach().to(HOST).view(-1).__getitem__
    if isinstance(param, LazyTensor):
        source = param._source
        source.read, source.values, source.blank, source.is_common = reader, None, None, False
    else:
        make_computed(param, reader)
    return True


def make_waiting(tensor: Tensor, label: Waiting) -> None:
    """Until `take_waiting`, copying it or moving it to a GPU reads nothing."""
    waiting = lazy(_reader(tensor.data), tensor.shape, tensor.dtype)
    _waiting[waiting._source] = label
    _become(tensor, waiting)


def is_waiting(tensor: Any) -> bool:
    if not (isinstance(tensor, LazyTensor) and tensor._source in _waiting):
        return False
    return tensor.is_common and tensor.is_contiguous() and tensor.numel() == tensor._source.numel


def take_waiting() -> list[tuple[Waiting, list[LazyTensor]]]:
    """Each waiting tensor that is still alive, as a list of its aliases, in the order in which they were made."""
    groups = [(label, source.tensors()) for source, label in list(_waiting.items())]
    _waiting.clear()
    return [(label, aliases) for label, aliases in groups if aliases]


@contextmanager
def converting() -> Iterator[None]:
    """Meanwhile, on any thread, an operation on unread tensors gives another, and runs when that is read."""
    _converting.append(None)
    try:
        yield
    finally:
        _converting.pop()


def read(tensor: Tensor) -> Tensor:
    """A copy in ordinary memory, which depends on no file."""
    return (_shown(tensor) if isinstance(tensor, LazyTensor) else tensor.detach()).clone()


def note_common(tensors: Iterable[Any], mapped: OpenFile | None = None) -> None:
    """All ranks have these tensors from the same file. If that is `mapped`, they would show any change to it."""
    for tensor in tensors:
        if type(tensor) is Tensor:
            _from_file[tensor] = _Loaded(torch_private.version(tensor), mapped)


def is_common(tensor: Any) -> bool:
    if isinstance(tensor, LazyTensor):
        return tensor.is_common
    return (
        type(tensor) is Tensor and tensor in _from_file and _from_file[tensor].version == torch_private.version(tensor)
    )


def _zeros(span: slice) -> Tensor:
    return torch.zeros(span.stop - span.start, dtype=torch.bool, device="cpu")


def _is_unread(tensor: Any) -> bool:
    """Of parameters and of blank buffers. Any other tensor that is converted or copied is meant to be used."""
    if not isinstance(tensor, LazyTensor) or tensor._source.values is not None:
        return False
    return isinstance(tensor, nn.Parameter) or tensor.blank is not None


def _unread_copy(tensor: LazyTensor, dtype: torch.dtype, device: torch.device) -> LazyTensor:
    if tensor.blank is not None:
        return _blank(tensor.blank.to(dtype), device)
    copy = lazy(_reader(tensor), tensor.shape, dtype, device=device)
    copy._source.is_common = tensor._source.is_common
    if is_waiting(tensor):
        _waiting[copy._source] = _waiting[tensor._source]
    return copy


def _blank(like: Tensor, device: torch.device) -> LazyTensor:
    return _view(Source(_zeros, like.numel(), like.dtype, blank=like, device=device, is_common=False), like, LazyTensor)


def _put_off(func: Any, op: ops.Op, args: Any, kwargs: dict[str, Any]) -> LazyTensor | None:
    tensors = [leaf for leaf in torch_private.tree_leaves((args, kwargs)) if isinstance(leaf, Tensor)]
    is_random = torch.Tag.nondeterministic_seeded in func.tags
    if op.written or is_random or str(kwargs.get("device", "cpu")) != "cpu":
        return None
    if not all(isinstance(tensor, LazyTensor) and tensor.is_common for tensor in tensors):
        return None
    args, kwargs = torch_private.tree_map_only(
        LazyTensor, lambda t: _view(replace(t._source), t, LazyTensor), (args, kwargs)
    )
    try:
        on_meta = torch_private.tree_map_only(
            Tensor, lambda t: torch.empty_strided(t.shape, t.stride(), dtype=t.dtype, device="meta"), args
        )
        like = func(*on_meta, **{key: value for key, value in kwargs.items() if key != "device"})
    except (RuntimeError, NotImplementedError):  # its result depends on the values
        return None
    if not (isinstance(like, Tensor) and like.is_contiguous() and like.numel()):
        return None
    if op.name == torch_private.TO_COPY:
        return lazy(_reader(args[0]), like.shape, like.dtype)
    return lazy(partial(_computed, func, args, kwargs, like), like.shape, like.dtype)


def _computed(func: Any, args: Any, kwargs: dict[str, Any], like: Tensor, span: slice) -> Tensor:
    """Experts are joined by `stack` and `cat`, and a rank needs only some of them."""
    start, aten = 0, torch.ops.aten
    if func in (aten.stack.default, aten.cat.default):
        row, dim = like.stride(0), [*args, kwargs.get("dim", 0)][1] % like.ndim
        rows = slice(span.start // row, -(-span.stop // row))
        if dim and all(part.ndim >= like.ndim - 1 and part.numel() for part in args[0]):
            args, start = ([part[rows] for part in args[0]], *args[1:]), rows.start * row
        elif not dim and func is aten.stack.default:
            args, start = (args[0][rows], *args[1:]), rows.start * row
    args, kwargs = torch_private.tree_map_only(LazyTensor, _shown, (args, kwargs))
    return func(*args, **kwargs).reshape(-1)[span.start - start : span.stop - start]


def _can_defer(target: Tensor, values: Any, of_ordinary: bool) -> bool:
    if target.device.type == "meta":
        return type(values) in (Tensor, nn.Parameter, LazyTensor)
    # Deferring gives the target new contents, which would cut it off from the tensors that share its memory.
    if isinstance(target, LazyTensor):
        return _is_unread(target) and not target.needs_memory and is_common(values)
    if not (of_ordinary and type(target) is nn.Parameter and is_common(values)):
        return False
    if not (target.is_cpu and target.is_contiguous() and target.grad is None):
        return False
    storage = target.untyped_storage()
    return (
        torch_private.storage_users(storage) == 1 and storage.resizable()
    )  # NumPy's memory, or a file's, cannot be resized


@torch.inference_mode(False)
def _defer_copy(target: Tensor, values: Tensor) -> Tensor:
    device = _real_device(target)
    if is_common(values):
        reader = _reader(values.detach().expand(target.shape))
        if values in _from_file and (mapped := _from_file[values].mapped):
            reader = partial(_read_unchanged, mapped, reader)
        _become(target, lazy(reader, target.shape, target.dtype, device=device))
    elif values.device.type != "meta":
        _become(target, torch.empty(target.shape, dtype=target.dtype, device=device).copy_(values.detach()))
    return target


def _read_unchanged(file: OpenFile, reader: Reader, span: slice) -> Tensor:
    file.check_unchanged()
    return reader(span)


def _reader(tensor: Tensor) -> Reader:
    if isinstance(tensor, LazyTensor):
        source, start = replace(tensor._source), int(tensor.storage_offset())  # blind to later writes
        if tensor.is_contiguous():
            return lambda span: source.fetch(slice(start + span.start, start + span.stop))
        view = _view(source, tensor, LazyTensor)
        return lambda span: _shown(view).reshape(-1)[span]
    return tensor.reshape(-1).__getitem__


def _view(source: Source, like: Tensor, kind: type[LazyTensor]) -> LazyTensor:
    geometry: dict[str, Any] = {"strides": like.stride(), "storage_offset": like.storage_offset(), "dtype": like.dtype}
    tensor = torch_private.wrapper_tensor(kind, like.shape, device=source.device, **geometry)
    tensor._source = source
    source.add(tensor)
    patch_torch()  # `plain.data = tensor` would otherwise leave `plain` with no memory
    return tensor


def _become(tensor: Tensor, values: Tensor) -> None:
    become(tensor, values)
    if isinstance(tensor, LazyTensor):
        tensor._source.add(tensor)


def _span(tensor: LazyTensor) -> slice:
    """The range of its source's values that it lies in."""
    start = int(tensor.storage_offset())
    return slice(start, start + extent(tensor.shape, tensor.stride()) if tensor.numel() else start)


def _shown(tensor: LazyTensor) -> Tensor:
    flat = tensor._source.fetch(_span(tensor))
    return flat.as_strided(tensor.shape, tensor.stride())


@torch.inference_mode(False)
def _make_writable(tensor: LazyTensor) -> None:
    source = tensor._source
    if source.values is None:
        source.values = source.fetch(slice(0, source.numel)).clone()


def _keep_if_computing(tensor: LazyTensor) -> None:
    """A module that runs unsharded, as a teacher does, must not upload or initialise its weights in each call."""
    if (tensor.device != HOST or tensor.is_empty) and isinstance(tensor, nn.Parameter) and tensor.blank is None:
        _make_writable(tensor)


def _with_index(device: torch.device) -> torch.device:
    """`.to("cuda")` names no GPU, and a tensor's device must."""
    return torch.empty(0, device=device).device


def _real_device(tensor: Tensor) -> torch.device:
    return HOST if tensor.device.type == "meta" else tensor.device
