"""transformers, peft and safetensors, as fine-tuning scripts use them."""

from functools import partial

import pytest
import torch
import torch.distributed as dist
import transformers
from lightning.pytorch.callbacks import LambdaCallback
from safetensors.torch import load_file, save_file

import lightning_fsdp_ext
from lightning_fsdp_ext import FSDPExtStrategy
from tests.support.harness import distributed
from tests.support.lora import SHAPE, Tuning, llama, lora, tokens
from tests.support.parity import assert_close, assert_like_ddp, build, ddp, is_sharded, trainer, weights

pytestmark = pytest.mark.filterwarnings("ignore:.*(tie_word_embeddings|tied|target_parameters|config file|eval mode)")


def experts():
    more = {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 8, "num_key_value_heads": 2}
    base = partial(transformers.Qwen3MoeForCausalLM, transformers.Qwen3MoeConfig(**SHAPE, **more))
    return lora(
        base, target_modules=["q_proj"], target_parameters=["mlp.experts.gate_up_proj", "mlp.experts.down_proj"]
    )


@distributed(ranks=2)
@pytest.mark.parametrize(
    "net",
    [lora, partial(lora, lora_dropout=0.3), partial(lora, use_dora=True), experts],
    ids=["lora", "dropout", "dora", "experts"],
)
def test_adapters_under_bf16(net):
    assert_like_ddp(partial(Tuning, net), FSDPExtStrategy, data=tokens, precision="bf16-mixed")


@distributed(ranks=2)
@pytest.mark.parametrize("net", [partial(llama, tied=True), lora], ids=["model", "adapter"])
@pytest.mark.parametrize("alone", [False, True])
def test_saving_in_a_callback_and_after_fit(net, alone, tmp_path):
    def run(strategy, folder):
        def save(trainer, module, *args):
            if trainer.is_global_zero or not alone:
                target = folder / f"{trainer.global_rank}-{trainer.global_step}-{trainer.state.finished}"
                module.net.save_pretrained(target, is_main_process=True)
                state = {key: value for key, value in module.state_dict().items() if "lm_head" not in key}
                save_file(state, target / "state.safetensors")
                saved.extend(load_file(path) for path in sorted(target.glob("*.safetensors")))

        module, saved = build(partial(Tuning, net)), []
        fitter = trainer(strategy, callbacks=LambdaCallback(on_train_batch_end=save))
        fitter.fit(module, tokens())
        assert type(strategy) is not FSDPExtStrategy or all(map(is_sharded, module.parameters()))
        save(fitter, module)
        assert saved or dist.get_rank()
        return saved

    assert_close(run(FSDPExtStrategy(), tmp_path / "ours"), run(ddp(), tmp_path / "ddp"))


@distributed(ranks=2)
@pytest.mark.parametrize("tied", [False, True])
@pytest.mark.parametrize("alone", [False, True])
def test_merging_and_resizing_after_fit(tied, alone):
    def run(strategy):
        module = build(partial(Tuning, partial(lora, partial(llama, tied), target_modules=["q_proj", "embed_tokens"])))
        trainer(strategy()).fit(module, tokens())
        if alone and dist.get_rank():
            return None
        module.net = module.net.merge_and_unload().requires_grad_()
        torch.manual_seed(dist.get_rank())
        module.net.resize_token_embeddings(41, mean_resizing=False)
        merged = {key: value.clone() for key, value in weights(module).items()}
        if not alone:
            trainer(strategy()).fit(module, tokens())
        return merged, weights(module), module.net.generate(torch.tensor([[3]]), max_new_tokens=3)

    assert_close(run(FSDPExtStrategy), run(ddp))


@distributed(ranks=2)
def test_lora_casts_its_input_up_only_where_that_matters():
    module, seen = build(partial(Tuning, lora)), []
    layer = module.net.get_base_model().model.layers[0].mlp.down_proj
    layer.lora_A.default.register_forward_pre_hook(lambda _, args: seen.append(args[0].dtype))
    dropout = LambdaCallback(on_train_batch_end=lambda *_: layer.lora_dropout.update({"default": torch.nn.Dropout()}))
    trainer(FSDPExtStrategy(), callbacks=dropout, precision="bf16-mixed", max_steps=2).fit(module, tokens())
    assert seen == [torch.bfloat16, torch.float32]
    assert lightning_fsdp_ext.unshard(layer).cast_input_dtype_enabled is True
