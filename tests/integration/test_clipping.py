"""A fused optimizer under mixed precision. Lightning refuses to clip beside one, so DDP's is not fused."""

from functools import partial

import pytest
import torch
from lightning.pytorch.callbacks import LambdaCallback
from lightning.pytorch.plugins import MixedPrecision

from lightning_fsdp_ext import summon_full_params
from lightning_fsdp_ext.callbacks import GradientMonitor
from tests.support.harness import distributed
from tests.support.models import Odd, Overflowing, Wandering
from tests.support.parity import ADAMW, SGD, Net, Task, assert_close, build, ddp, fit, loader, ours, trainer, weights


def scaling():
    return [MixedPrecision("16-mixed", "cpu", torch.amp.GradScaler("cpu", 256.0, growth_interval=2))]


MODES = {"bf16-mixed": {"precision": "bf16-mixed"}, "16-mixed": {"plugins": scaling}}


class OwnClipping(Task):
    def configure_gradient_clipping(self, optimizer, gradient_clip_val=None, gradient_clip_algorithm=None):
        self.clip_gradients(optimizer, gradient_clip_val, gradient_clip_algorithm)


@distributed(ranks=3)
@pytest.mark.parametrize("mode", MODES)
@pytest.mark.parametrize("algorithm", ["norm", "value"])
def test_the_trainer_clips(mode, algorithm):
    # One step, so that no rounding of a weight can magnify a last bit.
    options = {"gradient_clip_val": 0.05, "gradient_clip_algorithm": algorithm, "accumulate_grad_batches": 4}
    for optimizer in (SGD, ADAMW):
        expected = fit(partial(Task, Net, optimizer), ddp(), **options, **MODES[mode])
        assert_close(
            fit(partial(Task, Net, partial(optimizer, fused=True)), ours(), **options, **MODES[mode]), expected
        )
        actual = fit(partial(OwnClipping, Net, partial(optimizer, fused=True)), ours(), **options, **MODES[mode])
        assert_close(actual["weights"], expected["weights"])


@distributed(ranks=2)
def test_an_overflow_still_skips_the_step():
    options = {"plugins": scaling, "gradient_clip_val": 0.05, "data": partial(loader, 5)}
    actual = fit(partial(Overflowing, partial(SGD, fused=True)), ours(), **options)
    assert_close(actual, fit(partial(Overflowing, SGD), ddp(), **options))
    assert actual["seen"] == [256, 256, 128, 128, 256]


@distributed(ranks=1)  # Lightning allows such a step on one rank only
@pytest.mark.parametrize("task", [Task, OwnClipping])
@pytest.mark.filterwarnings("ignore:`training_step` returned `None`")
def test_a_window_that_ends_without_a_loss_leaves_the_scaler_ready(task):
    class Skipping(task):
        def training_step(self, batch, batch_idx):
            return None if batch_idx == 1 else self.loss(batch)

    options = {"plugins": scaling, "gradient_clip_val": 5.0, "accumulate_grad_batches": 2}
    actual = fit(partial(Skipping, Net, partial(SGD, fused=True)), ours(), **options)
    assert_close(actual["weights"], fit(partial(Skipping, Net, SGD), ddp(), **options)["weights"])


def summoning(trainer, module, optimizer):
    with summon_full_params(module, with_grads=True):
        module.net.stem.weight.grad.mul_(2)


def rebinding(trainer, module, optimizer):
    module.net.stem.weight.grad = module.net.stem.weight.grad * 2


def clearing(trainer, module, optimizer):
    module.net.stem.weight.grad = None


@distributed(ranks=3)
@pytest.mark.parametrize("hook", [None, summoning, rebinding, clearing])
def test_the_reduce_that_a_fused_optimizer_overlaps_is_never_read_early(hook):
    def trained(strategy, net):
        module = build(partial(Task, net, partial(SGD, fused=True)))
        callbacks = [LambdaCallback(on_before_optimizer_step=hook)] if hook else []
        trainer(strategy, callbacks=callbacks, accumulate_grad_batches=2).fit(module, loader(6))
        return weights(module)

    for net in (Net, Wandering) if hook else (Net, Odd, Wandering):
        assert_close(trained(ours(), net), trained(ddp(unused=True), net))


@distributed(ranks=2)
def test_the_monitor_sees_the_last_reduce():
    def norm(strategy):
        fitter = trainer(strategy, callbacks=GradientMonitor(1))
        fitter.fit(build(partial(Task, Net, partial(SGD, fused=True))), loader())
        return fitter.callback_metrics["grad_norm/total"]

    assert_close(norm(ours()), norm(ddp()))
