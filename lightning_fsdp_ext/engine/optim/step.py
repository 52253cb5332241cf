"""Runs an optimizer's step on sharded parameters.

At rest an optimizer's groups hold the parameters, and its state is sharded tensors of their shapes. So its state dict
and the user's code see what they would under DDP. A step runs in one of three ways:

    `_after_closure`       torch's optimizers, and others that are known to be elementwise. We call the closure, and
                           `update.py` then runs the optimizer's own kernels on the local shards.
    `_on_sharded_tensors`  any other optimizer, L-BFGS, or one with step hooks. It runs unmodified, and calls the
                           closure itself. This is the general path: slower, and always right.
    `_after_run`           outside a Trainer call, where ranks may differ. Each operator agrees for itself.

The invariant of the first two: all ranks write the same tensors with the same inputs, and none reads a shard meanwhile.
A sync point before the writes checks the options and the gradients, and on the general path another checks the writes.
"""

from collections.abc import Callable, Iterable
from contextlib import ExitStack
from functools import partial, wraps
from itertools import filterfalse
from types import MethodType
from typing import Any

import torch
from torch import Tensor
from torch.optim import Optimizer

from ..comm import sync_points
from ..comm.mesh import Mesh
from ..compat.compiler import outside_graphs, uncompiled
from ..compat.optimizers import (
    INNER,
    MUON,
    author,
    can_step_in_parts,
    is_elementwise,
    is_fused,
    is_zero_redundancy,
    runs_closure_first,
    runs_torchs_kernels,
)
from ..compat.torch_private import has_load_hooks
from ..core.early_step import EarlyStep
from ..errors import Unsupported, warn
from ..guard.failures import Health
from ..model import live_models
from ..state import STEPPING
from ..tensor.agreement import ONE_COPY, combined, fingerprint, ranks_agree, rounded
from ..tensor.local_shards import full_tensor, has_local_shard, is_sharded, local_shard_of, mesh_of
from ..tensor.storage import update_followers
from ..world import World
from . import placement, update
from .update import divides_work, params_of

# One value at the sync point carries a fingerprint of the options, which is far below _PER_PARAMETER, and a count.
_PER_PARAMETER = 2**38
_HAS_RANK_LOCAL = 2**60  # Stands in for that value, and is above any: this rank has a whole gradient of its own.


def adapt(optimizer: Optimizer, world: World) -> None:
    """Replace the instance's `step`, as learning-rate schedulers do. The update never runs compiled."""
    inner = uncompiled(optimizer.step)
    if hasattr(inner, INNER):
        return
    if is_zero_redundancy(optimizer):
        raise ValueError(divides_work(optimizer))

    @wraps(inner)
    @outside_graphs
    def step(self: Optimizer, closure: Callable[[], Any] | None = None, **kwargs: Any) -> Any:
        loss = _Step(self, partial(inner, **kwargs), closure, world).run()
        update_followers(world.writes)
        world.failures.recover_from(Health.HALF_WRITTEN)
        return loss

    del step.__wrapped__  # Code that unwraps the step must not get past ours.
    setattr(step, INNER, inner)
    optimizer.step = MethodType(step, optimizer)  # type: ignore[method-assign]
    if author(optimizer) == MUON:
        for mesh in dict.fromkeys(mesh_of(param) for param in params_of(optimizer) if has_local_shard(param)):
            mesh.shard_group.connect(all_to_all=True)
    # A wrapper that never called Optimizer.__init__ has no hooks, and leaves its state to the optimizer inside it.
    for each in (optimizer, *vars(optimizer).values()):
        if isinstance(each, Optimizer) and has_load_hooks(each):
            each.register_load_state_dict_pre_hook(placement.shard_loaded_state)


