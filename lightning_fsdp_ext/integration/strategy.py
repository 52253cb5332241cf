"""The Lightning strategy, which calls the engine from Lightning's hooks."""

from collections.abc import Callable, Iterator, Mapping
from contextlib import AbstractContextManager, contextmanager, nullcontext
from dataclasses import replace
from datetime import timedelta
from typing import Any

import torch
from torch import Tensor
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.fsdp import BackwardPrefetch, CPUOffload, MixedPrecision, ShardingStrategy

from lightning_fsdp_ext.checkpoint.checkpointer import reading_together
from lightning_fsdp_ext.checkpoint.team import open_world
from lightning_fsdp_ext.config import stock
from lightning_fsdp_ext.config.dtypes import dtypes
from lightning_fsdp_ext.config.options import MixedPrecisionPolicy
from lightning_fsdp_ext.config.selection import Policy
from lightning_fsdp_ext.diagnostics.advice import Adviser
from lightning_fsdp_ext.engine import Pause, ShardedModel, Unsupported, World, models_of, move_model_to_host, shard
from lightning_fsdp_ext.engine import step as optim

from .._lightning import (
    Accelerator,
    CheckpointIO,
    ClusterEnvironment,
    LightningModule,
    Precision,
    SIGTERMException,
    Trainer,
    TrainerFn,
    default_pg_timeout,
    rank_zero_info,
)
from . import arguments, building, clipping, companions, launch, placing, precision, unpickling
from .checkpointing import CheckpointingStrategy
from .wrapper import Wrapper


