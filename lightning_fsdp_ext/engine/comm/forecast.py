"""Predicts which requests a rank will make next, so that one round can settle many.

The forecast is what followed the present request both of the last two times. A wrong forecast is harmless: all ranks
launch the same plan anyway, and one that did not want a request only serves it.

For example, if the last two forward passes gathered A, B, C and A, B, D, then a request for A forecasts B.
"""

import itertools
from collections import defaultdict
from collections.abc import Hashable

from .requests import unpack

LENGTH = 64  # requests that one forecast can hold
_CONTEXTS = 32  # in which a collective is remembered

_Place = tuple[list[int], int]  # a sequence of packed requests, and the index after one of them


class Forecaster:
    def __init__(self) -> None:
        # The last two places of each request, by collective and then by context.
        self._places: defaultdict[int, dict[Hashable, tuple[_Place, ...]]] = defaultdict(dict)
        self._sequence: list[int] = []  # the requests since the last interruption
        self._previous = 0

    def record(self, packed: int, context: Hashable) -> tuple[_Place, ...]:
        """Note a request. Returns where it stood the last two times in this context, for `forecast`."""
        if context is None:
            self.interrupt()
            return ()
        if len(self._sequence) > 64 * LENGTH:  # as in a long generation
            self._sequence = []
        self._sequence.append(packed)
        number, _ = unpack(packed)
        contexts = self._places[number]
        key = packed, context, self._previous  # The previous request tells apart two visits to a unit in one pass.
        earlier = contexts.get(key, ())
        contexts[key] = *earlier[-1:], (self._sequence, len(self._sequence))
        if len(contexts) > _CONTEXTS:
            del contexts[next(iter(contexts))]
        self._previous = packed
        return earlier

    def interrupt(self) -> None:
        """What comes next does not follow from what came last, as at the end of a step."""
        self._sequence = []
        self._previous = 0

    def forget(self, number: int) -> None:
        self._places.pop(number, None)


def forecast(earlier: tuple[_Place, ...]) -> list[int]:
    if len(earlier) < 2:
        return []
    first, second = (sequence[start : start + LENGTH] for sequence, start in earlier)
    return common_prefix(first, second)


def common_prefix(first: list[int], second: list[int]) -> list[int]:
    """Zeros are padding, and end it."""
    if first == second:
        return list(itertools.takewhile(bool, first))
    pairs = zip(first, second, strict=False)
    return [request for request, _ in itertools.takewhile(lambda pair: pair[0] == pair[1] != 0, pairs)]
