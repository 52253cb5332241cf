"""Models that others wrote, under the default policy, against DDP."""

from functools import partial

import pytest
import torch

from lightning_fsdp_ext.engine.plan import policy
from tests.support.harness import distributed
from tests.support.parity import SGD, Task, assert_like_ddp, loader

SIZES = {"hidden_size": 16, "intermediate_size": 24, "num_hidden_layers": 2, "num_attention_heads": 2}


def network(kind):
    import peft
    import transformers as hf

    if kind == "whisper":
        sides = {"layers": 2, "attention_heads": 2, "ffn_dim": 24}
        sizes = {f"{side}_{key}": value for side in ("encoder", "decoder") for key, value in sides.items()}
        tokens = dict.fromkeys(("pad_token_id", "bos_token_id", "eos_token_id", "decoder_start_token_id"), 0)
        config = hf.WhisperConfig(vocab_size=31, d_model=16, num_mel_bins=4, max_source_positions=4, **sizes, **tokens)
        return hf.WhisperForConditionalGeneration(config)
    if kind == "resnet":
        return hf.ResNetForImageClassification(hf.ResNetConfig(embedding_size=8, hidden_sizes=[8, 16], depths=[2, 1]))
    if kind == "vit":
        return hf.ViTForImageClassification(hf.ViTConfig(image_size=16, patch_size=8, **SIZES))
    if kind == "bert":
        return hf.BertForMaskedLM(hf.BertConfig(vocab_size=31, **SIZES))
    if kind == "experts":
        return hf.MixtralForCausalLM(
            hf.MixtralConfig(vocab_size=31, num_key_value_heads=2, num_local_experts=4, **SIZES)
        )
    llama = hf.LlamaForCausalLM(hf.LlamaConfig(vocab_size=31, tie_word_embeddings=True, **SIZES))
    llama.gradient_checkpointing_enable({"use_reentrant": kind == "lora"})
    if kind == "llama":
        return llama
    adapters = peft.LoraConfig(
        r=2, target_modules=["q_proj", "v_proj"], use_dora=kind == "dora", init_lora_weights=False
    )
    return peft.get_peft_model(llama, adapters)


class Foreign(Task):
    def __init__(self, kind):
        super().__init__(partial(network, kind), partial(SGD, lr=0.03))
        self.kind = kind

    def loss(self, batch):
        tokens = (batch[0].abs() * 10).long() % 31
        if self.kind in ("vit", "resnet"):
            return self.net(pixel_values=torch.randn(4, 3, 16, 16), labels=tokens[:, 0] % 2).loss
        inputs = {"input_features": torch.randn(4, 4, 8)} if self.kind == "whisper" else {"input_ids": tokens}
        return self.net(**inputs, labels=tokens).loss


@distributed(ranks=2)
@pytest.mark.parametrize("kind", ["llama", "lora", "dora", "experts", "bert", "vit", "whisper", "resnet"])
@pytest.mark.filterwarnings("ignore:`gradient_checkpointing_enable` is deprecated")
def test_a_model_of_transformers(kind):
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(policy, "MERGE_BYTES", 1)
        for precision in ("32-true", "bf16-mixed"):
            # DoRA takes norms of its layers' weights, which it sees in the dtype that they are gathered in.
            rounded = (kind, precision) == ("dora", "bf16-mixed")
            tolerance = torch.finfo(torch.bfloat16).eps if rounded else 1e-5
            options = {"precision": precision, "data": partial(loader, 3), "tolerance": tolerance}
            assert_like_ddp(partial(Foreign, kind), lambda: "fsdp_ext", **options)
