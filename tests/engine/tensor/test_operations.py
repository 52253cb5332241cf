"""The table of operations against plain tensors."""

import copy
import ctypes
import io
import random
import warnings

import numpy as np
import pytest
import torch
import torch.distributed as dist
from lightning.pytorch.utilities import grad_norm
from torch import nn

from lightning_fsdp_ext import Unsupported
from lightning_fsdp_ext.engine.tensor.sharded import ShardedTensor
from tests.support.harness import TRANSPORTS, distributed, on_cpus_and_gpus
from tests.support.hostile import tracing
from tests.support.internals import assert_like_replicas, shard, twins
from tests.support.parity import Block, Net, assert_close, average_by_hand, batch, device, gradients, weights
from tests.support.steps import run


def assign(tensor, index, value):
    tensor[index] = value


def for_numpy(tensor):
    return tensor.cpu() if tensor.is_cuda else tensor


# Each takes a weight, its gradient and a plain tensor of their shape.
READS = [
    *(lambda p, g, t, f=f: f(g) for f in (torch.sum, torch.mean, torch.max, torch.min, torch.std, torch.count_nonzero)),
    *(lambda p, g, t, n=n: g.norm(n) for n in (0, 1, 2, 3, -1, float("inf"), -float("inf"))),
    lambda p, g, t: (p * g + 2).abs().sqrt(),
    lambda p, g, t: ((p > g).any(), (p > 9).any(), g.isfinite().all(), (p > 0).all(), (g > 0).sum()),
    lambda p, g, t: (p.sum(0), p.amax(dim=-1), p.max(0).indices, p.argmax(), p.norm(dim=0)),
    lambda p, g, t: (p.sum(tuple(range(p.ndim)), keepdim=True), p.amin(), g.sum(dtype=torch.float64)),
    lambda p, g, t: g.sum(dtype=torch.complex64),
    lambda p, g, t: (p + t, t[0] * g, p * t.flatten()[0], torch.where(t > 0, p, g), torch.where(g > 0, p, 1.0)),
    lambda p, g, t: (p.flatten() @ g.flatten(), p.flatten()[1], p.transpose(0, -1).contiguous(), p[..., :1]),
    lambda p, g, t: (torch.cat([p, g, t]), torch.stack([p, g]), p.chunk(2), p[t > 0], g.flatten().sort().values),
    lambda p, g, t: (p.double(), g.to(torch.bfloat16).float(), p.view(torch.int32), p.clone(), torch.frexp(p)),
    lambda p, g, t: (torch.zeros_like(p), torch.full_like(g, 2), p.new_ones(2), torch.randn_like(p)),
    lambda p, g, t: (torch._foreach_norm([p, t, g]), torch._foreach_max([g, p]), torch._foreach_mul([p, t], [g, t])),
    lambda p, g, t: (torch._foreach_add([p, g], [t, t]), p.histc(5), torch.equal(p, g), torch.equal(p, p.clone())),
    lambda p, g, t: (
        p.tolist(),
        for_numpy(g).numpy(),
        np.asarray(for_numpy(p)),
        t.clone().add_(p),
        p.flatten()[0].item(),
    ),
    lambda p, g, t: (g.clone().masked_fill_(t > t.min(), torch.nan).max(), (g / 0 * 0).norm(float("inf"))),
]
WRITES = [
    lambda p, g, t: p.mul_(0.5).add_(g, alpha=0.1).clamp_(-1, 1),
    lambda p, g, t: (p.copy_(t), g.sub_(t[0]), g.lerp_(p, 0.25)),
    lambda p, g, t: (p[0].zero_(), g[..., -1].fill_(3), p.view(-1)[1::2].add_(1), g.transpose(0, -1).mul_(2)),
    lambda p, g, t: (assign(p, -1, 7.0), assign(g, t > 0, 0.5), assign(p, [0], t[0]), assign(g, p > 0, 1.0)),
    lambda p, g, t: (p.masked_fill_(t > 0, 2), g.mul_(t > 0), p.addcdiv_(g, t.abs() + 1)),
    lambda p, g, t: (torch.add(g, t, out=p), torch.tanh(p, out=g), torch.cumsum(t, 0, out=p)),
    lambda p, g, t: (torch._foreach_mul_([p, g], 0.5), torch._foreach_add_([p, t.clone()], [g, p])),
    lambda p, g, t: (torch._foreach_copy_([p, g], [t, t * 2]), torch._foreach_zero_([g[0]])),
    lambda p, g, t: (p.normal_(), g.uniform_(), nn.init.trunc_normal_(p), g.flatten().bernoulli_(0.5)),
    lambda p, g, t: (p.index_fill_(0, t.new_zeros(1).long(), 4), g.view(-1).copy_(p.flatten().flip(0))),
]


def to_plain(value):
    if isinstance(value, (list, tuple)):
        return [to_plain(item) for item in value]
    return value.cpu() if isinstance(value, torch.Tensor) else value


