"""The front door of checkpoints: saves, removes and loads them for a module and its optimizers."""

import logging
import os
from collections.abc import Callable, Container, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from functools import partial
from typing import Any

import torch
from torch import nn
from torch.optim import Optimizer

from lightning_fsdp_ext.engine import live_models

from . import derived, entries, export, files, full, keys, reader, restore, sharded
from .files import Location
from .lazy import note_common
from .team import Backlog, Team, open_world

log = logging.getLogger("lightning_fsdp_ext")

AnyPath = str | os.PathLike[str]
EACH_RANK = "rank_states"  # the entry of a checkpoint that lists what each rank had for itself
_RESTORED = ("state_dict", "optimizer_states")  # the entries of a Trainer's checkpoint that we restore ourselves


class Own(list[Any]):
    """This rank's part of that list, which a save completes."""


@contextmanager
def reading_together() -> Iterator[None]:
    """Around code in which each rank reads its own part of a checkpoint, between collectives.

    A rank that finds its part damaged goes on to the end, since the others wait for it. Then all ranks raise.
    """
    with reader.putting_off_errors() as errors:
        yield

    def raise_first() -> None:
        if errors:
            raise errors[0]

    try:
        Team().local("a load", raise_first)
    except Exception:
        if world := open_world():
            world.writes.is_torn = True  # so that no on_exception hook saves the half-loaded model
        raise


class Checkpointer:
    """All ranks call `save` and `load` together. What fails on one of them raises on all.

    A `custom` function is the user's own way to write, read or remove a whole checkpoint at a path.
    """

    _has_derived = False  # a load has left tensors for `shard_derived`

    def __init__(self) -> None:
        self._backlog = Backlog()
        self._held_back: list[Callable[[], None]] = []

    def save(
        self,
        checkpoint: dict[str, Any],
        path: AnyPath,
        module: nn.Module,
        optimizers: Sequence[Optimizer],
        *,
        state_dict_type: str = "full",
        background: bool = False,
        custom: Callable[[dict[str, Any], str], object] | None = None,
    ) -> None:
        """A Trainer's checkpoint. Rank zero's path counts."""
        names = [keys.parameter_names(optimizer, module) for optimizer in optimizers]
        _mark_derived(checkpoint, _RESTORED)
        self._save(checkpoint, path, names, state_dict_type, background, custom)

    def save_alone(
        self,
        checkpoint: dict[str, Any],
        path: AnyPath,
        custom: Callable[[dict[str, Any], str], object] | None = None,
    ) -> None:
        """For rank zero, while the others serve its gathers from wherever they wait. It writes the full format."""
        self.finish()
        reader.read_what_is_kept()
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
        custom: Callable[[dict[str, Any], str], object] | None = None,
    ) -> None:
        """A checkpoint that holds the states of these `objects`, under the same keys."""
        names: dict[str, list[str] | None] = {}
        for key, value in objects.items():
            if isinstance(value, Optimizer):
                names[key] = keys.parameter_names(value, entries.owner(value))
            elif isinstance(value, nn.Module) and key in checkpoint:
                names[key] = None
        _mark_derived(checkpoint, names)
        self._save(checkpoint, path, names, state_dict_type, False, custom)

    def _save(
        self, checkpoint: dict[str, Any], path: AnyPath, names: sharded.Names, kind: str, background: bool, custom: Any
    ) -> None:
        team = Team()
        for model in live_models():
            model.residency.valley.clear()

        def prepare() -> tuple[str, bool]:
            for model in live_models():  # a step that is about to be refused must not be saved
                model.mesh.checks.poll(wait=True)
            reader.read_what_is_kept()
            return os.fspath(path), background and self._backlog.make_room()

        # File names hold metrics, which may differ from rank to rank.
        target, has_room = team.agree("a save", prepare, lambda first, other: (first[0], first[1] and other[1]))
        if not has_room:
            self.finish()
        if isinstance(own := checkpoint.get(EACH_RANK), Own):
            checkpoint = {**checkpoint, EACH_RANK: team.gather("a save", lambda: list(own))}

        write: Callable[[Team], object]
        if kind == "sharded":
            save = team.local("a save", lambda: sharded.Save(checkpoint, names, team.rank == 0, background))
            write = partial(save.write, Location(target))
        else:
            whole = team.local("a save", lambda: full.consolidate(checkpoint, team.rank == 0, background))
            work = partial(custom, whole, target) if custom else partial(full.write, whole, Location(target))
            write = partial(Team.first, what="the writing of a checkpoint", work=work)
        if background:
            self._backlog.add(partial(write, Team(background=True)), holds_copy=True)
        else:
            write(team)

    def remove(self, path: AnyPath, custom: Callable[[Any], object] | None = None, links: Sequence[str] = ()) -> None:
        """For rank zero alone. What one of these `links` points to stays until the next call of `link`."""

        def remove() -> None:
            if any(
                os.path.islink(link) and os.path.realpath(link) == os.path.realpath(path) and link != path
                for link in links
            ):
                self._held_back.append(remove)
            else:
                custom(path) if custom else files.remove(Location(path))

        self._in_turn(remove, f"remove the checkpoint {path}")

    def link(self, path: AnyPath, link: AnyPath) -> None:
        """For rank zero alone. The link never points at a checkpoint that has not landed."""

        def relink() -> None:
            files.link(Location(path), Location(link))
            held_back, self._held_back = self._held_back, []
            for remove in held_back:
                remove()

        self._in_turn(relink, f"link {link} to {path}")

    def _in_turn(self, job: Callable[[], None], what: str) -> None:
        """Behind the saves in the background."""

        def run_or_warn() -> None:  # the other ranks would not hear of an error, and nothing is lost by it
            try:
                job()
            except Exception as error:
                log.warning(f"Could not {what}: {error}")

        if self._backlog:
            self._backlog.add(run_or_warn, holds_copy=False)
        else:
            job()

    def locate(self, path: AnyPath) -> str:
        """Rank zero's path, to `load` from. All ranks' saves in the background have landed by then."""
        self.finish()
        return Team().first("a load", lambda: os.fspath(path))

    def load(
        self,
        source: str,
        weights_only: bool | None = None,
        custom: Callable[[str], dict[str, Any]] | None = None,
        as_entries: bool = False,
    ) -> dict[str, Any]:
        """Its tensors are read on demand, so that the two `restore` methods read only this rank's pieces."""
        if world := open_world():
            world.schedule.backend.empty_cache()
        team = Team()
        part = reader.Load((team.rank, team.size), as_entries)

        @torch.inference_mode(False)  # or the weights could not be trained later
        def load() -> dict[str, Any]:
            if custom and not (os.path.isdir(source) and files.is_sharded(Location(source))):
                return custom(source)
            location = Location(source)
            mapped = files.OpenFile(location.path) if location.is_local and location.is_file() else None
            checkpoint = export.open_checkpoint(location, weights_only, load=part)
            for entry in (checkpoint, *checkpoint.values()):
                note_common(entry.values() if isinstance(entry, Mapping) else (), mapped)
            return checkpoint

        checkpoint = team.local("a load", load)
        self._has_derived |= derived.hold_back(checkpoint)
        return checkpoint

    def shard_derived(self, modules: Iterable[nn.Module]) -> None:
        """After a load, once these modules are sharded: what was sharded like their weights when it was saved."""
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


def _mark_derived(checkpoint: dict[str, Any], restored: Container[str]) -> None:
    derived.mark([value for key, value in checkpoint.items() if key not in restored])
