"""A tiny Llama with peft's adapters, and a task that tunes it."""

import lightning as L
import peft
import torch
import torch.distributed as dist
import transformers
from torch.utils.data import DataLoader

from tests.support.parity import SGD

SHAPE = {"vocab_size": 37, "hidden_size": 16, "intermediate_size": 24, "num_hidden_layers": 2, "num_attention_heads": 2}


def llama(tied=False):
    return transformers.LlamaForCausalLM(transformers.LlamaConfig(**SHAPE, tie_word_embeddings=tied))


def lora(base=llama, **options):
    options = {"r": 2, "target_modules": ["q_proj", "down_proj"], "init_lora_weights": False, **options}
    return peft.get_peft_model(base(), peft.LoraConfig(**options))


class Tuning(L.LightningModule):
    def __init__(self, net):
        super().__init__()
        self.net = net().train()

    def training_step(self, tokens):
        return self.net(tokens, labels=tokens).loss

    def configure_optimizers(self):
        return SGD([param for param in self.parameters() if param.requires_grad], lr=0.5)


def tokens():
    generator = torch.Generator().manual_seed(3)
    return DataLoader(torch.randint(37, (6 * dist.get_world_size(), 7), generator=generator), batch_size=2)
