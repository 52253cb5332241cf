"""A Fabric program that was written for DDP gives the same numbers."""

import copy
import gc
from functools import partial

import lightning_fabric
import pytest
import torch
import torch._dynamo.testing
import torch.distributed as dist
from lightning.fabric.plugins import MixedPrecision
from torch import nn

import lightning_fsdp_ext.pl
from examples import fabric as example
from lightning_fsdp_ext import unshard
from lightning_fsdp_ext.fabric import FSDPExtStrategy
from tests.support.fabric import Masked, assert_like_ddp, launched, loss_of, ours, program, train
from tests.support.harness import distributed
from tests.support.models import Experts, Odd, Recomputed, Talking, Wandering
from tests.support.parity import (
    ADAMW,
    SGD,
    WIDTH,
    Block,
    Language,
    Net,
    assert_close,
    batch,
    build,
    gradients,
    weights,
)

NETS = {
    "odd": (Odd, False),
    "tied": (Language, False),
    "experts": (partial(Net, Experts), True),
    "wandering": (Wandering, True),
    "talking": (Talking, True),
    "recomputed": (partial(Recomputed, "across", False), False),
}


@distributed()
@pytest.mark.parametrize("name", NETS)
def test_models(name):
    net, unused = NETS[name]
    assert_like_ddp(partial(program, net=net, steps=range(6), max_norm=0.5), unused=unused)
    assert_like_ddp(partial(program, net=net, make_optimizer=ADAMW, window=2, clip_val=0.1), unused=unused)


@distributed(ranks=2)
@pytest.mark.parametrize(
    "options",
    [
        {"sharding_strategy": "SHARD_GRAD_OP", "accumulation": "local"},
        {"sharding_strategy": "NO_SHARD"},
        {"sharding_strategy": "HYBRID_SHARD", "device_mesh": (2, 1)},
        {"cpu_offload": True, "activation_checkpointing_policy": {Block}},
        {"gather_budget": "auto", "auto_wrap_policy": "auto"},
    ],
    ids=str,
)
def test_options(options):
    assert_like_ddp(partial(program, steps=range(4), window=2), partial(ours, **options))


@distributed(ranks=2)
@pytest.mark.parametrize("precision", ["64-true", "bf16-mixed", "bf16-true", "16-true", "16-mixed"])
def test_precisions(precision):
    def scaler():
        return [MixedPrecision(precision, "cpu", torch.amp.GradScaler("cpu", 256.0))]

    # In a low dtype torch rounds the tail of a tensor otherwise than its body, and pieces have other tails.
    tolerance = {"bf16-true": 2**-6, "16-true": 2**-9}.get(precision, 1e-5)
    options = {"plugins": scaler} if precision == "16-mixed" else {"precision": precision}
    assert_like_ddp(partial(program, max_norm=0.5), tolerance=tolerance, **options)


class Generating(Net):
    def __init__(self):
        super().__init__()
        self.stem = nn.Sequential(nn.Linear(5, WIDTH), nn.BatchNorm1d(WIDTH))

    def generate(self, x):
        return self.head(self.blocks[0](self.stem(x)))


@distributed(ranks=3)
def test_separate_setup_plain_backward_marked_methods_buffers_and_weights_in_the_loss():
    def run(fabric):
        model = fabric.setup_module(build(Generating))
        model.mark_forward_method("generate")
        optimizer, seen = fabric.setup_optimizers(SGD(model.parameters())), []
        schedule = torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.5)
        for step in range(3):
            penalty = sum(param.square().sum() for param in model.parameters())
            (loss_of(model, step) + 1e-3 * (1 + dist.get_rank()) * penalty).backward()
            optimizer.step()
            optimizer.zero_grad()
            schedule.step()
            with torch.no_grad():
                seen.append(model.generate(batch(9)))
        return seen, weights(model)

    assert_like_ddp(run)


@distributed()
def test_a_model_with_batch_norm_is_called_twice_before_one_backward():
    def run(fabric):
        model = fabric.setup_module(build(Generating))
        fabric.backward(loss_of(model, 0) + loss_of(model, 1))
        return gradients(model)

    assert_like_ddp(run)


