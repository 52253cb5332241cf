"""The Trainer's side of checkpoints: when to save, in which format, and through which plugin.

A save normally needs all ranks. After an exception, Lightning's `on_exception` hooks may save on one rank alone, and
call barriers that the others will never reach. While those hooks run, this class makes no collective of Lightning's,
and `interrupts.save` decides whether the ranks save together, rank zero saves alone, or the save is skipped.

A skipped save must not cost an older checkpoint. For example, ModelCheckpoint saves "step=20.ckpt", removes
"step=10.ckpt" and links "last.ckpt" to the new file. If the save was skipped, so are the removal and the link.
"""

import logging
import os
import sys
from collections.abc import Mapping
from functools import partial
from pathlib import Path
from typing import Any

from lightning_fsdp_ext.checkpoint import interrupts
from lightning_fsdp_ext.engine import ShardedModel, lightning_compat

from .._lightning import AsyncCheckpointIO, CheckpointIO, DDPStrategy, Trainer, callbacks
from .run import Run, announce_failure
from .shared import SharedStrategy

log = logging.getLogger("lightning_fsdp_ext")
_LINK_METHOD = "_link_checkpoint"


class CheckpointingStrategy(SharedStrategy, DDPStrategy):
    """Does the work of TorchCheckpointIO and AsyncCheckpointIO itself. Any other plugin is called."""

    _REBUILT = (*SharedStrategy._REBUILT, "_run", "_skipped_last_save", "_exception_hooks_are_over")

    def _apply_arguments(self, arguments: dict[str, Any]) -> None:
        super()._apply_arguments(arguments)
        self._run: Run | None = None  # from `setup` to `teardown`
        self._skipped_last_save = False
        self._exception_hooks_are_over = False

    @property
    def _engine(self) -> ShardedModel | None:
        return self._run.engine if self._run else None

    @property
    def _attached_trainer(self) -> Trainer | None:
        module = self.lightning_module
        return None if module is None else module._trainer

    # Saving and loading.

    def save_checkpoint(self, checkpoint: dict[str, Any], filepath: str | Path, storage_options: Any = None) -> None:
        module = self.lightning_module
        assert module is not None
        custom = self._custom_save(storage_options)
        save_together = partial(
            self._checkpointer.save,
            checkpoint,
            filepath,
            module,
            self.optimizers,
            state_dict_type=self._config.state_dict_type,
            custom=custom,
        )
        self._skipped_last_save = False
        trainer = self._attached_trainer
        may_be_alone = trainer is not None and (trainer.interrupted or interrupts.in_signal_handler())
        if not may_be_alone:
            save_together(background=self._saves_in_background(filepath))
            return
        save_alone = partial(self._checkpointer.save_alone, checkpoint, filepath, custom)
        if reason := interrupts.save(module.global_step, save_together, save_alone):
            self._skipped_last_save = True
            log.warning(f"Rank {self.global_rank} skipped the checkpoint {filepath}: {reason}.")

    def remove_checkpoint(self, filepath: str | Path) -> None:
        replacement_is_missing = self._skipped_last_save and self._in_exception_hooks
        if not self.is_global_zero or replacement_is_missing:
            return
        plugin = self._users_plugin("remove_checkpoint")
        links = [each.last_model_path for each in _linking_callbacks(self._attached_trainer) if _is_taken_over(each)]
        self._checkpointer.remove(filepath, plugin.remove_checkpoint if plugin else None, links)

    def load_checkpoint(self, checkpoint_path: str | Path, weights_only: bool | None = None) -> dict[str, Any]:
        path = self._checkpointer.locate(checkpoint_path)
        custom = self._custom_load(path, weights_only)
        checkpoint = self._checkpointer.load(path, weights_only, custom)
        was_read_by_us = custom is None or os.path.isdir(path)
        if was_read_by_us and "pytorch-lightning_version" not in checkpoint:
            raise ValueError(
                f"{path} is not a Lightning checkpoint. To start from weights alone, pass them to the "
                "module's load_state_dict() instead of ckpt_path."
            )
        if self._run:  # otherwise `setup` does this, once the module is sharded
            self._checkpointer.shard_derived([self._run.module])
        return checkpoint

    def load_model_state_dict(self, checkpoint: Mapping[str, Any], strict: bool = True) -> None:
        assert self.lightning_module is not None
        self._checkpointer.restore_weights(self.lightning_module, checkpoint["state_dict"], strict)

    def load_optimizer_state_dict(self, checkpoint: Mapping[str, Any]) -> None:
        assert self.lightning_module is not None
        self._checkpointer.restore_optimizers(self.lightning_module, self.optimizers, checkpoint["optimizer_states"])

    def _saves_in_background(self, filepath: str | Path) -> bool:
        is_async = type(self.checkpoint_io).save_checkpoint is AsyncCheckpointIO.save_checkpoint
        # After a run, or just before SLURM's requeue, nothing would wait for the thread or raise its errors.
        return is_async and self._run is not None and not lightning_compat.is_requeue_checkpoint(filepath)

    def _plugin_behind(self, method: str) -> CheckpointIO:
        """AsyncCheckpointIO only passes a call on to the plugin inside it, unless a subclass has overridden that."""
        plugin: Any = self.checkpoint_io
        if not isinstance(plugin, AsyncCheckpointIO):
            return plugin
        is_overridden = getattr(type(plugin), method) is not getattr(AsyncCheckpointIO, method)
        return plugin if is_overridden else plugin.checkpoint_io  # type: ignore[return-value]

    # After an exception.

    def connect(self, model: Any) -> None:
        super().connect(model)
        self._exception_hooks_are_over = False

    def on_exception(self, exception: BaseException) -> None:
        """Lightning calls this after the `on_exception` hooks of the callbacks."""
        self._exception_hooks_are_over = True
        announce_failure(exception)

    def barrier(self, *args: Any, **kwargs: Any) -> None:
        # After a save the ranks have just met. If the save was skipped, they cannot meet.
        follows_save = args == (lightning_compat.BARRIER_AFTER_SAVE,)
        if not (follows_save or self._in_exception_hooks):
            super().barrier(*args, **kwargs)

    def reduce_boolean_decision(self, decision: bool, all: bool = True) -> bool:
        if self._in_exception_hooks:
            return decision  # ModelCheckpoint asks whether a file exists, and only rank zero's answer counts
        return super().reduce_boolean_decision(decision, all)

    @property
    def _in_exception_hooks(self) -> bool:
        """Whether the `on_exception` hooks are running, perhaps on this rank alone."""
        trainer = self._attached_trainer
        if trainer is None or not trainer.interrupted or self._exception_hooks_are_over:
            return False
        return sys.exc_info()[1] is not None


