"""Activation checkpointing, for the modules that `activation_checkpointing_policy` names.

The recompute runs inside its own `HookedModule`, so it gathers the module's unit once for itself and for the backward
that follows. A `Snapshot` makes it see what the forward saw. For example, a block with BatchNorm updates its running
statistics in forward. Its recompute gets copies of the old statistics, so they are not updated twice.
"""

import weakref
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint

from ..compat import compiler
from ..compat.torch_private import never_traced
from .forward import HookedModule
from .snapshot import Snapshot


class Checkpointed:
    """A module's forward under activation checkpointing. It is set on the instance, so no state dict key changes."""

    def __init__(self, module: nn.Module, hooked: HookedModule, device: torch.device) -> None:
        self.replaced = vars(module).get("forward")
        self._module = weakref.ref(module)
        self._hooked = hooked
        # torch restores the random state of the devices of its positional tensors, and a call may have none.
        with torch.inference_mode(False):
            self._on_device = torch.empty(0, device=device)

    @property
    def __wrapped__(self) -> Callable[..., Any]:
        """The original forward, which is also what `inspect.signature` reports."""
        module = self._module()
        return self.replaced or type(module).forward.__get__(module)  # type: ignore[union-attr]

    @compiler.not_a_graph_of_its_own
    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        if not torch.is_grad_enabled():
            return self.__wrapped__(*args, **kwargs)
        if torch.compiler.is_dynamo_compiling():
            compiler.refuse_full_graph()
        return self._outside_graph(args, kwargs)

    @torch.compiler.disable(recursive=False)
    def _outside_graph(self, args: Any, kwargs: dict[str, Any]) -> Any:
        """Under torch.compile the module's forward is compiled, in both runs, and the checkpoint around it is not."""
        return self._call_with_gradients(compiler.active_compiler(), args, kwargs)

    @never_traced
    def _call_with_gradients(self, active_compiler: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        snapshot = Snapshot(self._module(), [*args, *kwargs.values()])  # type: ignore[arg-type]
        return self._checkpoint(active_compiler, args, kwargs, snapshot)

    def _checkpoint(
        self,
        active_compiler: Any,
        args: Any,
        kwargs: dict[str, Any],
        snapshot: Snapshot,
        around_forward: Callable[[], AbstractContextManager[None]] = nullcontext,
    ) -> Any:
        is_recompute = False

        def run(on_device: Tensor, *args: Any) -> Any:
            with self._recomputing(snapshot) if is_recompute else around_forward(), self._hooked.running():
                if is_recompute:
                    self._before_recompute()
                return compiler.call_with_compiler(active_compiler, self.__wrapped__, args, kwargs)

        output = checkpoint(never_traced(run), self._on_device, *args, use_reentrant=False)
        is_recompute = True
        snapshot.after_forward(self._hooked.forward.runtime.mesh.checks)
        return output

    def _before_recompute(self) -> None:
        """For subclasses. The module's weights are gathered by now."""

    @contextmanager
    def _recomputing(self, snapshot: Snapshot) -> Iterator[None]:
        writes = self._hooked.forward.runtime.mesh.writes
        outer = writes.is_recomputing
        writes.is_recomputing = True
        try:
            with snapshot.restored():
                yield
        finally:
            writes.is_recomputing = outer

    def __reduce__(self) -> Any:
        """A copy of the module gets its original forward back."""
        if self.replaced is None:
            return getattr, (self._module(), "forward")
        return next, (iter([self.replaced]),)
