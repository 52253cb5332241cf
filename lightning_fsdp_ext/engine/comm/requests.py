"""What each request number means on this rank, and for how long.

A rank may drop a tensor that another is about to read. So what has died here is *kept*, and goes on serving, until the
ranks learn at a rendezvous that it has died on all of them. They number what is new there too.
"""

import weakref
import zlib
from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple, Protocol

from .control import ControlGroup

# Launches a collective. It is told whether this rank asked or only serves, and the request's variant.
Service = Callable[[bool, int], Any]
# A request is a service's number, which is a multiple of this, plus a variant that the service defines.
VARIANTS = 2**24


class Newcomer(Protocol):
    """Made without a rendezvous, probably on all ranks alike."""

    @property
    def label(self) -> str: ...

    @property
    def is_unnumbered(self) -> bool: ...

    def register(self) -> None: ...


class News(NamedTuple):
    """What has died and what is new on this rank since the last rendezvous."""

    dropped: list[int]
    newcomers: list[Newcomer]

    @property
    def labels(self) -> list[str]:
        return [each.label for each in self.newcomers]

    @property
    def checksum(self) -> int:
        return zlib.crc32(repr((sorted(self.dropped), self.labels)).encode()) if any(self) else 0


class Services:
    """The collector may call `keep` between any two lines here."""

    def __init__(self, forget: Callable[[int], None]) -> None:
        """`forget` is told of each number that is withdrawn."""
        self.kept: dict[int, tuple[Service, str] | None] = {}  # None for one that no rank will ask for
        self.newcomers: list[weakref.ref[Newcomer]] = []
        self._dropped: list[int] = []
        self._forget = forget
        self.next_number = VARIANTS
        self._alive: dict[int, tuple[weakref.ref[Any], Any, str]] = {}

    def __contains__(self, request: int) -> bool:
        return number_of(request) in self._alive

    def register(self, service: Any, label: str, number: int | None = None) -> int:
        """Give a method a request number for as long as its object lives. All ranks register in the same order."""
        if number is None:
            number, self.next_number = self.next_number, self.next_number + VARIANTS
        self._alive[number] = weakref.ref(service.__self__, partial(self._withdraw, number)), service.__func__, label
        return number

    def keep(self, number: int, service: Service | None, label: str) -> None:
        """This rank is done with the number."""
        self._withdraw(number)
        self.kept[number] = (service, label) if service else None
        self._dropped.append(number)

    def find(self, request: int) -> tuple[Service, str]:
        if entry := self._alive.get(number_of(request)):
            return entry[1].__get__(entry[0]()), entry[2]
        if kept := self.kept.get(number_of(request)):
            return kept
        raise RuntimeError(
            "Another rank needs this rank's share of a sharded model that was deleted here. Keep the model on "
            "every rank for as long as one uses it, or call unshard(model) on all ranks first."
        )

    def news(self) -> News:
        newcomers = [each for reference in self.newcomers if (each := reference()) and each.is_unnumbered]
        self.newcomers = list(map(weakref.ref, newcomers))
        return News(self._dropped[:], newcomers)

    def settle(self, news: News, differing: ControlGroup | None) -> None:
        """All ranks are at a rendezvous. `differing` connects them if their news differ."""
        gone, alike = set(news.dropped), True
        del self._dropped[: len(gone)]
        if differing:
            own = self.kept.copy().keys() - self._dropped[:], news.labels, True
            gone, _, alike = differing.all_reduce(own, lambda a, b: (a[0] & b[0], a[1], a[2] and b[1:] == (a[1], True)))
        self.newcomers = []
        for each in news.newcomers if alike else ():
            each.register()
        for number in gone:
            del self.kept[number]

    def _withdraw(self, number: int, _: object = None) -> None:
        self._alive.pop(number, None)
        self._forget(number)


def number_of(request: int) -> int:
    return request - request % VARIANTS
