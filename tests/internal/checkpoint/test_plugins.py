"""When a save in the background writes, and what reaches object storage."""

import os
import threading
import urllib.request
from contextlib import contextmanager
from unittest import mock

import fsspec
import lightning as L
import pytest
import torch
import torch.distributed as dist
from lightning.pytorch.callbacks import LambdaCallback, ModelCheckpoint
from lightning.pytorch.plugins import AsyncCheckpointIO

from lightning_fsdp_ext import load_checkpoint
from lightning_fsdp_ext.checkpoint import files
from lightning_fsdp_ext.checkpoint.checkpointer import Checkpointer
from lightning_fsdp_ext.checkpoint.files import Location
from tests.support.checkpoints import FORMATS, Small, assert_same, saved_state, state, strategy, train
from tests.support.harness import distributed


class Gate(L.Callback):
    """Holds the writes back until training has gone on for a whole epoch."""

    def __init__(self):
        self.open = threading.Event()

    def on_train_epoch_end(self, trainer, module):
        if trainer.current_epoch == 1:
            self.open.set()


@FORMATS
@distributed(2)
def test_training_goes_on_during_an_async_save(kind, tmp_path):
    gate = Gate()
    saver = ModelCheckpoint(tmp_path, save_top_k=-1)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(Location, "sizes", _after(gate.open, Location.sizes))
        last = train(strategy(kind), epochs=2, callbacks=[gate, saver], plugins=[AsyncCheckpointIO()])
    assert_same(saved_state(load_checkpoint(tmp_path / "epoch=0-step=2.ckpt")), state(train(strategy(kind))))
    assert_same(saved_state(load_checkpoint(tmp_path / "epoch=1-step=4.ckpt")), state(last))


@distributed(2)
def test_the_save_before_a_slurm_requeue_does_not_go_to_the_background(tmp_path):
    threads = {}

    def save(trainer, *args):
        trainer.save_checkpoint(tmp_path / "hpc_ckpt_1.ckpt")
        trainer.save_checkpoint(tmp_path / "other.ckpt")

    def write(checkpoint, target):
        threads[os.path.basename(target.path)] = threading.current_thread() is threading.main_thread()

    with mock.patch("lightning_fsdp_ext.checkpoint.full.write", write):
        train(strategy("full"), callbacks=[LambdaCallback(on_train_epoch_end=save)], plugins=[AsyncCheckpointIO()])
    assert threads == ({} if dist.get_rank() else {"hpc_ckpt_1.ckpt": True, "other.ckpt": False})


def _after(event, function):
    def waiting(*args):
        assert event.wait(20), "training waited for the write"
        return function(*args)

    return waiting


@pytest.fixture(scope="module")
def endpoint():
    from moto.server import ThreadedMotoServer

    server = ThreadedMotoServer("127.0.0.1", 0, verbose=False)
    server.start()
    url = f"http://127.0.0.1:{server.get_host_and_port()[1]}"
    direct = urllib.request.build_opener(urllib.request.ProxyHandler({}))
    direct.open(urllib.request.Request(f"{url}/bucket", method="PUT"), timeout=30).close()
    yield url
    server.stop()


@contextmanager
def s3_at(endpoint):
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("AWS_EC2_METADATA_DISABLED", "true")
        patch.setenv("no_proxy", "127.0.0.1")
        patch.setitem(fsspec.config.conf, "s3", {"endpoint_url": endpoint, "key": "dummy", "secret": "dummy"})
        yield patch


@FORMATS
def test_s3_takes_equal_parts_beside_a_folder_marker(kind, endpoint, tmp_path):
    from aiobotocore.client import AioBaseClient
    from s3fs import S3FileSystem

    sizes, in_flight, overlaps, call = {}, set(), [], AioBaseClient._make_api_call

    async def watched(self, method, kwargs):
        if method != "UploadPart":
            return await call(self, method, kwargs)
        sizes[kwargs["PartNumber"]] = len(kwargs["Body"])
        overlaps.append(bool(in_flight))
        in_flight.add(kwargs["PartNumber"])
        try:
            return await call(self, method, kwargs)
        finally:
            in_flight.remove(kwargs["PartNumber"])

    part = 5 * 2**20  # S3's least. s3fs's default of ten times that would make the test slow.
    weights = {f"w{index}": torch.full([mib * 2**18], float(index)) for index, mib in enumerate((6, 7))}
    with s3_at(endpoint) as patch:
        patch.setattr(AioBaseClient, "_make_api_call", watched)
        patch.setattr(S3FileSystem._pipe_file, "__defaults__", (part, *S3FileSystem._pipe_file.__defaults__[1:]))
        patch.setitem(fsspec.config.conf["s3"], "default_block_size", part)
        patch.setattr(files, "STREAMS", 1)
        target = Location(f"s3://bucket/{tmp_path.name}/x.ckpt")
        target.fs.call_s3("put_object", Bucket="bucket", Key=f"{tmp_path.name}/x.ckpt/")
        checkpointer = Checkpointer()
        checkpointer.save({"state_dict": weights}, target.url, torch.nn.Module(), [], state_dict_type=kind)
        assert list(sizes.values())[:-1] == [part, part]
        assert any(overlaps) or kind == "sharded"
        loaded = load_checkpoint(target.url)["state_dict"]
        assert all(torch.equal(loaded[key], weights[key]) for key in weights)
        checkpointer.remove(target.url)
        assert not target.is_file() and not target.sizes()


@FORMATS
@distributed(2)
def test_s3(kind, endpoint, tmp_path):
    with s3_at(endpoint):
        folder = f"s3://bucket/{tmp_path.name}"
        first = train(strategy(kind), Small, epochs=2, callbacks=[ModelCheckpoint(folder, save_last=True)])
        dist.barrier()
        assert sorted(Location(folder).sizes()) == ["epoch=1-step=4.ckpt", "last.ckpt"]
        assert len(Location(f"{folder}/last.ckpt").sizes()) == (5 if kind == "sharded" else 0)
        second = train(strategy("full" if kind == "sharded" else "sharded"), Small, 2, f"{folder}/last.ckpt")
        assert_same(state(second), state(first))
        second.save_checkpoint(f"{folder}/last.ckpt")
        assert len(Location(f"{folder}/last.ckpt").sizes()) == (0 if kind == "sharded" else 5)
        assert_same(saved_state(load_checkpoint(f"{folder}/last.ckpt")), state(first))
