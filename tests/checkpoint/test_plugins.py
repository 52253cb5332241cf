"""Lightning's checkpoint plugins."""

import os

import pytest
import torch
import torch.distributed as dist
from lightning.pytorch.callbacks import ModelCheckpoint
from lightning.pytorch.plugins import AsyncCheckpointIO, TorchCheckpointIO

from tests.support.checkpoints import FORMATS, assert_same, state, strategy, train
from tests.support.harness import distributed
from tests.support.parity import trainer


class Renaming(TorchCheckpointIO):
    def save_checkpoint(self, checkpoint, path, storage_options=None):
        assert dist.get_rank() == 0 and {type(v) for v in checkpoint["state_dict"].values()} == {torch.Tensor}
        super().save_checkpoint(checkpoint, f"{path}.own")

    def load_checkpoint(self, path, map_location=None, weights_only=None):
        return super().load_checkpoint(f"{path}.own", weights_only=weights_only)

    def remove_checkpoint(self, path):
        super().remove_checkpoint(f"{path}.own")


@pytest.mark.parametrize("in_background", [False, True])
@distributed(2)
def test_own_plugin_saves_loads_and_removes(in_background, tmp_path):
    def plugins():
        return [AsyncCheckpointIO(Renaming()) if in_background else Renaming()]

    first = train(strategy("full"), epochs=2, callbacks=[ModelCheckpoint(tmp_path)], plugins=plugins())
    dist.barrier()
    assert os.listdir(tmp_path) == ["epoch=1-step=4.ckpt.own"]
    second = train(strategy("full"), epochs=2, path=tmp_path / "epoch=1-step=4.ckpt", plugins=plugins())
    assert_same(state(second), state(first))
    with pytest.raises(ValueError, match="Renaming saves one whole checkpoint"):
        trainer(strategy("sharded"), plugins=plugins())


@FORMATS
@distributed(2)
def test_failed_async_write_raises_everywhere_and_removes_nothing(kind, tmp_path):
    sync = os.fsync

    def fail(descriptor):
        if (tmp_path / "epoch=0-step=2.ckpt").exists():
            raise PermissionError("denied")
        sync(descriptor)

    with pytest.MonkeyPatch.context() as patch, pytest.raises(PermissionError, match="denied"):
        if dist.get_rank() == 0:
            patch.setattr(os, "fsync", fail)
        train(strategy(kind), epochs=3, callbacks=[ModelCheckpoint(tmp_path)], plugins=[AsyncCheckpointIO()])
    dist.barrier()
    assert os.listdir(tmp_path) == ["epoch=0-step=2.ckpt"]
