"""What earlier releases wrote into pickles and configurations still opens. Never regenerate the fixtures."""

import copy
import pkgutil
from pathlib import Path

import pytest
import torch
from torch.distributed.fsdp import CPUOffload, ShardingStrategy

import lightning_fsdp_ext
from lightning_fsdp_ext import FSDPExtStrategy, MixedPrecisionPolicy
from lightning_fsdp_ext.callbacks import GradientMonitor
from tests.support.harness import distributed
from tests.support.parity import assert_like_ddp

FIXTURE = Path(__file__).parent / "checkpoint" / "fixtures" / "v1-objects.pt"


@pytest.mark.parametrize(
    ("name", "kind"),
    [
        ("strategy.FSDPExtStrategy", FSDPExtStrategy),
        ("options.MixedPrecisionPolicy", MixedPrecisionPolicy),
        ("callbacks.GradientMonitor", GradientMonitor),
    ],
)
def test_class_paths_of_saved_configurations(name, kind):
    assert pkgutil.resolve_name(f"{lightning_fsdp_ext.__name__}.{name}") is kind


def test_a_pickled_sharded_module_is_an_ordinary_one():
    objects = torch.load(FIXTURE, weights_only=False)
    assert torch.allclose(objects["module"](torch.ones(1, 5)), objects["output"])
    assert isinstance(objects["monitor"], GradientMonitor)


@distributed(ranks=2)
def test_a_pickled_strategy_keeps_its_options_and_trains():
    strategy = torch.load(FIXTURE, weights_only=False)["strategy"]
    assert strategy.sharding_strategy is ShardingStrategy.SHARD_GRAD_OP and strategy.cpu_offload == CPUOffload(True)
    assert (
        strategy.mixed_precision == MixedPrecisionPolicy(reduce_dtype="fp32") and strategy.state_dict_type == "sharded"
    )
    config = strategy._config
    assert (config.backward_prefetch, config.accumulation, config.gather_budget) == ("BACKWARD_POST", "local", 4096)
    assert_like_ddp(strategy=lambda: strategy)


@distributed(ranks=2)
def test_what_was_pickled_during_fit_opens_and_trains():
    objects = torch.load(FIXTURE.with_name("during-fit.pt"), weights_only=False)
    assert torch.allclose(objects["module"](torch.ones(1, 5)), objects["output"])
    assert_like_ddp(strategy=lambda: objects["strategy"], callbacks=lambda: [copy.deepcopy(objects["resume"])])
