"""A tensor whose values are read on demand, so that each rank reads only its local shard of a weight.

A `LazyTensor` is a strided view of a `Source`, as an ordinary tensor is of a storage, and it behaves as an ordinary
tensor would. Views stay lazy, a read fetches only the range that the view covers, and the first write brings the whole
source into memory, where all its views share it.

For example, if `w` is a lazy 4x6 tensor, `w[1]` reads nothing, `w[1].sum()` reads elements 6 to 11, and `w[1].mul_(2)`
reads all 24 and keeps them.

Besides a checkpoint's tensors, there are three kinds:
- A *blank* tensor has no values. It shows a real device, and sharding treats it as a meta tensor.
- A *computed* tensor gets its values from a function of this rank's, so they may differ between ranks.
- A *waiting* tensor is a checkpoint's derived tensor that will be sharded like a weight (see `derived.py`).
"""

import weakref
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.utils.weak import WeakIdKeyDictionary

from lightning_fsdp_ext.engine import HOST, Deferred, as_plain, become, extent, ops, patch_torch, torch_private

from . import loaded
from .files import OpenFile

Reader = Callable[[slice], Tensor]  # Returns a range of the flattened values. The result is never written to.
Interceptor = Callable[[Any, Any, dict[str, Any]], Tensor | None]  # (operator, args, kwargs) -> result, or None
_interceptors: list[Interceptor] = []


class Waiting(NamedTuple):
    """The label of a waiting tensor. Its copies get the same label."""

    position: int  # among the checkpoint's waiting tensors
    weight: str  # the name of the weight to shard it like


_waiting: "weakref.WeakKeyDictionary[Source, Waiting]" = weakref.WeakKeyDictionary()


@dataclass(eq=False)
class Source:
    """The flat values behind a lazy tensor and its views."""

    read: Reader
    numel: int
    dtype: torch.dtype
    values: Tensor | None = None  # the whole source, once it has been written to
    blank: Tensor | None = None  # the meta tensor that it stands for, if it has no values to read
    device: torch.device = HOST
    is_common: bool = True  # whether `read` gives the same values on all ranks
    _tensors: WeakIdKeyDictionary = field(default_factory=WeakIdKeyDictionary, init=False)

    def add(self, tensor: Tensor) -> None:
        self._tensors[tensor] = None

    def tensors(self) -> "list[LazyTensor]":
        """The tensors that view this source now. `become` may have given a former one other contents."""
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
        _become(self, values_of(self).data)

    def give_memory(self) -> None:
        _make_writable(self)
        with torch_private.without_torch_function(), torch_private.without_dispatch():
            torch_private.set_data(self, values_of(self))

    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        with torch_private.without_torch_function():
            if func is Tensor.copy_:
                target, values = args[:2]
                if target.device.type == "meta" or can_defer_copy(target, values):
                    return defer_copy(target, values)
            return func(*args, **(kwargs or {}))

    @classmethod
    def __torch_dispatch__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        kwargs = kwargs or {}
        op = ops.describe(func)
        if op.kind is ops.Kind.COMPOSITE:
            return func.decompose(*args, **kwargs)
        result = None
        if op.kind is ops.Kind.VIEW:
            result = _lazy_views(func, args, kwargs)
        elif op.name in (torch_private.TO_COPY, "clone"):
            result = _lazy_conversion(args[0], kwargs)
        if result is None and _interceptors:
            result = _interceptors[-1](func, args, kwargs)
        if result is None:
            result = _run_on_values(func, op, args, kwargs)
        return result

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
        return values_of(self).numpy(force=force)

    def tolist(self) -> Any:
        return values_of(self).tolist()

    def untyped_storage(self) -> Any:
        _make_writable(self)
        return values_of(self).untyped_storage()

    def data_ptr(self) -> int:
        _make_writable(self)
        return values_of(self).data_ptr()

    def __repr__(self) -> str:  # type: ignore[override]
        return f"LazyTensor(shape={tuple(self.shape)}, dtype={self.dtype})"

    def __reduce_ex__(self, protocol: Any) -> Any:
        values = read(self) if self.blank is None else self.blank.detach()
        return as_plain(self, values).__reduce_ex__(protocol)

    def __deepcopy__(self, memo: dict[int, Any]) -> Tensor:
        if _copies_lazily(self) or is_waiting(self):
            return as_plain(self, _lazy_copy(self, self.dtype, self.device))
        return as_plain(self, read(self))


