"""GradientMonitor's numbers, against those that plain torch gives under DDP."""

import math
from functools import partial

import lightning as L
import pytest
import torch
import torch.distributed as dist
from lightning.pytorch.plugins.precision import MixedPrecision
from torch import nn

from examples.centralize import CentralizeGradients
from lightning_fsdp_ext import MixedPrecisionPolicy
from lightning_fsdp_ext.callbacks import GradientMonitor
from tests.support import parity
from tests.support.harness import distributed
from tests.support.monitoring import AWKWARD, ByHand, Poison, assert_logs_equal, by_hand, monitored, one_device
from tests.support.parity import SGD, Task, ddp, ours


def scaler(scale=1024.0):
    plugin = MixedPrecision("16-mixed", "cpu", torch.amp.GradScaler("cpu", init_scale=scale, growth_interval=2))
    plugin.forward_context = torch.enable_grad  # the loss scale alone, without the rounding of float16
    return [plugin]


def oracle(make=Task, group=str, **options):
    hand = ByHand(group)
    monitored(make, ddp(unused=True), [hand], **options)
    return hand.logs


@distributed(ranks=(2, 3))
def test_parameters_match_ddp_before_clipping():
    options = {"gradient_clip_val": 0.01, "accumulate_grad_batches": 2}
    expected = oracle(AWKWARD, **options)
    assert expected[0]["grad_norm/total"] > 0.1 and 0 < expected[0]["grad_zeros/net.stem.weight"] < 1
    assert not any("unused" in key or "norm/net.head.bias" in key for key in expected[0])
    strategies = [ddp(unused=True), ours(), ours(accumulation="local", ignored_modules={nn.LayerNorm})]
    if dist.get_world_size() == 2:
        strategies += [ours(sharding_strategy="NO_SHARD"), ours(sharding_strategy="HYBRID_SHARD", device_mesh=(2, 1))]
    for strategy in strategies:
        assert_logs_equal(monitored(AWKWARD, strategy, [GradientMonitor(1)], **options), expected)


@distributed(2)
def test_blocks_are_logged_every_n_steps():
    def block(name):
        return ".".join(name.split(".")[: 3 if "blocks" in name else 2])

    expected = oracle(AWKWARD, block, max_epochs=2)
    logs = monitored(AWKWARD, ours(), [GradientMonitor(3, per="Block")], max_epochs=2)
    assert "grad_norm/net.blocks.1" in logs[2]
    assert_logs_equal(logs, {step: expected[step] for step in (2, 5)})


@distributed(2)
def test_bf16_gradients_are_summed_without_rounding():
    hand = ByHand()
    strategy = ours(mixed_precision=MixedPrecisionPolicy(keep_low_precision_grads=True))
    logs = monitored(Task, strategy, [GradientMonitor(1), hand], precision="bf16-mixed")
    assert torch.bfloat16 in hand.dtypes
    assert_logs_equal(logs, hand.logs)


@distributed(2)
@pytest.mark.parametrize("fused", [False, True])
def test_values_are_unscaled(fused):
    make = partial(Task, optimizer=partial(SGD, fused=fused))
    assert_logs_equal(monitored(make, ours(), [GradientMonitor(1)], plugins=scaler()), oracle(make))


class Manual(Task):
    """Two optimizers, each with a backward of its own, which step on every second batch."""

    def __init__(self):
        super().__init__()
        self.automatic_optimization = False
        self.logs = {}

    def training_step(self, batch, batch_idx):
        grads, weights = {}, parity.weights(self)
        for optimizer, prefix in zip(self.optimizers(), ("net.blocks", "net.head"), strict=True):
            self.zero_grad()
            self.manual_backward(self.loss(batch))
            if batch_idx % 2 == 0:
                grads |= {name: grad for name, grad in parity.gradients(self).items() if name.startswith(prefix)}
                scale = self.trainer.scaler.get_scale() if self.trainer.scaler else 1
                nn.utils.clip_grad_value_(self.parameters(), 0.01 * scale)
                optimizer.step()
        if grads:
            self.logs[batch_idx] = by_hand(grads, weights)

    def configure_optimizers(self):
        return SGD(self.net.blocks.parameters()), SGD(self.net.head.parameters())


@distributed(2)
def test_manual_optimization_is_unscaled_and_unclipped():
    module = parity.build(Manual)
    monitored(lambda: module, ddp(), [])
    assert module.logs[2]["grad_max/total"] > 0.1
    # Step 1 is due and makes no update, so step 2 stands in.
    assert_logs_equal(monitored(Manual, ours(), [GradientMonitor(2)], plugins=scaler()), {2: module.logs[2]})


