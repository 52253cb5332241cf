"""Saves, removes and loads checkpoints. This is what the strategies call, and it chooses the format.

A save has two phases. First all ranks take the state out of the model, which needs collectives. Then the state is
written, either at once or from a host copy on a background thread. Removals and links queue behind those writes, so an
old checkpoint goes only when the new one is complete.

For example, ModelCheckpoint saves `b.ckpt`, removes `a.ckpt` and links `last.ckpt` to `b.ckpt`. With background saves,
training resumes after the host copy. `a.ckpt` is removed once `b.ckpt` is written and the link has moved to it.
"""

import logging
import os
from collections.abc import Callable, Container, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from functools import partial
from typing import Any

import torch
from torch import nn
from torch.optim import Optimizer

from lightning_fsdp_ext.engine import Health, live_models

from . import derived, entries, export, files, full, keys, loaded, reader, restore, sharded
from .files import Location
from .team import Backlog, Team, open_world

log = logging.getLogger("lightning_fsdp_ext")

AnyPath = str | os.PathLike[str]
CustomWriter = Callable[[dict[str, Any], str], object]
EACH_RANK = "rank_states"  # the entry of a checkpoint that lists the rank-local state of each rank
_Readiness = tuple[str, bool]  # the path of a save, and whether the save can queue behind earlier ones
_RESTORED = ("state_dict", "optimizer_states")  # the entries of a Trainer's checkpoint that we restore ourselves


class Own(list[Any]):
    """This rank's part of the `EACH_RANK` entry. A save replaces it with the parts of all ranks."""


@contextmanager
def reading_together() -> Iterator[None]:
    """The context for code in which each rank reads its own part of a checkpoint, between collectives.

    A rank that finds its part damaged goes on to the end, since the others wait for it. Then all ranks raise.
    """
    with reader.deferring_errors() as errors:
        yield

    def raise_first() -> None:
        if errors:
            raise errors[0]

    try:
        Team().local("a load", raise_first)
    except Exception:
        if world := open_world():
            world.failures.worsen(Health.HALF_WRITTEN)  # so that no on_exception hook saves the half-loaded model
        raise


