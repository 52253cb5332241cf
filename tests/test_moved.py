"""Stored files open: those of earlier releases now, and today's in later releases. Never regenerate the fixtures."""

import copy
import importlib
import io
import pickle
import pkgutil
import subprocess
import sys
from datetime import timedelta
from pathlib import Path

import lightning as L
import pytest
import torch
from lightning.pytorch.callbacks import ModelCheckpoint, WeightAveraging
from lightning.pytorch.cli import LightningCLI
from torch.distributed.fsdp import CPUOffload, ShardingStrategy

import lightning_fsdp_ext
from lightning_fsdp_ext import FSDPExtStrategy, MixedPrecisionPolicy, _moved, fabric
from lightning_fsdp_ext.callbacks import ExactResume, GradientMonitor
from lightning_fsdp_ext.pickled import JointUpdate
from tests.checkpoint.fixtures import v2
from tests.support import fabric as fabrics
from tests.support.checkpoints import FORMATS, assert_same, saved_state, state
from tests.support.commands import ENVIRONMENT, run_here
from tests.support.harness import distributed
from tests.support.parity import assert_close, assert_like_ddp, ddp, ours, trainer, weights

FIXTURE = Path(__file__).parent / "checkpoint" / "fixtures" / "v1-objects.pt"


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
def test_a_pickled_strategy_keeps_its_options_and_trains():
    strategy = torch.load(FIXTURE, weights_only=False)["strategy"]
    assert strategy.sharding_strategy is ShardingStrategy.SHARD_GRAD_OP and strategy.cpu_offload == CPUOffload(True)
    assert (
        strategy.mixed_precision == MixedPrecisionPolicy(reduce_dtype="fp32") and strategy.state_dict_type == "sharded"
    )
    config = strategy._config
    assert (config.backward_prefetch, config.accumulation, config.gather_budget) == ("BACKWARD_POST", "local", 4096)
    assert_like_ddp(strategy=lambda: strategy)


@distributed(ranks=2)
def test_what_was_pickled_during_fit_opens_and_trains():
    objects = torch.load(FIXTURE.with_name("during-fit.pt"), weights_only=False)
    assert torch.allclose(objects["module"](torch.ones(1, 5)), objects["output"])
    assert_like_ddp(strategy=lambda: objects["strategy"], callbacks=lambda: [copy.deepcopy(objects["resume"])])


# Written by release 3fdcd3d.


def load(name):
    return torch.load(FIXTURE.with_name(name), weights_only=False)


def assert_has_the_saved_options(strategy):
    assert strategy._config.as_arguments() == FSDPExtStrategy(**v2.options())._config.as_arguments()
    assert strategy.sharding_strategy is ShardingStrategy.SHARD_GRAD_OP


def fitted(module, strategy, path=None, **options):
    fitter = trainer(strategy, **options)
    fitter.fit(module, ckpt_path=path, weights_only=False)
    return fitter


def assert_trains_like_ddp(module, strategy):
    expected = fitted(copy.deepcopy(module), ddp()).lightning_module
    assert_close(weights(fitted(module, strategy).lightning_module), weights(expected))


@FORMATS
@distributed(ranks=2)
def test_a_checkpoint_with_a_strategy_among_its_hyperparameters_resumes(kind):
    path = FIXTURE.with_name(f"v2-{kind}.ckpt")
    saved = lightning_fsdp_ext.load_checkpoint(path, weights_only=False)["hyper_parameters"]
    assert saved["policy"] == MixedPrecisionPolicy(reduce_dtype="fp32")
    assert_has_the_saved_options(saved["strategy"])
    assert_same(state(fitted(v2.Tiny(), ours(auto_wrap_policy="auto"), path)), saved_state(load("v2-full.ckpt")))
    expected = fitted(v2.Tiny(), ddp(), FIXTURE.with_name("v2-full.ckpt"), max_epochs=2)
    resumed = fitted(v2.Tiny(), saved["strategy"], path, max_epochs=2)
    assert resumed.global_step == 4
    assert_close(state(resumed), state(expected))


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


def test_strategies_that_a_trainer_has_used_keep_their_options_and_module():
    objects = load("v2-after-fit.pt")
    assert_has_the_saved_options(objects["strategy"])
    assert objects["strategy"].lightning_module(v2.INPUT).shape == (1, 3)
    assert type(objects["spawning"].launcher) is lightning_fsdp_ext.pickled.SpawnLauncher
    assert our_names_in(objects) <= STABLE_NAMES


