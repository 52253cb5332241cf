"""Tensors that are made from weights and gradients: sharded if all ranks make them alike, and else a rank's own."""

import io
import weakref
from functools import partial

import pytest
import torch
import torch.distributed as dist
from lightning.pytorch.callbacks import LambdaCallback
from safetensors.torch import load, save
from torch import nn

from lightning_fsdp_ext import Unsupported
from lightning_fsdp_ext.engine.tensor.local_shards import has_local_shard, local_shard_of
from tests.support.harness import distributed
from tests.support.hostile import tracing
from tests.support.internals import twins
from tests.support.parity import ADAMW, SGD, Block, Task, assert_close, assert_like_ddp, batch, fit, ours, plain


def reloaded(value):
    file = io.BytesIO()
    torch.save(value, file)
    return torch.load(io.BytesIO(file.getvalue()))


UPDATES = {
    "in place": lambda averages, params: [
        a.mul_(0.9).add_(p, alpha=0.1) for a, p in zip(averages, params, strict=True)
    ],
    "anew": lambda averages, params: [0.9 * a + 0.1 * p for a, p in zip(averages, params, strict=True)],
    "list": lambda averages, params: torch._foreach_lerp_(averages, params, 0.1) and averages,
}


class Averaging(Task):
    """`alone` is the first stage that only rank zero runs."""

    def __init__(self, update, alone):
        super().__init__()
        self.update, self.seen = UPDATES[update], []
        stages = ["make", "update", "keep", "save", None]
        self.stages = stages if dist.get_rank() == 0 else stages[: stages.index(alone)]

    def on_fit_start(self):
        if "make" in self.stages:
            self.averages = [param.detach().clone() for param in self.parameters()]

    def on_train_batch_end(self, *args):
        if self.global_rank == 0:
            self.seen.append((self.net.head.weight.grad**2).sum())  # which must not unshard the others' average
        if "update" in self.stages:
            self.averages = self.update(self.averages, [param.detach() for param in self.parameters()]) or self.averages

    def on_train_end(self):
        if None in self.stages and self.is_shared and has_local_shard(self.net.stem.weight):
            assert all(map(has_local_shard, self.averages))
        if "keep" not in self.stages:
            self.averages = None

    def on_fit_end(self):
        if "save" in self.stages:
            self.seen += [reloaded(self.averages), load(save({"first": self.averages[0]})), self.averages[2].norm()]


@distributed()
@pytest.mark.parametrize("update", UPDATES)
def test_a_running_average(update):
    for alone in ("make", "update", "keep", "save", None):
        Averaging.is_shared = alone in ("keep", "save", None)
        assert_like_ddp(partial(Averaging, update, alone))


@distributed(ranks=3)
def test_a_ranks_own_scalar_gives_its_own_result():
    class Scaling(Task):
        def on_before_optimizer_step(self, optimizer):
            grad, own = self.net.stem.weight.grad, 3.0 + self.global_rank
            total = torch.zeros_like(grad).add_(grad, alpha=own)
            filled = grad.clone()
            filled[self.global_rank] = 0
            results = [grad * own, grad * torch.tensor(own), *torch._foreach_mul([grad], [own]), total, filled]
            self.seen = [(plain(each), each.norm()) for each in [*results, torch.full_like(grad, own)]]
            weighted = grad * own
            dist.all_reduce(weighted)
            self.net.stem.weight.grad = weighted / 10

    assert_like_ddp(Scaling)


@distributed(ranks=3)
@pytest.mark.parametrize("optimizer", [ADAMW, torch.optim.Adafactor], ids=["adamw", "adafactor"])
def test_rank_zero_compares_two_optimizer_states(optimizer):
    class Comparing(Task):
        def on_train_batch_end(self, *args):
            (optimizer,) = self.trainer.optimizers
            other = self.make_optimizer(self.parameters())
            other.load_state_dict(reloaded(optimizer.state_dict()))
            if self.global_rank == 0:
                pairs = [(optimizer.state[p][key], t) for p, state in other.state.items() for key, t in state.items()]
                assert all(torch.equal(a, b) and (a == b).all() and (a - b).abs().max() == 0 for a, b in pairs)
                self.seen = [plain(a) for a, _ in pairs]

    assert_like_ddp(partial(Comparing, optimizer=optimizer))


@distributed(ranks=3)
def test_a_piece_is_freed_once_all_ranks_have_dropped_it():
    module, _, twin = twins()
    with tracing() as trace:
        early, late = (module.stem.weight.detach() * factor for factor in (2, 3))
        dist.barrier()
    assert not trace
    pieces = [weakref.ref(local_shard_of(tensor)) for tensor in (early, late)]
    del early
    if dist.get_rank():
        del late
    dist.barrier()
    assert [piece() is None for piece in pieces] == [True, False]
    if not dist.get_rank():
        assert_close(late.cpu(), twin.stem.weight * 3)
        del late
    dist.barrier()
    assert pieces[1]() is None