class Checkpointer:
    """All ranks call `save` and `load` together. What fails on one of them raises on all.

    A `custom` function is the user's own way to write, read or remove a whole checkpoint at a path.
    """

    _has_derived = False  # whether a load has left waiting tensors for `shard_derived`

    def __init__(self) -> None:
        self._backlog = Backlog()
        self._held_back: list[Callable[[], None]] = []  # removals of checkpoints that a link still points to

    def save(
        self,
        checkpoint: dict[str, Any],
        path: AnyPath,
        module: nn.Module,
        optimizers: Sequence[Optimizer],
        *,
        state_dict_type: str = "full",
        background: bool = False,
        custom: CustomWriter | None = None,
    ) -> None:
        """Save a Trainer's checkpoint, at rank zero's `path`."""
        names = [keys.parameter_names(optimizer, module) for optimizer in optimizers]
        _mark_derived(checkpoint, _RESTORED)
        self._save(checkpoint, path, names, state_dict_type, background, custom)

    def save_alone(
        self,
        checkpoint: dict[str, Any],
        path: AnyPath,
        custom: CustomWriter | None = None,
    ) -> None:
        """Save in the full format on rank zero alone. The other ranks serve its gathers from wherever they wait."""
        self.finish()
        reader.read_remaining_tensors()
        common = {key: value for key, value in checkpoint.items() if key != EACH_RANK}
        full.refuse_if_too_large(common)
        _mark_derived(common, _RESTORED)
        whole = full.consolidate(common, keep=True)
        if custom:
            custom(whole, os.fspath(path))
        else:
            full.write(whole, Location(path))

    def save_entries(
        self,
        checkpoint: dict[str, Any],
        path: AnyPath,
        objects: dict[str, Any],
        *,
        state_dict_type: str = "full",
        custom: CustomWriter | None = None,
    ) -> None:
        """Save a checkpoint that holds the states of these `objects` under the same keys, as Fabric's does."""
        names: dict[str, list[str] | None] = {}
        for key, value in objects.items():
            if isinstance(value, Optimizer):
                names[key] = keys.parameter_names(value, entries.owner(value))
            elif isinstance(value, nn.Module) and key in checkpoint:
                names[key] = None
        _mark_derived(checkpoint, names)
        self._save(checkpoint, path, names, state_dict_type, False, custom)

    def _save(
        self,
        checkpoint: dict[str, Any],
        path: AnyPath,
        names: sharded.Names,
        state_dict_type: str,
        background: bool,
        custom: CustomWriter | None,
    ) -> None:
        team = Team()
        for model in live_models():
            model.free_kept_weights()

        def prepare() -> _Readiness:
            for model in live_models():  # A step that a pending check is about to refuse must not be saved.
                model.mesh.checks.poll(wait=True)
            reader.read_remaining_tensors()
            return os.fspath(path), background and self._backlog.wait_for_slot()

        target, can_queue = team.agree("a save", prepare, _merge_readiness)
        if not can_queue:
            self.finish()
        own = checkpoint.get(EACH_RANK)
        if isinstance(own, Own):
            checkpoint = {**checkpoint, EACH_RANK: team.gather("a save", lambda: list(own))}

        is_first = team.rank == 0
        write: Callable[[Team], object]
        if state_dict_type == "sharded":
            save = team.local("a save", lambda: sharded.Save(checkpoint, names, is_first, snapshot=background))
            write = partial(save.write, Location(target))
        else:
            whole = team.local("a save", lambda: full.consolidate(checkpoint, keep=is_first, snapshot=background))
            work = partial(custom, whole, target) if custom else partial(full.write, whole, Location(target))
            write = partial(Team.first, what="the writing of a checkpoint", work=work)
        if background:
            self._backlog.add(partial(write, Team(background=True)), holds_copy=True)
        else:
            write(team)

    def remove(self, path: AnyPath, custom: Callable[[Any], object] | None = None, links: Sequence[str] = ()) -> None:
        """For rank zero alone. A checkpoint that one of the `links` points to stays until the next call of `link`."""

        def remove() -> None:
            if any(_points_to(link, path) for link in links):
                self._held_back.append(remove)
            elif custom:
                custom(path)
            else:
                files.remove(Location(path))

        self._after_saves(remove, f"remove the checkpoint {path}")

    def link(self, path: AnyPath, link: AnyPath) -> None:
        """For rank zero alone. The link never points to a checkpoint that is still being written."""

        def relink() -> None:
            files.link(Location(path), Location(link))
            held_back = self._held_back
            self._held_back = []
            for remove in held_back:
                remove()

        self._after_saves(relink, f"link {link} to {path}")

    def _after_saves(self, job: Callable[[], None], what: str) -> None:
        """Run `job` now, or queue it if there are saves in the background."""

        def run_or_warn() -> None:
            # Raising would stop this rank alone, and a failed removal or link loses no checkpoint.
            try:
                job()
            except Exception as error:
                log.warning(f"Could not {what}: {error}")

        if self._backlog:
            self._backlog.add(run_or_warn, holds_copy=False)
        else:
            job()

    def locate(self, path: AnyPath) -> str:
        """Wait for all ranks' background saves, and return rank zero's path to `load` from."""
        self.finish()
        return Team().first("a load", lambda: os.fspath(path))

    def load(
        self,
        source: str,
        weights_only: bool | None = None,
        custom: Callable[[str], dict[str, Any]] | None = None,
        as_entries: bool = False,
    ) -> dict[str, Any]:
        """Open a checkpoint. Its tensors are read on demand, so the `restore_*` methods read only the local shards."""
        if world := open_world():
            world.schedule.backend.empty_cache()
        team = Team()
        part = reader.Load((team.rank, team.size), as_entries)

        @torch.inference_mode(False)  # Inference tensors could not be trained later.
        def load() -> dict[str, Any]:
            if custom and not (os.path.isdir(source) and files.is_sharded(Location(source))):
                return custom(source)
            location = Location(source)
            mapped_file = files.OpenFile(location.path) if location.is_local and location.is_file() else None
            checkpoint = export.open_checkpoint(location, weights_only, load=part)
            for entry in (checkpoint, *checkpoint.values()):
                if isinstance(entry, Mapping):
                    loaded.register(entry.values(), mapped_file)
            return checkpoint

        checkpoint = team.local("a load", load)
        self._has_derived |= derived.make_waiting(checkpoint)
        return checkpoint

    def shard_derived(self, modules: Iterable[nn.Module]) -> None:
        """Once these modules are sharded after a load, shard the loaded tensors that derive from their weights."""
        if self._has_derived:
            self._has_derived = False
            derived.shard(modules)

    def restore_weights(self, module: nn.Module, state_dict: Mapping[str, Any], strict: bool = True) -> None:
        with reading_together():
            restore.weights(module, state_dict, strict)

    def restore_optimizers(self, module: nn.Module, optimizers: Sequence[Optimizer], states: Sequence[Any]) -> None:
        with reading_together():
            for optimizer, saved in zip(optimizers, states, strict=False):
                optimizer.load_state_dict(restore.optimizer_state(saved, optimizer, module))

    def finish(self) -> None:
        """Wait for the work in the background, and raise its first failure."""
        self._backlog.finish()


def _merge_readiness(lower_rank: _Readiness, higher_rank: _Readiness) -> _Readiness:
    """File names hold metrics, which may differ between ranks, so rank zero's path counts."""
    path, lower_can_queue = lower_rank
    _, higher_can_queue = higher_rank
    return path, lower_can_queue and higher_can_queue


def _points_to(link: str, path: AnyPath) -> bool:
    return link != path and os.path.islink(link) and os.path.realpath(link) == os.path.realpath(path)


def _mark_derived(checkpoint: dict[str, Any], restored: Container[str]) -> None:
    derived.mark([value for key, value in checkpoint.items() if key not in restored])
