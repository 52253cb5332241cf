"""Where a local shard lies."""

import torch
from lightning.pytorch.callbacks import LambdaCallback
from torch import nn

from lightning_fsdp_ext.engine.tensor.local_shards import local_shard_of, spec_of
from tests.support import fabric as fabrics
from tests.support.harness import on_gpus
from tests.support.parity import (
    build,
    device,
    loader,
    ours,
    trainer,
)


@on_gpus()
def test_under_offload_a_tensor_is_on_the_device_that_was_asked_for():
    def check(_, module):
        weight = module.net.stem.weight
        assert torch.zeros_like(weight, device="cpu").is_cpu
        for on_gpu in torch.zeros_like(weight), torch.zeros_like(weight, device="cuda"):
            assert on_gpu.device == device() and local_shard_of(on_gpu).is_cpu

    trainer(ours(cpu_offload=True), callbacks=LambdaCallback(on_train_start=check)).fit(build(), loader(1))


@on_gpus()
def test_an_rnn_without_biases_does_not_start_its_flat_buffer():
    """cuDNN would take what follows its weights for biases."""
    fabric = fabrics.launched(fabrics.ours(auto_wrap_policy={nn.Sequential}))
    model = fabric.setup(nn.Sequential(nn.LSTM(64, 64, bias=False), nn.Linear(64, 64)))
    assert spec_of(model.module[0].weight_ih_l0).offset > 0
