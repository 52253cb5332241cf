"""The fine-tuning example: tiny models that the tests make."""

import os
import re
import runpy
import shutil
import sys
from functools import partialmethod
from pathlib import Path
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from torch.utils.data import DistributedSampler

from examples.data import Windows
from tests.support.commands import (
    assert_printed_config_loads_again,
    configs,
    exit_of,
    metrics,
    run_package,
)
from tests.support.finetune import EPOCHS, MODES, PROMPT, exported, fit, main, trained_tokenizer
from tests.support.harness import distributed
from tests.support.parity import assert_close
from tests.support.quantised import cpu_with_avx512_bf16

pytest_plugins = ["tests.support.finetune"]


@torch.no_grad()
def validation_loss(name, text):
    """By Hugging Face alone, on the batch of two that each of two ranks validates."""
    from transformers import AutoModelForCausalLM, AutoTokenizer

    tokens = AutoTokenizer.from_pretrained(name)(text.read_text("utf-8-sig"), return_tensors="pt")["input_ids"][0]
    windows = Windows(tokens, context=8, batch_size=2).val_windows[:4]
    return AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32)(windows, labels=windows).loss.item()


def assert_from_pretrained_gives_the_last_validation(folder, run, text):
    assert validation_loss(folder, text) == pytest.approx(metrics(run)["val_loss"][-1], rel=1e-5)


@pytest.mark.parametrize("mode", ["finetune", "lora", "qlora"])
@distributed(ranks=2)
def test_it_trains_and_samples_as_under_ddp(mode, tiny, text, tmp_path):
    ours, ddp = tmp_path / "ours", tmp_path / "ddp"
    options = [*EPOCHS, "--trainer.callbacks.every_n_steps=1"]
    with cpu_with_avx512_bf16(True):
        samples = fit(mode, tiny, text, ours, *options)
    with cpu_with_avx512_bf16(False):
        expected = fit(mode, tiny, text, ddp, *options, "--trainer.strategy=ddp")
    assert samples == expected
    assert_close(metrics(ours), metrics(ddp))
    assert_close(exported(ours), exported(ddp))
    assert len(metrics(ours)["loss"]) == 4 and max(metrics(ours)["grad_norm/total"]) > 1, "clipping never acted"
    assert all(("lora_" in key) == (mode != "finetune") for key in exported(ours))
    if dist.get_rank() == 0:
        assert len(samples) == 3 and all(sample.startswith(PROMPT) for sample in samples)
    if dist.get_rank() == 0 and mode != "qlora":  # whose adapters were trained on other weights than the files'
        assert_from_pretrained_gives_the_last_validation(ours / "model", ours, text)


@distributed(ranks=2)
def test_under_bf16_mixed_the_loss_follows_ddps(tiny, text, tmp_path):
    def losses(name, *args):
        fit("finetune", tiny, text, tmp_path / name, *EPOCHS, "--trainer.precision=bf16-mixed", *args)
        return metrics(tmp_path / name)["loss"]

    expected, cast = losses("ddp", "--trainer.strategy=ddp"), losses("cast", *configs("cast_all"))
    assert_close(losses("ours"), expected)
    assert cast != expected and cast == pytest.approx(expected, rel=torch.finfo(torch.bfloat16).eps)


@MODES
@pytest.mark.filterwarnings("ignore:The dirpath has changed", "ignore:The checkpoint was saved by 2 ranks")
def test_a_sharded_checkpoint_resumes_on_another_number_of_ranks(mode, tiny, text, tmp_path):
    each_epoch = [f"dirpath={tmp_path}", "filename={epoch}", "save_top_k=-1", "save_on_train_epoch_end=true"]
    saving = ["--trainer.callbacks+=ModelCheckpoint", *(f"--trainer.callbacks.{option}" for option in each_epoch)]
    _fit(layout=(2, "direct"), args=(mode, tiny, text, tmp_path / "two", *EPOCHS, *saving))
    assert (tmp_path / "epoch=0.ckpt" / ".metadata").is_file()
    # One rank with twice the batch sees the same windows in each step.
    resuming = [f"--ckpt_path={tmp_path / 'epoch=0.ckpt'}", "--data.batch_size=4"]
    _fit(layout=(1, "direct"), args=(mode, tiny, text, tmp_path / "one", *EPOCHS, *resuming))
    assert_close(metrics(tmp_path / "one")["loss"], metrics(tmp_path / "two")["loss"][2:])
    assert_close(exported(tmp_path / "one"), exported(tmp_path / "two"))


@distributed()
def _fit(args):
    # Lightning shuffles a resumed epoch as if it were the first, under any strategy.
    with mock.patch.object(DistributedSampler, "set_epoch", lambda *args: None):
        fit(*args)


def test_the_export_command_gives_the_same_model(tiny, text, tmp_path):
    run = tmp_path / "run"
    _fit(layout=(2, "direct"), args=("finetune", tiny, text, run, *EPOCHS, *configs("least_memory", "nodes")))
    folder = shutil.copytree(run / "model", run / "copy", ignore=shutil.ignore_patterns("*.safetensors"))
    run_package("export", run / "checkpoints/last.ckpt", folder / "model.safetensors", "--strip-prefix=model")
    assert_from_pretrained_gives_the_last_validation(folder, run, text)


