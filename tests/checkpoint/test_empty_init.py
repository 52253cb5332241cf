"""Under `init_module(empty_init=True)` every write of `__init__` is kept, and few take memory before sharding."""

import copy
import pickle

import pytest
import torch
from torch import nn

from tests.support.harness import distributed, on_cpus_and_gpus
from tests.support.parity import (
    Net,
    Task,
    assert_close,
    build,
    ddp,
    device,
    is_sharded,
    loader,
    ours,
    plain,
    trainer,
    weights,
)


class ByHand(Net):
    """It writes each weight in some way that DDP does not skip."""

    def __init__(self):
        super().__init__()
        for param in self.parameters():
            param.data.normal_(std=0.2)
        nn.init.xavier_uniform_(self.stem.weight)
        nn.init.trunc_normal_(self.blocks[0].up.weight, std=0.1)
        nn.init.orthogonal_(self.blocks[0].down.weight)
        self.head.weight.data.uniform_(generator=torch.Generator(self.head.weight.device).manual_seed(5)).mul_(0.1)
        self.head.bias.data[1] = 2
        self.stem.bias.data = torch.randn(13)
        self.blocks[1].up.weight.data.copy_(self.blocks[0].down.weight.t())
        self.blocks[1].down.weight.data = self.blocks[0].down.weight.data
        self.blocks[2] = copy.deepcopy(self.blocks[2])
        self.blocks[2].up.bias.data[:5].zero_()


@on_cpus_and_gpus()
def test_the_trainer_keeps_every_write_and_draws_as_ddp_does():
    results = []
    for strategy in (ddp(), ours()):
        fitter = trainer(strategy)
        with fitter.init_module(empty_init=True):
            module = build(lambda: Task(ByHand))
        next_draw = torch.rand(2, device=device())
        fitter.fit(module, loader(2))
        results.append((weights(module), next_draw))
    assert_close(*results)


class Unwritten(Net):
    def __init__(self):
        super().__init__()
        self.first, self.second = nn.Parameter(torch.empty(4, 4)), nn.Parameter(torch.empty(4, 4))

    def reset_parameters(self):
        nn.init.ones_(self.first)
        nn.init.ones_(self.second)


@pytest.mark.parametrize("then", ["tied", "pickled"])
@distributed(2)
def test_a_parameter_that_nothing_writes_to_gets_its_modules_initialiser(then):
    runner = trainer(ours())
    with runner.init_module(empty_init=True):
        module = Task(Unwritten)
    if then == "tied":
        module.net.second.data = module.net.first.data
    else:  # as the spawn launcher does
        module = pickle.loads(pickle.dumps(module))
    runner.validate(module, loader(1), verbose=False)
    module.net.first.data.mul_(2)
    assert plain(module.net.first).eq(2).all()
    assert plain(module.net.second).eq(2 if then == "tied" else 1).all()


@distributed(2)
def test_a_weight_that_is_written_afterwards_is_still_sharded():
    runner = trainer(ours())
    with runner.init_module(empty_init=True):
        module = Task()
    module.net.stem.weight.data[0] = 7
    runner.validate(module, loader(1), verbose=False)
    assert all(map(is_sharded, module.parameters()))
    first_row, *others = plain(module.net.stem.weight)
    assert first_row.eq(7).all() and all(0 < row.abs().max() < 1 for row in others)
