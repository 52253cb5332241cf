"""transformers' from_pretrained, with each rank reading only its share."""

import itertools
import json
import shutil
from functools import partial
from unittest import mock

import lightning as L
import peft
import pytest
import torch
import torch.distributed as dist
import transformers as hf
from lightning.pytorch.callbacks import EMAWeightAveraging, StochasticWeightAveraging
from safetensors.torch import load_file, save_file
from torch.utils.data import DataLoader

from lightning_fsdp_ext import FSDPExtStrategy, Unsupported, from_pretrained
from lightning_fsdp_ext.checkpoint import pretrained
from lightning_fsdp_ext.checkpoint.lazy import LazyTensor
from lightning_fsdp_ext.engine.tensor.local_shards import has_local_shard
from tests.support.checkpoints import assert_same, on_first_rank
from tests.support.fabric import launched
from tests.support.harness import distributed
from tests.support.parity import SGD, Task, assert_close, build, ddp, loader, ours, plain, trainer, weights

SHAPE = {"vocab_size": 37, "hidden_size": 16, "intermediate_size": 24, "num_hidden_layers": 2, "num_attention_heads": 2}
EXPERTS = {"num_experts_per_tok": 2, "num_key_value_heads": 2}
CONFIGS = {
    "llama": {**SHAPE, "tie_word_embeddings": True},
    "qwen3_moe": {**SHAPE, **EXPERTS, "num_experts": 6, "moe_intermediate_size": 8},
    "mixtral": {**SHAPE, **EXPERTS, "num_local_experts": 4},
    "gpt2": {"vocab_size": 37, "n_embd": 16, "n_layer": 2, "n_head": 2},
    "gpt_neox": SHAPE,
}
CAUSAL = hf.AutoModelForCausalLM


def save(kind, folder):
    def write():
        model = CAUSAL.from_config(hf.AutoConfig.for_model(kind, **CONFIGS[kind])).bfloat16()
        (model.base_model if kind == "gpt2" else model).save_pretrained(folder, max_shard_size="8KB")

    on_first_rank(write) if dist.is_initialized() else write()


def reads():
    return mock.patch.object(pretrained, "_range", wraps=pretrained._range)


def elements(spy):
    return sum(call.args[2].stop - call.args[2].start for call in spy.call_args_list)


class Tuning(L.LightningModule):
    def __init__(self, load, adapters=False):
        super().__init__()
        self.net = load()
        if adapters:
            self.net = peft.get_peft_model(self.net, peft.LoraConfig(r=2, target_modules=["q_proj", "o_proj"]))
        self.train()

    def training_step(self, tokens):
        return self.net(tokens, labels=tokens).loss

    def configure_optimizers(self):
        return SGD([param for param in self.parameters() if param.requires_grad], lr=0.5)


def tokens():
    generator = torch.Generator().manual_seed(3)
    return DataLoader(torch.randint(37, (4 * dist.get_world_size(), 7), generator=generator), batch_size=2)


def tensors(model):
    return {name: plain(tensor) for name, tensor in (*model.named_parameters(), *model.named_buffers())}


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


@pytest.mark.parametrize("kind", [CAUSAL, hf.AutoModelForSequenceClassification])
def test_a_missing_weight_is_listed(kind, tmp_path):
    save("llama", tmp_path)
    key, index = "model.layers.1.mlp.up_proj.weight", json.loads(next(tmp_path.glob("*.index.json")).read_text())
    file = tmp_path / index["weight_map"][key]
    save_file({name: value for name, value in load_file(file).items() if name != key}, file)
    before = vars(hf.PreTrainedModel)["from_pretrained"]
    with pytest.raises(ValueError, match=rf"random values: {key}\. If"):
        from_pretrained(kind, tmp_path)
    assert vars(hf.PreTrainedModel)["from_pretrained"] is before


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


class Late(Task):
    def __init__(self):
        super().__init__(lambda: None)

    def configure_model(self):
        with torch.device("meta"):
            self.net = self.net or Task().net