@pytest.fixture
def downloaded():
    """The name of a tiny GPT-2 that lies in the Hub client's cache, as it does after a download."""
    import transformers as hf

    repository = Path(os.environ["HF_HUB_CACHE"], "models--some--gpt2")
    commit = "0" * 40
    (repository / "refs").mkdir(parents=True)
    (repository / "refs" / "main").write_text(commit)
    tokenizer = trained_tokenizer()
    special = {"bos_token_id": tokenizer.bos_token_id, "eos_token_id": tokenizer.eos_token_id}
    config = hf.GPT2Config(vocab_size=len(tokenizer), n_embd=32, n_layer=2, n_head=2, initializer_range=0.3, **special)
    torch.manual_seed(0)
    hf.GPT2LMHeadModel(config).save_pretrained(repository / "snapshots" / commit)
    tokenizer.save_pretrained(repository / "snapshots" / commit)
    return "some/gpt2"


@distributed(ranks=2, transports=["direct"])
@pytest.mark.filterwarnings("ignore:fan_in_fan_out is set to False")
def test_a_model_with_a_name_on_the_hub_learns_with_lora(downloaded, text, tmp_path):
    run = tmp_path / "run"
    steps = ["--trainer.max_steps=2", "--trainer.val_check_interval=4", "--trainer.num_sanity_val_steps=0"]
    samples = fit("lora", downloaded, text, run, *steps, "--model.learning_rate=0.03")
    if dist.get_rank() == 0:
        assert samples[0].startswith(PROMPT)
        assert_from_pretrained_gives_the_last_validation(run / "model", run, text)
    else:
        assert metrics(run)["val_loss"][-1] < validation_loss(downloaded, text) - 0.1


def test_weights_in_several_parts_are_all_downloaded(tiny, tmp_path, monkeypatch):
    from huggingface_hub.errors import RemoteEntryNotFoundError
    from transformers import AutoModelForCausalLM

    from examples.finetune import pretrained

    model, hub = AutoModelForCausalLM.from_pretrained(tiny, dtype=torch.float32), tmp_path / "hub"
    model.save_pretrained(hub, max_shard_size="10KB")

    def download(name, file):
        if not (hub / file).exists():
            raise RemoteEntryNotFoundError(file, response=mock.MagicMock())
        return shutil.copy(hub / file, tmp_path)

    monkeypatch.setattr(pretrained, "hf_hub_download", download)
    loaded = AutoModelForCausalLM.from_pretrained(pretrained.locate("some/parts"))
    assert len(list(tmp_path.glob("*.safetensors"))) > 1
    assert_close([param.detach().cpu() for param in loaded.parameters()], list(model.parameters()))


def test_a_failed_download_says_why(tiny, monkeypatch):
    from huggingface_hub.errors import LocalEntryNotFoundError

    from examples.finetune import pretrained

    def download(name, file):
        if file.endswith(".safetensors"):
            raise LocalEntryNotFoundError("Check your connection.") from OSError("Connection reset by peer")
        return tiny / file

    monkeypatch.setattr(pretrained, "hf_hub_download", download)
    with pytest.raises(ValueError, match=r"cannot be downloaded: Check your connection[.] Connection reset by peer"):
        pretrained.locate("some/unreachable")


@pytest.mark.parametrize(
    ("argument", "reason"),
    [
        ("--model.name=./no/such folder", "model.name='./no/such folder' is no folder"),
        ("--model.name=~", "needs a config.json and a model.safetensors"),
        ("--model.lora_rank=-1", "model.lora_rank must be 0 or more"),
        ("--model.quantise=true", "model.quantise needs a model.lora_rank"),
        ("--data.context=5000", "data.context=5000 is more than the 2048 positions"),
        ("--data.context=2000", "tokens, and a context of 2000 needs 20001"),
        ("--data.path=~/none.txt", "'~/none.txt' cannot be read: No such file"),
    ],
)
def test_bad_input_is_a_one_line_error(argument, reason, tiny, text, tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path))
    good = [*configs("finetune"), f"--model.name={tiny}", f"--data.path={text}"]
    (line,) = exit_of(main, "fit", *good, argument).splitlines()
    assert reason in line


def test_a_missing_package_names_the_extra(monkeypatch):
    monkeypatch.setitem(sys.modules, "peft", None)
    with pytest.raises(SystemExit, match=re.escape('needs peft. Run: pip install ".[finetune]"')):
        runpy.run_module("examples.finetune", run_name="__main__")


@MODES
def test_printed_config_loads_again(mode, tmp_path):
    def as_module():
        runpy.run_module("examples.finetune", run_name="__main__")

    assert_printed_config_loads_again(as_module, configs("finetune", mode), tmp_path)


@distributed(ranks=2, transports=["direct"])
def test_the_compile_switch_makes_one_graph_for_training_and_one_for_validation(tiny, text, tmp_path):
    graphs = []

    def backend(graph, inputs):
        graphs.append(torch.is_grad_enabled())
        return graph

    torch.compiler.reset()
    with mock.patch.object(torch.nn.Module, "compile", partialmethod(torch.nn.Module.compile, backend=backend)):
        fit("finetune", tiny, text, tmp_path / "run", *EPOCHS, "--model.compile=true")
    assert sorted(graphs) == [False, True]