class _Step:
    """One call of an optimizer's `step`."""

    def __init__(
        self, optimizer: Optimizer, own_step: Callable[..., Any], closure: Callable[[], Any] | None, world: World
    ) -> None:
        self._optimizer = optimizer
        self._own_step = own_step
        self._closure = closure
        self._world = world
        self._models = [model for model in live_models() if model.owns_any(params_of(optimizer))]
        self._updated_early: set[int] = set()  # Sets here hold ids, since a tensor's hash runs Python.
        self._are_options_equal = True

    def run(self) -> Any:
        is_training = any(model.lifecycle.is_in_run and model.settings.trains for model in self._models)
        if self._models and not is_training:
            return self._after_run()
        if runs_closure_first(self._optimizer):
            return self._after_closure()
        return self._on_sharded_tensors()

    def _after_closure(self) -> Any:
        world = self._world
        # Only a fused update overlaps with the final reduce. The temporaries of any other would add to its buffers.
        loss = self._run_closure(overlaps_final_reduce=is_fused(self._optimizer))
        params, _ = _split(self._with_gradients(), self._updated_early)
        self._note_updated({*map(id, params), *self._updated_early})
        still_reducing = {id(param) for model in self._models for param in model.reducer.still_reducing()}
        self._compare_inputs(params)
        world.failures.worsen(Health.HALF_WRITTEN)
        committed = world.failures.committed_values if is_elementwise(self._optimizer) else world.failures.committed
        with world.phases.begin(STEPPING), committed:
            reduced, pending = _split(params, still_reducing)
            self._update(reduced)
            if pending:
                self._update(pending)
        for model in self._models:
            model.mesh.wait()
        world.schedule.number_new_tensors()
        return loss

    def _on_sharded_tensors(self) -> Any:
        writes = self._world.writes
        outer_inputs = writes.inputs
        writes.inputs = []
        writes.checksum = 0
        try:
            with writes.together(sync_points.STEP):
                self._world.failures.worsen(Health.HALF_WRITTEN)
                if self._closure:
                    loss = self._own_step(closure=self._paused_closure)
                else:
                    self._paused_closure()
                    loss = self._own_step()
            inputs = combined(writes.inputs)
        finally:
            writes.inputs = outer_inputs
        self._compare_writes(inputs)
        return loss

    def _after_run(self) -> Any:
        if self._closure:
            return self._own_step(closure=self._closure)
        if not runs_closure_first(self._optimizer):
            return self._own_step()
        update.on_sharded_tensors(self._optimizer, self._own_step, self._with_gradients())
        return None

    # The closure.

    def _run_closure(self, overlaps_final_reduce: bool) -> Any:
        with torch.enable_grad(), ExitStack() as stack:
            for model in self._models:
                if model.settings.step_in_backward and can_step_in_parts(self._optimizer):
                    early_step = EarlyStep(partial(self._update_early, model.settings.clip_value))
                    stack.enter_context(model.reducer.overlapping_update(early_step))
                elif overlaps_final_reduce:
                    stack.enter_context(model.reducer.overlapping_update(early_step=None))
            loss = self._closure() if self._closure else None
        for model in self._models:
            model.before_update(params_of(self._optimizer))
        return loss

    def _paused_closure(self) -> Any:
        """The closure, for an optimizer that calls it in the middle of its writes, and perhaps several times."""
        world = self._world
        if not world.writes.checksum:  # It has written nothing yet, so an error in the closure leaves sound shards.
            world.failures.recover_from(Health.HALF_WRITTEN)
        with world.writes.paused(sync_points.STEP):
            loss = self._run_closure(overlaps_final_reduce=False)
        self._note_updated(set(map(id, self._with_gradients())))
        self._are_options_equal = self._compare_inputs(params_of(self._optimizer))
        world.failures.worsen(Health.HALF_WRITTEN)
        if runs_torchs_kernels(self._optimizer):
            update.upcast_gradients(params_of(self._optimizer))
        return loss

    # The update.

    def _with_gradients(self) -> list[Tensor]:
        return [param for param in params_of(self._optimizer) if param.grad is not None]

    def _note_updated(self, ids: set[int]) -> None:
        for model in self._models:
            model.last_updated = ids

    def _update(self, params: list[Tensor]) -> None:
        if is_elementwise(self._optimizer):
            offloading = next((model.mesh for model in self._models if model.settings.offload), None)
            update.on_local_shards(self._optimizer, self._own_step, params, offloading)
            return
        if author(self._optimizer) == MUON and self._models:
            params = update.with_muon(self._optimizer, params, self._models[0].mesh)
        update.on_sharded_tensors(self._optimizer, self._own_step, params)

    def _update_early(self, clip_value: float | None, params: list[Any]) -> None:
        if clip_value:
            for param in params:
                local_shard_of(param.grad).clamp_(-clip_value, clip_value)
        self._updated_early.update(map(id, params))
        members = set(params_of(self._optimizer))
        self._update([param for param in params if param in members])

    # What the ranks must agree on.

    def _compare_inputs(self, params: Iterable[Tensor]) -> bool:
        """The sync point before an update. It returns whether the ranks agree on the optimizer's options."""
        name, schedule = type(self._optimizer).__name__, self._world.schedule
        options = [value for group in self._optimizer.param_groups for value in group.values() if type(value) is float]
        grads = [grad for param in params if is_sharded(param) and (grad := param.grad) is not None]
        rank_local = list(filterfalse(is_sharded, grads))
        summary = rounded(fingerprint(options)) + len(grads) * _PER_PARAMETER
        spread = schedule.sync(sync_points.STEP, _HAS_RANK_LOCAL if rank_local else summary)
        if spread.greatest == _HAS_RANK_LOCAL:
            self._compare_gradients(rank_local)
            spread = schedule.sync(sync_points.STEP, summary)
        difference = spread.greatest - spread.least
        if difference > _PER_PARAMETER // 2:
            raise Unsupported(
                f"Some ranks have cleared gradients on which {name} steps on other ranks. Under DDP their weights "
                "would drift apart, but sharded ranks share one copy. Clear them on all ranks, or on none."
            )
        if difference > 1:
            warn(
                f"The ranks give {name} different learning rates or other options. Under DDP their weights would drift "
                "apart. Here each rank updates its shard with its own. If a scheduler follows a metric, log that with "
                "sync_dist=True."
            )
        return difference <= 1

    def _compare_gradients(self, rank_local: list[Tensor]) -> None:
        message = (
            f"{type(self._optimizer).__name__} steps on gradients that differ from rank to rank. They were assigned or "
            "changed on each rank, or come from a backward that DDP would not average either. Under DDP the ranks' "
            "weights would drift apart, but sharded ranks share one copy. Use self.manual_backward(loss), or under "
            "Fabric call the module that setup() returned, or all-reduce the gradients before the step. If each rank "
            "is to take a step of its own, list those modules in ignored_modules."
        )
        total = fingerprint(map(full_tensor, rank_local))
        if not ranks_agree(self._any_mesh(), sync_points.STEP_GRADIENTS, total, message, message):
            raise Unsupported(message)

    def _compare_writes(self, inputs: Any) -> None:
        """The sync point after a step on the general path. `inputs` is the fingerprint of what it wrote."""
        checksum = self._world.writes.checksum
        if not self._world.schedule.sync(sync_points.STEP_END, checksum).is_equal:
            raise Unsupported(divides_work(self._optimizer))
        if checksum and self._are_options_equal:
            message = f"The ranks write different values in {type(self._optimizer).__name__}.step(). {ONE_COPY}"
            if not ranks_agree(self._any_mesh(), sync_points.STEP_INPUTS, inputs, message, message):
                raise Unsupported(message)

    def _any_mesh(self) -> Mesh:
        """For a collective over the world group, which each mesh on the present device can run."""
        return next(mesh for mesh in self._world.meshes.values() if mesh.backend is self._world.schedule.backend)


def _split(params: list[Tensor], ids: set[int]) -> tuple[list[Tensor], list[Tensor]]:
    """The parameters whose ids are not in `ids`, and those whose ids are."""
    if not ids:
        return params, []
    return [param for param in params if id(param) not in ids], [param for param in params if id(param) in ids]
