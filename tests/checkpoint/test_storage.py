"""Damaged bytes, full disks, bucket mounts, links, and many files."""

import errno
import os
import pickle
import resource
from functools import partial
from unittest import mock

import fsspec
import pytest
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
import torch.utils.serialization
from lightning.pytorch.callbacks import ModelCheckpoint, OnExceptionCheckpoint
from safetensors.torch import save_file

from lightning_fsdp_ext import load_checkpoint
from tests.support.checkpoints import FORMATS, Run, assert_same, on_first_rank, saved_state, state, strategy, train
from tests.support.commands import run_package
from tests.support.harness import distributed
from tests.support.parity import plain


def flip(path, values):
    """Damage the file that holds these values."""
    wanted = values.numpy().tobytes()
    (file,) = [file for file in (path.iterdir() if path.is_dir() else [path]) if wanted in file.read_bytes()]
    data = bytearray(file.read_bytes())
    data[data.index(wanted) + 3] ^= 0x40
    file.write_bytes(data)


@FORMATS
@pytest.mark.parametrize("part", ["weight", "moment"])
@distributed()
def test_a_damaged_byte_is_refused_on_all_ranks_with_its_file_and_key(kind, part, tmp_path):
    first = train(strategy(kind))
    first.save_checkpoint(path := tmp_path / "a")
    param = first.lightning_module.net.blocks[1].up.weight
    values = plain(param if part == "weight" else first.optimizers[0].state[param]["exp_avg"])[-1, -4:]
    on_first_rank(partial(flip, path, values))
    key = r"net\.blocks\.1\.up\.weight" if part == "weight" else "exp_avg"
    for load in (partial(train, strategy(kind), epochs=2, path=path), partial(load_checkpoint, path)):
        with pytest.raises(RuntimeError, match=f"(?=.*{path})(?=.*{key}).*damaged"):
            load()


@distributed(2)
def test_a_zeroed_shard_is_named(tmp_path):
    train(strategy("sharded")).save_checkpoint(tmp_path / "a")
    (file,) = tmp_path.glob("a/__1_*")
    on_first_rank(lambda: file.write_bytes(bytes(file.stat().st_size)))
    with pytest.raises(RuntimeError, match=rf"Cannot load model\.net\..* from .*{file.name}, where its bytes"):
        train(strategy("sharded"), path=tmp_path / "a")


@pytest.mark.filterwarnings("ignore:`?.fit.ckpt_path=")
@distributed(2)
def test_a_damaged_shard_never_passes_for_weights(tmp_path):
    fitter = train(strategy("sharded"))
    fitter.save_checkpoint(tmp_path / "a")
    (file,) = tmp_path.glob("a/__1_*")
    on_first_rank(lambda: file.write_bytes(bytes(file.stat().st_size)))
    saved = fitter.strategy.load_checkpoint(tmp_path / "a")["state_dict"]
    for use in (saved["net.blocks.1.up.weight"].cpu, partial(fitter.model.load_state_dict, saved)):
        with pytest.raises(RuntimeError, match="damaged"):
            use()
    with pytest.raises(RuntimeError, match="damaged"):
        train(strategy("sharded"), path=tmp_path / "a", callbacks=[OnExceptionCheckpoint(tmp_path)])
    assert os.listdir(tmp_path) == ["a"]


class Marking:
    """Unpickling it makes a folder."""

    def __init__(self, path):
        self.path = path

    def __reduce__(self):
        return os.mkdir, (str(self.path),)


@pytest.mark.parametrize(
    ("weights_only", "forced", "runs"), [(None, "", False), (True, "", False), (False, "1", False), (False, "", True)]
)
def test_metadata_runs_code_only_where_torch_load_would(weights_only, forced, runs, tmp_path, monkeypatch):
    monkeypatch.setenv("TORCH_FORCE_WEIGHTS_ONLY_LOAD", forced)
    (tmp_path / ".metadata").write_bytes(pickle.dumps(Marking(tmp_path / "mark")))
    error, message = (RuntimeError, "not the metadata") if runs else (pickle.UnpicklingError, r"refers to \w+\.mkdir")
    with pytest.raises(error, match=message):
        load_checkpoint(tmp_path, weights_only=weights_only)
    assert (tmp_path / "mark").exists() == runs


