"""How the work on a checkpoint's files is divided and ordered."""

import os
import threading
import zipfile
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from lightning.pytorch.callbacks import LambdaCallback, ModelCheckpoint
from lightning.pytorch.plugins import AsyncCheckpointIO

from lightning_fsdp_ext import load_checkpoint
from lightning_fsdp_ext.checkpoint import damage, files, full, sharded
from tests.support.checkpoints import FORMATS, assert_same, strategy, train
from tests.support.harness import distributed


@pytest.mark.parametrize("ranks", [1, 3, 7])
def test_ranks_share_the_check_of_a_full_file(ranks, tmp_path):
    torch.save([torch.randn(1000) for _ in range(21)], tmp_path / "a")
    shares = []
    for rank in range(ranks):
        with mock.patch.object(zipfile.ZipFile, "open", autospec=True, side_effect=zipfile.ZipFile.open) as opened:
            assert damage.find(tmp_path / "a", rank, ranks) is None
        shares.append([name for call in opened.call_args_list if "/data/" in (name := call.args[1].filename)])
    assert len({name for share in shares for name in share}) == sum(map(len, shares)) == 21
    assert max(map(len, shares)) <= 21 / ranks + 1


@FORMATS
@pytest.mark.parametrize("fails", [False, True])
@distributed(2)
def test_the_last_link_always_leads_to_a_whole_checkpoint(kind, fails, tmp_path):
    last, may_write, seen, dump, remove = tmp_path / "last.ckpt", threading.Event(), [], full.dump, files.remove

    def slow(*args):
        if last.is_symlink():
            assert may_write.wait(20)
            if fails:
                raise OSError("denied")
        dump(*args)

    def look(*args):
        seen.extend([load_checkpoint(last)["global_step"]] if last.is_symlink() else [])

    def step(trainer, *args):
        if trainer.current_epoch == 1:
            trainer.strategy._checkpointer.finish()
        if trainer.current_epoch == 2:
            look()
            may_write.set()

    callbacks = [LambdaCallback(on_train_epoch_start=step), ModelCheckpoint(tmp_path, save_last="link")]
    with mock.patch.object(full, "dump", slow), mock.patch.object(files, "remove", lambda t: (remove(t), look())):
        try:
            train(strategy(kind), epochs=3, callbacks=callbacks, plugins=[AsyncCheckpointIO()])
        except OSError:
            assert fails
    dist.barrier()
    assert seen[0] == 2 and load_checkpoint(last)["global_step"] == (2 if fails else 6)
    assert len(os.listdir(tmp_path)) == 2


def test_a_rank_uploads_several_files_at_once():
    weights = {f"w{index}": torch.randn(100) for index in range(6)}
    together, write = threading.Barrier(3, timeout=20), sharded._write_file
    save = sharded.Save({"state_dict": weights}, [], is_first=True, snapshot=False)
    with mock.patch.multiple(sharded, _STREAM_BYTES=800, _write_file=lambda *args: (together.wait(), write(*args))[1]):
        save.write(files.Location("memory://run/a"), sharded.Team())
    assert_same(dict(load_checkpoint("memory://run/a")["state_dict"]), weights)
