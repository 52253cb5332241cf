"""Tiny models of transformers, saved to a folder, and a task that tunes them."""

import lightning as L
import peft
import torch
import torch.distributed as dist
import transformers as hf
from torch.utils.data import DataLoader

from tests.support.checkpoints import on_first_rank
from tests.support.parity import SGD, plain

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
