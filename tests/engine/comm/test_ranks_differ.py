"""Ranks that do different things train to DDP's numbers, or get an error with its remedy."""

import copy
import logging
import time
from functools import partial

import lightning as L
import pytest
import torch
import torch.distributed as dist
from lightning.pytorch.callbacks import LambdaCallback
from lightning.pytorch.utilities import grad_norm
from torch import nn
from torch.utils.data import DataLoader, IterableDataset

from lightning_fsdp_ext import summon_full_params, unshard
from lightning_fsdp_ext.engine.comm.schedule import RanksDisagree
from lightning_fsdp_ext.engine.guard import stalls
from lightning_fsdp_ext.engine.world import World
from tests.support.harness import TRANSPORTS, distributed, on_cpus_and_gpus
from tests.support.internals import assert_like_replicas, engine_of, shard, twins
from tests.support.models import Experts, NextToken, Normalized, Wandering, gpt2
from tests.support.parity import (
    ADAMW,
    WIDTH,
    Block,
    Net,
    Task,
    assert_close,
    assert_like_ddp,
    batch,
    build,
    ddp,
    loader,
    ours,
    trainer,
    weights,
)


@distributed(ranks=3, transports=TRANSPORTS)
@pytest.mark.parametrize("policy", [Block, nn.Linear])
def test_experts_chosen_per_rank(policy):
    make = partial(Task, partial(Net, Experts), ADAMW)
    assert_like_ddp(make, partial(ours, auto_wrap_policy=policy), unused=True, gradient_clip_val=1.0)


@on_cpus_and_gpus()
@pytest.mark.parametrize(
    "options",
    [
        {},
        {"backward_prefetch": "BACKWARD_POST", "accumulation": "local"},
        {"sharding_strategy": "SHARD_GRAD_OP", "activation_checkpointing_policy": Block},
        {"sharding_strategy": "NO_SHARD"},
        {"gather_budget": 8000, "cpu_offload": True},
    ],
    ids=str,
)
def test_blocks_skipped_or_run_in_another_order(options):
    for window in (1, 2):
        arguments = {"unused": True, "data": partial(loader, 10), "accumulate_grad_batches": window}
        assert_like_ddp(partial(Task, Wandering), partial(ours, **options), **arguments)


@on_cpus_and_gpus()
def test_a_rank_whose_loss_reaches_no_parameter():
    def step(module, index):
        loss = module(batch(index)).square().mean()
        if dist.get_rank() == index % 2:
            loss = torch.zeros((), requires_grad=True)
        if engine := engine_of(module):
            engine.expect_backward(loss)
        loss.backward()

    assert_like_replicas(step)


class Uneven(IterableDataset):
    def __init__(self, counts):
        self.count = counts[dist.get_rank()]

    def __iter__(self):
        return ((batch(index), torch.zeros(4, 3)) for index in range(self.count))


class Collecting(Task):
    def validation_step(self, batch, batch_idx, dataloader_idx=0):
        self.seen = [*getattr(self, "seen", []), self(batch[0])]

    test_step = validation_step


def uneven():
    return [DataLoader(Uneven(counts), batch_size=None) for counts in ((5, 0, 2), (1, 4, 0))]


@distributed(ranks=3, transports=TRANSPORTS)
def test_uneven_batch_counts():
    def run(strategy):
        module, fitter = build(Collecting), trainer(strategy, max_epochs=2)
        fitter.fit(module, loader(), uneven())
        fitter.validate(module, uneven(), verbose=False)
        fitter.test(module, uneven(), verbose=False)
        return module.seen, fitter.predict(module, [loader(samples=count, batch_size=1) for count in (7, 5)])

    assert_close(run(ours()), run(ddp()))


@on_cpus_and_gpus()
def test_generate_with_a_different_length_on_each_rank():
    class Generating(NextToken):
        def validation_step(self, batch, batch_idx):
            length = 1 + 2 * dist.get_rank()
            self.seen = [self.net.generate(torch.tensor([[3]]), min_new_tokens=length, max_new_tokens=length)]

    assert_like_ddp(partial(Generating, gpt2), partial(ours, auto_wrap_policy="GPT2Block"), val=partial(loader, 2))


class RankZeroReader(L.Callback):
    def __init__(self, folder):
        def read(trainer, module, *args, **kwargs):
            if trainer.is_global_zero:
                weight = module.net[0].weight
                torch.save(module.state_dict(), folder / "weights.pt")
                with summon_full_params(module.net[2], with_grads=True):
                    summoned = module.net[2].up.weight.detach().clone()
                with torch.no_grad():
                    output = module.net[2](torch.ones(1, WIDTH, device=module.device))
                read = [weight.norm(), weight.detach().cpu().clone(), grad_norm(module.net[3], 2), summoned, output]
                saved = torch.load(folder / "weights.pt", map_location="cpu")
                module.seen += [*read, weight.detach().to("cpu", copy=True), saved]

        for stage in ("train", "validation"):
            for name in ("batch_start", "batch_end", "epoch_start", "epoch_end"):
                setattr(self, f"on_{stage}_{name}", read)
        self.on_before_zero_grad = self.on_after_backward = self.on_fit_end = read


