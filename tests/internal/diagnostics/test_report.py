"""The warning about a unit that holds most of the model, with a low threshold for a large model."""

import warnings
from functools import partial

import pytest
import torch
from torch import nn

from lightning_fsdp_ext.diagnostics import report
from tests.support.harness import distributed
from tests.support.parity import Block, Net, Task, build, loader, ours, trainer


@distributed(ranks=1)
def test_a_warning_when_one_unit_holds_most_of_a_large_model():
    for threshold, policy, warns in ((1000, Net, True), (1000, Block, False), (report._LARGE_BYTES, Net, False)):
        with pytest.MonkeyPatch.context() as patch, warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always")
            patch.setattr(report, "_LARGE_BYTES", threshold)
            trainer(ours(auto_wrap_policy=policy)).fit(build(), loader(1))
        assert any("One unit, net, holds 100%" in str(warning.message) for warning in caught) == warns


class Lookup(nn.Module):
    def __init__(self, hidden):
        super().__init__()
        self.table = nn.Embedding(512, 8)
        self.head = nn.Sequential(nn.Linear(8, hidden), nn.Linear(hidden, 3))

    def forward(self, x):
        return self.head(self.table((x.abs() * 20).long()).mean(1))


class SplitLookup(nn.Module):
    def __init__(self):
        super().__init__()
        self.tables = nn.ModuleList(nn.Embedding(512, 2) for _ in range(4))
        self.head = nn.Linear(8, 3)

    def forward(self, x):
        return self.head(torch.cat([table((x.abs() * 20).long()) for table in self.tables], -1).mean(1))


def imbalance_warnings(net, policy):
    with pytest.MonkeyPatch.context() as patch, warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        patch.setattr(report, "_LARGE_BYTES", 1000)
        trainer(ours(auto_wrap_policy=policy)).fit(build(partial(Task, net)), loader(1))
    return [str(warning.message) for warning in caught if "One unit" in str(warning.message)]


@distributed(ranks=1)
def test_the_warning_names_a_weight_that_no_policy_can_divide():
    for policy in (Lookup, nn.Embedding):
        (text,) = imbalance_warnings(partial(Lookup, hidden=4), policy)
        assert "one weight, net.table.weight (16.0 KiB)" in text
        assert "gathered whole, so it must fit on one GPU" in text
        assert "auto_wrap_policy" not in text
    assert imbalance_warnings(SplitLookup, nn.Embedding) == []  # the advice, followed


@distributed(ranks=1)
def test_the_warning_advises_a_policy_where_that_would_shrink_the_unit():
    (text,) = imbalance_warnings(Net, Net)
    assert "auto_wrap_policy" in text and "one weight" not in text
    (text,) = imbalance_warnings(partial(Lookup, hidden=256), Lookup)
    assert "one weight, net.table.weight" in text
    assert "other modules (12.0 KiB) apart from that weight, set auto_wrap_policy" in text
