"""Lightning's side of sharded training. It has no offsets and no collectives of its own."""

import signal
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from datetime import timedelta
from typing import Any

import torch
from torch import Tensor
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.fsdp import BackwardPrefetch, CPUOffload, MixedPrecision, ShardingStrategy

from lightning_fsdp_ext.config import options, stock
from lightning_fsdp_ext.config.options import MixedPrecisionPolicy
from lightning_fsdp_ext.config.selection import Policy, Selection
from lightning_fsdp_ext.diagnostics import report
from lightning_fsdp_ext.engine.comm.world import World
from lightning_fsdp_ext.engine.model import shard
from lightning_fsdp_ext.engine.optim import step as optim
from lightning_fsdp_ext.engine.runtime.model import ShardedModel
from lightning_fsdp_ext.engine.settings import Settings

from .._lightning import (
    Accelerator,
    CheckpointIO,
    ClusterEnvironment,
    Precision,
    Trainer,
    TrainerFn,
    default_pg_timeout,
    rank_zero_info,
    rank_zero_warn,
)
from . import clipping, companions, launch, precision
from .checkpointing import CheckpointingStrategy

_NAMES: dict[str, dict[str, Any]] = {
    "fsdp_ext": {},
    "fsdp_ext_cpu_offload": {"cpu_offload": True},
    "fsdp_ext_spawn": {"start_method": "spawn"},
    "fsdp_ext_notebook": {"start_method": "fork"},
}
_PREFETCH: dict[str | None, Any] = {"BACKWARD_PRE": "pre", "BACKWARD_POST": "post", None: None}


