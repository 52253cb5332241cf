"""`expert_parallel=True` gives DDP's numbers. `tests/engine/test_experts.py` checks that the tokens really travel."""

import copy
from functools import partial

import pytest
import torch
import torch.distributed as dist
from lightning.pytorch.callbacks import LambdaCallback, ModelCheckpoint
from lightning.pytorch.strategies import DDPStrategy
from torch import nn
from torch.utils.checkpoint import checkpoint

from lightning_fsdp_ext import FSDPExtStrategy, from_pretrained
from lightning_fsdp_ext.fabric import FSDPExtStrategy as FabricStrategy
from tests.support import fabric, pretrained
from tests.support.experts import Experts, Mixture, parallel, task
from tests.support.harness import distributed, on_gpus
from tests.support.parity import (
    ADAMW,
    WIDTH,
    Net,
    Task,
    assert_close,
    assert_like_ddp,
    batch,
    build,
    ddp,
    fit,
    gradients,
    loader,
    logged,
    plain,
    trainer,
)

like_ddp = partial(assert_like_ddp, strategy=parallel, unused=True, data=partial(loader, 3))
pytestmark = pytest.mark.filterwarnings("ignore:.*(find_unused_parameters|eval mode|broadcast_buffers)")


# Ranks that differ.


class SkippingFirst(Task):
    def forward(self, x):
        x = self.net.stem(x)
        for block in self.net.blocks[dist.get_rank() % 2 :]:
            x = block(x)
        return self.net.head(x)


class Detaching(Mixture):
    def forward(self, x):
        with torch.set_grad_enabled(dist.get_rank() != 1):
            mixed = self.mix(x)
        return x + mixed


class Discarding(Mixture):
    def forward(self, x):
        mixed = self.mix(x)
        return x if dist.get_rank() == 1 else x + mixed


class DiscardingCheckpoint(Mixture):
    """The forward exchanges, and the recompute cannot."""

    def forward(self, x):
        mixed = checkpoint(self.mix, x, use_reentrant=False)
        return x if dist.get_rank() == 1 else x + mixed


class Idle(Mixture):
    """One rank has no token for the experts."""

    def forward(self, x):
        count = 0 if dist.get_rank() == 0 else len(x)
        return x + torch.cat([self.mix(x[:count]), x[count:]])


class Generating(Task):
    def training_step(self, data, index):
        if dist.get_rank() == 0:
            with torch.no_grad():
                self.seen = [plain(self(data[0][:1])) for _ in range(2)]
        return self.loss(data)


DIFFERING = {
    "skips": task(kind=SkippingFirst),
    "no_grad": task(Detaching),
    "in_no_loss": task(Discarding),
    "recomputes_alone": task(DiscardingCheckpoint),
    "no_tokens": task(Idle),
    "generates": task(kind=Generating),
}


@distributed()
@pytest.mark.parametrize("case", DIFFERING)
def test_ranks_that_differ(case):
    like_ddp(DIFFERING[case])


@on_gpus(ranks=3)
@pytest.mark.parametrize("case", ["skips", "recomputes_alone"])
def test_ranks_that_differ_on_gpus(case):
    like_ddp(DIFFERING[case])


class Declining(Task):
    is_oracle = False

    def training_step(self, data, index):
        if (dist.get_rank(), index) != (1, 1):
            return self.loss(data)
        return self.loss(data) * 0 if self.is_oracle else None


@distributed()
def test_a_rank_that_skips_its_batch():
    oracle = type("Oracle", (Declining,), {"is_oracle": True})
    assert_close(fit(task(kind=Declining), parallel()), fit(task(kind=oracle), ddp()))


# Gradients that must stay a rank's own.


class Penalised(Task):
    def training_step(self, data, index):
        x = data[0].requires_grad_()
        (slope,) = torch.autograd.grad(self(x).square().sum(), x, create_graph=True)
        return self.loss(data) + slope.square().mean()


class Probing(Task):
    def training_step(self, data, index):
        loss = self.loss(data)
        self.seen = list(torch.autograd.grad(loss, self.net.blocks[0].experts.up, retain_graph=True))
        return loss


class Unarmed(Task):
    def on_train_batch_end(self, *args):
        self.zero_grad()
        self(batch()).sum().backward()
        self.seen = gradients(self)


class Hooked(Task):
    def on_train_start(self):
        self.net.blocks[0].experts.up.register_hook(lambda grad: grad.clamp(-0.01, 0.01))


class Watching(Task):
    def on_after_backward(self):
        self.seen = [*getattr(self, "seen", []), gradients(self)]


@distributed()
@pytest.mark.parametrize("kind", [Penalised, Probing, Unarmed, Hooked])
def test_a_gradient_that_is_the_ranks_own(kind):
    like_ddp(task(kind=kind))


@distributed()
def test_local_accumulation_shows_the_ranks_own_gradient():
    like_ddp(task(kind=Watching), strategy=partial(parallel, accumulation="local"), accumulate_grad_batches=2)


# Modules that are more than a sum over experts.


class Normalising(Experts):
    def forward(self, hidden, index, scores):
        return super().forward(hidden, index, scores / scores.sum(1, keepdim=True))


class Dropping(Experts):
    def expert(self, number, x):
        return nn.functional.dropout(super().expert(number, x), 0.3, self.training)


class Counting(Experts):
    def __init__(self, count):
        super().__init__(count)
        self.register_buffer("load", torch.zeros(count))

    def expert(self, number, x):
        self.load[number] += len(x)
        return super().expert(number, x)


