"""The base of the Trainer's strategy and of Fabric's: arguments, pickling, start-up checks and checkpoint plugins.

Strategies get pickled: among a module's hyperparameters, by the spawn launcher, and by `copy.deepcopy`. Such a pickle
must open in every later release, so it holds nothing of the package's private layout. It has three parts:

- our constructor's arguments, under the key `fsdp_ext_arguments`, from which the `Config` is parsed again;
- Lightning's attributes (accelerator, devices, plugins, module), pickled as for DDPStrategy;
- any attribute that a user or a subclass has set. No constructor runs on unpickling, so a subclass may have its own.

The attributes in `_REBUILT` are left out, and start afresh. So a copy that is made during `fit` is in no run.
"""

from collections.abc import Callable
from dataclasses import fields, replace
from datetime import timedelta
from functools import partial
from typing import Any

import torch

from lightning_fsdp_ext.checkpoint.checkpointer import Checkpointer
from lightning_fsdp_ext.config import fsdp1, options, stock
from lightning_fsdp_ext.config.config import Config
from lightning_fsdp_ext.config.dtypes import dtypes

from .._lightning import CheckpointIO, TorchCheckpointIO
from . import precision, unpickling
from .run import Run

_REGISTERED_NAMES: dict[str, dict[str, Any]] = {
    "fsdp_ext": {},
    "fsdp_ext_cpu_offload": {"cpu_offload": True},
    "fsdp_ext_spawn": {"start_method": "spawn"},
    "fsdp_ext_notebook": {"start_method": "fork"},
}
_ARGUMENT_NAMES = (*(field.name for field in fields(Config)), *stock.ARGUMENTS)
_PICKLED_ARGUMENTS = "fsdp_ext_arguments"


def parse_start_method(value: str) -> Any:
    return options.mode("start_method", value, ("popen", "spawn", "fork", "forkserver"))


def _config_attribute(name: str, shown_as: Callable[[Any], Any] = lambda value: value) -> Any:
    """A property for a field of the config. Assigning it makes a new config, which checks the value."""

    def read(strategy: "SharedStrategy") -> Any:
        return shown_as(getattr(strategy._config, name))

    def assign(strategy: "SharedStrategy", value: Any) -> None:
        strategy._config = replace(strategy._config, **{name: value})

    return property(read, assign)


