"""What was sharded like a weight when it was saved, such as an EMA, is sharded again after a resume."""

import copy

import lightning as L
import pytest
import torch
import torch.distributed as dist
from torch import nn

from lightning_fsdp_ext.engine.tensor.local_shards import has_local_shard, is_sharded_like
from tests.support import fabric as fabrics
from tests.support import gpu
from tests.support.checkpoints import FORMATS, strategy, train
from tests.support.harness import distributed, on_gpus
from tests.support.parity import SGD, Net, Task, assert_close, build, ddp, plain


class Statistics(L.Callback):
    """A mean of the weights that is updated in place, and one of the gradients that is made anew."""

    state_key = "statistics"

    def __init__(self, take=lambda tensor: tensor):
        self.means, self.squares, self.take = None, None, take

    def on_before_optimizer_step(self, trainer, module, optimizer):
        params = list(module.parameters())
        self.means = self.means or [param.detach().clone() for param in params]
        self.squares = self.squares or [torch.zeros_like(param.grad) for param in params]
        torch._foreach_lerp_(self.means, [param.detach() for param in params], 0.5)
        self.squares = [0.5 * old + param.grad**2 for old, param in zip(self.squares, params, strict=True)]

    def state_dict(self):
        return {"means": self.means, "squares": self.squares}

    def load_state_dict(self, state):
        self.means, self.squares = ([self.take(each) for each in state[key]] for key in ("means", "squares"))

    def values(self):
        return list(map(plain, self.means + self.squares))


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


@distributed(2)
def test_a_copy_that_one_rank_alone_keeps_and_a_part_of_one_are_ordinary(tmp_path):
    class Keeping(Statistics):
        def load_state_dict(self, state):
            super().load_state_dict(state)
            self.own = self.means[0].clone() if dist.get_rank() else None
            self.row = self.means[2][1:]

    train(strategy("full"), Task, callbacks=[first := Statistics()]).save_checkpoint(tmp_path / "a")
    train(strategy("full"), Task, 2, tmp_path / "a", [second := Keeping()])
    if dist.get_rank():
        assert type(second.own) is torch.Tensor
    assert_close(plain(second.own if dist.get_rank() else first.means[0]), first.values()[0])
    assert_close(plain(second.row), second.values()[2][1:])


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
    assert has_local_shard(state["average"]) and is_sharded_like(state["average"], module.stem.weight)
    assert_close(plain(state["average"]), plain(saved))


@gpu.simulated_only
@on_gpus()
def test_a_hook_that_moves_it_to_the_gpu_puts_only_a_share_there(tmp_path):
    def to_gpu(tensor):
        before = torch.cuda.memory_allocated()
        moved = tensor.to("cuda")
        assert torch.cuda.memory_allocated() == before
        return moved

    train(ddp(), Task, epochs=2, callbacks=[expected := Statistics()])
    train(strategy("full"), Task, callbacks=[Statistics()]).save_checkpoint(tmp_path / "a")
    train(strategy("full"), Task, 2, tmp_path / "a", [actual := Statistics(to_gpu)])
    assert all(has_local_shard(each) and each.is_cuda for each in actual.means + actual.squares)
    assert_close(actual.values(), expected.values())
