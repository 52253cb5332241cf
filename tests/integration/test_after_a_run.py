"""After a Trainer call the model is the user's again, on all ranks or on one."""

import copy
import gc
import multiprocessing
import os

import lightning as L
import pytest
import torch
import torch.distributed as dist
from lightning.fabric.plugins.environments.lightning import find_free_network_port
from torch import nn

from lightning_fsdp_ext import load_checkpoint, unshard
from tests.support.harness import FORKS, TIMEOUT, distributed
from tests.support.parity import (
    SGD,
    Task,
    assert_close,
    batch,
    build,
    ddp,
    gradients,
    is_sharded,
    loader,
    ours,
    trainer,
    weights,
)

pytestmark = pytest.mark.filterwarnings("ignore:.*torch.jit.* is (deprecated|not supported)")


def own_values(net):
    net.stem.weight.data.copy_(net.stem.weight.data.cpu().roll(dist.get_rank() + 1))
    net.head.bias.data = torch.full((3,), float(dist.get_rank()))


def own_training(net):
    optimizer = SGD(net.parameters())
    for step in range(2):
        net(batch(step)).square().mean().backward()
        optimizer.step()
    return gradients(net)


def resized(net):
    before = net.head.weight.data
    net.head.weight.data = torch.cat([before, before])
    result = net.head.weight.sum(1)
    net.head.weight.data = net.head.weight.data[:3] * 2
    return result


def moved_into_a_plain_layer(net):
    layer = nn.Linear(5, 13)
    layer.weight.data, layer.bias = net.stem.weight.data, nn.Parameter(net.stem.bias.data)
    net.stem.weight.data = torch.zeros(13, 5)
    net.stem = layer


def in_place(net):
    with torch.no_grad():
        net.stem.weight += 1
        net.head.weight[0] = 0
        nn.init.zeros_(net.blocks[1].up.bias)


EDITS = {
    "in place": in_place,
    "own values": own_values,
    "own training": own_training,
    "resize": resized,
    "new layer": moved_into_a_plain_layer,
    "half": lambda net: (net.half()(batch().half()), net.float())[0],
    "load": lambda net: net.load_state_dict({key: value.cpu() / 2 for key, value in net.state_dict().items()}) and None,
    "script": lambda net: torch.jit.script(net)(batch()),
    "script a part": lambda net: torch.jit.script(net.blocks[0].up)(torch.ones(13)),
    "trace": lambda net: torch.jit.trace(net, batch())(batch(1)),
    "export": lambda net: torch.export.export(net, (batch(),)).module()(batch(1)),
    "unshard": lambda net: unshard(net).stem.weight.data.mul_(2),
}


@distributed()
@pytest.mark.parametrize("edit", EDITS)
def test_an_edit_and_a_later_fit(edit):
    def run(strategy, alone):
        module, seen = build(), []
        trainer(strategy()).fit(module, loader(2))
        if dist.get_rank() == 0 or not alone:
            seen.append(copy.deepcopy(tree(EDITS[edit](module.net))))
        seen += [module(batch()).detach(), weights(module)]
        trainer(strategy()).fit(module, loader(2))
        assert strategy is ddp or all(map(is_sharded, module.parameters()))
        return seen, weights(module)

    def tree(value):
        return value.detach().cpu() if isinstance(value, torch.Tensor) else value

    for alone in (False, True):
        assert_close(run(ours, alone), run(ddp, alone), 2e-3 if edit == "half" else 1e-5)


@distributed(ranks=2)
@pytest.mark.filterwarnings("ignore:Other tensors share the memory")
def test_tying_by_data():
    def run(strategy):
        module = build()
        trainer(strategy()).fit(module, loader(2))
        module.net.blocks[0].up.weight.data = module.net.blocks[1].up.weight.data
        trainer(strategy()).fit(module, loader(2))
        return weights(module)

    assert_close(run(ours), run(ddp))


@distributed()
@pytest.mark.parametrize("kind", ["full", "sharded"])
def test_a_checkpoint_has_rank_zeros_edit(kind, tmp_path):
    module, fitter = build(), trainer(ours(state_dict_type=kind))
    fitter.fit(module, loader(1))
    expected = weights(module)
    expected["net.stem.weight"] += 1
    edited = {0: module.net.stem.weight, 1: module.net.head.weight}.get(dist.get_rank())
    if edited is not None:
        edited.data.add_(1)
    fitter.save_checkpoint(tmp_path / "saved")
    assert_close(
        {key: value.clone() for key, value in load_checkpoint(tmp_path / "saved")["state_dict"].items()}, expected
    )


def job(rank, port, folder):
    """Rank 1 returns, and so drops its model, while rank 0 still needs it."""
    os.environ.update(LOCAL_RANK=str(rank), MASTER_ADDR="127.0.0.1", MASTER_PORT=str(port), GLOO_SOCKET_IFNAME="lo")
    torch.set_num_threads(1)
    dist.init_process_group("gloo", rank=rank, world_size=2)
    module, fitter = build(Task), trainer(ours())
    fitter.fit(module, loader(2))
    expected = weights(module), module(batch()).detach()
    if rank:
        del module, fitter
        gc.collect()
    else:
        assert isinstance(fitter, L.Trainer)
        actual = module(batch()).detach()
        module.net.stem.weight.data.mul_(1)
        torch.save(((weights(module), actual), expected, fitter.optimizers[0].state_dict()), folder / "saved.pt")


def forking(port, folder):
    children = [multiprocessing.get_context("fork").Process(target=job, args=(rank, port, folder)) for rank in (0, 1)]
    for child in children:
        child.start()
    for child in children:
        child.join(TIMEOUT)
        child.kill()
    assert [child.exitcode for child in children] == [0, 0]


def test_ranks_that_the_user_forked_serve_until_all_are_done(tmp_path):
    parent = FORKS.Process(target=forking, args=(find_free_network_port(), tmp_path))
    parent.start()
    parent.join()
    assert parent.exitcode == 0
    actual, expected, _ = torch.load(tmp_path / "saved.pt")
    assert_close(actual, expected)
