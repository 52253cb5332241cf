"""What ties a sharded tensor to its model."""

import weakref
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from torch import Tensor
from torch.utils.hooks import RemovableHandle

from ..core.gradient_sync import GradientSync
from ..core.prefetch import Residency
from ..core.unit import Unit, Weights

GRADIENT_OF = "the gradient of "  # with the name of its weight, the label of a gradient


@dataclass(eq=False)
class Bulk:
    """The bytes of a model's trainable weights, or of its frozen ones, that are not whole on this rank."""

    nbytes: int = 0


class Saved:
    """Stands for a weight's values in autograd's graphs, which hold a position and no memory."""

    is_copy = False  # some graph would hold a copy under DDP, as autocast makes one
    values: Tensor | None = None  # those from before a write that the graph must not see
    is_rebound = False  # that write was `p.data = t`, which views of `p` do not see either


@dataclass(eq=False)
class Owner:
    """What makes a sharded tensor a weight or a gradient of a model."""

    label: str
    anchor: int = 0  # id() of the parameter or gradient itself, as opposed to its aliases; 0 once it is not sharded
    sync: GradientSync | None = None  # a gradient has this,
    copies: Sequence[tuple[Unit, Weights]] = ()  # and a weight these, in which it is gathered
    disown: Callable[[], Callable[[], None] | None] = lambda: None  # weak: makes a gradient's storage a temporary
    of_gradient: GradientSync | None = None  # for a weight that was trainable when it was sharded
    may_differ: bool = False  # nothing trains this weight, so each rank may give it values of its own
    residency: Callable[[], Residency | None] = lambda: None  # weak: a tensor does not keep its whole model alive
    refusal: RemovableHandle | None = None  # the hook on a weight that was converted
    is_quantised: bool = False
    bulk: Bulk | None = None
    released: bool = False  # the Trainer call is over, so a rank may do with it as it likes
    saved: Callable[[], Saved | None] = lambda: None
    tie: "Tie | None" = None
    on_use: Callable[[], None] | None = None  # it was updated in the backward that is still running
    given: Callable[[], Tensor | None] = lambda: None  # `t` of `p.data = t`, flattened, while the user has it

    def detach(self) -> None:
        self.residency, self.copies = lambda: None, ()
        if self.refusal:
            self.refusal.remove()

    def note_use(self) -> None:
        if self.on_use:
            self.on_use()

    def save(self, is_copy: bool) -> Saved:
        if (saved := self.saved()) is None:
            self.saved = weakref.ref(saved := Saved())
        saved.is_copy |= is_copy
        return saved


class Tie(NamedTuple):
    """Two weights that share their memory under DDP, since one was given the other's `.data`, and do not here."""

    first: Owner
    second: Owner
    message: str  # for a write to either

    def end(self) -> None:
        self.first.tie = self.second.tie = None
