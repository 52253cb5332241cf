"""activation_checkpointing_policy="as_needed", on GPUs whose memory is limited."""

import gc
import math
import pickle
from contextlib import suppress
from functools import partial
from unittest import mock

import psutil
import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.nn import functional as F
from torch.utils.checkpoint import checkpoint

from lightning_fsdp_ext import FSDPExtStrategy
from tests.support import fabric as fabrics
from tests.support import gpu
from tests.support.harness import distributed, on_gpus
from tests.support.lora import Tuning, lora, tokens
from tests.support.parity import (
    SGD,
    Block,
    Net,
    Task,
    assert_close,
    assert_like_ddp,
    build,
    device,
    ours,
    trainer,
    weights,
)

DEPTH = 6
WIDTH = 16
ROWS = 256
as_needed = partial(ours, activation_checkpointing_policy="as_needed")
runs = []  # the index of each block whose forward has begun. It is a global, since a recompute restores attributes.


class Noisy(nn.Module):
    def __init__(self, index, hidden=4 * WIDTH):
        super().__init__()
        self.index = index
        self.norm = nn.BatchNorm1d(WIDTH)
        self.up = nn.Linear(WIDTH, hidden)
        self.down = nn.Linear(hidden, WIDTH)

    def forward(self, x):
        runs.append(self.index)
        return x + self.down(F.dropout(F.gelu(self.up(F.dropout(self.norm(x), 0.1))), 0.1))


class Deep(nn.Module):
    """By default its loss needs as much memory as about three blocks."""

    def __init__(self, classes=200):
        super().__init__()
        self.stem = nn.Linear(5, WIDTH)
        self.blocks = nn.ModuleList(map(Noisy, range(DEPTH)))
        self.head = nn.Linear(WIDTH, classes)

    def forward(self, x):
        x = self.stem(x)
        for block in self.blocks:
            x = block(x)
        return self.head(x)


def loss_of(model, step, rows):
    generator = torch.Generator().manual_seed(100 * step + dist.get_rank())
    x = torch.randn(rows, 5, generator=generator).to(device())
    return F.cross_entropy(model(x), torch.randint(3, (rows,), generator=generator).to(device()))


class Training(Task):
    def training_step(self, rows, batch_idx):
        if rows < 0:  # The batch is skipped before its loss.
            self(torch.zeros(-rows, 5, device=device()))
        return loss_of(self, batch_idx, rows) if rows > 0 else None

    def on_train_batch_end(self, *args):
        self.recomputed.append(len(runs) - DEPTH)
        runs.clear()


def train(policy, rows, limit=None, make=Deep, under="trainer", **options):
    """The weights, the peak, and the extra forwards of blocks in each step. Bytes are above those at the start."""
    gc.collect()
    dist.barrier()  # It frees the shards of earlier models.
    runs.clear()
    before = torch.cuda.memory_allocated()
    total = torch.cuda.mem_get_info()[1]
    torch.cuda.set_per_process_memory_fraction(1.0 if limit is None else (before + limit) / total)
    torch.cuda.reset_peak_memory_stats()
    options = {"auto_wrap_policy": {Noisy}, "activation_checkpointing_policy": policy, **options}
    if under == "trainer":
        module = build(partial(Training, make))
        module.recomputed = recomputed = []
        trainer(ours(**options)).fit(module, iter(rows))
    else:
        fabric = fabrics.launched(fabrics.ours(**options))
        module, recomputed = build(make), []
        model, optimizer = fabric.setup(module, SGD(module.parameters()))
        for step, count in enumerate(rows):
            loss = loss_of(model, step, count)
            if under == "fabric, with a target":
                with torch.no_grad():
                    loss_of(model, step, 2)
            fabric.backward(loss)
            optimizer.step()
            optimizer.zero_grad()
            recomputed.append(len(runs) - DEPTH)
            runs.clear()
    peak = torch.cuda.max_memory_allocated() - before
    torch.cuda.set_per_process_memory_fraction(1.0)
    return weights(module), peak, recomputed


def first(count):
    return lambda module: isinstance(module, Noisy) and module.index < count


