"""The frozen Config behind the strategy's attributes."""

import dataclasses

import pytest
from torch.distributed.fsdp import CPUOffload

from lightning_fsdp_ext import FSDPExtStrategy, MixedPrecisionPolicy


def test_assigning_an_attribute_makes_another_checked_config():
    strategy = FSDPExtStrategy(sharding_strategy="no_shard")
    first = strategy._config
    strategy.state_dict_type = "Sharded"
    assert (first.state_dict_type, strategy.state_dict_type) == ("full", "sharded")
    assert strategy.cpu_offload == CPUOffload(False)
    with pytest.raises(ValueError, match="cast_all applies to shards"):
        strategy.mixed_precision = MixedPrecisionPolicy(cast_all=True)
    with pytest.raises(dataclasses.FrozenInstanceError):
        first.gather_budget = 1
