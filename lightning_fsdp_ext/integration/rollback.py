"""Takes back what some training steps have changed: the module, its optimizers, the loss scale and the random state.

Each rank keeps its own part in host memory, so nothing is gathered or written to disk. Invariant: every tensor keeps
its identity, and so its place in the shards. For example, after a trial's first AdamW step the weights get their old
values again, and the optimizer's state is empty as it was.
"""

import copy
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim import Optimizer
from torchmetrics import Metric

from lightning_fsdp_ext.engine import HostCopy, World, has_local_shard, torch_private

from .._lightning import Trainer
from . import places


class Rollback:
    """All ranks make one together, and restore it together, as often as they like."""

    def __init__(self, trainer: Trainer, world: World) -> None:
        self._trainer = trainer
        self._device = trainer.strategy.root_device
        modules = list(trainer.lightning_module.modules())
        params = list(trainer.lightning_module.parameters())
        optimizers = list(_with_inner(trainer.optimizers))
        groups = [group for optimizer in optimizers for group in optimizer.param_groups]
        metrics = [module for module in modules if isinstance(module, Metric)]
        states = [optimizer.state for optimizer in optimizers if hasattr(optimizer, "state")]
        tables: list[dict[Any, Any]] = [*map(torch_private.own_buffers, modules), *groups, *states]

        self._modes = [(module, module.training) for module in modules]
        self._flags = [(param, param.requires_grad) for param in params]
        self._tables = [(table, _copy_containers(dict(table))) for table in tables]
        self._metrics = [(metric, _copy_containers(metric.metric_state)) for metric in metrics]
        self._extra_states = [(each, copy.deepcopy(each.get_extra_state())) for each in modules if _has_extra(each)]
        self._stateful = [(each, copy.deepcopy(each.state_dict())) for each in _stateful(trainer)]
        generators = [each for module in modules for each in vars(module).values() if type(each) is torch.Generator]
        self._generators = [(generator, generator.get_state()) for generator in generators]
        self._random: list[tuple[list[Any], places.RandomState]] = [([], places.random_state(self._device, []))]
        others = _tensors([saved for _, saved in (*self._tables, *self._metrics)])
        self._values = HostCopy(world, filter(_can_change, [*params, *others]))

    def add_loader(self, loader: Any) -> None:
        """A loader that has not drawn yet. It may have generators of its own, which outlive it."""
        self._random.append(([loader], places.random_state(self._device, [loader])))

    def restore(self) -> None:
        for module, is_training in self._modes:
            module.training = is_training
        for param, requires_grad in self._flags:
            if param.requires_grad != requires_grad:
                param.requires_grad_(requires_grad)
        for table, saved in self._tables:
            _refill(table, _copy_containers(saved))
        for metric, state in self._metrics:
            metric.reset()
            vars(metric).update(_copy_containers(state))
        self._values.write_back()
        for module, state in self._extra_states:
            module.set_extra_state(copy.deepcopy(state))
        for each, state in self._stateful:
            if state:
                each.load_state_dict(copy.deepcopy(state))
        if scaler := self._trainer.scaler:  # A step that failed may have left its gradients marked as unscaled.
            torch_private.scaler_states(scaler).clear()
        self.restore_random_state()

    def restore_random_state(self) -> None:
        for generator, state in self._generators:
            generator.set_state(state)
        for loaders, random_state in reversed(self._random):  # The earliest state of each generator comes last.
            places.set_random_state(random_state, self._device, loaders)
        del self._random[1:]


def _with_inner(optimizers: list[Optimizer]) -> Iterator[Optimizer]:
    """A wrapper, such as Lookahead, leaves some of the state to an optimizer inside it."""
    for optimizer in optimizers:
        yield optimizer
        yield from (each for each in vars(optimizer).values() if isinstance(each, Optimizer))


def _stateful(trainer: Trainer) -> list[Any]:
    schedulers = [config.scheduler for config in trainer.lr_scheduler_configs]
    datamodule = trainer.datamodule  # type: ignore[attr-defined]
    return [each for each in (*schedulers, trainer.precision_plugin, datamodule) if each is not None]


def _has_extra(module: nn.Module) -> bool:
    return type(module).set_extra_state is not nn.Module.set_extra_state


def _can_change(tensor: Tensor) -> bool:
    """Quantised weights are frozen, and cannot be copied like other tensors."""
    is_plain = type(tensor) in (Tensor, nn.Parameter) and tensor.layout is torch.strided
    return is_plain or tensor.requires_grad or (has_local_shard(tensor) and tensor.is_floating_point())


def _copy_containers(value: Any) -> Any:
    """New lists and dicts around the same tensors."""
    if type(value) is list:
        return list(map(_copy_containers, value))
    if type(value) is dict:
        return {key: _copy_containers(each) for key, each in value.items()}
    return value


def _refill(table: Any, entries: dict[Any, Any]) -> None:
    """A scripted module's table of buffers has few of a dict's methods."""
    for key in set(table.keys()) - entries.keys():
        del table[key]
    for key, value in entries.items():
        table[key] = value


def _tensors(value: Any) -> list[Tensor]:
    return [leaf for leaf in torch_private.tree_leaves(value) if isinstance(leaf, Tensor)]