@distributed(ranks=2)
def test_an_error_names_the_parameter_that_a_tensor_came_from():
    module, _, _ = twins()
    module(batch()).sum().backward()
    old = module.stem.weight.grad if dist.get_rank() == 0 else None
    module.zero_grad()
    module(batch()).sum().backward()
    with pytest.raises(RuntimeError, match=r"a tensor made from the gradient of stem\.weight\. Not all ranks"):
        dist.barrier() if old is None else old.cpu()


class Noisy(torch.optim.Optimizer):
    def __init__(self, params, how):
        super().__init__(params, {})
        self.how = how

    def step(self, closure):
        loss = closure()
        for param in self.param_groups[0]["params"]:
            self.how(param.data, param.grad)
        return loss


def scaled_by_rank(trainer, module, *args):
    module.net.stem.weight.grad = module.net.stem.weight.grad * (1 + trainer.global_rank)


def tied(trainer, module):
    module.net.blocks[0].up.weight.data = module.net.blocks[1].up.weight.data


def noisy(how):
    return partial(Task, optimizer=partial(Noisy, how=how))


THAWING = {"on_train_batch_end": lambda trainer, module, *args: module.requires_grad_()}
ACCIDENTS = {
    "thaw": (lambda: Task().apply(lambda m: m.requires_grad_(False) if type(m) is Block else m), THAWING, "was frozen"),
    "rate": (lambda: Task(optimizer=partial(SGD, lr=0.1 / (1 + dist.get_rank()))), {}, "learning rates"),
}
DIFFERENCES = {
    "noise": (noisy(lambda p, g: p.add_(torch.randn_like(p), alpha=0.01)), {}, r"different values in Noisy\.step"),
    "scalar": (noisy(lambda p, g: p.sub_(g * 0.01 * (1 + dist.get_rank()))), {}, r"different values in Noisy\.step"),
    "gradient": (Task, {"on_before_optimizer_step": scaled_by_rank}, "steps on gradients that differ"),
    "tie": (Task, {"on_train_start": tied}, r"up\.weight is given the \.data of net\.blocks\.1"),
}


@distributed(ranks=2)
@pytest.mark.parametrize("kind", ACCIDENTS)
def test_what_is_an_accident_under_ddp_warns(kind):
    make, hooks, message = ACCIDENTS[kind]
    with pytest.warns(UserWarning, match=message):
        fit(make, ours(), callbacks=lambda: [LambdaCallback(**hooks)])


@distributed(ranks=2)
@pytest.mark.parametrize("kind", DIFFERENCES)
def test_what_cannot_give_ddps_numbers_is_refused(kind):
    make, hooks, message = DIFFERENCES[kind]
    with pytest.raises(Unsupported, match=message):
        fit(make, ours(), callbacks=lambda: [LambdaCallback(**hooks)])


@distributed(ranks=2)
def test_the_same_noise_on_all_ranks_is_no_difference():
    def shake(param, grad):
        param.add_(torch.randn(param.shape, generator=torch.Generator().manual_seed(1)), alpha=0.01).sub_(0.1 * grad)

    assert_like_ddp(noisy(shake))


@distributed(ranks=2)
def test_parts_of_a_tensor_print_and_reduce_as_plain_ones():
    module, _, twin = twins()
    shown = []
    for weight in (module.stem.weight, twin.stem.weight):
        values = weight.detach()
        shown.append((f"{weight[0, 0]:.3f} {values[0, :2]} {values[1, 1]}", str(values[:2])))
        shown.append([(values > 0).any(dim=()).tolist(), (values > 0).all(dim=[]).tolist(), values.amax(dim=()).item()])
    assert shown[:2] == shown[2:]


@distributed(ranks=3)
def test_a_tensor_that_is_given_as_data_follows_the_weight():
    class Giving(Task):
        def on_train_start(self):
            self.vector = nn.utils.parameters_to_vector(self.parameters()).detach() / 2
            nn.utils.vector_to_parameters(self.vector, self.parameters())
            self.seen = []

        def on_train_batch_end(self, *args):
            self.net.head.weight.data.mul_(0.9)
            self.seen.append(self.vector.clone())

    assert_like_ddp(Giving)
    with pytest.raises(Unsupported, match="or as a view, has been written"):
        fit(Giving, ours(), callbacks=lambda: [LambdaCallback(on_train_batch_start=lambda _, m, *a: m.vector.add_(1))])


def zeroed_row(tensor):
    copy = tensor.clone()
    copy[1].zero_()
    return copy


def shifted_rows(tensor):
    copy = tensor.clone()
    copy[2].add_(copy[7])
    copy[:, 1].mul_(tensor[:, 3])
    return copy


ON_SLICES = [
    lambda tensor: tensor[5].clone(),
    lambda tensor: tensor[1] - tensor[2],
    lambda tensor: tensor[:8].abs().mean(),
    lambda tensor: tensor[:, 2] * 2,
    lambda tensor: tensor[3:5] * tensor[7:9],
    zeroed_row,
    shifted_rows,
]


@distributed(ranks=3)
def test_an_operation_on_a_slice_uses_that_slice():
    class Slicing(Task):
        def on_before_optimizer_step(self, optimizer):
            weight = self.net.stem.weight
            self.seen = [plain(form(tensor)) for form in ON_SLICES for tensor in (weight.detach(), weight.grad)]

    assert_like_ddp(Slicing)
