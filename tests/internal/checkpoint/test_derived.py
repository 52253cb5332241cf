"""After a resume, a derived tensor's local shard holds the same elements as its weight's."""

import copy

import pytest
import torch
from torch import nn

from lightning_fsdp_ext.engine.tensor.local_shards import is_sharded_like
from tests.support import fabric as fabrics
from tests.support.checkpoints import FORMATS, Statistics, strategy, train
from tests.support.harness import distributed
from tests.support.parity import SGD, Net, Task, assert_close, build, ddp, is_sharded, plain


@FORMATS
@distributed(2)
def test_it_is_cut_like_its_weight_under_another_policy_however_the_hook_copies_it(kind, tmp_path):
    train(ddp(), Task, epochs=2, callbacks=[expected := Statistics()])
    train(strategy(kind), Task, callbacks=[Statistics()]).save_checkpoint(tmp_path / "a")
    for take in (lambda t: t, lambda t: copy.deepcopy(t.detach().clone().double().to("cpu", torch.float32))):
        actual = Statistics(take)
        resumed = train(strategy(kind, auto_wrap_policy={nn.Linear}), Task, 2, tmp_path / "a", [actual])
        params = list(resumed.lightning_module.parameters())
        assert all(map(is_sharded_like, actual.means + actual.squares, params * 2))
        assert not any(isinstance(each, nn.Parameter) for each in actual.means)
        assert_close(actual.values(), expected.values())


@pytest.mark.parametrize("when", ["before", "after"])
@distributed(2)
def test_under_fabric(when, tmp_path):
    fabric = fabrics.launched(fabrics.ours())
    model, optimizer = fabric.setup(module := build(Net), SGD(module.parameters()))
    fabrics.train(fabric, model, optimizer)
    fabric.save(tmp_path / "a", {"average": (saved := module.stem.weight.detach() * 2)})
    state, module = {"average": None}, Net()
    for action in sorted(["load", "setup"], reverse=when == "after"):
        fabric.load(tmp_path / "a", state) if action == "load" else fabric.setup(module)
    assert is_sharded(state["average"]) and is_sharded_like(state["average"], module.stem.weight)
    assert_close(plain(state["average"]), plain(saved))
