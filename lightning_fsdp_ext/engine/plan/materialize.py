"""Starts a model that has no values yet, without ever holding it whole.

Meta tensors are sharded first, filled with a mark that no real value has. The modules' own initialisers then run on
the sharded tensors, with one seed on all ranks, and whatever still bears the mark is an error.
"""

import gc
import inspect
import warnings
import zlib
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from ..compat.device import HOST, backend_of
from ..compat.torch_private import INITIALISERS, own_buffers, own_parameters, version
from ..tensor.contents import Deferred, become
from ..tensor.local_shards import local_shard_of
from ..tensor.sharded import ShardedTensor
from ..world import World

_MARK = 0xA5  # each byte of a blank tensor whose dtype has no NaN


def unblank(root: nn.Module) -> set[Tensor]:
    """Blank tensors become meta ones, and deferred ones that share values become ordinary ones that share memory.

    Returns those that are both, and so have memory but still need their initialisers.
    """
    deferred = [tensor for tensor in _tensors(root).values() if isinstance(tensor, Deferred)]
    if any(tensor.needs_memory for tensor in deferred):
        gc.collect()  # A view that only a cycle keeps must not cost a read of the whole weight.
    shared = {tensor for tensor in deferred if tensor.needs_memory}
    blanks = {tensor: tensor.blank for tensor in deferred if tensor.blank is not None}
    for tensor in deferred:
        if tensor in shared:
            tensor.realise()
        elif tensor in blanks:
            become(tensor, blanks[tensor])
    return {tensor for tensor in blanks if tensor in shared}


def prepare(root: nn.Module, world: World, tied_blanks: set[Tensor]) -> tuple[dict[str, int], set[Tensor]]:
    """Rank zero's meta tensors, with the number of writes to each, and the tensors that need no broadcast."""
    tensors = _tensors(root)
    blank = {name: _writes(t) for name, t in tensors.items() if t.device.type == "meta" or t in tied_blanks}
    common = [name for name, t in tensors.items() if name in blank or (isinstance(t, Deferred) and t.is_common)]
    spread = world.schedule.rendezvous("a look for meta tensors", zlib.crc32(repr((blank, common)).encode()))
    if spread.least != spread.greatest:
        return world.control.broadcast(blank), set()
    return blank, set(map(tensors.__getitem__, common))


def read_unsharded(root: nn.Module) -> None:
    """Give memory to the meta and deferred tensors that stay whole."""
    for tensor in _tensors(root).values():
        if tensor.device.type == "meta":
            become(tensor, torch.zeros(tensor.shape, dtype=tensor.dtype))
        elif isinstance(tensor, Deferred):
            become(tensor, tensor.detach().clone())


def initialise(root: nn.Module, names: dict[str, int], world: World, device: torch.device) -> None:
    """Run the initialisers, children before parents, on the named tensors only."""
    if not names:
        return
    tensors = _tensors(root)
    blank = {tensors[name] for name in names}
    # A tied tensor belongs to the first module that has it.
    owners = {tensors[name]: root.get_submodule(name.rpartition(".")[0]) for name in names}
    for tensor in blank:
        _mark(_local(tensor))
    expected = {name: _writes(tensors[name]) + count for name, count in names.items()}
    world.schedule.rendezvous("the initialisers")
    state = world.control.broadcast(torch.get_rng_state())
    with _drawing_from(state, device), world.writes.together("the initialisers"):
        for module, initialiser in _initialisers(root, None, set()):
            inside = set(module.modules())
            own = {tensor for tensor in _tensors(module).values() if tensor in blank and owners[tensor] in inside}
            if own:
                with _only(module, own):
                    initialiser()
        after = torch.get_rng_state()
    if torch.equal(state, torch.get_rng_state()):  # so that training does not draw the same numbers again
        torch.set_rng_state(after)
    marked = [name for name in names if _is_marked(_local(tensors[name]))]
    world.schedule.rendezvous("the end of the initialisers")
    if left := world.control.all_reduce(set(marked), set.union):
        raise ValueError(
            f"Nothing gave values to these tensors from the meta device: {', '.join(sorted(left))}. Load them from a "
            "checkpoint, set them in their module's reset_parameters(), or create them with device='cpu'."
        )
    lost = [name for name, count in expected.items() if _writes(tensors[name]) < count]
    if lost and world.control.rank == 0:
        warnings.warn(
            f"Some writes to these tensors were lost on the meta device, and no initialiser repeats them: "
            f"{', '.join(lost)}. Move that code from __init__ to reset_parameters().",
            stacklevel=2,
        )