@on_cpus_and_gpus()
def test_a_callback_that_reads_on_rank_zero_only(tmp_path):
    assert_like_ddp(
        Normalized, callbacks=lambda: [RankZeroReader(tmp_path)], val=partial(loader, 1), data=partial(loader, 3)
    )


@on_cpus_and_gpus()
def test_copying_and_unsharding_on_rank_zero_only():
    module, _, twin = twins()
    if dist.get_rank() == 0:
        assert_close(weights(copy.deepcopy(module)), weights(twin))
        expected = twin(batch()).cpu()
        assert_close(module.cpu()(batch().cpu()), expected)
        assert_close(unshard(module)(batch().cpu()), expected)
    dist.barrier()


@on_cpus_and_gpus()
def test_alike_ranks_need_few_rounds():
    rounds = []
    count = LambdaCallback(on_train_batch_end=lambda t, *_: rounds.append(t.strategy._engine.world.schedule.rounds))
    trainer(ours(), callbacks=count, gradient_clip_val=1.0).fit(build(partial(Task, partial(Net, depth=24))), loader(5))
    assert rounds[-1] - rounds[-2] <= 8


@on_cpus_and_gpus()
def test_what_cannot_work_raises_on_all_ranks_with_its_remedy():
    module, _, _ = twins()
    module(batch()).sum().backward()

    def edit():
        with summon_full_params(module):
            module.stem.weight.data[-1] += 1

    for action, message in (
        (lambda: module.stem.weight.data.mul_(2), "rank 0: a write to stem.weight.*same write on all ranks"),
        (edit, "summon_full_params.*same write on all ranks"),
        (lambda: module(batch()).sum().backward(), "rank 0: the start of backward.*same number of times"),
    ):
        with pytest.raises(RanksDisagree, match=message):
            dist.barrier() if dist.get_rank() else action()
    if dist.get_rank() == 0:
        assert module.stem.weight.grad.abs().max() > 0
    dist.barrier()


@distributed(ranks=2)
def test_an_error_that_lightning_swallows_is_raised_at_the_next_step():
    def write(trainer, module, *args):
        if trainer.is_global_zero:
            module.net.stem.weight.data.zero_()

    with pytest.raises(RanksDisagree, match=r"a write to net\.stem\.weight"):
        trainer(ours(), callbacks=LambdaCallback(on_train_batch_end=write)).fit(build(), loader())


@on_cpus_and_gpus()
def test_ranks_with_different_models_or_options_are_told_the_first_difference():
    last = dist.get_rank() == dist.get_world_size() - 1
    with pytest.raises(RuntimeError, match=r"rank 0 has \(head\.weight.*where rank \d has \(blocks\.3\.norm\.weight"):
        shard(Net(depth=3 + last))
    with pytest.raises(RuntimeError, match=r"forward_prefetch: False.*forward_prefetch: True"):
        trainer(ours(forward_prefetch=last)).fit(build(), loader())


@distributed(ranks=3)
def test_a_stall_is_logged_once_with_the_place_of_each_rank():
    def dawdle(*args):
        if dist.get_rank() == 1 and args[-1] == 1:
            time.sleep(3)

    messages, handler = [], logging.Handler()
    handler.emit = lambda record: messages.append(record.getMessage())
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(stalls, "PATIENCE", 1.2)
        patch.setattr(stalls.log, "handlers", [handler])
        trainer(ours(), callbacks=LambdaCallback(on_train_batch_start=dawdle)).fit(build(), loader())
    assert len(messages) == (dist.get_rank() != 1)
    if dist.get_rank() == 0:
        assert "Rank 0 waits for the gather of (root)" in messages[0]
        assert "Rank 1 is in dawdle (test_ranks_differ.py" in messages[0]
        assert "Rank 2 waits for the gather of (root), in forward" in messages[0]
        assert [line.rpartition("phase: ")[2] for line in messages[0].splitlines()[1:]] == ["idle).", "forward)."]


@distributed(ranks=2, transports=["collective"])
def test_a_stall_is_logged_by_a_host_that_is_blocked_on_a_device_value():
    """Rank 1 has not launched all that rank 0 has, as when a kernel of NCCL's waits for it."""

    def block(trainer, module, *args):
        if args[-1] == 1:
            monitor = World.get().monitor
            monitor.launched += dist.get_rank() == 0
            time.sleep(2)
            monitor.launched -= dist.get_rank() == 0

    messages, handler = [], logging.Handler()
    handler.emit = lambda record: messages.append(record.getMessage())
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(stalls, "PATIENCE", 0.9)
        patch.setattr(stalls.log, "handlers", [handler])
        time.sleep(1)  # for the monitor to take up the shorter period
        trainer(ours(), callbacks=LambdaCallback(on_train_batch_start=block)).fit(build(), loader())
    assert ["blocked on a value from the device" in text for text in messages] == [True] * (dist.get_rank() == 0)
