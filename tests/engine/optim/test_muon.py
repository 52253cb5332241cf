"""Muon's matrices have one owner each. Its rounding to bf16 magnifies a sum's last bit, so most tests use float64."""

from functools import partial
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from torch import nn

from lightning_fsdp_ext.engine.optim import muon
from lightning_fsdp_ext.engine.optim.step import adapt
from lightning_fsdp_ext.engine.tensor.local_shards import has_local_shard
from tests.support.checkpoints import FORMATS, assert_same, state, strategy, train
from tests.support.harness import distributed
from tests.support.hostile import tracing
from tests.support.internals import twins
from tests.support.models import Odd
from tests.support.parity import WIDTH, Net, Task, assert_close, assert_like_ddp, ours, plain, weights
from tests.support.steps import run

EXACT = {"precision": "64-true", "tolerance": 1e-10}


def make(params, **options):
    matrices = [param for param in params if param.ndim == 2 and param.numel()]
    groups = [{"params": matrices[::2]}, {"params": matrices[1::2], "nesterov": False, "ns_steps": 3, "momentum": 0.5}]
    return torch.optim.Muon(groups, **{"lr": 0.02, **options})


class Transposed(Odd):
    def __init__(self):
        super().__init__()
        self.stem.weight = nn.Parameter(torch.randn(5, WIDTH).t())


@distributed(ranks=3)
@pytest.mark.parametrize("options", [{}, {"cpu_offload": True}, {"ignored_modules": "net.head"}], ids=str)
def test_it_gives_ddps_numbers(options):
    optimizer = partial(make, adjust_lr_fn="match_rms_adamw", lr=torch.tensor(0.02))
    assert_like_ddp(partial(Task, Transposed, optimizer), partial(ours, **options), **EXACT)


@distributed(ranks=4)
def test_with_replicas():
    hybrid = partial(ours, sharding_strategy="HYBRID_SHARD", device_mesh=(2, 2))
    assert_like_ddp(partial(Task, Odd, make), hybrid, **EXACT)


@distributed(ranks=2)
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
def test_the_same_gradients_give_the_same_update(dtype):
    module, engine, twin = twins(lambda: Net().to(dtype))
    optimizers = make(module.parameters()), make(twin.parameters())
    adapt(optimizers[0], engine.world)
    for _ in range(2):
        module(torch.randn(4, 5, dtype=dtype)).square().mean().backward()
        for ours_, theirs in zip(module.parameters(), twin.parameters(), strict=True):
            theirs.grad = plain(ours_.grad)
        for optimizer in optimizers:
            optimizer.step()
    # torch's own kernels round the tail of a bf16 tensor otherwise than its body.
    assert_close(weights(module), weights(twin), 1e-6 if dtype == torch.float32 else 2**-7)


@distributed(ranks=3)
def test_each_matrix_is_orthogonalised_once_and_travels_twice_in_bf16():
    module, engine, _ = twins(partial(Net, depth=12))
    optimizer = make(module.parameters())
    adapt(optimizer, engine.world)
    run(module, 0)
    with tracing() as trace, mock.patch.object(muon, "orthogonalise", wraps=muon.orthogonalise) as spy:
        optimizer.step()
    matrices = [param for param in module.parameters() if param.ndim == 2]
    totals = torch.tensor([spy.call_count, trace.nbytes("exchange")])
    dist.all_reduce(totals)
    assert totals.tolist() == [len(matrices), 2 * 2 * sum(param.numel() for param in matrices)]
    assert abs(spy.call_count - len(matrices) / dist.get_world_size()) <= 2
    assert len(trace) == len(trace.of("exchange")) <= 10
    assert all(has_local_shard(optimizer.state[param]["momentum_buffer"]) for param in matrices)


@distributed(ranks=2)
@FORMATS
def test_it_resumes(kind, tmp_path):
    task = partial(Task, Net, make)
    train(strategy(kind), task).save_checkpoint(tmp_path / "a.ckpt")
    assert_same(state(train(strategy(kind), task, 2, tmp_path / "a.ckpt")), state(train(strategy(kind), task, 2)))
