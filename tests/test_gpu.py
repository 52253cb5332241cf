"""Training with CUDA and NCCL, on real GPUs or on simulated ones. One real GPU is enough."""

import gc
import os
import subprocess
import sys
from contextlib import nullcontext
from functools import partial
from pathlib import Path

import lightning as L
import pytest
import torch
import torch.distributed as dist
from lightning.fabric.plugins.environments.lightning import find_free_network_port
from lightning.pytorch.callbacks import LambdaCallback, WeightAveraging
from torch import nn

from lightning_fsdp_ext.callbacks import GradientMonitor
from tests.support import fabric, gpu
from tests.support.harness import TIMEOUT, on_gpus
from tests.support.models import Normalized, Odd, Talking, Wandering
from tests.support.parity import (
    ADAMW,
    SGD,
    Block,
    Language,
    Net,
    Rounded,
    Task,
    assert_close,
    assert_like_ddp,
    build,
    casting_all,
    ddp,
    fit,
    fp16_mixed,
    is_sharded,
    loader,
    ours,
    trainer,
    weights,
)

HYBRID = {"sharding_strategy": "HYBRID_SHARD", "device_mesh": (2, 2)}
FUSED = partial(ADAMW, fused=True)

# A last bit in a sum, from another order or another kernel, can round to the next number of the low dtype.
PRECISIONS = {
    "32-true": {},
    "bf16-mixed": {"precision": "bf16-mixed", "tolerance": 4 * torch.finfo(torch.bfloat16).eps},
    "16-mixed": {"plugins": lambda: [fp16_mixed(256.0)], "tolerance": 4 * torch.finfo(torch.float16).eps},
}


def assert_parity(precision, optimizer, **options):
    arguments = {"accumulate_grad_batches": 2, "gradient_clip_val": 1.0, "val": loader, **PRECISIONS[precision]}
    assert_like_ddp(partial(Task, Odd, optimizer), partial(ours, **options), **arguments)


# SGD shows a wrong scale, which Adam hides.
each_precision = pytest.mark.parametrize(
    ("precision", "optimizer"),
    [("32-true", ADAMW), ("bf16-mixed", SGD), ("16-mixed", SGD)],
    ids=["32-true", "bf16-mixed", "16-mixed"],
)


@on_gpus()
@each_precision
@pytest.mark.parametrize(
    "options",
    [
        {},
        {"sharding_strategy": "SHARD_GRAD_OP"},
        {"sharding_strategy": "NO_SHARD"},
        {"cpu_offload": True},
        {"gather_budget": "1GiB", "accumulation": "local"},
        {"gather_budget": "auto"},
    ],
    ids=str,
)
def test_parity(precision, optimizer, options):
    assert_parity(precision, optimizer, **options)


@on_gpus(ranks=4)
@each_precision
@pytest.mark.parametrize("offload", [False, True])
def test_parity_of_two_replicas_of_two_shards(precision, optimizer, offload):
    assert_parity(precision, optimizer, cpu_offload=offload, **HYBRID)


@on_gpus()
@pytest.mark.parametrize("net", [Odd, Language])
def test_a_tied_model_with_and_without_cast_all(net):
    options = {**PRECISIONS["bf16-mixed"]}
    units = {Block, nn.Embedding}
    assert_like_ddp(partial(Task, net), partial(ours, auto_wrap_policy=units), **options)
    tolerance = options.pop("tolerance")
    actual = fit(partial(Task, net), casting_all(auto_wrap_policy=units), **options)
    assert_close(actual, fit(partial(Rounded, net), ddp(), **options), tolerance)


@on_gpus()
def test_fabric():
    fabric.assert_like_ddp(partial(fabric.program, window=2, max_norm=1.0))


@on_gpus()
def test_low_gradients_are_summed_in_fp32():
    """One step, so that no rounding of a weight can magnify a last bit."""
    assert_like_ddp(data=partial(loader, 2), accumulate_grad_batches=2, precision="bf16-mixed")


