"""Checkpoints from other writers, for other readers, and from earlier versions."""

import os
import subprocess
import sys
import warnings
from functools import partial
from pathlib import Path

import pytest
import torch
from lightning.fabric.utilities.load import _load_distributed_checkpoint
from lightning.pytorch.strategies import ModelParallelStrategy
from lightning.pytorch.utilities.consolidate_checkpoint import _format_checkpoint
from safetensors.torch import load_file
from torch.distributed.checkpoint.format_utils import dcp_to_torch_save
from torch.distributed.fsdp import FullyShardedDataParallel, StateDictType, fully_shard

from benchmarks.peers import FSDP1Strategy
from lightning_fsdp_ext import load_checkpoint
from tests.support.checkpoints import (
    FORMATS,
    Run,
    Small,
    assert_same,
    on_first_rank,
    saved_state,
    state,
    strategy,
    train,
)
from tests.support.commands import run_package
from tests.support.harness import TIMEOUT, distributed
from tests.support.parity import Net, Task, assert_close, ddp, loader, trainer

# Small after one epoch on two ranks, in format version 1. Never write them again: add new ones beside them.
FIXTURES = Path(__file__).parent / "fixtures"


@FORMATS
@distributed(3)
def test_version_1_still_resumes(kind):
    expected = saved_state(torch.load(FIXTURES / "v1-full.ckpt"))
    assert_same(state(train(strategy(kind), Small, path=FIXTURES / f"v1-{kind}.ckpt")), expected)
    assert train(strategy(kind), Small, epochs=2, path=FIXTURES / f"v1-{kind}.ckpt").global_step == 4


@distributed(3)
def test_stock_converters_read_the_sharded_format(tmp_path):
    first = train(strategy("sharded"))
    first.save_checkpoint(tmp_path / "a")
    expected = state(first)

    def convert():
        dcp_to_torch_save(tmp_path / "a", tmp_path / "torch")
        torch.save(_format_checkpoint(_load_distributed_checkpoint(tmp_path / "a")), tmp_path / "lightning")

    on_first_rank(convert)
    converted = torch.load(tmp_path / "torch")
    assert_same(converted["model"], expected["weights"])
    assert converted["optimizer_0"]["state"]["net.cube"]["exp_avg"].shape == (7, 9, 5)
    assert_same(state(train(strategy("full"), path=tmp_path / "lightning")), expected)


class Seeded(Run):
    def __init__(self):
        torch.manual_seed(0)
        super().__init__(Net)


class WithFSDP2(Seeded):
    def configure_model(self):
        for module in (*self.net.blocks, self.net):
            fully_shard(module, mesh=self.device_mesh["data_parallel"])


@FORMATS
@pytest.mark.parametrize("writer", ["fsdp1", "fsdp2"])
@distributed(2)
@pytest.mark.filterwarnings("ignore:FSDP.state_dict_type|Please use DTensor|Multiple backends|`_get_pg_default")
def test_stock_strategies_checkpoints_resume(kind, writer, tmp_path):
    if writer == "fsdp1":
        stock = train(FSDP1Strategy(state_dict_type=kind), Seeded)
        assert isinstance(stock.model, FullyShardedDataParallel)
    else:
        stock = train(ModelParallelStrategy(2, 1, save_distributed_checkpoint=kind == "sharded"), WithFSDP2)
    with pytest.MonkeyPatch.context() as patch:
        if (writer, kind) == ("fsdp1", "full"):  # it relies on cpu() to copy out of buffers that it then frees
            patch.setattr(torch.Tensor, "cpu", torch.Tensor.clone)
            whole = partial(FullyShardedDataParallel.state_dict_type, stock.model, StateDictType.FULL_STATE_DICT)
            patch.setattr("lightning.pytorch.strategies.fsdp._get_full_state_dict_context", lambda *_, **__: whole())
        stock.save_checkpoint(tmp_path / "a")
    resumed = train(strategy("full"), Seeded, epochs=2, path=tmp_path / "a")
    assert_close(state(resumed), state(train(ddp(), Seeded, epochs=2)), 1e-4)


