"""Runs the fine-tuning example on a tiny model that is made here."""

import re

import pytest
import torch
import torch.distributed as dist
from safetensors.torch import load_file

from tests.support.commands import (
    LINE,
    configs,
    run_here,
)

PROMPT = "Grüße"
SHORT = ["--data.context=8", "--trainer.limit_val_batches=1", f"--model.prompt={PROMPT}", "--model.sample_tokens=3"]
# Two epochs of two steps, with a validation after each.
EPOCHS = ["--trainer.max_steps=4", "--trainer.limit_train_batches=4", "--trainer.val_check_interval=4"]
MODES = pytest.mark.parametrize("mode", ["finetune", "lora"])


def main():
    from examples.finetune import cli  # late, since transformers takes seconds to import

    cli.main()


@pytest.fixture(scope="module")
def text(tmp_path_factory):
    path = tmp_path_factory.mktemp("text") / "mój text.txt"
    lines = (f"{number} and {number} make {2 * number}. {LINE}" for number in range(40))
    path.write_text("".join(lines), encoding="utf-8-sig", newline="\r\n")
    return path


def trained_tokenizer():
    import transformers as hf

    return hf.GPT2Tokenizer().train_new_from_iterator([LINE], vocab_size=280)


@pytest.fixture(scope="module")
def tiny(tmp_path_factory):
    """Stored in bf16 with a tied head, like the default model."""
    import transformers as hf

    folder = tmp_path_factory.mktemp("tiny") / "мой model"
    tokenizer = trained_tokenizer()
    sizes = {"hidden_size": 16, "intermediate_size": 24, "num_hidden_layers": 2, "num_attention_heads": 2}
    config = hf.LlamaConfig(vocab_size=len(tokenizer), tie_word_embeddings=True, initializer_range=0.3, **sizes)
    torch.manual_seed(0)
    hf.LlamaForCausalLM(config).bfloat16().save_pretrained(folder)
    tokenizer.save_pretrained(folder)
    return folder


def fit(mode, name, text, run, *args):
    """Returns the samples that this rank printed."""
    where = [f"--trainer.logger.{key}" for key in (f"save_dir={run.parent}", "name=null", f"version={run.name}")]
    inputs = [f"--model.name={name}", f"--data.path={text}", f"--trainer.devices={dist.get_world_size()}"]
    printed = run_here(main, "fit", *configs("finetune", mode), *SHORT, *inputs, *where, *args)
    dist.barrier()
    return re.findall(r"Sample at step \d+: (.*)", printed)


def exported(run):
    (path,) = (run / "model").glob("*.safetensors")
    return load_file(path)
