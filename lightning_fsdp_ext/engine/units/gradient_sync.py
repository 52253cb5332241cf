"""How far a bucket's gradients have come, and the way to finish them."""

from ..comm.mesh import Mesh
from ..comm.transport import DONE
from ..state import COLLECTING, COMPLETE, NEXT_GRADIENT_STATES, GradientState


class GradientSync:
    def __init__(self, mesh: Mesh, finish_request: int) -> None:
        self.state = COMPLETE
        self.handle = DONE  # the latest reduce
        self._mesh, self._finish_request = mesh, finish_request

    def move_to(self, state: GradientState) -> None:
        assert state in NEXT_GRADIENT_STATES[self.state], (self.state, state)
        self.state = state

    def finish(self, wait: bool = False) -> None:
        """Do what an accumulation window has put off. A running backward is left to itself."""
        if self.state is COLLECTING and self._mesh.phases.running_pass:
            return
        if self.state is not COMPLETE:
            self._mesh.schedule.launch(self._finish_request)
        if wait:
            self.handle.wait()
