"""Models that are never whole on one rank."""

import warnings

import pytest
import torch
import torch.distributed as dist
from torch import nn

from tests.support.checkpoints import (
    FORMATS,
    Run,
    Varied,
    assert_same,
    on_first_rank,
    state,
    strategy,
    train,
    validated,
)
from tests.support.harness import distributed
from tests.support.parity import Block, Net, Task, weights


def test_seed_gives_the_same_weights_at_any_world_size(tmp_path):
    for size, policy in ((1, {Block}), (2, {nn.Linear}), (3, "auto")):
        _initialise(layout=(size, "hostile_direct"), policy=policy, path=tmp_path / str(size))
    one, two, three = (torch.load(tmp_path / name) for name in "123")
    assert_same(two, one)
    assert_same(three, one)
    torch.manual_seed(100)
    assert_same(one["net.blocks.2.down.weight"], Net().blocks[2].down.weight.detach())
    assert (one["net.head.bias"] == 0.25).all() and not one["net.attention.out_proj.bias"].any()
    assert one["net.out.weight"].std() > 0.8 and not one["net.out.weight"][3].any()  # the embedding's initialiser
    assert (one["net.norm.running_var"] == 1).all() and one["net.norm.num_batches_tracked"] == 0


@distributed()
def _initialise(policy, path):
    warnings.filterwarnings("error", "Some writes")
    module = validated(lambda: Task(Varied), auto_wrap_policy=policy)
    assert module.net.out.weight is module.net.tokens.weight and module.net.steps.tolist() == [0, 1, 2, 3, 4]
    values = weights(module)
    on_first_rank(lambda: torch.save(values, path))


class Careless(Net):
    def __init__(self):
        super().__init__()
        self.table = nn.Parameter(torch.randn(9, 9))
        self.half_done = nn.Parameter(torch.zeros(200))
        self.register_buffer("mask", torch.ones(3, dtype=torch.bool))

    def reset_parameters(self):
        self.half_done[:150].zero_()


@distributed(2)
def test_tensors_that_nothing_initialises_are_listed():
    with pytest.raises(ValueError, match=r"meta device: net\.half_done, net\.mask, net\.table\. Load"):
        validated(lambda: Task(Careless))


class Scaled(Varied):
    def __init__(self):
        super().__init__()
        nn.init.zeros_(self.stem.weight)


@distributed(1)
def test_writes_that_no_initialiser_repeats_are_reported():
    with pytest.warns(UserWarning, match=r"repeats them: net\.stem\.weight\. Move"):
        validated(lambda: Task(Scaled))


class Late(Run):
    def __init__(self):
        super().__init__(nn.Identity)

    def configure_model(self):
        with torch.device("meta"):
            self.net = Run().net


@FORMATS
@distributed(2)
def test_meta_model_resumes(kind, tmp_path):
    train(strategy(kind)).save_checkpoint(tmp_path / "a")
    resumed = train(strategy(kind), Late, epochs=2, path=tmp_path / "a")
    assert_same(state(resumed), state(train(strategy(kind), epochs=2)))
    assert resumed.model.net.blocks[2].up.weight is resumed.model.net.blocks[0].up.weight


@FORMATS
@pytest.mark.parametrize("meta", [False, True])
@distributed(2)
def test_load_under_inference_mode(kind, meta, tmp_path):
    first = train(strategy(kind))
    first.save_checkpoint(tmp_path / "a")
    with torch.inference_mode():
        module = validated(Run, tmp_path / "a", meta)
    assert_same(weights(module), weights(first.model))


@distributed(2)
def test_only_rank_zero_needs_real_weights():
    expected = weights(validated(Task, meta=False))
    assert_same(weights(validated(Task, meta=dist.get_rank() > 0)), expected)
