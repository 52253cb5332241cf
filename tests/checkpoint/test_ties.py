"""Tensors that share memory under DDP go on sharing it across a resume and a lazy load."""

from functools import partial

import pytest
import torch
from safetensors.torch import save_file
from torch import nn

from lightning_fsdp_ext import load_checkpoint
from lightning_fsdp_ext.checkpoint.lazy import LazyTensor
from tests.support.checkpoints import FORMATS, on_first_rank, strategy, train
from tests.support.harness import distributed
from tests.support.parity import Net, Task, assert_close, build, ddp, weights


def tie(net):
    first, second, third = net.blocks
    second.up.weight.data = first.up.weight.data
    third.down.weight = nn.Parameter(third.up.weight.t())
    net.head.bias = nn.Parameter(net.stem.bias[2:5])
    new_layer = nn.Linear(first.down.in_features, first.down.out_features, bias=False)
    new_layer.weight.data = first.down.weight.data
    second.down = new_layer
    return net


def tied_task():
    return Task(lambda: tie(Net()))


@FORMATS
@distributed(2)
def test_across_a_resume(kind, tmp_path):
    train(strategy(kind), tied_task).save_checkpoint(tmp_path / "a")
    resumed = train(strategy(kind), tied_task, epochs=2, path=tmp_path / "a")
    assert_close(weights(resumed.lightning_module), weights(train(ddp(), tied_task, epochs=2).lightning_module))


def loaded_task(path, lazily):
    with torch.device("meta"):
        net = Net()
    saved = load_checkpoint(path)["state_dict"]
    net.load_state_dict(saved if lazily else {key: value.cpu() for key, value in saved.items()}, assign=not lazily)
    assert isinstance(net.stem.weight, LazyTensor) == lazily
    return Task(lambda: tie(net))


@pytest.mark.parametrize("resumes", [False, True])
@distributed(2)
def test_in_a_lazily_loaded_model(resumes, tmp_path):
    on_first_rank(partial(save_file, build(Net).state_dict(), path := tmp_path / "a.safetensors"))
    expected = weights(train(ddp(), partial(loaded_task, path, lazily=False), epochs=2).lightning_module)
    make = partial(loaded_task, path, lazily=True)
    if resumes:
        train(strategy("full"), make).save_checkpoint(tmp_path / "b")
    actual = train(strategy("full"), make, epochs=2, path=tmp_path / "b" if resumes else None)
    assert_close(weights(actual.lightning_module), expected)
