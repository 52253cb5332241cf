"""Fabric's strategy: a thin shell over the same engine, Config and Checkpointer."""

import sys
import weakref
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext
from datetime import timedelta
from functools import partial
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.fsdp import BackwardPrefetch, CPUOffload, MixedPrecision, ShardingStrategy
from torch.optim import Optimizer

from lightning_fsdp_ext.checkpoint import entries
from lightning_fsdp_ext.checkpoint.checkpointer import Checkpointer, reading_together
from lightning_fsdp_ext.config import stock
from lightning_fsdp_ext.config.dtypes import dtypes
from lightning_fsdp_ext.config.options import MixedPrecisionPolicy
from lightning_fsdp_ext.config.selection import Policy
from lightning_fsdp_ext.diagnostics.advice import Adviser
from lightning_fsdp_ext.engine import ShardedModel, World, shard, torch_private
from lightning_fsdp_ext.engine import step as optim

from .._lightning import (
    BackwardSyncControl,
    CheckpointIO,
    ClusterEnvironment,
    FabricAccelerator,
    FabricDDPStrategy,
    TorchCheckpointIO,
    default_pg_timeout,
    fabric_precision,
    rank_zero_info,
)
from . import arguments, building, companions, launch, placing
from . import precision as precisions

_WRAPPERS: "weakref.WeakKeyDictionary[ShardedModule, None]" = weakref.WeakKeyDictionary()


class ShardedModule(nn.Module):
    """Stands where DDP's wrapper would, so that Fabric sends marked methods through it. Each call is one batch."""

    engine: ShardedModel

    def __init__(
        self, module: nn.Module, make_engine: Callable[[nn.Module, set[Tensor]], ShardedModel], syncs_buffers: bool
    ) -> None:
        super().__init__()
        self.module = module
        self._syncs_buffers = syncs_buffers
        # A weight that two models share stays with the one that was set up first, which averages its gradients.
        others = (each for each in _WRAPPERS if each.module is not module and not each.engine.detached)
        self._lenders = [each for each in others if each.engine.owns_any(module.parameters())]
        self._make_engine, self._adviser, self._buffers_due = make_engine, Adviser(), True
        self._shard()
        _WRAPPERS[self] = None

    @torch.compiler.disable(recursive=False)
    def forward(self, *args: Any, **kwargs: Any) -> Any:
        batch = self._begin()
        try:
            output = self.module(*args, **kwargs)
        finally:
            self._end(batch)
        self._arm(output)
        return output

    @contextmanager
    def no_sync(self) -> Iterator[None]:
        with ExitStack() as stack:
            for wrapper in (self, *self._lenders):
                stack.enter_context(wrapper.engine.reducer.no_sync())
            yield

    def __reduce_ex__(self, protocol: Any) -> Any:
        """A copy of a sharded module is an ordinary one."""
        return _Plain, (self.module,)

    def _shard(self) -> None:
        borrowed = {param for lender in self._lenders for param in lender.engine.parts.names}
        self.engine = self._make_engine(self.module, borrowed)
        # A rank may leave its function while another still saves the model. Once released, it goes on serving.
        self._release = weakref.finalize(self, self.engine.release)
        self._release.atexit = False

    @torch_private.never_compiled
    def _begin(self) -> ExitStack:
        if self.engine.stale and torch.is_grad_enabled():
            self._release.detach()
            self._shard()
        if self._buffers_due and self._syncs_buffers and not self.engine.detached:
            self.engine.sync_buffers()
        # DDP broadcasts buffers before the forward that follows one whose gradients it synchronises.
        self._buffers_due = torch.is_grad_enabled() and self.engine.reducer.ends_window
        with ExitStack() as batch:
            if not self.engine.detached:
                batch.enter_context(self.engine.batch())
                for advice in self._adviser.in_batch(self.engine):
                    rank_zero_info(advice)
            return batch.pop_all()

    @torch_private.never_compiled
    def _arm(self, output: Any) -> None:
        for wrapper in (self, *self._lenders):
            wrapper.engine.reducer.arming.after_forward(output)

    @torch_private.never_compiled
    def _end(self, batch: ExitStack) -> None:
        batch.close()


class _Plain(nn.Module):
    def __init__(self, module: nn.Module) -> None:
        super().__init__()
        self.module = module

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        return self.module(*args, **kwargs)


class _SyncControl(BackwardSyncControl):
    def no_backward_sync(self, module: nn.Module, enabled: bool) -> AbstractContextManager[None]:
        if enabled and not isinstance(module, ShardedModule):
            raise TypeError(
                f"no_backward_sync needs a module from this Fabric's setup(), not a {type(module).__name__}."
            )
        return module.no_sync() if enabled else nullcontext()  # type: ignore[operator]


