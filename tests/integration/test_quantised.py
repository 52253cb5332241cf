"""A frozen base in 4 or 8 bits is sharded as its bytes, under adapters that train."""

import copy
import gc
from functools import partial

import bitsandbytes as bnb
import peft
import pytest
import torch
import torch.distributed as dist
import transformers as hf
from lightning.pytorch.callbacks import LambdaCallback
from torch import nn
from torchao.quantization import Float8WeightOnlyConfig, Int8WeightOnlyConfig, IntxWeightOnlyConfig, quantize_

from lightning_fsdp_ext import FSDPExtStrategy, summon_full_params, unshard
from lightning_fsdp_ext.engine.plan import quantised
from lightning_fsdp_ext.engine.tensor.local_shards import has_local_shard
from tests.support.checkpoints import FORMATS, assert_same, on_first_rank
from tests.support.harness import distributed
from tests.support.hostile import live_buffers, tracing
from tests.support.models import NextToken
from tests.support.parity import SGD, Task, assert_close, average_by_hand, ddp, loader, plain, trainer
from tests.support.quantised import cpu_with_avx512_bf16

pytestmark = pytest.mark.filterwarnings("ignore:(?s).*(Merge lora module|inputs will be cast|config file|eval mode)")
WIDTH, DEPTH = 128, 6
TORCHAO = {"int8": Int8WeightOnlyConfig, "intx": IntxWeightOnlyConfig, "float8": Float8WeightOnlyConfig}
LAYERS = {
    "nf4": partial(bnb.nn.Linear4bit, quant_type="nf4", compress_statistics=True),
    "fp4": partial(bnb.nn.Linear4bit, compress_statistics=False, quant_storage=torch.float32),
    "8bit": partial(bnb.nn.Linear8bitLt, has_fp16_weights=False),
}
KINDS = pytest.mark.parametrize("kind", [*LAYERS, *TORCHAO])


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


def tensors(module):
    return {
        name: plain(part).reshape(-1).view(torch.uint8) if not part.requires_grad else plain(part)
        for part, name in quantised.weights_of(module).items()
    }


def trained(module, strategy, path=None, **options):
    fitter = trainer(strategy, **options)
    fitter.fit(module, loader(3), ckpt_path=path)
    return fitter


def by_hand(module):
    """DDP cannot broadcast all of torchao's tensors."""
    optimizer, data = module.to("cpu").configure_optimizers(), loader(3)
    sampler = torch.utils.data.DistributedSampler(data.dataset)
    for batch in torch.utils.data.DataLoader(data.dataset, 4, sampler=sampler):
        optimizer.zero_grad()
        module.loss(batch).backward()
        average_by_hand(nn.ParameterList(optimizer.param_groups[0]["params"]))
        optimizer.step()


@KINDS
@distributed(2)
@pytest.mark.parametrize("options", [{}, {"activation_checkpointing_policy": Adapted, "cpu_offload": True}], ids=str)
def test_the_numbers_are_ddps(kind, options):
    module, twin = task(kind), task(kind)
    trained(module, ours(**options))
    by_hand(twin) if kind in TORCHAO else trained(twin, ddp())
    assert_close(tensors(module), tensors(twin))
    large = [part for part in quantised.weights_of(module) if part.numel() > quantised.SMALL]
    assert all(map(has_local_shard, large)) and len(large) >= DEPTH


@pytest.mark.parametrize("kind", LAYERS)
@distributed(2, transports=["direct"])
def test_autocast_reaches_into_the_kernels(kind):
    def outputs(strategy, would_repack):
        with cpu_with_avx512_bf16(would_repack):
            module = task(kind)
        module.predict_step = lambda batch: module.net(batch[0]).float()
        return trainer(strategy, precision="bf16-mixed").predict(module, loader(1))

    assert_same(outputs(ours(), would_repack=True), outputs(ddp(), would_repack=False))


