"""The collectives that a rank can ask the others for, and for how long each exists.

Every unit, bucket and sharded tensor registers its collectives, and all ranks register in the same order. So a number
means the same collective on every rank, and a request can travel as one integer.

Ranks drop objects at different times, as the garbage collector runs. A collective whose object has died here is
therefore *retired* but goes on serving, until a sync point shows that it has died on all ranks. For example, after
`fit` rank 1 deletes its model while rank 0 still saves it. Rank 1 serves those gathers, and frees its shards at the
first sync point after rank 0 has deleted the model too.
"""

import weakref
import zlib
from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple, Protocol

from .control import ControlGroup

# Launches a collective. It is told whether this rank asked or only serves, and the request's variant.
Launcher = Callable[[bool, int], Any]
_VARIANTS = 2**24


class Collective(NamedTuple):
    number: int
    label: str  # such as "the gather of blocks.0"


class Request(NamedTuple):
    collective: Collective
    variant: int = 0  # The collective defines its meaning, such as which flat buffers take part.

    def packed(self) -> int:
        """Positive, and ordered like the collectives' numbers."""
        return self.collective.number * _VARIANTS + self.variant


def unpack(packed: int) -> tuple[int, int]:
    """The number and the variant."""
    return divmod(packed, _VARIANTS)


class NewTensor(Protocol):
    """A sharded tensor that was made without a sync point, probably on all ranks alike. It has no number yet."""

    @property
    def label(self) -> str: ...

    @property
    def is_unnumbered(self) -> bool: ...

    def register(self) -> None: ...


class Changes(NamedTuple):
    """What was retired and what is new on this rank, since the last sync point."""

    retired: list[int]
    new_tensors: list[NewTensor]

    @property
    def labels(self) -> list[str]:
        return [tensor.label for tensor in self.new_tensors]

    @property
    def checksum(self) -> int:
        """0 if nothing has changed."""
        if not (self.retired or self.new_tensors):
            return 0
        return zlib.crc32(repr((sorted(self.retired), self.labels)).encode())


class _Comparison(NamedTuple):
    """The changes of some ranks, merged."""

    retired_everywhere: set[int]
    labels: list[str]
    are_labels_equal: bool

    def merge(self, other: "_Comparison") -> "_Comparison":
        are_equal = self.are_labels_equal and other.are_labels_equal and self.labels == other.labels
        return _Comparison(self.retired_everywhere & other.retired_everywhere, self.labels, are_equal)


class Registry:
    """The garbage collector may call `retire` between any two lines here."""

    def __init__(self, forget: Callable[[int], None]) -> None:
        """`forget` is told of each number that goes out of use."""
        self.next_number = 1
        self.retired: dict[int, Launcher | None] = {}  # None for a collective that no rank will ask for
        self._alive: dict[int, tuple[weakref.ref[Any], Any]] = {}  # each launcher's object and function
        self._newly_retired: list[int] = []
        self._new_tensors: list[weakref.ref[NewTensor]] = []
        self._forget = forget

    def register(self, launcher: Any, label: str, number: int | None = None) -> Collective:
        """Give a bound method a number for as long as its object lives. With `number`, it takes that one over."""
        if number is None:
            number = self.next_number
            self.next_number += 1
        self._alive[number] = weakref.ref(launcher.__self__, partial(self._withdraw, number)), launcher.__func__
        return Collective(number, label)

    def note_new(self, tensor: NewTensor) -> None:
        """The tensor gets a number at the next sync point, if all ranks have made the same tensors by then."""
        self._new_tensors.append(weakref.ref(tensor))

    def retire(self, collective: Collective, launcher: Launcher | None) -> None:
        """This rank is done with the collective. `launcher` serves the other ranks until they are done too."""
        self._withdraw(collective.number)
        self.retired[collective.number] = launcher
        self._newly_retired.append(collective.number)

    def stop_serving(self) -> None:
        """No rank is left to ask, so free what the retired collectives hold."""
        self.retired.update(dict.fromkeys(self.retired))

    def is_alive(self, packed: int) -> bool:
        return packed // _VARIANTS in self._alive

    def launcher(self, number: int) -> Launcher:
        if entry := self._alive.get(number):
            reference, function = entry
            return function.__get__(reference())
        if launcher := self.retired.get(number):
            return launcher
        raise RuntimeError(
            "Another rank needs this rank's share of a sharded model that was deleted here. Keep the model on "
            "every rank for as long as one uses it, or call unshard(model) on all ranks first."
        )

    def changes(self) -> Changes:
        alive = [reference() for reference in self._new_tensors]
        new_tensors = [tensor for tensor in alive if tensor and tensor.is_unnumbered]
        self._new_tensors = list(map(weakref.ref, new_tensors))
        return Changes(self._newly_retired[:], new_tensors)

    def settle(self, changes: Changes, control: ControlGroup | None) -> None:
        """All ranks are at a sync point. `control` connects them, and is None if their changes are equal."""
        del self._newly_retired[: len(changes.retired)]
        outcome = _Comparison(set(changes.retired), [], are_labels_equal=True)
        if control:
            retired_so_far = self.retired.copy().keys() - self._newly_retired[:]
            outcome = control.all_reduce(_Comparison(retired_so_far, changes.labels, True), _Comparison.merge)
        self._new_tensors = []
        if outcome.are_labels_equal:
            for tensor in changes.new_tensors:
                tensor.register()
        for number in outcome.retired_everywhere:
            del self.retired[number]

    def _withdraw(self, number: int, dead_reference: object = None) -> None:
        self._alive.pop(number, None)
        self._forget(number)
