"""A save that is killed or fails loses nothing, and a bad checkpoint says what is wrong."""

import contextlib
import errno
import gc
import itertools
import os
import pickle
import shutil
import signal
import sys
import weakref
from pathlib import Path

import pytest
import torch
import torch.distributed as dist
from torch import nn

from lightning_fsdp_ext import load_checkpoint
from tests.support.checkpoints import (
    FORMATS,
    Counted,
    Rich,
    Run,
    on_first_rank,
    run_ranks,
    save_number,
    strategy,
    train,
)
from tests.support.harness import distributed
from tests.support.parity import loader, trainer


def _number_at(path):
    checkpoint = load_checkpoint(path)
    assert (checkpoint["state_dict"]["net.weight"] == checkpoint["number"]).all()
    return checkpoint["number"]


@contextlib.contextmanager
def _before_each_change(action):
    """Call `action` before each system call that changes a file, and between the writes to one."""
    changes = {"open", "write", "write_record", "fsync", "mkdir", "rename", "replace", "remove", "unlink", "rmdir"}

    def profile(frame, event, function):
        if event == "c_call" and function.__name__ in changes and "pickle" not in frame.f_code.co_name:
            owner = getattr(function, "__self__", None)
            if not isinstance(owner, (str, set, list)) and type(owner).__name__ != "BytesIO":
                action()

    sys.setprofile(profile)
    try:
        yield
    finally:
        sys.setprofile(None)


@FORMATS
@pytest.mark.parametrize("existing", [False, True])
@distributed(2)
def test_path_holds_a_whole_checkpoint_at_every_point_of_a_save(kind, existing, tmp_path):
    """A kill leaves the files as they are at that moment, so look at them at each moment."""
    path, seen = tmp_path / "last.ckpt", []
    if existing:
        save_number(kind, path, 1)

    def look():
        assert [found.name for found in tmp_path.glob("last*")] in ([], ["last.ckpt"])
        seen.append(_number_at(path) if path.exists() else None)

    with _before_each_change(look) if dist.get_rank() == 0 else contextlib.nullcontext():
        save_number(kind, path, 2)
    if dist.get_rank() == 0:
        look()
        assert [number for number, _ in itertools.groupby(seen)] == [1 if existing else None, 2]


def _killed_save(kind, path, victim, point):
    def entries():
        return {(entry, entry.stat().st_mtime_ns) for entry in path.parent.rglob("*") if entry.is_file()}

    count, before = itertools.count(), entries()

    def die():
        if dist.get_rank() == victim and entries() - before and next(count) == point:
            os.kill(os.getpid(), signal.SIGKILL)

    fitter = trainer(strategy(kind, auto_wrap_policy="auto"), limit_val_batches=0)
    fitter.validate(Counted(2), loader(1), verbose=False)
    with _before_each_change(die):
        fitter.save_checkpoint(path)


@pytest.mark.parametrize(
    ("kind", "victim", "points"), [("full", 0, (0, 6)), ("sharded", 0, (1, 10, 20, 30)), ("sharded", 1, (1, 5))]
)
def test_killed_save_leaves_a_whole_checkpoint_and_the_next_cleans_up(kind, victim, points, tmp_path):
    path = tmp_path / "run/last.ckpt"
    _save_on_two(layout=(2, "direct"), kind=kind, path=path, number=1)
    clean, counts = len(list(path.parent.rglob("*"))), []
    for point in points:
        assert run_ranks(_killed_save, 2, tmp_path, kind, path, victim, point)[victim] == -signal.SIGKILL
        assert _number_at(path) in (1, 2)
        counts.append(len(list(path.parent.rglob("*"))))
    assert victim or max(counts) > clean  # a rank zero that survives tidies up at once
    _save_on_two(layout=(2, "direct"), kind=kind, path=path, number=3)
    assert _number_at(path) == 3 and len(list(path.parent.rglob("*"))) == clean


@distributed()
def _save_on_two(kind, path, number):
    save_number(kind, path, number)


@pytest.mark.parametrize(("kind", "rank"), [("full", 0), ("sharded", 0), ("sharded", 2)])
@pytest.mark.parametrize("code", [errno.ENOSPC, errno.EACCES])
@distributed(3)
def test_failed_write_raises_everywhere_and_keeps_the_old(kind, rank, code, tmp_path):
    def fail(descriptor):
        raise OSError(code, os.strerror(code))

    save_number(kind, tmp_path / "a", 1)
    before = sorted(tmp_path.rglob("*"))
    with pytest.MonkeyPatch.context() as patch:
        if dist.get_rank() == rank:
            patch.setattr(os, "fsync", fail)
        for name in "ab":
            with pytest.raises(OSError, match=os.strerror(code)):
                save_number(kind, tmp_path / name, 2)
    dist.barrier()
    assert _number_at(tmp_path / "a") == 1 and sorted(tmp_path.rglob("*")) == before


