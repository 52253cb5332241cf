"""The network of a program. Every module maps (batch, time, width) to the same shape."""

from functools import partial

import torch
import torch.distributed as dist
from torch import nn
from torch.nn import functional as F
from torch.nn.utils import parametrizations, parametrize
from torch.utils.checkpoint import checkpoint

from tests.support.programs.data import BLOCKS


class Product(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x, weight):
        ctx.save_for_backward(x, weight)
        return x @ weight

    @staticmethod
    def backward(ctx, grad):
        x, weight = ctx.saved_tensors
        x, grad = x.to(weight.dtype), grad.to(weight.dtype)  # autocast is off here
        return grad @ weight.T, torch.einsum("bti,bto->io", x, grad)


class Bend(nn.Module):
    def __init__(self, shift=0):
        super().__init__()
        self.shift = shift

    def forward(self, weight):
        return torch.tanh(weight + self.shift) * 1.5


class Layer(nn.Module):
    def __init__(self, compute, **parts):
        super().__init__()
        self.compute = compute
        for name, part in parts.items():
            setattr(self, name, part if isinstance(part, nn.Module) else nn.Parameter(torch.empty(part)))

    def forward(self, x):
        return self.compute(self, x)


def _conv(width, hidden, memory_format=torch.contiguous_format):
    def compute(self, x):
        return self.conv(x.unsqueeze(1).expand(-1, 2, -1, -1).contiguous(memory_format=memory_format)).mean(1)

    return Layer(compute, conv=nn.Conv2d(2, hidden, 3, padding=1).to(memory_format=memory_format))


def _views(self, x):
    first, second = self.weight.chunk(2)
    return x @ first.T * self.weight.view(-1)[1 : x.shape[-1] + 1] + second[-1]


LAYERS = {
    "linear": lambda w, h: nn.Linear(w, w),
    "mlp": lambda w, h: nn.Sequential(nn.Linear(w, h), nn.Tanh(), nn.Dropout(0.25), nn.Linear(h, w, bias=False)),
    "weight_norm": lambda w, h: parametrizations.weight_norm(nn.Linear(w, w)),
    "layer_norm": lambda w, h: nn.LayerNorm(w),
    "batch_norm": lambda w, h: Layer(lambda m, x: m.norm(x.mT).mT, norm=nn.BatchNorm1d(w)),
    "embedding": lambda w, h: Layer(lambda m, x: x * m.table(x.argmax(-1) % h), table=nn.Embedding(h, w)),
    "conv": _conv,
    "channels_last": partial(_conv, memory_format=torch.channels_last),
    "gru": lambda w, h: Layer(lambda m, x: m.gru(x)[0], gru=nn.GRU(w, w, batch_first=True)),
    "attention": lambda w, h: Layer(lambda m, x: m.heads(x, x, x)[0], heads=nn.MultiheadAttention(w, 1)),
    "views": lambda w, h: Layer(_views, weight=(2 * w, w)),
    "einsum": lambda w, h: Layer(lambda m, x: torch.einsum("bti,hi,hjk->btj", x, m.a, m.b), a=(h, w), b=(h, w, 2)),
    "function": lambda w, h: Layer(lambda m, x: Product.apply(x, m.weight), weight=(w, w)),
    "scalar": lambda w, h: Layer(lambda m, x: x * m.scale + m.shift, scale=(), shift=(w,)),
}


def _functional_call(child, x, context):
    return torch.func.functional_call(child, {name: 0.5 * p + 0.1 for name, p in child.named_parameters()}, (x,))


def _frozen_call(child, x, context):
    thawed = [p for p in child.parameters() if p.requires_grad]
    child.requires_grad_(False)
    try:
        return child(x)
    finally:  # a recomputation ends early, by an exception
        for p in thawed:
            p.requires_grad_(True)


def _keyed(child, x, context):
    return child(x) * sum(context.factors.get(getattr(*slot), 0.1) for slot in context.slots[child])


def _keyed_by_id(child, x, context):
    return child(x) * sum(context.factors_by_id.get(id(getattr(*slot)), 0.1) for slot in context.slots[child])


def _parametrized(child, x, context):
    owner, name = context.slots[child][0]
    parametrize.register_parametrization(owner, name, Bend(getattr(*context.slots[child][-1]).mean()))
    try:
        return child(x)
    finally:
        parametrize.remove_parametrizations(owner, name, leave_parametrized=False)


