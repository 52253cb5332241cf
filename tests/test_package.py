"""The package as it is installed: the wheel that is built from the sdist, used far from the checkout."""

import ast
import email
import os
import re
import shutil
import subprocess
import sys
import zipfile
from pathlib import Path

import pytest

from lightning_fsdp_ext.callbacks import GradientMonitor
from tests.support.harness import TIMEOUT

ROOT = Path(__file__).parents[1]
NAMES = ["fsdp_ext", "fsdp_ext_cpu_offload", "fsdp_ext_notebook", "fsdp_ext_spawn"]

TRAIN = """
import pathlib, runpy, sys, lightning as L, torch, lightning_fsdp_ext

class Line(L.LightningModule):
    def __init__(self):
        super().__init__()
        self.layer = torch.nn.Linear(128, 1, bias=False)
    def training_step(self, batch):
        self.log("ranks", float(self.trainer.world_size))
        return (self.layer(batch) - 3).square().sum()
    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), lr=0.5)

module = Line()
trainer = L.Trainer(strategy="fsdp_ext_notebook", accelerator="cpu", devices=2, max_epochs=2)
trainer.fit(module, torch.utils.data.DataLoader(torch.eye(128), batch_size=64))
outcome = lightning_fsdp_ext.__file__, trainer.callback_metrics["ranks"].item(), module.layer.weight.mean().item()
pathlib.Path("outcome").write_text(ascii(outcome))

sys.argv[1:] = ["--help"]  # in this process, since another would spend seconds importing torch
runpy.run_module("lightning_fsdp_ext", run_name="__main__")
"""

IMPORT = """
import atexit, logging, os, random, signal, sys, threading, warnings
import lightning as L, torch, torch.distributed.checkpoint, torch.distributed.fsdp
from lightning.pytorch.strategies import DDPStrategy, StrategyRegistry

def state():
    patchable = torch.Tensor, torch.nn.Module, torch.optim.Optimizer, torch.distributed.ProcessGroup, torch.distributed
    return {
        "attributes": [{key: id(value) for key, value in vars(owner).items() if callable(value)}
                       for owner in (*patchable, torch, L.Trainer, L.LightningModule, DDPStrategy)],
        "environment": dict(os.environ),
        "files": os.listdir(),
        "random numbers": (random.getstate(), torch.get_rng_state().tolist()),
        "threads": (threading.enumerate(), torch.get_num_threads()),
        "signals": [signal.getsignal(number) for number in signal.valid_signals()],
        "exit handlers": atexit._ncallbacks(),
        "warnings": list(warnings.filters),
        "logging": (list(logging.root.handlers), logging.root.level),
        "devices": (torch.distributed.is_initialized(), torch.cuda.is_initialized()),
        "list operators": list(torch.utils._foreach_utils._foreach_supported_types),
        "operators": set(torch.library._impls),
        "extras": {"jsonargparse", "matplotlib", "peft", "pytorch_lightning", "transformers"} & set(sys.modules),
    }

before, names = state(), set(StrategyRegistry)
import lightning_fsdp_ext, lightning_fsdp_ext.callbacks
print(([key for key, value in state().items() if value != before[key]], sorted(set(StrategyRegistry) - names)))
"""

WITHOUT_FSDP1 = """
import pathlib, sys, torch, torch._dynamo, torch.distributed.checkpoint, torch.distributed.fsdp as fsdp

# torch's own users of FSDP1 have been imported by now. A torch without it would have mended those.
fsdp2 = "torch.distributed.fsdp._fully_shard"
for name, value in list(vars(fsdp).items()):
    home = value.__name__ if isinstance(value, type(fsdp)) else getattr(value, "__module__", fsdp2)
    if home.startswith("torch.distributed.fsdp.") and not home.startswith(fsdp2):
        delattr(fsdp, name)
for name in list(sys.modules):
    if name.startswith("torch.distributed.fsdp.") and not name.startswith(fsdp2):
        sys.modules[name] = None  # importing it raises
assert hasattr(fsdp, "fully_shard")
assert not {"FullyShardedDataParallel", "ShardingStrategy", "CPUOffload", "MixedPrecision", "wrap"} & set(vars(fsdp))

import lightning as L, lightning_fsdp_ext, lightning_fsdp_ext.callbacks, lightning_fsdp_ext.pl
from lightning.pytorch.cli import LightningCLI

class Line(L.LightningModule):
    def configure_model(self):
        self.layer = torch.nn.Linear(128, 1, bias=False)
    def training_step(self, batch):
        return (self.layer(batch) - 3).square().sum()
    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), lr=0.5)
    def train_dataloader(self):
        return torch.utils.data.DataLoader(torch.eye(128), batch_size=64)

pathlib.Path("given.yaml").write_text('''
trainer:
  accelerator: cpu
  devices: 2
  max_epochs: 2
  strategy:
    class_path: lightning_fsdp_ext.FSDPExtStrategy
    init_args:
      start_method: fork
      auto_wrap_policy: [torch.nn.Linear]
      sharding_strategy: shard_grad_op
      backward_prefetch: backward_post
      cpu_offload: true
      mixed_precision: {reduce_dtype: fp32}
''')
cli = LightningCLI(Line, args=["fit", "--config=given.yaml"])
strategy = cli.trainer.strategy
dtype = str(strategy.mixed_precision.reduce_dtype)
options = strategy.sharding_strategy.name, strategy.cpu_offload.offload_params, dtype

alone = Line()
L.Trainer(strategy="fsdp_ext", accelerator="cpu", devices=1, max_epochs=1).fit(alone)
fabric = L.Fabric(strategy="fsdp_ext", accelerator="cpu", devices=1)
fabric.launch()
with fabric.init_module():
    fabric_layer = torch.nn.Linear(1, 1)
fabric.backward(fabric.setup(fabric_layer)(torch.ones(1)).sum())
pathlib.Path("outcome").write_text(ascii((options, [each.layer.weight.mean().item() for each in (cli.model, alone)])))
"""


