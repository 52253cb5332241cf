"""Optimizers of every kind, manual optimization and activation checkpointing."""

import copy
import inspect
from collections import Counter
from functools import partial
from types import FunctionType

import pytest
import torch
import torch.distributed as dist
from torch import nn

from lightning_fsdp_ext.engine.optim.step import adapt
from lightning_fsdp_ext.engine.tensor.sharded import ShardedTensor
from tests.support.harness import distributed
from tests.support.hostile import tracing
from tests.support.internals import twins
from tests.support.parity import (
    ADAMW,
    SGD,
    Block,
    Net,
    Task,
    assert_close,
    assert_like_ddp,
    batch,
    build,
    ddp,
    fit,
    loader,
    ours,
    trainer,
)

DENSE = [
    name
    for name, kind in vars(torch.optim).items()
    if inspect.isclass(kind) and issubclass(kind, torch.optim.Optimizer) and name not in ("Optimizer", "SparseAdam")
]


def make_optimizer(name, params):
    if name == "Muon":
        return torch.optim.Muon([param for param in params if param.ndim == 2], lr=0.02)
    kind = getattr(torch.optim, name)
    options = {"lr": 0.02, "eps": (1e-30, 1e-3) if name == "Adafactor" else 1e-3, "max_iter": 3, "history_size": 2}
    return kind(params, **{key: value for key, value in options.items() if key in inspect.signature(kind).parameters})


@distributed()
@pytest.mark.parametrize("name", DENSE)
def test_every_dense_optimizer_of_torch(name):
    # Muon's rounding to bf16 and L-BFGS's differences of gradients magnify the last bit of a sum over three ranks.
    options = {"precision": "64-true", "tolerance": 1e-10} if name in ("Muon", "LBFGS") else {}
    assert_like_ddp(partial(Task, optimizer=partial(make_optimizer, name)), data=partial(loader, 3), **options)


@distributed()
@pytest.mark.parametrize("fused", [False, True])
def test_a_rank_with_no_piece_of_a_parameter_counts_its_steps_too(fused):
    module, engine, _ = twins()
    optimizer = ADAMW(module.parameters(), fused=fused)
    adapt(optimizer, engine.world)
    for step in range(4):
        module.blocks[1].requires_grad_(step != 2)
        module(batch(step)).sum().backward()
        optimizer.step()
        optimizer.zero_grad()
    assert any(not param._storage.local_shard.numel() for param in module.parameters())
    for name, param in module.named_parameters():
        assert optimizer.state[param]["step"] == (3 if name.startswith("blocks.1.") else 4), name


class Unheard(torch.optim.Optimizer):
    """Layer-wise trust ratios, centred gradients and row statistics, in the style of older code."""

    def __init__(self, params):
        super().__init__(params, {"lr": 0.05})

    def step(self, closure=None):
        loss = closure()
        for param in self.param_groups[0]["params"]:
            grad, state = param.grad.data, self.state[param]
            if not state:
                state.update(mean=torch.zeros_like(param.data), rows=torch.zeros(len(param)))
            grad.sub_(grad.mean(dim=-1, keepdim=True))
            state["mean"].mul_(0.9).add_(grad)
            state["rows"] += grad.reshape(len(param), -1).square().sum(1)
            update = state["mean"] / (1 + state["rows"].sqrt().view(-1, *[1] * (param.ndim - 1)))
            param.data = param.data - 0.05 * update * (1 + param.data.norm()) / (1 + update.norm())
        return loss


class Subclassed(torch.optim.AdamW):
    def step(self, closure=None):
        loss = super().step(closure)
        with torch.no_grad():
            for param in self.param_groups[0]["params"]:
                param.div_(param.norm().clamp(min=1))
        return loss


def hooked(params):
    optimizer = SGD(params)

    def hook(optimizer, args, kwargs):
        for param in optimizer.param_groups[0]["params"]:
            param.data.div_(param.data.norm().clamp(min=1))

    optimizer.register_step_post_hook(hook)
    return optimizer


@distributed(ranks=3)
@pytest.mark.parametrize("optimizer", [Unheard, partial(Subclassed, lr=0.01, eps=1e-3), hooked])
def test_optimizers_that_are_not_elementwise(optimizer):
    assert_like_ddp(partial(Task, optimizer=optimizer), data=partial(loader, 3))


