"""Each argument and public method of DDPStrategy works, or is refused with a remedy."""

import copy
import inspect
from functools import partial

import pytest
import torch
import torch.distributed as dist
from lightning.fabric.strategies import DDPStrategy as FabricDDPStrategy
from lightning.pytorch.callbacks import LambdaCallback
from lightning.pytorch.strategies import DDPStrategy
from torch import nn
from torch.distributed.algorithms.ddp_comm_hooks import default_hooks

from lightning_fsdp_ext import FSDPExtStrategy, Unsupported, summon_full_params
from tests.support import fabric as fabrics
from tests.support.harness import distributed, on_cpus_and_gpus
from tests.support.parity import (
    WIDTH,
    Net,
    Task,
    assert_close,
    assert_like_ddp,
    build,
    fit,
    is_sharded,
    loader,
    ours,
    plain,
    trainer,
)


def test_every_argument_is_taken():
    for kind in DDPStrategy, nn.parallel.DistributedDataParallel:
        for name, parameter in inspect.signature(kind).parameters.items():
            if name not in ("module", "kwargs", "device_ids"):  # Lightning gives DDP those itself
                FSDPExtStrategy(**{name: parameter.default})


@pytest.mark.parametrize(
    ("arguments", "remedy"),
    [
        ({"ddp_comm_hook": default_hooks.fp16_compress_hook}, "fp16_compress_hook.*reduce_dtype"),
        ({"ddp_comm_wrapper": default_hooks.bf16_compress_wrapper}, "reduce_dtype"),
        ({"ddp_comm_state": object()}, "remove it and its hook"),
        ({"model_averaging_period": 4}, "Use DDPStrategy"),
        ({"init_sync": False}, "rank zero's"),
    ],
)
def test_an_argument_that_changes_ddps_numbers_is_refused(arguments, remedy):
    FSDPExtStrategy(ddp_comm_hook=default_hooks.allreduce_hook)
    with pytest.raises(Unsupported, match=remedy):
        FSDPExtStrategy(**arguments)


class Counting(Task):
    def __init__(self, automatic=True):
        super().__init__()
        self.register_buffer("count", torch.randn(2))
        self.automatic_optimization, self.seen = automatic, []

    def on_train_start(self):
        self.seen.append(plain(self.count))
        self.count += 10 * self.global_rank

    def loss(self, batch):
        self.seen.append(plain(self.count))
        self.count += 1 + self.global_rank
        return super().loss(batch)

    def training_step(self, batch, batch_idx):
        if self.automatic_optimization:
            return self.loss(batch)
        self.manual_backward(self.loss(batch))
        self.optimizers().step()


@distributed()
@pytest.mark.filterwarnings("ignore:`broadcast_buffers` is deprecated")
@pytest.mark.parametrize("arguments", [{}, {"broadcast_buffers": False}, {"forward_sync_buffers": False}])
def test_buffers_are_broadcast_when_ddp_broadcasts_them(arguments):
    for make, options in [
        (Counting, {"accumulate_grad_batches": 2, "val": loader, "max_epochs": 2}),
        (Counting, {"num_sanity_val_steps": 1, "val": loader}),
        (partial(Counting, automatic=False), {}),
    ]:
        assert_close(fit(make, ours(**arguments), **options), fit(make, DDPStrategy(**arguments), **options))

    def run(strategy):
        return fabrics.program(fabrics.launched(strategy), lambda: nn.Sequential(nn.BatchNorm1d(5), Net()))

    assert_close(run(fabrics.ours(**arguments)), run(FabricDDPStrategy(**arguments)))


@on_cpus_and_gpus()
def test_configure_ddp_takes_in_a_new_head():
    class Growing(Task):
        def on_train_batch_start(self, batch, batch_idx):
            if batch_idx == 2:
                strategy, self.net.head = self.trainer.strategy, nn.Linear(WIDTH, 3)
                strategy.model = self
                strategy.model_to_device()
                strategy.configure_ddp()
                strategy.setup_optimizers(self.trainer)

    assert_like_ddp(Growing)


@distributed()
def test_trainer_model_has_ddps_attributes_and_passes_for_the_module():
    def check(trainer, module):
        model = trainer.model
        assert model.module is module and not hasattr(module, "module")
        assert isinstance(model, Task) and model.net is module.net
        assert model.state_dict().keys() == module.state_dict().keys()
        assert type(copy.copy(model)) is Task
        with summon_full_params(model):
            assert not is_sharded(module.net.stem.weight)
        with model.join(), pytest.raises(Unsupported, match="Remove throw_on_early_termination"):
            model.join(throw_on_early_termination=True)
        model(torch.full((1, 5), float(dist.get_rank()))).sum().backward()  # DDP's forward arms it
        assert is_sharded(module.net.stem.weight.grad)

    fitter, module = trainer(ours(), callbacks=LambdaCallback(on_train_start=check)), build()
    fitter.fit(module, loader(1))
    assert fitter.model is module
