"""A gradient belongs to its rank until DDP would have averaged it."""

from functools import partial

import pytest
import torch
import torch.distributed as dist
from lightning.pytorch.callbacks import LambdaCallback
from torch import nn
from torch.utils.data import DataLoader

from lightning_fsdp_ext import Unsupported
from tests.support import fabric as fabrics
from tests.support.harness import distributed, on_cpus_and_gpus
from tests.support.parity import (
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
    gradients,
    is_sharded,
    loader,
    ours,
    plain,
    trainer,
    weights,
)

READ = "ignore:A gradient is read inside an accumulation window"


class Seeing(Task):
    def __init__(self):
        super().__init__()
        self.seen = []

    def differentiate(self, step=0):
        self(batch(step)).square().mean().backward()
        self.seen.append(gradients(self))


class Fisher(Seeing):
    def on_train_epoch_end(self):
        self.differentiate()  # on top of the last step's average
        self.zero_grad()
        self.differentiate(1)


class FisherAlone(Seeing):
    def on_train_batch_end(self, *args):
        if self.global_rank == 0:
            self.differentiate()


class Attack(Seeing):
    def training_step(self, batch, batch_idx):
        x = batch[0].clone().requires_grad_()
        self.loss((x, batch[1])).backward()
        return self.loss((x + 0.1 * x.grad, batch[1]))


class InValidation(Seeing):
    def validation_step(self, batch, batch_idx):
        with torch.enable_grad():
            self.differentiate()


class Manual(Seeing):
    def __init__(self, work):
        super().__init__()
        self.automatic_optimization, self.work = False, work

    def training_step(self, batch, batch_idx):
        self.work(self, batch)
        self.optimizers().step()
        self.zero_grad(set_to_none=bool(batch_idx % 2))


def bare_then_armed(task, batch):
    task.differentiate()
    task.manual_backward(task.loss(batch))


def bare_on_one_rank(task, batch):
    if task.global_rank == 1:
        task.differentiate()
    task.manual_backward(task.loss(batch))


def cleared_on_one_rank(task, batch):
    task.manual_backward(task.loss(batch))
    if task.global_rank == 0:
        task.net.stem.zero_grad()
    task.manual_backward(task.loss(batch))


def assigned(task, batch):
    params = list(task.parameters())
    for param, grad in zip(params, torch.autograd.grad(task.loss(batch), params), strict=True):
        param.grad = grad
    task.manual_backward(0.5 * task.loss(batch))


def own_term_and_all_reduce(task, batch):
    task.manual_backward(task.loss(batch))
    for param in task.parameters():
        grad = param.grad
        grad.view(-1)[:2].add_(0.01 * batch[0][0, :2])
        task.seen.append(plain(grad))
        dist.all_reduce(grad)


def one_hot_by_rank(task, batch):
    task.manual_backward(task.loss(batch))
    grad = task.net.stem.bias.grad
    grad.add_(torch.eye(13, device=task.device)[task.global_rank])
    dist.all_reduce(grad)


def through_the_wrapper(task, batch):
    task.trainer.model.require_backward_grad_sync = False
    task.manual_backward(task.loss(batch))
    task.trainer.model.require_backward_grad_sync = True
    task.manual_backward(task.loss(batch))


BY_HAND = bare_then_armed, bare_on_one_rank, cleared_on_one_rank, assigned, own_term_and_all_reduce, one_hot_by_rank


@on_cpus_and_gpus()
def test_a_backward_that_ddp_does_not_average_leaves_the_ranks_own_gradient():
    strategy = partial(ours, cpu_offload=dist.get_world_size() == 3)
    for make in Fisher, FisherAlone:
        assert_like_ddp(make, strategy, max_epochs=2)
    assert_like_ddp(Attack, strategy, accumulate_grad_batches=2)
    assert_like_ddp(InValidation, strategy, val=loader, inference_mode=False)
    for work in (*BY_HAND, through_the_wrapper):
        assert_like_ddp(partial(Manual, work), strategy)


@distributed(ranks=4)
def test_so_it_does_among_replicas():
    for work in bare_on_one_rank, own_term_and_all_reduce:
        assert_like_ddp(partial(Manual, work), partial(ours, sharding_strategy="HYBRID_SHARD", device_mesh=(2, 2)))


class Adapting(Task):
    def on_test_start(self):
        norms = [
            param for module in self.modules() if isinstance(module, nn.LayerNorm) for param in module.parameters()
        ]
        self.adapter, self.losses = torch.optim.Adam(norms, 0.05, eps=1e-3), []

    def test_step(self, batch, batch_idx):
        with torch.enable_grad():
            loss = self.loss(batch)
            self.zero_grad()
            loss.backward()
        self.adapter.step()
        self.losses.append(loss.item())