@pytest.mark.parametrize("kind", ["nf4", "fp4"])
@distributed(2)
def test_weights_that_were_repacked_for_the_cpu_train_validate_and_save(kind, tmp_path):
    def repacked(has_avx512_bf16):
        with cpu_with_avx512_bf16(has_avx512_bf16):
            module = task(kind).to("cpu")
        for block in module.net[1:-1]:  # as an evaluation does, whose kernel only some CPUs can run
            weight = block.base.weight
            weight.data, _ = bnb.functional._convert_weight_packed_for_cpu(weight.data, weight.quant_state)
        return module

    module = repacked(has_avx512_bf16=True)
    fitter = trainer(ours(), num_sanity_val_steps=1)
    with pytest.warns(UserWarning, match="bitsandbytes would repack"):
        fitter.fit(module, loader(3), loader(1))
    fitter.save_checkpoint(tmp_path / "a")
    twin = repacked(has_avx512_bf16=False)
    twin.state_dict()  # unpacks
    trainer(ddp(), num_sanity_val_steps=1).fit(twin, loader(3), loader(1))
    assert_close(tensors(module), tensors(twin))
    saved = torch.load(tmp_path / "a")["state_dict"]["net.1.base.weight"]
    assert_same(saved.view(torch.uint8), twin.net[1].base.weight.data.view(torch.uint8))


@KINDS
@distributed(2, transports=["collective"])
def test_a_rank_holds_its_share_and_two_units_and_gathers_the_bytes(kind):
    def look(*args):
        gc.collect()
        whole = [t for t in gc.get_objects() if type(t) in (torch.Tensor, nn.Parameter) and t.shape == (WIDTH, WIDTH)]
        seen.append((buffers.nbytes, len(whole)))
        trace.clear()

    gc.collect()
    before = sum(type(t) in (torch.Tensor, nn.Parameter) and t.shape == (WIDTH, WIDTH) for t in gc.get_objects())
    seen, unit = [], WIDTH * WIDTH * (0.6 if "4" in kind else 1) + 4096
    with live_buffers() as buffers, tracing() as trace:
        trained(task(kind), ours(), callbacks=LambdaCallback(on_before_backward=look))
    rest = 16 * 2**10  # the stem, the head and gradients
    assert seen[-1][0] <= DEPTH * unit / 2 + 2 * unit + rest and seen[-1][1] <= before
    assert 0 < max(event.nbytes for event in trace.of("gather")) <= unit and not trace.of("read")


@FORMATS
@pytest.mark.parametrize("name", ["nf4", "8bit", "int8"])
def test_a_checkpoint_resumes_at_another_world_size(kind, name, tmp_path):
    _save(layout=(3, "direct"), kind=kind, name=name, folder=tmp_path)
    _resume(layout=(2, "direct"), name=name, folder=tmp_path)


@distributed()
def _save(kind, name, folder):
    trained(module := task(name), ours(state_dict_type=kind)).save_checkpoint(folder / "a")
    on_first_rank(partial(torch.save, tensors(module), folder / "expected"))


@distributed()
def _resume(name, folder):
    trained(module := task(name, seed=5), ours(), folder / "a")
    assert_same(tensors(module), torch.load(folder / "expected"))
    assert trained(module, ours(), folder / "a", max_epochs=2).global_step == 6  # into weights that are sharded already


@pytest.mark.parametrize("kind", ["nf4", "8bit", "int8"])
@distributed(2)
def test_it_becomes_whole_again(kind):
    trained(module := task(kind), ours())
    x = torch.randn(2, 5, generator=torch.Generator().manual_seed(0))
    expected, name = module(x), type(module.net[1].base.weight).__name__
    with summon_full_params(module):
        assert_same(module(x), expected)
    for whole in (copy.deepcopy(module.net), unshard(module)):
        assert not any(map(has_local_shard, quantised.weights_of(whole)))
        assert_same(whole(x), expected)
    assert type(module.net[1].base.weight).__name__ == name != "Parameter"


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
