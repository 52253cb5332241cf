"""Mixtures of experts: a module as a user would write it, with awkward sizes, and transformers' own."""

from functools import partial

import peft
import torch
import transformers as hf
from torch import nn

from tests.support.parity import WIDTH, Net, Task, ours
from tests.support.pretrained import CAUSAL, EXPERTS, SHAPE


class Experts(nn.Module):
    def __init__(self, count=5):
        super().__init__()
        self.num_experts = count
        self.up = nn.Parameter(torch.randn(count, 7, WIDTH) / 3)
        self.bias = nn.Parameter(torch.randn(count, 7))
        self.down = nn.Parameter(torch.randn(count, WIDTH, 7) / 3)

    def expert(self, number, x):
        return torch.tanh(x @ self.up[number].T + self.bias[number]) @ self.down[number].T

    def forward(self, hidden, index, scores):
        output = torch.zeros_like(hidden)
        for number in range(self.num_experts):
            tokens, slots = torch.where(index == number)
            if len(tokens):
                result = self.expert(number, hidden[tokens]) * scores[tokens, slots, None]
                output.index_add_(0, tokens, result.to(output.dtype))
        return output


class Mixture(nn.Module):
    """With `skew`, the first two experts get every token."""

    def __init__(self, experts=Experts, count=5, skew=0.0):
        super().__init__()
        self.norm = nn.LayerNorm(WIDTH)
        self.router = nn.Linear(WIDTH, count)
        self.router.bias.data[:2] += skew
        self.experts = experts(count)

    def mix(self, x):
        hidden = self.norm(x)
        logits, index = self.router(hidden).topk(min(2, self.router.out_features))
        return self.experts(hidden, index, logits.sigmoid())

    def forward(self, x):
        return x + self.mix(x)


def task(mixture=Mixture, kind=Task, **options):
    return partial(kind, partial(Net, partial(mixture, **options), depth=2))


def parallel(**options):
    return ours(**{"auto_wrap_policy": "auto", "expert_parallel": True, **options})


_AUXILIARY = {**SHAPE, **EXPERTS, "output_router_logits": True, "router_aux_loss_coef": 0.1, "initializer_range": 0.2}
CONFIGS = {
    "qwen3_moe": {**_AUXILIARY, "num_experts": 5, "moe_intermediate_size": 8},
    "mixtral": {**_AUXILIARY, "num_local_experts": 4},
    "qwen2_moe": {**_AUXILIARY, "num_experts": 4, "moe_intermediate_size": 8, "shared_expert_intermediate_size": 8},
    "gpt_oss": {**_AUXILIARY, "num_local_experts": 3, "head_dim": 8},  # with biases, and transposed weights
}


def language_model(kind="qwen3_moe", adapted=(), checkpointing=None, **options):
    """`adapted` has the modules, and the experts' parameters, that get LoRA."""
    model = CAUSAL.from_config(hf.AutoConfig.for_model(kind, **CONFIGS[kind], use_cache=False), **options)
    if checkpointing is not None:
        model.gradient_checkpointing_enable(checkpointing)
    if not adapted:
        return model
    modules = [name for name in adapted if "experts" not in name]
    parameters = [name for name in adapted if "experts" in name]
    adapters = peft.LoraConfig(r=2, target_modules=modules, target_parameters=parameters, init_lora_weights=False)
    return peft.get_peft_model(model, adapters)
