"""The strategy's side of checkpoints: when to save, in which format, and through which plugin."""

import logging
import os
from collections.abc import Callable, Mapping
from functools import partial
from pathlib import Path
from typing import Any

import torch

from lightning_fsdp_ext.checkpoint import export, files, full, interrupts, keys, restore, sharded
from lightning_fsdp_ext.checkpoint.files import Location
from lightning_fsdp_ext.checkpoint.lazy import note_common
from lightning_fsdp_ext.checkpoint.team import Backlog, Team
from lightning_fsdp_ext.engine.runtime.model import ShardedModel

from .._lightning import AsyncCheckpointIO, CheckpointIO, DDPStrategy, TorchCheckpointIO

log = logging.getLogger("lightning_fsdp_ext")


class CheckpointingStrategy(DDPStrategy):
    """Does the work of Lightning's two stock plugins itself, because neither is atomic or knows of other ranks."""

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        self.state_dict_type = "full"
        self._engine: ShardedModel | None = None  # while a run lasts
        self._backlog = Backlog()
        self._skipped = False
        self._links: dict[str, str] = {}

    def save_checkpoint(self, checkpoint: dict[str, Any], filepath: str | Path, storage_options: Any = None) -> None:
        module = self.lightning_module
        assert module is not None
        trainer, plugin = module._trainer, self._own_plugin("save_checkpoint")
        if storage_options is not None and plugin is None:
            raise TypeError("storage_options needs a CheckpointIO of your own that says how to use them.")
        urgent = trainer is not None and (trainer.interrupted or interrupts.in_signal_handler())
        reason = interrupts.obstacle(module.global_step) if urgent else None
        self._skipped = reason is not None
        if reason:
            log.warning(f"Rank {self.global_rank} skipped the checkpoint {filepath}: {reason}.")
            lasts = [getattr(c, "last_model_path", "") for c in module.trainer.checkpoint_callbacks]
            self._links = {path: os.readlink(path) for path in lasts if os.path.islink(path)}
            return

        # After a run, or ahead of SLURM's requeue, nothing would wait for the thread or raise its errors.
        ending = urgent or self._engine is None or interrupts.in_hook("_slurm_sigusr_handler_fn")
        background = self._is_async and not ending
        team = Team()
        # File names hold metrics, which may differ from rank to rank.
        answers = team.each("a save", lambda: (os.fspath(filepath), background and self._backlog.make_room()))
        if not all(room for _, room in answers):
            self._backlog.finish()
        path = answers[0][0]
        if "state_dict" in checkpoint:
            checkpoint = {**checkpoint, "state_dict": keys.without_wrappers(checkpoint["state_dict"])}

        write: Callable[[Team], object]
        if self.state_dict_type == "sharded":
            names = [keys.parameter_names(optimizer, module) for optimizer in self.optimizers]
            save = team.local("a save", lambda: sharded.Save(checkpoint, names, team.rank == 0, background))
            write = partial(save.write, Location(path))
        else:
            whole = team.local("a save", lambda: full.consolidate(checkpoint, team.rank == 0, background))
            if plugin:
                work = partial(plugin.save_checkpoint, whole, path, storage_options=storage_options)
            else:
                work = partial(full.write, whole, Location(path))
            write = partial(Team.first, what="the writing of a checkpoint", work=work)
        if background:
            self._backlog.add(partial(write, Team(background=True)), holds_copy=True)
        else:
            write(team)

    def remove_checkpoint(self, filepath: str | Path) -> None:
        if self._skipped and self._is_unwinding:  # the checkpoint that was to replace it does not exist
            return
        plugin = self._own_plugin("remove_checkpoint")
        remove = partial(plugin.remove_checkpoint, filepath) if plugin else lambda: files.remove(Location(filepath))

        def remove_or_warn() -> None:  # the other ranks would not hear of an error, and nothing is lost by it
            try:
                remove()
            except Exception as error:
                log.warning(f"Could not remove the checkpoint {filepath}: {error}")

        if self.is_global_zero and self._backlog:
            self._backlog.add(remove_or_warn, holds_copy=False)
        elif self.is_global_zero:
            remove()

    def load_checkpoint(self, checkpoint_path: str | Path, weights_only: bool | None = None) -> dict[str, Any]:
        torch.cuda.empty_cache()
        self._backlog.finish()
        team = Team()
        path = team.first("a load", lambda: os.fspath(checkpoint_path))
        # Lightning downloads and caches web addresses.
        plugin = self.checkpoint_io if path.startswith(("http://", "https://")) else self._own_plugin("load_checkpoint")

        @torch.inference_mode(False)  # or the weights could not be trained later
        def load() -> dict[str, Any]:
            if plugin and not (os.path.isdir(path) and files.is_sharded(Location(path))):
                return plugin.load_checkpoint(path, weights_only=weights_only)
            checkpoint = export.open_checkpoint(Location(path), weights_only)
            if "pytorch-lightning_version" not in checkpoint:
                raise ValueError(
                    f"{path} is not a Lightning checkpoint. To start from weights alone, pass them to the module's "
                    "load_state_dict() instead of ckpt_path."
                )
            note_common(checkpoint.get("state_dict", {}).values())
            return checkpoint

        return team.local("a load", load)

    def load_model_state_dict(self, checkpoint: Mapping[str, Any], strict: bool = True) -> None:
        module = self.lightning_module
        assert module is not None
        with restore.loading_weights(module):
            module.load_state_dict(keys.for_module(checkpoint["state_dict"], module), strict=strict)

    def load_optimizer_state_dict(self, checkpoint: Mapping[str, Any]) -> None:
        assert self.lightning_module is not None
        for optimizer, saved in zip(self.optimizers, checkpoint["optimizer_states"], strict=False):
            optimizer.load_state_dict(restore.optimizer_state(saved, optimizer, self.lightning_module))

    def barrier(self, *args: Any, **kwargs: Any) -> None:
        if self._is_unwinding:
            self._restore_links()
        elif args != ("Trainer.save_checkpoint",):  # the ranks have just met, unless the save was skipped
            super().barrier(*args, **kwargs)

    def reduce_boolean_decision(self, decision: bool, all: bool = True) -> bool:
        # After an exception, ModelCheckpoint asks whether a file exists. Only rank zero's answer and path count.
        return decision if self._is_unwinding else super().reduce_boolean_decision(decision, all)

    def _check_checkpoint_io(self) -> None:
        if self.state_dict_type == "sharded" and (plugin := self._own_plugin("save_checkpoint")):
            raise ValueError(
                f"{type(plugin).__name__} saves one whole checkpoint, which state_dict_type='sharded' never has. Use "
                "state_dict_type='full', or remove the plugin. AsyncCheckpointIO() works with both formats."
            )

    @property
    def _is_async(self) -> bool:
        return type(self.checkpoint_io).save_checkpoint is AsyncCheckpointIO.save_checkpoint

    @property
    def _is_unwinding(self) -> bool:
        trainer = self.lightning_module._trainer if self.lightning_module is not None else None
        return trainer is not None and trainer.interrupted and interrupts.in_hook("on_exception")

    def _own_plugin(self, method: str) -> CheckpointIO | None:
        """The user's plugin, if it has its own way to do this."""
        plugin: Any = self.checkpoint_io
        if isinstance(plugin, AsyncCheckpointIO) and getattr(type(plugin), method) is getattr(
            AsyncCheckpointIO, method
        ):
            plugin = plugin.checkpoint_io
        return None if getattr(type(plugin), method) is getattr(TorchCheckpointIO, method) else plugin

    def _restore_links(self) -> None:
        """With save_last="link", ModelCheckpoint points last.ckpt at a checkpoint even if that was skipped."""
        for path, target in self._links.items():
            if self._skipped and self.is_global_zero and os.path.islink(path) and not os.path.exists(path):
                os.remove(path)
                os.symlink(target, path)
