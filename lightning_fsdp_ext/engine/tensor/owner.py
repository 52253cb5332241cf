"""What a sharded weight or gradient knows of the parameter that owns it.

Any use of a sharded tensor may concern its model: a read of a gradient must finish its reduce, and a write to a weight
must drop its gathered copy. This package lies below `core/`, so it asks through `Owner`, which `core.Param` implements.
"""

import weakref
from abc import ABC, abstractmethod
from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor

from ..comm.transport import Handle
from ..compat.torch_private import in_backward
from ..errors import Unsupported, warn
from ..state import Averaging, Lifecycle

_IN_WINDOW = (
    "inside an accumulation window or after a backward under no_sync(). DDP has each rank's own gradient there, but a "
    "sharded one is the average so far."
)
_ACCUMULATE_LOCALLY = "Give FSDPExtStrategy accumulation='local', which keeps each rank's own."


class Window:
    """What the program may do with one bucket's gradients inside an accumulation window.

    DDP averages only at a window's end. We average every micro-batch, to save memory, and the final sums are equal.
    What differs is a gradient that is looked at in between. For example, `p.grad.norm()` there only reads, and gives
    the norm of the average with a warning. Clipping by that norm would change the result of training, and is refused.
    """

    def __init__(self, world_size: int) -> None:
        self.averaged_early: Averaging | None = None  # the kind of backward that we have averaged, and DDP has not
        self.was_read = False  # since that backward, so what the program does next may depend on the difference
        self._world_size = world_size

    @property
    def shows_average(self) -> bool:
        """Whether the user's code sees an average where DDP would show this rank's own gradient."""
        return self.averaged_early is not None and self._world_size > 1 and not in_backward()

    def close(self) -> None:
        """Its gradients have been dropped."""
        self.averaged_early = None
        self.was_read = False

    def note_read(self, label: str) -> None:
        if not self.shows_average:
            return
        if self.averaged_early is Averaging.NO_SYNC:
            raise self.refusal(f"The program reads {label}")
        self.was_read = True
        warn(f"A gradient is read {_IN_WINDOW} If you need this rank's own: {_ACCUMULATE_LOCALLY}")

    def refusal(self, action: str, remedy: str = _ACCUMULATE_LOCALLY) -> Unsupported:
        return Unsupported(f"{action} {_IN_WINDOW} {remedy}")


@dataclass(eq=False)
class ShardedBytes:
    """The size of a model's trainable weights, or of its frozen ones, that are not whole on this rank."""

    nbytes: int = 0


class Saved:
    """Stands for a weight's values in autograd's graphs, which hold only a position. It lives as long as they do."""

    is_copy = False  # Under DDP some graph would hold a copy, as autocast makes one, and so would not see a write.
    values: Tensor | None = None  # from before a write that the graph must not see
    is_rebound = False  # That write was `p.data = t`, which saved views of `p` do not see either.


class Tie(NamedTuple):
    """Two weights that share their memory under DDP, since one was given the other's `.data`, and do not here."""

    first: "Owner"
    second: "Owner"
    message: str  # for a write to either

    def end(self) -> None:
        self.first.tie = None
        self.second.tie = None


class Owner(ABC):
    """It outlives its model if the tensor does. It then has nothing gathered, and no reduce to finish."""

    window: Window

    def __init__(self, name: str, lifecycle: Lifecycle, was_trainable: bool) -> None:
        self.name = name
        self.lifecycle = lifecycle
        self.was_trainable = was_trainable  # when it was sharded
        self.may_differ = False  # Nothing trains the weight, so each rank may give it values of its own.
        self.is_quantised = False
        self.kind_bytes = ShardedBytes()  # shared by all trainable weights of the model, or all frozen ones
        self.tie: Tie | None = None
        self.saved: Callable[[], Saved | None] = _dead_reference  # a weak reference
        self.assigned: Callable[[], Tensor | None] = _dead_reference  # `t` of `p.data = t`, flat, while it lives

    def note_saved(self, is_copy: bool) -> Saved:
        """Autograd saves the weight. The graph must hold on to the result."""
        saved = self.saved()
        if saved is None:
            saved = Saved()
            self.saved = weakref.ref(saved)
        saved.is_copy |= is_copy
        return saved

    # The weight.

    @property
    @abstractmethod
    def is_in_call(self) -> bool:
        """Whether a running call computes with a gathered copy of the weight."""

    @property
    @abstractmethod
    def compute_dtypes(self) -> list[torch.dtype]:
        """The dtypes in which its units gather it."""

    @property
    @abstractmethod
    def may_have_followers(self) -> bool:
        """False if it has neither an `assigned` tensor nor an escaped buffer."""

    @abstractmethod
    def gather(self, dtype: torch.dtype) -> Tensor | None:
        """The weight, flattened, in the buffer of a unit that gathers it in `dtype` or in the master dtype, if any."""

    @abstractmethod
    def gathered_copies(self) -> list[Tensor]:
        """The weight, flattened, in each buffer that is gathered now, and in each copy that a running call has."""

    @abstractmethod
    def escaped_buffers(self) -> list[Tensor]:
        """Earlier gathered buffers that are still alive, because a module has kept a view from its forward."""

    @abstractmethod
    def note_use(self) -> None:
        """Raise if the weight has been updated in the backward that is still running."""

    @abstractmethod
    def note_upload(self, upload: Handle) -> None:
        """A copy from the offloaded shard is in flight, and the next write must wait for it."""

    @abstractmethod
    def note_conversion(self, weight: Tensor) -> None:
        """The weight has got another dtype or device during a run, so its gradient can no longer be averaged."""

    @abstractmethod
    def before_write(self, in_call: bool) -> None:
        """Drop the weight's gathered copies. If a running call uses one, raise, unless `in_call` allows that."""

    # The gradient.

    @abstractmethod
    def finish_reduce(self) -> None:
        """Make the gradient's local shard the average over all ranks, and wait for it."""

    @abstractmethod
    def disown_gradient(self) -> None:
        """Leave the present gradient tensor to the user, as a derived tensor with a copy of its values."""


def _dead_reference() -> None:
    return None


def write_refused(name: str) -> Unsupported:
    return Unsupported(
        f"{name} was modified inside its module's forward, where it is a gathered copy, so the write would be "
        "lost. Add that module to ignored_modules to keep it whole on every rank."
    )