@distributed()
def test_all_ranks_name_the_non_finite_parameters_between_logged_steps():
    message = "Gradients are not finite at step 1: net.blocks.1.up.weight, net.head.bias."
    for strategy in (ours(), ddp()):
        module = parity.build()
        poison = Poison({"net.blocks.1.up.weight": math.nan, "net.head.bias": -math.inf}, steps={1})
        with pytest.raises(FloatingPointError) as caught:
            monitored(lambda: module, strategy, [poison, GradientMonitor(on_non_finite="raise")])  # noqa: B023
        assert str(caught.value) == message
        assert all(weight.isfinite().all() for weight in parity.weights(module).values())


@distributed(2)
def test_a_lasting_fault_warns_once_on_every_rank():
    poison = Poison({"net.head.weight": math.nan}, steps={0, 1, 3})
    with pytest.warns(RuntimeWarning) as caught:
        logs = monitored(Task, ours(), [poison, GradientMonitor(1), Poison({"net.head.weight": 0.0}, range(4))])
    messages = [str(warning.message) for warning in caught if "finite" in str(warning.message)]
    assert messages == [f"Gradients are not finite at step {step}: net.head.weight." for step in (0, 3)]
    assert math.isnan(logs[0]["grad_max/total"]) and math.isnan(logs[0]["grad_norm/total"])
    assert math.isfinite(logs[0]["grad_max/net.head.bias"])


class Overflows(Task):
    def training_step(self, batch, batch_idx):
        return self.loss(batch) * (math.inf if batch_idx == 1 and self.global_rank == 1 else 1)


@distributed(2)
@pytest.mark.parametrize("fused", [False, True])
def test_an_overflow_is_a_fault_only_where_the_scale_cannot_be_its_cause(fused):
    make = partial(Overflows, optimizer=partial(SGD, fused=fused))
    logs = monitored(make, ours(), [GradientMonitor(2, on_non_finite="raise")], plugins=scaler())
    assert list(logs) == [2, 3] and all(map(math.isfinite, logs[2].values()))
    with pytest.raises(FloatingPointError, match=r"at step 1: net\.stem\.weight"):
        monitored(make, ours(), [GradientMonitor(2, on_non_finite="raise")], plugins=scaler(0.5))


@distributed()
def test_the_example_callback_edits_gradients_as_under_ddp():
    class Check(L.Callback):
        def on_before_optimizer_step(self, trainer, module, optimizer):
            assert module.net.head.weight.grad.cpu().mean(1).abs().max() < 1e-6

    parity.assert_like_ddp(callbacks=lambda: [CentralizeGradients(), Check()])


class Unusual(L.LightningModule):
    """Sparse, longer than a chunk, in float64, starting at zero, and named like the total."""

    def __init__(self):
        super().__init__()
        self.table = nn.Embedding(10, 4, sparse=True)
        self.long = nn.Parameter(torch.randn(600_001))
        self.total = nn.Parameter(torch.zeros(3, dtype=torch.float64))

    def training_step(self, batch):
        return self.table(torch.tensor([1, 1, 4])).exp().sum() + self.long.relu().square().mean() + self.total.sum()

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), lr=0.01)


def test_one_device(tmp_path):
    hand = ByHand(lambda name: "total_" if name == "total" else name)
    fitter, logs = one_device(Unusual(), [GradientMonitor(1), hand], tmp_path)
    assert "grad_to_weight/total_" not in logs[0] and "grad_to_weight/total_" in logs[1]
    assert_logs_equal(logs, hand.logs)
    assert fitter.callback_metrics["grad_norm/total"] == pytest.approx(logs[3]["grad_norm/total"])


def test_huge_finite_gradients_are_no_fault(tmp_path):
    callbacks = [Poison({"net.head.bias": 1e30}, {3}), GradientMonitor(on_non_finite="raise")]
    assert one_device(Task(), callbacks, tmp_path)[0].global_step == 4


@pytest.mark.parametrize(
    ("options", "allowed"),
    [
        *(({"every_n_steps": value}, "at least 1") for value in (0, 2.5, True, "5")),
        ({"per": "layer"}, "'parameter', 'block'"),
        ({"on_non_finite": None}, "'warn', 'raise', 'ignore'"),
        ({"histograms": "yes"}, "True, False"),
        ({"heat_map": "flow.png"}, "True, False"),
    ],
)
def test_a_wrong_value_names_what_is_allowed(options, allowed):
    with pytest.raises(ValueError, match=f"{next(iter(options))}=.*{allowed}"):
        GradientMonitor(**options)


def test_what_cannot_work_is_refused_before_training(tmp_path):
    with pytest.raises(ValueError, match="needs a TensorBoardLogger"):
        one_device(Task(), [GradientMonitor(histograms=True)], tmp_path)
    fitter = L.Trainer(accelerator="cpu", strategy=L.pytorch.strategies.ModelParallelStrategy(), logger=False)
    with pytest.raises(ValueError, match="shards of ModelParallelStrategy"):
        GradientMonitor().setup(fitter, Task(), "fit")