class Bag(nn.Module):
    def __init__(self, shapes):
        super().__init__()
        self.items = nn.ParameterList(torch.randn(shape) for shape in shapes)

    def forward(self):
        return sum(item.sin().sum() for item in self.items)


@on_cpus_and_gpus()
@pytest.mark.parametrize("seed", range(3))
@pytest.mark.filterwarnings("ignore:The given NumPy array is not writable")
def test_random_sequences_of_operations(seed):
    rng = random.Random(seed)
    shapes = [
        (2,),
        *([rng.randint(2, 9) for _ in range(rng.randint(1, 3))] for _ in range(3)),
        (rng.randint(150, 300),),
    ]
    rng.shuffle(shapes)
    module, _, twin = twins(lambda: Bag(shapes), units=(Bag,))
    for model in (module, twin):
        model().backward()
    for step, operation in enumerate(rng.sample(READS + WRITES, len(READS + WRITES))):
        index, results = rng.randrange(len(shapes)), []
        for model in (module, twin):
            torch.manual_seed(step)
            param = model.items[index]
            with torch.inference_mode(seed == 2):
                results.append(to_plain(operation(param.data, param.grad, torch.randn(param.shape).to(param.device))))
        torch.testing.assert_close(*results, rtol=1e-5, atol=1e-5, equal_nan=True)
        assert_close(module(), twin(), 1e-4)  # the next forward sees every write
    assert_close((weights(module), gradients(module)), (weights(twin), gradients(twin)))


def after_backward():
    module, engine, twin = twins()
    for model in (module, twin):
        model(batch()).square().mean().backward()
    average_by_hand(twin)
    return module, engine, twin


@distributed(ranks=3)
def test_norms_cost_one_small_reduction_and_printing_costs_nothing():
    module, engine, twin = after_backward()
    for use, reductions in (
        (lambda model: model.stem.weight.grad.norm(), 1),
        (lambda model: model.stem.weight.norm(), 1),
        (lambda model: nn.utils.clip_grad_norm_(model.parameters(), 0.1), 1),
        (lambda model: nn.utils.clip_grad_value_(model.parameters(), 0.01), 0),
        (lambda model: grad_norm(model, 2), len(list(module.parameters()))),
    ):
        with tracing() as trace:
            assert_close(use(module), use(twin))
        assert [event.kind for event in trace] == ["combine"] * reductions
    assert_close(gradients(module), gradients(twin))
    rounds = engine.world.schedule.rounds
    assert "shape=(13, 5)" in f"{module.stem.weight} {module.stem.weight.grad!r} {module} {module.state_dict()}"
    assert engine.world.schedule.rounds == rounds


@distributed(ranks=3, transports=TRANSPORTS)
def test_whole_module_utilities():
    module, _, twin = after_backward()
    vector = nn.utils.parameters_to_vector(module.parameters())
    assert_close(vector, nn.utils.parameters_to_vector(twin.parameters()))
    for model in (module, twin):
        nn.utils.vector_to_parameters(vector.detach() * 2, model.parameters())
        torch.manual_seed(1)
        nn.init.orthogonal_(model.stem.weight)
        nn.init.kaiming_uniform_(model.blocks[0].up.weight)
        nn.init.eye_(model.head.weight)
    assert_close(module(batch()), twin(batch()))
    torch.manual_seed(2)
    other = Net().to(device())
    module.load_state_dict(other.state_dict())
    assert_close(module(batch()), other(batch()))
    twin.load_state_dict(module.state_dict())
    assert_close(weights(twin), weights(other))


@distributed(ranks=3)
def test_copies_and_pickles_are_ordinary_and_whole():
    torch.manual_seed(0)
    module = Net()
    expected = module(batch())
    shard(module, compute_dtype=torch.bfloat16)
    file = io.BytesIO()
    torch.save((module, module.state_dict()), file)
    file.seek(0)
    loaded, state = torch.load(file, weights_only=False)
    assert {type(value) for value in state.values()} == {torch.Tensor}
    for duplicate in (copy.deepcopy(module), loaded):
        assert {type(param) for param in duplicate.parameters()} == {nn.Parameter}
        with tracing() as trace:
            assert_close(duplicate(batch()), expected)
        assert not trace


@distributed(ranks=3)
def test_assigning_data_rebinds_as_in_torch():
    module, _, twin = after_backward()
    for model in (module, twin):
        param = model.blocks[1].up.weight
        backup, moved = param.data, param.data + param.grad
        param.data = moved
        moved.mul_(2)
        model.during = model(batch()).detach()
        param.data = backup
        param.grad.data = param.grad.data * 3
        model(batch()).square().mean().backward()
    average_by_hand(twin)
    assert_close((module.during, weights(module), gradients(module)), (twin.during, weights(twin), gradients(twin)))


@distributed(ranks=2)
def test_converting_a_module_converts_its_pieces():
    module, _, twin = after_backward()
    module.cpu().double()
    twin.double()
    assert (
        module.stem.weight._storage.local_shard.dtype
        == module.stem.weight.grad._storage.local_shard.dtype
        == torch.float64
    )
    output = module(batch().double())
    assert_close((output, gradients(module)), (twin(batch().double()), gradients(twin)))
    with pytest.raises(RuntimeError, match="changed its dtype or device after it was sharded"):
        output.sum().backward()