@on_gpus()
@pytest.mark.parametrize("precision", ["bf16-mixed", "16-mixed"])
def test_clipping_beside_a_fused_optimizer(precision):
    options = {"gradient_clip_val": 0.1, **PRECISIONS[precision]}
    tolerance = options.pop("tolerance")
    actual = fit(partial(Task, Net, partial(SGD, fused=True)), ours(), **options)
    assert_close(actual, fit(Task, ddp(), **options), tolerance)


class Dropping(Block):
    def forward(self, *, x):
        return super().forward(nn.functional.dropout(x, 0.5))


class ByKeyword(Net):
    def __init__(self):
        super().__init__(Dropping)

    def forward(self, x):
        return self.head(self.blocks[2](x=self.blocks[1](x=self.blocks[0](x=self.stem(x)))))


@on_gpus()
def test_a_checkpointed_block_without_positional_arguments_repeats_its_dropout():
    assert_like_ddp(partial(Task, ByKeyword), partial(ours, activation_checkpointing_policy=Block))


@on_gpus()
def test_one_rank_copies_to_the_host():
    class Snapshot(Task):
        def on_train_batch_end(self, *args):
            if self.global_rank == 0:
                self.seen = [value.to("cpu") for value in self.state_dict().values()]
                assert {type(value) for value in self.seen} == {torch.Tensor}

    assert_like_ddp(Snapshot)


@on_gpus()
def test_an_average_on_the_host_stays_sharded():
    def seeded():
        torch.manual_seed(0)
        return Task()

    averages = []
    assert_like_ddp(seeded, callbacks=lambda: averages.append(WeightAveraging("cpu")) or averages[-1:])
    assert all(p.is_cpu and is_sharded(p) for p in averages[-1]._average_model.parameters())


class TalkingAside(Talking):
    def total(self, x):
        side = torch.cuda.Stream()
        side.wait_stream(torch.cuda.current_stream())
        with torch.cuda.stream(side):
            dist.all_reduce(x)
        torch.cuda.current_stream().wait_stream(side)
        return x


@on_gpus()
@pytest.mark.parametrize("net", [Talking, TalkingAside])
def test_own_collectives_beside_a_prefetch_while_ranks_differ(net):
    assert_like_ddp(partial(Task, net), unused=True, data=partial(loader, 8))


@on_gpus()
@pytest.mark.parametrize("offload", [False, True])
def test_a_fused_optimizer_takes_the_loss_scale(offload):
    class Unrecorded(Task):
        def on_before_optimizer_step(self, optimizer):
            self.trainer.callbacks[0].gradients[-1] = {}  # they are still scaled, and so is their rounding

    make = partial(Unrecorded, Net, FUSED)
    assert_like_ddp(make, partial(ours, cpu_offload=offload), **PRECISIONS["16-mixed"])


@on_gpus(ranks=4)
@pytest.mark.parametrize("options", [{}, HYBRID], ids=str)
def test_stepping_on_the_thread_of_backward(options):
    modules = [build(partial(Task, Odd)) for _ in range(2)]
    for module, early in zip(modules, (False, True), strict=True):
        trainer(ours(step_in_backward=early, **options)).fit(module, loader())
    assert_close(*map(weights, modules))


@on_gpus()
def test_the_host_updates_beside_backward():
    modules = [build(partial(Task, partial(Net, depth=8), FUSED)) for _ in range(2)]
    for module, chosen in zip(modules, (ddp(), ours(cpu_offload=True)), strict=True):
        trainer(chosen).fit(module, loader(10))
    assert_close(*map(weights, modules), 1e-4)  # the host's kernel is not the card's


@on_gpus()
def test_muon():
    make = partial(Task, Net, lambda params: torch.optim.Muon([p for p in params if p.ndim == 2], lr=0.02))
    assert_like_ddp(make, precision="64-true", tolerance=1e-10)


