"""With `expert_parallel=True` the numbers are DDP's, and in an ordinary step no expert's weight or gradient travels."""

import gc
import weakref
from functools import partial
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from lightning.pytorch.callbacks import LambdaCallback
from torch import nn
from torch.utils.checkpoint import checkpoint, create_selective_checkpoint_contexts

from lightning_fsdp_ext import MixedPrecisionPolicy, Unsupported
from lightning_fsdp_ext.engine import local_shard_of
from lightning_fsdp_ext.engine.core import as_needed
from lightning_fsdp_ext.engine.core.unit import Unit
from tests.support import gpu, hostile
from tests.support.experts import Experts, Mixture, language_model, parallel, task
from tests.support.harness import distributed, on_cpus_and_gpus, on_gpus
from tests.support.lora import Tuning, tokens
from tests.support.parity import WIDTH, Task, assert_close, build, ddp, fit, loader, trainer

pytestmark = pytest.mark.filterwarnings("ignore:.*(find_unused_parameters|target_parameters|eval mode|is deprecated)")


def moved_experts(make, strategy, data=lambda: loader(3), **options):
    """What `fit` returns, and the units of experts that were gathered or reduced on the way."""
    moved = []

    def noting(method):
        def noted(unit, *args):
            if unit.is_on_demand:
                moved.append(unit.name)
            return method(unit, *args)

        return noted

    spies = {name: noting(getattr(Unit, name)) for name in ("_launch_gather", "_reduce_gradients")}
    with mock.patch.multiple(Unit, **spies), hostile.tracing() as trace:
        result = fit(make, strategy, data, **options)
    assert trace.of("exchange")
    return result, moved


def assert_only_tokens_travel(make, strategy=parallel, data=lambda: loader(3), tolerance=1e-5, **options):
    expected = fit(make, ddp(), data, **options)
    actual, moved = moved_experts(make, strategy(), data, **options)
    assert moved == []
    assert_close(actual, expected, tolerance)


@distributed(ranks=3)
@pytest.mark.parametrize("options", [{"count": 1}, {"count": 2}, {"count": 7}, {"count": 7, "skew": 50.0}], ids=str)
def test_any_number_of_experts_with_any_routing(options):
    assert_only_tokens_travel(task(**options), gradient_clip_val=0.1, val=lambda: loader(1))


@on_cpus_and_gpus()
@pytest.mark.parametrize(
    "options",
    [
        {"activation_checkpointing_policy": {Mixture}},
        {"cpu_offload": True},
        {"gather_budget": "auto", "sharding_strategy": "SHARD_GRAD_OP"},
    ],
    ids=lambda options: next(iter(options)),
)
def test_options_with_accumulation(options):
    assert_only_tokens_travel(task(), partial(parallel, **options), accumulate_grad_batches=2)


class Selective(Mixture):
    def forward(self, x):
        keeping_products = partial(create_selective_checkpoint_contexts, [torch.ops.aten.mm.default])
        return checkpoint(super().forward, x, use_reentrant=False, context_fn=keeping_products)


@distributed()
def test_selective_checkpointing():
    assert_only_tokens_travel(task(Selective))


@distributed()
def test_ranks_recompute_as_needed_together():
    end_forward = as_needed._Attempt.end_forward
    sizes = []

    def dropping_on_one_rank(attempt, output):
        end_forward(attempt, output)
        sizes.append(attempt.call.size.saved_bytes)
        if dist.get_rank() == 1:
            attempt.call.drop()

    with mock.patch.object(as_needed._Attempt, "end_forward", dropping_on_one_rank):
        assert_only_tokens_travel(task(skew=50.0), partial(parallel, activation_checkpointing_policy="as_needed"))
    by_rank = [None, None]
    dist.all_gather_object(by_rank, sizes[-1])
    assert by_rank[0] >= by_rank[1] + 16 * WIDTH * 4  # The planner sees that rank 0 holds all 16 pairs.


@distributed()
def test_step_in_backward():
    expected = fit(task(), ddp(unused=True))["weights"]
    module = build(task())
    trainer(parallel(step_in_backward=True)).fit(module, loader())
    assert_close({name: value.cpu() for name, value in module.state_dict().items()}, expected)


@distributed(ranks=4)
def test_hybrid_sharding():
    hybrid = partial(parallel, sharding_strategy="HYBRID_SHARD", device_mesh=(2, 2))
    assert_only_tokens_travel(task(), hybrid, accumulate_grad_batches=2, gradient_clip_val=0.1)


class Elaborate(nn.Module):
    """Its count has another name, and it has a shared layer, a buffer for each expert, and a single parameter."""

    def __init__(self, count):
        super().__init__()
        self.n = count
        self.weight = nn.Parameter(torch.randn(count, 6, WIDTH).mT / 3)
        self.gain = nn.Parameter(torch.ones(()))
        self.shared = nn.Linear(6, WIDTH)
        self.register_buffer("scale", torch.rand(count))

    def forward(self, x, chosen, gates):
        dense = torch.zeros(len(x), self.n, device=x.device).scatter(1, chosen, gates) * self.scale
        each = self.shared(torch.einsum("tw,ewh->teh", x, self.weight).tanh())
        return self.gain * torch.einsum("te,tew->tw", dense, each)


@distributed()
def test_a_module_with_other_tensors():
    assert_only_tokens_travel(task(experts=Elaborate))


class Streaming(Task):
    def forward(self, x):
        side = torch.cuda.Stream()
        side.wait_stream(torch.cuda.current_stream())
        x.record_stream(side)
        with torch.cuda.stream(side):
            output = self.net(x)
        torch.cuda.current_stream().wait_stream(side)
        output.record_stream(torch.cuda.current_stream())
        return output


