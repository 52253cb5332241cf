"""How far a bucket's gradients have come, the way to finish them, and what may be done with them meanwhile."""

from ..comm.mesh import Mesh
from ..comm.transport import DONE
from ..compat.torch_private import in_backward
from ..errors import Unsupported, warn
from ..state import COLLECTING, COMPLETE, NEXT_GRADIENT_STATES, Averaging, GradientState

_CAUSE = (
    "inside an accumulation window or after a backward under no_sync(). DDP has each rank's own gradient there, but a "
    "sharded one is the average so far."
)
_REMEDY = "Give FSDPExtStrategy accumulation='local', which keeps each rank's own."


class GradientSync:
    def __init__(self, mesh: Mesh, finish_request: int) -> None:
        self.state = COMPLETE
        self.handle = self.averaging = self.download = DONE  # the latest reduce, and what follows it
        self.early: Averaging | None = None  # the kind of backward whose gradients are averaged here and not in DDP
        self.was_read = False  # since that backward, so that what the program does next may depend on them
        self._mesh, self._finish_request = mesh, finish_request

    def move_to(self, state: GradientState) -> None:
        assert state in NEXT_GRADIENT_STATES[self.state], (self.state, state)
        self.state = state

    @property
    def is_early(self) -> bool:
        """Whether the user's code sees an average where DDP would show this rank's own gradient."""
        return self.early is not None and self._mesh.world_group.size > 1 and not in_backward()

    def note_read(self, label: str) -> None:
        if not self.is_early:
            return
        if self.early is Averaging.NO_SYNC:
            raise self.refusal(f"The program reads {label}")
        self.was_read = True
        warn(f"A gradient is read {_CAUSE} If you need this rank's own: {_REMEDY}")

    def refusal(self, action: str, remedy: str = _REMEDY) -> Unsupported:
        return Unsupported(f"{action} {_CAUSE} {remedy}")

    def finish(self, wait: bool = False) -> None:
        """Do what an accumulation window has put off. A running backward is left to itself."""
        if self.state is COLLECTING and self._mesh.phases.running_pass:
            return
        if self.state is not COMPLETE:
            self._mesh.schedule.launch(self._finish_request)
        if wait:
            self.wait()

    def wait(self) -> None:
        """Until the shards may be used. Each of these can start the next."""
        self.handle.wait()
        self.averaging.wait()
        self.download.wait()
