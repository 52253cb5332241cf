"""What a step of peft's adapters costs."""

from functools import partial
from unittest import mock

import pytest
from lightning.pytorch.callbacks import LambdaCallback

from lightning_fsdp_ext import FSDPExtStrategy
from lightning_fsdp_ext.engine.core.param import Param
from tests.support.harness import distributed
from tests.support.lora import Tuning, lora, tokens
from tests.support.parity import build, trainer

pytestmark = pytest.mark.filterwarnings("ignore:.*(tie_word_embeddings|tied|target_parameters|config file|eval mode)")


@distributed(ranks=2)
def test_a_steady_step_of_lora_compares_no_weights():
    module = build(partial(Tuning, lora))
    with mock.patch.object(Param, "is_overwritten_in", autospec=True, return_value=False) as compared:
        reset = LambdaCallback(on_train_batch_start=lambda *_: compared.reset_mock())
        trainer(FSDPExtStrategy(), callbacks=reset, precision="bf16-mixed").fit(module, tokens())
    assert not compared.called  # a comparison would wait for the device
