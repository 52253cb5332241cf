"""Starts a model that may be too large to be whole on one GPU.

A model that has its values is *spilled*: its parameters move to the host, and wait there to be sharded one by one.

A model from the meta device has no values, and is never whole anywhere. Its *blank* tensors are sharded first and
initialised afterwards, by the modules' own code. All ranks draw the same random numbers, so the local shards fit
together. No tensor may be left without values, so each is filled with a mark beforehand. For a meta `nn.Linear`:

1. `unblank` and `prepare` find that `weight` and `bias` are blank.
2. Sharding gives each rank its local shards of them.
3. `initialise` fills those with NaN, and runs `reset_parameters()` on the sharded tensors. A NaN that is left is an
   error that names the tensor.
"""

import gc
import warnings
import zlib
from collections.abc import Iterable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
from torch import Tensor, nn

from ..comm import sync_points
from ..compat.device import HOST, backend_of
from ..compat.libraries import initialisers
from ..compat.torch_private import has_python_dispatch, is_shared_with_others, own_buffers, own_parameters, write_count
from ..tensor.contents import Deferred, become
from ..tensor.local_shards import local_shard_of
from ..tensor.sharded import ShardedTensor
from ..world import World

_HEADROOM = 0.1  # the fraction of the GPU's memory that is left free for NCCL and for the first shards
_MARK = 0xA5  # each byte of a blank tensor whose dtype has no NaN


# A model that has its values.


def make_room(root: nn.Module, device: torch.device, for_a_copy: bool = False) -> None:
    """Spill the model if the GPU has too little free memory to shard it, or with `for_a_copy` to copy it."""
    backend = backend_of(device)
    if not backend.is_gpu:
        return
    params = [param for param in root.parameters() if not nn.parameter.is_lazy(param)]
    sizes = [param.nbytes for param in params if param.layout is torch.strided and param.device == device]
    if not sizes:
        return
    # Sharding frees a parameter only after it has made a copy to broadcast, and has allocated the shard.
    needed = sum(sizes) if for_a_copy else 2 * max(sizes)
    headroom = _HEADROOM * backend.capacity()
    if backend.free_bytes() < needed + headroom:
        spill(params, device)
        backend.empty_cache()


def spill(params: Iterable[Tensor], device: torch.device) -> list[Tensor]:
    """Move the parameters that are on `device` to the host, and return those that have moved."""
    moved: list[Tensor] = []
    for param in list(params):
        if param.device == device and _can_spill(param):
            param.data = param.data.to(HOST)
            moved.append(param)
    return moved


def _can_spill(param: Tensor) -> bool:
    if param.layout is not torch.strided or has_python_dispatch(param):
        return False
    # Another tensor in the same storage would keep the memory allocated, and would stop following the parameter.
    return param.untyped_storage().nbytes() > 0 and not is_shared_with_others(param, known_users=1)


# A model that has no values yet: before sharding.


def unblank(root: nn.Module) -> set[Tensor]:
    """Turn the deferred tensors that sharding cannot read into ordinary ones.

    Those that share their values get real, shared memory. The other blank ones become meta tensors. Returns those that
    are both blank and shared, since nothing else shows that they still need their initialisers.
    """
    deferred = [tensor for tensor in _tensors(root).values() if isinstance(tensor, Deferred)]
    if any(tensor.needs_memory for tensor in deferred):
        gc.collect()  # a view that is garbage already must not cost a read of the whole weight
    shared = {tensor for tensor in deferred if tensor.needs_memory}
    blanks = {tensor: tensor.blank for tensor in deferred if tensor.blank is not None}
    for tensor in deferred:
        if tensor in shared:
            tensor.realise()
        elif tensor in blanks:
            become(tensor, blanks[tensor])
    return {tensor for tensor in blanks if tensor in shared}


def prepare(root: nn.Module, world: World, tied_blanks: set[Tensor]) -> tuple[dict[str, int], set[Tensor]]:
    """Agree on which tensors are blank. All ranks call this together.

    Returns the names of rank zero's blank tensors, each with the number of writes that it has had. Also returns the
    tensors that are the same on all ranks, and so need no broadcast.
    """
    tensors = _tensors(root)
    blank: dict[str, int] = {}
    common: list[str] = []
    for name, tensor in tensors.items():
        if tensor.device.type == "meta" or tensor in tied_blanks:
            blank[name] = write_count(tensor)
            common.append(name)
        elif isinstance(tensor, Deferred) and tensor.is_common:
            common.append(name)
    digest = zlib.crc32(repr((blank, common)).encode())
    spread = world.schedule.sync(sync_points.META_TENSORS, digest)
    if spread.least != spread.greatest:  # as when only rank zero has loaded the weights
        return world.control.broadcast(blank), set()
    return blank, {tensors[name] for name in common}


# A model that has no values yet: after sharding.


def read_unsharded(root: nn.Module) -> None:
    """Give memory to the meta and deferred tensors that were not sharded."""
    for tensor in _tensors(root).values():
        if tensor.device.type == "meta":
            become(tensor, torch.zeros(tensor.shape, dtype=tensor.dtype))
        elif isinstance(tensor, Deferred):
            become(tensor, tensor.detach().clone())


