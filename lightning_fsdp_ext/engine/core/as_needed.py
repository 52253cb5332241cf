"""A checkpointed block that keeps its activations for as long as the `MemoryPlanner` lets it.

The block runs under torch's checkpoint, which gives autograd a token for each saved tensor. Hooks of our own also hold
each tensor under its token. The invariant: backward gets the held tensor while there is one, and otherwise hands the
token back to torch, which recomputes the block. Both give the same values.

For example, block 0 runs with memory to spare. Eight blocks later the batch proves too long, and block 0 drops its
tensors. Backward then recomputes block 0, and no other.

A block can also be larger than any before it, and run out of memory before the planner's next look. Everything that is
held is then dropped, the block's forward is undone, and it starts again as an ordinary checkpoint.
"""

import traceback
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor, nn

from ..comm import sync_points
from ..comm.mesh import Mesh
from ..compat import compiler
from ..compat.torch_private import (
    backward_id,
    in_backward,
    in_functorch_transform,
    is_checkpoint_hook,
    never_traced,
    saved_tensors_hooks_in_force,
    tree_leaves,
    write_count,
)
from ..errors import modified_in_place
from .forward import HookedModule
from .planner import BlockCall, MemoryPlanner, Size
from .recompute import Checkpointed
from .snapshot import Snapshot


class CheckpointedAsNeeded(Checkpointed):
    def __init__(self, module: nn.Module, hooked: HookedModule, device: torch.device, name: str) -> None:
        super().__init__(module, hooked, device)
        self._name = name
        self._is_repeatable = False  # whether the latest call has left its inputs unchanged

    @never_traced
    def _call_with_gradients(self, active_compiler: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        runtime = self._hooked.forward.runtime
        planner = runtime.planner
        if planner is None or in_functorch_transform() or _in_users_checkpoint():
            return compiler.call_with_compiler(active_compiler, self.__wrapped__, args, kwargs)
        generators = torch.default_generator, runtime.mesh.backend.generator  # A second attempt must draw the same.
        snapshot = Snapshot(self._module(), [*args, *kwargs.values(), *generators])  # type: ignore[arg-type]
        inputs = _tensors_in((args, kwargs))

        def run(attempt: _Attempt) -> Any:
            output = self._checkpoint(active_compiler, args, kwargs, snapshot, attempt.holding)
            self._is_repeatable = attempt.call.can_run_again
            attempt.end_forward(output)
            return output

        holds = not (planner.is_short and self._is_repeatable)
        first = _Attempt(BlockCall(self._name, inputs), runtime.mesh, planner, holds)
        try:
            return run(first)
        except torch.OutOfMemoryError as error:
            if first.has_communicated() or not first.call.can_run_again:
                raise
            traceback.clear_frames(error.__traceback__)  # They hold the attempt's tensors.
        # This block is larger than those before it. With all memory given up, it needs no more than under "auto".
        first.call.drop()
        planner.give_up_all()
        snapshot.roll_back()
        return run(_Attempt(BlockCall(self._name, inputs), runtime.mesh, planner, holds=False))

    def _before_recompute(self) -> None:
        """The last memory to give up is that of the collectives in flight.

        Those can be more than usual. Ranks that have kept their gather budget run ahead, and this one serves their
        reduces early.
        """
        runtime = self._hooked.forward.runtime
        if runtime.planner and runtime.planner.is_short:
            runtime.mesh.wait()


class _Attempt:
    """One forward of a block, and the hooks through which backward gets what it has saved."""

    def __init__(self, call: BlockCall, mesh: Mesh, planner: MemoryPlanner, holds: bool) -> None:
        self.call = call
        self._mesh = mesh
        self._planner = planner
        self._saved_bytes = 0
        self._collectives_before = self._mesh.groups.foreign_collectives
        self._communicates = False
        self._is_in_forward = True
        self._latest_backward = -1  # the id of the latest backward that has come to the block
        if not holds:
            call.drop()

    def has_communicated(self) -> bool:
        """Whether the forward so far has made a collective of its own, as SyncBatchNorm does."""
        return self._mesh.groups.foreign_collectives != self._collectives_before

    @contextmanager
    def holding(self) -> Iterator[None]:
        """Around the forward, inside torch's checkpoint."""
        make_token, recompute = saved_tensors_hooks_in_force()
        call = self.call

        def pack(tensor: Tensor) -> Any:
            token = make_token(tensor)
            self._saved_bytes += _nbytes(tensor)
            if not call.is_dropped:
                # A saved output would keep its own graph alive, so it is detached.
                call.held[token] = (tensor if tensor.is_leaf else tensor.detach()), write_count(tensor)
            return token

        def unpack(token: Any) -> Tensor:
            is_first = not self._is_in_forward and backward_id() != self._latest_backward
            if is_first:
                self._start_backward()
            tensor = recompute(token) if call.is_dropped else _unchanged(*call.held[token])
            if is_first:
                self._planner.after_recompute(call)
            return tensor

        with torch.autograd.graph.saved_tensors_hooks(never_traced(pack), never_traced(unpack)):
            yield

    def end_forward(self, output: Any) -> None:
        self._is_in_forward = False
        self._communicates = self.has_communicated()
        self.call.size = Size(self._saved_bytes, sum(map(_nbytes, _tensors_in(output))))
        self._planner.after_forward(self.call)

    def _start_backward(self) -> None:
        self._latest_backward = backward_id()
        if self._communicates:  # A recompute repeats the block's collectives, so all ranks must make it, or none.
            point = sync_points.RECOMPUTE.of(self.call.block)
            spread = self._mesh.schedule.try_sync(point, int(self.call.is_dropped))
            if spread and spread.greatest:
                self.call.drop()
        self._planner.before_backward(self.call)


def _in_users_checkpoint() -> bool:
    """Whether the block runs inside another checkpoint or its recompute. That one frees the activations already."""
    pack, _ = saved_tensors_hooks_in_force() or (None, None)
    return in_backward() or is_checkpoint_hook(pack) or getattr(pack, "is_recomputed", False)


def _unchanged(tensor: Tensor, writes: int) -> Tensor:
    """Hooks switch off autograd's check for tensors that have changed since they were saved, so it is made here."""
    if write_count(tensor) != writes:
        raise modified_in_place(f"a tensor of shape {tuple(tensor.shape)}.")
    return tensor


def _tensors_in(value: Any) -> list[Tensor]:
    """The plain ones. A weight that is passed to a block is no part of the batch."""
    return [leaf for leaf in tree_leaves(value) if type(leaf) is Tensor]


def _nbytes(tensor: Tensor) -> int:
    """`Tensor.nbytes` refuses a sparse tensor. A tensor that keeps other memory alive says so in `kept_bytes`."""
    return tensor.numel() * tensor.element_size() + vars(tensor).get("kept_bytes", 0)
