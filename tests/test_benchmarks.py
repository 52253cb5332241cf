"""The benchmark runs and its checks bite. Nothing here asserts how fast anything is."""

import subprocess
import sys
from pathlib import Path

import pytest

from benchmarks import report
from benchmarks.__main__ import main
from benchmarks.contenders import CONTENDERS
from benchmarks.launch import Machine
from benchmarks.losses import LossMismatch, check_losses
from benchmarks.measure import Run

TIMED = [name for name, contender in CONTENDERS.items() if contender.only != "memory"]


def benchmark(*args):
    result = subprocess.run(
        [sys.executable, "-m", "benchmarks", "--accelerator=cpu", *args],
        cwd=Path(__file__).parents[1],
        capture_output=True,
        text=True,
        timeout=180,
    )
    assert result.returncode == 0, result.stderr
    return result.stdout


def table_rows(markdown):
    rows = [line.strip("| ").split(" | ") for line in markdown.splitlines() if line.startswith("|")]
    return {label: cells for label, *cells in rows[2:]}


def run(contender, losses, rank=0):
    return Run(contender, rank, losses, step_seconds=[1.0])


def test_timed_contenders_all_run_to_the_same_losses():
    output = benchmark("--workloads=deep", "--width=32", "--layers=2", "--rounds=2", "--steps=2", "--warmup=1")
    rows = table_rows(output)
    assert list(rows) == [CONTENDERS[name].label for name in TIMED]
    assert rows["floor"][1] == "1.00"
    assert f"Losses equal at every step: {', '.join(name for name in TIMED if name != 'floor')}." in output
    assert "2 x CPU" in output


@pytest.mark.skipif(sys.platform != "linux", reason="resident memory is read from /proc")
def test_memory_run_sees_the_model_state():
    output = benchmark("--workloads=big", "--contenders=ours", "--width=256", "--layers=4", "--memory-steps=2")
    limit, ours = (float(cells[0]) for cells in table_rows(output).values())
    # The upper bound is loose, but the interpreter and torch alone would break it.
    assert limit <= ours < limit + 150


def test_differing_losses_stop_the_benchmark_before_its_table(monkeypatch, capsys):
    runs = [run("ddp", [6.0, 5.0]), run("ours", [6.0, 5.0]), run("ddp", [7.0, 4.0], 1), run("ours", [7.0, 4.001], 1)]
    monkeypatch.setattr(Machine, "run", lambda self, job: runs)
    monkeypatch.setattr(sys, "argv", ["benchmarks", "--workloads=deep", "--accelerator=cpu"])
    with pytest.raises(SystemExit, match=r"deep: losses differ at step 1 on rank 1: ours has 4\.001"):
        main()
    assert not table_rows(capsys.readouterr().out)


def test_losses_are_compared_only_among_contenders_with_the_same_numerics():
    losses = {"floor": 1.0, "ddp": 2.0, "ours": 2.0, "ours-bf16": 3.0, "ours-bf16-grads": 4.0}
    groups = check_losses([run(name, [loss]) for name, loss in losses.items()])
    assert groups == [["floor"], ["ddp", "ours"], ["ours-bf16"], ["ours-bf16-grads"]]
    with pytest.raises(LossMismatch, match="not finite"):
        check_losses([run("ours-bf16", [float("nan")])])


def test_step_time_is_the_median_on_the_slowest_rank():
    seconds = [("floor", 0, [0.01]), ("ddp", 0, [0.01]), ("ddp", 1, [0.02, 0.02, 9.0]), ("ddp", 1, [0.03, 0.04])]
    table = report.time_table([Run(name, rank, [], steps) for name, rank, steps in seconds])
    assert table_rows(table)["DDP"] == ["30.0", "3.00", "20.0 to 35.0"]
