"""What a program does to weights and gradients outside its modules."""

import io
from contextlib import contextmanager

import torch
import torch.distributed as dist
from torch import nn
from torch.nn.utils import parametrize, prune

from tests.support.parity import plain
from tests.support.programs.data import SWAPS
from tests.support.programs.modules import Bend


def noise(like, seed):
    """The same on all ranks."""
    noise = torch.randn(like.shape, dtype=like.dtype, generator=torch.Generator().manual_seed(seed))
    return 0.05 * noise.to(like.device)


class Actor:
    """Carries out one Hook, and keeps its state from step to step and from fit to fit."""

    def __init__(self, hook, task):
        self.hook, self.task, self.network = hook, task, task.network
        self.count, self.copies, self.frozen, self.module = 0, None, [], None
        if hook.kind in ("prune", "parametrize") and (free := self.network.free_linears):
            self.module = free.pop(hook.target % len(free))
            if hook.kind == "parametrize":  # DDP would stop averaging its gradient
                self.module.weight.requires_grad_(False)
            else:  # DDP fails when the last buffer goes, which might be the mask
                task.register_buffer("spare", torch.zeros(1))

    def pick(self, items):
        return [items[self.hook.target % len(items)]] if self.hook.target and items else list(items)

    @property
    def params(self):
        return self.pick(self.network.params)

    @property
    def with_grads(self):
        return [p for p in self.params if p.grad is not None]

    def takes_part(self, stage):
        stages = ["make", "update", "read", ""]
        return dist.get_rank() == 0 or stages.index(stage) < stages.index(self.hook.alone)

    def see(self, values):
        self.task.see(self.hook.kind, values)

    def act(self, at):
        if at == self.hook.at and self.network.batch >= self.hook.start:
            self.count += 1
            ACTIONS[self.hook.kind](self)

    def finish(self):
        self.thaw()  # DDP would leave a parameter local that is frozen when the next fit starts
        if self.copies is not None and self.takes_part("read"):
            file = io.BytesIO()
            torch.save(self.copies, file)
            self.see(torch.load(io.BytesIO(file.getvalue())))

    def thaw(self):
        while self.frozen:
            self.frozen.pop().requires_grad_(True)

    @contextmanager
    def around_forward(self):
        params = self.pick(self.network.linear_weights) if self.hook.kind == "swap_linear" else self.params
        clean = [(p, p.data) for p in params if self.hook.kind in SWAPS]
        for p, data in clean:
            p.data = data + noise(p, self.network.batch)
        yield
        for p, data in clean:
            p.data = data


def each_weight(edit):
    def action(actor):
        with torch.no_grad():
            for p in actor.params:
                edit(p, actor.count)

    return action


def each_gradient(edit):
    def action(actor):
        for p in actor.with_grads:
            edit(p, actor.count)

    return action


def reading(read):
    def action(actor):
        if actor.takes_part("read"):
            actor.see([value for p in actor.with_grads for value in read(p.grad)])

    return action


def copying(make, update=None):
    def action(actor):
        if actor.copies is None or update is None:
            if actor.takes_part("make" if actor.copies is None else "update"):
                actor.copies = make(actor)
        elif actor.takes_part("update"):
            with torch.no_grad():
                actor.copies = update(actor.copies, actor.params)
        if actor.copies and actor.count % 2 == 0 and actor.takes_part("read"):
            actor.see([copy.double().norm() for copy in actor.copies])

    return action


def _clones(actor):
    return [p.detach().clone() for p in actor.params]


def _lerp_all(copies, params):
    torch._foreach_lerp_(copies, params, 0.3)
    return copies


def _moments(actor):
    state = actor.task.optimizer.state
    return [value.clone() for p in actor.params for _, value in sorted(state.get(p, {}).items())]


def _gradient_squares(actor):
    if actor.copies is None and actor.takes_part("make"):
        actor.copies = [torch.zeros_like(p) for p in actor.params]
    if actor.takes_part("update"):
        for total, p in zip(actor.copies, actor.params, strict=True):
            if p.grad is not None:
                total += p.grad**2


def _restore(actor):
    if actor.copies is None:
        actor.copies = _clones(actor)
    elif actor.count % 2:
        for p, copy in zip(actor.params, actor.copies, strict=True):
            p.data.copy_(copy)