@distributed(ranks=2)
def test_an_unknown_optimizers_state_is_sharded_where_it_has_the_parameters_shape():
    module, fitter = build(partial(Task, optimizer=Unheard)), trainer(ours())
    fitter.fit(module, loader(2))
    state = fitter.optimizers[0].state[module.net.stem.weight]
    assert (type(state["mean"]), type(state["rows"])) == (ShardedTensor, torch.Tensor)


class Owners(torch.optim.Optimizer):
    """Each parameter has one rank that updates it, or its state, and then tells the others."""

    def __init__(self, shared, params):
        super().__init__(params, {})
        self.shared = shared

    @torch.no_grad()
    def step(self, closure):
        closure()
        for index, param in enumerate(self.param_groups[0]["params"]):
            owner, update = index % dist.get_world_size(), torch.zeros_like(param)
            if owner == dist.get_rank():
                (param if self.shared == "weight" else update).sub_(param.grad)
            dist.broadcast(param.data if self.shared == "weight" else update, owner)
            param.add_(update)


def zero_redundancy(params):
    from torch.distributed.optim import ZeroRedundancyOptimizer

    return ZeroRedundancyOptimizer(params, torch.optim.SGD, lr=0.1)


@distributed()
@pytest.mark.parametrize("optimizer", [partial(Owners, "weight"), partial(Owners, "update"), zero_redundancy])
def test_an_optimizer_that_divides_the_parameters_among_ranks_is_refused(optimizer):
    with pytest.raises((RuntimeError, ValueError), match=r"updates different tensors on each rank.*single-device"):
        fit(partial(Task, optimizer=optimizer), ours())


class FusedAdam(torch.optim.Optimizer):
    """Stands in for DeepSpeed's, whose kernel takes raw pointers and cannot take an empty tensor."""

    def __init__(self, params):
        super().__init__(params, {})

    def step(self, closure=None):
        loss = closure and closure()
        for param in self.param_groups[0]["params"]:
            mean = self.state[param].setdefault("mean", torch.zeros_like(param))
            assert param.data_ptr() and param.grad.data_ptr() and mean.data_ptr()
            param.data.sub_(mean.lerp_(param.grad, 0.5), alpha=0.1)
        return loss


FusedAdam.__module__ = "deepspeed.ops.adam.fused_adam"
FusedAdam.step = FunctionType(
    FusedAdam.step.__code__,
    {"__name__": FusedAdam.__module__, "FusedAdam": FusedAdam, "torch": torch},
    argdefs=(None,),
)


@distributed()
def test_an_optimizer_that_takes_raw_pointers():
    assert_like_ddp(partial(Task, optimizer=FusedAdam))


class Manual(Task):
    def __init__(self, raw):
        super().__init__(optimizer=ADAMW)
        self.automatic_optimization = False
        self.raw = raw
        self.seen = []

    def training_step(self, batch, batch_idx):
        optimizer = self.optimizers(use_pl_optimizer=not self.raw)
        for _ in range(2):
            optimizer.zero_grad()
            with self.trainer.model.no_sync():
                self.manual_backward(self.loss(batch) * 0.5)
            self.manual_backward(self.loss(batch))
            self.seen.append(nn.utils.clip_grad_norm_(self.parameters(), 0.5))
            self.seen.append(self.net.stem.weight.grad.abs().max())
            optimizer.step()
            self.net.head.weight.data.clamp_(-0.2, 0.2)

    def on_train_end(self):
        self.trainer.callbacks[0].gradients.append({})  # a raw optimizer calls no hook


@distributed()
@pytest.mark.parametrize("raw", [False, True])
def test_manual_optimization(raw):
    assert_like_ddp(partial(Manual, raw))