def initialise(root: nn.Module, names: dict[str, int], world: World, device: torch.device) -> None:
    """Give values to the blank tensors that `prepare` has named, and to no others. All ranks call this together."""
    if not names:
        return
    tensors = _tensors(root)
    blank = {name: tensors[name] for name in names}
    for tensor in blank.values():
        _mark(_local_values(tensor))
    # A write on the meta device is lost, so the initialisers should make at least as many.
    expected_writes = {name: write_count(blank[name]) + meta_writes for name, meta_writes in names.items()}

    world.schedule.sync(sync_points.INITIALISERS_START)
    with _same_random_numbers(world, device), world.writes.together(sync_points.INITIALISERS_START):
        _run_initialisers(root, blank)

    marked_here = {name for name, tensor in blank.items() if _is_marked(_local_values(tensor))}
    world.schedule.sync(sync_points.INITIALISERS_END)
    marked = world.control.all_reduce(marked_here, set.union)
    if marked:
        raise ValueError(
            f"Nothing gave values to these tensors from the meta device: {', '.join(sorted(marked))}. Load them from a "
            "checkpoint, set them in their module's reset_parameters(), or create them with device='cpu'."
        )
    lost = [name for name, count in expected_writes.items() if write_count(blank[name]) < count]
    if lost and world.control.rank == 0:
        warnings.warn(
            f"Some writes to these tensors were lost on the meta device, and no initialiser repeats them: "
            f"{', '.join(lost)}. Move that code from __init__ to reset_parameters().",
            stacklevel=2,
        )


def _run_initialisers(root: nn.Module, blank: dict[str, Tensor]) -> None:
    """A tied tensor belongs to the first module that has it. Only that module and its ancestors initialise it."""
    owners = {tensor: root.get_submodule(name.rpartition(".")[0]) for name, tensor in blank.items()}
    for module, initialiser in initialisers(root):
        subtree = set(module.modules())
        wanted = {tensor for tensor in _tensors(module).values() if owners.get(tensor) in subtree}
        if wanted:
            with _showing_only(module, wanted):
                initialiser()


@contextmanager
def _same_random_numbers(world: World, device: torch.device) -> Iterator[None]:
    """All ranks draw from rank zero's host generator, which also seeds the GPU's.

    Afterwards each rank has its own generators back. A host generator that was in rank zero's state stays advanced, so
    that training does not draw the same numbers again.
    """
    backend = backend_of(device)
    start = world.control.broadcast(torch.get_rng_state())
    with torch.random.fork_rng([]), ExitStack() as stack:
        torch.set_rng_state(start)
        if backend.is_gpu:
            seed = int(torch.randint(2**62, (), device=HOST))
            stack.enter_context(backend.forked_random_state(seed))
        yield
        end = torch.get_rng_state()
    if torch.equal(start, torch.get_rng_state()):
        torch.set_rng_state(end)


@contextmanager
def _showing_only(module: nn.Module, wanted: set[Tensor]) -> Iterator[None]:
    """Put meta tensors in place of all the others, since an initialiser would overwrite loaded weights too."""
    tables: list[Any] = [table for each in module.modules() for table in (own_parameters(each), own_buffers(each))]
    entries = [(table, key, tensor) for table in tables for key, tensor in table.items() if tensor is not None]
    for table, key, tensor in entries:
        if tensor not in wanted:
            table[key] = _meta_like(tensor)
    try:
        with torch.no_grad():
            yield
            # An initialiser may assign a new tensor where others write in place.
            for table, key, tensor in entries:
                if tensor in wanted and table[key] is not tensor and not table[key].is_meta:
                    tensor.copy_(table[key])
    finally:
        for table, key, tensor in entries:
            table[key] = tensor


def _meta_like(tensor: Tensor) -> Tensor:
    meta = torch.empty(tensor.shape, dtype=tensor.dtype, device="meta")
    return nn.Parameter(meta, tensor.requires_grad) if isinstance(tensor, nn.Parameter) else meta


def _tensors(module: nn.Module) -> dict[str, Any]:
    """The parameters and buffers below the module, by name."""
    return dict((*module.named_parameters(), *module.named_buffers()))


def _local_values(tensor: Tensor) -> Tensor:
    return local_shard_of(tensor) if isinstance(tensor, ShardedTensor) else tensor.detach()


def _mark(values: Tensor) -> None:
    if _has_nan(values.dtype):
        values.fill_(torch.nan)
    else:
        _bytes(values).fill_(_MARK)


def _is_marked(values: Tensor) -> bool:
    """Whether some element has not been written since `_mark`."""
    if _has_nan(values.dtype):
        return bool(values.isnan().any())
    marked = (_bytes(values) == _MARK).all(-1)
    if values.itemsize < 4 and values.dtype != torch.bool:
        # One short integer may equal the mark by chance, so only a tensor that is all marks counts.
        return bool(marked.any() and marked.all())
    return bool(marked.any())


def _has_nan(dtype: torch.dtype) -> bool:
    return dtype.is_floating_point or dtype.is_complex


def _bytes(values: Tensor) -> Tensor:
    """A view with one more dimension, which has the bytes of each element."""
    return values.unsqueeze(-1).view(torch.uint8)