@on_cpus_and_gpus()
def test_each_rank_adapts_its_own_weights_at_test_time():
    def run(strategy):
        module = build(Adapting)
        trainer(strategy, inference_mode=False, use_distributed_sampler=False).test(
            module, DataLoader([(batch(i), batch(i + 9)[:, :3]) for i in range(4)], None), verbose=False
        )
        return module, (module.losses, weights(module))

    module, actual = run(ours())
    assert_close(actual, run(ddp())[1])
    assert is_sharded(module.net.blocks[0].up.weight), "only what was adapted is whole"


def never_averaged(task, batch):
    task.loss(batch).backward()


def stepped_in_a_window(task, batch):
    with task.optimizers().toggle_model(sync_grad=False):
        task.manual_backward(task.loss(batch))


def read_under_no_sync(task, batch):
    with task.trainer.model.no_sync():
        task.manual_backward(task.loss(batch))
    task.seen.append(gradients(task))
    task.manual_backward(task.loss(batch))


def dropped_after_a_look(task, batch):
    stepped_in_a_window(task, batch)
    if task.net.stem.weight.grad.norm() > 0:
        task.net.stem.zero_grad()
    task.manual_backward(task.loss(batch))


def averaged_by_hand(task, batch):
    stepped_in_a_window(task, batch)
    for param in task.parameters():
        dist.all_reduce(param.grad)


def sharpness(task, batch):
    stepped_in_a_window(task, batch)
    with torch.no_grad():
        climbs = {param: 0.05 * param.grad / param.grad.norm() for param in task.parameters()}
        before = {param: param.clone() for param in climbs}
        for param, climb in climbs.items():
            param.add_(climb)
    task.zero_grad()
    task.manual_backward(task.loss(batch))
    with torch.no_grad():
        for param, values in before.items():
            param.copy_(values)


class Clipping(Seeing):
    def on_after_backward(self):
        nn.utils.clip_grad_norm_(self.parameters(), 0.1)


class ClippingAfterAnAttack(Seeing):
    def training_step(self, batch, batch_idx):
        self.loss(batch).backward()
        nn.utils.clip_grad_value_(self.parameters(), 0.01)
        return self.loss(batch)


class DroppingAlone(Seeing):
    def on_train_batch_end(self, outputs, batch, batch_idx):
        if (self.global_rank, batch_idx) == (1, 0):
            self.zero_grad()


class Clamping(Seeing):
    def on_after_backward(self):
        nn.utils.clip_grad_value_(self.parameters(), 0.01)


LOCAL, WHOLE = {"accumulation": "local"}, {"sharding_strategy": "NO_SHARD"}
REFUSED = [
    (partial(Manual, never_averaged), "steps on gradients that differ.*ignored_modules", {"ignored_modules": {Net}}),
    (partial(Manual, stepped_in_a_window), "An optimizer steps on the gradient.*NO_SHARD", WHOLE),
    (partial(Manual, read_under_no_sync), "reads the gradient of.*accumulation='local'", LOCAL),
    (partial(Manual, dropped_after_a_look), "was read, and then cleared.*accumulation='local'", LOCAL),
    (partial(Manual, averaged_by_hand), "changes the gradient of.*accumulation='local'", LOCAL),
    (partial(Manual, sharpness), r"changes net\.stem\.weight after it has read its gradient.*NO_SHARD", WHOLE),
    (Clipping, "changes the gradient of.*accumulation='local'", LOCAL),
    (ClippingAfterAnAttack, "changes .*the gradient of.*accumulation='local'", LOCAL),
    (DroppingAlone, "Only some ranks have cleared the gradient.*accumulation='local'", LOCAL),
    (Clamping, "changes the gradient of.*accumulation='local'", LOCAL),
]


@distributed()
@pytest.mark.filterwarnings(READ)
@pytest.mark.parametrize(("make", "message", "remedy"), REFUSED)
def test_what_needs_a_gradient_that_was_averaged_early_is_refused_with_a_remedy(make, message, remedy):
    options = {"accumulate_grad_batches": 2} if isinstance(make, type) else {}
    with pytest.raises(Unsupported, match=message):
        fit(make, ours(), **options)
    assert_like_ddp(make, partial(ours, **remedy), **options)