class Adversarial(Task):
    def __init__(self):
        super().__init__()
        self.automatic_optimization = False
        self.critic = nn.Sequential(nn.Linear(3, 13), nn.BatchNorm1d(13), Block(), nn.Linear(13, 1))

    def training_step(self, batch, batch_idx):
        noise, real = batch
        losses = (
            lambda: -self.critic(self(noise)).tanh().mean(),
            lambda: self.critic(self(noise)).tanh().mean() - self.critic(real).tanh().mean(),
        )
        for optimizer, loss in zip(self.optimizers(), losses, strict=True):
            with optimizer.toggle_model(sync_grad=batch_idx % 2 == 1):
                self.manual_backward(loss())
                if batch_idx % 2:
                    optimizer.step()
                    optimizer.zero_grad()

    def on_before_optimizer_step(self, optimizer):
        mine = {param for group in optimizer.param_groups for param in group["params"]}
        recorded = self.trainer.callbacks[0].gradients
        recorded[-1] = {name: recorded[-1][name] for name, param in self.named_parameters() if param in mine}

    def configure_optimizers(self):
        return [SGD(part.parameters(), lr=0.02) for part in (self.net, self.critic)]


@distributed()
@pytest.mark.parametrize("options", [{}, {"auto_wrap_policy": "auto", "accumulation": "local"}], ids=str)
def test_a_gan_with_toggled_optimizers(options):
    assert_like_ddp(Adversarial, partial(ours, **options), unused=True)


CALLS = Counter()  # outside the module, since what a recompute does to that is undone


class Dropping(Block):
    def forward(self, x):
        CALLS[id(self)] += 1
        return super().forward(nn.functional.dropout(x, 0.3))


@distributed()
@pytest.mark.parametrize("policy", ["auto", Block, "Linear", Net])
def test_activation_checkpointing_policy(policy):
    assert_like_ddp(partial(Task, partial(Net, Dropping)), partial(ours, activation_checkpointing_policy=policy))


@distributed(ranks=2)
def test_activation_checkpointing_recomputes_changes_no_name_and_gathers_once():
    CALLS.clear()
    module = build(partial(Task, partial(Net, Dropping)))
    names = list(module.state_dict()), [name for name, _ in module.named_parameters()]
    with tracing() as trace:
        trainer(ours(activation_checkpointing_policy=Block)).fit(module, loader(4))
    assert CALLS[id(module.net.blocks[1])] == 8
    assert [event.unit for event in trace.of("gather")].count("net.blocks.1") == 8
    assert names == (list(module.state_dict()), [name for name, _ in module.named_parameters()])
    assert list(inspect.signature(module.net.blocks[0].forward).parameters) == ["x"]
    assert copy.deepcopy(module.net).blocks[0].forward.__func__ is Dropping.forward


@distributed(ranks=2)
def test_a_model_that_is_converted_after_sharding_is_cut_anew():
    class Doubled(Task):
        def on_train_start(self):
            self.double()

        def forward(self, x):
            return self.net(x.double())

    assert_close(fit(Doubled, ours())["weights"], fit(Doubled, ddp(), precision="64-true")["weights"])


class Wrapper(torch.optim.Optimizer):
    """As Lookahead is often written: it never calls Optimizer.__init__."""

    def __init__(self, params):
        self.inner = ADAMW(params)
        self.param_groups, self.state, self.defaults = self.inner.param_groups, self.inner.state, self.inner.defaults
        self.slow = {}

    def step(self, closure=None):
        loss = self.inner.step(closure)
        for param in self.param_groups[0]["params"]:
            param.data.copy_(self.slow.setdefault(param, param.detach().clone()).lerp_(param.data, 0.5))
        return loss

    def zero_grad(self, set_to_none=True):
        self.inner.zero_grad(set_to_none)


@distributed()
def test_a_wrapper_that_is_not_initialised():
    assert_like_ddp(partial(Task, optimizer=Wrapper))


@distributed(ranks=2)
def test_loading_one_whole_state_twice_warns_that_ddp_would_have_changed_it():
    module, engine, twin = twins()
    optimizer, whole = SGD(module.parameters()), SGD(twin.parameters())
    adapt(optimizer, engine.world)
    twin(torch.ones(2, 5)).sum().backward()
    whole.step()
    state = whole.state_dict()
    optimizer.load_state_dict(state)
    optimizer.load_state_dict(copy.deepcopy(state))
    with pytest.warns(UserWarning, match="was loaded before"):
        optimizer.load_state_dict(state)
