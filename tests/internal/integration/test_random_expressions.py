"""Random chains of views, operators and in-place edits on weights and gradients give DDP's numbers.

EXPRESSION_SEEDS=100:200 runs other seeds. Each seed has 6 x COUNT expressions.
"""

import os
import random
import warnings
from contextlib import nullcontext

import lightning as L
import pytest
import torch
import torch.distributed as dist
from torch import nn

from tests.support.general import general_path
from tests.support.harness import on_cpus_and_gpus
from tests.support.parity import SGD, build, ddp, device, ours, plain, trainer

COUNT = 20
SEEDS = range(*map(int, os.environ.get("EXPRESSION_SEEDS", "0:2").split(":")))
SHAPES = {"a": (13, 11), "b": (13, 11), "c": (11,), "d": (3, 4, 5, 2), "e": (12, 12)}
VIEWS = [
    *("{}.t()", "{}.mT", "{}[{i}]", "{}[-1]", "{}[{i}:]", "{}[:-{i}]", "{}[..., {i}]", "{}[..., ::2]", "{}[None]"),
    *("{}.view(-1)", "{}.flatten()", "{}.reshape(-1)", "{}.chunk(2)[1]", "{}.split({i})[-1]", "{}.unbind()[{i}]"),
    *("{}.narrow(0, 1, {i})", "{}.diagonal()", "{}.transpose(0, -1)", "{}.squeeze()", "{}.detach()", "{}.data"),
    *("{}.unfold(0, 2, 2)", "{}.movedim(0, -1)", "{}.contiguous()", "{}.double()", "{}.view(-1)[{i}:-{i}]"),
]
OPERATORS = [
    *(
        "{}.clone()",
        "(-{})",
        "{}.abs()",
        "({} * 3)",
        "{}.tanh()",
        "({} + {y})",
        "({y} * {})",
        "({} > {y})",
        "{}.float()",
    ),
    *("({} * own)", "({} + noise({y}))", "torch.where({} > 0, {y}, 1.0)", "torch.lerp({}, {y}, 0.3)", "({} * scalar)"),
    *("{}.sum()", "{}.mean()", "{}.norm()", "{}.norm(1)", "{}.max()", "{}.amin()", "{}.std()", "{}.argmax()"),
    *(
        "{}.sum(0)",
        "{}.mean(-1, True)",
        "{}.norm(dim=-1)",
        "{}.cumsum(0)",
        "{}.flip(0)",
        "{}.roll(1)",
        "{}.softmax(-1)",
    ),
    *("({} @ {y}.mT)", "torch.cat([{}, {y}])", "torch.stack([{}, {y}])", "{}[[0, -1]]", "{}.expand(2, *{y}.shape)"),
    *("torch.zeros_like({})", "{}.new_ones(2)", "{}.count_nonzero()", "{}.isfinite().all()", "{}.sort().values"),
    *("torch._foreach_mul([{}, {y}], 2)[{b}]", "torch._foreach_norm([{}, {y}])[{b}]", "{}.cpu().to(where)"),
    *("{}.clone().mul_(own)", "{}.clone().add_({y})", "{}.to(torch.float32, copy=True)", "{}.repeat_interleave(2)"),
]
EDITS = [
    *("{}.mul_(0.9)", "{}.add_(0.01)", "{}.clamp_(-0.4, 0.5)", "{}.neg_()", "{}.tanh_()", "{}.mul_(scalar)"),
    *("{}.copy_(noise({y}))", "{}.add_(noise({y}))", "{}.lerp_({y}.clone(), 0.5)", "{}.copy_({y}.flip(0))"),
    *("{}.__setitem__({i}, 0.25)", "{}.masked_fill_({y} > 0.4, 0.1)", "{}.sub_({y}.mean())", "{}.div_(1 + {y}.std())"),
    *("torch._foreach_mul_([{}], 0.95)", "torch._foreach_add_([{}], [{y} * 0.1])", "torch.mul({y} + 0, 0.9, out={})"),
    *("{}.index_fill_(0, torch.tensor([{i}], device=where), 0.2)", "{}.addcmul_({y} + 0, {y} + 0, value=-0.1)"),
]


