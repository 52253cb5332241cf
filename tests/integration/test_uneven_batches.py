"""Ranks that skip a batch or run dry. The oracle is DDP, with `loss * 0` on a batch that such a rank does not have."""

from functools import partial

import lightning as L
import pytest
import torch
import torch.distributed as dist
from lightning.pytorch.callbacks import EarlyStopping, LambdaCallback, ModelCheckpoint
from torch import nn
from torch.utils.data import DataLoader, IterableDataset
from torchmetrics import SumMetric

from lightning_fsdp_ext import Unsupported
from lightning_fsdp_ext.callbacks import ExactResume
from tests.support import gpu
from tests.support.harness import distributed, on_cpus_and_gpus, on_gpus
from tests.support.parity import (
    SGD,
    Block,
    Net,
    Task,
    assert_close,
    build,
    ddp,
    fit,
    fp16_mixed,
    loader,
    ours,
    trainer,
    weights,
)

# The batches that each rank skips: one rank, and on all ranks a window's start, a whole window and a window's end.
SKIPS = ({1, 2, 4, 5, 7}, {0, 2, 4, 5, 7}, {2, 3, 4, 5, 7}, {1, 2, 4, 5, 7})


class WithExtras(Net):
    """It has a replicated parameter, and one that nothing uses."""

    def __init__(self):
        super().__init__()
        self.gain = nn.Parameter(torch.ones(()))
        self.unused = nn.Linear(3, 3)

    def forward(self, x):
        return super().forward(x) * self.gain


class Skipping(Task):
    def __init__(self, is_oracle):
        super().__init__(WithExtras)
        self.is_oracle = is_oracle

    def training_step(self, batch, batch_idx):
        if batch_idx not in SKIPS[self.global_rank]:
            return self.loss(batch)
        if self.is_oracle:
            return self.loss(batch) * 0
        if (batch_idx + self.global_rank) % 2:
            self.loss(batch)
        return None


def assert_skips_like_ddp(strategy, **options):
    options["data"] = partial(loader, 8)
    expected = fit(partial(Skipping, True), ddp(unused=True), **options)
    assert_close(fit(partial(Skipping, False), strategy, **options), expected)


@on_cpus_and_gpus()
def test_none_is_a_loss_times_zero():
    assert_skips_like_ddp(ours(), gradient_clip_val=0.5)
    assert_skips_like_ddp(ours(), accumulate_grad_batches=2)


@distributed()
@pytest.mark.parametrize(
    "options", [{"accumulation": "local"}, {"sharding_strategy": "NO_SHARD"}, {"cpu_offload": True}], ids=str
)
def test_none_in_a_window_with_other_options(options):
    assert_skips_like_ddp(ours(**options), accumulate_grad_batches=2)


@distributed(ranks=4)
def test_none_under_hybrid_sharding():
    assert_skips_like_ddp(ours(sharding_strategy="HYBRID_SHARD", device_mesh=(2, 2)), accumulate_grad_batches=2)


@distributed()
def test_none_with_a_step_in_backward():
    def train(is_oracle, strategy):
        module = build(partial(Skipping, is_oracle))
        trainer(strategy).fit(module, loader(8))
        return weights(module)

    assert_close(train(False, ours(step_in_backward=True)), train(True, ddp(unused=True)))


@gpu.simulated_only
@on_gpus()
@pytest.mark.parametrize("recomputed", [None, {Block}], ids=["plain", "recomputed"])
def test_a_batch_that_runs_out_of_memory_anywhere_in_its_forward_is_skipped(recomputed):
    failed = set()

    class Catching(Task):
        def training_step(self, batch, batch_idx):
            if self.global_rank == 1 and batch_idx % 2:
                gpu.fail_allocation(2 * batch_idx - 1)
            try:
                loss = self.loss(batch)
            except torch.OutOfMemoryError:
                failed.add(batch_idx)
                self.zero_grad()
                torch.cuda.empty_cache()
                return None
            finally:
                gpu.fail_allocation(None)
            self.log("loss", loss, sync_dist=True)
            return loss

    class Oracle(Task):
        def training_step(self, batch, batch_idx):
            return self.loss(batch) * (batch_idx not in failed)

    actual = fit(Catching, ours(activation_checkpointing_policy=recomputed), partial(loader, 12))
    assert len(failed) == 6 * dist.get_rank()
    assert_close(actual["weights"], fit(Oracle, ddp(), partial(loader, 12))["weights"])


