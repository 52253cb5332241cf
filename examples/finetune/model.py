"""The LightningModule. Only the line that loads the model depends on the strategy."""

import os
from importlib.util import find_spec
from pathlib import Path
from typing import Any

import torch
from lightning.pytorch import LightningModule
from lightning.pytorch.utilities.types import OptimizerLRScheduler
from peft import LoraConfig, get_peft_model
from torch import Tensor
from torch.nn import functional as F
from transformers import AutoModelForCausalLM, BitsAndBytesConfig, GradientCheckpointingLayer

from examples.finetune.pretrained import locate, tokenizer_of
from examples.optimizer import scheduled_adamw
from examples.text import printable
from lightning_fsdp_ext import FSDPExtStrategy, from_pretrained, summon_full_params


class FineTuned(LightningModule):
    """A pretrained causal language model that goes on learning to predict the next token.

    Args:
        name: A model on the Hugging Face Hub, or a local folder.
        lora_rank: Freeze the model, and train adapters of this rank on its linear layers. 0 trains every weight.
        learning_rate: Peak rate, reached after a warm-up and followed by a cosine decay.
        weight_decay: Applies to matrices, not to biases and normalization weights.
        prompt: The text that each validation continues.
        sample_tokens: How many tokens it adds. 0 generates nothing.
        meta_device: Under fsdp_ext, let each rank read only its share. Otherwise each loads the whole model first.
        quantise: Hold the frozen model in 4 bits, with bitsandbytes. It needs a lora_rank.
        compile: Compile each block with torch.compile.
    """

    def __init__(
        self,
        name: str = "HuggingFaceTB/SmolLM2-135M-Instruct",
        lora_rank: int = 0,
        learning_rate: float = 1e-4,
        weight_decay: float = 0.01,
        prompt: str = "The",
        sample_tokens: int = 24,
        meta_device: bool = True,
        quantise: bool = False,
        compile: bool = False,
    ) -> None:
        super().__init__()
        for key, value in {"lora_rank": lora_rank, "sample_tokens": sample_tokens}.items():
            if value < 0:
                raise ValueError(f"model.{key} must be 0 or more, not {value}")
        if not prompt:
            raise ValueError("model.prompt is empty. To generate nothing, set model.sample_tokens to 0")
        if quantise and not lora_rank:
            raise ValueError("model.quantise needs a model.lora_rank, since weights of 4 bits cannot be trained")
        if quantise and not find_spec("bitsandbytes"):
            raise ImportError('model.quantise needs bitsandbytes. Run: pip install ".[qlora]"')
        self.save_hyperparameters()
        self.folder = locate(name)
        self.tokenizer = tokenizer_of(name)
        self.model: Any = None

    def configure_model(self) -> None:
        if self.model is not None:
            return
        options: dict[str, Any] = {"dtype": torch.float32}
        if self.hparams["quantise"]:
            four_bits = BitsAndBytesConfig(load_in_4bit=True, bnb_4bit_quant_type="nf4", bnb_4bit_use_double_quant=True)
            options |= {"quantization_config": four_bits, "device_map": "cpu"}
        model: Any
        if self.hparams["meta_device"] and isinstance(self.trainer.strategy, FSDPExtStrategy):
            model = from_pretrained(AutoModelForCausalLM, self.folder, **options)
        else:
            model = AutoModelForCausalLM.from_pretrained(self.folder, **options)
        if rank := self.hparams["lora_rank"]:
            # An adapter records its base, and the Hub's name works on other machines where the cache's path does not.
            model.name_or_path = os.path.expanduser(self.hparams["name"])
            # The adapters are small, so they are made on the CPU.
            config = LoraConfig(task_type="CAUSAL_LM", r=rank, lora_alpha=2 * rank, target_modules="all-linear")
            model = get_peft_model(model, config)
        if self.hparams["compile"]:
            for module in model.modules():
                if isinstance(module, GradientCheckpointingLayer):  # the base class of transformers' blocks
                    module.compile()
        self.model = model.train()

    def loss(self, batch: list[Tensor]) -> Tensor:
        tokens, targets = batch
        # A block that is recomputed would add to the key-value cache twice.
        logits = self.model(input_ids=tokens, use_cache=False).logits
        return F.cross_entropy(logits.float().flatten(0, 1), targets.flatten())

    def training_step(self, batch: list[Tensor]) -> Tensor:
        loss = self.loss(batch)
        self.log("loss", loss, prog_bar=True, sync_dist=True)
        return loss

    def validation_step(self, batch: list[Tensor]) -> None:
        self.log("val_loss", self.loss(batch), prog_bar=True, sync_dist=True)

    def on_validation_epoch_end(self) -> None:
        if self.trainer.is_global_zero and self.hparams["sample_tokens"]:
            self.print(printable(f"\nSample at step {self.global_step}: {self.sample()}\n"))

    def sample(self) -> str:
        """Greedy, so that samples differ only by what the model has learnt."""
        prompt = self.tokenizer(self.hparams["prompt"], return_tensors="pt").to(self.device)
        with torch.compiler.set_stance("force_eager"):  # With a key-value cache, each block would need its own graph.
            (tokens,) = self.model.generate(
                **prompt,
                max_new_tokens=self.hparams["sample_tokens"],
                do_sample=False,
                pad_token_id=self.tokenizer.eos_token_id,
            )
        return str(self.tokenizer.decode(tokens, skip_special_tokens=True))

    def configure_optimizers(self) -> OptimizerLRScheduler:
        return scheduled_adamw(self, self.hparams["learning_rate"], self.hparams["weight_decay"])

    def export(self, folder: Path) -> None:
        """Writes the whole model, or with LoRA only its adapters. One rank calls it."""
        if self.hparams["lora_rank"]:
            # `.cpu()` gathers a tensor, so the frozen model is never whole.
            adapters = {name: p.detach().cpu() for name, p in self.model.named_parameters() if p.requires_grad}
            self.model.save_pretrained(folder, state_dict=adapters, save_embedding_layers=False)
        else:
            with summon_full_params(self.model, writeback=False, offload_to_cpu=True):
                self.model.save_pretrained(folder)
        self.tokenizer.save_pretrained(folder)
