"""Shards in host memory."""

from functools import partial
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from lightning.pytorch.callbacks import LambdaCallback

from lightning_fsdp_ext.engine.comm.transport import Transport
from lightning_fsdp_ext.engine.tensor.local_shards import local_shard_of
from tests.support import gpu
from tests.support.harness import on_cpus_and_gpus, on_gpus
from tests.support.hostile import live_buffers
from tests.support.internals import twins
from tests.support.models import Odd
from tests.support.parity import (
    ADAMW,
    SGD,
    Net,
    Task,
    assert_close,
    assert_like_ddp,
    batch,
    build,
    fp16_mixed,
    loader,
    ours,
    trainer,
    weights,
)
from tests.support.steps import steady_trace


@on_cpus_and_gpus()
def test_offloading_trains_like_ddp():
    options = {"accumulate_grad_batches": 2, "gradient_clip_val": 0.5, "data": partial(loader, 5)}
    assert_like_ddp(partial(Task, Odd, ADAMW), lambda: "fsdp_ext_cpu_offload", **options)


@on_gpus()
@pytest.mark.parametrize("offload", [False, True])
@pytest.mark.filterwarnings("ignore:A view of")  # the spy keeps the buffers
@pytest.mark.parametrize("mesh", [(1, 2), (2, 1)])
def test_offloaded_shards_take_no_device_memory_and_reach_no_collective(mesh, offload):
    module, given = build(), {"all_gather": [], "reduce_scatter": [], "all_reduce_mean": []}

    def spy(name, original):
        def method(self, *args):
            given[name] += [tensor.untyped_storage() for tensor in args[:2] if hasattr(tensor, "untyped_storage")]
            return original(self, *args)

        return method

    def note_shards(*args):
        for param in module.parameters():
            shards.update(
                local_shard_of(tensor).untyped_storage()
                for tensor in (param, param.grad)
                if local_shard_of(tensor).numel()
            )

    shards = set()  # noted during the run, since its end moves them to the host
    strategy = ours(cpu_offload=offload, sharding_strategy="HYBRID_SHARD", device_mesh=mesh)
    with pytest.MonkeyPatch.context() as patch, live_buffers() as buffers:
        for name in given:
            patch.setattr(Transport, name, spy(name, getattr(Transport, name)))
        trainer(strategy, callbacks=LambdaCallback(on_train_epoch_end=note_shards)).fit(module, loader(2))
    assert shards & set(buffers.storages) == (set() if offload else shards)
    used = [bool(shards & set(storages)) for storages in given.values() if storages]
    assert used == [not offload] * (2 + (mesh[0] == dist.get_world_size()))


def deep(optimizer=ADAMW, kind=Task):
    return partial(kind, partial(Net, depth=6), optimizer)


@on_cpus_and_gpus()
def test_an_error_in_backward_leaves_the_weights_of_the_last_step():
    class Failing(Task):
        def training_step(self, batch, batch_idx):
            x, self.before = batch[0].clone().requires_grad_(), weights(self)
            if batch_idx == 2:
                x.register_hook(lambda grad: 1 / 0)
            return self.loss((x, batch[1]))

    module = build(deep(kind=Failing))
    with pytest.raises(ZeroDivisionError):
        trainer(ours(cpu_offload=True)).fit(module, loader())
    assert_close(weights(module), module.before, 0)


@on_gpus()
def test_a_fused_step_reads_the_loss_scale_after_it_has_arrived():
    make = deep(partial(SGD, fused=True))
    assert_like_ddp(make, partial(ours, cpu_offload=True), plugins=lambda: [fp16_mixed(256.0)])


@on_gpus()
def test_copies_run_a_unit_ahead_on_their_own_stream_and_the_host_does_not_wait_for_them():
    module, engine, _ = twins(offload=True)
    streams, in_flight, launch = set(), [], Transport._all_gather

    def spy(self, *args):
        streams.add(torch.cuda.current_stream())
        return launch(self, *args)

    module.blocks[0].up.register_full_backward_hook(
        lambda *_: in_flight.append([bucket.downloading.is_pending for bucket in engine.runtime.buckets])
    )
    with mock.patch.object(Transport, "_all_gather", spy):
        trace = steady_trace(module)
    assert trace.index_of("gather blocks.1") < trace.index_of("forward blocks.0")
    assert streams == {engine.mesh.copier.stream} and in_flight[-1][3]


@gpu.simulated_only
@on_gpus()
def test_a_write_waits_for_the_upload_of_its_shard():
    module, engine, _ = twins(offload=True)
    block = module.blocks[0]
    held_here = block.up.weight if dist.get_rank() == 0 else block.down.weight
    with torch.no_grad():
        module(batch())
        block.up.weight.mul_(2)
        engine.mesh.wait()
        module(batch())
        with gpu.expected_races() as races:
            local_shard_of(held_here).mul_(2)  # this write goes past the engine, so it does not wait
    assert races
    engine.mesh.wait()
