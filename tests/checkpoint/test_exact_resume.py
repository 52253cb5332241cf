"""A run that is stopped anywhere, and resumed, ends as the uninterrupted one does, to the bit."""

import os
import random
import signal
from contextlib import nullcontext, suppress
from functools import partial

import lightning as L
import numpy as np
import pytest
import torch
import torch.distributed as dist
from lightning.pytorch.callbacks import Checkpoint, ModelCheckpoint, OnExceptionCheckpoint
from lightning.pytorch.plugins.environments import LightningEnvironment
from torch import nn
from torch.utils.data import DataLoader, Dataset, IterableDataset, WeightedRandomSampler
from torchdata.stateful_dataloader import StatefulDataLoader

from lightning_fsdp_ext import load_checkpoint
from lightning_fsdp_ext.callbacks import ExactResume
from tests.support.checkpoints import FORMATS, assert_same, strategy
from tests.support.harness import distributed, on_gpus
from tests.support.parity import ADAMW, Block, Task, build, ddp, loader, trainer, weights

pytestmark = pytest.mark.filterwarnings("ignore:.*(set_vital|will create 2 worker|use of fork|ckpt_path=)")
BATCHES = 4  # in an epoch


class Noisy(Dataset):
    loaded = 0

    def __init__(self):
        self.rows = torch.randn(2 * BATCHES * dist.get_world_size(), 8, generator=torch.Generator().manual_seed(1))

    def __len__(self):
        return len(self.rows)

    def __getitem__(self, index):
        Noisy.loaded += 1
        return (self.rows[index] + 0.1 * torch.randn(8)).split([5, 3])


class Stream(IterableDataset):
    """It has no length, and each rank has its own place in it."""

    def __init__(self):
        self.place, self.rank = 0, dist.get_rank()

    def __iter__(self):
        for _ in range(2 * BATCHES - self.place % (2 * BATCHES)):
            self.place += 1
            yield torch.randn(8, generator=torch.Generator().manual_seed(100 * self.rank + self.place)).split([5, 3])

    def state_dict(self):
        return {"place": self.place, "rank": self.rank}

    def load_state_dict(self, state):
        vars(self).update(state)


def weighted():
    data = Noisy()
    return DataLoader(data, 2, sampler=WeightedRandomSampler(torch.arange(1.0, len(data) + 1), len(data)))


LOADERS = {
    "plain": lambda: DataLoader(Noisy(), 2, shuffle=True),
    "workers": lambda: DataLoader(Noisy(), 2, shuffle=True, num_workers=1, multiprocessing_context="fork"),
    "weighted": weighted,
    "stateful": lambda: StatefulDataLoader(Noisy(), 2, shuffle=True),
    "stream": lambda: StatefulDataLoader(Stream(), 2),
}


class Random(Task):
    """It draws from every generator, in validation too, and its learning rate follows a metric."""

    def __init__(self):
        super().__init__(lambda: nn.Sequential(nn.BatchNorm1d(5), nn.Dropout(0.3), Block(5), nn.Linear(5, 3)), ADAMW)

    def loss(self, batch):
        return super().loss(batch) * (1 + random.random() + np.random.rand() + torch.rand(()))

    def on_train_epoch_start(self):
        torch.rand(3)

    def configure_optimizers(self):
        optimizer = super().configure_optimizers()
        schedule = torch.optim.lr_scheduler.ReduceLROnPlateau(optimizer, factor=0.5, patience=0, threshold=0.9)
        return {"optimizer": optimizer, "lr_scheduler": {"scheduler": schedule, "monitor": "val"}}


class Killed(Exception):
    pass


def run(chosen, data="plain", callbacks=(), path=None, seed=0, make=Random, **options):
    module = build(make)
    for set_seed in (random.seed, np.random.seed, torch.manual_seed):
        set_seed(seed + dist.get_rank())
    saves = any(isinstance(callback, Checkpoint) for callback in callbacks)
    options = {"max_epochs": 3, "num_sanity_val_steps": 1, "enable_checkpointing": saves, **options}
    fitter = trainer(chosen, callbacks=list(callbacks), **options)
    fitter.fit(module, LOADERS[data](), loader(2), ckpt_path=path, weights_only=True)
    return {"weights": weights(module), "step": fitter.global_step, "epoch": fitter.current_epoch}