@on_gpus()
def test_gradient_monitor():
    assert assert_like_ddp(callbacks=lambda: [GradientMonitor(1)])["metrics"]["grad_norm/total"] > 0


@on_gpus()
@pytest.mark.parametrize("kind", ["full", "sharded"])
@pytest.mark.parametrize("offload", [False, True])
def test_resume(kind, offload):
    make, saving = partial(Task, Net, FUSED), partial(ours, state_dict_type=kind, cpu_offload=offload)
    first = trainer(saving())
    first.fit(build(make), loader())
    first.save_checkpoint(path := f"{kind}-{offload}.ckpt")
    resumed = fit(make, saving(), ckpt_path=path, max_epochs=2)
    assert_close(resumed["weights"], fit(make, saving(), max_epochs=2)["weights"])


@on_gpus()
def test_ranks_that_differ_and_fused_optimizers():
    make = partial(Task, Wandering, FUSED)
    assert_like_ddp(make, unused=True, data=partial(loader, 8))


@on_gpus()
def test_sync_batchnorm():
    assert_like_ddp(Normalized, val=loader, sync_batchnorm=True)


@on_gpus()
@pytest.mark.parametrize("precision", ["32-true", "bf16-mixed"])
def test_a_steady_step_never_waits_for_the_device(precision):
    def watch(trainer, module, batch, index):
        torch.cuda.set_sync_debug_mode("error" if index >= 3 else "default")
        with pytest.raises(RuntimeError, match="synchroniz") if index >= 3 else nullcontext():
            batch[0].sum().item()  # so the mode does see a wait

    class Watched(Task):
        def optimizer_step(self, *args):
            super().optimizer_step(*args)
            torch.cuda.set_sync_debug_mode("default")

    options = {"callbacks": LambdaCallback(on_train_batch_start=watch), "gradient_clip_val": 1.0}
    fitter = trainer(ours(), precision=precision, **options)
    fitter.fit(build(partial(Watched, optimizer=FUSED)), loader(9))  # with the steps in which waits are timed
    assert fitter.global_step == 9


@on_gpus()
def test_peak_memory_is_the_share_and_a_few_units():
    width = 256 if gpu.is_simulated() else 1024  # torch's allocator may add up to 1 MiB to a block

    def net():
        return nn.Sequential(nn.Linear(5, width), *(Block(width) for _ in range(24)), nn.Linear(width, 3))

    module = build(partial(Task, net, FUSED))
    count = sum(param.numel() for param in module.parameters())
    trainer(ours()).fit(build(partial(Task, Net)), loader(1))  # cuBLAS takes its workspaces
    gc.collect()  # what earlier tests left must not make room later
    before = torch.cuda.memory_allocated()
    torch.cuda.reset_peak_memory_stats()
    trainer(ours()).fit(module, loader())
    share = 16 * count / dist.get_world_size()
    # Two gathered units, two being reduced, and the gradients that autograd is making for a third.
    assert share < torch.cuda.max_memory_allocated() - before < share + 5.5 * 4 * count / 24


def test_under_lightnings_own_process_group():
    """In the other tests, the harness has made the default group."""
    env = {**gpu.environment(), "MASTER_PORT": str(find_free_network_port())}
    command, root = [sys.executable, "-m", __name__], Path(__file__).parents[1]
    ranks = [subprocess.Popen(command, cwd=root, env=env | gpu.rank_environment(rank, 2)) for rank in range(2)]
    try:
        assert [rank.wait(TIMEOUT) for rank in ranks] == [0, 0]
    finally:
        for rank in ranks:
            rank.kill()


if __name__ == "__main__":
    nodes = int(os.environ.get("TEST_NODES", 1))
    first = L.Trainer(
        strategy="ddp", devices=2 // nodes, num_nodes=nodes, accelerator="cuda", barebones=True, max_steps=1
    )
    first.fit(Task(), loader(samples=8))  # makes the default group
    assert_like_ddp(partial(Task, Odd), gradient_clip_val=1.0)