@distributed(ranks=2)
def test_fabrics_strategy_and_module_train():
    objects = load("v2-fabric.pt")
    assert torch.allclose(objects["model"](v2.INPUT), objects["output"])
    assert_has_the_saved_options(objects["strategy"])
    assert_has_the_saved_options(objects["used"])
    assert our_names_in(objects) <= STABLE_NAMES

    def program(launched):
        return fabrics.program(launched, lambda: copy.deepcopy(objects["model"].module), window=2)

    fabrics.assert_like_ddp(program, strategy=lambda: objects["strategy"])


@distributed(ranks=2)
def test_a_saved_configuration_trains(tmp_path):
    made = []
    arguments = "fit", f"--config={FIXTURE.with_name('v2-config.yaml')}", f"--trainer.default_root_dir={tmp_path}"
    run_here(lambda: made.append(LightningCLI(v2.Tiny)), *arguments)
    assert_has_the_saved_options(made[0].trainer.strategy)
    assert made[0].trainer.global_step == 2
    if torch.distributed.get_rank() == 0:
        saved_again = (tmp_path / "config.yaml").read_text().split()
        assert {word for word in saved_again if word.startswith("lightning_fsdp_ext")} == {
            "lightning_fsdp_ext.FSDPExtStrategy",
            "lightning_fsdp_ext.callbacks.ExactResume",
            "lightning_fsdp_ext.callbacks.GradientMonitor",
        }


def test_a_policy_in_a_released_checkpoint_can_be_allowed_by_its_class():
    file = io.BytesIO()
    torch.save(MixedPrecisionPolicy("bf16"), file)
    assert b"lightning_fsdp_ext.options\nMixedPrecisionPolicy" in file.getvalue()
    with torch.serialization.safe_globals([MixedPrecisionPolicy]):
        assert torch.load(io.BytesIO(file.getvalue()), weights_only=True) == MixedPrecisionPolicy("bf16")


COLD_START = """
import pickle, sys
found = [pickle.loads(f"c{module}\\n{name}\\n.".encode()) for module, name in eval(sys.argv[1])]
print([f"{each.__module__}.{each.__qualname__}" for each in found])
"""


def test_every_old_name_unpickles_before_the_package_is_imported():
    names = []
    lasting = []
    for (module, name), target in reversed(_moved.OLD_NAMES.items()):  # the deepest module that is gone comes first
        has_two_copies = module.startswith(_moved.LIGHTNING_MODULES)
        for package in PACKAGES if has_two_copies else PACKAGES[:1]:
            names.append((f"{package}.{module}", name))
            lasting.append(target and pkgutil.resolve_name(f"{package}:{target}"))
    command = [sys.executable, "-c", COLD_START, repr(names)]
    result = subprocess.run(command, env=ENVIRONMENT, capture_output=True, text=True, timeout=180)
    assert result.returncode == 0, result.stderr
    for found, expected in zip(eval(result.stdout), lasting, strict=True):
        assert expected is None or found == f"{expected.__module__}.{expected.__qualname__}"


# What is written today.

PACKAGES = ("lightning_fsdp_ext", "lightning_fsdp_ext.pl")
# Users' files hold these names. Add to them, but never change or remove one.
STABLE_NAMES = {
    "lightning_fsdp_ext.options.MixedPrecisionPolicy",
    *(f"lightning_fsdp_ext.pickled.{name}" for name in ("HeatMap", "Histogram", "Inert", "Statistics")),
    *(
        f"{package}.{name}"
        for package in PACKAGES
        for name in (
            "FSDPExtStrategy",
            "callbacks.BatchSizeFinder",
            "callbacks.ExactResume",
            "callbacks.GradientMonitor",
            "fabric.FSDPExtStrategy",
            "pickled.JointUpdate",
            "pickled.PlainModule",
            "pickled.Point",
            "pickled.SpawnLauncher",
            "pickled.SyncControl",
            "pickled.clip_grad_norm_",
            "pickled.clip_gradients",
            "pickled.link_checkpoint",
            "pickled.no_sync",
            "pickled.set_up_average",
        )
    ),
}


