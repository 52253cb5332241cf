"""How far a bucket's gradients have come, and the way to finish them."""

from ..alerts import warn
from ..comm.mesh import Mesh
from ..comm.transport import DONE
from ..state import COLLECTING, COMPLETE, NEXT_GRADIENT_STATES, GradientState


class GradientSync:
    def __init__(self, mesh: Mesh, finish_request: int) -> None:
        self.state = COMPLETE
        self.handle = self.averaging = self.download = DONE  # the latest reduce, and what follows it
        self.is_early = False  # the latest backward did not end its window, so DDP would have averaged nothing
        self._mesh, self._finish_request = mesh, finish_request

    def move_to(self, state: GradientState) -> None:
        assert state in NEXT_GRADIENT_STATES[self.state], (self.state, state)
        self.state = state

    def warn_if_early(self, action: str) -> None:
        if self.is_early and self._mesh.everyone.size > 1 and not self._mesh.phases.running_pass:
            warn(
                f"{action} inside an accumulation window or after a backward under no_sync(). DDP has each rank's own "
                "gradients there, but sharded ones are the average so far. Use torch.autograd.grad for a rank's own, "
                "or wait for the window's last backward."
            )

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
