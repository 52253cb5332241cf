"""The example and its configs, as a user runs them."""

import math
import re
import subprocess
import sys
from pathlib import Path

import pytest
import torch.distributed as dist

from examples import train
from examples.data import TextData, load_text
from tests.support.commands import (
    ENVIRONMENT,
    LINE,
    ROOT,
    assert_printed_config_loads_again,
    configs,
    exit_of,
    metrics,
    run_here,
)
from tests.support.harness import TIMEOUT, distributed

FINE_TUNING = ("finetune", "lora", "qlora")  # tests/test_finetune.py runs these
CONFIGS = sorted(path.stem for path in (ROOT / "configs").glob("*.yaml") if path.stem not in FINE_TUNING)
SMALL = ["--model.width=32", "--model.layers=2", "--model.context=32", "--model.learning_rate=0.01"]
SHORT = ["--data.batch_size=4", "--trainer.max_steps=12", "--trainer.val_check_interval=12"]


DEMO = ["fit", *configs("demo")]


def run_command(module, *args, cwd, **variables):
    env = {**ENVIRONMENT, **variables}
    command = [sys.executable, "-m", module, *args]
    return subprocess.run(command, cwd=cwd, env=env, capture_output=True, encoding="utf-8", timeout=TIMEOUT)


def assert_learnt(run, printed):
    logged = metrics(run)
    (perplexity,) = logged["perplexity"]
    assert len(logged["loss"]) == 12
    assert logged["loss"][-1] < logged["loss"][0] - 1
    assert 1 < perplexity < 100

    parts = [values[-1] for key, values in logged.items() if key.startswith("grad_norm/network.")]
    assert 0 < logged["grad_norm/total"][-1] == pytest.approx(math.hypot(*parts))

    _, sample = printed.split("loaded into a plain module:\n\n")
    assert sample.startswith("Grüße, мир!")
    assert len(sample) > 100


def test_the_demo_trains_on_two_ranks_and_prints_a_sample_under_an_ascii_locale(tmp_path):
    (tmp_path / "mój text.txt").write_text(LINE * 200, encoding="utf-8-sig", newline="\r\n")
    earlier = tmp_path / "мои runs" / "demo" / "version_0"
    earlier.mkdir(parents=True)
    (earlier / "config.yaml").touch()
    (tmp_path / "own.yaml").write_text("data:  # Größe\n  path: ~/mój text.txt\n", encoding="utf-8")
    paths = ["--config=own.yaml", "--trainer.logger.save_dir=мои runs"]
    variables = {"HOME": str(tmp_path), "LC_ALL": "C", "PYTHONUTF8": "0", "PYTHONCOERCECLOCALE": "0"}
    result = run_command("examples.train", *DEMO, *SMALL, *SHORT, *paths, cwd=tmp_path, **variables)
    assert result.returncode == 0, result.stderr
    assert "Starting with 2 processes" in result.stderr
    assert_learnt(earlier.with_name("version_1"), result.stdout)


def train_with(names, folder):
    """Returns the run's folder and what this rank printed."""
    text = folder / f"text {dist.get_rank()}.txt"
    text.write_text(LINE * 200, encoding="utf-8")
    paths = [f"--data.path={text}", f"--trainer.logger.save_dir={folder}", f"--trainer.logger.version={names[-1]}"]
    return folder / "demo" / names[-1], run_here(train.main, *DEMO, *configs(*names), *SMALL, *SHORT, *paths)


@distributed(ranks=2, transports=["direct"])
@pytest.mark.parametrize("names", [*([name] for name in CONFIGS if name != "demo"), CONFIGS], ids="+".join)
def test_config_trains_and_prints_a_sample(names, tmp_path):
    run, printed = train_with(names, tmp_path)
    if dist.get_rank() == 0:
        assert_learnt(run, printed)
        assert (run / "gradient_flow.png").exists() == ("gradients" in names)
        assert (run / "final.ckpt").is_dir() == ("least_memory" in names)


@distributed(ranks=2)
def test_least_memory_changes_no_number(tmp_path):
    runs = [train_with([name], tmp_path)[0] for name in ("demo", "least_memory")]
    if dist.get_rank() == 0:
        assert metrics(runs[1])["loss"] == pytest.approx(metrics(runs[0])["loss"], rel=1e-5)


@pytest.mark.parametrize("name", CONFIGS)
def test_printed_config_loads_again(name, tmp_path):
    assert_printed_config_loads_again(train.main, configs("demo", name), tmp_path)


@pytest.mark.parametrize(
    ("create", "reason"),
    [
        (lambda path: None, "No such file"),
        (Path.mkdir, "Is a directory"),
        (Path.touch, "is empty"),
        (lambda path: path.write_text("\n" * 1000, encoding="utf-8-sig"), "is empty"),
        (lambda path: path.write_text("x" * 640), "too short: it has 640 bytes, and a context of 64 needs 641"),
        (lambda path: path.write_text(LINE * 200, encoding="utf-16"), "not UTF-8"),
        (lambda path: path.write_text("plain " * 200, encoding="utf-16-le"), "not UTF-8"),
        (lambda path: path.write_text("Grüße " * 200, encoding="cp1252"), "not UTF-8"),
    ],
    ids=["missing", "directory", "empty", "blank", "short", "utf-16", "utf-16 without a BOM", "cp1252"],
)
def test_bad_text_is_a_one_line_error(create, reason, tmp_path):
    path = tmp_path / "my text.txt"
    create(path)
    # Python prints a string given to sys.exit, with no traceback, and exits with status 1.
    (line,) = exit_of(train.main, *DEMO, "--data.path", str(path)).splitlines()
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


def test_the_slurm_job_gives_each_task_cpus_and_ends_with_a_dead_one(tmp_path):
    script = ROOT / "examples/slurm.sh"
    (cpus,) = re.findall(r"^#SBATCH --cpus-per-task=(\d+)$", script.read_text(), re.MULTILINE)
    (tmp_path / "srun").write_text('#!/bin/sh\nprintf "%s\\n" "$@"\n')
    (tmp_path / "srun").chmod(0o755)
    variables = {"PATH": f"{tmp_path}:{ENVIRONMENT['PATH']}", "SLURM_CPUS_PER_TASK": cpus}
    arguments = subprocess.check_output(["bash", script], env=variables, text=True, timeout=20).splitlines()
    assert arguments[:3] == ["--kill-on-bad-exit=1", f"--cpus-per-task={cpus}", ".venv/bin/python"]
