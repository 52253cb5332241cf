"""Records the writes that initialise a weight, in place of making them, so that a model takes no memory until then.

A write is recorded if its other arguments are numbers, as in `normal_`, `zero_` or `mul_`. Any other use of the values
first replays the record, and from then on the tensor is an ordinary one.
"""

from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor, UntypedStorage, nn
from torch.utils.weak import WeakIdKeyDictionary

from lightning_fsdp_ext.engine import backend_of, ops, torch_private

Write = Callable[[UntypedStorage], object]
_IGNORE_VALUES = {"empty_like", "zeros_like", "ones_like", "full_like", "rand_like", "randn_like"}


class _View(NamedTuple):
    """Where a tensor lies in its storage. Unlike the tensor, this does not keep the storage alive."""

    dtype: torch.dtype
    offset: int
    shape: tuple[int, ...]
    strides: tuple[int, ...]

    @classmethod
    def of(cls, tensor: Tensor) -> "_View":
        return cls(tensor.dtype, int(tensor.storage_offset()), tuple(tensor.shape), tensor.stride())

    def over(self, storage: UntypedStorage) -> Tensor:
        tensor = torch.empty(0, dtype=self.dtype, device=storage.device)
        return tensor.set_(storage, self.offset, self.shape, self.strides)  # type: ignore[call-overload]


class Record(NamedTuple):
    """All that was written to a storage. It stays valid after the storage is freed."""

    nbytes: int
    device: torch.device
    writes: tuple[Write, ...] = ()

    def build(self) -> UntypedStorage:
        storage = torch.empty(self.nbytes, dtype=torch.uint8, device=self.device).untyped_storage()
        self.replay(storage)
        return storage

    def replay(self, storage: UntypedStorage) -> None:
        with torch_private.without_dispatch():
            for write in self.writes:
                write(storage)

    def read(self, dtype: torch.dtype, span: slice) -> Tensor:
        return _View(dtype, span.start, (span.stop - span.start,), (1,)).over(self.build())


class Recorder(torch_private.DispatchMode):
    """Untouched pages take no memory on a host. A GPU has none, so there a recorded storage is freed between uses."""

    def __init__(self) -> None:
        super().__init__()
        self.records = WeakIdKeyDictionary()  # by storage
        self.advances_generator = True  # whether a recorded draw uses up its random numbers

    def begin(self, tensor: Tensor) -> None:
        """Nothing needs the present values in this tensor's storage."""
        storage = tensor.untyped_storage()
        self.records[storage] = Record(storage.nbytes(), storage.device)

    def end(self, storage: UntypedStorage) -> None:
        """Give the storage its values."""
        if storage in self.records:
            self.allocate(storage)
            self.records.pop(storage).replay(storage)

    def allocate(self, storage: UntypedStorage) -> None:
        record = self.records[storage]
        if storage.nbytes() < record.nbytes:
            torch.empty(record.nbytes, dtype=torch.uint8, device=storage.device)  # if the GPU is full, this makes room
            storage.resize_(record.nbytes)

    def release(self, storage: UntypedStorage) -> None:
        if storage in self.records and backend_of(storage.device).is_gpu:
            storage.resize_(0)

    def storages_in(self, value: Any) -> list[UntypedStorage]:
        """The recorded storages of the tensors in a nested value."""
        tensors = filter(is_plain, torch_private.tree_leaves(value)) if self.records else ()
        return [storage for tensor in tensors if (storage := tensor.untyped_storage()) in self.records]

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        recorded = self.storages_in((args, kwargs))
        if not recorded:
            return func(*args, **kwargs)
        op = ops.describe(func)
        if (
            op.kind in (ops.Kind.VIEW, ops.Kind.FACTORY)
            or op.name in _IGNORE_VALUES
            or func is torch_private.can_set_data
        ):
            return func(*args, **kwargs)
        others = [leaf for leaf in torch_private.tree_leaves((args[1:], kwargs)) if isinstance(leaf, Tensor)]
        # torch passes the number in `weight[0] = 1` as a tensor.
        are_numbers = all(is_plain(each) and not each.ndim for each in others) and not self.storages_in(others)
        if func.namespace == "aten" and are_numbers and is_plain(args[0]):
            if op.written == ("self",) and op.kind is not ops.Kind.RESHAPE and not op.name.startswith("set_"):
                self._record_write(func, args[0], args[1:], kwargs)
                return args[0]
            if op.name in ("clone", torch_private.TO_COPY):
                return self._record_copy(args[0], kwargs)
        for storage in recorded:
            self.end(storage)
        return func(*args, **kwargs)

    def _record_write(self, func: Any, target: Tensor, args: Any, kwargs: dict[str, Any]) -> None:
        random_state = None
        if torch.Tag.nondeterministic_seeded in func.tags:
            generator = kwargs.get("generator") or backend_of(target.device).generator
            random_state = generator.get_state()
            if self.advances_generator:
                scratch = torch.empty_strided(target.shape, target.stride(), dtype=target.dtype, device=target.device)
                func(scratch, *args, **kwargs)
        options = {key: value for key, value in kwargs.items() if key != "generator"}
        args, options = torch_private.tree_map_only(
            Tensor, Tensor.clone, (args, options)
        )  # the caller may change its own
        self._append(target, partial(_write, func, _View.of(target), args, options, random_state))

    def _record_copy(self, source: Tensor, kwargs: dict[str, Any]) -> Tensor:
        """As `copy.deepcopy(layer)` and `module.half()` make them."""
        options = {key: value for key, value in kwargs.items() if key != "non_blocking"}
        result = torch.empty_like(source, **options)
        if is_plain(result):
            self.begin(result)
            record = self.records[source.untyped_storage()]
            if record.writes:
                self._append(result, partial(_copy, _View.of(result), _View.of(source), record))
        return result

    def _append(self, tensor: Tensor, write: Write) -> None:
        record = self.records[tensor.untyped_storage()]
        self.records[tensor.untyped_storage()] = record._replace(writes=(*record.writes, write))


def is_plain(value: Any) -> bool:
    if type(value) not in (Tensor, nn.Parameter):
        return False
    return value.layout is torch.strided and not value.is_meta


def _write(
    func: Any, view: _View, args: Any, kwargs: dict[str, Any], random_state: Tensor | None, storage: UntypedStorage
) -> None:
    generator = backend_of(storage.device).generator
    present_state = generator.get_state()
    try:
        if random_state is not None:
            generator.set_state(random_state)
        func(view.over(storage), *args, **kwargs)
    finally:
        generator.set_state(present_state)


def _copy(target: _View, source: _View, record: Record, storage: UntypedStorage) -> None:
    target.over(storage).copy_(source.over(record.build()))