class PretrainedTensor(LazyTensor):
    """Claims to be a meta tensor, or `load_state_dict` would warn that copying it to a meta parameter is a no-op."""

    is_meta = True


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
    """Drop the tensor's values in place. Unless it is written to later, sharding treats it as a meta tensor."""
    like = tensor.detach() if tensor.device.type == "meta" else torch.empty_like(tensor, device="meta")
    _become(tensor, _blank(like, _real_device(tensor)))


def make_computed(tensor: Tensor, reader: Reader) -> None:
    """Free the tensor's memory in place. From now on `reader` computes its values, which may differ between ranks."""
    computed = lazy(reader, tensor.shape, tensor.dtype, device=tensor.device)
    computed._source.is_common = False
    _become(tensor, computed)


def make_spilled(param: Tensor) -> bool:
    """Move a parameter's values to the host, while its `.device` stays the GPU. False if that would free nothing."""
    values = param._source.values if isinstance(param, LazyTensor) else param
    if values is None or values.device == HOST or not values.is_contiguous():
        return False
    storage = values.untyped_storage()
    if not storage.nbytes() or torch_private.storage_users(storage) > 1:
        return False
    reader = values.detach().to(HOST).view(-1).__getitem__
    if isinstance(param, LazyTensor):
        source = param._source
        source.read = reader
        source.values = None
        source.blank = None
        source.is_common = False
    else:
        make_computed(param, reader)
    return True


def make_waiting(tensor: Tensor, label: Waiting) -> None:
    """Until `take_waiting`, copying the tensor or moving it to a GPU reads nothing."""
    waiting = lazy(reader_of(tensor.data), tensor.shape, tensor.dtype)
    _waiting[waiting._source] = label
    _become(tensor, waiting)


def is_waiting(tensor: Any) -> bool:
    if not (isinstance(tensor, LazyTensor) and tensor._source in _waiting):
        return False
    return tensor.is_common and tensor.is_contiguous() and tensor.numel() == tensor._source.numel


def take_waiting() -> list[tuple[Waiting, list[LazyTensor]]]:
    """End all waiting. Returns the label and the views of each waiting tensor that is still alive, oldest first."""
    groups = [(label, source.tensors()) for source, label in list(_waiting.items())]
    _waiting.clear()
    return [(label, views) for label, views in groups if views]


@contextmanager
def intercepting(interceptor: Interceptor) -> Iterator[None]:
    """On any thread, offer `interceptor` each operation that would otherwise read a lazy tensor."""
    _interceptors.append(interceptor)
    try:
        yield
    finally:
        _interceptors.pop()


def read(tensor: Tensor) -> Tensor:
    """A copy in ordinary memory, which depends on no file."""
    return (values_of(tensor) if isinstance(tensor, LazyTensor) else tensor.detach()).clone()


def values_of(tensor: LazyTensor) -> Tensor:
    """The tensor's values as a plain tensor, which may share memory with its source."""
    flat = tensor._source.fetch(_span(tensor))
    return flat.as_strided(tensor.shape, tensor.stride())


def snapshot_of(tensor: LazyTensor) -> LazyTensor:
    """The same view of a copy of the source. If `tensor` is still unwritten, later writes do not reach the result."""
    return _view(replace(tensor._source), tensor, LazyTensor)


def reader_of(tensor: Tensor) -> Reader:
    if not isinstance(tensor, LazyTensor):
        return tensor.reshape(-1).__getitem__
    if tensor.is_contiguous():
        source = replace(tensor._source)  # a copy, as in `snapshot_of`
        offset = int(tensor.storage_offset())
        return lambda span: source.fetch(slice(offset + span.start, offset + span.stop))
    snapshot = snapshot_of(tensor)
    return lambda span: values_of(snapshot).reshape(-1)[span]


def is_common(value: Any) -> bool:
    """Whether this is a tensor that is known to have the same values on all ranks."""
    return value.is_common if isinstance(value, LazyTensor) else loaded.is_unchanged(value)


def can_defer_copy(target: Tensor, values: Any) -> bool:
    """Whether `defer_copy` can stand in for `target.copy_(values)`, for a target that has no values in memory."""
    if target.device.type == "meta":
        return type(values) in (Tensor, nn.Parameter, LazyTensor)
    if not isinstance(target, LazyTensor):
        return False
    # Deferring gives the target new contents, which would separate it from the tensors that share its source.
    return _copies_lazily(target) and not target.needs_memory and is_common(values)


@torch.inference_mode(False)
def defer_copy(target: Tensor, values: Tensor) -> Tensor:
    """Give `target` these values in place: lazily if all ranks have the same, and otherwise in new memory."""
    device = _real_device(target)
    if is_common(values):
        reader = reader_of(values.detach().expand(target.shape))
        if mapped_file := loaded.mapped_file_of(values):
            reader = partial(_read_if_unchanged, mapped_file, reader)
        _become(target, lazy(reader, target.shape, target.dtype, device=device))
    elif values.device.type != "meta":
        _become(target, torch.empty(target.shape, dtype=target.dtype, device=device).copy_(values.detach()))
    return target


