"""The strategy's side of checkpoints: when to save, in which format, and through which plugin."""

import logging
import os
import sys
from collections.abc import Mapping
from functools import partial
from pathlib import Path
from typing import Any

from lightning_fsdp_ext.checkpoint import interrupts
from lightning_fsdp_ext.checkpoint.checkpointer import Checkpointer
from lightning_fsdp_ext.checkpoint.team import open_world
from lightning_fsdp_ext.config.config import Config
from lightning_fsdp_ext.engine import ShardedModel

from .._lightning import AsyncCheckpointIO, CheckpointIO, DDPStrategy, TorchCheckpointIO, Trainer, callbacks

log = logging.getLogger("lightning_fsdp_ext")
_LINK = "_link_checkpoint"


class CheckpointingStrategy(DDPStrategy):
    """Does the work of Lightning's two stock plugins itself, because neither is atomic or knows of other ranks."""

    _config: Config

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        self._engine: ShardedModel | None = None  # while a run lasts
        self._checkpointer = Checkpointer()
        self._skipped = False  # the latest save
        self._unwound = False  # the on_exception hooks of this run are over

    def connect(self, model: Any) -> None:
        super().connect(model)
        self._unwound = False

    def on_exception(self, exception: BaseException) -> None:
        """Lightning calls this after the hooks of the callbacks."""
        self._unwound = True
        if world := open_world():
            world.schedule.failed = True
            world.monitor.failures.announce(exception)

    def save_checkpoint(self, checkpoint: dict[str, Any], filepath: str | Path, storage_options: Any = None) -> None:
        module = self.lightning_module
        assert module is not None
        trainer, plugin = module._trainer, self._own_plugin("save_checkpoint")
        if storage_options is not None and plugin is None:
            raise TypeError("storage_options needs a CheckpointIO of your own that says how to use them.")
        custom = partial(plugin.save_checkpoint, storage_options=storage_options) if plugin else None
        save = partial(
            self._checkpointer.save,
            checkpoint,
            filepath,
            module,
            self.optimizers,
            state_dict_type=self._config.state_dict_type,
            custom=custom,
        )
        self._skipped = False
        if trainer is None or not (trainer.interrupted or interrupts.in_signal_handler()):
            # After a run, or ahead of SLURM's requeue, nothing would wait for the thread or raise its errors.
            is_ending = self._engine is None or Path(filepath).name.startswith("hpc_ckpt_")
            save(background=self._is_async and not is_ending)
            return
        alone = partial(self._checkpointer.save_alone, checkpoint, filepath, custom)
        if reason := interrupts.save(module.global_step, save, alone):
            self._skipped = True
            log.warning(f"Rank {self.global_rank} skipped the checkpoint {filepath}: {reason}.")

    def remove_checkpoint(self, filepath: str | Path) -> None:
        # After a skipped save, the checkpoint that was to replace this one does not exist.
        if self.is_global_zero and not (self._skipped and self._is_unwinding):
            plugin = self._own_plugin("remove_checkpoint")
            trainer = self.lightning_module._trainer if self.lightning_module is not None else None
            links = [callback.last_model_path for callback in _linking(trainer) if vars(callback).get(_LINK) is _link]
            self._checkpointer.remove(filepath, plugin.remove_checkpoint if plugin else None, links)

    def load_checkpoint(self, checkpoint_path: str | Path, weights_only: bool | None = None) -> dict[str, Any]:
        path = self._checkpointer.locate(checkpoint_path)
        # Lightning downloads and caches web addresses.
        plugin = self.checkpoint_io if path.startswith(("http://", "https://")) else self._own_plugin("load_checkpoint")
        custom = partial(plugin.load_checkpoint, weights_only=weights_only) if plugin else None
        checkpoint = self._checkpointer.load(path, weights_only, custom)
        if (not plugin or os.path.isdir(path)) and "pytorch-lightning_version" not in checkpoint:
            raise ValueError(
                f"{path} is not a Lightning checkpoint. To start from weights alone, pass them to the "
                "module's load_state_dict() instead of ckpt_path."
            )
        if self._engine and self.lightning_module is not None:  # in the middle of a run
            self._checkpointer.shard_derived([self.lightning_module])
        return checkpoint

    def load_model_state_dict(self, checkpoint: Mapping[str, Any], strict: bool = True) -> None:
        assert self.lightning_module is not None
        self._checkpointer.restore_weights(self.lightning_module, checkpoint["state_dict"], strict)

    def load_optimizer_state_dict(self, checkpoint: Mapping[str, Any]) -> None:
        assert self.lightning_module is not None
        self._checkpointer.restore_optimizers(self.lightning_module, self.optimizers, checkpoint["optimizer_states"])

    def barrier(self, *args: Any, **kwargs: Any) -> None:
        # After a save the ranks have just met, unless it was skipped.
        if not self._is_unwinding and args != ("Trainer.save_checkpoint",):
            super().barrier(*args, **kwargs)

    def reduce_boolean_decision(self, decision: bool, all: bool = True) -> bool:
        # After an exception, ModelCheckpoint asks whether a file exists. Only rank zero's answer and path count.
        return decision if self._is_unwinding else super().reduce_boolean_decision(decision, all)

    def _check_checkpoint_io(self) -> None:
        if self._config.state_dict_type == "sharded" and (plugin := self._own_plugin("save_checkpoint")):
            raise ValueError(
                f"{type(plugin).__name__} saves one whole checkpoint, which state_dict_type='sharded' never has. Use "
                "state_dict_type='full', or remove the plugin. AsyncCheckpointIO() works with both formats."
            )

    @property
    def _is_async(self) -> bool:
        return type(self.checkpoint_io).save_checkpoint is AsyncCheckpointIO.save_checkpoint

    @property
    def _is_unwinding(self) -> bool:
        """Whether the on_exception hooks are running, perhaps on this rank alone."""
        trainer = self.lightning_module._trainer if self.lightning_module is not None else None
        return trainer is not None and trainer.interrupted and not self._unwound and sys.exc_info()[1] is not None

    def _own_plugin(self, method: str) -> CheckpointIO | None:
        """The user's plugin, if it has its own way to do this."""
        plugin: Any = self.checkpoint_io
        if isinstance(plugin, AsyncCheckpointIO) and getattr(type(plugin), method) is getattr(
            AsyncCheckpointIO, method
        ):
            plugin = plugin.checkpoint_io
        return None if getattr(type(plugin), method) is getattr(TorchCheckpointIO, method) else plugin

    def _take_over_links(self, trainer: Trainer | None, undo: bool = False) -> None:
        """With save_last="link", ModelCheckpoint would point at a save that is under way, failed or was skipped."""
        for callback in _linking(trainer):
            if undo and vars(callback).get(_LINK) is _link:
                del vars(callback)[_LINK]
            elif not undo and getattr(callback, _LINK) is getattr(callbacks.ModelCheckpoint, _LINK):
                vars(callback)[_LINK] = _link


def _linking(trainer: Trainer | None) -> list[Any]:
    found = [
        each
        for each in (trainer.checkpoint_callbacks if trainer else ())
        if isinstance(each, callbacks.ModelCheckpoint)
    ]
    return [callback for callback in found if callback.save_last == "link"]


def _link(trainer: Any, filepath: str, linkpath: str) -> None:
    strategy = trainer.strategy
    if trainer.is_global_zero and not strategy._skipped and os.path.abspath(filepath) != os.path.abspath(linkpath):
        strategy._checkpointer.link(filepath, linkpath)
    strategy.barrier()
