"""The manual against the product: its samples run, its links resolve, and its reference is complete."""

import ast
import inspect
import math
import os
import re
import shlex
import subprocess
import sys
import tempfile
import warnings
from contextlib import contextmanager
from pathlib import Path

import lightning as L
import pytest
import torch
import torch.distributed as dist
import yaml
from lightning.pytorch.callbacks import ModelCheckpoint
from lightning.pytorch.cli import LightningArgumentParser
from lightning.pytorch.strategies import Strategy, StrategyRegistry
from safetensors.torch import save_file
from torch import nn

import lightning_fsdp_ext
from lightning_fsdp_ext import FSDPExtStrategy, callbacks
from tests.support import experts
from tests.support.commands import ENVIRONMENT, run_package
from tests.support.harness import TIMEOUT, distributed, on_cpus_and_gpus
from tests.support.parity import SGD, Task, assert_close, build, ddp, loader, ours, trainer, weights

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", ROOT / "CONTRIBUTING.md", *sorted(ROOT.glob("docs/*.md"))]
REFERENCE = ROOT / "docs" / "reference.md"
TUTORIAL = ROOT / "docs" / "tutorial.md"
PUBLIC = {name: getattr(module, name) for module in (lightning_fsdp_ext, callbacks) for name in module.__all__}
FENCE = re.compile(r"^ *```(\w*)\n(.*?)^ *```$", re.MULTILINE | re.DOTALL)


def read(page):
    return page.read_text(encoding="utf-8")


def prose(page):
    return FENCE.sub("", read(page))


def samples(*languages):
    """A diff counts as the code that it ends with."""
    for page in (page for page in PAGES if page != TUTORIAL):  # which runs as a whole
        for number, (language, code) in enumerate(FENCE.findall(read(page)), 1):
            if language in languages:
                code = re.sub(r"(?m)^-.*\n|^[+ ]", "", code) if language == "diff" else code
                yield pytest.param(inspect.cleandoc("\n" + code), id=f"{page.stem}-{number}")


class MyModule(Task):
    """The reader's own module."""

    def __init__(self):
        super().__init__()
        self.head = nn.Linear(3, 3)

    def forward(self, x):
        return self.head(self.net(x))


class MyLanguageModel(L.LightningModule):
    """The reader's module for a sample that builds a Hugging Face model."""

    def __init__(self):
        super().__init__()
        self.model = None

    def training_step(self, batch):
        tokens = batch[0].argsort()
        return self.model(tokens, labels=tokens).loss

    def configure_optimizers(self):
        return SGD(self.parameters())


def small_trainer(strategy, **options):
    return trainer(strategy, **{"max_steps": 10, "max_epochs": -1, **options})


def surroundings(code):
    """The names and files that a sample takes for granted."""
    names = {**PUBLIC, "torch": torch, "Callback": L.Callback, "MyModule": MyModule, "loader": loader()}
    names |= {"Trainer": small_trainer, "trainer": small_trainer(ours())}
    if "expert_parallel" in code:
        names["MyModule"] = experts.task()
    if "last.ckpt" in code:
        earlier = trainer(ours(state_dict_type="sharded"))
        earlier.fit(MyModule(), loader(1))
        earlier.save_checkpoint("last.ckpt")
    if "weights.safetensors" in code:
        if dist.get_rank() == 0:
            save_file(MyModule().state_dict(), "weights.safetensors")
        dist.barrier()
    if "AutoModelForCausalLM" in code:
        from transformers import AutoConfig, AutoModelForCausalLM

        config = AutoConfig.for_model("gpt2", vocab_size=5, n_positions=5, n_embd=8, n_layer=1, n_head=1)
        if dist.get_rank() == 0:
            AutoModelForCausalLM.from_config(config).save_pretrained("pretrained")
        dist.barrier()
        names |= {"AutoModelForCausalLM": AutoModelForCausalLM, "folder": "pretrained"}
    return names


@contextmanager
def shared_folder():
    with tempfile.TemporaryDirectory() as folder, pytest.MonkeyPatch.context() as patch:
        first = [folder]
        dist.broadcast_object_list(first)
        patch.chdir(first[0])
        yield
        dist.barrier()


def use(thing, kind=MyModule):
    """Train with what a sample made, since a hook that nobody calls would pass with any mistake in it."""
    module = kind()
    if isinstance(thing, L.Trainer):
        fitter = thing
    elif isinstance(thing, Strategy):
        fitter = small_trainer(thing, precision="bf16-mixed")
    elif inspect.isclass(thing) and issubclass(thing, L.Callback):
        fitter = small_trainer(ours(), callbacks=thing())
    elif inspect.isfunction(thing) and hasattr(L.LightningModule, thing.__name__):
        fitter, module = small_trainer("fsdp_ext"), type("Sample", (MyLanguageModel,), {thing.__name__: thing})()
    else:
        return
    fitter.fit(module, loader())
    assert isinstance(fitter.strategy, FSDPExtStrategy)
    assert fitter.global_step == 10
    assert all(value.isfinite().all() for value in weights(module).values())


@distributed(ranks=2, transports=["direct"])
@pytest.mark.parametrize("code", list(samples("python", "diff")))
def test_python_runs(code):
    with shared_folder():
        names = surroundings(code)
        for statement in ast.parse(code).body:
            if isinstance(statement, ast.Expr):
                use(eval(ast.unparse(statement), names))
                continue
            before = dict(names)
            exec(ast.unparse(statement), names)
            if not isinstance(statement, (ast.Import, ast.ImportFrom)):
                for made in [value for name, value in names.items() if before.get(name) is not value]:
                    use(made, names["MyModule"])


@on_cpus_and_gpus()
def test_the_ema_recipe_is_sharded_and_gives_ddps_average_across_a_resume():
    (code,) = (code for _, code in FENCE.findall(read(ROOT / "docs" / "weight-averaging.md")) if "ShardedEMA" in code)
    names = {"Callback": L.Callback}
    exec(code, names)

    def fit(strategy, epochs, ckpt_path=None):
        module = build()
        ema = names["ShardedEMA"](decay=0.5)
        saver = ModelCheckpoint(type(strategy).__name__, filename="{epoch}", save_top_k=-1)
        fitter = trainer(strategy, max_epochs=epochs, callbacks=[ema, saver], enable_checkpointing=True)
        fitter.fit(module, loader(), ckpt_path=ckpt_path)
        return module, ema, saver.best_model_path

    with shared_folder(), warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Checkpoint directory .* exists")
        expected, _, _ = fit(ddp(), epochs=2)
        _, first, path = fit(ours(), epochs=1)
        assert all(type(average) is not torch.Tensor for average in first.averages.values())
        actual, resumed, _ = fit(ours(), epochs=2, ckpt_path=path)
        assert all(type(average) is not torch.Tensor for average in resumed.averages.values())
        assert_close(weights(actual), weights(expected))


@pytest.mark.parametrize("code", list(samples("yaml")))
def test_yaml_builds_its_trainer(code, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    config = yaml.safe_load(code)
    assert set(config) <= {"seed_everything", "trainer", "model", "data", "optimizer", "lr_scheduler", "ckpt_path"}
    parser = LightningArgumentParser(exit_on_error=False)
    parser.add_class_arguments(L.Trainer, "trainer")
    options = {**config.get("trainer", {}), "accelerator": "cpu", "devices": 1}
    built = parser.instantiate_classes(parser.parse_object({"trainer": options})).trainer
    classes = {type(part).__name__ for part in (built.strategy, *built.callbacks)}
    assert set(re.findall(r"class_path: lightning_fsdp_ext\S*\.(FSDPExtStrategy|GradientMonitor)", code)) <= classes


@distributed(ranks=2, transports=["direct"])
def test_the_export_commands_run():
    commands = re.findall(r"(?m)^python -m lightning_fsdp_ext (.*)", read(ROOT / "docs" / "checkpoints.md"))
    assert commands
    with shared_folder():
        module, fitter = MyLanguageModel(), trainer(FSDPExtStrategy(state_dict_type="sharded"))
        module.model = nn.Linear(5, 3)
        module.training_step = lambda batch: module.model(batch[0]).sum()
        fitter.fit(module, loader(1))
        fitter.save_checkpoint("last.ckpt")
        for arguments in map(shlex.split, commands if dist.get_rank() == 0 else ()):
            run_package(*arguments)
            assert lightning_fsdp_ext.load_checkpoint(arguments[2])["state_dict"]


@pytest.mark.parametrize("code", list(samples("sh")))
def test_commands_name_files_and_targets_that_exist(code):
    paths = re.findall(r"(?<![\w/])(?:configs|docs|examples|tests)/[\w./-]+", code)
    assert [path for path in paths if not (ROOT / path).exists()] == []
    targets = set(re.findall(r"(?m)^([\w-]+):", read(ROOT / "Makefile")))
    assert set(re.findall(r"(?m)^(?:\w+=\S+ )*make ([\w-]+)", code)) <= targets


def test_the_tutorial_runs_as_written(tmp_path):
    script, printed = tmp_path / "train.py", ""
    variables = {**ENVIRONMENT, "PATH": os.path.dirname(sys.executable) + os.pathsep + os.environ["PATH"]}
    for language, code in FENCE.findall(read(TUTORIAL)):
        if language == "python":
            script.write_text(code)
        elif language == "diff":
            old, new = (re.sub(rf"(?m)^\{sign}.*\n|^[-+ ]", "", code) for sign in "+-")
            assert old in script.read_text()
            script.write_text(script.read_text().replace(old, new))
        else:
            options = {"cwd": tmp_path, "env": variables, "encoding": "utf-8", "timeout": TIMEOUT}
            printed += subprocess.check_output(["sh", "-ec", code], **options)
    under_ddp, *sharded = map(float, re.findall(r"final loss: ([\d.]+)", printed))
    assert sharded == pytest.approx([under_ddp] * 2, abs=1e-4)
    assert len(re.findall(r"gradient: shape \(128, 32\), norm \d", printed)) == 1
    assert (tmp_path / "sine.ckpt").is_dir()
    assert float(re.findall(r"is about ([\d.]+)", printed)[0]) == pytest.approx(math.sin(1), abs=0.1)


def test_the_architecture_names_code_that_exists():
    def exists(path, names):
        folders = ROOT, ROOT / "lightning_fsdp_ext", ROOT / "lightning_fsdp_ext" / "engine"
        sources = [read(folder / path) for folder in folders if (folder / path).exists()]
        defined = re.findall(r"(?m)^ *(?:def |class )(\w+)|^(\w+)(?::.*)? =", "\n".join(sources))
        return sources and set(filter(None, names.split("."))) <= set(map("".join, defined))

    references = re.findall(r"`([\w/]+\.py):?([\w.]*)`", read(ROOT / "docs" / "architecture.md"))
    assert len(references) > 30 and [reference for reference in references if not exists(*reference)] == []


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.stem)
def test_links_resolve(page):
    def resolves(link):
        path, _, anchor = link.partition("#")
        target = page.parent / path if path else page
        return target.exists() and (not anchor or anchor in anchors(target))

    assert [link for link in re.findall(r"\]\((?!\w+:)([^)]+)\)", prose(page)) if not resolves(link)] == []


def anchors(page):
    return {
        re.sub(r"[^\w -]", "", title.lower()).replace(" ", "-") for title in re.findall(r"(?m)^#+ (.*)", prose(page))
    }


def page_about(name):
    """The page to which the reference's first table sends the reader."""
    (cell,) = re.findall(rf"(?m)^\| [^|]*`{name}`[^|]* \| ([^|]*) \|$", read(REFERENCE).partition("\n## ")[0])
    return read(REFERENCE.parent / link[1] if (link := re.search(r"\((.*\.md)", cell)) else REFERENCE)


@pytest.mark.parametrize("name", PUBLIC)
def test_the_reference_has_each_argument_and_its_default(name):
    page = page_about(name)
    words = set(re.findall(r"\w+", " ".join(re.findall(r"`([^`]+)`", FENCE.sub("", page)))))
    defaults = dict(re.findall(r"(?m)^\| `(\w+)` \| `([^`]+)` \|", page))
    is_error = isinstance(PUBLIC[name], type) and issubclass(PUBLIC[name], Exception)  # which takes only its message
    for argument in () if is_error else inspect.signature(PUBLIC[name]).parameters.values():
        assert argument.name in words
        if argument.name in defaults:
            assert ast.literal_eval(defaults[argument.name]) == argument.default, argument.name


def test_the_reference_has_each_registered_name():
    rows = re.findall(r"(?m)^\| `(fsdp_ext\w*)` \| `FSDPExtStrategy\((.*)\)` \|", read(REFERENCE))
    known = {name: entry["init_params"] for name, entry in StrategyRegistry.items() if name.startswith("fsdp_ext")}
    assert {name: eval(f"dict({arguments})") for name, arguments in rows} == known


@pytest.mark.parametrize("command", ["export", "plan"])
def test_the_reference_has_each_option_of_the_command(command, capsys):
    with pytest.raises(SystemExit):
        run_package(command, "--help")
    options = set(re.findall(r"--[\w-]+", capsys.readouterr().out))
    page = page_about(f"python -m lightning_fsdp_ext {command}")
    assert options - set(re.findall(r"`(--[\w-]+)", page)) == {"--help"}
