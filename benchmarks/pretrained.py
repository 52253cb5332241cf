"""Weighs a Llama that comes from bf16 files: its start with fp32 masters, and a QLoRA step on its 4-bit bytes."""

import gc
import tempfile
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import torch
from lightning.pytorch import LightningModule
from lightning.pytorch.callbacks import LambdaCallback
from lightning.pytorch.strategies import DDPStrategy
from torch import Tensor, nn
from torch.utils.data import DataLoader

from benchmarks import report
from benchmarks.checkpoints import _trainer
from benchmarks.launch import Machine
from benchmarks.measure import PROCESS_STATUS, _status_bytes
from benchmarks.workloads import WORKLOADS, Workload
from examples.gpt import HEAD_WIDTH
from lightning_fsdp_ext import FSDPExtStrategy, from_pretrained

NAME = "pretrained"
TOKENS = 2  # so that activations weigh next to nothing


class Tuned(LightningModule):
    def __init__(self, model: nn.Module) -> None:
        super().__init__()
        self.model = model.train()

    def training_step(self, tokens: Tensor) -> Tensor:
        return self.model(tokens, labels=tokens, use_cache=False).loss

    def configure_optimizers(self) -> torch.optim.Optimizer:
        return torch.optim.SGD([param for param in self.parameters() if param.requires_grad])


def section(machine: Machine, changes: dict[str, Any]) -> str:
    if machine.accelerator == "cpu" and not PROCESS_STATUS.exists():
        return f"{NAME}: skipped, since resident memory is read from /proc, which this system lacks."
    workload = replace(WORKLOADS["big"], **changes)
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        _save(replace(workload, width=2 * HEAD_WIDTH, layers=1, vocabulary=32), folder / "first")
        model = _save(workload, folder / "model")

        def peak(quantised: bool, sharded: bool) -> int:
            job = partial(weigh, folder=folder, quantised=quantised, sharded=sharded)
            peaks: list[Any] = machine.run(job, prompt_free=True)
            return max(peaks)

        whole, unit = (4 * sum(p.numel() for p in part.parameters()) for part in (model, model.model.layers[0]))
        start = {
            "the whole model": whole,
            "limit: shard + 3 units": whole / machine.ranks + 3 * unit,
            "fsdp_ext": peak(quantised=False, sharded=True),
        }
        # A matrix of a layer takes 4 bits an element, and an fp32 scale for each 64 elements.
        matrices = sum(4 * p.numel() for p in model.model.layers.parameters() if p.dim() == 2)
        base = whole - matrices * (1 - 4.5 / 32)
        units = sorted([unit * 4.5 / 32] * 2 + [2 * model.lm_head.weight.nbytes] * 2)[2:]
        step = {
            "the whole base": base,
            "its shard + 2 units": base / machine.ranks + sum(units),
            "DDP": peak(quantised=True, sharded=False),
            "fsdp_ext": peak(quantised=True, sharded=True),
        }
    tables = {"peak before the first step, in fp32": start, "peak in a QLoRA step, with its temporaries": step}
    heading = f"### {NAME}\n\nLlama of width {workload.width} with {workload.layers} layers, from bf16 files."
    return "\n\n".join([heading, *(_table(title, sizes) for title, sizes in tables.items())])


def weigh(device: torch.device, folder: Path, quantised: bool, sharded: bool) -> list[Any]:
    """It needs a process of its own."""
    _fit(device, folder / "first", quantised, sharded)  # imports much that is no part of the model
    gc.collect()
    return [_fit(device, folder / "model", quantised, sharded)]


def _fit(device: torch.device, folder: Path, quantised: bool, sharded: bool) -> int:
    from peft import LoraConfig, get_peft_model
    from transformers import AutoModelForCausalLM, BitsAndBytesConfig

    on_gpu, peaks = device.type == "cuda", []

    def restart(*_: Any) -> None:
        gc.collect()
        torch.cuda.reset_peak_memory_stats() if on_gpu else Path("/proc/self/clear_refs").write_text("5")

    def note(*_: Any) -> None:
        peaks.append(torch.cuda.max_memory_allocated() if on_gpu else _status_bytes("VmHWM") - before)

    restart()
    before = 0 if on_gpu else _status_bytes("VmRSS")
    if quantised:
        config = BitsAndBytesConfig(load_in_4bit=True, bnb_4bit_quant_type="nf4")
        options = {"dtype": torch.float32, "quantization_config": config, "device_map": "cpu"}
        base = AutoModelForCausalLM.from_pretrained(folder, **options)
        model: nn.Module = get_peft_model(base, LoraConfig(r=2, target_modules=["q_proj", "v_proj"]))
        callback = LambdaCallback(on_train_batch_start=restart, on_train_batch_end=note)
    else:
        model = from_pretrained(AutoModelForCausalLM, folder, dtype=torch.float32)
        callback = LambdaCallback(on_train_start=note)
    trainer = _trainer(device, FSDPExtStrategy() if sharded else DDPStrategy(), 1 + quantised, callback)
    batches: Any = torch.zeros(2, 1, TOKENS, dtype=torch.long)
    trainer.fit(Tuned(model), DataLoader(batches, batch_size=None))
    return peaks[-1]


def _save(workload: Workload, folder: Path) -> Any:
    from transformers import AutoConfig, AutoModelForCausalLM

    config = AutoConfig.for_model(
        "llama",
        vocab_size=workload.vocabulary,
        hidden_size=workload.width,
        intermediate_size=3 * workload.width,
        num_hidden_layers=workload.layers,
        num_attention_heads=workload.width // HEAD_WIDTH,
    )
    model = AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16)
    model.save_pretrained(folder)
    return model.to("meta")


def _table(title: str, sizes: dict[str, Any]) -> str:
    return report.table([title, "MiB per rank"], [[label, f"{size / report.MIB:.0f}"] for label, size in sizes.items()])
