"""torch's Join under Fabric. The oracle is DDP: with Join where its ranks stay equal, and else with `loss * 0`."""

from contextlib import nullcontext

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.algorithms import Join

from lightning_fsdp_ext import Unsupported
from tests.support import fabric as fabrics
from tests.support.harness import distributed, on_cpus_and_gpus
from tests.support.parity import SGD, Net, assert_close, batch, build, weights

COUNTS = (2, 6, 4)


@distributed(ranks=3)  # On the simulated GPU, DDP's own Join frees a tensor too early.
def test_weights_and_buffers_are_those_of_ddps_join():
    def run(fabric):
        module = build(lambda: nn.Sequential(Net(), nn.BatchNorm1d(3)))
        model, optimizer = fabric.setup(module, torch.optim.SGD(module.parameters(), 0.1))
        for counts in (COUNTS, (3, 1, 2)):
            with Join([model._forward_module]):
                for step in range(counts[fabric.global_rank]):
                    optimizer.zero_grad()
                    fabric.backward(fabrics.loss_of(model, step))
                    optimizer.step()
        return weights(model)

    fabrics.assert_like_ddp(run)


@on_cpus_and_gpus()
def test_two_models_with_windows_clipping_momentum_and_a_changing_rate():
    def run(fabric, joins):
        first = fabric.setup_module(build(Net))
        second = fabric.setup_module(build(lambda: nn.Linear(3, 3)))
        optimizer = fabric.setup_optimizers(SGD([*first.parameters(), *second.parameters()]))
        count = COUNTS[fabric.global_rank] + 1  # It ends inside a window.
        for _ in range(2):
            with Join([first._forward_module, second._forward_module]) if joins else nullcontext():
                for step in range(min(count, 6) if joins else 6):
                    is_inside = step % 2 == 0
                    with fabric.no_backward_sync(first, is_inside), fabric.no_backward_sync(second, is_inside):
                        fabric.backward(second(first(batch(step).cpu())).square().mean() * (step < count))
                    if not is_inside:
                        optimizer.param_groups[0]["lr"] = 0.1 / step
                        fabric.clip_gradients(first, optimizer, max_norm=0.2)
                        optimizer.step()
                        optimizer.zero_grad()
        return weights(first), weights(second)

    expected = run(fabrics.launched("ddp"), joins=False)
    assert_close(run(fabrics.launched(fabrics.ours(auto_wrap_policy={nn.Linear})), joins=True), expected)


@distributed()
def test_what_cannot_be_joined_names_its_remedy():
    fabric = fabrics.launched(fabrics.ours())
    model = fabric.setup(build(Net))
    with pytest.raises(Unsupported, match="Remove divide_by_initial_world_size"):
        Join([model._forward_module], divide_by_initial_world_size=False)
    with pytest.raises(RuntimeError, match="exhausted"), model._forward_module.join(throw_on_early_termination=True):
        for step in range(dist.get_rank()):
            fabric.backward(fabrics.loss_of(model, step))
    with pytest.raises(Unsupported, match=r"run out of batches.*clip_gradients"), Join([model._forward_module]):
        for step in range(dist.get_rank()):
            fabric.backward(fabrics.loss_of(model, step))
            nn.utils.clip_grad_norm_(model.parameters(), 0.1)