def test_a_file_without_crcs_loads(tmp_path):
    with torch.utils.serialization.config.patch({"save.compute_crc32": False}):
        torch.save({"state_dict": {"a": torch.ones(3)}}, tmp_path / "a")
    assert load_checkpoint(tmp_path / "a")["state_dict"]["a"].sum() == 3


@FORMATS
@distributed(2)
def test_a_full_disk_is_named_with_the_file_and_the_key(kind, tmp_path):
    fitter, write = train(strategy(kind)), fsspec.implementations.local.LocalFileOpener.write
    unlucky = plain(fitter.lightning_module.net.blocks[1].up.weight)[0].numpy().tobytes()

    def limited(self, data):
        if unlucky in bytes(data):
            raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))
        return write(self, data)

    message = rf"No space left on device, while writing \w+\.net\.blocks\.1\.up\.weight to {tmp_path}"
    with (
        mock.patch("fsspec.implementations.local.LocalFileOpener.write", limited),
        pytest.raises(OSError, match=message),
    ):
        fitter.save_checkpoint(tmp_path / "a")


def refusing(function, refused):
    def attempt(source, target, **kwargs):
        if refused == "everything" or os.path.isdir(source):
            raise OSError(errno.ENOSYS, os.strerror(errno.ENOSYS))
        return function(source, target, **kwargs)

    return attempt


@FORMATS
@pytest.mark.parametrize("refused", ["directories", "everything"])
@pytest.mark.parametrize("last", [True, "link"])
@distributed(2)
def test_a_mount_without_renames_or_links(kind, refused, last, tmp_path):
    with mock.patch.multiple(
        os, **{name: refusing(getattr(os, name), refused) for name in ("rename", "replace", "symlink")}
    ):
        fitter = train(strategy(kind), epochs=3, callbacks=[ModelCheckpoint(tmp_path, save_last=last)])
        dist.barrier()
        assert sorted(os.listdir(tmp_path)) == ["epoch=2-step=6.ckpt", "last.ckpt"]
        assert_same(saved_state(load_checkpoint(tmp_path / "last.ckpt")), state(fitter))
        other = train(strategy("full" if kind == "sharded" else "sharded"))
        other.save_checkpoint(tmp_path / "last.ckpt")
    assert_same(saved_state(load_checkpoint(tmp_path / "last.ckpt")), state(other))
    assert len(os.listdir(tmp_path)) == 2


@pytest.mark.filterwarnings("ignore:torch.distributed is (disabled|unavailable)")
def test_more_shard_files_than_descriptors(tmp_path):
    weights = {f"w{index}": torch.randn(4) for index in range(60)}
    dcp.save(
        {"model": weights}, storage_writer=dcp.FileSystemWriter(tmp_path, single_file_per_rank=False), no_dist=True
    )
    torch.save({}, tmp_path / "meta.pt")
    limits = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (len(os.listdir("/dev/fd")) + 30, limits[1]))
    try:
        assert_same(dict(load_checkpoint(tmp_path)["state_dict"]), weights)
    finally:
        resource.setrlimit(resource.RLIMIT_NOFILE, limits)


@distributed(2)
def test_a_tensor_that_a_hook_keeps_outlives_the_next_save(tmp_path):
    class Keeping(Run):
        def on_load_checkpoint(self, checkpoint):
            self.kept = [checkpoint["state_dict"]["net.cube"]]

    first = train(strategy("sharded"))
    first.save_checkpoint(tmp_path / "a")
    second = train(strategy("sharded"), Keeping, epochs=2, path=tmp_path / "a")
    second.save_checkpoint(tmp_path / "a")
    assert_same(second.lightning_module.kept[0].cpu(), plain(first.lightning_module.net.cube))


def test_an_export_follows_the_umask_and_wins_over_an_old_index(tmp_path):
    save_file({"a": torch.zeros(2)}, tmp_path / "part.safetensors")
    (tmp_path / "model.safetensors.index.json").write_text('{"weight_map": {"a": "part.safetensors"}}')
    torch.save({"state_dict": {"a": torch.ones(2)}}, tmp_path / "a.ckpt")
    before = os.umask(0o027)
    try:
        run_package("export", tmp_path / "a.ckpt", tmp_path / "model.safetensors")
    finally:
        os.umask(before)
    assert (tmp_path / "model.safetensors").stat().st_mode & 0o777 == 0o640
    assert load_checkpoint(tmp_path)["state_dict"]["a"].cpu().sum() == 2
