"""Fabric's strategy, which translates Fabric's calls into calls on a `Run`.

Fabric has no loop and no teardown. So each module that is set up gets a run of its own, inside the wrapper that stands
where DDP's would. Each call of the wrapper is one batch, and the run ends when the wrapper is garbage. For example, a
GAN's `fabric.setup(generator)` and `fabric.setup(critic)` make two runs, which share only the ranks.
"""

import weakref
from collections.abc import Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext
from dataclasses import replace
from datetime import timedelta
from functools import partial
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.distributed.algorithms.join import Join, Joinable, JoinHook
from torch.distributed.device_mesh import DeviceMesh
from torch.optim import Optimizer

from lightning_fsdp_ext.checkpoint import entries
from lightning_fsdp_ext.checkpoint.checkpointer import reading_together
from lightning_fsdp_ext.config import stock
from lightning_fsdp_ext.config.fsdp1 import BackwardPrefetch, CPUOffload, MixedPrecision, ShardingStrategy
from lightning_fsdp_ext.config.options import MixedPrecisionPolicy
from lightning_fsdp_ext.config.selection import Policy
from lightning_fsdp_ext.diagnostics import memory
from lightning_fsdp_ext.diagnostics.advice import Adviser
from lightning_fsdp_ext.engine import Settings, compiler, lightning_compat, torch_private

from .._lightning import (
    BackwardSyncControl,
    CheckpointIO,
    ClusterEnvironment,
    FabricAccelerator,
    FabricDDPStrategy,
    default_pg_timeout,
    fabric_precision,
)
from . import building, join, launch, optimizers, placing
from .precision import mode as precision_mode
from .run import Run, adapt_optimizer
from .shared import SharedStrategy, parse_start_method

_WRAPPERS: "weakref.WeakKeyDictionary[ShardedModule, None]" = weakref.WeakKeyDictionary()  # in the order of setup


