"""What a program written for Lightning's FSDPStrategy or DDPStrategy expects."""

from contextlib import AbstractContextManager
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.distributed.fsdp.wrap import enable_wrap

from lightning_fsdp_ext.engine.runtime.model import models_of

_WRAPPED = "_fsdp_ext_unit"
# For each argument: the value that asks for what fsdp_ext does anyway, and what to do about any other.
_ARGUMENTS = {
    "use_orig_params": (True, "Parameters always keep their names and shapes, so remove the argument."),
    "sync_module_states": (True, "Training always starts from rank zero's weights, so remove the argument."),
    "limit_all_gathers": (True, "Two units are gathered at a time. To keep more, set gather_budget."),
    "process_group": (None, "Use sharding_strategy='HYBRID_SHARD' with device_mesh=(replicas, shards)."),
    "ignored_states": (None, "List the modules that hold those parameters in ignored_modules."),
    "param_init_fn": (None, "Give each module that is built on the meta device a reset_parameters() method."),
}
OF_FSDP = (*_ARGUMENTS, "activation_checkpointing")
OF_DDP = ("find_unused_parameters", "gradient_as_bucket_view", "static_graph", "bucket_cap_mb")


def translated(arguments: dict[str, Any]) -> dict[str, Any]:
    """The arguments without those that only the stock strategy needs."""
    arguments = dict(arguments)
    for key, (accepted, remedy) in _ARGUMENTS.items():
        if (value := arguments.pop(key, accepted)) is not accepted:
            raise ValueError(f"fsdp_ext does not take {key}={value!r}. {remedy}")
    if (policy := arguments.pop("activation_checkpointing", None)) is not None:
        if arguments["activation_checkpointing_policy"] is not None:
            raise ValueError("Give activation_checkpointing_policy alone. activation_checkpointing is its old name.")
        arguments["activation_checkpointing_policy"] = policy
    return arguments


def unneeded(**arguments: Any) -> str | None:
    """The notice for those of DDP's arguments that were given."""
    given = ", ".join(key for key, value in arguments.items() if value is not None)
    reason = "it finds unused parameters by itself, and its buckets are its units"
    return f"fsdp_ext does not need {given}, which you can remove: {reason}." if given else None


def manual_wrapping() -> AbstractContextManager[Any]:
    """Inside this, torch's `wrap(module)` marks the module as a unit."""
    return enable_wrap(wrapper_cls=_mark)


def wrapped(root: nn.Module) -> tuple[str, ...]:
    return tuple(name for name, module in root.named_modules() if vars(module).get(_WRAPPED))


def lend_methods(module: nn.Module) -> None:
    """Give `trainer.model` the methods of the wrapper that other strategies put there."""
    for method in (clip_grad_norm_, no_sync):
        if not hasattr(module, method.__name__):
            vars(module)[method.__name__] = partial(method, module)


def take_back_methods(module: nn.Module) -> None:
    for method in (clip_grad_norm_, no_sync):
        if getattr(vars(module).get(method.__name__), "func", None) is method:
            del vars(module)[method.__name__]


def clip_grad_norm_(module: nn.Module, max_norm: float, norm_type: float = 2.0) -> Tensor:
    return torch.nn.utils.clip_grad_norm_(module.parameters(), max_norm, norm_type)


def no_sync(module: nn.Module) -> AbstractContextManager[None]:
    return models_of(module)[0].reducer.no_sync()


def _mark(module: nn.Module, **options: Any) -> nn.Module:
    if options:
        raise ValueError(f"wrap() takes no options under fsdp_ext. Give {', '.join(options)} to FSDPExtStrategy.")
    setattr(module, _WRAPPED, True)
    return module
