"""Helpers that reach inside the package. Only `tests/engine` and `tests/internal` may use them."""

import copy

import torch
import torch.distributed as dist
from torch import nn

from lightning_fsdp_ext import summon_full_params
from lightning_fsdp_ext.engine import sharding as model
from lightning_fsdp_ext.engine.core.compiled import Tracing
from lightning_fsdp_ext.engine.model import models_of
from lightning_fsdp_ext.engine.settings import Settings
from lightning_fsdp_ext.engine.world import World
from tests.support.parity import SGD, Block, Net, Task, assert_close, average_by_hand, device, gradients, weights


def shard(module, units=(Block,), **settings):
    """The engine without a Trainer."""
    names = tuple(name for name, part in module.named_modules() if isinstance(part, units))
    return model.shard(module, World.get(), device(), Settings(units=names, **settings))


def twins(make=Net, **settings):
    """A sharded module, its engine, and an unsharded copy."""
    torch.manual_seed(0)
    module = make()
    twin = copy.deepcopy(module).to(device())
    return module, shard(module, **settings), twin


def not_compiled():
    """Another test may have compiled a model in this process, after which all calls hold the hooks."""
    Tracing.has_met_weights = False
    torch.compiler.reset()


def gathered(engine):
    return [unit.name for unit in engine.runtime.units if any(flat.buffer is not None for flat in unit.flats)]


def gradient_shards(engine):
    flats = (flat for unit in engine.runtime.reduced_units for flat in unit.flats)
    return [flat.gradient_shard for flat in flats if flat.gradient_shard is not None]


def assert_like_replicas(run, make=Net, steps=4, tolerance=1e-5, **settings):
    """`run(module, step)` makes gradients. The oracle is an unsharded twin whose gradients are averaged by hand."""
    module, engine, twin = twins(make, **settings)
    optimizers = SGD(module.parameters()), SGD(twin.parameters())
    for step in range(steps):
        actual, expected = run(module, step), run(twin, step)
        average_by_hand(twin)
        assert_close(actual, expected, tolerance)
        assert_close(gradients(module), gradients(twin), tolerance)
        for optimizer in optimizers:
            optimizer.step()
            optimizer.zero_grad()
    assert_close(weights(module), weights(twin), tolerance)
    return module, engine


def engine_of(module):
    """None for an unsharded twin."""
    return next(iter(models_of(module)), None)


class SoFar(Task):
    """Notes the average of the gradients so far. A sharded gradient must show that by itself."""

    def on_after_backward(self):
        shows_own = (
            getattr(self.trainer.strategy, "_config", None) is None
            or self.trainer.strategy._config.accumulation == "local"
        )
        own = {name for name, param in self.named_parameters() if shows_own or type(param) is nn.Parameter}
        with summon_full_params(self, with_grads=True):
            seen = gradients(self)
        for name in sorted(name for name in own if seen[name] is not None):
            total = seen[name].to(self.device)
            dist.all_reduce(total)
            seen[name] = (total / dist.get_world_size()).to(seen[name].device)
        self.seen = [*getattr(self, "seen", []), seen]
