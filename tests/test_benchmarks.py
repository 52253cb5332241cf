"""The benchmark runs and its checks bite. Nothing here asserts how fast anything is."""

import os
import signal
import subprocess
import sys
from collections import Counter
from dataclasses import replace
from pathlib import Path

import pytest
import torch
from matplotlib.image import imread
from torch._dynamo.testing import CompileCounter

from benchmarks import moved, plot, report, scale
from benchmarks.__main__ import main
from benchmarks.contenders import CONTENDERS
from benchmarks.launch import Machine
from benchmarks.losses import LossMismatch, check_losses
from benchmarks.measure import Run, fit
from benchmarks.workloads import WORKLOADS, Task
from tests.support.harness import TIMEOUT, distributed

CPU = torch.device("cpu")


def benchmark(*args):
    command = [sys.executable, "-m", "benchmarks", "--accelerator=cpu", *args]
    root = Path(__file__).parents[1]
    with subprocess.Popen(command, cwd=root, stdout=subprocess.PIPE, text=True, start_new_session=True) as process:
        try:
            output, _ = process.communicate(timeout=TIMEOUT)
        except subprocess.TimeoutExpired:
            os.killpg(process.pid, signal.SIGKILL)  # its ranks too
            raise
    assert process.returncode == 0
    return output


def coloured(path):
    """The blue pixels, which only fsdp_ext's data have."""
    picture = imread(path)
    return (picture[..., 2] - picture[..., 0] > 0.3).sum()


def tiny(name, **changes):
    sizes = {"width": 32, "layers": 2, "vocabulary": 32, "context": 8, "compile_backend": "eager"}
    return replace(WORKLOADS[name], **{**sizes, **changes})


def table_rows(markdown):
    rows = [line.strip("| ").split(" | ") for line in markdown.splitlines() if line.startswith("|")]
    return {label: cells for label, *cells in rows[2:]}


def run(contender, losses, rank=0):
    return Run(contender, rank, losses, step_seconds=[1.0], host_seconds=[1.0])


@pytest.mark.skipif(sys.platform != "linux", reason="resident memory is read from /proc")
def test_the_command_times_weighs_and_draws(tmp_path):
    names = ["ours-budget-0", "ours-budget"]
    output = benchmark(
        *("--workloads", "budget", "scale", "--contenders", *names, f"--plot={tmp_path / 'new'}", "--memory-steps=2"),
        *("--width=256", "--layers=4", "--context=4", "--rounds=2", "--steps=1", "--warmup=1"),
    )
    hardware, budget, scaled = output.split("### ")
    assert "2 x CPU" in hardware
    timed, weighed = budget.split("Fresh processes")
    for table in timed.split("\n\n| contender")[1:]:  # of the steps' times, and of the host's
        assert list(table_rows(f"| contender{table}")) == [CONTENDERS[name].label for name in names]
    assert timed.count("| contender") == 2
    limit, none, _ = (float(cells[0]) for cells in table_rows(weighed).values())
    # The upper bound is loose, but the interpreter and torch alone would break it.
    assert limit <= none < limit + 150
    assert budget.count(f"Losses equal at every step: {', '.join(names)}.") == 2
    assert all(f"| 4 | {ranks} |" in scaled for ranks in scale.RANKS)
    assert coloured(tmp_path / "new" / "budget.png")


@pytest.mark.parametrize("name", ["deep", "big"])
def test_a_bar_follows_its_figure(name, tmp_path):
    areas = []
    for value in (1, 2):
        runs = [Run("ddp", 0, [], [4.0], 4 * 2**20), Run("ours", 0, [], [value], value * 2**20)]
        plot.draw(tmp_path, tiny(name), Machine("cpu", 2), *((runs, []) if name == "deep" else ([], runs)))
        areas.append(coloured(tmp_path / f"{name}.png"))
    assert areas[1] == pytest.approx(2 * areas[0], rel=0.1) and areas[0]


@distributed(2, ["direct"])
@pytest.mark.parametrize("name", [name for name in WORKLOADS if name != "wide"])  # wide is deep in another size
@pytest.mark.filterwarnings("ignore:CUDA is not available|.* has both parameters with requires_grad")
def test_a_workloads_contenders_all_reach_the_same_numbers(name):
    workload = tiny(name)
    runs = [fit(CPU, workload, contender, steps=2, warmup=1) for contender in workload.contenders]
    assert all(len(run.step_seconds) == 2 for run in runs)
    compared = max(check_losses(runs, workload.precision), key=len)
    assert set(workload.contenders) - set(compared) <= {"floor", "ours-bf16", "ours-bf16-grads"}


@distributed(2, ["direct"])
def test_only_the_like_for_like_contender_calls_the_backends_collectives():
    def collectives(name):
        with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU], acc_events=True) as profile:
            fit(CPU, tiny("deep"), name, steps=1, warmup=0)
        return Counter(event.name for event in profile.events())

    gather, reduce = "c10d::_allgather_base_", "c10d::_reduce_scatter_base_"
    ours = collectives("ours-like-for-like")
    assert ours[gather] > 0
    assert ours[reduce] == collectives("fsdp2")[reduce] == tiny("deep").layers + 1
    afterwards = collectives("ours-blocks")
    assert afterwards[gather] == afterwards[reduce] == 0


@distributed(2, ["direct"])
def test_every_compiled_contender_compiles_the_same_one_graph():
    operations = set()
    for name in (name for name, contender in CONTENDERS.items() if contender.compiled):
        torch._dynamo.reset()
        counter = CompileCounter()
        fit(CPU, tiny("compile", compile_backend=counter), name, steps=1, warmup=1)
        assert counter.frame_count == 1, name
        operations.add(counter.op_count)
    assert len(operations) == 1


@distributed(2, ["direct"])
def test_the_bytes_of_experts_give_way_to_those_of_tokens():
    workload = tiny("experts")
    without, parallel = moved.count(CPU, workload, ["ours", "ours-experts"])
    experts = sum(p.nbytes for name, p in workload.network().named_parameters() if ".experts." in name)
    assert without.gradients - parallel.gradients == experts // 2
    assert without.tokens == 0 < parallel.tokens < without.weights - parallel.weights
    assert len(table_rows(moved.table([without, parallel]))) == 2


def test_lora_trains_only_the_adapters():
    task = Task(tiny("lora"))
    task.training_step(task.workload.batches(1, 0)[0]).backward()
    trained = [name for name, parameter in task.named_parameters() if parameter.grad is not None]
    assert len(trained) == len(task.updated_parameters()) == 8
    assert all(".adapter." in name for name in trained)


def test_what_cannot_run_is_said_and_not_launched(monkeypatch, capsys):
    monkeypatch.delattr(Machine, "run")
    arguments = ["--workloads", "billion", "lora", "--contenders=fsdp1-flat", "--accelerator=cpu"]
    monkeypatch.setattr(sys, "argv", ["benchmarks", *arguments])
    main()
    output = capsys.readouterr().out
    assert output.count("billion") == 1 and "billion: skipped, since it needs a GPU." in output
    assert "FSDP1, use_orig_params=False cannot run this" in output
    assert 1e9 < WORKLOADS["billion"].parameter_count() < 1.1e9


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