@distributed(ranks=2)
def test_what_cannot_work_raises():
    module, _, _ = twins()
    weight = module.stem.weight
    assert isinstance(weight, ShardedTensor)
    for use, message in (
        (lambda: (ctypes.memset(weight.data_ptr(), 1, weight.nbytes), weight.data.zero_()), "through its pointer"),
        (lambda: torch.Tensor.data_ptr(weight), "data pointer"),
        (lambda: setattr(weight, "data", torch.zeros(2)), "another shape"),
        (torch.no_grad()(weight.t_), "cannot change the layout"),
        (lambda: setattr(torch.zeros(13, 5), "data", weight.data), "copy_"),
    ):
        with pytest.raises(RuntimeError, match=message):
            use()
    with pytest.raises(ValueError, match="read-only"):
        weight.detach().numpy()[0] = 0


@distributed(ranks=3)
def test_the_users_own_collectives():
    module, _, twin = after_backward()
    for model in (module, twin):
        dist.all_reduce(model.stem.weight.grad)
        dist.all_reduce(model.head.weight.data, async_op=True).wait()
        dist.broadcast(model.stem.bias.data, 1)
    assert_close((weights(module), gradients(module)), (weights(twin), gradients(twin)))


@distributed(ranks=3)
def test_a_temporary_can_sum_a_ranks_own_values():
    module, _, twin = twins()
    for model in (module, twin):
        params = list(model.parameters())
        sums = [torch.zeros_like(param) for param in params]
        grads = torch.autograd.grad(model(batch()).sum(), params)
        torch._foreach_add_(sums[:3], grads[:3])
        sums[3] += grads[3] ** 2
        sums[4][0] = grads[4][0]
        model.results = to_plain([*sums, sums[0].norm(), sums[0] * params[0].data, sums[1].abs().max()])
        dist.all_reduce(sums[3])
        model.results.append(sums[3].cpu())
        model.results[3] = None  # torch's .cpu() made no copy
    assert_close(module.results, twin.results)


@distributed(ranks=3)
def test_writing_different_values_on_each_rank_is_refused():
    weight = twins()[0].stem.weight
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        weight.data.add_(torch.randn(13, 5) * (1 + 1e-7 * dist.get_rank()))
        weight.data.mul_(0.3 + 1e-7 * dist.get_rank())
        nn.init.normal_(weight)
    own = batch(size=13)
    for write in (
        lambda: weight.data.add_(own),
        lambda: weight.data.add_(torch.ones(13, 5) * (1 + dist.get_rank())),
        lambda: setattr(weight, "data", own.clone()),
        lambda: weight.data.mul_(own.std()),
        lambda: weight.data.mul_(own.std().item()),
        lambda: weight.data[dist.get_rank()].zero_(),
        lambda: weight.data.normal_(generator=torch.Generator().manual_seed(dist.get_rank())),
        lambda: (torch.manual_seed(dist.get_rank()), nn.init.normal_(weight)),
    ):
        with pytest.raises(Unsupported, match=r"write different values to stem\.weight"):
            write()


class Writing(Block):
    def __init__(self, how):
        super().__init__()
        self.how = how
        self.table = nn.Embedding(4, 13, max_norm=0.1 if how == "max_norm" else None).requires_grad_(how != "thaw")

    def forward(self, x):
        if self.how == "view":
            with torch.no_grad():
                self.table.weight[0].add_(1)
        if self.how == "data":
            self.table.weight.data.add_(1)
            self.up.weight.data.add_(1)
        if self.how == "assign":
            self.up.weight.data = self.up.weight.data.renorm(2, 0, 0.1)
        if self.how == "training" and self.training:
            self.table.weight.data.add_(1)
            self.up.weight.data.add_(1)
        if self.how == "thaw":
            self.table.weight.requires_grad = True
        if self.how == "parameters":
            next(self.parameters()).data.add_(1)
        return super().forward(x + self.table(torch.arange(4)))


@distributed(ranks=2)
@pytest.mark.parametrize("how", ["data", "assign", "training", "thaw", "parameters"])
def test_a_write_to_a_parameter_inside_its_forward_reaches_the_shard(how):
    assert_like_replicas(run, lambda: Net(lambda: Writing(how), depth=1), tolerance=1e-4)


@distributed(ranks=2)
@pytest.mark.parametrize("how", ["max_norm", "view"])
def test_a_write_to_a_gathered_weight_raises_and_names_the_remedy(how):
    module, _, _ = twins(lambda: Net(lambda: Writing(how), depth=1))
    with pytest.raises(RuntimeError, match=r"blocks\.0\..*weight was modified.*ignored_modules"):
        module.eval()(batch())
        module.train()(batch())
    module, _, twin = twins(lambda: Net(lambda: Writing(how), depth=1), ignored=("blocks",))
    assert_close((module(batch()), weights(module)), (twin(batch()), weights(twin)))
