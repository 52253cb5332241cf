"""One parameter, as the engine sees it.

The user's `nn.Parameter` keeps its identity and its shape. Its contents change with the phase:

    when                       the parameter's class    an operator gets            `.grad` is
    between calls              ShardedTensor            the local shard, or whole   None, or a sharded average
    while its module runs      UnshardedParameter       a slice of the gathered     likewise
                                                        buffer
    in summon_full_params      nn.Parameter             a whole copy                whole, if that was asked for
    after an unarmed backward  ShardedTensor            as between calls            whole, and this rank's own

A replicated parameter has a `Param` too, for its bucket and its place there. Its tensor stays an ordinary one.
"""

from collections.abc import Collection
from functools import partial
from operator import add, attrgetter
from typing import TYPE_CHECKING, Any, NamedTuple

import torch
from torch import Tensor
from torch.utils.hooks import RemovableHandle

from ..comm.mesh import Mesh
from ..comm.transport import Handle
from ..compat.guesses import references
from ..compat.torch_private import alias
from ..errors import Unsupported
from ..layout import ShardSpec, memory_order
from ..state import Lifecycle
from ..tensor.contents import swap_contents
from ..tensor.local_shards import (
    WeightSource,
    counter_of,
    local_shard_differs,
    local_shard_of,
    matching_shard,
    moved_like,
    storage_of,
    weight_owner_of,
    wrap,
)
from ..tensor.owner import Owner, write_refused
from ..tensor.sharded import ShardedTensor, new_gradient, new_weight, take_place_of

if TYPE_CHECKING:
    from .bucket import Bucket
    from .flat import Flat
    from .prefetch import Prefetcher

_tensor = attrgetter("tensor")
_old_buffers = attrgetter("old_buffers")
_gradient = attrgetter("gradient")


class Dtypes(NamedTuple):
    master: torch.dtype  # of the stored shard, which the optimizer updates
    compute: torch.dtype  # of the gathered buffer
    reduce: torch.dtype  # in which gradients are summed over the ranks
    gradient: torch.dtype  # of the stored gradient shard