def _data_write(child, x, context):
    getattr(*context.slots[child][0]).data.clamp_(-0.3, 0.3)
    return child(x)


CALLS = {
    "twice": lambda child, x, context: child(torch.tanh(child(x))),
    "functional_call": _functional_call,
    "frozen_call": _frozen_call,
    "keyed": _keyed,
    "keyed_by_id": _keyed_by_id,
    "parametrized": _parametrized,
    "data_write": _data_write,
}


class Block(nn.Module):
    def __init__(self, nodes, context, gated=False):
        super().__init__()
        self.nodes, self.context = nodes, context
        self.gate = nn.Parameter(torch.empty(context.program.width)) if gated else None
        self.layers = nn.ModuleList(context.make(node) for node in nodes)

    def forward(self, x):
        for index, (node, child) in enumerate(zip(self.nodes, self.layers, strict=True)):
            if node.skip and (self.context.batch + index + (node.skip == "rank") * dist.get_rank()) % 2:
                continue
            call = partial(CALLS[node.call], child, context=self.context) if node.call else child
            if node.checkpoint and torch.is_grad_enabled():
                x = x if x.requires_grad else x.detach().requires_grad_()
                call = partial(checkpoint, call, use_reentrant=node.checkpoint == "reentrant")
            x = x + torch.tanh(call(x))
        return x if self.gate is None else x * (1 + self.gate)


class Network:
    """Builds the modules, and holds what a script would keep in globals."""

    def __init__(self, program):
        self.program, self.batch = program, 0
        self.made, self.sites, self.slots, self._ties = [], [], {}, {}
        self.dtype = torch.float64 if program.precision == "64-true" else torch.float32
        self.body = Block(program.nodes, self).to(self.dtype)
        self.head = nn.Linear(program.width, program.hidden).to(self.dtype)
        self._tie([(self.head, "weight")], program.head_tie)  # the bias always trains, so that there is a gradient
        # Pruning and parametrizations change names and order, so hooks count by this list.
        self.params = list(nn.ModuleList([self.body, self.head]).parameters())
        self.factors = {p: 0.3 + 0.01 * index for index, p in enumerate(self.params)}
        self.factors_by_id = {id(p): factor for p, factor in self.factors.items()}
        for p in self.params:
            nn.init.normal_(p, std=0.4)
        for node, module in self.made:
            for slot in self.slots[module][: {"": 0, "first": 1, "all": None}[node.frozen]]:
                getattr(*slot).requires_grad_(False)
        # Registering a parametrization cuts a weight off from DDP's averaging, so it is for frozen ones, as in LoRA.
        for node, module in self.sites:
            if node.call == "parametrized":
                getattr(*self.slots[module][0]).requires_grad_(False)
        taken = {self.slots[module][0] for node, module in self.sites if node.call or node.in_loss}
        self.linears = [m for m in (*self.body.modules(), self.head) if type(m) is nn.Linear]
        self.free_linears = [m for m in self.linears if (m, "weight") not in taken]
        self.linear_weights = list(dict.fromkeys(m.weight for m in self.linears))

    def make(self, node):
        if node.kind == "again" and self.made:
            _, module = self.made[node.of % len(self.made)]
        else:
            if node.kind in BLOCKS:
                module = Block(node.children, self, gated=node.kind == "gated")
            else:
                module = LAYERS.get(node.kind, LAYERS["linear"])(self.program.width, self.program.hidden)
            pairs = ((m, m.named_parameters(recurse=False, remove_duplicate=False)) for m in module.modules())
            self.slots[module] = [(owner, name) for owner, named in pairs for name, _ in named]
            self._tie(self.slots[module], node.tie)
            self.made.append((node, module))
        self.sites.append((node, module))
        return module

    def _tie(self, slots, number):
        for owner, name in slots if number else ():
            param = getattr(owner, name)
            setattr(owner, name, self._ties.setdefault((number, param.shape), param))

    def marked(self, flag):
        return [module for node, module in self.made if getattr(node, flag)]

    def penalty(self, x):
        """Uses weights outside their modules."""
        weights = [getattr(*self.slots[module][0]) for node, module in self.sites if node.in_loss]
        return sum(F.linear(x.reshape(-1, 1), weight.reshape(-1, 1)).tanh().square().mean() for weight in weights)