def assert_all_resume(folder, expected, chosen, count, **options):
    dist.barrier()
    names = sorted(os.listdir(folder))
    assert len(names) == count, names
    for name in names:
        actual = run(chosen(), callbacks=[ExactResume()], path=folder / name, seed=50, **options)
        torch.testing.assert_close(actual, expected, rtol=0, atol=0, msg=lambda text, name=name: f"{name}: {text}")


@pytest.mark.parametrize(("kind", "data"), [("full", "plain"), *(("sharded", name) for name in LOADERS)])
@distributed(2)
def test_from_the_middle_and_the_end_of_an_epoch(kind, data, tmp_path):
    saver = ModelCheckpoint(tmp_path, every_n_train_steps=2, save_top_k=-1)
    expected = run(strategy(kind), data, max_epochs=2)
    assert_same(run(strategy(kind), data, [ExactResume(), saver], max_epochs=2), expected)
    assert_all_resume(tmp_path, expected, partial(strategy, kind), 4, data=data, max_epochs=2)


@distributed(2)
def test_with_a_budget_that_has_room_for_whole_gradients(tmp_path):
    chosen, options = partial(strategy, "full", gather_budget="auto"), {"accumulate_grad_batches": 2, "max_epochs": 3}
    expected = run(chosen(), callbacks=[ExactResume(), ModelCheckpoint(tmp_path, save_top_k=-1)], **options)
    assert_all_resume(tmp_path, expected, chosen, 3, **options)


class Everywhere(L.Callback):
    """Saves in each hook of the second epoch, and as a run starts."""

    def __init__(self, folder):
        self.folder, self.count = folder, 0

    def save(self, trainer, *args):
        if (trainer.current_epoch == 1 or not self.count) and not trainer.sanity_checking:
            self.count += 1
            trainer.save_checkpoint(self.folder / f"{self.count:02}.ckpt")

    on_train_epoch_start = on_train_batch_start = on_train_batch_end = on_train_epoch_end = save
    on_validation_batch_start = on_validation_end = save


@pytest.mark.parametrize(
    ("data", "options"),
    [
        ("plain", {"val_check_interval": 2, "max_steps": 10}),
        ("stateful", {"accumulate_grad_batches": 3, "reload_dataloaders_every_n_epochs": 1}),
    ],
    ids=str,
)
@distributed(2)
def test_from_any_hook(data, options, tmp_path):
    saver = Everywhere(tmp_path)
    expected = run(strategy("full"), data, [ExactResume(), saver], **options)
    assert_all_resume(tmp_path, expected, partial(strategy, "full"), saver.count, data=data, **options)


@FORMATS
@distributed(3)
def test_after_an_exception_and_after_a_second_stop(kind, tmp_path):
    def fail_at(step):
        def fail(trainer, *args):
            if trainer.global_step == step:
                raise Killed

        return [
            ExactResume(),
            OnExceptionCheckpoint(tmp_path),
            L.pytorch.callbacks.LambdaCallback(on_after_backward=fail),
        ]

    path = tmp_path / "on_exception.ckpt"
    for step in (5, 6):
        with suppress(Killed):
            run(strategy(kind), callbacks=fail_at(step), path=path if step > 5 else None, accumulate_grad_batches=1)
    actual, expected = run(strategy(kind), callbacks=[ExactResume()], path=path, seed=9), run(strategy(kind))
    for side in (actual, expected):  # the forwards that failed have moved the statistics
        side["weights"] = {key: value for key, value in side["weights"].items() if not key.startswith("net.0.")}
    assert_same(actual["weights"], expected["weights"])


