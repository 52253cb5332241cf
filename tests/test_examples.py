"""The example and its configs, as a user runs them."""

import csv
import math
import os
import subprocess
import sys
from pathlib import Path

import pytest
import yaml

from examples import train
from examples.data import TextData, load_text

ROOT = Path(__file__).parents[1]
DEMO = ["fit", "--config", str(ROOT / "configs" / "demo.yaml")]
CONFIGS = sorted((ROOT / "configs").glob("*.yaml"))
SMALL = ["--model.width=32", "--model.layers=2", "--model.context=32", "--model.learning_rate=0.01"]
SHORT = ["--data.batch_size=4", "--trainer.max_steps=12", "--trainer.val_check_interval=12"]
LINE = "Grüße, мир! 你好。\n"

pytestmark = pytest.mark.filterwarnings("ignore:.*does not have many workers")


def exit_in_process(monkeypatch, *args):
    """Runs a command line that must end before training, and returns what it exits with."""
    monkeypatch.setattr(sys, "argv", ["train.py", *args])
    monkeypatch.setattr(train.LanguageModelCLI, "instantiate_classes", lambda self: pytest.fail("it went on to train"))
    with pytest.raises(SystemExit) as stop:
        train.main()
    return stop.value.code


@pytest.mark.parametrize("config", CONFIGS, ids=lambda path: path.stem)
def test_config_trains_on_two_ranks_and_prints_a_sample(config, tmp_path):
    (tmp_path / "my text.txt").write_text(LINE * 200, encoding="utf-8-sig", newline="\r\n")
    earlier = tmp_path / "runs" / "demo" / "version_0"
    earlier.mkdir(parents=True)
    (earlier / "config.yaml").touch()
    loopback = "lo0" if sys.platform == "darwin" else "lo"
    args = [*DEMO, "--config", str(config), *SMALL, *SHORT, "--data.path", "my text.txt"]
    result = subprocess.run(
        [sys.executable, "-m", "examples.train", *args],
        cwd=tmp_path,
        env={**os.environ, "PYTHONPATH": str(ROOT), "PYTHONUTF8": "1", "GLOO_SOCKET_IFNAME": loopback},
        capture_output=True,
        encoding="utf-8",
        timeout=180,
    )
    assert result.returncode == 0, result.stderr
    assert "Starting with 2 processes" in result.stderr

    rows = list(csv.DictReader((earlier.with_name("version_1") / "metrics.csv").read_text().splitlines()))
    losses = [float(row["loss"]) for row in rows if row["loss"]]
    (perplexity,) = [float(row["perplexity"]) for row in rows if row["perplexity"]]
    assert len(losses) == 12
    assert losses[-1] < losses[0] - 1
    assert 1 < perplexity < 100

    last = [row for row in rows if row["grad_norm/total"]][-1]
    parts = [float(value) for key, value in last.items() if key.startswith("grad_norm/network.")]
    assert 0 < float(last["grad_norm/total"]) == pytest.approx(math.hypot(*parts))
    assert (earlier.with_name("version_1") / "gradient_flow.png").exists() == (config.stem == "gradients")

    _, sample = result.stdout.split("loaded into a plain module:\n\n")
    assert sample.startswith("Grüße, мир!")
    assert len(sample) > 100


@pytest.mark.parametrize("config", CONFIGS, ids=lambda path: path.stem)
def test_printed_config_loads_again(config, tmp_path, monkeypatch, capsys):
    assert exit_in_process(monkeypatch, *DEMO, "--config", str(config), "--print_config") == 0
    printed = capsys.readouterr().out
    (tmp_path / "printed.yaml").write_text(printed)
    assert exit_in_process(monkeypatch, "fit", "--config", str(tmp_path / "printed.yaml"), "--print_config") == 0
    assert capsys.readouterr().out == printed
    assert "fsdp_ext" in str(yaml.safe_load(printed)["trainer"]["strategy"])


@pytest.mark.parametrize(
    ("create", "reason"),
    [
        (lambda path: None, "No such file"),
        (Path.mkdir, "Is a directory"),
        (Path.touch, "is empty"),
        (lambda path: path.write_text("\n" * 1000, encoding="utf-8-sig"), "is empty"),
        (lambda path: path.write_text("x" * 640), "too short: it has 640 bytes, and a context of 64 needs 641"),
        (lambda path: path.write_text(LINE * 200, encoding="utf-16"), "not UTF-8"),
    ],
    ids=["missing", "directory", "empty", "blank", "short", "utf-16"],
)
def test_bad_text_is_a_one_line_error(create, reason, tmp_path, monkeypatch):
    path = tmp_path / "my text.txt"
    create(path)
    # Python prints a string given to sys.exit, with no traceback, and exits with status 1.
    (line,) = exit_in_process(monkeypatch, *DEMO, "--data.path", str(path)).splitlines()
    assert str(path) in line
    assert reason in line


def test_text_loses_its_bom_and_carriage_returns(tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path))
    (tmp_path / "my text.txt").write_text(LINE * 200, encoding="utf-8-sig", newline="\r\n")
    assert load_text("~/my text.txt", context=64) == (LINE * 200).encode()


def test_shortest_text_fills_both_splits_with_next_byte_targets(tmp_path):
    (tmp_path / "text").write_bytes(bytes(range(40, 81)))
    data = TextData(str(tmp_path / "text"), context=4)
    ((tokens, targets),) = data.train_dataloader()
    ((held_out, _),) = data.val_dataloader()
    assert (targets == tokens + 1).all()
    assert sorted(tokens.flatten().tolist()) == list(range(40, 76))
    assert held_out.tolist() == [[76, 77, 78, 79]]


def test_default_text_needs_no_file():
    assert len(load_text(None, context=64)) > 100_000