@gpu.simulated_only
@on_gpus()
@pytest.mark.parametrize("under", ["trainer", "fabric"])
def test_it_recomputes_what_does_not_fit_and_little_more(under):
    rows = [ROWS + 8 * dist.get_rank()] * 3
    expected, peak, _ = train(None, rows, under=under)
    actual, _, recomputed = train("as_needed", rows, 1.03 * peak, under=under)
    assert recomputed == [DEPTH, DEPTH, 0]
    assert_close(actual, expected, 0)

    # Rank 0 gets a little less than checkpointing 2 blocks takes, so it needs 3. Rank 1 needs none.
    _, with_two, _ = train(first(2), rows, under=under)
    limit = with_two - 1024 if dist.get_rank() == 0 else None
    actual, _, recomputed = train("as_needed", rows, limit, under=under)
    assert recomputed[2] in ({3, 4} if dist.get_rank() == 0 else {0}), recomputed
    assert_close(actual, expected, 0)


@gpu.simulated_only
@on_gpus()
@pytest.mark.parametrize(("classes", "gather_budget"), [(200, 0), (3, "auto")], ids=["in the loss", "in a block"])
def test_a_long_batch_comes_late_to_one_rank_and_peaks(classes, gather_budget):
    rows = [ROWS // 4] * 4
    if dist.get_rank() == 1:
        rows[2] *= 8
    make = partial(Deep, classes)
    expected, peak, _ = train("auto", rows, make=make)
    # A rank that has kept its budget runs ahead. The other then gets one block's gradient shard a little earlier.
    block_bytes = sum(param.nbytes for param in Noisy(0).parameters())
    early_shard = 512 * math.ceil(block_bytes / 2 / 512) if gather_budget else 0  # as the allocator rounds it
    limit = peak + early_shard if dist.get_rank() == 1 else None
    actual, _, recomputed = train("as_needed", rows, limit, make=make, gather_budget=gather_budget)
    assert recomputed[2:] == [DEPTH * dist.get_rank(), 0]
    assert_close(actual, expected, 0)


@gpu.simulated_only
@on_gpus(ranks=1)
def test_a_new_size_is_measured_once_its_estimate_has_cost_a_recompute():
    rows = [2, 2, ROWS, ROWS]  # The first batches are so small that the weights dominate all that was measured.
    _, peak, _ = train(None, rows)
    _, _, recomputed = train("as_needed", rows, 1.05 * peak)
    assert recomputed[2] > 0 and recomputed[3] == 0


@gpu.simulated_only
@on_gpus()
@pytest.mark.parametrize(("second", "under"), [(-ROWS, "trainer"), (ROWS, "fabric, with a target")])
def test_the_loss_is_measured_after_a_skipped_batch_or_a_second_call(second, under):
    rows = [ROWS, second if dist.get_rank() else ROWS, ROWS]
    options = {"make": partial(Deep, 600), "under": under}
    expected, peak, _ = train("auto", rows, **options)
    actual, _, _ = train("as_needed", rows, 1.1 * peak, **options)
    assert_close(actual, expected, 0)


class LateLoss(Deep):
    """From its fourth batch on, the head makes a temporary that no measurement has seen."""

    def __init__(self):
        super().__init__()
        self.batches = 0

    def forward(self, x):
        self.batches += 1
        output = super().forward(x)
        if self.batches > 3:
            torch.empty(len(x), 2000, device=x.device)
        return output


@gpu.simulated_only
@on_gpus(ranks=1)
@pytest.mark.filterwarnings("ignore:`training_step` returned `None`")
def test_a_program_that_skips_what_does_not_fit_does_not_skip_for_ever():
    rows, fitted = [ROWS] * 7, []
    _, peak, _ = train("auto", rows, make=LateLoss)
    step = Training.training_step

    def skipping(self, rows, batch_idx):
        with suppress(torch.OutOfMemoryError):
            loss = step(self, rows, batch_idx)
            fitted.append(batch_idx)
            return loss

    with mock.patch.object(Training, "training_step", skipping):
        train("as_needed", rows, 1.05 * peak, make=LateLoss)
    assert fitted == [0, 1, 2, 5, 6]


class Growing(Deep):
    """In its fourth step, one block makes a large temporary that no measurement has seen."""

    def __init__(self):
        super().__init__()
        self.steps = 0
        self.blocks[-1].up.register_forward_hook(self.make_temporary)

    def forward(self, x):
        self.steps += 1
        return super().forward(x)

    def make_temporary(self, module, args, output):
        if self.steps == 4:
            output.new_empty(20 * output.numel())


@gpu.simulated_only
@on_gpus()
def test_a_block_that_runs_out_of_memory_starts_again_with_its_buffers_and_random_state():
    rows = [ROWS] * 4
    expected, _, _ = train(None, rows, make=Growing)
    _, peak, _ = train(None, rows[:2])
    actual, _, recomputed = train("as_needed", rows, 1.03 * peak if dist.get_rank() == 0 else None, make=Growing)
    assert recomputed[2:] == ([0, 0] if dist.get_rank() else [0, DEPTH + 1])
    assert_close(actual, expected, 0)


@gpu.simulated_only
@on_gpus()
def test_ranks_recompute_a_block_with_a_collective_together():
    def make():
        return nn.SyncBatchNorm.convert_sync_batchnorm(Deep())

    rows = [ROWS] * 3
    expected, peak, _ = train(None, rows, make=make)
    actual, _, recomputed = train("as_needed", rows, 0.7 * peak if dist.get_rank() == 1 else None, make=make)
    assert 0 < recomputed[2] < DEPTH
    assert_close(actual, expected, 0)


@gpu.simulated_only
@on_gpus()
def test_the_gather_budget_gets_only_what_the_activations_leave():
    sent = []

    class Watched(Deep):
        def forward(self, x):
            sent.append(gpu.traffic()["all_gather_bytes"])
            return super().forward(x)

    rows = [ROWS] * 4
    expected, peak, _ = train(None, rows, make=Watched)
    without_budget = sent[-1] - sent[-2]
    for limit, is_short in ((2 * peak, False), (0.8 * peak, True)):
        actual, _, recomputed = train("as_needed", rows, limit, make=Watched, gather_budget="auto")
        assert bool(recomputed[-1]) == is_short
        assert (sent[-1] - sent[-2] < 0.6 * without_budget) != is_short
        assert_close(actual, expected, 0)


@gpu.simulated_only
@on_gpus()
def test_a_hugging_face_model_with_its_cache_and_adapters():
    def make():
        module = Tuning(partial(lora, lora_dropout=0.3))
        module.net.get_base_model().model.layers[0].mlp.register_forward_pre_hook(lambda *_: runs.append(0))
        return module

    runs.clear()
    strategy = partial(as_needed, auto_wrap_policy=["LlamaDecoderLayer"])
    assert_like_ddp(make, strategy, data=tokens, precision="bf16-mixed")
    assert len(runs) == 3 + 3 + 2  # three steps under each strategy, and a recompute in the first two


class InPlace(Block):
    def forward(self, x):
        return super().forward(x.mul_(0.5))


class OwnCheckpoints(Net):
    def forward(self, x):
        x = checkpoint(self.blocks[0], self.stem(x), use_reentrant=False)
        x = checkpoint(self.blocks[1], x, use_reentrant=True)
        return self.head(self.blocks[2](self.blocks[2](x)))


@distributed()
@pytest.mark.parametrize("net", [partial(Net, InPlace), OwnCheckpoints], ids=["in place", "own checkpoints"])
def test_blocks_that_cannot_or_need_not_be_recomputed_on_a_full_host(net):
    memory = psutil.virtual_memory()
    with mock.patch("psutil.virtual_memory", lambda: memory._replace(available=0 if dist.get_rank() else memory.total)):
        assert_like_ddp(partial(Task, net), as_needed, accumulate_grad_batches=2)


@distributed(ranks=1)
def test_a_held_tensor_that_was_changed_is_refused():
    class Spoiling(Block):
        def forward(self, x):
            return super().forward(x).exp().add_(1)

    fabric = fabrics.launched(fabrics.ours(activation_checkpointing_policy="as_needed", gather_budget="auto"))
    model = fabric.setup(Net(Spoiling))
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        fabric.backward(fabrics.loss_of(model, 0))


@distributed(ranks=1)
def test_the_word_survives_a_pickle_and_belongs_to_one_option():
    strategy = pickle.loads(pickle.dumps(FSDPExtStrategy(activation_checkpointing_policy=["As_Needed"])))
    module = Training(Deep)
    module.recomputed = []
    runs.clear()
    trainer(strategy).fit(module, iter([4]))
    assert module.recomputed == [0]  # The host has room. Under "auto", every block would recompute.
    with pytest.raises(ValueError, match="Only activation_checkpointing_policy"):
        FSDPExtStrategy(auto_wrap_policy="as_needed")
