"""The Trainer's strategy, which translates Lightning's hooks into calls on a `Run`.

It subclasses DDPStrategy, so that Lightning treats it as distributed, and replaces every hook that would build DDP's
wrapper or move the whole model. A `Run` exists from `setup` to `teardown`, so each Trainer call has its own. For
example, `fit` followed by `test` shards the same module twice. Checkpoints are in the base class.
"""

from collections.abc import Callable, Iterator, Mapping
from contextlib import AbstractContextManager, contextmanager, nullcontext
from dataclasses import replace
from datetime import timedelta
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.distributed.device_mesh import DeviceMesh

from lightning_fsdp_ext.checkpoint.checkpointer import reading_together
from lightning_fsdp_ext.config import stock
from lightning_fsdp_ext.config.fsdp1 import BackwardPrefetch, CPUOffload, MixedPrecision, ShardingStrategy
from lightning_fsdp_ext.config.options import MixedPrecisionPolicy
from lightning_fsdp_ext.config.selection import Policy
from lightning_fsdp_ext.diagnostics.advice import Adviser
from lightning_fsdp_ext.engine import Settings, Unsupported, World, compiler, lightning_compat, models_of, torch_private

from .._lightning import (
    Accelerator,
    CheckpointIO,
    ClusterEnvironment,
    Precision,
    SIGTERMException,
    Trainer,
    TrainerFn,
    default_pg_timeout,
)
from .._lightning import precision as precision_classes
from . import averaging, building, clipping, launch, optimizers, placing, precision
from .checkpointing import CheckpointingStrategy, give_back_links, take_over_links
from .run import Run, adapt_optimizer, stop_watching_for_failures
from .shared import parse_start_method
from .signals import DeferredSignals
from .uneven import UnevenBatches
from .wrapper import Wrapper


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
        activation_checkpointing_policy: The modules that recompute their activations, in the same forms. With
            "as_needed", repeated blocks recompute only where their activations do not fit.
        sharding_strategy: FULL_SHARD, SHARD_GRAD_OP, NO_SHARD, HYBRID_SHARD or _HYBRID_SHARD_ZERO2.
        device_mesh: (replicas, shards) for the hybrid strategies. By default they shard within a node.
        mixed_precision: Dtypes other than those that the Trainer's `precision` implies.
        backward_prefetch: When backward fetches the next unit: BACKWARD_PRE, BACKWARD_POST or None.
        forward_prefetch: Whether forward fetches the next unit while the current one computes.
        accumulation: "sharded" reduces every micro-batch. "local" keeps unsharded gradients until the last one.
        gather_budget: Bytes of weights that may stay gathered, such as "4GiB". "auto" uses free GPU memory.
        step_in_backward: Update each unit as soon as its gradient is reduced, and free that gradient.
        cpu_offload: Keep the shards, their gradients and the optimizer step in host memory.
        state_dict_type: "full" saves an ordinary Lightning file. "sharded" saves a directory, gathering nothing.
        ignored_modules: Modules that stay unsharded on every rank, with averaged gradients.
        expert_parallel: In a mixture of experts, send the tokens to the ranks that hold their experts.
        start_method: How the processes start: popen, spawn, fork or forkserver.
        activation_checkpointing: The stock FSDPStrategy's older name for activation_checkpointing_policy.
        use_orig_params: For programs written for FSDPStrategy. It must be True.
        sync_module_states: For programs written for FSDPStrategy. It must be True.
        limit_all_gathers: For programs written for FSDPStrategy. It must be True.
        process_group: For programs written for FSDPStrategy. It must be None: use device_mesh.
        ignored_states: For programs written for FSDPStrategy. It must be None: use ignored_modules.
        param_init_fn: For programs written for FSDPStrategy. It must be None: define reset_parameters().
        broadcast_buffers: As for DDPStrategy. With False, each rank keeps its own buffers.
        forward_sync_buffers: As for DDPStrategy. With False, buffers are broadcast only at the start.
        find_unused_parameters: For programs written for DDPStrategy. It has no effect.
        gradient_as_bucket_view: For programs written for DDPStrategy. It has no effect.
        static_graph: For programs written for DDPStrategy. It has no effect.
        bucket_cap_mb: For programs written for DDPStrategy. It has no effect.
        ddp_comm_hook: Only None or torch's allreduce_hook. To send fewer bytes, use mixed_precision.
        ddp_arguments: DDPStrategy's other arguments. Each has no effect on the numbers, or is refused.
    """

    strategy_name = "fsdp_ext"
    _REBUILT = (*CheckpointingStrategy._REBUILT, "_signals", "_uneven", "_adviser", "_has_reported", "_is_wrapped")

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
        super().__init__(
            accelerator,
            parallel_devices,
            cluster_environment,
            checkpoint_io,
            precision_plugin,
            process_group_backend=process_group_backend,
            timeout=timeout,
            start_method=parse_start_method(start_method),
        )

    def _apply_arguments(self, arguments: dict[str, Any]) -> None:
        super()._apply_arguments(arguments)
        self._signals: DeferredSignals | None = None
        self._uneven: UnevenBatches | None = None  # during `fit` on several ranks
        self._adviser = Adviser()  # one for all Trainer calls, so that no advice is repeated
        self._has_reported = False
        self._is_wrapped = False  # whether `configure_ddp` has run in this Trainer call

    def __getstate__(self) -> dict[str, Any]:
        return self._to_pickle(super().__getstate__())

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(self._from_pickle(state))

    # Before the module is sharded.

    def _configure_launcher(self) -> None:
        """The last call of the Trainer's constructor, and the first at which the devices and plugins are known."""
        self.precision_plugin = self._check_setup(self.precision_plugin, precision_classes)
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
        trainer = self._attached_trainer
        launch.start_world(self, super().setup_distributed, lambda: trainer is not None and trainer.interrupted)
        if trainer:
            averaging.start_on_host(trainer)
        if trainer and trainer.state.fn == TrainerFn.FITTING and self.world_size > 1 and not self._uneven:
            self._uneven = UnevenBatches(trainer, World.get(), self._config.syncs_buffers)

    # The start of a run.

    def setup(self, trainer: Trainer) -> None:
        assert self.accelerator is not None and self.model is not None
        self.accelerator.setup(trainer)
        is_fitting = trainer.state.fn == TrainerFn.FITTING
        if is_fitting and self._layer_sync:
            self.model = self._layer_sync.apply(self.model)
        with reading_together():
            self.precision_plugin.convert_module(self.model)
            run = self._start_run()
        run.buffers_are_due = is_fitting
        self._checkpointer.shard_derived([self.model])
        take_over_links(trainer)
        if not self._has_reported:
            self._report_start(run)
        run.report_warnings()
        self._has_reported = True
        if is_fitting:
            self._setup_training(trainer)
        self.setup_precision_plugin()

    def _start_run(self) -> Run:
        assert self.lightning_module is not None
        self._run = Run(self.lightning_module, self._engine_settings, self.root_device, self._timeout, self._adviser)
        return self._run

    def _engine_settings(self, module: nn.Module) -> Settings:
        assert self.lightning_module is not None
        trainer = self.lightning_module.trainer
        mode = precision.mode(self.precision_plugin, precision_classes)
        settings = self._config.settings(module, mode, self.num_processes, trainer.gradient_clip_val)
        if trainer.state.fn == TrainerFn.FITTING:
            return settings
        # Outside `fit`, DDPStrategy broadcasts buffers whatever its arguments say.
        return replace(settings, trains=False, broadcast_buffers=True)

    def _setup_training(self, trainer: Trainer) -> None:
        with reading_together():
            averaging.shard_averages(trainer, trainer.lightning_module)
        self.configure_ddp()
        if not self._is_wrapped:
            raise Unsupported(
                f"{type(self).__name__}.configure_ddp() makes a wrapper of its own, which cannot hold a sharded "
                "model. Call super().configure_ddp() in its place."
            )
        self.setup_optimizers(trainer)
        clipping.allow(self.precision_plugin, trainer.lightning_module)
        if self._uneven:
            self._uneven.start()

    def configure_ddp(self) -> None:
        """A program calls this again after it has changed the module's layers."""
        assert self.lightning_module is not None
        self.model = self._setup_model(self.lightning_module)

    def _setup_model(self, model: Any) -> Any:
        """Subclasses that were written for DDPStrategy call this from their own `configure_ddp`."""
        if self._run is None:
            self._start_run()
        elif self._is_wrapped:  # the first call follows the sharding in `setup`, and a later one a change of layers
            self._run.shard_again()
            self._run.buffers_are_due = True
        self._is_wrapped = True
        return Wrapper(model)

    def _register_ddp_hooks(self) -> None:
        """Subclasses call this from their own `configure_ddp`. The constructor has refused any communication hook."""

    def setup_optimizers(self, trainer: Trainer) -> None:
        super().setup_optimizers(trainer)
        could_step_in_backward = not optimizers.against_step_in_backward(trainer)
        for optimizer in self.optimizers:
            adapt_optimizer(optimizer, could_step_in_backward)
            optimizers.move_to_device(optimizer, self.root_device)
        if self._config.step_in_backward:
            optimizers.check_step_in_backward(trainer)

    def load_optimizer_state_dict(self, checkpoint: Mapping[str, Any]) -> None:
        super().load_optimizer_state_dict(checkpoint)
        for optimizer in self.optimizers:
            optimizers.move_to_device(optimizer, self.root_device, was_loaded=True)

    def model_to_device(self) -> None:
        """Sharding places the model, one parameter at a time. After that, this moves local shards and new layers."""
        module = self.lightning_module
        if module is not None and models_of(module):
            module.to(self.root_device)

    def barrier(self, *args: Any, **kwargs: Any) -> None:
        # Lightning has no hook between setting its signal handlers and starting the loop, other than this barrier.
        if args == (lightning_compat.BARRIER_BEFORE_LOOP,) and self._run and self.lightning_module is not None:
            requeue = getattr(self.cluster_environment, "requeue_signal", None)
            self._signals = DeferredSignals(self._run.schedule, self.lightning_module.trainer, requeue)
        super().barrier(*args, **kwargs)

    # Batches.

    def on_train_batch_start(self, batch: Any, batch_idx: int) -> None:
        if self._signals:
            self._signals.before_batch()

    def training_step(self, *args: Any, **kwargs: Any) -> Any:
        assert self._run is not None and self.lightning_module is not None
        if self._run.is_stale:
            self._run.shard_again()
        self._run.expect_next_batch(not self.lightning_module.trainer.is_last_batch)
        args, kwargs = self._as_ddp_passes(args, kwargs)
        step = partial(super().training_step, *args, **kwargs)
        with self._batch():
            output = self._uneven.training_step(step) if self._uneven else step()
        self._refuse_unsharded()
        return output

    def on_validation_start(self) -> None:
        if self._run:
            self._run.free_kept_weights()

    def validation_step(self, *args: Any, **kwargs: Any) -> Any:
        args, kwargs = self._as_ddp_passes(args, kwargs)
        with self._batch():
            return super().validation_step(*args, **kwargs)

    def test_step(self, *args: Any, **kwargs: Any) -> Any:
        with self._batch():
            return super().test_step(*args, **kwargs)

    def predict_step(self, *args: Any, **kwargs: Any) -> Any:
        with self._batch():
            return super().predict_step(*args, **kwargs)

    @contextmanager
    def _batch(self) -> Iterator[None]:
        assert self._run is not None and self.lightning_module is not None
        trainer = self.lightning_module.trainer
        if self._signals and not trainer.training:  # a training batch has done this in `on_train_batch_start`
            self._signals.before_batch()
        with self._run.batch(self._config.syncs_buffers, advises=not trainer.sanity_checking):
            yield
        # Under manual optimization, DDPStrategy turns its wrapper's averaging off for the step's forward.
        self._run.note_forward(through_wrapper=self._is_wrapped and self.lightning_module.automatic_optimization)

    def _as_ddp_passes(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> tuple[Any, Any]:
        """During `fit`, DDP's wrapper moves to the GPU what `transfer_batch_to_device` has left on the host."""
        if self._is_wrapped and self._run and self._run.is_on_gpu:
            return torch_private.move_like_ddp((args, kwargs), self.root_device)
        return args, kwargs

    def _refuse_unsharded(self) -> None:
        if self._run and self._run.is_unsharded:
            raise Unsupported(
                "unshard() was called inside a training step, whose gradients then cannot be averaged. Use "
                "summon_full_params(), or call unshard() between batches: the next one shards the model again."
            )

    # Backward and the update.

    @compiler.outside_graphs
    def backward(self, closure_loss: Tensor, optimizer: Any, *args: Any, **kwargs: Any) -> Tensor:
        """Repeats Lightning's method, so that a backward in `on_after_backward` is not armed, just as under DDP."""
        module = self.lightning_module
        if not (self._run and self._run.trains and module is not None):
            return super().backward(closure_loss, optimizer, *args, **kwargs)
        with self._run.armed():
            self.pre_backward(closure_loss)
            closure_loss = self.precision_plugin.pre_backward(closure_loss, module)
            self.precision_plugin.backward(closure_loss, module, optimizer, *args, **kwargs)
        if self._uneven:
            self._uneven.has_run_backward = True
            if self._uneven.has_no_rank_a_loss:
                self._run.engine.ensure_gradients()
        closure_loss = self.precision_plugin.post_backward(closure_loss, module)
        self.post_backward(closure_loss)
        return closure_loss

    def pre_backward(self, closure_loss: Tensor) -> None:
        if self._run:
            self._run.expect_backward(closure_loss)

    def post_backward(self, closure_loss: Tensor) -> None:
        self._refuse_unsharded()

    @compiler.outside_graphs
    def optimizer_step(self, optimizer: Any, closure: Callable[[], Any], model: Any = None, **kwargs: Any) -> Any:
        assert self.lightning_module is not None
        closure = clipping.unscaling(closure, optimizer, self.lightning_module)
        step: Callable[..., Any] = partial(super().optimizer_step, optimizer, model=model, **kwargs)
        if self._uneven is None or self.lightning_module.automatic_optimization:
            return step(closure)
        return self._uneven.step(optimizer, step, closure)

    def block_backward_sync(self) -> AbstractContextManager[None]:  # type: ignore[override]
        return self._run.no_sync() if self._run else nullcontext()

    # The end of a run.

    def teardown(self) -> None:
        """Lightning also calls this after an exception: on one rank alone, before `setup`, or a second time."""
        run = self._run
        trainer = self._attached_trainer
        must_stop = False
        if run and trainer:
            had_sigterm = trainer.received_sigterm
            run.finish_together()  # runs the handlers of signals that came in the last batch
            must_stop = trainer.received_sigterm and not had_sigterm and trainer.state.fn != TrainerFn.PREDICTING
        if self._signals:
            self._signals.close()
        if self._uneven:
            self._uneven.close()
        is_device_usable = stop_watching_for_failures()
        self._run = None
        self._signals = None
        self._uneven = None
        self._is_wrapped = False
        give_back_links(trainer)
        if run:
            run.release()
        clipping.undo(self.precision_plugin)
        self._unwrap_model(trainer)
        if run and run.is_on_gpu and is_device_usable:
            for optimizer in self.optimizers:
                optimizers.move_to_host(optimizer)
            run.move_to_host()
        self._tear_down_plugins(is_device_usable)
        self._checkpointer.finish()
        if must_stop:
            raise SIGTERMException

    def _unwrap_model(self, trainer: Trainer | None) -> None:
        module = self.lightning_module
        if module is None:
            return
        if type(self.model) is Wrapper:
            self.model = module
        if self._layer_sync and trainer and trainer.state.fn == TrainerFn.FITTING:
            self.model = self._layer_sync.revert(module)

    def _tear_down_plugins(self, is_device_usable: bool) -> None:
        accelerator = self.accelerator if is_device_usable else None  # its teardown waits for the GPU
        for plugin in (self.cluster_environment, self.precision_plugin, accelerator, self.checkpoint_io):
            if plugin is not None:
                plugin.teardown()
