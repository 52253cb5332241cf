"""The `plan` command against real runs, and the same breakdown in a real OutOfMemoryError."""

import contextlib
import gc
import io
import json
import os
import re
import runpy
import sys
import warnings
from pathlib import Path

import pytest
import torch
import torch.distributed as dist

from tests.support import fabric as fabrics
from tests.support import gpu, harness
from tests.support.commands import run_package
from tests.support.harness import on_gpus
from tests.support.parity import Block, Net, Task, batch, build, loader, ours, trainer

SCRIPT = str(Path(__file__).parent / "fixtures" / "train.py")
CLI = str(Path(__file__).parent / "fixtures" / "cli.py")
PARTS = "weights", "gradients", "optimizer state", "gathered units", "activations", "the rest"
CASES = {
    "activations": {"precision": "bf16-mixed", "accumulate_grad_batches": 2},
    "model state": {"under": "fabric", "width": 128, "length": 4},
    "validation": {"length": 8, "val_length": 384, "options": {"cpu_offload": True}},
}


def run_commands(folder, commands, environment, pipe):
    os.chdir(folder)
    os.environ.update(environment)
    torch.set_num_threads(1)
    answers = []
    for command in commands:
        with contextlib.redirect_stdout(io.StringIO()) as printed:
            try:
                run_package("plan", *command)
            except SystemExit as stop:
                print(stop.code)
        answers.append(printed.getvalue())
    pipe.send(answers)


def plans(folder, *commands, backend="gloo"):
    """What each command prints or exits with, in a process that has GPUs for "nccl", and none for "gloo"."""
    context = harness.processes_for(backend)
    ours, theirs = context.Pipe()
    environment = {"CUDA_VISIBLE_DEVICES": ""} if backend == "gloo" else {}
    process = context.Process(target=run_commands, args=(folder, commands, environment, theirs))
    process.start()
    theirs.close()
    try:
        assert ours.poll(harness.TIMEOUT), "the command hangs"
        return ours.recv()
    finally:
        process.kill()
        process.join()


def real_peak(choices):
    gc.collect()
    dist.barrier()  # It frees the shards of earlier models.
    before = torch.cuda.memory_allocated()
    torch.cuda.reset_peak_memory_stats()
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        runpy.run_path(SCRIPT)["main"](**choices)
    return torch.cuda.max_memory_allocated() - before


@pytest.fixture(scope="module")
def answers(tmp_path_factory):
    """For each case, the plan on a GPU and that on a CPU."""
    folder = tmp_path_factory.mktemp("plans")
    commands = [("--ranks", 2, "--json", SCRIPT, json.dumps(choices)) for choices in CASES.values()]
    found = [map(json.loads, plans(folder, *commands, backend=backend)) for backend in ("nccl", "gloo")]
    assert os.listdir(folder) == [], "a plan has written files"
    return dict(zip(CASES, zip(*found, strict=True), strict=True))


@gpu.simulated_only
@on_gpus()
@pytest.mark.parametrize("case", CASES)
def test_the_peak_is_that_of_a_real_run(case, answers):
    on_gpu, on_cpu = answers[case]
    peak = real_peak(CASES[case])
    if dist.get_rank() == 0:
        assert (on_gpu["device"], on_cpu["device"]) == ("cuda", "cpu")
        assert on_gpu["peak_bytes"] == pytest.approx(peak, rel=0.05)
        assert on_cpu["peak_bytes"] == pytest.approx(peak, rel=0.1)
        assert "No GPU was used" in on_cpu["notes"][-1]


@gpu.simulated_only
def test_the_parts_follow_from_the_models_size(answers):
    whole = 4 * sum(param.numel() for param in runpy.run_path(SCRIPT)["network"](128).parameters())
    for answer in answers["model state"]:
        parts = answer["breakdown"]
        assert sum(parts.values()) == answer["peak_bytes"]
        assert parts["weights"] == pytest.approx(whole / 2, rel=0.01)
        assert parts["optimizer_state"] == pytest.approx(whole, rel=0.01)
        assert parts["activations"] < 0.15 * whole  # A batch has 8 tokens.
        assert answer["host_bytes"]["save"] == pytest.approx(3 * whole, rel=0.01)
        assert answer["traffic_bytes"]["reduced"] == pytest.approx(whole, rel=0.01)
        assert whole < answer["traffic_bytes"]["gathered"] < 2.01 * whole
    for answer in answers["activations"]:
        assert max(answer["breakdown"], key=answer["breakdown"].get) == "activations"


@gpu.simulated_only
def test_it_finds_the_options_that_fit(tmp_path):
    choices = json.dumps({"devices": 8, "num_nodes": 8, "gradient_clip_val": 1.0})
    (text,) = plans(tmp_path, ("--ranks", 64, "--memory", "3MiB", SCRIPT, choices), backend="nccl")
    assert all(part in text for part in PARTS) and "The script has started" not in text
    verdict, fitting, others = re.split("It fits with.*|These are not enough:", text)
    assert "Rank 0 of 64, with 8 on each node" in verdict and "does not fit in 3.0 MiB" in verdict
    (peak,) = re.fullmatch(r"\s*activation_checkpointing_policy='as_needed': peak ([\d.]+) MiB\s*", fitting).groups()
    assert 2.3 < float(peak) <= 3
    assert "cpu_offload=True: peak" in others
    assert "step_in_backward" not in text  # The script clips by norm, which that option refuses.