def python(*args, cwd, path=""):
    loopback = "lo0" if sys.platform == "darwin" else "lo"
    env = {**os.environ, "PYTHONPATH": str(path), "GLOO_SOCKET_IFNAME": loopback, "PYTHONUTF8": "1"}
    result = subprocess.run(
        [sys.executable, *args], cwd=cwd, env=env, capture_output=True, encoding="utf-8", timeout=TIMEOUT
    )
    assert result.returncode == 0, result.stdout + result.stderr
    return result


@pytest.fixture(scope="module")
def site(tmp_path_factory):
    """The unpacked wheel. It is built in a copy, since an earlier build's list of files would hide an omission."""
    source, site = tmp_path_factory.mktemp("source"), tmp_path_factory.mktemp("site")
    for path in ROOT.iterdir():
        if path.is_file():
            shutil.copy(path, source)
        elif (path / "__init__.py").exists():
            shutil.copytree(path, source / path.name, ignore=shutil.ignore_patterns("__pycache__"))
    python("-m", "build", "--no-isolation", cwd=source)  # the sdist, and the wheel from that
    (wheel,) = source.glob("dist/*.whl")
    with zipfile.ZipFile(wheel) as archive:
        archive.extractall(site)
    return site


def test_the_wheel_holds_every_module_and_nothing_else(site):
    modules = {path.relative_to(ROOT) for path in ROOT.glob("lightning_fsdp_ext/**/*.py")}
    files = {path.relative_to(site) for path in site.rglob("*") if path.is_file()}
    shipped = {path for path in files if not path.parts[0].endswith(".dist-info") and path.suffix != ".pyc"}
    assert shipped == modules | {Path("lightning_fsdp_ext/py.typed")}


def test_the_wheel_trains_on_two_ranks_and_its_command_answers(site, tmp_path):
    printed = python("-c", TRAIN, cwd=tmp_path, path=site).stdout
    file, ranks, weight = ast.literal_eval((tmp_path / "outcome").read_text())
    assert Path(file).is_relative_to(site)
    assert ranks == 2
    assert weight == pytest.approx(2.25, abs=0.01)  # each step halves the way from about 0 to 3
    assert "export" in printed.partition("usage: python -m lightning_fsdp_ext")[2]


def test_importing_only_registers_the_names(site, tmp_path):
    assert ast.literal_eval(python("-c", IMPORT, cwd=tmp_path, path=site).stdout) == ([], NAMES)


def test_it_imports_reads_yaml_and_trains_on_a_torch_without_fsdp1(tmp_path):
    python("-c", WITHOUT_FSDP1, cwd=tmp_path, path=ROOT)
    options, weights = ast.literal_eval((tmp_path / "outcome").read_text())
    assert options == ("SHARD_GRAD_OP", True, "torch.float32")
    assert weights == pytest.approx([2.25, 3], abs=0.01)


def test_a_missing_extra_names_the_command_that_brings_it(site, monkeypatch):
    monkeypatch.setitem(sys.modules, "matplotlib", None)
    with pytest.raises(ModuleNotFoundError) as error:
        GradientMonitor(heat_map=True)
    (extra,) = re.findall(r'pip install "\S+\[(\w+)\]"', str(error.value))
    (metadata,) = site.glob("*.dist-info/METADATA")
    needs = email.message_from_bytes(metadata.read_bytes()).get_all("Requires-Dist")
    assert [need.partition("; ")[2] for need in needs if need.startswith("matplotlib")] == [f'extra == "{extra}"']