@distributed()
def test_a_window_may_be_scaled_and_looked_at():
    def halve(trainer, module):
        for param in module.parameters():
            param.grad.mul_(0.5)

    def look_and_clamp(trainer, module, *args):
        module.net.stem.weight.grad.norm()
        module.net.stem.weight.data.clamp_(-0.3, 0.3)

    assert_like_ddp(callbacks=lambda: [LambdaCallback(on_after_backward=halve)], accumulate_grad_batches=2)
    with pytest.warns(UserWarning, match="A gradient is read inside an accumulation window"):
        assert_like_ddp(
            callbacks=lambda: [LambdaCallback(on_train_batch_end=look_and_clamp)], accumulate_grad_batches=2
        )


@on_cpus_and_gpus()
def test_under_fabric_the_forward_decides():
    def run(fabric):
        module, seen = build(Net), []
        model = fabric.setup(module)
        with fabric.no_backward_sync(model):
            loss = fabrics.loss_of(model, 0)
        fabric.backward(loss)
        loss = fabrics.loss_of(model, 1)
        with fabric.no_backward_sync(model):
            fabric.backward(loss)
        seen.append(gradients(module))
        fabric.backward(fabrics.loss_of(module, 2))  # past the wrapper
        seen.append(gradients(module))
        fabric.backward(fabrics.loss_of(model, 3))
        return [*seen, gradients(module)]

    for accumulation in "sharded", "local":
        fabrics.assert_like_ddp(run, partial(fabrics.ours, accumulation=accumulation))


@on_cpus_and_gpus()
@pytest.mark.filterwarnings("ignore:The model passed to `Fabric.setup..` has . parameters on different devices")
def test_two_fabric_models_share_a_trunk_and_a_loss():
    def run(fabric):
        def parts():
            trunk = nn.Sequential(nn.Linear(5, 13), Block())
            return [nn.Sequential(trunk, Block(), nn.Linear(13, 3)) for _ in range(2)]

        modules = nn.ModuleList(build(parts))
        models = [fabric.setup(module) for module in modules]
        optimizer = fabric.setup_optimizers(SGD(modules.parameters()))
        for step in range(3):
            fabric.backward(sum(fabrics.loss_of(model, step + index) for index, model in enumerate(models)))
            optimizer.step()
            optimizer.zero_grad()
        return weights(modules)

    fabrics.assert_like_ddp(run)


@distributed()
def test_a_backward_in_on_after_backward_is_not_averaged():
    class Second(Seeing):
        def on_after_backward(self):
            kept = [param.grad.clone() for param in self.parameters()]
            self.differentiate()
            for param, grad in zip(self.parameters(), kept, strict=True):
                param.grad = grad

    assert_like_ddp(Second)


@on_cpus_and_gpus()
@pytest.mark.filterwarnings("ignore:torch.distributed.nn.functional.all_gather is deprecated")
def test_the_users_collectives_take_sharded_tensors_on_all_ranks_or_on_some():
    class Exchanging(Seeing):
        def on_before_optimizer_step(self, optimizer):
            param, size = self.net.blocks[0].up.weight, dist.get_world_size()
            self.seen += [self.all_gather(each) for each in (param.grad, param.grad**2, param.detach())]
            parts, filled = [torch.zeros_like(param.grad) for _ in range(size)], torch.zeros_like(param.grad)
            dist.all_gather(parts, param.grad)
            if self.global_rank == 0:
                filled.copy_(param.grad)
            dist.broadcast(filled, 0)
            on_first = [torch.zeros_like(param) for _ in range(size)] if self.global_rank == 0 else []
            dist.gather(param.data, on_first or None)
            self.seen = list(map(plain, [*self.seen, *parts, filled, *on_first]))

    assert_like_ddp(Exchanging, data=partial(loader, 2))


@distributed()
def test_what_would_hang_or_mix_the_ranks_pieces_is_refused():
    def exchange(module):
        (dist.recv if module.global_rank else dist.send)(module.net.stem.weight.data, 1 - module.global_rank)

    def clear_alone(module):
        if module.global_rank:
            module.net.stem.zero_grad()

    def shake_a_little(module):
        weight = module.net.stem.weight.data
        weight.copy_(plain(weight) + 1e-4 * batch(size=13))

    for action, message in (
        (exchange, "Make a whole copy"),
        (clear_alone, "Clear them on all ranks"),
        (shake_a_little, "write different values"),
    ):
        hook = LambdaCallback(on_before_optimizer_step=lambda _, module, *args, action=action: action(module))
        with pytest.raises(Unsupported, match=message):
            trainer(ours(), callbacks=hook).fit(build(), loader(1))


@distributed()
def test_a_gradient_may_be_transposed_in_place():
    class Turning(Seeing):
        def on_after_backward(self):
            grad = self.net.stem.weight.grad
            self.seen.append(plain(grad.transpose_(0, 1).mul_(torch.arange(13.0))))
            grad.t_()

    assert_like_ddp(Turning)
