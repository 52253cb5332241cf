"""Whole jobs, as Lightning and torchrun launch them: how they start, fail and end."""

import os
import signal
import subprocess
import sys
import time
from contextlib import contextmanager, suppress
from pathlib import Path

import pytest
import torch
import torch.distributed as dist
from lightning.pytorch.callbacks import LambdaCallback
from lightning.pytorch.plugins.environments import LightningEnvironment

from tests.support import scenario
from tests.support.harness import distributed
from tests.support.jobs import ENVIRONMENT, free_port, resources, run_forked
from tests.support.parity import assert_close, build, ddp, loader, ours, trainer, weights

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="reads /proc and uses the interface 'lo'")


@contextmanager
def job(folder, *arguments, launcher=(), log="log"):
    command = [sys.executable, *launcher, "-m", "tests.support.scenario", arguments[0], str(folder), *arguments[1:]]
    with open(folder / log, "w") as output:
        options = {"stdout": output, "stderr": output, "env": ENVIRONMENT, "cwd": Path(__file__).parents[2]}
        process = subprocess.Popen(command, start_new_session=True, **options)
    try:
        yield process
    finally:
        with suppress(ProcessLookupError):
            os.killpg(process.pid, signal.SIGKILL)
        process.wait()


def run(folder, *arguments):
    """As a script, whose first process starts the other."""
    with job(folder, *arguments) as process:
        status = process.wait(150)
        deadline = time.monotonic() + 15
        while any(is_running(file.read_text()) for file in folder.glob("pid*")):
            assert time.monotonic() < deadline, "a process was left"
            time.sleep(0.1)
    return [status], (folder / "log").read_text()


def is_running(pid):
    with suppress(OSError):
        return Path(f"/proc/{pid}/stat").read_text().rpartition(")")[2].split()[0] != "Z"
    return False


@distributed(ranks=2)
def check(folder, resume):
    """Compare a job's weights, or those of a run that resumes its last checkpoint, with DDP's."""
    expected = scenario.seeded()
    trainer(ddp(), max_epochs=3).fit(expected, scenario.data())
    if resume:
        module = build()
        trainer(ours(), max_epochs=3).fit(module, scenario.data(), ckpt_path=folder / "last.ckpt")
    assert_close(weights(module) if resume else torch.load(folder / "weights.pt"), weights(expected))


def assert_trained_like_ddp(folder, resume=False):
    check((2, "direct"), folder=folder, resume=resume)


FAULTS = [f"{kind}:{phase}" for kind in ("exception", "SIGKILL") for phase in ("forward:1", "backward:0", "step:1")]


@pytest.mark.parametrize(
    ("launch", "fault"),
    [(run, "exception:backward:1"), *((run_forked, each) for each in [*FAULTS, "SIGINT:forward:0"])],
)
def test_a_fault_on_one_rank_ends_the_job_and_the_last_checkpoint_resumes(launch, fault, tmp_path):
    statuses, log = launch(tmp_path, "fault", fault)
    assert all(statuses) and not (tmp_path / "finished").exists()
    assert time.time() - (tmp_path / "struck").stat().st_mtime < 25
    cause = {"exception": "the first cause", "SIGKILL": "lost another rank", "SIGINT": "KeyboardInterrupt"}
    assert cause[fault.partition(":")[0]] in log
    assert_trained_like_ddp(tmp_path, resume=True)


@pytest.mark.parametrize(("seconds", "fails"), [("60:2", True), ("2:60", False)])
def test_a_second_trainers_timeout_counts(seconds, fails, tmp_path):
    statuses, log = run_forked(tmp_path, "second_timeout", seconds)
    assert (any(statuses), "fsdp_ext timed out" in log) == (fails, fails), log


def test_sigterm_in_the_middle_of_a_step_stops_all_ranks_cleanly(tmp_path):
    statuses, log = run_forked(tmp_path, "fault", "SIGTERM:backward:1")
    assert not any(statuses) and "Traceback" not in log, log
    assert not (tmp_path / "finished").exists()


@distributed()
def test_a_requeue_signal_in_the_middle_of_a_step_saves_a_whole_checkpoint(tmp_path):
    class Requeueing(LightningEnvironment):
        requeue_signal = signal.SIGUSR1

    def strike(*args):
        if module.global_step == 1 and dist.get_rank() == 1:
            signal.raise_signal(signal.SIGUSR1)

    module, seen = build(), []
    module.net.blocks[1].up.register_full_backward_hook(strike)
    record = LambdaCallback(on_train_batch_end=lambda *_: seen.append(weights(module)))
    fitter = trainer(ours(), plugins=Requeueing(), callbacks=record)
    signal.signal(signal.SIGUSR1, lambda *_: fitter.save_checkpoint(tmp_path / "requeue.ckpt"))
    fitter.fit(module, loader())
    signal.signal(signal.SIGUSR1, signal.SIG_DFL)
    saved = torch.load(tmp_path / "requeue.ckpt")
    assert saved["global_step"] == 2
    assert_close(saved["state_dict"], seen[1], 0)


@pytest.mark.parametrize(("launch", "ending"), [(run, "exit"), (run_forked, "destroy")])
def test_rank_zero_saves_while_the_others_run_to_their_exit(launch, ending, tmp_path):
    statuses, log = launch(tmp_path, "save_on_rank_zero", ending)
    assert not any(statuses) and "Traceback" not in log, log
    assert_trained_like_ddp(tmp_path)


def test_a_time_out_names_the_request_and_the_rank_that_is_elsewhere(tmp_path):
    statuses, log = run_forked(tmp_path, "unseen_collective")
    assert all(statuses)
    assert "fsdp_ext timed out. Rank 0 waits for a read of net.stem.weight" in log, log
    assert "Rank 1 is in diverge (scenario.py" in log


@pytest.mark.parametrize("name", ["fsdp_ext_spawn", "fsdp_ext_notebook"])
def test_the_parent_gets_the_trained_weights_back(name, tmp_path):
    statuses, log = run_forked(tmp_path, "workers", name, ranks=())
    assert statuses == [0], log
    assert_trained_like_ddp(tmp_path)


def test_two_torchrun_nodes_restart_after_a_killed_worker(tmp_path):
    launcher = ["-m", "torch.distributed.run", "--nnodes=2", "--max-restarts=2", "--local-addr=127.0.0.1"]
    launcher += ["--rdzv-backend=c10d", f"--rdzv-endpoint=127.0.0.1:{free_port()}", "--rdzv-id=test"]
    with pytest.MonkeyPatch.context() as patch:
        # Without this, restarted workers can read their dead predecessors' addresses from the agents' store.
        patch.setitem(ENVIRONMENT, "TORCH_DISABLE_SHARE_RDZV_TCP_STORE", "1")
        with (
            job(tmp_path, "nodes", launcher=launcher) as one,
            job(tmp_path, "nodes", launcher=launcher, log="2") as two,
        ):
            assert (one.wait(200), two.wait(60)) == (0, 0), (tmp_path / "log").read_text()
    assert [(tmp_path / f"start{rank}").read_text() for rank in (0, 1)] == ["4", "4"]
    assert_trained_like_ddp(tmp_path)


@distributed(ranks=2, transports=["direct"])
def test_twenty_trainers_leak_nothing():
    counts = []
    for index in range(20):
        trainer(ours()).fit(build(), loader(1))
        if index in (1, 19):
            counts.append(resources())
    assert counts[0] == counts[1]
