"""Which backward is averaged. As under DDP, that is one which the wrapper's forward or the Trainer has armed.

Any other backward, as in a hook or in evaluation, leaves this rank's own whole gradient in `.grad`. The next armed
backward averages that along with its own.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any

import torch
from torch import Tensor

from ..compat.torch_private import tree_leaves
from ..state import Averaging


class Arming:
    def __init__(self, is_automatic: bool) -> None:
        """If `is_automatic`, every backward is armed. That is for the engine alone, with no wrapper to arm it."""
        self.wanted = Averaging.NOW  # what a backward that is armed now will do
        self._is_automatic = is_automatic
        self._held: Averaging | None = None  # for all backwards inside `held`
        self._next: Averaging | None = None  # for the next backward

    @property
    def current(self) -> Averaging | None:
        """What a backward does that starts now. None if it is not armed."""
        return self._held or self._next or (self.wanted if self._is_automatic else None)

    @contextmanager
    def putting_off(self, kind: Averaging) -> Iterator[None]:
        """DDP's `no_sync()`."""
        outer, self.wanted = self.wanted, kind
        try:
            yield
        finally:
            self.wanted = outer

    @contextmanager
    def held(self) -> Iterator[None]:
        """Around the Trainer's own backward, or `manual_backward`."""
        outer, self._held = self._held, self.wanted
        try:
            yield
        finally:
            self._held = outer

    def after_forward(self, output: Any) -> None:
        """The wrapper's forward arms the next backward, and any later one that passes through its output."""
        if not torch.is_grad_enabled():
            return
        if self._next is not Averaging.NOW:  # DDP stays armed through a forward under no_sync()
            self._next = self.wanted
        for tensor in tree_leaves(output):
            if isinstance(tensor, Tensor) and tensor.grad_fn is not None:
                tensor.grad_fn.register_prehook(partial(self._arm_again, self.wanted))

    def after_backward(self) -> None:
        self._next = None

    def _arm_again(self, kind: Averaging, grads: object) -> None:
        self._next = self._next or kind
