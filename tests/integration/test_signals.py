"""Each signal takes effect within a batch, in any loop, on all ranks together."""

import signal
from contextlib import contextmanager, nullcontext

import pytest
import torch.distributed as dist
from lightning.pytorch.plugins.environments import LightningEnvironment
from lightning.pytorch.utilities.exceptions import SIGTERMException

from lightning_fsdp_ext import load_checkpoint
from tests.support.harness import distributed
from tests.support.parity import Task, build, loader, ours, trainer


class Requeueing(LightningEnvironment):
    requeue_signal = signal.SIGUSR1


class Signalled(Task):
    """The last rank has the most batches, and gets the signals in its second."""

    signals, loop, count = (), "", 0

    def note(self, loop, batch_idx):
        self.count += loop == self.loop
        if (loop, batch_idx, self.global_rank) == (self.loop, 1, dist.get_world_size() - 1):
            for number in self.signals:
                signal.raise_signal(number)

    def training_step(self, batch, batch_idx):
        self.note("fit", batch_idx)
        return self.loss(batch)

    def validation_step(self, batch, batch_idx):
        self.note("validate", batch_idx)
        super().validation_step(batch, batch_idx)

    def predict_step(self, batch, batch_idx):
        self.note("predict", batch_idx)
        return self(batch[0])


@contextmanager
def requeueing(loop, signals, path, **options):
    module, seen = build(Signalled), []
    module.loop, module.signals = loop, signals
    fitter = trainer(ours(**options), plugins=Requeueing(), use_distributed_sampler=False)
    signal.signal(signal.SIGUSR1, lambda *_: (fitter.save_checkpoint(path), seen.append(module.count)))
    try:
        yield fitter, module, seen
    finally:
        signal.signal(signal.SIGUSR1, signal.SIG_DFL)


def uneven(last=5):
    return loader(samples=4 * (last if dist.get_rank() == dist.get_world_size() - 1 else 1))


@pytest.mark.parametrize("loop", ["validate", "predict"])
@pytest.mark.parametrize("last", [2, 5])
@pytest.mark.parametrize("options", [{}, {"gather_budget": "1GB"}], ids=str)
@distributed()
def test_a_requeue_in_an_uneven_evaluation(loop, last, options, tmp_path):
    with requeueing(loop, [signal.SIGUSR1], tmp_path / "a", **options) as (fitter, module, seen):
        getattr(fitter, loop)(module, uneven(last), **{"verbose": False} if loop == "validate" else {})
    assert seen == [min(2, len(uneven(last)))] and load_checkpoint(tmp_path / "a")["state_dict"]


@pytest.mark.parametrize(("loop", "batches"), [("fit", 5), ("fit", 2), ("validate", 2)])
@pytest.mark.parametrize("terminated", [False, True])
@distributed(2)
def test_a_requeue_in_fit_is_not_lost_to_sigterm_or_to_the_end_of_the_run(loop, batches, terminated, tmp_path):
    signals = [signal.SIGUSR1, *[signal.SIGTERM] * terminated]
    with requeueing(loop, signals, tmp_path / "a") as (fitter, module, seen):
        fitter.strategy.launcher.kill = lambda number: None
        with pytest.raises(SIGTERMException) if terminated else nullcontext():
            fitter.fit(module, loader(samples=4 * batches), uneven() if loop == "validate" else None)
    assert len(seen) == 1 and seen[0] <= 2 and module.count <= (3 if terminated else 5)
    assert load_checkpoint(tmp_path / "a")["global_step"] == 2


@distributed(2)
def test_sigterm_as_the_requeue_signal_saves_once_and_stops(tmp_path):
    cluster, module, seen = Requeueing(), build(Signalled), []
    cluster.requeue_signal = signal.SIGTERM
    module.loop, module.signals = "fit", [signal.SIGTERM]
    fitter = trainer(ours(), plugins=cluster)
    fitter.strategy.launcher.kill = lambda number: None
    # Lightning chains this behind its own handler, as it does SLURM's requeue.
    before = signal.signal(signal.SIGTERM, lambda *_: (fitter.save_checkpoint(tmp_path / "a"), seen.append(True)))
    try:
        with pytest.raises(SIGTERMException):
            fitter.fit(module, loader(6))
    finally:
        signal.signal(signal.SIGTERM, before)
    assert seen == [True] and module.count <= 3
    assert load_checkpoint(tmp_path / "a")["global_step"] == 2
