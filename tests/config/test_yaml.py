"""YAML as people write it gives the clean form's strategy, or a message that names the key and the cause."""

import pytest
import torch

from examples import train
from examples.data import TextData
from examples.model import LanguageModel
from lightning_fsdp_ext.config.dtypes import PrecisionMode
from tests.support.commands import configs, exit_of, run_here

BLOCKS = tuple(f"network.blocks.{index}" for index in range(4))
HEAD = """\
trainer:  # Größe
  accelerator: cpu
  devices: 2
  precision: bf16-mixed
  strategy:
    class_path: lightning_fsdp_ext.FSDPExtStrategy
    init_args:
"""


class Untrained(train.LanguageModelCLI):
    def fit(self, **kwargs):
        pass

    def after_fit(self):
        pass


def write(folder, *lines, **how):
    path = folder / "mój config.yaml"
    path.write_text(HEAD + "".join(f"      {line}\n" for line in lines), **{"encoding": "utf-8", **how})
    return f"--config={path}"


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
    actual = understood(write(tmp_path, *case))
    assert [(key, actual[key]) for key, _ in case.values()] == list(case.values())


def test_a_file_from_windows(tmp_path):
    lines = "auto_wrap_policy: Block", "gather_budget: 4 GB"
    clean = understood(write(tmp_path, *lines))
    assert understood(write(tmp_path, *lines, encoding="utf-8-sig", newline="\r\n")) == clean


@pytest.mark.parametrize("encoding", ["utf-16", "cp1252"])
def test_another_encoding_is_named_as_the_cause(encoding, tmp_path):
    config = write(tmp_path, "accumulation: local", encoding=encoding)
    assert "--config file is not UTF-8" in exit_of(train.main, "fit", config)


@pytest.mark.parametrize(
    ("line", "start"),
    [
        ("sharding_strategy: zero3", "sharding_strategy='zero3' is not allowed. Choose from 'FULL_SHARD'"),
        ("gather_budget: 1,5 GB", "gather_budget='1,5 GB' is not allowed. Give a number of bytes"),
        ("gather_budget: 1e999 GB", "gather_budget='1e999 GB' is not allowed"),
        ("mixed_precision: {param_dtype: bf61}", "param_dtype='bf61' is not allowed. Choose from bf16"),
    ],
)
def test_a_wrong_value_is_one_line(line, start, tmp_path):
    (message,) = exit_of(train.main, "fit", write(tmp_path, line)).splitlines()
    assert message.startswith(f"error: {start}")


@pytest.mark.parametrize(
    ("line", "words"),
    [("sharding_stratgy: no_shard", ["sharding_stratgy"]), ("timeout: 600", ['key "timeout"', "h:m:s"])],
)
def test_the_parser_names_a_wrong_key_or_type(line, words, tmp_path, capsys):
    assert exit_of(train.main, "fit", write(tmp_path, line)) == 2
    message = capsys.readouterr().err.partition("error:")[2]
    assert all(word in message for word in words)


def test_stacked_files_keep_each_others_options():
    actual = understood(*configs("demo", "low_precision_grads", "least_memory", "nodes"))
    expected = {"keep_low_precision_grads": True, "checkpointed": BLOCKS, "offload": True, "sharding": "HYBRID_SHARD"}
    assert {key: actual[key] for key in expected} == expected
