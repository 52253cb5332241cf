"""A frozen base in 4 or 8 bits under adapters, from bitsandbytes or torchao."""

from functools import partial

import bitsandbytes as bnb
import torch
from torch import nn
from torchao.quantization import Float8WeightOnlyConfig, Int8WeightOnlyConfig, IntxWeightOnlyConfig, quantize_

from lightning_fsdp_ext import FSDPExtStrategy
from tests.support.parity import SGD, Task, loader, trainer

WIDTH, DEPTH = 128, 6
TORCHAO = {"int8": Int8WeightOnlyConfig, "intx": IntxWeightOnlyConfig, "float8": Float8WeightOnlyConfig}
LAYERS = {
    "nf4": partial(bnb.nn.Linear4bit, quant_type="nf4", compress_statistics=True),
    "fp4": partial(bnb.nn.Linear4bit, compress_statistics=False, quant_storage=torch.float32),
    "8bit": partial(bnb.nn.Linear8bitLt, has_fp16_weights=False),
}


class Adapted(nn.Module):
    def __init__(self, kind):
        super().__init__()
        self.base = LAYERS.get(kind, nn.Linear)(WIDTH, WIDTH).requires_grad_(False)
        self.adapter = nn.Sequential(nn.Linear(WIDTH, 1, bias=False), nn.Linear(1, WIDTH, bias=False))
        if kind in TORCHAO:
            quantize_(self.base, TORCHAO[kind]())

    def forward(self, x):
        return x + torch.tanh(self.base(x) + self.adapter(x))


def task(kind, seed=0):
    torch.manual_seed(seed)  # DDP broadcasts no scales
    layers = nn.Linear(5, WIDTH), *(Adapted(kind) for _ in range(DEPTH)), nn.Linear(WIDTH, 3)
    return Task(lambda: nn.Sequential(*layers), lambda params: SGD([p for p in params if p.requires_grad], lr=0.02))


def ours(**options):
    return FSDPExtStrategy(auto_wrap_policy={Adapted}, **options)


def trained(module, strategy, path=None, **options):
    fitter = trainer(strategy, **options)
    fitter.fit(module, loader(3), ckpt_path=path)
    return fitter
