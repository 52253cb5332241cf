"""Tensors that share memory under DDP go on sharing it when their values are read lazily."""

from functools import partial

import pytest
import torch
from safetensors.torch import save_file

from lightning_fsdp_ext import load_checkpoint
from lightning_fsdp_ext.checkpoint.lazy import LazyTensor
from tests.support.checkpoints import on_first_rank, strategy, train
from tests.support.harness import distributed
from tests.support.models import tie_by_data
from tests.support.parity import Net, Task, assert_close, build, ddp, weights


def loaded_task(path, lazily):
    with torch.device("meta"):
        net = Net()
    saved = load_checkpoint(path)["state_dict"]
    net.load_state_dict(saved if lazily else {key: value.cpu() for key, value in saved.items()}, assign=not lazily)
    assert isinstance(net.stem.weight, LazyTensor) == lazily
    return Task(lambda: tie_by_data(net))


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