# StochasticWeightAveraging copies the module before configure_model, under DDP too.
@pytest.mark.parametrize(
    ("start", "kind"), [("late", "ema"), *itertools.product(("meta", "pretrained"), ("ema", "swa"))]
)
@distributed(2)
@pytest.mark.filterwarnings("ignore:(?s).*(overrides the configure_model|lr_scheduler.step|SWA is currently)")
def test_averages_of_a_model_that_starts_without_values(start, kind, tmp_path):
    save("llama", tmp_path)
    results = []
    for strategy, empty in ((ours(auto_wrap_policy="auto"), True), (ddp(), False)):
        average = EMAWeightAveraging(decay=0.5) if kind == "ema" else StochasticWeightAveraging(0.05, 1, device=None)
        fitter = trainer(strategy, callbacks=average, max_epochs=3)
        torch.manual_seed(0)
        with torch.device("meta") if empty and start == "meta" else fitter.init_module(empty and start != "late"):
            load = partial(CAUSAL.from_pretrained, tmp_path, dtype=torch.float32)
            module = Tuning(load) if start == "pretrained" else Late() if empty and start == "late" else Task()
        fitter.fit(module, tokens() if start == "pretrained" else loader(2))
        assert not empty or all(map(has_local_shard, average._average_model.parameters()))
        results.append(weights(module))
    assert_close(*results)


def test_a_folder_of_adapters(tmp_path):
    save("llama", tmp_path / "base")
    config = peft.LoraConfig(r=2, init_lora_weights=False)
    peft.get_peft_model(CAUSAL.from_pretrained(tmp_path / "base"), config).save_pretrained(tmp_path / "adapters")
    model = from_pretrained(CAUSAL, tmp_path / "adapters")
    assert isinstance(model.model.norm.weight, LazyTensor) and any("lora_B" in name for name in tensors(model))
    assert_same(tensors(model), tensors(CAUSAL.from_pretrained(tmp_path / "adapters")))


@pytest.mark.parametrize("change", ["arguments", "tensors"])
def test_with_a_transformers_that_has_changed_it_takes_the_librarys_own_path(change, tmp_path, caplog):
    save("llama", tmp_path)
    expected, load_weights = tensors(CAUSAL.from_pretrained(tmp_path)), hf.PreTrainedModel._load_pretrained_model

    def with_other_arguments(model, *others):
        return load_weights(model, *others)

    def for_plain_tensors(model, state_dict, checkpoint_files, load_config):
        assert state_dict is None
        return load_weights(model, state_dict, checkpoint_files, load_config)

    changed = {"arguments": with_other_arguments, "tensors": for_plain_tensors}[change]
    with mock.patch.object(hf.PreTrainedModel, "_load_pretrained_model", staticmethod(changed)):
        assert_same(tensors(from_pretrained(CAUSAL, tmp_path)), expected)
    assert "loads the whole pretrained model" in caplog.text


def test_a_model_keeps_its_weights_when_its_folder_is_saved_to_again(tmp_path):
    save("llama", tmp_path)
    expected, model = tensors(CAUSAL.from_pretrained(tmp_path)), from_pretrained(CAUSAL, tmp_path)
    shutil.rmtree(tmp_path)
    save("llama", tmp_path)
    assert_same(tensors(model), expected)

    model = from_pretrained(CAUSAL, tmp_path)
    for file in tmp_path.glob("*.safetensors"):
        file.write_bytes(b"")
    with pytest.raises(Unsupported, match="overwritten in place"):
        tensors(model)


@pytest.mark.parametrize("kind", ["llama", "mixtral"])
@distributed(2)
def test_in_the_files_own_dtype_no_weight_passes_for_a_tied_one(kind, tmp_path):
    save(kind, tmp_path)
    model = from_pretrained(CAUSAL, tmp_path)
    with reads() as spy:
        launched("fsdp_ext").setup(model)
    assert all(map(has_local_shard, model.parameters()))
    assert elements(spy) < 0.8 * sum(map(torch.numel, model.parameters()))