@distributed()
def test_two_models_and_a_teacher_that_is_not_set_up():
    def run(fabric):
        first, second, teacher = build(), build(), fabric.to_device(build(Net))
        first, second = first.net, nn.Sequential(nn.Linear(3, 5), second.net)
        (maker, making), (critic, judging) = (fabric.setup(net, SGD(net.parameters())) for net in (first, second))
        for step in range(3):
            judging.zero_grad()
            fabric.backward((critic(maker(batch(step)).detach()) - teacher(batch(step))).square().mean())
            judging.step()
            making.zero_grad()
            fabric.backward(critic(maker(batch(step + 5))).mean())
            making.step()
        return weights(maker), weights(critic)

    assert_like_ddp(run)


@distributed(ranks=2)
def test_a_model_that_is_compiled_before_setup():
    def run(fabric):
        torch._dynamo.reset()
        counter = torch._dynamo.testing.CompileCounterWithBackend("aot_eager")
        torch._dynamo.register_backend(lambda *args: counter(*args), name := f"counter{id(counter)}")
        model = fabric.setup(torch.compile(build(Net), backend=name))
        train(fabric, model, fabric.setup_optimizers(SGD(model.parameters())))
        assert counter.op_count
        return weights(model)

    assert_like_ddp(run)


@distributed(ranks=2)
@pytest.mark.parametrize("how", ["loaded", "reset"])
def test_empty_init_and_then_writes_before_setup(how):
    def run(fabric):
        saved = build(Masked).state_dict()
        with fabric.init_module(empty_init=True):
            module = Masked()
        if how == "loaded":
            module.load_state_dict(saved)
        else:
            module.apply(lambda part: hasattr(part, "reset_parameters") and part.reset_parameters())
        model, optimizer = fabric.setup(module, SGD(module.parameters()))
        return train(fabric, model, optimizer), weights(model), torch.rand(2)

    assert_like_ddp(run)


WRITES = {
    "setitem": lambda weight, values: weight.data.__setitem__(..., values),
    "halves": lambda weight, values: (weight[:2].copy_(values[:2]), weight[2:].copy_(values[2:])),
    "eye": lambda weight, values: nn.init.eye_(weight),
    "out": lambda weight, values: torch.mul(values, 2, out=weight),
    "lists": lambda weight, values: torch._foreach_copy_([weight], [values]),
    "indexed": lambda weight, values: weight.index_copy_(0, torch.arange(4), values),
    "numpy": lambda weight, values: weight.detach().numpy().__setitem__(..., values.numpy()),
}


@distributed(ranks=2, transports=["direct"])
@pytest.mark.parametrize("inside", [True, False])
def test_any_write_to_an_empty_weight_is_kept(inside):
    def run(fabric):
        def write():
            with torch.no_grad():
                for name, each in WRITES.items():
                    each(layers[name].weight, torch.arange(20.0).view(4, 5))

        with fabric.init_module(empty_init=True):
            layers = nn.ModuleDict({name: nn.Linear(5, 4, bias=False) for name in WRITES})
            if inside:
                write()
        if not inside:
            write()
        return weights(fabric.setup(layers))

    assert_like_ddp(run, FSDPExtStrategy)


@distributed(ranks=2)
def test_the_other_copy_of_fabric():
    fabric = launched("fsdp_ext", lightning_fabric.Fabric)
    assert type(fabric.strategy) is lightning_fsdp_ext.pl.fabric.FSDPExtStrategy
    assert_close(program(fabric), program(launched("ddp")))


@distributed(ranks=2)
def test_copies_unshard_and_a_rank_that_drops_its_model_first():
    def run(fabric):
        module = build(Net)
        model, optimizer = fabric.setup(module, SGD(module.parameters()))
        train(fabric, model, optimizer)
        twin = copy.deepcopy(model.module)
        unshard(model)
        with torch.no_grad():
            seen = model(batch())
        train(fabric, model, optimizer)
        if dist.get_rank():
            del module, model, optimizer
            gc.collect()
        return weights(twin), seen, None if dist.get_rank() else weights(model)

    assert_like_ddp(run)


@distributed(ranks=2, transports=["direct"])
def test_the_example_trains_as_under_ddp_and_resumes(tmp_path):
    example.train(launched("fsdp_ext"), 2, str(tmp_path / "a.ckpt"))
    resumed = example.train(launched("fsdp_ext"), 4, str(tmp_path / "a.ckpt"))
    assert resumed == pytest.approx(example.train(launched("ddp"), 4, None), rel=1e-5)
