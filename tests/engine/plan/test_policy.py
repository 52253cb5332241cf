from types import SimpleNamespace

import torch
from torch import nn

from lightning_fsdp_ext.engine.plan import policy
from tests.support.parity import Block


class Language(nn.Module):
    def __init__(self, width, depth, vocabulary):
        super().__init__()
        self.tokens = nn.Embedding(vocabulary, width)
        self.blocks = nn.ModuleList(Block(width) for _ in range(depth))
        self.norm = nn.LayerNorm(width)
        self.head = nn.Linear(width, vocabulary, bias=False)

    def forward(self): ...


def plan(make, chosen=None):
    with torch.device("meta"):
        root = nn.ModuleDict({"net": make()})
    units, hooked = policy.plan(
        root, set(root.parameters()), chosen and [m for m in root.modules() if type(m) in chosen]
    )
    assert sorted(id(p) for unit in units for p in unit.params) == sorted(map(id, root.parameters()))
    return SimpleNamespace(units=units, hooked=hooked)


def names(result):
    return [unit.name for unit in result.units]


def test_large_blocks_and_leftovers_are_units_and_slivers_join_them():
    expected = ["net.tokens", *(f"net.blocks.{i}" for i in range(5)), "net.blocks.5 .. net.norm", "net.head"]
    assert names(plan(lambda: Language(1024, 6, 4096))) == expected


def test_small_neighbours_are_merged_up_to_the_limit():
    result = plan(lambda: Language(200, 96, 50))
    assert 6 <= len(result.units) <= 7
    assert all(unit.nbytes <= policy.MERGE_BYTES for unit in result.units)
    assert sum(isinstance(module, Block) for module in result.hooked) == 96


def test_an_explicit_policy_is_followed_as_given():
    assert names(plan(lambda: Language(8, 2, 50), {Block})) == ["(root)", "net.blocks.0", "net.blocks.1"]


def test_stages_are_split_into_their_blocks():
    stages = plan(lambda: nn.Sequential(*(nn.Sequential(*(Block(1024) for _ in range(3))) for _ in range(2))))
    assert names(stages) == [f"net.{stage}.{block}" for stage in range(2) for block in range(3)]


def test_no_split_modules_stay_whole():
    class Layer(nn.Sequential):
        pass

    def make():
        model = nn.Sequential(Layer(Block(1024), Block(1024)), Layer(Block(1024), Block(1024)))
        model._no_split_modules = ["Layer"]
        return model

    assert names(plan(make)) == ["net.0", "net.1"]


def test_a_tied_parameter_has_one_owner_and_both_modules_are_entries():
    def make():
        model = Language(1024, 6, 4096)
        model.head.weight = model.tokens.weight
        return model

    result = plan(make)
    assert "net.head" not in " ".join(names(result))
    assert [type(result.hooked[index]) for index in (0, -1)] == [nn.Embedding, nn.Linear]