class FSDPExtStrategy(arguments.Configured, CheckpointingStrategy):
    """Trains to DDP's numbers with 1/N of the weights, gradients and optimizer state on each rank.

    Args:
        accelerator: As for DDPStrategy.
        parallel_devices: As for DDPStrategy.
        cluster_environment: As for DDPStrategy.
        checkpoint_io: As for DDPStrategy.
        precision_plugin: As for DDPStrategy.
        process_group_backend: As for DDPStrategy.
        timeout: How long a rank waits for the others.
        auto_wrap_policy: The modules that are gathered as a unit: "auto", classes or their names, a wrap policy of
            torch's, or a function of a module.
        activation_checkpointing_policy: The modules that recompute their activations, in the same forms.
        sharding_strategy: FULL_SHARD, SHARD_GRAD_OP, NO_SHARD, HYBRID_SHARD or _HYBRID_SHARD_ZERO2.
        device_mesh: (replicas, shards) for the hybrid strategies. By default they shard within a node.
        mixed_precision: Dtypes other than those that the Trainer's `precision` implies.
        backward_prefetch: When backward fetches the next unit: BACKWARD_PRE, BACKWARD_POST or None.
        forward_prefetch: Whether forward fetches the next unit while the current one computes.
        accumulation: "sharded" reduces every micro-batch. "local" keeps whole gradients until a window's last.
        gather_budget: Bytes of whole weights that may stay gathered, such as "4GiB". "auto" takes what is spare.
        step_in_backward: Update each unit as soon as its gradient is reduced, and free that gradient.
        cpu_offload: Keep the shards, their gradients and the optimizer step in host memory.
        state_dict_type: "full" saves an ordinary Lightning file. "sharded" saves a directory, gathering nothing.
        ignored_modules: Modules that stay whole on every rank, with averaged gradients.
        start_method: How the processes start: popen, spawn, fork or forkserver.
        activation_checkpointing: The stock FSDPStrategy's older name for activation_checkpointing_policy.
        use_orig_params: For programs written for the stock FSDPStrategy. It must be True.
        sync_module_states: Likewise True.
        limit_all_gathers: Likewise True.
        process_group: Likewise, but None. Use device_mesh.
        ignored_states: Likewise None. Use ignored_modules.
        param_init_fn: Likewise None. Give modules a reset_parameters method.
        broadcast_buffers: As for DDPStrategy. With False, each rank keeps its own buffers.
        forward_sync_buffers: As for DDPStrategy. With False, buffers are broadcast only at the start.
        find_unused_parameters: For programs written for DDPStrategy. It is not needed, and has no effect.
        gradient_as_bucket_view: Likewise.
        static_graph: Likewise.
        bucket_cap_mb: Likewise.
        ddp_comm_hook: Only None or torch's allreduce_hook. To send fewer bytes, use mixed_precision.
        ddp_arguments: DDPStrategy's other arguments. Each has no effect on the numbers, or is refused.
    """

    strategy_name = "fsdp_ext"
    _adviser: Adviser | None = None
    _is_wrapped = False  # `configure_ddp` has run in this Trainer call

    def __init__(
        self,
        accelerator: Accelerator | None = None,
        parallel_devices: list[torch.device] | None = None,
        cluster_environment: ClusterEnvironment | None = None,
        checkpoint_io: CheckpointIO | None = None,
        precision_plugin: Precision | None = None,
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
        super().__init__(
            accelerator,
            parallel_devices,
            cluster_environment,
            checkpoint_io,
            precision_plugin,
            process_group_backend=process_group_backend,
            timeout=timeout,
            start_method=arguments.start_method(start_method),
        )
        self._signals: launch.DeferredSignals | None = None
        self._reported = False
        self._buffers_due = False

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(unpickling.upgraded(state))

    def _configure_launcher(self) -> None:
        """The connector's last call, when the devices and the plugin are known: so the Trainer raises at once."""
        device = (self.parallel_devices or [torch.device("cpu")])[0]
        self._config.check_machine(device, self.num_nodes * self.num_processes)
        self.precision_plugin = precision.adopt(self.precision_plugin, self.mixed_precision, device.type)
        dtypes(precision.mode(self.precision_plugin), self.mixed_precision)
        self._check_checkpoint_io()
        super()._configure_launcher()
        if self._start_method != "popen":
            self._launcher = launch.SpawnLauncher(self, start_method=self._start_method)

    def model_sharded_context(self) -> AbstractContextManager[Any]:  # type: ignore[override]
        return stock.manual_wrapping()

    @contextmanager
    def tensor_init_context(self, empty_init: bool | None = None) -> Iterator[None]:
        empty = building.uninitialised() if empty_init else nullcontext()
        with placing.on_device(self.root_device), empty, self.precision_plugin.tensor_init_context():
            yield

    def setup_distributed(self) -> None:
        trainer = self.lightning_module._trainer if self.lightning_module is not None else None
        launch.start_world(self, super().setup_distributed, lambda: trainer is not None and trainer.interrupted)
        if trainer:
            companions.let_averages_start_on_host(trainer)

    def setup(self, trainer: Trainer) -> None:
        assert self.accelerator is not None and self.model is not None
        self.accelerator.setup(trainer)
        fitting = trainer.state.fn == TrainerFn.FITTING
        if fitting and self._layer_sync:
            self.model = self._layer_sync.apply(self.model)
        with reading_together():
            self.precision_plugin.convert_module(self.model)
            engine = self._shard()
        self._checkpointer.shard_derived([self.model])
        self._take_over_links(trainer)
        self._report(engine, is_first=not self._reported)
        self._reported = True
        self._buffers_due = fitting
        if fitting:
            with reading_together():
                companions.shard_averages(trainer, trainer.lightning_module)
            self.configure_ddp()
            if not self._is_wrapped:
                raise Unsupported(
                    f"{type(self).__name__}.configure_ddp() makes a wrapper of its own, which cannot hold a sharded "
                    "model. Call super().configure_ddp() in its place."
                )
            self.setup_optimizers(trainer)
            clipping.allow(self.precision_plugin, trainer.lightning_module)
        self.setup_precision_plugin()

    def configure_ddp(self) -> None:
        """A program calls this again after it has changed the module's layers."""
        assert self.lightning_module is not None
        self.model = self._setup_model(self.lightning_module)

    def _setup_model(self, model: Any) -> Any:
        """Subclasses that were written for DDPStrategy call this from their own `configure_ddp`."""
        if self._is_wrapped or not self._engine:
            self._shard()
            self._buffers_due = True
        self._is_wrapped = True
        return Wrapper(model)

    def _register_ddp_hooks(self) -> None:
        """Likewise. The constructor has refused any hook."""

    def setup_optimizers(self, trainer: Trainer) -> None:
        super().setup_optimizers(trainer)
        for optimizer in self.optimizers:
            optim.adapt(optimizer, World.get())
            companions.place_optimizer(optimizer, self.root_device)
        if self._config.step_in_backward:
            companions.refuse_with_step_in_backward(trainer)

    def load_optimizer_state_dict(self, checkpoint: Mapping[str, Any]) -> None:
        super().load_optimizer_state_dict(checkpoint)
        for optimizer in self.optimizers:
            companions.place_optimizer(optimizer, self.root_device, was_loaded=True)

    def model_to_device(self) -> None:
        """Sharding places the model, one parameter at a time. After that, this moves pieces and new layers."""
        module = self.lightning_module
        if module is not None and models_of(module):
            module.to(self.root_device)

    def barrier(self, *args: Any, **kwargs: Any) -> None:
        if args == ("run-stage",) and self._engine and self.lightning_module is not None:
            # Lightning has just restored the checkpoint and set its signal handlers, and has no hook here.
            requeue = getattr(self.cluster_environment, "requeue_signal", None)
            self._signals = launch.DeferredSignals(self._engine.world.schedule, self.lightning_module.trainer, requeue)
        super().barrier(*args, **kwargs)

    def on_train_batch_start(self, batch: Any, batch_idx: int) -> None:
        if self._signals:
            self._signals.before_batch()

    def training_step(self, *args: Any, **kwargs: Any) -> Any:
        assert self._engine is not None and self.lightning_module is not None
        if self._engine.stale:
            self._shard()
        self._engine.reducer.is_followed = not self.lightning_module.trainer.is_last_batch
        with self._batch():
            output = super().training_step(*args, **kwargs)
        self._refuse_unsharded()
        return output

    def on_validation_start(self) -> None:
        if self._engine:
            self._engine.residency.valley.clear()

    def validation_step(self, *args: Any, **kwargs: Any) -> Any:
        with self._batch():
            return super().validation_step(*args, **kwargs)

    def test_step(self, *args: Any, **kwargs: Any) -> Any:
        with self._batch():
            return super().test_step(*args, **kwargs)

    def predict_step(self, *args: Any, **kwargs: Any) -> Any:
        with self._batch():
            return super().predict_step(*args, **kwargs)

    def backward(self, closure_loss: Tensor, optimizer: Any, *args: Any, **kwargs: Any) -> Tensor:
        """Lightning's own steps. As under DDP, a backward in `on_after_backward` is no longer armed."""
        engine, module = self._engine, self.lightning_module
        if not (engine and engine.settings.trains and module is not None):
            return super().backward(closure_loss, optimizer, *args, **kwargs)
        with engine.reducer.arming.held():
            self.pre_backward(closure_loss)
            closure_loss = self.precision_plugin.pre_backward(closure_loss, module)
            self.precision_plugin.backward(closure_loss, module, optimizer, *args, **kwargs)
        closure_loss = self.precision_plugin.post_backward(closure_loss, module)
        self.post_backward(closure_loss)
        return closure_loss

    def pre_backward(self, closure_loss: Tensor) -> None:
        if self._engine:
            self._engine.expect_backward(closure_loss)

    def post_backward(self, closure_loss: Tensor) -> None:
        self._refuse_unsharded()

    def optimizer_step(self, optimizer: Any, closure: Callable[[], Any], model: Any = None, **kwargs: Any) -> Any:
        assert self.lightning_module is not None
        closure = clipping.unscaling(closure, optimizer, self.lightning_module)
        return super().optimizer_step(optimizer, closure, model, **kwargs)

    def block_backward_sync(self) -> AbstractContextManager[None]:  # type: ignore[override]
        return self._engine.reducer.no_sync() if self._engine else nullcontext()

    def teardown(self) -> None:
        engine, module = self._engine, self.lightning_module
        trainer = module._trainer if module is not None else None
        is_stopped = False
        if engine and trainer and not engine.world.schedule.failed:
            engine.mesh.checks.poll(wait=True)
            received = trainer.received_sigterm
            with engine.world.monitor.without_timeout():  # rank zero may be exporting the model in a last hook
                engine.world.schedule.rendezvous("the end of a run", pause=Pause.BETWEEN_BATCHES)
            is_stopped = trainer.received_sigterm and not received and trainer.state.fn != TrainerFn.PREDICTING
            engine.reshard()
            if engine.mesh.backend.is_gpu:  # its gradients are about to leave the GPU
                engine.finish_reduce()
        if self._signals:
            self._signals.close()
        is_device_free = True
        if world := open_world():
            is_device_free = not world.schedule.failed or world.unblock_device()
            world.monitor.failures.stop()
        self._engine = self._signals = None
        self._is_wrapped = False
        self._take_over_links(trainer, undo=True)
        if engine:
            engine.release()
        if engine and self._adviser:
            self._adviser.stop(engine)
        clipping.undo(self.precision_plugin)
        if module is not None and type(self.model) is Wrapper:
            self.model = module
        if self._layer_sync and module is not None and trainer and trainer.state.fn == TrainerFn.FITTING:
            self.model = self._layer_sync.revert(module)
        if engine and module is not None and is_device_free:
            self._leave_gpu(engine, module)
        accelerator = self.accelerator if is_device_free else None  # its teardown waits for the GPU
        for part in (self.cluster_environment, self.precision_plugin, accelerator, self.checkpoint_io):
            if part is not None:
                part.teardown()
        self._checkpointer.finish()
        if is_stopped:  # the signal came in the last batch
            raise SIGTERMException

    def _leave_gpu(self, engine: ShardedModel, module: LightningModule) -> None:
        if engine.mesh.backend.is_gpu:
            for optimizer in self.optimizers:
                companions.move_optimizer_to_host(optimizer)
            move_model_to_host(module, engine)

    def _shard(self) -> ShardedModel:
        module = self.lightning_module
        assert module is not None
        mode = precision.mode(self.precision_plugin)
        settings = self._config.settings(module, mode, self.num_processes, module.trainer.gradient_clip_val)
        if module.trainer.state.fn != TrainerFn.FITTING:  # Lightning then broadcasts buffers whatever DDP is told
            settings = replace(settings, trains=False, broadcast_buffers=True)
        self._engine = shard(module, World.get(self._timeout), self.root_device, settings)
        return self._engine

    def _refuse_unsharded(self) -> None:
        if self._engine and self._engine.detached:
            raise Unsupported(
                "unshard() was called inside a training step, whose gradients then cannot be averaged. Use "
                "summon_full_params(), or call unshard() between batches: the next one shards the model again."
            )

    @contextmanager
    def _batch(self) -> Iterator[None]:
        assert self._engine is not None and self.lightning_module is not None
        if self._signals and not self.lightning_module.trainer.training:
            self._signals.before_batch()
        if self._buffers_due and self._config.syncs_buffers:
            self._engine.sync_buffers()
        self._adviser = self._adviser or Adviser()
        with self._engine.batch():
            for advice in () if self.lightning_module.trainer.sanity_checking else self._adviser.in_batch(self._engine):
                rank_zero_info(advice)
            yield
        # DDP broadcasts buffers before its first step, and before each that follows one whose backward it averages.
        is_armed = self._is_wrapped and torch.is_grad_enabled() and self._engine.reducer.ends_window
        self._buffers_due = is_armed and self.lightning_module.automatic_optimization
