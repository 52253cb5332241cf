"""Defers operations on lazy tensors, so that a loader can convert weights without reading them.

An operation is deferred only if it is a pure function of values that all ranks share. Its result is then another lazy
tensor, which runs the operation when it is read. Any other operation reads its inputs at once, as usual.

For example, transformers joins the weights of 64 experts with `torch.stack`. On 8 ranks, a rank later asks for an
eighth of the result, and reads only the 8 or 9 experts that overlap it.
"""

from contextlib import AbstractContextManager
from functools import partial
from typing import Any

import torch
from torch import Tensor

from lightning_fsdp_ext.engine import ops, torch_private

from .lazy import LazyTensor, intercepting, lazy, reader_of, snapshot_of, values_of

_STACK = torch.ops.aten.stack.default
_CAT = torch.ops.aten.cat.default


def deferring() -> AbstractContextManager[None]:
    """This holds on all threads, since transformers converts weights in a thread pool."""
    return intercepting(_defer)


def _defer(func: Any, args: Any, kwargs: dict[str, Any]) -> LazyTensor | None:
    """The operation's lazy result, or None if it has to run now."""
    op = ops.describe(func)
    is_random = torch.Tag.nondeterministic_seeded in func.tags
    leaves_host = str(kwargs.get("device", "cpu")) != "cpu"
    if op.written or is_random or leaves_host:
        return None
    tensors = [leaf for leaf in torch_private.tree_leaves((args, kwargs)) if isinstance(leaf, Tensor)]
    if not all(isinstance(tensor, LazyTensor) and tensor.is_common for tensor in tensors):
        return None
    args, kwargs = torch_private.tree_map_only(LazyTensor, snapshot_of, (args, kwargs))
    try:
        meta_args = torch_private.tree_map_only(Tensor, _on_meta, args)
        like = func(*meta_args, **{key: value for key, value in kwargs.items() if key != "device"})
    except (RuntimeError, NotImplementedError):  # The result's shape depends on the values.
        return None
    if not (isinstance(like, Tensor) and like.is_contiguous() and like.numel()):
        return None
    if op.name == torch_private.TO_COPY:  # A cast is elementwise, so a range of it needs only that range of its input.
        return lazy(reader_of(args[0]), like.shape, like.dtype)
    return lazy(partial(_compute, func, args, kwargs, like), like.shape, like.dtype)


def _on_meta(tensor: Tensor) -> Tensor:
    return torch.empty_strided(tensor.shape, tensor.stride(), dtype=tensor.dtype, device="meta")


def _compute(func: Any, args: Any, kwargs: dict[str, Any], like: Tensor, span: slice) -> Tensor:
    """A range of the operation's flattened result. `like` is the whole result on the meta device."""
    skipped = 0
    if func in (_STACK, _CAT):
        row_numel = like.stride(0)
        rows = slice(span.start // row_numel, (span.stop + row_numel - 1) // row_numel)
        dim = args[1] if len(args) > 1 else kwargs.get("dim", 0)
        inputs = _inputs_of_rows(func, args[0], dim % like.ndim, like.ndim, rows)
        if inputs is not None:
            args = (inputs, *args[1:])
            skipped = rows.start * row_numel
    args, kwargs = torch_private.tree_map_only(LazyTensor, values_of, (args, kwargs))
    return func(*args, **kwargs).reshape(-1)[span.start - skipped : span.stop - skipped]


def _inputs_of_rows(func: Any, inputs: list[Tensor], dim: int, ndim: int, rows: slice) -> list[Tensor] | None:
    """What a `stack` or `cat` along `dim` needs for these rows of its result. None stands for all the inputs."""
    if dim == 0:
        return inputs[rows] if func is _STACK else None
    # `cat` accepts an empty 1-D tensor among inputs of any shape, and that has no rows to select.
    all_have_rows = all(part.ndim >= ndim - 1 and part.numel() for part in inputs)
    return [part[rows] for part in inputs] if all_have_rows else None