class Listing(Experts):
    def expert(self, number, x):
        return super().expert(number, x) * [1, 2, 3, 4, 5][number] / 5


@distributed()
@pytest.mark.parametrize(
    ("experts", "reason"), [(Normalising, "sum"), (Dropping, "random"), (Counting, "state"), (Listing, "sum")]
)
def test_a_module_that_cannot_run_in_parts_gathers_and_says_why(experts, reason):
    with pytest.warns(UserWarning, match=f"gathers its experts' weights.*{reason}"):
        like_ddp(task(experts=experts), strategy=partial(parallel, activation_checkpointing_policy={Mixture}))


class Scaled(Experts):
    def __init__(self, count):
        super().__init__(count)
        self.register_buffer("scale", torch.rand(count))

    def expert(self, number, x):
        return super().expert(number, x) * self.scale[number]


@distributed()
def test_buffers_that_differ_between_the_ranks():
    expected = fit(task(experts=Scaled), DDPStrategy(broadcast_buffers=False))
    assert_close(fit(task(experts=Scaled), parallel(broadcast_buffers=False)), expected)


class Overwriting(Mixture):
    """It adds to the experts' input in place, passes keywords, and marks some choices with a number of no expert."""

    def forward(self, x):
        hidden = self.norm(x)
        logits, index = self.router(x).topk(2)
        hidden += self.experts(hidden, scores=logits.sigmoid(), index=index)
        return hidden + self.experts(x, index.masked_fill(logits < 0, -1), logits.sigmoid())


@distributed()
def test_other_ways_to_call():
    like_ddp(task(Overwriting))


@distributed()
def test_a_model_without_experts_is_refused():
    with pytest.raises(ValueError, match=r"found no experts.*\(hidden_states, top_k_index, top_k_weights\).*3-D"):
        trainer(parallel()).fit(build(), loader())
    with pytest.raises(ValueError, match="expert_parallel applies to shards"):
        parallel(sharding_strategy="NO_SHARD")


# Checkpoints, Fabric, copies and reports.


@distributed(ranks=3)
@pytest.mark.parametrize("form", ["full", "sharded"])
def test_a_checkpoint_resumes_with_or_without_the_option(form, tmp_path):
    make = partial(task(), optimizer=ADAMW)
    data = partial(loader, 2)
    expected = fit(make, ddp(unused=True), data, max_epochs=3)["weights"]
    path = None
    for epochs, is_on in enumerate([True, False, True], 1):
        saver = ModelCheckpoint(tmp_path)
        strategy = parallel(expert_parallel=is_on, state_dict_type=form)
        options = {"max_epochs": epochs, "enable_checkpointing": True, "callbacks": lambda saver=saver: [saver]}
        actual = fit(make, strategy, data, ckpt_path=path, **options)["weights"]
        path = saver.best_model_path
    assert_close(actual, expected)


@distributed()
@pytest.mark.filterwarnings("ignore:.*(tie_word_embeddings|tied|config file)")
def test_from_pretrained(tmp_path):
    pretrained.save("mixtral", tmp_path)
    whole = partial(pretrained.CAUSAL.from_pretrained, tmp_path, dtype=torch.float32)
    lazy = partial(from_pretrained, pretrained.CAUSAL, tmp_path, dtype=torch.float32)
    expected = fit(partial(pretrained.Tuning, whole), ddp(), pretrained.tokens)
    assert_close(fit(partial(pretrained.Tuning, lazy), parallel(), pretrained.tokens), expected)


@distributed()
def test_fabric():
    program = partial(fabric.program, net=partial(Net, Mixture, 2), steps=range(2), window=2, max_norm=0.1)
    fabric.assert_like_ddp(program, partial(FabricStrategy, expert_parallel=True), unused=True)
    both = fabric.launched(FabricStrategy(expert_parallel=True))
    with pytest.raises(ValueError, match="found no experts"):
        fabric.launched(FabricStrategy(expert_parallel=True)).setup(build(Net))
    models = [both.setup(build(partial(Net, Mixture))), both.setup(build(Net))]
    assert [model(batch()).shape for model in models] == [(4, 3)] * 2


@distributed()
def test_a_copy_is_an_ordinary_module_and_the_model_runs_after_fit():
    module, copies = build(task()), []
    keep = LambdaCallback(on_train_end=lambda *args: copies.append(copy.deepcopy(module.net)))
    trainer(parallel(activation_checkpointing_policy={Experts}), callbacks=keep).fit(module, loader(1))
    assert copies[0].blocks[0].experts.forward.__self__ is copies[0].blocks[0].experts
    assert_close(module(batch()), copies[0](batch()))


@distributed()
def test_the_strategy_compares_the_bytes_of_tokens_and_weights():
    messages = logged(lambda: trainer(FSDPExtStrategy(expert_parallel=True)).fit(build(task(skew=50.0)), loader(3)))
    if dist.get_rank() == 0:
        weights = 2 * 3 * 5 * (2 * 7 * WIDTH + 7) * 4 // 2  # layers, collectives, elements, bytes, the other's share
        per_token = 2 * 4 * WIDTH * 4  # layers, trips, elements, bytes
        table, measured = messages
        assert "2 layers, with up to 3 of 5 on each rank" in table
        assert f"{per_token / 1024:.1f} KiB for each token, in place of {weights / 1024:.1f} KiB of weights" in table
        # Rank 0 holds both chosen experts, so it sends only the results for rank 1's four tokens, and their gradients.
        assert f"sent {4 * per_token / 2 / 1024:.1f} KiB of tokens" in measured
