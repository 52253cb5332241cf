"""A frozen base in 4 or 8 bits is sharded as its bytes, under adapters that train."""

import peft
import pytest
import torch
import torch.distributed as dist
import transformers as hf

from lightning_fsdp_ext import FSDPExtStrategy
from tests.support.checkpoints import assert_same, on_first_rank
from tests.support.harness import distributed
from tests.support.models import NextToken
from tests.support.parity import SGD, assert_close, ddp, loader, trainer
from tests.support.quantised import cpu_with_avx512_bf16
from tests.support.quantised_models import LAYERS, ours, task, trained

pytestmark = pytest.mark.filterwarnings("ignore:(?s).*(Merge lora module|inputs will be cast|config file|eval mode)")


@pytest.mark.parametrize("kind", LAYERS)
@distributed(2, transports=["direct"])
def test_autocast_reaches_into_the_kernels(kind):
    def outputs(strategy, would_repack):
        with cpu_with_avx512_bf16(would_repack):
            module = task(kind)
        module.predict_step = lambda batch: module.net(batch[0]).float()
        return trainer(strategy, precision="bf16-mixed").predict(module, loader(1))

    assert_same(outputs(ours(), would_repack=True), outputs(ddp(), would_repack=False))


@pytest.mark.parametrize("kind", ["fp4", "int8"])
@distributed(2)
def test_a_trainable_one_is_refused(kind):
    module = task(kind).to("cpu")
    module.net[2].base.weight.requires_grad_()
    with pytest.raises(ValueError, match=r"net\.2\.base\.weight is a quantised weight that requires a gradient"):
        trained(module, ours())


@pytest.mark.parametrize("bits", [4, 8])
@distributed(2)
@pytest.mark.filterwarnings("ignore:`gradient_checkpointing_kwargs` is deprecated")
def test_qlora_through_transformers_and_peft_saves_and_merges(bits, tmp_path):
    def qlora():
        config = hf.BitsAndBytesConfig(**{f"load_in_{bits}bit": True}, bnb_4bit_use_double_quant=True)
        base = hf.AutoModelForCausalLM.from_pretrained(tmp_path / "base", quantization_config=config, device_map="cpu")
        base = peft.prepare_model_for_kbit_training(base, gradient_checkpointing_kwargs={"use_reentrant": False})
        return peft.get_peft_model(base, peft.LoraConfig(r=2, target_modules="all-linear")).train()

    shape = {"hidden_size": 64, "intermediate_size": 320, "num_hidden_layers": 2, "num_attention_heads": 2}
    on_first_rank(
        lambda: hf.Qwen2ForCausalLM(hf.Qwen2Config(vocab_size=37, **shape, num_key_value_heads=2)).save_pretrained(
            tmp_path / "base"
        )
    )
    results = []
    for strategy in (FSDPExtStrategy(), ddp()):
        torch.manual_seed(0)
        module = NextToken(qlora, lambda params: SGD([p for p in params if p.requires_grad]))
        trained(module, strategy)
        if dist.get_rank() == 0:
            module.net.save_pretrained(folder := tmp_path / type(strategy).__name__)
            merged = module.net.merge_and_unload()
            results.append((peft.load_peft_weights(str(folder)), merged(torch.tensor([[3, 5]])).logits))
    if dist.get_rank() == 0:
        assert_close(*results)
