"""The plain tensors inside a quantised weight: their bytes, local shards and gathers."""

import copy
import gc
from functools import partial

import bitsandbytes as bnb
import pytest
import torch
from lightning.pytorch.callbacks import LambdaCallback
from torch import nn

from lightning_fsdp_ext import summon_full_params, unshard
from lightning_fsdp_ext.engine.plan import quantised
from tests.support.checkpoints import FORMATS, assert_same, on_first_rank
from tests.support.harness import distributed
from tests.support.hostile import live_buffers, tracing
from tests.support.parity import assert_close, average_by_hand, ddp, is_sharded, loader, plain, trainer
from tests.support.quantised import cpu_with_avx512_bf16
from tests.support.quantised_models import DEPTH, LAYERS, TORCHAO, WIDTH, Adapted, ours, task, trained

pytestmark = pytest.mark.filterwarnings("ignore:(?s).*(Merge lora module|inputs will be cast|config file|eval mode)")
KINDS = pytest.mark.parametrize("kind", [*LAYERS, *TORCHAO])


def tensors(module):
    return {
        name: plain(part).reshape(-1).view(torch.uint8) if not part.requires_grad else plain(part)
        for part, name in quantised.weights_of(module).items()
    }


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
    assert all(map(is_sharded, large)) and len(large) >= DEPTH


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
        assert not any(map(is_sharded, quantised.weights_of(whole)))
        assert_same(whole(x), expected)
    assert type(module.net[1].base.weight).__name__ == name != "Parameter"