def our_names_in(value):
    """The package's classes and functions that a pickle of `value` names. The pickle must also open."""
    names = set()

    class Recording(pickle.Unpickler):
        def find_class(self, module, name):
            names.add(f"{module}.{name}")
            return super().find_class(module, name)

    Recording(io.BytesIO(pickle.dumps(value))).load()
    return {name for name in names if name.startswith("lightning_fsdp_ext")}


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
def test_what_is_pickled_during_and_after_fit_names_nothing_private(tmp_path):
    monitor, averaging, resume = GradientMonitor(1), WeightAveraging(), ExactResume()
    linking = ModelCheckpoint(tmp_path, save_last="link")
    names = set()

    class Pickling(L.Callback):
        def setup(self, trainer, module, stage):
            names.update(our_names_in(averaging))

        def on_before_optimizer_step(self, trainer, module, optimizer):
            # The strategy does this itself where the model is on a GPU and its average on the host.
            update = JointUpdate(averaging._average_model.update_parameters)
            objects = trainer.strategy, trainer.model, optimizer, monitor, averaging, update, linking
            names.update(our_names_in(objects))

    callbacks = [monitor, Pickling(), averaging, linking, resume]  # after the monitor's hook, before the average's
    fitter = fitted(v2.Tiny(), FSDPExtStrategy(**v2.options()), callbacks=callbacks, enable_checkpointing=True)
    names.update(our_names_in((fitter.strategy, fitter.lightning_module, monitor, averaging, linking, resume)))
    launched = fabrics.launched(fabric.FSDPExtStrategy(**v2.options()))
    names.update(our_names_in((launched.setup(v2.Tiny().net), launched.strategy)))
    assert names <= STABLE_NAMES
    unused = {"Histogram", "SpawnLauncher", "clip_grad_norm_", "no_sync"}
    assert set(lightning_fsdp_ext.pickled.__all__) - {name.rpartition(".")[2] for name in names} == unused


class OwnConstructor:
    def __init__(self, size, *, label):
        super().__init__(gather_budget=size, timeout=timedelta(seconds=77), find_unused_parameters=True)
        self.label = label


class OwnStrategy(OwnConstructor, FSDPExtStrategy):
    pass


class OwnFabricStrategy(OwnConstructor, fabric.FSDPExtStrategy):
    pass


@pytest.mark.parametrize("duplicate", [lambda value: pickle.loads(pickle.dumps(value)), copy.deepcopy, copy.copy])
@pytest.mark.parametrize(("kind", "owner"), [(OwnStrategy, L.Trainer), (OwnFabricStrategy, L.Fabric)])
def test_a_copy_of_a_subclass_keeps_its_attributes_and_all_that_lightning_gave_it(kind, owner, duplicate):
    strategy = kind("1KiB", label="mine")
    owner(strategy=strategy, accelerator="cpu", devices=2, num_nodes=3, precision="bf16-mixed")
    strategy.state_dict_type = "sharded"
    strategy.later = [1]
    twin = duplicate(strategy)
    assert type(twin) is kind
    assert vars(twin).keys() == vars(strategy).keys()
    assert (twin.label, twin.later, twin.state_dict_type) == ("mine", [1], "sharded")
    assert twin._config.as_arguments() == strategy._config.as_arguments()
    assert (twin._timeout, twin._unneeded) == (timedelta(seconds=77), {"find_unused_parameters": True})
    assert (twin.world_size, twin.parallel_devices) == (6, strategy.parallel_devices)
    assert twin._checkpointer is not strategy._checkpointer


def test_a_copy_of_a_module_that_holds_its_strategy_selects_its_own_submodules():
    module = v2.Tiny()
    module.strategy = FSDPExtStrategy(ignored_modules=iter([module.net[1]]))
    module.strategy.connect(module)
    for twin in (copy.deepcopy(module), pickle.loads(pickle.dumps(module))):
        assert twin.strategy.lightning_module is twin
        assert twin.strategy._config.ignored_modules.names(twin) == ("net.1",)


@distributed(ranks=2)
def test_the_running_strategy_may_be_among_the_hyperparameters(tmp_path):
    strategy = FSDPExtStrategy(**{**v2.options(), "state_dict_type": "full"})
    fitted(v2.Tiny(strategy), strategy, callbacks=ModelCheckpoint(tmp_path, "a"), enable_checkpointing=True)
    saved = torch.load(tmp_path / "a.ckpt", weights_only=False)
    assert_same(weights(saved["hyper_parameters"]["strategy"].lightning_module), dict(saved["state_dict"]))
