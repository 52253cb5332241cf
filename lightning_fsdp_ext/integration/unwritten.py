"""Records the writes that initialise a weight instead of making them, so that a model takes no memory until it is used.

A write is recorded if its other arguments are numbers. A random write also records the generator's state, so a replay
gives the values that the write would have given. Any other use of the values first replays the record, and from then
on the tensor is an ordinary one.

For example, `w.normal_()` and `w[0].zero_()` make a record of two writes. `w.norm()` replays both, and ends the record.
"""

from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor, UntypedStorage, nn
from torch.utils.weak import WeakIdKeyDictionary

from lightning_fsdp_ext.engine import backend_of, ops, torch_private

Write = Callable[[UntypedStorage], object]
# Operators that use only the shape of their input.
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
    """All the writes to a storage. A record stays valid after its storage is freed."""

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
        view = _View(dtype, offset=span.start, shape=(span.stop - span.start,), strides=(1,))
        return view.over(self.build())


class Recorder(torch_private.DispatchMode):
    """On the host, pages that nothing writes take no memory. On a GPU they do, so storages are freed between uses."""

    def __init__(self) -> None:
        super().__init__()
        self.records = WeakIdKeyDictionary()  # by storage
        self.advances_generator = True  # whether a recorded draw uses up its random numbers

    def begin(self, tensor: Tensor) -> None:
        """Start recording the tensor's storage, whose present values are not needed."""
        storage = tensor.untyped_storage()
        self.records[storage] = Record(storage.nbytes(), storage.device)

    def end(self, storage: UntypedStorage) -> None:
        """Stop recording the storage, and give it its values."""
        if storage in self.records:
            self.allocate(storage)
            self.records.pop(storage).replay(storage)

    def allocate(self, storage: UntypedStorage) -> None:
        record = self.records[storage]
        if storage.nbytes() < record.nbytes:
            # If the GPU is full, `torch.empty` makes `placing.py` spill other parameters. `resize_` would only fail.
            torch.empty(record.nbytes, dtype=torch.uint8, device=storage.device)
            storage.resize_(record.nbytes)

    def release(self, storage: UntypedStorage) -> None:
        if storage in self.records and backend_of(storage.device).is_gpu:
            storage.resize_(0)

    def storages_in(self, value: Any) -> list[UntypedStorage]:
        """The recorded storages of the tensors in a nested value."""
        if not self.records:
            return []
        storages = [leaf.untyped_storage() for leaf in torch_private.tree_leaves(value) if is_plain(leaf)]
        return [storage for storage in storages if storage in self.records]

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        recorded = self.storages_in((args, kwargs))
        if not recorded:
            return func(*args, **kwargs)
        op = ops.describe(func)
        ignores_values = op.kind in (ops.Kind.VIEW, ops.Kind.FACTORY) or op.name in _IGNORE_VALUES
        if ignores_values or func is torch_private.can_set_data:
            return func(*args, **kwargs)
        others = [leaf for leaf in torch_private.tree_leaves((args[1:], kwargs)) if isinstance(leaf, Tensor)]
        # torch passes the number in `weight[0] = 1` as a tensor.
        are_numbers = all(is_plain(each) and not each.ndim for each in others) and not self.storages_in(others)
        if func.namespace == "aten" and are_numbers and is_plain(args[0]):
            changes_layout = op.kind is ops.Kind.RESHAPE or op.name.startswith("set_")
            if op.written == ("self",) and not changes_layout:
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
            if self.advances_generator:  # Later draws must get the numbers that they would get after a real write.
                scratch = torch.empty_strided(target.shape, target.stride(), dtype=target.dtype, device=target.device)
                func(scratch, *args, **kwargs)
        options = {key: value for key, value in kwargs.items() if key != "generator"}
        # The caller may change its scalar tensors before the replay.
        args, options = torch_private.tree_map_only(Tensor, Tensor.clone, (args, options))
        self._append(target, partial(_write, func, _View.of(target), args, options, random_state))

    def _record_copy(self, source: Tensor, kwargs: dict[str, Any]) -> Tensor:
        """The copies that `copy.deepcopy(layer)` and `module.half()` make get records of their own."""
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