class SharedStrategy:
    """A mixin that comes before one of Lightning's two DDPStrategy classes."""

    # The attributes that `_apply_arguments` sets. A subclass that sets more there must add them.
    _REBUILT: tuple[str, ...] = ("_config", "_unneeded", "_checkpointer")

    # Lightning's classes provide these.
    checkpoint_io: Any
    num_nodes: Any
    num_processes: Any
    parallel_devices: Any

    # The stock FSDPStrategy has these attributes too.
    mixed_precision = _config_attribute("mixed_precision")
    cpu_offload = _config_attribute("cpu_offload", fsdp1.CPUOffload)
    state_dict_type = _config_attribute("state_dict_type")

    @property
    def sharding_strategy(self) -> fsdp1.ShardingStrategy:
        return fsdp1.ShardingStrategy[self._config.sharding_strategy]

    @classmethod
    def register_strategies(cls, strategy_registry: Any) -> None:
        for name, arguments in _REGISTERED_NAMES.items():
            description = f"Fully sharded training with DDP's numbers {arguments or ''}".strip()
            strategy_registry.register(name, cls, description=description, override=True, **arguments)

    # Arguments and pickling.

    def _take_arguments(self, given: dict[str, Any]) -> None:
        """`given` is the constructor's `locals()`, so that its many arguments need not be listed a second time."""
        timeout = given["timeout"]
        is_positive = isinstance(timeout, timedelta) and timeout > timedelta(0)
        if not (timeout is None or is_positive):
            raise ValueError(f"timeout={timeout!r} is not allowed. Give a positive datetime.timedelta.")
        extra = given["ddp_arguments"]
        if unknown := sorted(extra.keys() - stock.ARGUMENTS):
            raise TypeError(f"FSDPExtStrategy got an unexpected keyword argument {unknown[0]!r}.")
        named = {name: given[name] for name in _ARGUMENT_NAMES if name in given}
        self._apply_arguments({**named, **extra})

    def _apply_arguments(self, arguments: dict[str, Any]) -> None:
        """Set all attributes that are ours, for a new strategy or an unpickled one."""
        self._config = Config(**stock.translated(arguments))
        self._unneeded = stock.unneeded(arguments)
        self._checkpointer = Checkpointer()

    def _to_pickle(self, attributes: dict[str, Any]) -> dict[str, Any]:
        state = {name: value for name, value in attributes.items() if name not in self._REBUILT}
        state[_PICKLED_ARGUMENTS] = {**self._config.as_arguments(), **self._unneeded}
        return state

    def _from_pickle(self, state: dict[str, Any]) -> dict[str, Any]:
        """Configure this strategy, and return all the attributes that it is to have."""
        attributes = dict(state)
        if _PICKLED_ARGUMENTS in attributes:
            self._apply_arguments(attributes.pop(_PICKLED_ARGUMENTS))
        else:
            self._apply_arguments(unpickling.pop_arguments(attributes))
        return {**attributes, **vars(self)}

    # Start-up.

    def _check_setup(self, precision_plugin: Any, precision_classes: Any) -> Any:
        """Raise unless the machine and the plugins suit the arguments. Returns the precision plugin to train with."""
        device = self.parallel_devices[0] if self.parallel_devices else torch.device("cpu")
        self._config.check_machine(device, self.num_nodes * self.num_processes)
        adopted = precision.adopt(precision_plugin, self.mixed_precision, device.type, precision_classes)
        dtypes(precision.mode(adopted, precision_classes), self.mixed_precision)  # raises if they contradict
        if self.state_dict_type == "sharded" and (plugin := self._users_plugin("save_checkpoint")):
            raise ValueError(
                f"{type(plugin).__name__} saves one whole checkpoint, which state_dict_type='sharded' never has. Use "
                "state_dict_type='full', or remove the plugin. With a Trainer, AsyncCheckpointIO() works with both "
                "formats."
            )
        return adopted

    def _report_start(self, run: Run) -> None:
        notices = [stock.unneeded_notice(self._unneeded)] if self._unneeded else []
        run.report_layout(self._config.sharding_strategy, notices)

    # Checkpoint plugins. The `Checkpointer` does the stock plugin's work, since that is not atomic and knows no ranks.

    def _users_plugin(self, method: str) -> CheckpointIO | None:
        """The user's CheckpointIO, if it has its own version of `method`."""
        plugin = self._plugin_behind(method)
        is_stock = getattr(type(plugin), method) is getattr(TorchCheckpointIO, method)
        return None if is_stock else plugin

    def _plugin_behind(self, method: str) -> CheckpointIO:
        """The CheckpointIO that would do the work of `method`."""
        return self.checkpoint_io

    def _custom_save(self, storage_options: Any) -> Callable[[dict[str, Any], str], object] | None:
        """The user's own way to write a whole checkpoint, if there is one."""
        if plugin := self._users_plugin("save_checkpoint"):
            return partial(plugin.save_checkpoint, storage_options=storage_options)
        if storage_options is not None:
            raise TypeError("storage_options needs a CheckpointIO of your own that says how to use them.")
        return None

    def _custom_load(self, path: str, weights_only: bool | None) -> Callable[[str], dict[str, Any]] | None:
        """The user's own way to read a whole checkpoint, or Lightning's, which downloads and caches a web address."""
        is_web_address = path.startswith(("http://", "https://"))
        plugin = self.checkpoint_io if is_web_address else self._users_plugin("load_checkpoint")
        return partial(plugin.load_checkpoint, weights_only=weights_only) if plugin else None