@on_gpus()
def test_a_side_stream():
    expected = fit(task(), ddp(unused=True), lambda: loader(3))
    assert_close(moved_experts(task(kind=Streaming), parallel()), (expected, []))


ON_EXPERTS = ("q_proj", "mlp.experts.gate_up_proj", "mlp.experts.down_proj")
MODELS = {
    "qwen3_moe": {"checkpointing": {"use_reentrant": False}},
    "mixtral": {"kind": "mixtral", "experts_implementation": "eager", "checkpointing": {"use_reentrant": True}},
    "shared": {"kind": "qwen2_moe"},
    "biases": {"kind": "gpt_oss"},
    "lora": {"adapted": ("q_proj", "o_proj")},
    "lora_on_experts": {"adapted": ON_EXPERTS, "checkpointing": {"use_reentrant": False}},
    "lora_on_transposed_experts": {"kind": "gpt_oss", "adapted": ON_EXPERTS},
}


@distributed()
@pytest.mark.parametrize("model", MODELS)
def test_transformers(model):
    assert_only_tokens_travel(partial(Tuning, partial(language_model, **MODELS[model])), data=tokens, tolerance=1e-4)


@on_gpus()
@pytest.mark.parametrize("cast_all", [False, True])
def test_bf16(cast_all):
    """The sums run in another order, so the first gradients are compared, and to bf16's precision."""
    make = partial(Tuning, language_model)
    strategy = partial(parallel, mixed_precision=MixedPrecisionPolicy(cast_all=cast_all))
    options = {"precision": "bf16-mixed", "max_steps": 1}
    (expected,) = fit(make, strategy(expert_parallel=False), tokens, **options)["gradients"]
    actual, moved = moved_experts(make, strategy(), tokens, **options)
    assert moved == []
    for name, grad in actual["gradients"][0].items():
        assert (grad - expected[name]).norm() < 0.03 * expected[name].norm(), name


class Compiled(Task):
    fullgraph = False

    def configure_model(self):
        for block in self.net.blocks:
            block.compile(backend="eager", fullgraph=self.fullgraph)


@distributed()
def test_a_compiled_block_ends_its_graph_at_the_experts():
    strategy = partial(parallel, auto_wrap_policy={Mixture})
    expected = fit(task(), ddp(unused=True), lambda: loader(3))
    assert_close(moved_experts(task(kind=Compiled), strategy()), (expected, []))
    torch.compiler.reset()
    with mock.patch.object(Compiled, "fullgraph", True), pytest.raises(Unsupported, match="expert_parallel"):
        fit(task(kind=Compiled), strategy())


@distributed()
def test_a_token_travels_once_to_a_rank_and_a_shard_is_whole_experts():
    module = build(task(skew=50.0))
    with hostile.tracing() as trace:
        trainer(parallel()).fit(module, loader(1))
    assert len(local_shard_of(module.net.blocks[0].experts.bias)) == [3, 2][dist.get_rank()] * 7
    _counts, _pairs, rows, *_ = trace.of("exchange")
    assert rows.nbytes == 4 * WIDTH * 4  # Each of the four tokens has both its experts on rank 0.


class Sampling(Task):
    def on_train_batch_start(self, data, index):
        if dist.get_rank() == 0 and index == 1:
            with torch.no_grad():
                self(data[0])


@distributed()
def test_a_lone_call_gathers_once_and_the_next_step_exchanges_again():
    _, moved = moved_experts(task(kind=Sampling), parallel(auto_wrap_policy={Mixture}))
    assert sorted(moved) == [f"net.blocks.{block}.experts.{name}" for block in "01" for name in ("bias", "down", "up")]


class Batched(Experts):
    """It never waits for the device."""

    def forward(self, hidden, index, scores):
        inner = torch.einsum("tw,tkhw->tkh", hidden, self.up[index]) + self.bias[index]
        return torch.einsum("tkh,tkwh,tk->tw", inner.tanh(), self.down[index], scores)


@gpu.simulated_only
@on_gpus()
def test_a_layer_waits_for_the_device_once_in_forward_and_never_in_backward():
    marks = []
    hooks = ("on_train_batch_start", "on_before_backward", "on_after_backward")
    marking = LambdaCallback(**dict.fromkeys(hooks, lambda *args: marks.append(gpu.waits())))
    trainer(parallel(), callbacks=marking).fit(build(task(experts=Batched)), loader(3))
    start, before_backward, end = marks[-3:]
    assert (before_backward - start, end - before_backward) == (2, 0)


@distributed()
def test_the_private_graph_and_the_model_are_freed():
    saved = []

    class Spying(Experts):
        def expert(self, number, x):
            inner = torch.tanh(x @ self.up[number].T)
            saved.append(weakref.ref(inner.untyped_storage()))
            return inner @ self.down[number].T

    def check(*args):
        assert saved and not any(reference() for reference in saved)

    gc.disable()
    try:
        module = build(task(experts=Spying))
        trainer(parallel(), callbacks=LambdaCallback(on_after_backward=check)).fit(module, loader(2))
        shard = weakref.ref(local_shard_of(module.net.blocks[0].experts.up).untyped_storage())
    finally:
        gc.enable()
    del module
    gc.collect()  # The Trainer has cycles of its own.
    trainer(parallel()).fit(build(task()), loader(1))  # At its first sync point, no rank needs the old shards.
    assert shard() is None