def draw(rng, has_gradients, may_edit):
    """An expression as text, and whether it edits. `y` mostly has the shape of the other operand."""

    def fill(template, x, y=None):
        return template.format(x, y=y, i=rng.randint(1, 2), b=rng.randrange(2))

    def source(name):
        return f"{name}.grad" if has_gradients and rng.random() < 0.5 else name

    name, is_edit = rng.choice(list(SHAPES)), may_edit and rng.random() < 0.3
    x, y = source(name), source(rng.choice("ab") if name in "ab" else name)
    if is_edit:
        x, y = f"{x}.data", f"{y}.data"
    for _ in range(rng.randint(0, 3)):
        view = fill(rng.choice(VIEWS), "{}")
        x, y = view.format(x), (view if rng.random() < 0.8 else fill(rng.choice(VIEWS), "{}")).format(y)
    if is_edit:
        return fill(rng.choice(EDITS), x, y), True
    for _ in range(rng.randint(1, 3)):
        x = fill(rng.choice(rng.choice((OPERATORS, OPERATORS, VIEWS))), x, y)
    return x, False


def noise(like):
    """The same on all ranks."""
    return 0.3 * torch.randn(like.shape, dtype=torch.float64, generator=torch.Generator().manual_seed(1)).to(device())


class Weights(nn.Module):
    def __init__(self):
        super().__init__()
        for name, shape in SHAPES.items():
            setattr(self, name, nn.Parameter(0.4 * torch.randn(shape, dtype=torch.float64)))
        self.d.data = self.d.data.contiguous(memory_format=torch.channels_last)

    def forward(self, task):
        task.run("forward", may_edit=True, differentiates=False)  # edits come before anything is saved for backward
        results = task.run("forward", may_edit=False, differentiates=True)
        terms = [*self.parameters(), *(each for each in results if each.requires_grad and each.isfinite().all())]
        return sum((term.double() * (1 + dist.get_rank())).sin().mean() for term in terms)


class Task(L.LightningModule):
    def __init__(self, seed, invalid, is_oracle):
        super().__init__()
        self.weights, self.rng, self.seen = Weights(), random.Random(seed), []
        self.invalid, self.is_oracle = invalid, is_oracle

    def run(self, place, may_edit=True, differentiates=False):
        params = dict(self.weights.named_parameters())
        scalar = torch.tensor(0.8, dtype=torch.float64, device=self.device)
        names = {"torch": torch, "noise": noise, "own": 2 + dist.get_rank(), "where": self.device, "scalar": scalar}
        results = []
        for _ in range(COUNT):
            text, is_edit = draw(self.rng, place == "hook", may_edit)
            if text in self.invalid:
                continue
            try:
                with torch.set_grad_enabled(differentiates):
                    value = eval(text, names | params)
                values = (
                    [*params.values(), *(p.grad for p in params.values() if place == "hook")] if is_edit else [value]
                )
                self.seen.append((f"{text} in a {place}", list(map(plain, values))))
            except Exception as error:
                if not self.is_oracle:
                    raise AssertionError(f"{text} in a {place}") from error
                self.invalid.add(text)
                continue
            if not is_edit and not any(word in text for word in ("norm", "std")):  # their gradient at zero is NaN
                results.append(value)
        return results

    def training_step(self, batch):
        return self.weights(self)

    def on_before_optimizer_step(self, optimizer):
        self.seen.append(("the gradients", [plain(param.grad) for param in self.parameters()]))
        self.run("hook")

    def configure_optimizers(self):
        return SGD(self.parameters())


def observe(strategy, seed, invalid, is_oracle=False):
    task = build(lambda: Task(seed, invalid, is_oracle))
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", ".*(degrees of freedom|mT is deprecated|was resized|Tensor.mT)")
        trainer(strategy, precision="64-true").fit(task, [0, 0])
    return task.seen


@on_cpus_and_gpus()
@pytest.mark.parametrize("seed", SEEDS)
def test_expressions_give_ddps_numbers_with_the_fast_paths_on_and_off(seed):
    invalid = set()
    expected = observe(ddp(), seed, invalid, is_oracle=True)
    assert len(expected) > 3 * COUNT
    for paths in nullcontext(), general_path():
        with paths:
            actual = observe(ours(auto_wrap_policy={Weights}, cpu_offload=seed % 4 == 3), seed, invalid)
        assert [text for text, _ in actual] == [text for text, _ in expected]
        for (text, values), (_, expected_values) in zip(actual, expected, strict=True):
            tolerance = 1e-5 if "float" in text or text == "the gradients" else 1e-6
            torch.testing.assert_close(
                values,
                expected_values,
                rtol=tolerance,
                atol=tolerance,
                equal_nan=True,
                msg=lambda message, text=text: f"{text}: {message}",
            )