class Param(Owner):
    # These are set as the model is put together, and deleted by `dissolve`.
    bucket: "Bucket"
    prefetcher: "Prefetcher"
    gradient: Any  # The sharded tensor that `.grad` shows. A new one for each step would cost 10 microseconds.

    def __init__(self, name: str, tensor: Tensor, spec: ShardSpec, dtypes: Dtypes, lifecycle: Lifecycle) -> None:
        super().__init__(name, lifecycle, was_trainable=tensor.requires_grad)
        self.tensor = tensor
        self.spec = spec
        self.dtypes = dtypes
        self.geometry = tuple(tensor.shape), _dense_strides(tensor), spec.offset  # within its flat buffer
        self.flats: list[Flat] = []  # Its own flat buffer, and then perhaps that of a tied head.
        self.node: torch.autograd.graph.Node | None = None  # where autograd delivers its gradient
        self.is_updated = False  # by step_in_backward, in the step that is still running
        self.master_copies: dict[object, Tensor] = {}  # for compiled graphs, by the running use that has gathered each
        self._sources: dict[Flat, WeightSource] = {}
        self._refusing_backward: RemovableHandle | None = None

    @property
    def is_sharded(self) -> bool:
        """Whether the tensor still shows this parameter's shard. It may have become whole, for a while or for good."""
        tensor = self.tensor
        return isinstance(tensor, ShardedTensor) and storage_of(tensor).weight_of is self

    @staticmethod
    def are_sharded(params: "Collection[Param]") -> bool:
        """Whether each one `is_sharded`."""
        try:
            return list(map(weight_owner_of, map(_tensor, params))) == list(params)
        except AttributeError:  # A tensor that has become whole has no storage.
            return False

    # Birth and death.

    def move_into(self, flat: "Flat", mesh: Mesh, is_common: bool) -> None:
        """Become a sharded tensor over a slice of the flat buffer's shard, starting from rank zero's values.

        If `is_common`, all ranks have the same values already.
        """
        tensor = self.tensor
        shape, strides, _ = self.geometry
        local_shard = flat.shard.data[self.spec.in_shard(mesh.shard_group.rank)]
        sharded = new_weight(self, local_shard, self.spec, mesh, torch.empty_strided(shape, strides, device="meta"))
        local_shard.copy_(matching_shard(self._initial_values(mesh, is_common), sharded))
        grad = tensor.grad
        take_place_of(tensor, sharded)
        swap_contents(tensor, sharded)
        tensor.grad_dtype = None  # type: ignore[attr-defined]  # Whole gradients and stored ones may differ in dtype.
        # A parameter that was resized through `.data` still has the gradient of its old shape.
        if grad is not None and grad.shape == tensor.shape:
            tensor.grad = moved_like(grad, tensor)
        self.flats = [flat]
        self._counter = counter_of(tensor)

    def _initial_values(self, mesh: Mesh, is_common: bool) -> Tensor:
        values = self.tensor
        if values.device.type == "meta":  # These zeros take no memory. The module's initialiser runs later.
            values = torch.zeros(1, dtype=values.dtype).expand(values.shape)
        if not (is_common or isinstance(self.tensor, ShardedTensor)):
            values = values.detach().to(mesh.device, memory_format=torch.contiguous_format, copy=True)
            mesh.world_group.broadcast([values])
        return values

    def leave_flat_buffers(self) -> None:
        """From now on, each use of the tensor gathers it alone."""
        self.flats = []
        self._sources = {}
        if self._refusing_backward:
            self._refusing_backward.remove()

    def dissolve(self) -> None:
        """Its model is gone. The tensor refers to this object, so the references back would be a cycle."""
        self.leave_flat_buffers()
        self.node = None
        for name in ("tensor", "gradient", "bucket", "prefetcher"):
            vars(self).pop(name, None)

    # The weight. `Owner` describes these methods.

    @property
    def is_in_call(self) -> bool:
        return any(flat.unit.running_calls for flat in self.flats)

    @property
    def compute_dtypes(self) -> list[torch.dtype]:
        return [flat.dtypes.compute for flat in self.flats]

    @property
    def may_have_followers(self) -> bool:
        return self.assigned() is not None or any(map(_old_buffers, self.flats))

    def gather(self, dtype: torch.dtype) -> Tensor | None:
        if not self.lifecycle.can_gather:
            return None
        for flat in reversed(self.flats):
            if flat.dtypes.compute in (dtype, self.dtypes.master):
                self._gathered_buffer(flat)
                return self._within(flat)
        return None

    def gathered_copies(self) -> list[Tensor]:
        in_buffers = [self._within(flat) for flat in self.flats if flat.buffer is not None]
        return in_buffers + [alias(copy, (self.spec.numel,), (1,), 0) for copy in self.master_copies.values()]

    def escaped_buffers(self) -> list[Tensor]:
        return [buffer for flat in self.flats for buffer in flat.escaped_buffers()]

    def note_use(self) -> None:
        if self.is_updated:
            raise used_after_update(self.name)

    def note_upload(self, upload: Handle) -> None:
        for flat in self.flats:
            flat.upload = upload

    def note_conversion(self, weight: Tensor) -> None:
        if weight.requires_grad and self.flats and not self._refusing_backward:
            self._refusing_backward = weight.register_post_accumulate_grad_hook(_refuse_converted)

    def before_write(self, in_call: bool) -> None:
        self.note_use()
        if self.tie:
            raise Unsupported(self.tie.message)
        for flat in self.flats:
            flat.upload.wait()
            if not flat.unit.running_calls:
                flat.unit.reshard(only=flat)
            elif not in_call:
                raise write_refused(self.name)

    def source_in(self, flat: "Flat") -> WeightSource:
        """For autograd, which saves a position in this flat buffer and reads it in backward."""
        source = self._sources.get(flat)
        if source is None:
            read = partial(self._gathered_buffer, flat)
            source = WeightSource(self, self._counter, flat.dtypes.compute, flat.is_cast, read, self.spec.offset)
            self._sources[flat] = source
        return source

    def is_overwritten_in(self, flat: "Flat") -> Tensor:
        """Whether the gathered buffer differs from this rank's shard. The answer stays on the device."""
        return local_shard_differs(self.tensor, self._within(flat)[storage_of(self.tensor).span])

    def _gathered_buffer(self, flat: "Flat") -> Tensor:
        if flat not in self.flats:
            raise RuntimeError(
                f"Backward needs {self.name} as its forward saw it, but since then unshard() was called inside a "
                "training step, or another Trainer call began. Run that backward first."
            )
        if self.is_updated:
            raise used_after_update(self.name)
        self.prefetcher.need(flat.unit)
        return flat.buffer

    def _within(self, flat: "Flat") -> Tensor:
        return alias(flat.buffer, (self.spec.numel,), (1,), self.spec.offset)

    # The gradient.

    def make_gradient(self, empty: Tensor, mesh: Mesh) -> None:
        self._show_as_gradient(new_gradient(self, empty, self.spec, mesh, self.tensor))
        (self._own_references,) = _references([self])

    def point_gradient_at(self, local_shard: Tensor) -> None:
        storage_of(self.gradient).local_shard = local_shard

    def gradient_shard(self) -> Tensor:
        return local_shard_of(self.gradient)

    def finish_reduce(self) -> None:
        if self.flats:
            self.bucket.finish()
            self.bucket.wait()

    def disown_gradient(self) -> None:
        if not self.flats:
            return
        old = storage_of(self.gradient)
        new = old.derive(old.local_shard)
        old.pass_on_role_and_memory(new)
        self._show_as_gradient(wrap(ShardedTensor, new, self.gradient))

    @staticmethod
    def disown_kept_gradients(params: "list[Param]") -> None:
        """A gradient that the user has kept past `zero_grad()` keeps its values, as it does in torch."""
        for param, count in zip(params, _references(params), strict=True):
            if count != param._own_references:
                param.disown_gradient()

    def _show_as_gradient(self, gradient: Any) -> None:
        self.gradient = gradient
        storage_of(gradient).anchor = id(gradient)


def _references(params: list[Param]) -> list[int]:
    """For each parameter, how many there are to its gradient and to the storage that the gradient's views share."""
    gradients = list(map(_gradient, params))
    return list(map(add, references(gradients), references(map(storage_of, gradients))))


def _dense_strides(tensor: Tensor) -> tuple[int, ...]:
    """A parameter keeps its order in memory, such as channels_last, unless it has gaps or overlaps."""
    if memory_order(tensor.shape, tensor.stride()) is not None:
        return tensor.stride()
    return torch.empty(tensor.shape, device="meta").stride()


def _refuse_converted(weight: Tensor) -> None:
    raise Unsupported(
        "A parameter changed its dtype or device after it was sharded, so its gradient cannot be averaged. Convert the "
        "model before the step, or call unshard(model) first."
    )


def used_after_update(name: str) -> Unsupported:
    return Unsupported(
        f"step_in_backward has updated {name}, but the step uses it again, in a hook, a second backward or a "
        "reentrant checkpoint. Use one backward with use_reentrant=False, or turn step_in_backward off."
    )