@gpu.simulated_only
@on_gpus()
def test_a_batch_that_is_too_long_gives_its_memory_back():
    class Catching(Task):
        def training_step(self, batch, batch_idx):
            x, y = batch
            is_long = self.global_rank == 1 and batch_idx in (2, 3)
            if is_long and self.is_oracle:
                return self.loss(batch) * 0
            if is_long:
                allowed = torch.cuda.memory_allocated() + 2**20
                torch.cuda.set_per_process_memory_fraction(allowed / torch.cuda.mem_get_info()[1])
            self.seen.append(torch.cuda.memory_allocated())
            try:
                return self.loss((x.repeat(600, 1), y.repeat(600, 1)) if is_long else batch)
            except torch.OutOfMemoryError:
                return None

        def on_before_backward(self, loss):
            assert self.is_oracle or torch.cuda.memory_allocated() < self.seen[-1] + 2**17

    def run(strategy, is_oracle):
        module = build(Catching)
        module.is_oracle = is_oracle
        module.seen = []
        trainer(strategy, accumulate_grad_batches=2, precision="bf16-mixed").fit(module, loader(6))
        return weights(module)

    expected = run(ours(), is_oracle=True)
    assert_close(run(ours(), is_oracle=False), expected, tolerance=0)


# Unequal numbers of batches.


def batches(count, total=None):
    """This rank's. Those beyond `count` are the oracle's padding, and have the weight 0."""
    generator = torch.Generator().manual_seed(dist.get_rank())
    size = 3 + dist.get_rank()
    return [
        [torch.randn(size, 5, generator=generator), torch.randn(size, 3, generator=generator), float(index < count)]
        for index in range(total or count)
    ]


class Stream(IterableDataset):
    def __init__(self, items):
        self.items = items

    def __iter__(self):
        return iter(self.items)


def sized(items):
    return DataLoader(items, batch_size=None)


def unsized(items):
    return DataLoader(Stream(items), batch_size=None)


class Weighted(Task):
    def __init__(self, net=Net):
        super().__init__(net)
        self.losses = []
        self.seen = []

    def training_step(self, batch, batch_idx):
        x, y, weight = batch
        loss = self.loss((x, y))
        self.losses.append((self.current_epoch, batch_idx, len(x), loss.item()))
        self.log("mean", loss, on_step=True, on_epoch=True, sync_dist=True, batch_size=len(x))
        self.log("most", loss, on_step=False, on_epoch=True, sync_dist=True, reduce_fx="max")
        self.log("samples", float(len(x)), sync_dist=True, reduce_fx="sum")
        return loss * weight

    def on_train_batch_end(self, outputs, batch, batch_idx):
        assert batch[0].shape[1] == 5
        self.seen.append([self.global_step, self.trainer.is_last_batch, self.optimizers().param_groups[0]["lr"]])

    def on_validation_start(self):
        self.seen.append([self.global_step])

    def configure_optimizers(self):
        optimizer = SGD(self.parameters())
        scheduler = torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.9)
        return [optimizer], [{"scheduler": scheduler, "interval": "step"}]


def train(make, strategy, data, callbacks=(), ckpt_path=None, **options):
    module = build(make)
    options = {"max_epochs": 2, "use_distributed_sampler": False, **options}
    fitter = trainer(strategy, callbacks=list(callbacks), **options)
    fitter.fit(module, data, loader(1), ckpt_path=ckpt_path)
    return module, fitter


def from_all_ranks(value):
    values = [None] * dist.get_world_size()
    dist.all_gather_object(values, value)
    return values