@FORMATS
@distributed(2)
def test_only_checkpoints_are_replaced(kind, tmp_path):
    other = "full" if kind == "sharded" else "sharded"
    on_first_rank(lambda: ((tmp_path / "work").mkdir(), (tmp_path / "work/notes").write_text("mine")))
    with pytest.raises(IsADirectoryError, match="notes"):
        save_number(kind, tmp_path / "work", 1)
    strategy(kind).remove_checkpoint(tmp_path / "work")
    assert os.listdir(tmp_path / "work") == ["notes"]

    save_number(other, tmp_path / "a", 1)
    save_number(kind, tmp_path / "a", 2)
    on_first_rank(lambda: (tmp_path / "link").symlink_to("a"))
    save_number(kind, tmp_path / "link", 3)
    assert (_number_at(tmp_path / "a"), _number_at(tmp_path / "link")) == (2, 3)
    assert sorted(os.listdir(tmp_path)) == ["a", "link", "work"]


@FORMATS
@distributed(2)
def test_save_on_one_rank_is_explained(kind, tmp_path):
    fitter = train(strategy(kind))
    with pytest.raises(RuntimeError, match="on all ranks together"):
        fitter.save_checkpoint(tmp_path / "a") if dist.get_rank() == 0 else dist.barrier()


def _truncate(path):
    os.truncate(path, path.stat().st_size // 2)


def _from_the_future(path):
    metadata = pickle.loads(path.read_bytes())
    metadata.lightning_fsdp_ext["version"] += 1
    path.write_bytes(pickle.dumps(metadata))


@distributed(2)
def test_damage_is_named_on_all_ranks(tmp_path):
    for kind in ("full", "sharded"):
        train(strategy(kind)).save_checkpoint(tmp_path / kind)
    cases = [
        ("full", _truncate, "full, which may be truncated"),
        ("sharded/__1_*", _truncate, r"__1_\w+\.distcp is truncated"),
        ("sharded/__0_*", Path.unlink, r"lacks its shard .*__0_\w+\.distcp"),
        ("sharded/meta-*", _truncate, r"meta-\w+\.pt, which may be truncated"),
        ("sharded/.metadata", _truncate, r"\.metadata, which may be truncated"),
        ("sharded/.metadata", Path.unlink, "not a checkpoint"),
        ("sharded/.metadata", _from_the_future, "format version 2"),
    ]
    for number, (pattern, damage, message) in enumerate(cases):
        folder = tmp_path.with_name(f"{tmp_path.name}-{number}")
        if dist.get_rank() == 0:
            damage(next(shutil.copytree(tmp_path, folder).glob(pattern)))
        dist.barrier()
        with pytest.raises((RuntimeError, FileNotFoundError, ValueError), match=message):
            train(strategy("full"), path=folder / pattern.partition("/")[0])


class Other(Rich):
    def __init__(self):
        super().__init__()
        self.cube = nn.Parameter(torch.zeros(6, 9, 5))
        self.more = nn.Linear(2, 2)


class Reordered(Run):
    def configure_optimizers(self):
        params = list(self.parameters())[::-1]
        count = len(params) // 2
        return self.make_optimizer([{"params": params[:count]}, {"params": params[count:]}])


@FORMATS
@distributed(2)
def test_mismatch_names_keys_and_shapes(kind, tmp_path):
    train(strategy(kind)).save_checkpoint(tmp_path / "a")
    with pytest.raises(RuntimeError, match=r"(?s)net\.more\.weight.*net\.cube.*\[7, 9, 5\].*\[6, 9, 5\]"):
        train(strategy(kind), lambda: Run(Other), path=tmp_path / "a")
    with pytest.raises(ValueError, match=r"state 'exp_avg' of net\..* has the shape"):
        train(strategy(kind), Reordered, path=tmp_path / "a")


class Saving(Run):
    """Saves after each batch, and notes whether a tensor of that hook is still alive when the next batch starts."""

    def __init__(self, path):
        super().__init__()
        self.path = path
        self.markers = []
        self.were_alive = []

    def on_train_batch_start(self, batch, index):
        self.were_alive += [reference() is not None for reference in self.markers[-1:]]

    def on_train_batch_end(self, outputs, batch, index):
        marker = torch.zeros(1)
        self.markers.append(weakref.ref(marker))
        self.trainer.save_checkpoint(self.path)


@FORMATS
@distributed(2)
def test_a_save_leaves_none_of_its_callers_tensors_to_the_collector(kind, tmp_path):
    module = Saving(tmp_path / "a")
    gc.disable()
    try:
        trainer(strategy(kind)).fit(module, loader(2))
    finally:
        gc.enable()
    assert module.were_alive == [False]
