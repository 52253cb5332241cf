"""Lightning's own callbacks and tools."""

from functools import partial

import pytest
import torch
from lightning.pytorch import callbacks as stock
from lightning.pytorch.loggers import CSVLogger
from lightning.pytorch.tuner import Tuner
from lightning.pytorch.utilities.model_summary import ModelSummary
from torch import nn

from tests.support.harness import distributed
from tests.support.models import Normalized
from tests.support.parity import (
    ADAMW,
    SGD,
    Task,
    assert_close,
    assert_like_ddp,
    build,
    ddp,
    fit,
    is_sharded,
    loader,
    ours,
    trainer,
    weights,
)


def seeded(make=Task):
    """These callbacks copy the module before any strategy has broadcast its weights."""
    torch.manual_seed(0)
    return make()


@distributed()
@pytest.mark.parametrize("kind", [stock.WeightAveraging, partial(stock.EMAWeightAveraging, decay=0.7)])
def test_weight_averaging_is_sharded_swapped_in_saved_and_resumed(kind, tmp_path):
    def run(strategy, name):
        averages, folder = [], tmp_path / name

        def callbacks():
            averages.append(kind())
            return [averages[-1], stock.ModelCheckpoint(folder, "{epoch}", save_top_k=-1)]

        options = {"val": loader, "callbacks": callbacks, "enable_checkpointing": True}
        first = fit(partial(seeded, Normalized), strategy(), **options)
        saved = torch.load(folder / "epoch=0.ckpt", weights_only=True)
        resumed = fit(
            partial(seeded, Normalized), strategy(), ckpt_path=folder / "epoch=0.ckpt", max_epochs=2, **options
        )
        params = [param for average in averages for param in average._average_model.parameters()]
        if name == "ours":
            assert set(map(is_sharded, params)) == {True}
        else:
            assert set(map(type, params)) == {nn.Parameter}
        return first, saved["state_dict"], saved["current_model_state"], resumed

    assert_close(run(ours, "ours"), run(ddp, "ddp"))


@distributed()
def test_stochastic_weight_averaging():
    def callbacks():
        return [stock.StochasticWeightAveraging(0.05, swa_epoch_start=2, annealing_epochs=1)]

    assert_like_ddp(
        partial(seeded, Normalized), callbacks=callbacks, max_epochs=4, data=partial(loader, 2), unused=True
    )


class Pretrained(Task):
    def __init__(self):
        super().__init__()
        self.backbone = self.net.blocks

    def configure_optimizers(self):
        return SGD([param for param in self.parameters() if param.requires_grad])


@distributed()
def test_backbone_finetuning():
    # DDP never averages a parameter that was frozen when it started, so the oracle thaws by hand.
    class Thawed(stock.BackboneFinetuning):
        def setup(self, trainer, module, stage): ...

        def on_fit_start(self, trainer, module):
            self.freeze_before_training(module)
            trainer.strategy.setup_optimizers(trainer)
            super().on_fit_start(trainer, module)

    options = {"max_epochs": 3, "data": partial(loader, 2)}
    arguments = {"unfreeze_backbone_at_epoch": 1, "backbone_initial_ratio_lr": 0.5}
    expected = fit(Pretrained, ddp(unused=True), callbacks=lambda: [Thawed(**arguments)], **options)
    actual = fit(Pretrained, ours(), callbacks=lambda: [stock.BackboneFinetuning(**arguments)], **options)
    assert_close(actual, expected)
    assert [step["net.blocks.0.up.weight"] is None for step in actual["gradients"]] == [True] * 2 + [False] * 4


@distributed()
@pytest.mark.filterwarnings("ignore:When using the `ThroughputMonitor`")
def test_monitors_schedulers_and_early_stopping(tmp_path):
    def callbacks():
        return [
            stock.LearningRateMonitor(log_weight_decay=True),
            stock.GradientAccumulationScheduler({1: 3}),
            stock.EarlyStopping("val", min_delta=100, patience=2),
        ]

    options = {"val": loader, "max_epochs": 9, "log_every_n_steps": 1, "logger": CSVLogger(tmp_path, version=0)}
    result = assert_like_ddp(callbacks=callbacks, **options)
    assert len(result["gradients"]) == 4 + 2 + 2 and "lr-SGD" in result["metrics"]
    monitor = stock.ThroughputMonitor(lambda batch: len(batch[0]), window_size=2)
    metrics = fit(Task, ours(), callbacks=lambda: [monitor], **{**options, "max_epochs": 1, "val": None})["metrics"]
    assert metrics.get("train/samples", 16) == 16 and (monitor._throughputs or torch.distributed.get_rank())


@distributed(ranks=2)
def test_model_summary_with_an_example_input():
    def summarize(strategy):
        module, tables = build(), []
        module.example_input_array = torch.ones(2, 5)
        table = stock.LambdaCallback(on_fit_start=lambda *_: tables.append(str(ModelSummary(module, max_depth=-1))))
        trainer(strategy, callbacks=table, enable_model_summary=True, precision="bf16-mixed").fit(module, loader())
        return tables, weights(module)

    actual, expected = summarize(ours()), summarize(ddp())
    assert actual[0] == expected[0]
    assert_close(actual[1], expected[1])


class Tunable(Task):
    lr = 0.01

    def configure_optimizers(self):
        return ADAMW(self.parameters(), lr=self.lr)


@distributed()
def test_learning_rate_finder(tmp_path):
    def run(strategy):
        module, fitter = build(Tunable), trainer(strategy, default_root_dir=tmp_path)
        found = Tuner(fitter).lr_find(module, loader(16), min_lr=1e-4, max_lr=0.1, num_training=14)
        restored = weights(module)
        fitter.fit(module, loader())
        return found.results, module.lr, restored, weights(module)

    assert_close(run(ours()), run(ddp()))


@distributed()
@pytest.mark.parametrize(
    "options",
    [
        {"pruning_fn": "l1_unstructured", "use_lottery_ticket_hypothesis": False, "make_pruning_permanent": False},
        {"pruning_fn": "l1_unstructured", "use_global_unstructured": False},
        {"pruning_fn": "random_unstructured", "use_lottery_ticket_hypothesis": False},
        {"pruning_fn": "ln_structured", "use_global_unstructured": False, "pruning_dim": 0, "pruning_norm": 2},
    ],
    ids=["kept", "lottery", "random", "structured"],
)
def test_pruning(options):
    def callbacks():
        return [Pruning(**options, amount=0.2, parameter_names=["weight"])]

    class Pruning(stock.ModelPruning):
        def filter_parameters_to_prune(self, parameters_to_prune=()):
            return [(module, name) for module, name in parameters_to_prune if isinstance(module, nn.Linear)]

    result = assert_like_ddp(seeded, callbacks=callbacks, max_epochs=3, data=partial(loader, 2))
    assert any((value == 0).any() for name, value in result["weights"].items() if "stem.weight" in name)


@distributed(ranks=2)
def test_a_parametrization_that_a_callback_registers():
    def parametrize(trainer, module):
        nn.utils.parametrize.register_parametrization(module.net.stem, "weight", nn.Tanh())

    def make():
        task = Task()
        task.net.stem.requires_grad_(False)
        return task

    assert_like_ddp(make, callbacks=lambda: [stock.LambdaCallback(on_train_start=parametrize)])