@distributed(2)
def test_after_a_requeue_that_finds_one_rank_still_validating(tmp_path):
    class Requeueing(LightningEnvironment):
        requeue_signal = signal.SIGUSR1

    class Uneven(Random):
        def val_dataloader(self):
            return loader(1 + 2 * self.global_rank)

        def validation_step(self, batch, batch_idx):
            self.log("val", self.loss(batch), sync_dist=True)
            if (self.current_epoch, batch_idx) == (1, 1):
                signal.raise_signal(signal.SIGUSR1)

    def fit(path=None):
        module = build(Uneven)
        random.seed(0), np.random.seed(0)
        options = {"plugins": Requeueing(), "use_distributed_sampler": False, "max_epochs": 3}
        fitter = trainer(strategy("sharded"), callbacks=ExactResume(), **options)
        signal.signal(signal.SIGUSR1, lambda *_: path or fitter.save_checkpoint(tmp_path / "a"))
        fitter.fit(module, LOADERS["plain"](), ckpt_path=path)
        signal.signal(signal.SIGUSR1, signal.SIG_DFL)
        return weights(module)

    expected = fit()
    assert_same(fit(tmp_path / "a"), expected)


@distributed(2)
def test_under_ddp_and_from_a_run_that_max_steps_cut_short(tmp_path):
    run(ddp(), callbacks=[ExactResume(), ModelCheckpoint(tmp_path)], max_steps=6, val_check_interval=2)
    assert_all_resume(tmp_path, run(ddp(), val_check_interval=2), ddp, 1, val_check_interval=2)


@distributed(2)
def test_skipped_samples_are_not_loaded_and_the_callback_may_be_left_out(tmp_path):
    run(strategy("full"), callbacks=[ExactResume(), ModelCheckpoint(tmp_path, every_n_train_steps=3)], max_epochs=1)
    dist.barrier()
    (path,), Noisy.loaded = tmp_path.iterdir(), 0
    run(strategy("full"), callbacks=[ExactResume()], path=path, max_epochs=1)
    assert Noisy.loaded == 2
    with pytest.warns(match="not resumable") if dist.get_rank() == 0 else nullcontext():
        assert run(strategy("full"), path=path, max_epochs=1)["step"] == BATCHES


@pytest.mark.parametrize("source", ["gpu", "numpy", "python", "buffer"])
@on_gpus()
def test_any_trace_of_the_hook_that_a_resume_misses_is_noted(source, tmp_path):
    class Editing(Random):
        def on_train_batch_end(self, *args):
            on_gpu = partial(torch.rand, 1, device=self.device)
            {"gpu": on_gpu, "numpy": np.random.rand, "python": random.random, "buffer": self.net[0].running_mean.zero_}[
                source
            ]()

    saver = ModelCheckpoint(tmp_path, "a", every_n_train_steps=3)
    run(strategy("full"), callbacks=[ExactResume(), saver], make=Editing, max_epochs=1)
    assert load_checkpoint(tmp_path / "a.ckpt")["rank_states"][0][0]["misses_hook"]


@distributed(2)
def test_what_is_not_exact_is_said(tmp_path):
    class Editing(Random):
        def on_train_batch_end(self, *args):
            torch.rand(1)

    def warns(text):
        return pytest.warns(match=text) if dist.get_rank() == 0 else nullcontext()

    saver = ModelCheckpoint(tmp_path, "a", every_n_train_steps=3)
    run(strategy("full"), callbacks=[ExactResume(), saver], make=Editing, max_epochs=1)
    with warns("on_train_batch_end changes weights or draws"):
        run(strategy("full"), callbacks=[ExactResume()], path=tmp_path / "a.ckpt", max_epochs=1)
    checkpoint = load_checkpoint(tmp_path / "a.ckpt", weights_only=True)
    checkpoint["rank_states"] = [[{**checkpoint["rank_states"][0][0], "misses_hook": False}]]
    torch.save(checkpoint, path := tmp_path / f"one{dist.get_rank()}.ckpt")
    with warns("saved by 1 ranks, and the world size is now 2.* random state is not restored"):
        # One rank's three batches are one and a half of two ranks'.
        assert run(strategy("full"), callbacks=[ExactResume()], path=path, max_epochs=1)["step"] == 3 + BATCHES - 1
