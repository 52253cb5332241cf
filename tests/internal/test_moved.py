"""What a stored or copied strategy holds, and the table of old names. Never regenerate the fixtures."""

import copy
import pickle
import pkgutil
import subprocess
import sys
from datetime import timedelta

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
from tests.support.harness import TIMEOUT, distributed
from tests.support.parity import assert_close, assert_like_ddp, ddp, ours
from tests.support.stored import FIXTURE, PACKAGES, STABLE_NAMES, fitted, load, our_names_in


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


def assert_has_the_saved_options(strategy):
    assert strategy._config.as_arguments() == FSDPExtStrategy(**v2.options())._config.as_arguments()
    assert strategy.sharding_strategy is ShardingStrategy.SHARD_GRAD_OP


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
    result = subprocess.run(command, env=ENVIRONMENT, capture_output=True, text=True, timeout=TIMEOUT)
    assert result.returncode == 0, result.stderr
    for found, expected in zip(eval(result.stdout), lasting, strict=True):
        assert expected is None or found == f"{expected.__module__}.{expected.__qualname__}"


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