def test_export_to_a_full_checkpoint(tmp_path):
    command = [sys.executable, "-m", "lightning_fsdp_ext", "export", FIXTURES / "v1-sharded.ckpt", tmp_path / "a.ckpt"]
    result = subprocess.run(command, capture_output=True, text=True, timeout=TIMEOUT)
    assert result.returncode == 0 and "100%" in result.stderr, result.stderr
    expected = saved_state(torch.load(FIXTURES / "v1-full.ckpt"))
    assert_same(saved_state(torch.load(tmp_path / "a.ckpt")), expected)
    assert_same(Small.load_from_checkpoint(tmp_path / "a.ckpt").state_dict(), expected["weights"])


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["nowhere", "a.ckpt"], "not found: nowhere"),
        ([FIXTURES, "a.ckpt"], "not a checkpoint"),
        ([FIXTURES / "v1-full.ckpt", "a.bin"], "must end in"),
        ([FIXTURES / "v1-full.ckpt", "a.ckpt", "--dtype=bf16"], "only to a .safetensors"),
        ([FIXTURES / "v1-full.ckpt", "a.safetensors", "--dtype=int3"], "Choose from"),
        ([FIXTURES / "v1-full.ckpt", "a.safetensors", "--strip-prefix=model"], "They start with: net"),
    ],
)
def test_export_refuses_bad_arguments(arguments, message, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    with pytest.raises(SystemExit, match=message):
        run_package("export", *arguments)
    assert not os.listdir(tmp_path)


def llama():
    from transformers import LlamaConfig, LlamaForCausalLM

    sizes = {"vocab_size": 50, "hidden_size": 16, "intermediate_size": 24, "num_attention_heads": 2}
    return LlamaForCausalLM(LlamaConfig(**sizes, num_hidden_layers=2, tie_word_embeddings=True))


class Language(Task):
    def __init__(self):
        super().__init__(llama)

    def loss(self, batch):
        tokens = (batch[0].abs() * 10).long()
        return self.net(tokens, labels=tokens).loss


@distributed(2)
def test_hugging_face_round_trip(tmp_path):
    """Out through export and from_pretrained, and back into a meta model from a folder of several files."""
    for kind in ("full", "sharded"):
        fitter = train(strategy(kind, auto_wrap_policy="auto"), Language)
        fitter.save_checkpoint(tmp_path / kind)
    expected = {key.removeprefix("net."): value.bfloat16() for key, value in state(fitter)["weights"].items()}

    def export():
        for kind in ("full", "sharded"):
            target = tmp_path / "hf/model.safetensors"
            run_package("export", tmp_path / kind, target, "--dtype=bf16", "--strip-prefix=net")
            assert "lm_head.weight" not in load_file(target)
            assert_same({key: value.cpu() for key, value in load_checkpoint(target)["state_dict"].items()}, expected)
            fitter.model.net.config.save_pretrained(tmp_path / "hf")
            model = type(fitter.model.net).from_pretrained(tmp_path / "hf", dtype=torch.bfloat16)
            assert_same(model.state_dict(), expected)
        with pytest.MonkeyPatch.context() as patch:
            patch.setattr(torch.distributed, "is_initialized", lambda: False)  # this rank saves alone
            model.save_pretrained(tmp_path / "parts", max_shard_size=3000)

    on_first_rank(export)
    assert len(list((tmp_path / "parts").glob("*.safetensors"))) > 1
    second = trainer(strategy("full", auto_wrap_policy="auto"))
    with second.init_module(empty_init=True):
        module = Language()
    warnings.filterwarnings("error", "Some writes")
    result = module.net.load_state_dict(load_checkpoint(tmp_path / "parts")["state_dict"], strict=False)
    assert result.missing_keys == ["lm_head.weight"]
    twin = Language()
    twin.net.load_state_dict(expected)
    assert_close(*(run.validate(m, loader(1), verbose=False) for run, m in ((second, module), (trainer(ddp()), twin))))
    assert module.net.lm_head.weight is module.net.model.embed_tokens.weight