@on_gpus(ranks=3)
@pytest.mark.parametrize(
    ("kind", "counts", "options"),
    [
        (sized, (2, 5, 0), {"val_check_interval": 3}),
        (unsized, (5, 2, 3), {"accumulate_grad_batches": 3}),
        (unsized, (0, 3, 1), {}),
    ],
    ids=["sized", "window", "empty"],
)
@pytest.mark.filterwarnings("ignore:Total length of")
def test_a_dry_rank_stays_in_step(kind, counts, options):
    count = counts[dist.get_rank()]
    expected, oracle = train(Weighted, ddp(), kind(batches(count, max(counts))), **options)
    logged = []
    note = LambdaCallback(on_train_batch_end=lambda fitter, *_: logged.append(dict(fitter.callback_metrics)))
    actual, fitter = train(Weighted, ours(), kind(batches(count)), [note], **options)
    assert_close(weights(actual), weights(expected))
    assert actual.seen == expected.seen and len(actual.losses) == 2 * count
    assert_close(fitter.callback_metrics["val"], oracle.callback_metrics["val"])

    real = [entry for own in from_all_ranks(actual.losses) for entry in own if entry[0] == 1]
    for index, metrics in enumerate(logged[max(counts) :]):
        step = [(size, loss) for _, at, size, loss in real if at == index]
        assert metrics["mean_step"].item() == pytest.approx(sum(loss for _, loss in step) / len(step))
        assert metrics["samples"].item() == sum(size for size, _ in step)
    mean = sum(size * loss for *_, size, loss in real) / sum(size for *_, size, _ in real)
    assert fitter.callback_metrics["mean_epoch"].item() == pytest.approx(mean)
    assert fitter.callback_metrics["most"].item() == pytest.approx(max(loss for *_, loss in real))


@distributed()
@pytest.mark.parametrize("counts", [(0, 3), (1, 3)], ids=["empty", "short"])
@pytest.mark.filterwarnings("ignore:It is recommended to use", "ignore:The ``compute`` method")
def test_a_dry_rank_shows_the_others_values_and_counts_none_twice(counts):
    class Logging(Task):
        def __init__(self):
            super().__init__()
            self.total = SumMetric()
            self.seen = []

        def training_step(self, batch, batch_idx):
            self.total.update(1)
            self.log("total", self.total, on_step=False, on_epoch=True)
            self.log("index", 10.0 * self.global_rank + batch_idx, on_epoch=True, batch_size=1)
            return {"loss": self.loss(batch[:2]), "extra": 1}

        def on_train_batch_end(self, outputs, batch, batch_idx):
            self.seen.append(self.trainer.callback_metrics["index_step"].item())
            if batch_idx >= count:
                with pytest.raises(KeyError, match="run out of batches"):
                    outputs["extra"]

    count = counts[dist.get_rank()]
    stopper = EarlyStopping("index", patience=1, check_on_train_epoch_end=True)
    module, fitter = train(Logging, ours(), unsized(batches(count)), [stopper], max_epochs=5)
    own = [10.0 * dist.get_rank() + index for index in range(count)]
    shown = own + [10.0, 11.0, 12.0][count:]
    counted = own or shown
    assert module.seen == 2 * shown
    assert fitter.callback_metrics["index_epoch"] == sum(counted) / len(counted)
    assert fitter.callback_metrics["total"] == sum(counts)


@distributed()
@pytest.mark.filterwarnings("ignore:train_dataloader yielded None")
def test_a_batch_of_none_is_skipped_on_its_rank_or_left_out_on_all():
    with_none, padded = batches(5), batches(5)
    with_none[2] = padded[2] = None
    if dist.get_rank() == 0:
        with_none[0] = with_none[4] = None
        padded[0][2] = padded[4][2] = 0.0

    class Lenient(Weighted):
        def on_train_batch_end(self, *args):
            pass

    expected, _ = train(Lenient, ddp(), sized(padded))
    actual, _ = train(Lenient, ours(), sized(with_none))
    assert_close(weights(actual), weights(expected))


