"""What the Trainer's strategy and Fabric's have in common: their names, their arguments, and what they say of them."""

from collections.abc import Callable
from dataclasses import fields, replace
from datetime import timedelta
from typing import Any

from torch.distributed.fsdp import CPUOffload, ShardingStrategy

from lightning_fsdp_ext.config import options, stock
from lightning_fsdp_ext.config.config import Config
from lightning_fsdp_ext.diagnostics import report
from lightning_fsdp_ext.engine import ShardedModel

from .._lightning import rank_zero_info, rank_zero_warn

_NAMES: dict[str, dict[str, Any]] = {
    "fsdp_ext": {},
    "fsdp_ext_cpu_offload": {"cpu_offload": True},
    "fsdp_ext_spawn": {"start_method": "spawn"},
    "fsdp_ext_notebook": {"start_method": "fork"},
}


def start_method(value: str) -> Any:
    return options.mode("start_method", value, ("popen", "spawn", "fork", "forkserver"))


def _setting(name: str, shown: Callable[[Any], Any] = lambda value: value) -> Any:
    """An attribute that shows a field of the config. Assigning it makes a new config, which checks the value."""

    def assign(strategy: Any, value: Any) -> None:
        strategy._config = replace(strategy._config, **{name: value})

    return property(lambda strategy: shown(getattr(strategy._config, name)), assign)


class Configured:
    mixed_precision = _setting("mixed_precision")
    cpu_offload = _setting("cpu_offload", CPUOffload)
    state_dict_type = _setting("state_dict_type")
    _config: Config
    _unneeded: str | None = None

    @classmethod
    def register_strategies(cls, strategy_registry: Any) -> None:
        for name, arguments in _NAMES.items():
            description = f"Fully sharded training with DDP's numbers {arguments or ''}".strip()
            strategy_registry.register(name, cls, description=description, override=True, **arguments)

    @property
    def sharding_strategy(self) -> ShardingStrategy:
        return ShardingStrategy[self._config.sharding_strategy]

    def _take(self, given: dict[str, Any]) -> None:
        """`given` has all the constructor's arguments, by name."""
        timeout = given["timeout"]
        if not (timeout is None or (isinstance(timeout, timedelta) and timeout > timedelta(0))):
            raise ValueError(f"timeout={timeout!r} is not allowed. Give a positive datetime.timedelta.")
        self._config = Config.of(**{key: given[key] for key in (*(f.name for f in fields(Config)), *stock.OF_FSDP)})
        of_ddp = {key: given[key] for key in stock.OF_DDP if key in given} | given["ddp_arguments"]
        self._unneeded = stock.unneeded(**of_ddp)

    def _report(self, engine: ShardedModel, is_first: bool) -> None:
        if is_first:
            for text in filter(None, (report.table(engine, self._config.sharding_strategy), self._unneeded)):
                rank_zero_info(text)
        for warning in filter(None, (report.imbalance(engine) if is_first else None, *engine.warnings)):
            rank_zero_warn(warning)
