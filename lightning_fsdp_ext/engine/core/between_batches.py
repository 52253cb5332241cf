"""Keeps weights gathered from a backward to the next forward, in memory that the activations have left.

Memory peaks around the loss, and is lowest between two micro-batches. Weights that no update will change meanwhile can
wait there for free, and are dropped as the next forward passes them. Those are frozen weights, and all weights inside
an accumulation window. The invariant: the kept weights never exceed the activations that backward has freed so far,
less what the gradients will need. So the peak is no higher.

For example, with LoRA each block saves 300 MB of activations and has 100 MB of frozen weights. When backward leaves a
block it has freed 300 MB, so the block's weights stay. They are gathered once a step, and not twice.
"""

from collections.abc import Collection, Sequence

from torch import Tensor

from ..compat.device import Backend
from .activations import activations_on
from .flat import Flat
from .unit import Unit

_UNITS_TO_PEAK = 2  # Backward may peak as late as after this many units, when gathers and reduces are all under way.


class BetweenBatches:
    def __init__(self, units: list[Unit], in_use: Collection[Unit], backend: Backend, held_at_peak: bool) -> None:
        """`in_use` follows the other units that are gathered, apart from those in the gather budget.

        If weights are `held_at_peak` anyway, as under SHARD_GRAD_OP, keeping them costs no memory.
        """
        self.kept: dict[Unit, int] = {}  # with their bytes
        self.activations = activations_on(backend)
        self.output_bytes = 0  # that the latest call returned
        self.loss_excess = 0  # by how many bytes the loss outweighs a unit's backward
        self.is_followed = True  # by another step's forward, with nothing between that needs the memory
        self._units = units
        self._in_use = in_use
        self._reduced_units = [unit for unit in units if unit.params[0].bucket is unit]  # without tied heads
        self._held_at_peak = held_at_peak
        self._has_frozen = not all(flat.is_trainable for unit in units for flat in unit.flats)
        self._backwards_since_update = 0
        self._accumulates_by_hand = False  # The program has run several averaged backwards before one update.
        # For the running backward.
        self._lasting_shards: set[Tensor] = set()  # No update will change these before the next forward.
        self._reserved_bytes = 0
        self._units_passed = 0
        self._activations_at_start = 0
        self._activations_at_peak = 0

    def may_keep_any(self, ends_window: bool) -> bool:
        """Whether a forward should count its activations."""
        return self._has_frozen or self._accumulates_by_hand or not ends_window

    def start_forward(self) -> None:
        self.stop_taking()
        self.activations.start_forward(self._weight_bytes())

    def start_backward(self, ends_window: bool, trainable: set[Flat]) -> None:
        if ends_window:
            self._backwards_since_update += 1
        if self._backwards_since_update > 1:
            self._accumulates_by_hand = True  # From now on, any backward may be inside a window.
        flats = [flat for unit in self._reduced_units for flat in unit.flats]
        frozen = {flat.shard for flat in flats if flat not in trainable}
        self._has_frozen = bool(frozen)
        if not self.is_followed:
            return
        is_in_window = self._accumulates_by_hand or not ends_window
        self._lasting_shards = {flat.shard for flat in flats} if is_in_window else frozen
        self._reserved_bytes = self._needed_after_peak(frozen, ends_window)
        self._units_passed = 0
        self._activations_at_start = self.activations.live_bytes(self._weight_bytes())
        # A loss holds two tensors like its input. If those outweigh a unit's activations, as logits do, it is the peak.
        per_unit = max(0, self._activations_at_start) // max(1, len(self._units))
        self.loss_excess = 2 * max(0, self.output_bytes - per_unit)

    def _needed_after_peak(self, frozen: set[Tensor], ends_window: bool) -> int:
        """The bytes that the rest of the step needs beyond what its peak holds, which is the last unit's."""
        if not self._units:
            return 0
        shard_bytes = [
            sum(flat.shard.nbytes for flat in unit.flats if flat.shard not in frozen) for unit in self._reduced_units
        ]
        gathered_bytes = [unit.gathered_bytes for unit in self._units]
        ranks = self._units[0].mesh.shard_group.size
        larger_unit = max(gathered_bytes) - gathered_bytes[-1]
        larger_gradient_and_reduce = 2 * ranks * (max(shard_bytes) - shard_bytes[-1])
        # Inside a window no update follows, and the next micro-batch's peak has the gradient shards anyway.
        gradient_shards_and_update = 2 * sum(shard_bytes) if ends_window else 0
        return larger_unit + larger_gradient_and_reduce + gradient_shards_and_update

    def takes(self, unit: Unit) -> bool:
        """Backward is done with the unit. Drop its flat buffers that will change, and keep the rest if they fit."""
        if not self._lasting_shards:
            return False
        unit.wait_for_gather()
        for flat in unit.flats:
            if flat.shard not in self._lasting_shards:
                unit.reshard(only=flat)
        self._units_passed += 1
        live_bytes = self.activations.live_bytes(self._weight_bytes())
        if self._units_passed <= _UNITS_TO_PEAK:
            # What backward has allocated since its start, such as the buffers of a reduce, is no activation.
            self._activations_at_peak = min(live_bytes, self._activations_at_start)
        nbytes = unit.present_bytes
        cost = 0 if self._held_at_peak else nbytes + sum(self.kept.values())
        if not nbytes or cost > self._free_bytes(live_bytes):
            return False
        self.kept[unit] = nbytes
        return True

    def _free_bytes(self, live_bytes: int) -> float:
        peak = self.loss_excess + self._activations_at_peak
        freed = peak - live_bytes
        progress = min(1, max(0, freed / peak)) if peak > 0 else 1  # Gradients grow as backward goes on.
        return freed - progress * self._reserved_bytes

    def _weight_bytes(self) -> int:
        return sum(self.kept.values()) + sum(unit.allocated_bytes for unit in self._in_use)

    def stop_taking(self) -> None:
        self._lasting_shards = set()

    def lacks(self) -> list[bool]:
        """For each unit, whether this rank has not kept it."""
        return [unit not in self.kept for unit in self._units]

    def end_backward(self, lacked_anywhere: Sequence[int]) -> None:
        """Ranks may have batches of different sizes. A unit that one of them lacks is gathered by all, so drop it."""
        self.stop_taking()
        for unit, is_lacked in zip(self._units, lacked_anywhere, strict=True):
            if is_lacked and unit in self.kept:
                del self.kept[unit]
                unit.reshard()

    def before_update(self) -> None:
        """A window that was made by hand has ended. The update needs the memory of the weights that it makes stale."""
        self._backwards_since_update = 0
        if not self._accumulates_by_hand:
            return
        for unit in self.kept:
            for flat in unit.flats:
                if flat.is_trainable:
                    unit.reshard(only=flat)

    def clear(self) -> None:
        while self.kept:
            unit, _ = self.kept.popitem()
            unit.reshard()
