"""YAML as people write it gives the clean form's settings."""

import pytest
import torch

from examples import train
from examples.data import TextData
from examples.model import LanguageModel
from lightning_fsdp_ext.config.dtypes import PrecisionMode
from tests.support.commands import configs, run_here, write_yaml

BLOCKS = tuple(f"network.blocks.{index}" for index in range(4))


class Untrained(train.LanguageModelCLI):
    def fit(self, **kwargs):
        pass

    def after_fit(self):
        pass


def understood(*args):
    made = []
    run_here(lambda: made.append(Untrained(LanguageModel, TextData)), "fit", *args)
    strategy, model = made[0].trainer.strategy, made[0].model
    settings = strategy._config.settings(model, PrecisionMode("bf16-mixed", True, False), 1, None)
    return {
        **vars(settings),
        **vars(strategy.mixed_precision),
        "units": settings.units or "auto",
        "sharding": strategy.sharding_strategy.name,
        "format": strategy.state_dict_type,
    }


# Each case holds several keys, since building a parser is what takes the time.
@pytest.mark.parametrize(
    "case",
    [
        {
            "sharding_strategy: Shard_Grad_Op": ("sharding", "SHARD_GRAD_OP"),
            "backward_prefetch: backward_post": ("backward_prefetch", "post"),
            "accumulation: LOCAL": ("accumulate_locally", True),
            "state_dict_type: Sharded": ("format", "sharded"),
            "mixed_precision: {reduce_dtype: bf16}": ("reduce_dtype", torch.bfloat16),
            "gather_budget: 4GiB": ("gather_budget", 4 * 2**30),
            "auto_wrap_policy: Block": ("units", BLOCKS),
            "activation_checkpointing_policy: AUTO": ("checkpointed", BLOCKS),
            "ignored_modules: network.head": ("ignored", ("network.head",)),
        },
        {
            "backward_prefetch: None": ("backward_prefetch", None),
            "mixed_precision: {reduce_dtype: BFloat16}": ("reduce_dtype", torch.bfloat16),
            "gather_budget: 4 GB": ("gather_budget", 4 * 10**9),
            "auto_wrap_policy: examples.gpt.Block": ("units", BLOCKS),
            "activation_checkpointing_policy: [auto]": ("checkpointed", BLOCKS),
            "ignored_modules: [torch.nn.Embedding]": ("ignored", ("network.tokens", "network.positions")),
        },
        {
            "mixed_precision: {reduce_dtype: torch.bfloat16}": ("reduce_dtype", torch.bfloat16),
            "gather_budget: 4_000_000": ("gather_budget", 4 * 10**6),
            "auto_wrap_policy: [examples.gpt.Block, network.head]": ("units", (*BLOCKS, "network.head")),
            "activation_checkpointing_policy: [Block]": ("checkpointed", BLOCKS),
        },
        {"gather_budget: Auto": ("gather_budget", "auto")},
        {
            "mixed_precision: {reduce_dtype: None}": ("reduce_dtype", None),
            "gather_budget: .5 gb": ("gather_budget", 5 * 10**8),
            "auto_wrap_policy: [Auto]": ("units", "auto"),
            "activation_checkpointing_policy: None": ("checkpointed", ()),
        },
    ],
)
def test_spellings(case, tmp_path):
    actual = understood(write_yaml(tmp_path, *case))
    assert [(key, actual[key]) for key, _ in case.values()] == list(case.values())


def test_a_file_from_windows(tmp_path):
    lines = "auto_wrap_policy: Block", "gather_budget: 4 GB"
    clean = understood(write_yaml(tmp_path, *lines))
    assert understood(write_yaml(tmp_path, *lines, encoding="utf-8-sig", newline="\r\n")) == clean


def test_stacked_files_keep_each_others_options():
    actual = understood(*configs("demo", "low_precision_grads", "least_memory", "nodes"))
    expected = {"keep_low_precision_grads": True, "checkpointed": BLOCKS, "offload": True, "sharding": "HYBRID_SHARD"}
    assert {key: actual[key] for key in expected} == expected
