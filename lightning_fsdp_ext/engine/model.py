"""A sharded module while it runs."""

import weakref
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field

import torch
from torch import Tensor, nn

from .comm.mesh import Mesh
from .comm.schedule import MOST_PATIENT
from .compat.torch_private import ignored_by_ddp, own_buffers
from .core.backward import Reducer
from .core.bucket import Bucket
from .core.budget import AutoBudget
from .core.prefetch import Residency
from .core.unit import Unit
from .core.unsharded import Forward
from .settings import Settings
from .state import FORWARD
from .tensor.collectives import ShardedOperands
from .tensor.contents import unshard_parameter
from .tensor.owner import Owner
from .tensor.sharded import owner_of
from .tensor.storage import check_copies
from .world import World

_STEP_IN_WINDOW = (
    "Let the last backward before the step average its gradients. If you average them yourself, give FSDPExtStrategy "
    "accumulation='local'. If each rank is to take a step of its own, use sharding_strategy='NO_SHARD'."
)
_MODELS: "weakref.WeakKeyDictionary[ShardedModel, None]" = weakref.WeakKeyDictionary()


@dataclass
class Parts:
    """What sharding makes of a module."""

    names: dict[Tensor, str] = field(default_factory=dict)  # every parameter that the engine looks after
    units: list[Unit] = field(default_factory=list)
    buckets: list[Bucket] = field(default_factory=list)  # one for each unit, and then the replicated ones
    owners: list[Owner] = field(default_factory=list)