@contextmanager
def _drawing_from(state: Tensor, device: torch.device) -> Iterator[None]:
    """The host's generator starts from `state`, and seeds the GPU's. Both are put back afterwards."""
    backend = backend_of(device)
    with torch.random.fork_rng([]), ExitStack() as stack:
        torch.set_rng_state(state)
        if backend.is_gpu:
            stack.enter_context(backend.forked_random_state(seed=int(torch.randint(2**62, (), device=HOST))))
        yield


def _writes(tensor: Tensor) -> int:
    return 0 if tensor.is_inference() else version(tensor)


def _tensors(module: nn.Module) -> dict[str, Any]:
    return dict((*module.named_parameters(), *module.named_buffers()))


def _initialisers(
    module: nn.Module, inherited: Callable[[nn.Module], object] | None, seen: set[nn.Module]
) -> Iterator[tuple[nn.Module, Callable[[], object]]]:
    """torch's conventions, and Hugging Face's `_init_weights(module)`, which a model applies to each of its parts."""
    seen.add(module)
    inherited = _method(module, "_init_weights", module) or inherited
    for child in module.children():
        if child not in seen:
            yield from _initialisers(child, inherited, seen)
    if own := next(filter(None, (_method(module, name) for name in INITIALISERS)), None):
        yield module, own
    if inherited:
        yield module, partial(inherited, module)


def _method(module: nn.Module, name: str, *args: Any) -> Any:
    """The module's method of this name, if it takes these arguments."""
    if not hasattr(type(module), name):
        return None
    try:
        inspect.signature(getattr(module, name)).bind(*args)
    except TypeError:
        return None
    return getattr(module, name)


@contextmanager
def _only(module: nn.Module, wanted: set[Tensor]) -> Iterator[None]:
    """Hide all other tensors behind meta ones, since an initialiser would overwrite loaded weights too."""
    tables: list[Any] = [table for part in module.modules() for table in (own_parameters(part), own_buffers(part))]
    slots = [(table, key, tensor) for table in tables for key, tensor in table.items() if tensor is not None]
    for table, key, tensor in slots:
        if tensor not in wanted:
            hidden = torch.empty(tensor.shape, dtype=tensor.dtype, device="meta")
            table[key] = nn.Parameter(hidden, tensor.requires_grad) if isinstance(tensor, nn.Parameter) else hidden
    try:
        with torch.no_grad():
            yield
            for table, key, tensor in slots:
                if tensor in wanted and table[key] is not tensor and not table[key].is_meta:  # it assigned a new one
                    tensor.copy_(table[key])
    finally:
        for table, key, tensor in slots:
            table[key] = tensor


def _local(tensor: Tensor) -> Tensor:
    return local_shard_of(tensor) if isinstance(tensor, ShardedTensor) else tensor.detach()


def _mark(values: Tensor) -> None:
    if values.is_floating_point() or values.is_complex():
        values.fill_(torch.nan)
    else:
        values.unsqueeze(-1).view(torch.uint8).fill_(_MARK)


def _is_marked(values: Tensor) -> bool:
    if values.is_floating_point() or values.is_complex():
        return bool(values.isnan().any())
    marked = (values.unsqueeze(-1).view(torch.uint8) == _MARK).all(-1)
    # One short integer may equal the mark by chance.
    by_chance = values.itemsize < 4 and values.dtype != torch.bool
    return bool(marked.any() and (marked.all() or not by_chance))
