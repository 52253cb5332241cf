"""Follows a backward pass: collects gradients, starts each reduce as early as it can, and publishes `.grad`.

Autograd delivers every gradient, however the weight was used, to the parameter's accumulation node. A hook there takes
it. So tensor hooks see this rank's whole gradient, and `torch.autograd.grad` reduces nothing.
"""

import weakref
import zlib
from collections.abc import Callable, Hashable, Iterable, Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.autograd import Variable
from torch.autograd.graph import get_gradient_edge
from torch.utils.hooks import RemovableHandle

from .flat import Flat, Slot
from .residency import Residency
from .settings import Settings
from .unit import ShardedFlat, Unit
from .world import World, in_backward

_LARGE_BYTES = 8 * 2**20
ROOM_BYTES = 12 * 2**20  # saving less than this at the peak is not worth the time to allocate it again
_EQUAL_COUNTS = "Every rank must call backward the same number of times; on a rank with nothing to learn, use loss * 0."


class Backward:
    """No state here is thread-local, since CUDA runs backward on another thread."""

    def __init__(self, flats: list[Flat], units: list[Unit], world: World, settings: Settings) -> None:
        self.flats = flats
        self.residency = Residency(units, world.schedule, settings)
        self.sync = True  # False for the micro-batches before an accumulation window's last
        self.update: Callable[[list[Tensor]], None] | None = None  # steps parameters, under step_in_backward
        self._world = world
        self._local = settings.accumulate_locally
        self._unit_of: dict[Flat, Unit] = {flat: unit for unit in units for flat in unit.flats}
        self._callback: Callable[[], object] = lambda: None  # alive for as long as the outermost backward is
        self._open = False
        self._awaited: dict[Flat, set[Slot]] = {}
        self._last: Flat | None = None
        self._reducing: dict[ShardedFlat, bool] = {}  # and whether this rank has no more for it
        self._updated: set[Flat] = set()
        self._task = -1
        self._handles: list[RemovableHandle] = []
        for number, flat in enumerate(flats):
            for index, slot in enumerate(flat.slots):
                self._listen(flat, slot, partial(_on_gradient, weakref.ref(self), number, index))

    @property
    def is_open(self) -> bool:
        """Whether a backward that accumulates gradients is running."""
        return self._open and self._callback() is not None

    def detach(self) -> None:
        for handle in self._handles:
            handle.remove()

    def need(self, unit: Unit) -> None:
        backward = in_backward()
        if backward:
            self._begin()
        self.residency.need(unit, backward, self._context(backward))

    def open(self) -> None:
        """Meet the other ranks before the first gradient is taken."""
        self._begin()
        if self._open:
            return
        sharded = [flat for flat in self.flats if isinstance(flat, ShardedFlat)]
        cleared = _digest(slot.param.grad is None for flat in sharded for slot in flat.slots)
        meeting = self._world.schedule.meet("the start of backward", cleared, remedy=_EQUAL_COUNTS)
        if meeting.least != meeting.greatest:
            raise RuntimeError("Some ranks cleared gradients that others kept. Call zero_grad() alike on all ranks.")
        self._open, self._last = True, None
        self._awaited.clear()
        self._reducing.clear()
        for flat in self.flats:
            flat.open()
            if any(slot.param.requires_grad for slot in flat.slots):
                flat.unreduced = flat.unaveraged = True
        # Memory peaks now: all activations are alive, and autograd holds a unit's whole gradients beside them. The
        # first flats get their gradients last, so they can give up that much. Only a few do, or the work would grow
        # with the ranks.
        room = max((flat.layout.size * flat.dtypes.compute.itemsize for flat in sharded), default=0)
        for flat in sharded[:4] if room > ROOM_BYTES else ():
            if room > 0:
                room -= flat.make_room()

    @contextmanager
    def updating(self, update: Callable[[list[Tensor]], None]) -> Iterator[None]:
        """Around an optimizer's closure: step each flat as soon as its gradient is reduced."""
        self.update = update
        try:
            yield
        finally:
            self.update = None
            self._updated.clear()

    def refuse_updated(self, flats: Iterable[Flat]) -> None:
        if self._updated and (flat := next(filter(self._updated.__contains__, flats), None)):
            raise RuntimeError(
                f"step_in_backward has updated {flat.name}, but the step uses it again, in a second backward or a "
                "reentrant checkpoint. Use one backward with use_reentrant=False, or turn step_in_backward off."
            )

    def add(self, flat: ShardedFlat, slots: list[Slot], grads: list[Tensor]) -> None:
        self._turn_to(flat)
        flat.add(slots, grads)

    def arrived(self, flat: Flat, slot: Slot, grad: Tensor | None) -> None:
        """Autograd has no more for this parameter in the current graph."""
        if flat is not self._last or not self.is_open:
            self._turn_to(flat)
        if not isinstance(flat, ShardedFlat):
            flat.holding = True
        elif slot.param._post_accumulate_grad_hooks:
            raise RuntimeError(
                f"{slot.name} has a post-accumulate-grad hook, but a sharded parameter never accumulates this rank's "
                "own gradient. Use register_hook for that gradient, or on_after_backward for the averaged one."
            )
        elif grad is not None and slot.param.requires_grad:
            flat.add([slot], [grad])
        awaited = self._awaited[flat]
        awaited.discard(slot)
        if not awaited:
            self._complete(flat)

    def _listen(self, flat: Flat, slot: Slot, hook: Callable[..., Any]) -> None:
        param = slot.param
        if not (param.is_floating_point() or param.is_complex()):
            return
        trainable = param.requires_grad
        slot.node = get_gradient_edge(param.requires_grad_()).node  # a frozen parameter may be thawed later
        param.requires_grad_(trainable)
        # A sharded parameter's gradient is taken before autograd stores it, and a replicated one's is noted after.
        register = slot.node.register_prehook if isinstance(flat, ShardedFlat) else slot.node.register_hook
        self._handles.append(register(hook))

    def _context(self, backward: bool) -> Hashable:
        return (self.sync,) if backward else torch.is_grad_enabled()

    def _begin(self) -> None:
        """Arrange for the end of the outermost backward. After an exception autograd drops the callback unused."""
        if self._callback() is None:
            callback = partial(self._end)
            self._callback, self._open = weakref.ref(callback), False
            self._task = torch._C._current_graph_task_id()
            Variable._execution_engine.queue_callback(callback)

    def _turn_to(self, flat: Flat) -> None:
        self.open()
        self.refuse_updated([flat])
        # Unused parameters never arrive. Once backward moves on, their flat does not wait for them.
        for other, awaited in list(self._awaited.items()):
            elsewhere = other is not flat and self._unit_of.get(other, other) is not self._unit_of.get(flat)
            if elsewhere and isinstance(other, ShardedFlat) and not any(map(will_accumulate, awaited)):
                self._complete(other)
        # A large reduce has had this unit's backward to overlap with, and its buffer can take the next gradients.
        for earlier in self._reducing:
            if (
                self._unit_of[earlier] is not self._unit_of.get(flat)
                and earlier.shard.nbytes * earlier.mesh.shards.size > _LARGE_BYTES
            ):
                earlier.wait_for_reduce()
        if flat not in self._awaited:
            self._awaited[flat] = {slot for slot in flat.slots if slot.param.requires_grad}
        self._last = flat

    def _complete(self, flat: Flat) -> None:
        del self._awaited[flat]
        self._last = None
        unit = self._unit_of.get(flat)
        if unit and not any(other in self._awaited for other in unit.flats):
            self.residency.after_gradients(unit, self._context(True))
        # A nested backward, as in reentrant checkpointing, cannot tell whether the outer one has more to come.
        self._reduce(flat, final=torch._C._current_graph_task_id() == self._task)

    def _reduces(self, flat: Flat) -> bool:
        """Replicated gradients wait for the window's end, as under DDP: reducing them sooner frees nothing."""
        return self.sync or (isinstance(flat, ShardedFlat) and not self._local)

    def _reduce(self, flat: Flat, final: bool = False) -> None:
        if not (flat.holding and self._reduces(flat)):
            return
        self._world.schedule.ask(flat.reduce_request, backward=True, context=self._context(True))
        if isinstance(flat, ShardedFlat):
            # Wait for each reduce one unit later, when it has had that unit's backward to overlap with.
            for earlier in [other for other in self._reducing if self._unit_of[other] is not self._unit_of[flat]]:
                earlier.wait_for_reduce()
                if self._reducing.pop(earlier):
                    self._update_early(earlier)
            self._reducing[flat] = final

    def _update_early(self, flat: ShardedFlat) -> None:
        """Step a flat that every rank is done with. Where ranks differ, it waits for the ordinary step."""
        if not (self.update and self.sync) or flat in self._awaited:
            return
        present = flat.present()
        if self._world.schedule.together(f"the update of {flat.name} #{flat.reduce_request}:{_digest(present):x}"):
            flat.wait_for_reduce()  # it may have served another since
            flat.publish(present)
            flat.average()
            if flat.mesh.replicas:
                flat.mesh.replicas.wait()
            with torch.no_grad():
                self.update([slot.param for slot in flat.slots if slot.param.grad is not None])
            flat.drop_gradients()
            self._updated.add(flat)

    def _end(self) -> None:
        try:
            self.residency.release_all()
            if self._open:
                self._close()
        finally:
            self._callback, self._open = lambda: None, False

    def _close(self) -> None:
        for flat in reversed(self.flats):
            self._reduce(flat)
        present = [flag for flat in self.flats for flag in flat.present()]
        meeting = self._world.schedule.meet("the end of backward", _digest(present), remedy=_EQUAL_COUNTS)
        anywhere = iter(present if meeting.least == meeting.greatest else self._world.messenger.maximum(present))
        self.flats[0].finish()
        for flat in self.flats:
            flat.publish([next(anywhere) for _ in flat.slots])
            flat.unreduced &= not self._reduces(flat)
            if flat.unaveraged and self.sync:
                flat.average()
            flat.unaveraged &= not self.sync and flat.mesh.replicas is not None
        self.flats[0].finish()


def will_accumulate(slot: Slot) -> bool:
    """Whether the running backward is going to deliver this parameter's gradient to `.grad`."""
    try:
        return torch._C._will_engine_execute_node(slot.node)  # type: ignore[arg-type]
    except RuntimeError:  # torch.autograd.grad asks for this very parameter
        return False


def _on_gradient(owner: "weakref.ref[Backward]", number: int, index: int, *grads: Any) -> tuple[None] | None:
    backward = owner()
    if backward is None:
        return None
    flat = backward.flats[number]
    backward.arrived(flat, flat.slots[index], grads[-1][0])
    return (None,) if len(grads) == 1 else None  # only the hook before accumulation has a single argument


def _digest(flags: Iterable[bool]) -> int:
    return zlib.crc32(bytes(flags))
