"""A mistake in YAML gives a message that names the key and the cause."""

import pytest

from examples import train
from tests.support.commands import exit_of, write_yaml


@pytest.mark.parametrize("encoding", ["utf-16", "cp1252"])
def test_another_encoding_is_named_as_the_cause(encoding, tmp_path):
    config = write_yaml(tmp_path, "accumulation: local", encoding=encoding)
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
    (message,) = exit_of(train.main, "fit", write_yaml(tmp_path, line)).splitlines()
    assert message.startswith(f"error: {start}")


@pytest.mark.parametrize(
    ("line", "words"),
    [("sharding_stratgy: no_shard", ["sharding_stratgy"]), ("timeout: 600", ['key "timeout"', "h:m:s"])],
)
def test_the_parser_names_a_wrong_key_or_type(line, words, tmp_path, capsys):
    assert exit_of(train.main, "fit", write_yaml(tmp_path, line)) == 2
    message = capsys.readouterr().err.partition("error:")[2]
    assert all(word in message for word in words)
