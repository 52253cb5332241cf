"""Stored files open: those of earlier releases now, and today's in later releases. Never regenerate the fixtures."""

import copy
import importlib
import io
import pkgutil

import pytest
import torch
from lightning.pytorch.callbacks import ModelCheckpoint

import lightning_fsdp_ext
from lightning_fsdp_ext import FSDPExtStrategy, MixedPrecisionPolicy
from lightning_fsdp_ext.callbacks import GradientMonitor
from tests.checkpoint.fixtures import v2
from tests.support.checkpoints import assert_same
from tests.support.harness import distributed
from tests.support.parity import assert_close, assert_like_ddp, ddp, weights
from tests.support.stored import FIXTURE, PACKAGES, STABLE_NAMES, fitted, load, our_names_in


@pytest.mark.parametrize(
    ("name", "kind"),
    [
        ("strategy.FSDPExtStrategy", FSDPExtStrategy),
        ("options.MixedPrecisionPolicy", MixedPrecisionPolicy),
        ("callbacks.GradientMonitor", GradientMonitor),
    ],
)
def test_class_paths_of_saved_configurations(name, kind):
    assert pkgutil.resolve_name(f"{lightning_fsdp_ext.__name__}.{name}") is kind


def test_a_pickled_sharded_module_is_an_ordinary_one():
    objects = torch.load(FIXTURE, weights_only=False)
    assert torch.allclose(objects["module"](torch.ones(1, 5)), objects["output"])
    assert isinstance(objects["monitor"], GradientMonitor)


@distributed(ranks=2)
def test_what_was_pickled_during_fit_opens_and_trains():
    objects = torch.load(FIXTURE.with_name("during-fit.pt"), weights_only=False)
    assert torch.allclose(objects["module"](torch.ones(1, 5)), objects["output"])
    assert_like_ddp(strategy=lambda: objects["strategy"], callbacks=lambda: [copy.deepcopy(objects["resume"])])


def assert_trains_like_ddp(module, strategy):
    expected = fitted(copy.deepcopy(module), ddp()).lightning_module
    assert_close(weights(fitted(module, strategy).lightning_module), weights(expected))


@distributed(ranks=2)
def test_a_module_and_its_average_from_the_middle_of_a_step_train():
    objects = load("v2-during-fit.pt")
    module, average = objects["module"], objects["average"]
    assert torch.allclose(module(v2.INPUT), objects["output"])
    average.update_parameters(module)
    assert average.n_averaged == 2
    assert_trains_like_ddp(module, FSDPExtStrategy(**v2.options()))


@distributed(ranks=2)
def test_callbacks_and_a_plugin_from_the_middle_of_a_step_work(tmp_path):
    objects = load("v2-during-fit.pt")
    objects["linking"].dirpath = str(tmp_path)
    callbacks = [objects["monitor"], objects["linking"], load("v2-after-fit.pt")["resume"]]
    options = {"enable_checkpointing": True, "default_root_dir": tmp_path, "gradient_clip_val": 0.1}
    fitter = fitted(v2.Tiny(), FSDPExtStrategy(), callbacks=callbacks, plugins=objects["plugin"], **options)
    assert fitter.callback_metrics["grad_norm/total"] > 0
    assert torch.distributed.get_rank() or (tmp_path / "last.ckpt").is_symlink()


def test_a_policy_in_a_released_checkpoint_can_be_allowed_by_its_class():
    file = io.BytesIO()
    torch.save(MixedPrecisionPolicy("bf16"), file)
    assert b"lightning_fsdp_ext.options\nMixedPrecisionPolicy" in file.getvalue()
    with torch.serialization.safe_globals([MixedPrecisionPolicy]):
        assert torch.load(io.BytesIO(file.getvalue()), weights_only=True) == MixedPrecisionPolicy("bf16")


def test_each_stable_name_is_the_one_that_pickle_writes():
    for name in STABLE_NAMES:
        assert our_names_in(pkgutil.resolve_name(name)) == {name}
    assert {f"lightning_fsdp_ext.pickled.{name}" for name in lightning_fsdp_ext.pickled.__all__} <= STABLE_NAMES


@pytest.mark.parametrize(
    ("package", "trainers", "fabrics"),
    [(PACKAGES[0], "lightning.pytorch", "lightning.fabric"), (PACKAGES[1], "pytorch_lightning", "lightning_fabric")],
)
def test_new_strategies_and_spawning_trainers_name_nothing_private(package, trainers, fabrics):
    ours = importlib.import_module(package)
    strategies = ours.FSDPExtStrategy(**v2.options()), ours.fabric.FSDPExtStrategy(**v2.options())
    assert our_names_in(strategies) <= STABLE_NAMES
    machine = {"strategy": "fsdp_ext_spawn", "accelerator": "cpu", "devices": 2}
    spawning = importlib.import_module(trainers).Trainer(**machine, logger=False)
    assert f"{package}.pickled.SpawnLauncher" in our_names_in(spawning) <= STABLE_NAMES
    assert our_names_in(importlib.import_module(fabrics).Fabric(**machine).strategy) <= STABLE_NAMES


@distributed(ranks=2)
def test_the_running_strategy_may_be_among_the_hyperparameters(tmp_path):
    strategy = FSDPExtStrategy(**{**v2.options(), "state_dict_type": "full"})
    fitted(v2.Tiny(strategy), strategy, callbacks=ModelCheckpoint(tmp_path, "a"), enable_checkpointing=True)
    saved = torch.load(tmp_path / "a.ckpt", weights_only=False)
    assert_same(weights(saved["hyper_parameters"]["strategy"].lightning_module), dict(saved["state_dict"]))
