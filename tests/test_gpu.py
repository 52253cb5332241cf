"""What needs CUDA and NCCL. Run with `make test-gpu`, which uses up to two cards."""

from functools import partial

import pytest
import torch
from lightning.pytorch.callbacks import LambdaCallback
from torch import nn

from tests.harness import distributed
from tests.parity import ADAMW, SGD, Block, Net, Task, assert_like_ddp, build, loader, ours, trainer
from tests.test_ranks_differ import Wandering
from tests.test_training import Normalized, Odd

pytestmark = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a CUDA device")
on_cards = distributed(ranks=max(1, min(2, torch.cuda.device_count())), transports=["nccl"])
CUDA = {"accelerator": "cuda"}


@on_cards
@pytest.mark.parametrize("precision", ["32-true", "bf16-mixed", "16-mixed"])
@pytest.mark.parametrize(
    "options",
    [{}, {"sharding_strategy": "SHARD_GRAD_OP"}, {"sharding_strategy": "NO_SHARD"}, {"cpu_offload": True}],
    ids=str,
)
def test_parity(precision, options):
    for optimizer in (SGD, ADAMW):
        arguments = {"accumulate_grad_batches": 2, "gradient_clip_val": 1.0, "val": loader, "precision": precision}
        assert_like_ddp(partial(Task, Odd, optimizer), partial(ours, **options), **arguments, **CUDA)


@on_cards
def test_ranks_that_differ_and_fused_optimizers():
    make = partial(Task, Wandering, partial(ADAMW, fused=True))
    assert_like_ddp(make, unused=True, data=partial(loader, 8), **CUDA)


@on_cards
def test_sync_batchnorm():
    assert_like_ddp(Normalized, val=loader, sync_batchnorm=True, **CUDA)


@on_cards
def test_a_steady_step_never_waits_for_the_device():
    def watch(trainer, module, batch, index):
        torch.cuda.set_sync_debug_mode("error" if index >= 3 else "default")

    class Watched(Task):
        def optimizer_step(self, *args):
            super().optimizer_step(*args)
            torch.cuda.set_sync_debug_mode("default")

    fitter = trainer(ours(), callbacks=LambdaCallback(on_train_batch_start=watch), gradient_clip_val=1.0, **CUDA)
    fitter.fit(build(partial(Watched, optimizer=partial(ADAMW, fused=True))), loader(6))
    assert fitter.global_step == 6


@on_cards
def test_peak_memory_is_the_share_and_a_few_units():
    def net():
        return nn.Sequential(nn.Linear(5, 1024), *(Block(1024) for _ in range(24)), nn.Linear(1024, 3))

    module = build(partial(Task, net, partial(ADAMW, fused=True)))
    count = sum(param.numel() for param in module.parameters())
    trainer(ours(), **CUDA).fit(build(partial(Task, Net)), loader(1))  # cuBLAS takes its workspaces
    before = torch.cuda.memory_allocated()
    torch.cuda.reset_peak_memory_stats()
    trainer(ours(), **CUDA).fit(module, loader())
    # Two gathered units, two being reduced, and the gradients that autograd is making for a third.
    limit = 16 * count / torch.distributed.get_world_size() + 5.5 * 4 * count / 24
    assert torch.cuda.max_memory_allocated() - before < limit