class ShardedModule(nn.Module, Joinable):
    """Stands where DDP's wrapper would, so that Fabric sends the module's marked methods through it too."""

    def __init__(self, module: nn.Module, strategy: "FSDPExtStrategy") -> None:
        super().__init__()
        Joinable.__init__(self)
        self.module = module
        self._strategy = strategy
        self._join_hook: join.Hook | None = None  # of the latest `Join`
        self._syncs_buffers = strategy._config.syncs_buffers
        # A parameter that two modules share stays with the one that was set up first, which averages its gradient.
        # This list keeps those wrappers alive, and so their runs.
        self._owners = [wrapper for wrapper in _WRAPPERS if wrapper.run.owns_parameters_of(module)]
        self.run: Run = strategy._start_run(module, [wrapper.run for wrapper in self._owners])
        self._finalizer = self.run.release_when_collected(self)
        _WRAPPERS[self] = None

    @compiler.not_a_graph_of_its_own
    def forward(self, *args: Any, **kwargs: Any) -> Any:
        if torch.compiler.is_dynamo_compiling():
            compiler.refuse_full_graph()
        return self._forward(*args, **kwargs)

    @torch.compiler.disable(recursive=False)
    def _forward(self, *args: Any, **kwargs: Any) -> Any:
        """Under `torch.compile`, the module is compiled and the steps around it are not. So each step is a method."""
        batch = self._begin_batch()
        try:
            args, kwargs = self._move_inputs(args, kwargs)
            output = self.module(*args, **kwargs)
        except torch.OutOfMemoryError as error:
            memory.explain(error)
            raise
        finally:
            self._end_batch(batch)
        self._arm_backward_of(output)
        return output

    def no_sync(self) -> AbstractContextManager[None]:
        return self.run.no_sync()

    def join(
        self, divide_by_initial_world_size: bool = True, enable: bool = True, throw_on_early_termination: bool = False
    ) -> Join:
        return Join(
            [self], enable, throw_on_early_termination, divide_by_initial_world_size=divide_by_initial_world_size
        )

    def join_hook(self, **kwargs: Any) -> JoinHook:
        following = self._strategy._start_following(self.run)
        self._join_hook = join.Hook(self.run, following, self._syncs_buffers, kwargs)
        return self._join_hook

    @property
    def join_device(self) -> torch.device:
        return self._strategy.root_device

    @property
    def join_process_group(self) -> Any:
        return dist.group.WORLD

    def __reduce_ex__(self, protocol: Any) -> Any:
        """A copy of a sharded module is an ordinary one."""
        return PlainModule, (self.module,)

    @torch_private.never_compiled
    def _begin_batch(self) -> ExitStack:
        if self.run.is_stale and torch.is_grad_enabled():
            self._finalizer.detach()
            with self._strategy._separate_random_stream():
                self.run.shard_again()
            self._finalizer = self.run.release_when_collected(self)
        batch = ExitStack()
        if not self.run.is_unsharded:
            # Under `Join`, DDP broadcasts the buffers of the last rank that is still active.
            source = self._strategy.global_rank if self._notify_join() else 0
            batch.enter_context(self.run.batch(self._syncs_buffers, buffer_source=source))
        self.run.note_forward(through_wrapper=True)
        return batch

    def _notify_join(self) -> bool:
        """Tell the ranks that have joined that this one has not. Returns whether a `Join` is in force.

        As under DDP it stays in force after its `with` block, which may be entered again. Only an evaluation is then
        left alone, so that its batches need not be equal in number.
        """
        if self._join_hook is None or not torch_private.is_join_enabled(self):
            return False
        if torch.is_grad_enabled() or not self._join_hook.is_over:
            self._strategy._start_following(self.run).lead()
            if work := Join.notify_join_context(self):
                work.wait()
        return True

    @torch_private.never_compiled
    def _move_inputs(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> tuple[Any, Any]:
        """DDP's wrapper moves its inputs to the GPU. A module that is no longer sharded may be anywhere."""
        if self.run.is_on_gpu and not self.run.is_stale:
            return torch_private.move_like_ddp((args, kwargs), self._strategy.root_device)
        return args, kwargs

    @torch_private.never_compiled
    def _end_batch(self, batch: ExitStack) -> None:
        batch.close()

    @torch_private.never_compiled
    def _arm_backward_of(self, output: Any) -> None:
        self.run.arm_backward_of(output)


class PlainModule(nn.Module):
    """What a `ShardedModule` becomes in a copy or a pickle."""

    def __init__(self, module: nn.Module) -> None:
        super().__init__()
        self.module = module

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        return self.module(*args, **kwargs)


class SyncControl(BackwardSyncControl):
    """Serves `fabric.no_backward_sync`."""

    def no_backward_sync(self, module: nn.Module, enabled: bool) -> AbstractContextManager[None]:
        if not enabled:
            return nullcontext()
        if not isinstance(module, ShardedModule):
            raise TypeError(
                f"no_backward_sync needs a module from this Fabric's setup(), not a {type(module).__name__}."
            )
        return module.no_sync()


class FSDPExtStrategy(SharedStrategy, FabricDDPStrategy):
    """Trains to DDP's numbers with 1/N of the model state on each rank. The arguments are the Trainer strategy's."""

    _REBUILT = (*SharedStrategy._REBUILT, "_times_sharded", "_optimizers_by_number", "_optimizers_set_up", "_following")

    def __init__(
        self,
        accelerator: FabricAccelerator | None = None,
        parallel_devices: list[torch.device] | None = None,
        cluster_environment: ClusterEnvironment | None = None,
        checkpoint_io: CheckpointIO | None = None,
        precision: fabric_precision.Precision | None = None,
        process_group_backend: str | None = None,
        timeout: timedelta | None = default_pg_timeout,
        *,
        auto_wrap_policy: Policy | None = "auto",
        activation_checkpointing_policy: Policy | None = None,
        sharding_strategy: str | ShardingStrategy = "FULL_SHARD",
        device_mesh: tuple[int, int] | DeviceMesh | None = None,
        mixed_precision: MixedPrecisionPolicy | MixedPrecision | None = None,
        backward_prefetch: str | BackwardPrefetch | None = "BACKWARD_PRE",
        forward_prefetch: bool = True,
        accumulation: str = "sharded",
        gather_budget: int | str = 0,
        step_in_backward: bool = False,
        cpu_offload: bool | CPUOffload | None = False,
        state_dict_type: str = "full",
        ignored_modules: Policy | None = None,
        expert_parallel: bool = False,
        start_method: str = "popen",
        activation_checkpointing: Policy | None = None,
        use_orig_params: bool = True,
        sync_module_states: bool = True,
        limit_all_gathers: bool = True,
        process_group: Any = None,
        ignored_states: Any = None,
        param_init_fn: Any = None,
        broadcast_buffers: bool = True,
        forward_sync_buffers: bool | None = None,
        find_unused_parameters: bool | None = None,
        gradient_as_bucket_view: bool | None = None,
        static_graph: bool | None = None,
        bucket_cap_mb: float | None = None,
        ddp_comm_hook: Any = None,
        **ddp_arguments: Any,
    ) -> None:
        self._take_arguments(locals())
        if self._config.step_in_backward:
            raise ValueError(
                "step_in_backward=True needs a Trainer, which knows the optimizer and the last backward before its "
                "step. Remove the argument."
            )
        super().__init__(
            accelerator,
            parallel_devices,
            cluster_environment,
            checkpoint_io,
            precision,
            process_group_backend=process_group_backend,
            timeout=timeout,
            start_method=parse_start_method(start_method),
        )
        self._backward_sync_control = SyncControl()

    def _apply_arguments(self, arguments: dict[str, Any]) -> None:
        super()._apply_arguments(arguments)
        self._times_sharded = 0
        self._optimizers_by_number: weakref.WeakValueDictionary[int, Optimizer] = weakref.WeakValueDictionary()
        self._optimizers_set_up = 0
        self._following: join.FabricFollowing | None = None  # from the first `Join` on

    def __getstate__(self) -> dict[str, Any]:
        return self._to_pickle(vars(self))

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(self._from_pickle(state))

    # Before a module is sharded.

    def _configure_launcher(self) -> None:
        """The last call of Fabric's constructor, and the first at which the devices and plugins are known."""
        self.precision = self._check_setup(self.precision, fabric_precision)
        super()._configure_launcher()

    def _setup_distributed(self) -> None:
        launch.start_world(self, super()._setup_distributed)

    @contextmanager
    def module_init_context(self, empty_init: bool | None = None) -> Iterator[None]:  # type: ignore[override]
        empty = building.uninitialised() if empty_init else nullcontext()
        with placing.on_device(self.root_device), empty, self.precision.module_init_context(), stock.manual_wrapping():
            yield

    def module_to_device(self, module: nn.Module) -> None:
        """A module that is about to be sharded may not fit on the GPU. Sharding moves it one parameter at a time."""
        if not lightning_compat.is_moved_by_fabric_setup():
            super().module_to_device(module)

    # Sharding.

    def setup_module(self, module: nn.Module) -> ShardedModule:  # type: ignore[override]
        wrapper = ShardedModule(module, self)
        self._checkpointer.shard_derived([module])
        self._report_start(wrapper.run)
        wrapper.run.report_warnings()
        return wrapper

    def setup_optimizer(self, optimizer: Optimizer) -> Optimizer:
        adapt_optimizer(optimizer)
        self._optimizers_by_number[self._optimizers_set_up] = optimizer
        self._optimizers_set_up += 1
        params_with_state = [param for param in optimizer.state if isinstance(param, Tensor)]
        if all(param.device == self.root_device for param in params_with_state):
            optimizers.move_to_device(optimizer, self.root_device)
        return optimizer

    def _start_run(self, module: nn.Module, owners: list[Run]) -> Run:
        with self._separate_random_stream():
            return Run(module, self._engine_settings, self.root_device, self._timeout, Adviser(), owners)

    def _engine_settings(self, module: nn.Module) -> Settings:
        mode = precision_mode(self.precision, fabric_precision)
        settings = self._config.settings(module, mode, self.num_processes, clip_value=None)
        # A mixture of experts may be followed by a dense module, such as a reward model.
        return replace(settings, needs_experts=self._times_sharded == 1)

    @contextmanager
    def _separate_random_stream(self) -> Iterator[None]:
        """Sharding initialises a module that was built empty. DDP's setup draws no random number, so ours must not.

        The count makes two modules that are set up in a row start from different weights.
        """
        self._times_sharded += 1
        with torch.random.fork_rng([]):
            drawn = int(torch.randint(2**31, (), device="cpu"))
            torch.default_generator.manual_seed(drawn + self._times_sharded)
            yield

    # What a rank that has joined must repeat.

    def optimizer_step(self, optimizer: Any, **kwargs: Any) -> Any:
        step = partial(super().optimizer_step, optimizer, **kwargs)
        if self._following is None:
            return step()

        def step_with(closure: Any) -> Any:
            return step(closure=closure) if closure else step()

        return self._following.step(optimizer, step_with, kwargs.get("closure"))

    def clip_gradients_norm(self, module: Any, optimizer: Optimizer, *args: Any, **kwargs: Any) -> Tensor:
        with self._clipping("clip_gradients_norm", optimizer, *args, **kwargs):
            return super().clip_gradients_norm(module, optimizer, *args, **kwargs)

    def clip_gradients_value(self, module: Any, optimizer: Optimizer, *args: Any, **kwargs: Any) -> None:
        with self._clipping("clip_gradients_value", optimizer, *args, **kwargs):
            super().clip_gradients_value(module, optimizer, *args, **kwargs)

    def _clipping(self, method: str, optimizer: Optimizer, *args: Any, **kwargs: Any) -> AbstractContextManager[None]:
        return self._following.clipping(optimizer, method, *args, **kwargs) if self._following else nullcontext()

    def _start_following(self, run: Run) -> join.FabricFollowing:
        if self._following is None:
            self._following = join.FabricFollowing(self, run.engine.world, self._optimizers_by_number)
        return self._following

    # Checkpoints.

    def get_module_state_dict(self, module: nn.Module) -> dict[str, Any]:
        return super().get_module_state_dict(_unwrapped(module))

    def load_module_state_dict(self, module: nn.Module, state_dict: dict[str, Any], strict: bool = True) -> None:
        entries.restore(_unwrapped(module), state_dict, strict)

    def save_checkpoint(
        self, path: str | Path, state: dict[str, Any], storage_options: Any = None, filter: Any = None
    ) -> None:
        custom = self._custom_save(storage_options)
        self._checkpointer.save_entries(
            self._convert_stateful_objects_in_state(state, filter=filter or {}),
            path,
            {key: _unwrapped(value) for key, value in state.items()},
            state_dict_type=self._config.state_dict_type,
            custom=custom,
        )

    def load_checkpoint(
        self, path: str | Path, state: Any = None, strict: bool = True, weights_only: bool | None = None
    ) -> dict[str, Any]:
        """`state` is a module, an optimizer, or a dict to restore in place. Returns the entries that it lacks."""
        source = self._checkpointer.locate(path)
        saved = self._checkpointer.load(source, weights_only, self._custom_load(source, weights_only), as_entries=True)
        if models := entries.sharded_modules():
            self._checkpointer.shard_derived(models)
        if isinstance(state, (nn.Module, Optimizer)):
            with reading_together():
                entries.restore(_unwrapped(state), entries.raw(saved, source), strict)
            return {}
        state = state or {}
        targets = {key: _unwrapped(value) for key, value in state.items()}
        with reading_together():
            plain_values, rest = entries.restore_all(targets, saved, strict)
        state.update(plain_values)
        return rest


def _unwrapped(value: Any) -> Any:
    return value.module if isinstance(value, (ShardedModule, PlainModule)) else value