class FSDPExtStrategy(arguments.Configured, FabricDDPStrategy):
    """Trains to DDP's numbers with 1/N of the model state on each rank. The arguments are the Trainer strategy's."""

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
        self._take(locals())
        if self._config.step_in_backward:
            raise ValueError(
                "step_in_backward=True needs a Trainer, which knows the optimizer and the last backward before its "
                "step. Remove the argument."
            )
        stock_arguments = accelerator, parallel_devices, cluster_environment, checkpoint_io, precision
        super().__init__(*stock_arguments, process_group_backend, timeout, arguments.start_method(start_method))
        self._backward_sync_control = _SyncControl()
        self._checkpointer, self._setups = Checkpointer(), 0

    def _configure_launcher(self) -> None:
        """The connector's last call, when the devices and the plugin are known: so Fabric raises at once."""
        device = (self.parallel_devices or [torch.device("cpu")])[0]
        self._config.check_machine(device, self.num_nodes * self.num_processes)
        self.precision = precisions.adopt(self.precision, self.mixed_precision, device.type, fabric_precision)
        dtypes(precisions.mode(self.precision, fabric_precision), self.mixed_precision)
        if self._config.state_dict_type == "sharded" and self._own_plugin("save_checkpoint"):
            raise ValueError(
                f"{type(self.checkpoint_io).__name__} saves one whole checkpoint, which state_dict_type='sharded' "
                "never has. Use state_dict_type='full', or remove the plugin."
            )
        super()._configure_launcher()

    def _setup_distributed(self) -> None:
        launch.start_world(self, super()._setup_distributed)

    @contextmanager
    def module_init_context(self, empty_init: bool | None = None) -> Iterator[None]:  # type: ignore[override]
        empty = building.uninitialised() if empty_init else nullcontext()
        with placing.on_device(self.root_device), empty, self.precision.module_init_context(), stock.manual_wrapping():
            yield

    def module_to_device(self, module: nn.Module) -> None:
        """Sharding places a model one parameter at a time. Only the caller tells that from `fabric.to_device`."""
        if sys._getframe(2).f_code.co_name != "_move_model_to_device":
            super().module_to_device(module)

    def setup_module(self, module: nn.Module) -> ShardedModule:  # type: ignore[override]
        wrapper = ShardedModule(module, self._shard, self._config.syncs_buffers)
        self._checkpointer.shard_derived([module])
        self._report(wrapper.engine, is_first=True)
        return wrapper

    def setup_optimizer(self, optimizer: Optimizer) -> Optimizer:
        optim.adapt(optimizer, World.get())
        if all(param.device == self.root_device for param in optimizer.state if isinstance(param, Tensor)):
            companions.place_optimizer(optimizer, self.root_device)
        return optimizer

    def get_module_state_dict(self, module: nn.Module) -> dict[str, Any]:
        return super().get_module_state_dict(_inner(module))

    def load_module_state_dict(self, module: nn.Module, state_dict: dict[str, Any], strict: bool = True) -> None:
        entries.restore(_inner(module), state_dict, strict)

    def save_checkpoint(
        self, path: str | Path, state: dict[str, Any], storage_options: Any = None, filter: Any = None
    ) -> None:
        plugin = self._own_plugin("save_checkpoint")
        if storage_options is not None and plugin is None:
            raise TypeError("storage_options needs a CheckpointIO of your own that says how to use them.")
        self._checkpointer.save_entries(
            self._convert_stateful_objects_in_state(state, filter=filter or {}),
            path,
            {key: _inner(value) for key, value in state.items()},
            state_dict_type=self._config.state_dict_type,
            custom=partial(plugin.save_checkpoint, storage_options=storage_options) if plugin else None,
        )

    def load_checkpoint(
        self, path: str | Path, state: Any = None, strict: bool = True, weights_only: bool | None = None
    ) -> dict[str, Any]:
        source = self._checkpointer.locate(path)
        plugin = (
            self.checkpoint_io if source.startswith(("http://", "https://")) else self._own_plugin("load_checkpoint")
        )
        custom = partial(plugin.load_checkpoint, weights_only=weights_only) if plugin else None
        saved = self._checkpointer.load(source, weights_only, custom, as_entries=True)
        if models := entries.sharded_modules():
            self._checkpointer.shard_derived(models)
        with reading_together():
            if isinstance(state, (nn.Module, Optimizer)):
                entries.restore(_inner(state), entries.raw(saved, source), strict)
                return {}
            targets = {key: _inner(value) for key, value in (state or {}).items()}
            values, rest = entries.restore_all(targets, saved, strict)
        (state or {}).update(values)
        return rest

    def _shard(self, module: nn.Module, borrowed: set[Tensor]) -> ShardedModel:
        settings = self._config.settings(
            module, precisions.mode(self.precision, fabric_precision), self.num_processes, None
        )
        # DDP's setup draws nothing, so the initialisers of an empty model get a stream of their own.
        self._setups += 1
        with torch.random.fork_rng([]):
            torch.default_generator.manual_seed(int(torch.randint(2**31, (), device="cpu")) + self._setups)
            return shard(module, World.get(self._timeout), self.root_device, settings, borrowed)

    def _own_plugin(self, method: str) -> CheckpointIO | None:
        """The user's plugin, if it has its own way to do this."""
        plugin = self.checkpoint_io
        return None if getattr(type(plugin), method) is getattr(TorchCheckpointIO, method) else plugin


def _inner(value: Any) -> Any:
    return value.module if isinstance(value, (ShardedModule, _Plain)) else value