# With save_last="link", ModelCheckpoint would point "last.ckpt" at a save that is under way, failed or was skipped.
# So for the length of a run, `link_checkpoint` replaces its method.


def take_over_links(trainer: Trainer) -> None:
    for callback in _linking_callbacks(trainer):
        if getattr(callback, _LINK_METHOD) is getattr(callbacks.ModelCheckpoint, _LINK_METHOD):
            vars(callback)[_LINK_METHOD] = link_checkpoint


def give_back_links(trainer: Trainer | None) -> None:
    for callback in filter(_is_taken_over, _linking_callbacks(trainer)):
        del vars(callback)[_LINK_METHOD]


def link_checkpoint(trainer: Any, filepath: str, linkpath: str) -> None:
    strategy = trainer.strategy
    links_to_itself = os.path.abspath(filepath) == os.path.abspath(linkpath)
    if trainer.is_global_zero and not strategy._skipped_last_save and not links_to_itself:
        strategy._checkpointer.link(filepath, linkpath)
    strategy.barrier()


def _linking_callbacks(trainer: Trainer | None) -> list[Any]:
    if trainer is None:
        return []
    stock = [each for each in trainer.checkpoint_callbacks if isinstance(each, callbacks.ModelCheckpoint)]
    return [callback for callback in stock if callback.save_last == "link"]


def _is_taken_over(callback: Any) -> bool:
    return vars(callback).get(_LINK_METHOD) is link_checkpoint