class ShardedModel:
    """The module's hooks keep this object alive, and nothing here refers back to a module strongly."""

    parts: Parts
    residency: Residency

    def __init__(self, root: nn.Module, world: World, mesh: Mesh, settings: Settings, parts: Parts) -> None:
        self.root = weakref.ref(root)
        self.world, self.mesh, self.settings = world, mesh, settings
        self.detached = False
        self.steps = 0  # that are complete: updates, or until a batch trains, batches
        self.trains = self._step_ended = False
        self.undo: list[Callable[[], object]] = []  # what takes the hooks off
        self.notices: list[str] = []
        self.warnings: list[str] = []
        self._buffer_tables = [own_buffers(module) for module in root.modules()]  # a callback may add to them
        self._had_buffers = bool(shared_buffers(root))  # DDP never broadcasts those of a module that began with none
        self._adopt(parts)
        world.interceptor.operands = ShardedOperands
        self._lease = world.interceptor.start()
        _MODELS[self] = None

    def __del__(self) -> None:
        for unit in self.parts.units:
            unit.prepared.clear()  # a cycle through autograd, which the collector cannot see

    @property
    def stale(self) -> bool:
        """Whether the module must be sharded again to train, as after `unshard` or a change of dtype or device."""
        return self.detached or self.residency.stale

    @contextmanager
    def batch(self) -> Iterator[None]:
        """A training or evaluation step, in which the module may be used in any way."""
        if error := self.world.interceptor.swallowed:
            self.world.interceptor.swallowed = None
            raise error
        check_copies(self.mesh)
        self._count_step()
        if self.forward.budget:  # an optimizer's state is there from its second step on
            self.forward.budget.before_batch(is_measured=self.steps > self.trains)
        self.mesh.writes.watermark = self.mesh.schedule.services.next_number
        depth, self.forward.may_free_gradients = len(self.forward.calls), True
        try:
            with self.mesh.phases.begin(FORWARD):
                yield
        finally:
            self.forward.may_free_gradients = False
            self.residency.end_pass()
            self.mesh.schedule.end_forecast()
            while len(self.forward.calls) > depth:  # an interrupt skipped their `Leave` hooks
                self.forward.calls.pop()[1].__exit__(None, None, None)

    def expect_backward(self, loss: Tensor) -> None:
        """Join the other ranks in the backward of `loss`, even if it reaches no parameter on this one."""
        if loss.requires_grad and self.parts.buckets:
            loss.register_hook(self._join_backward)

    def _join_backward(self, grad: Tensor) -> None:
        if not self.detached and self.reducer.takes_gradients:
            self.reducer.open()

    def finish_reduce(self) -> None:
        """Finish the reduces that an accumulation window has put off."""
        for bucket in self.parts.buckets:
            bucket.sync.finish()

    def before_update(self, params: Iterable[Tensor]) -> None:
        """`params` are the optimizer's."""
        self._step_ended = True
        self.reducer.before_update()
        if any(bucket.sync.early for bucket in self.parts.buckets):
            for owner in filter(None, (owner_of(param.grad) for param in params)):
                if owner.sync and owner.sync.is_early:
                    raise owner.sync.refusal(f"An optimizer steps on {owner.label}", _STEP_IN_WINDOW)
        self.finish_reduce()

    def sync_buffers(self) -> None:
        """Give every rank the buffers of rank zero."""
        if any(self._buffer_tables) and (root := self.root()) is not None:
            for buffer in (buffers := shared_buffers(root)):
                unshard_parameter(buffer)  # one that was made from a weight, as a pruning mask is
            if (
                buffers
                and self._had_buffers
                and self.mesh.schedule.try_rendezvous("the broadcast of buffers", MOST_PATIENT)
            ):
                self.mesh.world_group.broadcast(buffers)

    def release(self) -> None:
        """The Trainer call is over. What sharding cannot do now makes weights whole on the rank that asks."""
        self.reducer.release()
        self.mesh.schedule.threads.runs.discard(self._lease)
        for owner in self.parts.owners:
            owner.released = True
        for unit in self.parts.units:
            unit.released = True
        if self.mesh.schedule.failed:  # the next run must not get this one's errors
            self.mesh.checks.forget()
            self.mesh.writes.shared.clear()
        else:
            check_copies(self.mesh, wait=True)

    def leave_device(self) -> None:
        """After `release`, once the weights and gradients have moved to the host: free their flat buffers.

        From now on each operator gathers the weights that it uses, and runs where they are.
        """
        self.residency.stale = True
        for owner in self.parts.owners:
            owner.detach()
        for unit in self.parts.units:
            unit.drop_shards()
        for bucket in self.parts.buckets:
            bucket.drop_gradients()
        self.parts = Parts(self.parts.names)

    def reshard(self) -> None:
        """Free every gathered weight."""
        self.residency.reshard_all()
        self.residency.valley.clear()
        for unit in self.parts.units:
            unit.reshard()
        self.mesh.wait()

    def detach(self, alone: bool = False) -> None:
        """Take the hooks off the module. Its parameters stay sharded, and readable."""
        self.reshard()
        for unit in self.parts.units:
            unit.released = alone
        self.detached = True
        while self.undo:
            self.undo.pop()()
        self.world.interceptor.leases.discard(self._lease)
        self.mesh.schedule.threads.runs.discard(self._lease)
        _MODELS.pop(self, None)
        self._adopt(Parts())  # so that shards are freed one by one, as their parameters move on

    def owns_any(self, params: Iterable[Tensor]) -> bool:
        return any(param in self.parts.names for param in params)

    def _count_step(self) -> None:
        if torch.is_grad_enabled() and not self.trains:
            self.trains, self._step_ended, self.steps = True, False, 0
        self.steps += self._step_ended
        self._step_ended = not self.trains

    def _adopt(self, parts: Parts) -> None:
        self.parts = parts
        self.residency = Residency(parts.units, self.mesh, self.settings)
        self.reducer = Reducer(parts.buckets, self.residency, self.mesh, self.settings)
        is_auto = self.settings.gather_budget == "auto" and parts.units
        budget = AutoBudget(self.reducer, self.settings.node_size or self.world.size) if is_auto else None
        self.forward = Forward(self.reducer, self.settings.cast_all, budget)
        for owner in parts.owners:
            owner.residency = weakref.ref(self.residency)
        self.undo += [owner.detach for owner in parts.owners] + [handle.remove for handle in self.reducer.handles]


def live_models() -> list[ShardedModel]:
    return [model for model in _MODELS if model.world is World.latest]


def models_of(module: nn.Module) -> list[ShardedModel]:
    """The sharded models that `module` is, or that it shares a parameter with."""
    return [model for model in live_models() if model.root() is module or model.owns_any(module.parameters())]


def shared_buffers(root: nn.Module) -> list[Tensor]:
    local = ignored_by_ddp(root)
    return [buffer for name, buffer in root.named_buffers() if name not in local]
