"""The finder agrees on a size, and leaves no trace. The oracle is a run that is given that size."""

import random
from functools import partial

import lightning as L
import numpy as np
import pytest
import torch
import torch.distributed as dist
from lightning.pytorch.utilities.exceptions import MisconfigurationException
from torch import nn
from torch.utils.data import DataLoader
from torchmetrics import MeanMetric

from lightning_fsdp_ext.callbacks import BatchSizeFinder
from tests.support import gpu
from tests.support.harness import distributed, on_gpus
from tests.support.parity import (
    ADAMW,
    Net,
    Task,
    assert_close,
    build,
    loader,
    ours,
    trainer,
    weights,
)


def noisy():
    return nn.Sequential(Net(depth=1), nn.Dropout(0.3), nn.BatchNorm1d(3))


class Searching(Task):
    """On the last rank, a batch above `limit` raises in the hook `where`."""

    def __init__(self, size=3, limit=1000, where="forward", samples=96, net=noisy):
        super().__init__(net, ADAMW)
        self.batch_size = size
        self.limit = limit
        self.where = where
        self.data = loader(samples=samples * dist.get_world_size()).dataset
        self.generator = torch.Generator().manual_seed(1)
        self.mean = MeanMetric()

    def strike(self, where, *args):
        if where == self.where and self.batch_size > self.limit and self.global_rank == dist.get_world_size() - 1:
            raise torch.OutOfMemoryError("CUDA out of memory.")

    def train_dataloader(self):
        return DataLoader(self.data, self.batch_size, shuffle=True, generator=self.generator)

    def val_dataloader(self):
        return DataLoader(self.data, batch_size=self.batch_size)

    test_dataloader = predict_dataloader = val_dataloader

    def forward(self, x):
        self.strike("forward" if self.training else "evaluation")
        x = x.clone().requires_grad_(torch.is_grad_enabled())
        if x.requires_grad:
            x.register_hook(partial(self.strike, "backward"))
        return self.net(x) * (1 + random.random() + np.random.rand())

    def training_step(self, batch, batch_idx):
        loss = self.loss(batch)
        self.mean.update(loss.detach())
        self.log("loss", loss, sync_dist=True)
        return loss

    def on_before_optimizer_step(self, optimizer):
        self.strike("update")

    def configure_optimizers(self):
        optimizer = super().configure_optimizers()
        return [optimizer], [{"scheduler": torch.optim.lr_scheduler.StepLR(optimizer, 2, 0.5), "interval": "step"}]


def seeded(make):
    random.seed(dist.get_rank())
    np.random.seed(dist.get_rank())
    return build(make)


def train(make, *callbacks, strategy=ours, **options):
    module = seeded(make)
    options = {"max_epochs": 2, "limit_train_batches": 2, "limit_val_batches": 1, **options}
    fitter = trainer(strategy(), callbacks=list(callbacks), **options)
    fitter.fit(module)
    draws = torch.rand(1), torch.rand(1, generator=module.generator), random.random(), np.random.rand()
    metrics = {name: value.cpu() for name, value in fitter.callback_metrics.items()}
    return module.batch_size, weights(module), draws, metrics, module.mean.weight.cpu(), fitter.global_step


@distributed()
@pytest.mark.parametrize(
    ("where", "arguments", "size", "options"),
    [
        ("forward", {"init_val": 4}, 8, {}),
        ("backward", {"mode": "binsearch", "margin": 0, "init_val": 8}, 11, {"accumulate_grad_batches": 2}),
        ("update", {"init_val": 32}, 8, {}),
        ("evaluation", {"mode": "binsearch", "margin": 0.2, "init_val": 11, "max_val": 12}, 8, {}),
        ("nowhere", {"init_val": 4, "max_val": 6}, 6, {"strategy": partial(ours, gather_budget="auto")}),
        ("nowhere", {"init_val": 4, "max_trials": 2}, 8, {}),
    ],
)
def test_one_rank_sets_the_size_and_the_search_leaves_no_trace(where, arguments, size, options):
    finder = BatchSizeFinder(steps_per_trial=2, **arguments)
    actual = train(partial(Searching, limit=11, where=where), finder, **options)
    assert finder.optimal_batch_size == size
    assert_close(actual, train(partial(Searching, size), **options), tolerance=0)


