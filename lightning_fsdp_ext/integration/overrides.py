"""Wraps methods of Lightning's objects for a while, where Lightning has no hook.

Invariant: an override is never pickled, and `undo` puts back what the instance had, which may be another override. For
example, `overrides.add(loop, "advance", wrapper)` makes `loop.advance(fetcher)` call `wrapper(original, fetcher)`.
"""

from collections.abc import Callable
from typing import Any


class _Override:
    def __init__(self, owner: object, name: str, wrapper: Callable[..., Any]) -> None:
        self._owner = owner
        self._name = name
        self._wrapper = wrapper
        self._original = getattr(owner, name)
        self._was_on_instance = name in vars(owner)
        vars(owner)[name] = self

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        return self._wrapper(self._original, *args, **kwargs)

    def __reduce__(self) -> Any:
        """Unpickles as the original. `next(iter([x]))` is an identity function that names only builtins."""
        return next, (iter([self._original]),)

    def undo(self) -> None:
        if vars(self._owner).get(self._name) is not self:
            return
        if self._was_on_instance:
            vars(self._owner)[self._name] = self._original
        else:
            del vars(self._owner)[self._name]


class Overrides:
    def __init__(self) -> None:
        self._overrides: list[_Override] = []

    def add(self, owner: object, name: str, wrapper: Callable[..., Any]) -> None:
        self._overrides.append(_Override(owner, name, wrapper))

    def undo(self) -> None:
        while self._overrides:
            self._overrides.pop().undo()