@distributed()
def test_the_buffers_of_a_dry_rank_zero_do_not_win():
    def net():
        return nn.Sequential(nn.BatchNorm1d(5, affine=False), Net())

    data = batches((1, 4)[dist.get_rank()])
    module, _ = train(partial(Weighted, net), ours(), sized(data), max_epochs=1)
    twin = nn.BatchNorm1d(5, affine=False)
    first, second = from_all_ranks(data)
    for x, *_ in (first[0], *second[1:]):
        twin(x)
    assert_close(weights(module.net[0]), twin.state_dict())


@distributed()
@pytest.mark.parametrize("kind", [sized, unsized])
@pytest.mark.filterwarnings("ignore:You're resuming from a checkpoint")
def test_a_checkpoint_from_after_a_rank_ran_dry_resumes_exactly(kind, tmp_path):
    def run(path=None):
        saver = ModelCheckpoint(tmp_path, "{step}", monitor="mean_step", every_n_train_steps=3, save_top_k=-1)
        data = kind(batches((2, 5)[dist.get_rank()]))
        module, _ = train(Weighted, ours(), data, [ExactResume(), saver], path, enable_checkpointing=True)
        return weights(module)

    expected = run()
    assert_close(run(tmp_path / "step=3.ckpt"), expected, tolerance=0)


@distributed()
def test_a_scheduler_is_sized_for_the_longest_rank():
    class Sized(Weighted):
        def configure_optimizers(self):
            self.total = self.trainer.estimated_stepping_batches
            return SGD(self.parameters())

    module, fitter = train(Sized, ours(), sized(batches((2, 5)[dist.get_rank()])))
    assert module.total == fitter.global_step == 10


class Manual(L.LightningModule):
    """Two optimizers, one of which accumulates and steps with a closure."""

    def __init__(self, skips, clips):
        super().__init__()
        self.automatic_optimization = False
        self.skips = skips
        self.clips = clips
        self.net = Net()
        self.critic = nn.Linear(3, 3)

    def training_step(self, batch, batch_idx):
        x, y, weight = batch
        if self.skips and not weight:
            return
        first, second = self.optimizers()

        def loss():
            return (self.critic(self.net(x)) - y).square().mean() * weight

        with self.toggled_optimizer(first):
            self.manual_backward(loss())
            if self.clips:
                self.clip_gradients(first, 0.1, "norm")
            first.step()
            first.zero_grad()
        with self.toggled_optimizer(second):
            second.zero_grad()
            second.step(lambda: self.manual_backward(loss()))
        self.log("weight", weight, sync_dist=True)
        self.lr_schedulers().step()

    def configure_optimizers(self):
        first = SGD(self.net.parameters())
        return [first, SGD(self.critic.parameters())], [torch.optim.lr_scheduler.StepLR(first, 2, 0.5)]


@on_gpus()
@pytest.mark.parametrize(("scales", "sharding"), [(False, "FULL_SHARD"), (True, "FULL_SHARD"), (True, "NO_SHARD")])
@pytest.mark.filterwarnings("ignore:You passed in a `val_dataloader`")
def test_manual_optimization(scales, sharding):
    def run(strategy, is_oracle):
        count = (2, 4)[dist.get_rank()]
        data = batches(count, 4 if is_oracle else None)
        if dist.get_rank() == 0:
            data[0][2] = 0.0
        plugins = [fp16_mixed(256.0)] if scales else []
        module, fitter = train(partial(Manual, not is_oracle, not scales), strategy, sized(data), plugins=plugins)
        return weights(module), fitter.global_step, module.lr_schedulers().last_epoch

    assert_close(run(ours(sharding_strategy=sharding), False), run(ddp(unused=True), True), 1e-3 if scales else 1e-5)


@distributed()
def test_what_a_rank_without_a_batch_cannot_join_is_refused_on_all_ranks():
    class Gathering(Weighted):
        def training_step(self, batch, batch_idx):
            dist.all_reduce(torch.ones(1))
            return super().training_step(batch, batch_idx)

    with pytest.raises(Unsupported, match=r"run out of batches.*loss \* 0"):
        train(Gathering, ours(), sized(batches(1 + dist.get_rank())))
