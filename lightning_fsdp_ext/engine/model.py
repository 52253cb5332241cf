"""A sharded module, from the end of sharding to the end of its life. `state.Stage` draws that life cycle."""

import weakref
from collections.abc import Callable, Iterable, Iterator
from contextlib import AbstractContextManager, contextmanager

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from .comm import sync_points
from .compat.torch_private import own_buffers, shared_buffers
from .core.backward import Reducer
from .core.bucket import ReplicatedBucket
from .core.budget import AutoBudget
from .core.call import Forward
from .core.forward import end_recompute
from .core.runtime import Runtime
from .state import FORWARD, Averaging, Stage
from .tensor.contents import unshard_parameter
from .tensor.local_shards import is_sharded, storage_of
from .tensor.storage import check_copies
from .world import World

_STEP_IN_WINDOW = (
    "Let the last backward before the step average its gradients. If you average them yourself, give FSDPExtStrategy "
    "accumulation='local'. If each rank is to take a step of its own, use sharding_strategy='NO_SHARD'."
)


class ShardedModel:
    """The module's hooks keep this object alive, and nothing here refers back to a module strongly."""

    def __init__(self, root: nn.Module, names: dict[Tensor, str], world: World, runtime: Runtime) -> None:
        self.root = weakref.ref(root)
        self.names = names  # of every parameter that this model manages
        self.number = world.models_added  # the same on all ranks
        self.world = world
        self.runtime = runtime
        self.mesh = runtime.mesh
        self.settings = runtime.settings
        self.lifecycle = runtime.lifecycle
        self.undo: list[Callable[[], object]] = []  # what takes the hooks off
        self.notices: list[str] = []
        self.warnings: list[str] = []
        self.trains = False  # whether a batch has run with gradients on
        self.steps = 0  # that are complete: updates, or batches until one trains
        self.last_updated: set[int] | None = None  # the ids of the parameters that had gradients at the latest update
        self._has_step_ended = False
        # DDP never broadcasts the buffers of a module that began with none. A callback may add some later.
        self._had_buffers = bool(shared_buffers(root))
        self._buffer_tables = [own_buffers(module) for module in root.modules()]
        self._start_drivers()
        world.add_model(self)

    def _start_drivers(self) -> None:
        self.reducer = Reducer(self.runtime)
        self.arming = self.reducer.arming
        self.budget: AutoBudget | None = None
        if self.settings.gather_budget == "auto" and self.runtime.routine_units:
            self.budget = AutoBudget(self.runtime, self.reducer, self.settings.node_size or self.world.size)
        self.forward = Forward(self.runtime, self.reducer, self.budget)

    @property
    def detached(self) -> bool:
        return self.lifecycle.stage is Stage.DETACHED

    @property
    def stale(self) -> bool:
        """Whether the module must be sharded again to train, as after `unshard` or a change of dtype or device."""
        return not self.lifecycle.can_gather

    def owns_any(self, params: Iterable[Tensor]) -> bool:
        return any(param in self.names for param in params)

    # A step.

    @contextmanager
    def batch(self) -> Iterator[None]:
        """A training or evaluation step, in which the module may be used in any way."""
        self.world.raise_swallowed_error()
        check_copies(self.mesh)
        self._count_step()
        if self.runtime.planner:
            self.runtime.planner.before_batch()
        if self.budget:
            steps_to_measure = 2 if self.trains else 1  # An optimizer's state is there from its second step on.
            self.budget.before_batch(is_measured=self.steps >= steps_to_measure)
        self.mesh.writes.first_number_of_batch = self.mesh.registry.next_number
        forward = self.forward
        outer_calls = len(forward.calls)
        forward.is_batch_new = True
        try:
            with self.mesh.phases.begin(FORWARD):
                yield
        finally:
            forward.is_batch_new = False
            self.runtime.prefetcher.end_pass()
            self.mesh.schedule.forecaster.interrupt()
            forward.end_calls(outer_calls)  # A KeyboardInterrupt skips their `Leave` hooks.

    def _count_step(self) -> None:
        if torch.is_grad_enabled() and not self.trains:
            self.trains = True
            self.steps = 0
        elif self._has_step_ended:
            self.steps += 1
        self._has_step_ended = not self.trains

    def sync_buffers(self, source: int = 0) -> None:
        """Give every rank the buffers of one rank: the greatest `source` that any of them names."""
        root = self.root()
        if root is None or not any(self._buffer_tables):
            return
        buffers = shared_buffers(root)
        for buffer in buffers:
            unshard_parameter(buffer)  # It may have been made from a weight, as a pruning mask is.
        if not (buffers and self._had_buffers):
            return
        if spread := self.mesh.schedule.try_sync(sync_points.BUFFERS.by(self), source):
            self.mesh.world_group.broadcast(buffers, spread.greatest)

    def sync_replicated(self, source: int, optimizers: Iterable[Optimizer]) -> None:
        """Give every rank one rank's trainable replicated parameters, and their state. All ranks have just met."""
        buckets = [bucket for bucket in self.runtime.buckets if isinstance(bucket, ReplicatedBucket)]
        params = [param.tensor for bucket in buckets for param in bucket.params if param.tensor.requires_grad]
        state = [
            value
            for optimizer in optimizers
            for param in params
            for value in optimizer.state.get(param, {}).values()
            if isinstance(value, Tensor) and value.device == param.device
        ]
        self.mesh.wait()
        self.mesh.world_group.broadcast([*params, *state], source)

    def no_sync(self, kind: Averaging = Averaging.ACCUMULATING) -> AbstractContextManager[None]:
        """Around the micro-batches before an accumulation window's last."""
        return self.arming.putting_off(kind)

    def expect_backward(self, loss: Tensor) -> None:
        """Join the other ranks in the backward of `loss`, even if it reaches no parameter on this one."""
        if loss.requires_grad and self.runtime.buckets:
            loss.register_hook(self._join_backward)

    def _join_backward(self, grad: Tensor) -> None:
        if self.reducer.takes_gradients:
            self.reducer.start()

    def start_empty_backward(self, averaging: Averaging) -> None:
        """From inside a backward that reaches no parameter: add zeros to the other ranks' backward."""
        with self.arming.putting_off(averaging), self.arming.held():
            self.reducer.start()

    def ensure_gradients(self) -> None:
        """No rank had a loss for this backward. If it ends a window that left no gradient at all, give zeros.

        That is what `loss * 0` gives, and momentum and weight decay then still act. Which parameters such a loss would
        have reached is not known, so they are those of the latest update.
        """
        if not self.reducer.ends_window or any(param.grad is not None for param in self.names):
            return
        expected = set(map(id, self.names)) if self.last_updated is None else self.last_updated
        with self.mesh.backend.on_engine_stream(), self.mesh.failures.committed_values:
            for bucket in self.runtime.buckets:
                bucket.publish([param.tensor.requires_grad and id(param.tensor) in expected for param in bucket.params])

    def forget_step(self) -> None:
        """Drop all gradients, and all that a step which raised has left behind. All ranks have just met."""
        self.runtime.reshard()
        self.arming.after_backward()
        self.runtime.keep.between_batches.before_update()
        self.last_updated = None
        for bucket in self.runtime.buckets:
            bucket.forget_step()
            for param in bucket.params:
                end_recompute(param.tensor)

    def finish_reduce(self) -> None:
        """Launch the reduces that an accumulation window has put off."""
        for bucket in self.runtime.buckets:
            bucket.finish()

    def before_update(self, params: Iterable[Tensor]) -> None:
        """`params` are the optimizer's."""
        self._has_step_ended = True
        self.runtime.keep.between_batches.before_update()
        if any(bucket.window.averaged_early for bucket in self.runtime.buckets):
            for param in params:
                storage = storage_of(param.grad) if is_sharded(param.grad) else None  # type: ignore[arg-type]
                if storage and storage.window and storage.window.shows_average:
                    raise storage.window.refusal(f"An optimizer steps on {storage.label}", _STEP_IN_WINDOW)
        self.finish_reduce()

    def free_kept_weights(self) -> None:
        """Something other than a training step comes next, and needs the memory."""
        self.runtime.keep.between_batches.clear()

    # The end.

    def release(self) -> None:
        """The run is over. What sharding cannot do from now on makes weights whole on the rank that asks."""
        self.lifecycle.release()
        self.world.threads.runs.discard(self)
        for bucket in self.runtime.buckets:
            for param in bucket.params:
                param.node = None  # While a node holds its tensor, the collector cannot see a cycle through its hooks.
        if self.world.failures.has_raised:  # The next run must not get this one's errors.
            self.mesh.checks.forget()
            self.mesh.writes.with_followers.clear()
        else:
            check_copies(self.mesh, wait=True)

    def detach(self, keep_serving: bool = False) -> None:
        """Take the hooks off the module. Its parameters stay sharded, and readable.

        A rank that does this alone must `keep_serving` its units to the others.
        """
        self.runtime.reshard()
        self.lifecycle.detach()
        while self.undo:
            self.undo.pop()()
        for hook in self.reducer.hooks:
            hook.remove()
        self.world.threads.runs.discard(self)
        self.world.models.pop(self, None)
        # Nothing here may refer to a unit any more, so that shards are freed one by one as their parameters move on.
        self.names = {}
        self.runtime.dissolve(keep_serving)
        self._start_drivers()


def live_models() -> list[ShardedModel]:
    return list(World.latest.models) if World.latest else []


def running_models() -> list[ShardedModel]:
    """Those whose run is not over, oldest first."""
    return [model for model in live_models() if model.lifecycle.is_in_run]


def models_of(module: nn.Module) -> list[ShardedModel]:
    """The sharded models that `module` is, or that it shares a parameter with."""
    return [model for model in live_models() if model.root() is module or model.owns_any(module.parameters())]