def _read_if_unchanged(file: OpenFile, reader: Reader, span: slice) -> Tensor:
    file.check_unchanged()
    return reader(span)


def _lazy_views(func: Any, args: Any, kwargs: dict[str, Any]) -> Any:
    """The result of a view operator. None for a view in another dtype, which needs the bytes."""
    base = args[0]
    flat = torch.empty(base._source.numel, dtype=base.dtype, device="meta")
    views = func(flat.as_strided(base.shape, base.stride(), base.storage_offset()), *args[1:], **kwargs)
    if isinstance(views, Tensor) and views.dtype != base.dtype:
        return None
    return torch_private.tree_map_only(Tensor, lambda view: _view(base._source, view, type(base)), views)


def _lazy_conversion(tensor: LazyTensor, kwargs: dict[str, Any]) -> LazyTensor | None:
    """The result of `to` or `clone`, if it can stay lazy. `model.half()` must not read the whole model."""
    dtype = kwargs.get("dtype") or tensor.dtype
    device = _with_index(kwargs.get("device") or tensor.device)
    converts = dtype != tensor.dtype or device != tensor.device
    if converts and device in (tensor.device, HOST) and _copies_lazily(tensor):
        return _lazy_copy(tensor, dtype, device)
    keeps_strides = kwargs.get("memory_format") in (None, torch.preserve_format)
    if is_waiting(tensor) and keeps_strides and device.type != "meta":
        return _lazy_copy(tensor, dtype, device)
    return None


def _run_on_values(func: Any, op: ops.Op, args: Any, kwargs: dict[str, Any]) -> Any:
    """The general path: read the lazy arguments, and run the operator on plain tensors."""
    named = dict(zip(op.arguments, args, strict=False)) | kwargs
    torch_private.tree_map_only(LazyTensor, _make_writable, [named.get(name) for name in op.written])
    torch_private.tree_map_only(LazyTensor, _keep_if_costly, (args, kwargs))
    args, kwargs = torch_private.tree_map_only(LazyTensor, values_of, (args, kwargs))
    result = func(*args, **kwargs)
    # An in-place operator returns the caller's own tensor.
    return named[op.returned[0]] if len(op.returned) == 1 else result


def _zeros(span: slice) -> Tensor:
    return torch.zeros(span.stop - span.start, dtype=torch.bool, device="cpu")


def _copies_lazily(tensor: LazyTensor) -> bool:
    """True for unwritten parameters and blank buffers. Any other tensor is copied because its values are wanted."""
    if tensor._source.values is not None:
        return False
    return isinstance(tensor, nn.Parameter) or tensor.blank is not None


def _lazy_copy(tensor: LazyTensor, dtype: torch.dtype, device: torch.device) -> LazyTensor:
    if tensor.blank is not None:
        return _blank(tensor.blank.to(dtype), device)
    copy = lazy(reader_of(tensor), tensor.shape, dtype, device=device)
    copy._source.is_common = tensor._source.is_common
    if is_waiting(tensor):
        _waiting[copy._source] = _waiting[tensor._source]
    return copy


def _blank(like: Tensor, device: torch.device) -> LazyTensor:
    source = Source(_zeros, like.numel(), like.dtype, blank=like, device=device, is_common=False)
    return _view(source, like, LazyTensor)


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
    """The range of its source that the tensor covers."""
    start = int(tensor.storage_offset())
    length = extent(tensor.shape, tensor.stride()) if tensor.numel() else 0
    return slice(start, start + length)


@torch.inference_mode(False)
def _make_writable(tensor: LazyTensor) -> None:
    source = tensor._source
    if source.values is None:
        source.values = source.fetch(slice(0, source.numel)).clone()


def _keep_if_costly(tensor: LazyTensor) -> None:
    """A module that runs unsharded, such as a teacher, must not upload or recompute its weights in each call."""
    is_costly = tensor.device != HOST or tensor.is_empty
    if is_costly and isinstance(tensor, nn.Parameter) and tensor.blank is None:
        _make_writable(tensor)


def _with_index(device: torch.device) -> torch.device:
    """`.to("cuda")` gives no device index, but a tensor's device needs one."""
    return torch.empty(0, device=device).device


def _real_device(tensor: Tensor) -> torch.device:
    return HOST if tensor.device.type == "meta" else tensor.device
