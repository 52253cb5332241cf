"""The units, collectives and empty parameters of a Fabric program."""

import inspect

import lightning as L
import pytest
import torch
from lightning.fabric.plugins import FSDPPrecision, MixedPrecision
from torch import nn
from torch.distributed.fsdp import wrap

from lightning_fsdp_ext import FSDPExtStrategy as TrainerStrategy
from lightning_fsdp_ext.fabric import FSDPExtStrategy
from tests.support.fabric import Masked, launched, loss_of, ours, train
from tests.support.harness import distributed
from tests.support.hostile import tracing
from tests.support.internals import engine_of
from tests.support.parity import SGD, Block, Net, build, is_sharded, weights


@distributed(ranks=2)
def test_empty_init_alone_takes_no_memory_and_is_initialised_in_setup():
    fabric = launched(ours())
    torch.manual_seed(0)
    with fabric.init_module(empty_init=True):
        module = Masked()
    assert all(param.is_empty for param in module.parameters())
    torch.manual_seed(1)
    with fabric.init_module(empty_init=True):
        twin = Masked()
    state = torch.get_rng_state()
    first, second = weights(fabric.setup(module)), weights(fabric.setup(twin))
    assert torch.equal(state, torch.get_rng_state())
    assert first["gain"].eq(0.5).all() and first["blocks.0.norm.weight"].eq(1).all()
    assert 0.2 < first["stem.weight"].std() < 0.3  # uniform within 1 / sqrt(5)
    assert not torch.equal(first["blocks.0.up.weight"], first["blocks.1.up.weight"])
    assert not torch.equal(first["stem.weight"], second["stem.weight"])


@distributed(ranks=2, transports=["direct"])
def test_a_padding_row_does_not_pass_for_an_empty_embeddings_values():
    fabric = launched(FSDPExtStrategy())
    with fabric.init_module(empty_init=True):
        table = nn.Embedding(50, 8, padding_idx=0)
    assert table.weight.is_empty
    values = weights(fabric.setup(table))["weight"]
    assert not values[0].any() and 0.8 < values[1:].std() < 1.2


@distributed(ranks=2)
def test_what_a_program_for_the_stock_strategy_brings():
    policy = torch.distributed.fsdp.MixedPrecision(param_dtype=torch.bfloat16)
    arguments = {"limit_all_gathers": True, "use_orig_params": True, "activation_checkpointing": Block}
    fabric = launched(FSDPExtStrategy(mixed_precision=policy, **arguments), plugins=FSDPPrecision("bf16-mixed"))
    with fabric.init_module():
        module = Net()
        module.blocks[1] = wrap.wrap(module.blocks[1])
    model, optimizer = fabric.setup(module, SGD(module.parameters()))
    train(fabric, model, optimizer, max_norm=1.0)
    assert [unit.name for unit in engine_of(module).runtime.units] == ["(root)", "blocks.1"]
    assert type(fabric.strategy.precision) is MixedPrecision


def test_it_has_the_trainers_arguments_and_names_but_refuses_what_needs_one():
    def arguments(kind):
        return {key.removesuffix("_plugin"): each.default for key, each in inspect.signature(kind).parameters.items()}

    assert arguments(FSDPExtStrategy) == arguments(TrainerStrategy)
    assert L.Fabric(strategy="fsdp_ext_cpu_offload", accelerator="cpu").strategy.cpu_offload.offload_params
    assert L.Fabric(strategy="fsdp_ext_notebook", accelerator="cpu").strategy._start_method == "fork"
    with pytest.raises(ValueError, match="step_in_backward=True needs a Trainer"):
        FSDPExtStrategy(step_in_backward=True)


@distributed(ranks=2)
def test_a_steady_step_sends_what_the_trainers_does():
    fabric, module = launched(ours()), build(Net)
    model, optimizer = fabric.setup(module, SGD(module.parameters()))
    assert all(map(is_sharded, module.parameters()))
    for step in range(4):
        with tracing() as trace:
            fabric.backward(loss_of(model, step))
            optimizer.step()
            optimizer.zero_grad()
    assert (len(trace.of("gather")), len(trace.of("reduce")), len(trace)) == (8, 4, 12)