def test_without_a_gpu_it_plans_recomputes_for_the_given_memory(tmp_path):
    choices = json.dumps({"options": {"activation_checkpointing_policy": "as_needed"}})
    (answer,) = map(json.loads, plans(tmp_path, ("--ranks", 64, "--memory", "3MiB", "--json", SCRIPT, choices)))
    assert answer["fits"] and 2.3 * 2**20 < answer["peak_bytes"] <= 3 * 2**20


@gpu.simulated_only
def test_a_lightning_cli_writes_nothing_and_a_small_gpu_says_so(tmp_path):
    command = "--ranks", 3, "--json", "--memory", "1GiB", CLI, "fit", "--trainer.sync_batchnorm=true"
    small = *command, "--model.limit=20000"
    answers = plans(tmp_path, command, small, (*small, "--model.skips=true"), backend="nccl")
    fitting, too_small, skipping = map(json.loads, answers)
    assert os.listdir(tmp_path) == []
    assert (fitting["fits"], fitting["steps"], fitting["options"]) == (True, 4, [])
    assert "BatchSizeFinder has not run" in fitting["notes"][0]
    assert (too_small["fits"], too_small["ran_out_of_memory"]) == (None, True)
    assert (skipping["fits"], skipping["ran_out_of_memory"]) == (None, True)
    assert "has caught an OutOfMemoryError" in skipping["notes"][1]
    assert too_small["peak_bytes"] <= 20000 < fitting["peak_bytes"]


def test_a_script_that_cannot_run_gets_a_clear_error(tmp_path):
    scripts = {
        "import lightning as L; L.Trainer(strategy='ddp')": "uses DDPStrategy. Give it strategy='fsdp_ext'",
        "import lightning as L; L.Fabric(strategy='fsdp')": "uses strategy='fsdp'. Give it strategy='fsdp_ext'",
        "import torch; torch.multiprocessing.spawn(print)": "starts its own ranks",
        "print('nothing')": "without running a batch",
        "1 / 0": "failed with ZeroDivisionError",
        "import sys; sys.exit('no data')": "exited with 'no data'",
        "import os; os._exit(3)": "ended with status 3",
    }
    for index, code in enumerate(scripts):
        (tmp_path / f"{index}.py").write_text(code)
    errors = plans(tmp_path, *(("--ranks", 4, f"{index}.py") for index in range(len(scripts))))
    for error, expected in zip(errors, scripts.values(), strict=True):
        assert error.startswith("error: ") and expected in error


@pytest.mark.parametrize(
    ("arguments", "expected"),
    [
        *((["--ranks", count, SCRIPT], "--ranks: .* Give a whole number") for count in ("0", "-2", "2.5", "9" * 12)),
        *(
            (["--ranks=2", "--memory", size, SCRIPT], "--memory: .* Give a positive size")
            for size in ("0", "auto", "x")
        ),
        (["--ranks=2", "missing.py"], "there is no file 'missing.py'"),
        ([SCRIPT], "required: --ranks$"),
    ],
)
def test_bad_arguments(arguments, expected, capsys):
    with pytest.raises(SystemExit, match="2"):
        run_package("plan", *arguments)
    assert re.search(expected, capsys.readouterr().err)


class Hungry(Net):
    """Its third forward saves 4 MiB, and then asks for more than the GPU has, in forward or in backward."""

    def __init__(self, where):
        super().__init__()
        self.where = where
        self.calls = 0

    def forward(self, x):
        self.calls += 1
        output = super().forward(x)
        if self.calls < 3:
            return output
        output = output + output[0, 0].expand(2**20).exp().mean()
        if self.where == "forward":
            ask_for_too_much(x)
        if self.where == "backward":
            output.register_hook(ask_for_too_much)
        return output


def ask_for_too_much(tensor):
    tensor.new_empty(2**42)


def assert_explained(error, may_step_in_backward):
    text = str(error)
    assert "CUDA out of memory" in text and text.count("when memory ran out") == 1
    parts = dict(re.findall(r"(?m)^  ([a-z ]+?) +([\d.]+ \w+)$", text))
    assert tuple(parts) == PARTS and parts["activations"] == "4.0 MiB"
    assert parts["weights"] != "0.0 KiB" and parts["optimizer state"] != "0.0 KiB"
    assert "FSDPExtStrategy:\n  activation_checkpointing_policy='as_needed'" in text
    assert ("step_in_backward=True" in text) == may_step_in_backward
    assert "python -m lightning_fsdp_ext plan --ranks 1 --memory" in text


@gpu.simulated_only
@on_gpus(ranks=1)
@pytest.mark.parametrize("where", ["forward", "backward", "the loop"])
def test_a_real_error_has_the_breakdown_and_the_advice(where):
    gc.collect()  # The traceback of the case before holds its activations.
    torch.cuda.reset_peak_memory_stats()
    if where != "the loop":
        with pytest.raises(torch.OutOfMemoryError) as caught:
            trainer(ours()).fit(build(lambda: Task(lambda: Hungry(where))), loader())
        assert_explained(caught.value, may_step_in_backward=True)
        del caught
    gc.collect()
    fabric = fabrics.launched(fabrics.ours(auto_wrap_policy={Block}))
    module = Hungry(where)
    model, optimizer = fabric.setup(module, torch.optim.Adam(module.parameters()))
    fabrics.train(fabric, model, optimizer, range(2))
    with pytest.raises(torch.OutOfMemoryError) as caught:
        loss = model(batch()).sum()
        if where == "the loop":
            ask_for_too_much(loss)
        loss.backward()
    if where == "the loop":
        with contextlib.redirect_stderr(io.StringIO()):
            sys.excepthook(caught.type, caught.value, caught.tb)
    assert_explained(caught.value, may_step_in_backward=False)