def _times_own(grad):
    scaled = grad * (3 + 5 * dist.get_rank())
    return scaled.norm(), scaled


def _freeze(actor):
    if actor.frozen:
        actor.thaw()
    else:
        actor.frozen = [p for p in actor.pick(actor.network.params[:-1]) if p.requires_grad]
        for p in actor.frozen:
            p.requires_grad_(False)


def reworking(apply, remove):
    """Applies to a Linear's weight, which the third turn makes permanent."""

    def action(actor):
        if actor.count == 1 and actor.module:
            apply(actor.module, "weight")
        elif actor.count == 3 and actor.module:
            remove(actor.module, "weight")

    return action


def _clip(actor):
    actor.see([nn.utils.clip_grad_norm_(actor.with_grads, 0.2)])


WEIGHT_EDITS = {
    "scale": lambda p, n: p.mul_(0.9),
    "clamp": lambda p, n: p.data.clamp_(-0.5, 0.5),
    "noise": lambda p, n: p.add_(noise(p, n)),
    "row": lambda p, n: p.data.__setitem__(0 if p.dim() else ..., 0.1 * n),
    "normalize": lambda p, n: p.div_(0.5 + 0.2 * p.norm()),
    "assign": lambda p, n: setattr(p, "data", 0.9 * p.data + 0.01),
    "assign_plain": lambda p, n: setattr(p, "data", 0.9 * plain(p).to(p.device) + noise(p, n)),
}
ACTIONS = {
    **{kind: each_weight(edit) for kind, edit in WEIGHT_EDITS.items()},
    "grad_scale": each_gradient(lambda p, n: p.grad.mul_(0.7)),
    "grad_assign": each_gradient(lambda p, n: setattr(p, "grad", torch.tanh(3 * p.grad))),
    "grad_center": each_gradient(lambda p, n: p.grad.sub_(p.grad.mean(-1, keepdim=True))),
    "grad_decay": each_gradient(lambda p, n: p.grad.add_(p.detach(), alpha=0.1)),
    "grad_noise": each_gradient(lambda p, n: p.grad.add_(noise(p, n))),
    "grad_none": each_gradient(lambda p, n: n % 2 and setattr(p, "grad", None)),
    "grad_clip": _clip,
    "grad_norm": reading(lambda grad: (grad.norm(), grad.abs().max())),
    "grad_times_own": reading(_times_own),
    "grad_squares": _gradient_squares,
    "ema": copying(_clones, lambda old, new: [a.mul_(0.7).add_(b, alpha=0.3) for a, b in zip(old, new, strict=True)]),
    "ema_rebound": copying(_clones, lambda old, new: [0.7 * a + 0.3 * b for a, b in zip(old, new, strict=True)]),
    "ema_foreach": copying(_clones, _lerp_all),
    "snapshot": copying(lambda actor: [value.clone() for _, value in sorted(actor.task.state_dict().items())]),
    "host_copy": copying(lambda actor: [p.detach().to("cpu", copy=True) for p in actor.params]),
    "moments": copying(_moments),
    "restore": _restore,
    "freeze": _freeze,
    "prune": reworking(lambda module, name: prune.l1_unstructured(module, name, 0.3), prune.remove),
    "parametrize": reworking(
        lambda module, name: parametrize.register_parametrization(module, name, Bend()),
        parametrize.remove_parametrizations,
    ),
    **dict.fromkeys(SWAPS, lambda actor: None),  # they act around forward
}


def _edit_all(edit):
    def between(task):
        with torch.no_grad():
            for p in task.network.params:
                edit(p, 1)

    return between


def _new_bias(task):
    task.head.bias = task.network.params[-1] = nn.Parameter(0.5 * task.head.bias.detach())


def _parametrize_all(task):
    for module in task.network.free_linears:
        parametrize.register_parametrization(module, "weight", Bend())


BETWEEN = {
    "nothing": lambda task: None,
    **{kind: _edit_all(WEIGHT_EDITS[kind]) for kind in ("scale", "row", "assign", "assign_plain")},
    "load": lambda task: task.load_state_dict({name: value * 2 for name, value in task.state_dict().items()}),
    "cast": lambda task: task.half().to(task.network.dtype),
    "new_bias": _new_bias,
    "parametrize": _parametrize_all,
}