@distributed()
def test_a_search_in_a_later_epoch_keeps_the_optimizers_state():
    class Later(BatchSizeFinder):
        def on_fit_start(self, trainer, module):
            pass

        def on_train_epoch_start(self, trainer, module):
            if trainer.current_epoch == 1:
                self.scale_batch_size(trainer, module)

    actual = train(partial(Searching, 4, limit=7), Later(init_val=4, steps_per_trial=2))
    assert_close(actual, train(partial(Searching, 4)), tolerance=0)


@distributed()
def test_a_step_that_skips_what_does_not_fit_does_not_hide_it():
    class Catching(Searching):
        def training_step(self, batch, batch_idx):
            try:
                return super().training_step(batch, batch_idx)
            except torch.OutOfMemoryError:
                return None

    assert train(partial(Catching, limit=5), BatchSizeFinder(init_val=4, steps_per_trial=1))[0] == 4


@distributed()
def test_a_datamodule_whose_ranks_have_unequal_data():
    class Data(L.LightningDataModule):
        def __init__(self, batch_size=1):
            super().__init__()
            self.save_hyperparameters()

        def train_dataloader(self):
            return DataLoader(loader(samples=(2, 16)[dist.get_rank()]).dataset, self.hparams.batch_size)

    data = Data()
    trainer(ours(), callbacks=BatchSizeFinder(init_val=8), use_distributed_sampler=False).fit(build(Task), data)
    assert data.hparams.batch_size == 16


@distributed()
@pytest.mark.parametrize("call", ["test", "predict"])
def test_evaluation(call):
    def run(module, *callbacks):
        fitter = trainer(ours(), callbacks=list(callbacks))
        return getattr(fitter, call)(module, **{"verbose": False} if call == "test" else {})

    actual = run(seeded(partial(Searching, limit=5, where="evaluation", samples=12)), BatchSizeFinder(init_val=4))
    assert_close(actual, run(seeded(partial(Searching, 4, samples=12))), tolerance=0)


@distributed()
def test_errors():
    with pytest.raises(torch.OutOfMemoryError, match="Even with batch_size=1"):
        train(partial(Searching, limit=0, net=Net), BatchSizeFinder())
    with pytest.raises(MisconfigurationException, match="no attribute size"):
        train(Searching, BatchSizeFinder(batch_arg_name="size"))
    with pytest.raises(ValueError, match="init_val=0"):
        train(Searching, BatchSizeFinder(init_val=0))
    with pytest.raises(MisconfigurationException, match="passed to the Trainer"):
        trainer(ours(), callbacks=BatchSizeFinder()).fit(Searching(), loader())


@gpu.simulated_only
@on_gpus()
def test_the_size_is_the_largest_that_fits_the_smaller_gpu():
    class Measuring(Searching):
        def on_train_start(self):
            torch.cuda.reset_peak_memory_stats()
            self.before = torch.cuda.memory_allocated()

        def on_train_end(self):
            peaks.append(torch.cuda.max_memory_allocated() - self.before)

    class Limiting(BatchSizeFinder):
        def on_fit_start(self, trainer, module):
            if trainer.global_rank == 1:
                allowed = torch.cuda.memory_allocated() + (peaks[0] + peaks[1]) / 2
                torch.cuda.set_per_process_memory_fraction(allowed / torch.cuda.mem_get_info()[1])
            super().on_fit_start(trainer, module)

    peaks = []
    expected = train(partial(Measuring, 128, samples=1024))
    train(partial(Measuring, 256, samples=1024))
    assert_close(train(partial(Searching, samples=1024), Limiting(init_val=128)), expected, tolerance=0)