class FSDPExtStrategy(CheckpointingStrategy):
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
        gather_budget: Bytes of whole weights that may stay gathered, such as "4GiB".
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
    """

    strategy_name = "fsdp_ext"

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
    ) -> None:
        if not (timeout is None or (isinstance(timeout, timedelta) and timeout > timedelta(0))):
            raise ValueError(f"timeout={timeout!r} is not allowed. Give a positive datetime.timedelta.")
        super().__init__(
            accelerator,
            parallel_devices,
            cluster_environment,
            checkpoint_io,
            precision_plugin,
            process_group_backend=process_group_backend,
            timeout=timeout,
            start_method=options.mode("start_method", start_method, ("popen", "spawn", "fork", "forkserver")),
        )
        stock.check(
            use_orig_params=use_orig_params,
            sync_module_states=sync_module_states,
            limit_all_gathers=limit_all_gathers,
            process_group=process_group,
            ignored_states=ignored_states,
            param_init_fn=param_init_fn,
        )
        if activation_checkpointing is not None:
            if activation_checkpointing_policy is not None:
                raise ValueError(
                    "Give activation_checkpointing_policy alone. activation_checkpointing is its old name."
                )
            activation_checkpointing_policy = activation_checkpointing
        offload = cpu_offload.offload_params if isinstance(cpu_offload, CPUOffload) else cpu_offload
        self.cpu_offload = CPUOffload(offload is not None and options.flag("cpu_offload", offload))
        self.mixed_precision = options.precision_policy(mixed_precision)
        self._sharding: str = options.mode("sharding_strategy", sharding_strategy, options.SHARDING_STRATEGIES)
        self.state_dict_type = options.mode("state_dict_type", state_dict_type, ("full", "sharded"))
        self._mesh = options.mesh_shape(device_mesh, self._sharding)
        self._units = Selection("auto_wrap_policy", "auto" if auto_wrap_policy is None else auto_wrap_policy)
        self._checkpointed = Selection("activation_checkpointing_policy", activation_checkpointing_policy)
        self._ignored = Selection("ignored_modules", ignored_modules)
        self._fixed: dict[str, Any] = {
            "replicate": self._sharding == "NO_SHARD",
            "reshard_after_forward": self._sharding in ("FULL_SHARD", "HYBRID_SHARD"),
            "backward_prefetch": _PREFETCH[options.mode("backward_prefetch", backward_prefetch, _PREFETCH)],
            "forward_prefetch": options.flag("forward_prefetch", forward_prefetch),
            "accumulate_locally": options.mode("accumulation", accumulation, ("sharded", "local")) == "local",
            "gather_budget": options.size("gather_budget", gather_budget),
            "step_in_backward": options.flag("step_in_backward", step_in_backward),
            "offload": self.cpu_offload.offload_params,
        }
        for_shards = {
            "keep_low_precision_grads": self.mixed_precision.keep_low_precision_grads,
            "cast_all": self.mixed_precision.cast_all,
            "cpu_offload": self.cpu_offload.offload_params,
            "gather_budget": self._fixed["gather_budget"],
            "step_in_backward": step_in_backward,
        }
        if self._sharding == "NO_SHARD" and (key := next(filter(for_shards.get, for_shards), None)):
            raise ValueError(
                f"{key} applies to shards, and sharding_strategy='NO_SHARD' has none. Use 'SHARD_GRAD_OP'."
            )
        self._signals: launch.DeferredSignals | None = None
        self._reported = False
        self._buffers_due = False

    @classmethod
    def register_strategies(cls, strategy_registry: Any) -> None:
        for name, arguments in _NAMES.items():
            description = f"Fully sharded training with DDP's numbers {arguments or ''}".strip()
            strategy_registry.register(name, cls, description=description, override=True, **arguments)

    @property
    def sharding_strategy(self) -> ShardingStrategy:
        return ShardingStrategy[self._sharding]

    def _configure_launcher(self) -> None:
        """The connector's last call, when the devices and the plugin are known: so the Trainer raises at once."""
        device = (self.parallel_devices or [torch.device("cpu")])[0]
        if device.type not in ("cpu", "cuda"):
            raise ValueError(f"fsdp_ext does not support the device {device.type!r}. Use accelerator='cuda' or 'cpu'.")
        ranks = self.num_nodes * self.num_processes
        if self._mesh and self._mesh[0] * self._mesh[1] != ranks:
            raise ValueError(f"device_mesh={self._mesh} does not fit: replicas x shards must be all {ranks} ranks.")
        self.precision_plugin = precision.adopt(self.precision_plugin, self.mixed_precision, device.type)
        precision.dtypes(self.precision_plugin, self.mixed_precision)
        self._check_checkpoint_io()
        super()._configure_launcher()
        if self._start_method != "popen":
            self._launcher = launch.SpawnLauncher(self, start_method=self._start_method)

    def model_sharded_context(self) -> AbstractContextManager[Any]:  # type: ignore[override]
        return stock.manual_wrapping()

    @contextmanager
    def tensor_init_context(self, empty_init: bool | None = None) -> Iterator[None]:
        # On the CPU or the meta device, since the whole model may not fit on the accelerator.
        with torch.device("meta") if empty_init else nullcontext(), self.precision_plugin.tensor_init_context():
            yield

    def setup(self, trainer: Trainer) -> None:
        assert self.accelerator is not None and self.model is not None
        companions.refuse_unsupported(trainer)
        self.accelerator.setup(trainer)
        fitting = trainer.state.fn == TrainerFn.FITTING
        if fitting and self._layer_sync:
            self.model = self._layer_sync.apply(self.model)
        self.precision_plugin.convert_module(self.model)
        engine = self._shard()
        if not self._reported:
            self._reported = True
            rank_zero_info(report.table(engine, self._sharding))
            if warning := report.imbalance(engine):
                rank_zero_warn(warning)
        for warning in engine.warnings:
            rank_zero_warn(warning)
        self._buffers_due = False
        if fitting:
            companions.shard_averages(trainer, trainer.lightning_module)
            stock.lend_methods(self.model)
            self.setup_optimizers(trainer)
            clipping.allow(self.precision_plugin, trainer.lightning_module)
        self.setup_precision_plugin()

    def setup_optimizers(self, trainer: Trainer) -> None:
        super().setup_optimizers(trainer)
        for optimizer in self.optimizers:
            optim.adapt(optimizer, World.get())
        if self._fixed["step_in_backward"]:
            companions.refuse_with_step_in_backward(trainer)

    def model_to_device(self) -> None:
        """Sharding places the model, one parameter at a time."""

    def on_train_start(self) -> None:
        assert self._engine is not None
        requeue = getattr(self.cluster_environment, "requeue_signal", None)
        if self.world_size > 1:
            signals = [signal.SIGTERM, requeue] if requeue else [signal.SIGTERM]
            self._signals = launch.DeferredSignals(self._engine.world.schedule, signals)

    def on_train_batch_start(self, batch: Any, batch_idx: int) -> None:
        if self._signals:
            self._signals.run()

    def training_step(self, *args: Any, **kwargs: Any) -> Any:
        assert self._engine is not None and self.lightning_module is not None
        if self._engine.stale:
            self._shard()
        with self._step():
            output = super().training_step(*args, **kwargs)
        self._refuse_unsharded()
        # DDP broadcasts buffers before the step that follows one whose gradients it synchronised.
        self._buffers_due = self._engine.backward.sync and self.lightning_module.automatic_optimization
        return output

    def validation_step(self, *args: Any, **kwargs: Any) -> Any:
        with self._step():
            return super().validation_step(*args, **kwargs)

    def test_step(self, *args: Any, **kwargs: Any) -> Any:
        with self._step():
            return super().test_step(*args, **kwargs)

    def predict_step(self, *args: Any, **kwargs: Any) -> Any:
        with self._step():
            return super().predict_step(*args, **kwargs)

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
        return self._engine.backward.no_sync() if self._engine else nullcontext()

    def on_exception(self, exception: BaseException) -> None:
        if self._engine:
            self._engine.world.schedule.failed = True

    def teardown(self) -> None:
        """Unlike DDP's, this leaves the model on its device, where its collectives run."""
        engine, self._engine, self._signals = self._engine, None, None
        if engine and not engine.world.schedule.failed:
            engine.world.schedule.rendezvous("the end of a run")
            engine.reshard()
        clipping.undo(self.precision_plugin)
        module = self.lightning_module
        if module is not None:
            stock.take_back_methods(module)
        trainer = module._trainer if module is not None else None
        if self._layer_sync and module is not None and trainer and trainer.state.fn == TrainerFn.FITTING:
            self.model = self._layer_sync.revert(module)
        for part in (self.cluster_environment, self.precision_plugin, self.accelerator, self.checkpoint_io):
            if part is not None:
                part.teardown()
        self._backlog.finish()

    def _shard(self) -> ShardedModel:
        module = self.lightning_module
        assert module is not None
        default_shards = self.num_processes if "HYBRID" in self._sharding else None
        settings = Settings(
            units=stock.wrapped(module) + (() if self._units.is_auto else self._units.names(module)) or None,
            checkpointed=self._checkpointed.names(module),
            ignored=self._ignored.names(module, may_be_empty=True),
            shards=self._mesh[1] if self._mesh else default_shards,
            node_size=self.num_processes,
            clip_value=module.trainer.gradient_clip_val if self._fixed["step_in_backward"] else None,
            **precision.dtypes(self.precision_plugin, self.mixed_precision),
            **self._fixed,
        )
        self._engine = shard(module, World.get(self._timeout), self.root_device, settings)
        return self._engine

    def _refuse_unsharded(self) -> None:
        if self._engine and self._engine.detached:
            raise RuntimeError(
                "unshard() was called inside a training step, whose gradients then cannot be averaged. Use "
                "summon_full_params(), or call unshard() between batches: the next one shards the model again."
            )

    def _step(self) -> AbstractContextManager[None]:
        assert self._engine is not None
        if self._buffers_due:
            self._buffers_due = False
            self._engine.sync_buffers()
        return self._engine.step()
