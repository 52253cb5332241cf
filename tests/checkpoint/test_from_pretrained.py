"""`from_pretrained` gives transformers' own values, or says what is wrong."""

import itertools
import json
import shutil
from functools import partial
from unittest import mock

import pytest
import torch
import transformers as hf
from lightning.pytorch.callbacks import EMAWeightAveraging, StochasticWeightAveraging
from safetensors.torch import load_file, save_file

from lightning_fsdp_ext import Unsupported, from_pretrained
from tests.support.checkpoints import assert_same
from tests.support.harness import distributed
from tests.support.parity import Task, assert_close, ddp, is_sharded, loader, ours, trainer, weights
from tests.support.pretrained import CAUSAL, Tuning, save, tensors, tokens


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
        assert not empty or all(map(is_sharded, average._average_model.parameters()))
        results.append(weights(module))
    assert_close(*results)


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
