"""What `from_pretrained` reads of the files, and when."""

from functools import partial
from unittest import mock

import peft
import pytest
import torch
import torch.distributed as dist
import transformers as hf

from lightning_fsdp_ext import FSDPExtStrategy, from_pretrained
from lightning_fsdp_ext.checkpoint import pretrained
from lightning_fsdp_ext.checkpoint.lazy import LazyTensor
from tests.support.checkpoints import assert_same
from tests.support.fabric import launched
from tests.support.harness import distributed
from tests.support.parity import assert_close, build, ddp, is_sharded, trainer, weights
from tests.support.pretrained import CAUSAL, CONFIGS, Tuning, save, tensors, tokens


def reads():
    return mock.patch.object(pretrained, "_range", wraps=pretrained._range)


def elements(spy):
    return sum(call.args[2].stop - call.args[2].start for call in spy.call_args_list)


@pytest.mark.parametrize("kind", CONFIGS)
@distributed(3)
def test_it_has_the_same_values_ties_and_buffers_and_reads_about_a_share(kind, tmp_path):
    save(kind, tmp_path)
    expected = CAUSAL.from_pretrained(tmp_path, dtype=torch.float32)
    with reads() as spy:
        model = from_pretrained(CAUSAL, tmp_path, dtype=torch.float32)
        assert elements(spy) == 0 and all(isinstance(param, LazyTensor) for param in model.parameters())
        launched("fsdp_ext").setup(model)
    total = torch.tensor(elements(spy))
    dist.all_reduce(total)
    assert 1 <= total / sum(map(torch.numel, expected.parameters())) <= 1.25  # an expert may lie on two ranks
    assert_same(tensors(model), tensors(expected))


@pytest.mark.parametrize(("kind", "adapters"), [("qwen3_moe", False), ("llama", True)])
@distributed(2)
@pytest.mark.filterwarnings("ignore:.*tie_word_embeddings")
def test_under_empty_init_it_trains_as_under_ddp(kind, adapters, tmp_path):
    save(kind, tmp_path)
    results = []
    for strategy, empty in ((FSDPExtStrategy(), True), (ddp(), False)):
        fitter = trainer(strategy)
        with fitter.init_module(empty_init=empty), reads() as spy:
            module = build(partial(Tuning, partial(CAUSAL.from_pretrained, tmp_path, dtype=torch.float32), adapters))
        assert not spy.called
        fitter.fit(module, tokens())
        results.append(weights(module))
    assert_close(*results)


@distributed(2)
def test_under_fabrics_empty_init_a_new_head_gets_transformers_own_values(tmp_path):
    save("llama", tmp_path)
    load, fabric = partial(hf.AutoModelForSequenceClassification.from_pretrained, tmp_path), launched("fsdp_ext")
    torch.manual_seed(0)
    with fabric.init_module(empty_init=True):
        model = load()
    assert isinstance(model.model.norm.weight, LazyTensor)
    fabric.setup(model)
    torch.manual_seed(0)
    assert_same(tensors(model), tensors(load()))


@distributed(2)
def test_a_resume_reads_nothing_of_the_pretrained_files(tmp_path):
    save("qwen3_moe", tmp_path / "base")
    make = partial(Tuning, partial(from_pretrained, CAUSAL, tmp_path / "base", dtype=torch.float32))
    fitter = trainer(FSDPExtStrategy(state_dict_type="sharded"))
    fitter.fit(first := make(), tokens())
    fitter.save_checkpoint(tmp_path / "a")
    with reads() as spy:
        trainer(FSDPExtStrategy()).fit(second := make(), tokens(), ckpt_path=tmp_path / "a")
    assert not spy.called
    assert_same(weights(second), weights(first))


def test_a_folder_of_adapters(tmp_path):
    save("llama", tmp_path / "base")
    config = peft.LoraConfig(r=2, init_lora_weights=False)
    peft.get_peft_model(CAUSAL.from_pretrained(tmp_path / "base"), config).save_pretrained(tmp_path / "adapters")
    model = from_pretrained(CAUSAL, tmp_path / "adapters")
    assert isinstance(model.model.norm.weight, LazyTensor) and any("lora_B" in name for name in tensors(model))
    assert_same(tensors(model), tensors(CAUSAL.from_pretrained(tmp_path / "adapters")))


@pytest.mark.parametrize("kind", ["llama", "mixtral"])
@distributed(2)
def test_in_the_files_own_dtype_no_weight_passes_for_a_tied_one(kind, tmp_path):
    save(kind, tmp_path)
    model = from_pretrained(CAUSAL, tmp_path)
    with reads() as spy:
        launched("fsdp_ext").setup(model)
    assert all(map(is_sharded, model.parameters()))
    assert elements(spy) < 0.8 * sum(map(torch.numel, model.parameters()))
