"""The arguments and idioms of programs that were written for Lightning's FSDPStrategy or DDPStrategy.

Such a program should run after a change of one word. So each of their arguments is accepted if fsdp_ext gives the same
numbers, and is otherwise refused with a remedy. For example, `find_unused_parameters=True` is accepted with a notice,
and `use_orig_params=False` raises.
"""

from collections.abc import Iterable
from contextlib import AbstractContextManager
from typing import Any

from torch import nn
from torch.distributed.algorithms.ddp_comm_hooks.default_hooks import allreduce_hook

from lightning_fsdp_ext.engine import Unsupported

from . import fsdp1

_WRAPPED = "_fsdp_ext_unit"  # the attribute that marks a module which was passed to `wrap()`
_LOCAL_SGD = "Sharded ranks share one copy of the weights, so they cannot take steps of their own. Use DDPStrategy."
_FEWER_BYTES = "To send fewer bytes, use mixed_precision=MixedPrecisionPolicy(reduce_dtype=torch.bfloat16)."

# For each argument in these two tables: the one value that is accepted, and the remedy for any other value.
_FIXED_OF_FSDP = {
    "use_orig_params": (True, "Parameters always keep their names and shapes, so remove the argument."),
    "sync_module_states": (True, "Training always starts from rank zero's weights, so remove the argument."),
    "limit_all_gathers": (True, "Two units are gathered at a time. To keep more, set gather_budget."),
    "process_group": (None, "Use sharding_strategy='HYBRID_SHARD' with device_mesh=(replicas, shards)."),
    "ignored_states": (None, "List the modules that hold those parameters in ignored_modules."),
    "param_init_fn": (None, "Give each module that is built on the meta device a reset_parameters() method."),
}
_FIXED_OF_DDP = {
    "init_sync": (True, "Sharded ranks share one copy of the weights, which starts as rank zero's. Remove it."),
    "model_averaging_period": (None, _LOCAL_SGD),
    "ddp_comm_state": (None, f"Gradients do not pass through DDP's buckets, so remove it and its hook. {_FEWER_BYTES}"),
    "ddp_comm_wrapper": (None, f"Gradients do not pass through DDP's buckets, so remove it. {_FEWER_BYTES}"),
}
# DDP's arguments that only tune its buckets or its search for unused parameters.
_TUNING_OF_DDP = (
    "find_unused_parameters",
    "gradient_as_bucket_view",
    "static_graph",
    "bucket_cap_mb",
    "bucket_cap_mb_list",
    "batched_grad_copy",
    "skip_all_reduce_unused_params",
    "delay_all_reduce_named_params",
    "param_to_hook_all_reduce",
    "check_reduction",
    "dim",
    "output_device",
)
ARGUMENTS = (*_FIXED_OF_FSDP, "activation_checkpointing", *_FIXED_OF_DDP, *_TUNING_OF_DDP, "ddp_comm_hook")


def translated(arguments: dict[str, Any]) -> dict[str, Any]:
    """Check the stock strategies' arguments, and return only those of fsdp_ext."""
    _check_fixed(arguments, _FIXED_OF_FSDP, ValueError)
    check_comm_hook(arguments.get("ddp_comm_hook"))
    _check_fixed(arguments, _FIXED_OF_DDP, Unsupported)
    own = {key: value for key, value in arguments.items() if key not in ARGUMENTS}
    if arguments.get("activation_checkpointing") is not None:
        if own["activation_checkpointing_policy"] is not None:
            raise ValueError("Give activation_checkpointing_policy alone. activation_checkpointing is its old name.")
        own["activation_checkpointing_policy"] = arguments["activation_checkpointing"]
    return own


def unneeded(arguments: dict[str, Any]) -> dict[str, Any]:
    """Those of DDP's arguments that were given, and have no effect here."""
    return {key: arguments[key] for key in _TUNING_OF_DDP if arguments.get(key) is not None}


def unneeded_notice(names: Iterable[str]) -> str:
    return (
        f"fsdp_ext does not need {', '.join(names)}, which you can remove: it finds unused parameters by itself, and "
        "its buckets are its units."
    )


def check_comm_hook(hook: Any) -> None:
    if hook is not None and hook is not allreduce_hook:
        raise Unsupported(
            f"fsdp_ext cannot run the communication hook {getattr(hook, '__name__', hook)}, since gradients do not "
            f"pass through DDP's buckets. Remove ddp_comm_hook. {_FEWER_BYTES}"
        )


def manual_wrapping() -> AbstractContextManager[Any]:
    """Inside this, torch's `wrap(module)` marks the module as a unit."""
    return fsdp1.enable_wrap(wrapper_cls=_mark_as_unit)


def wrapped(root: nn.Module) -> tuple[str, ...]:
    """The names of the modules that `wrap()` has marked."""
    return tuple(name for name, module in root.named_modules() if vars(module).get(_WRAPPED))


def _check_fixed(arguments: dict[str, Any], table: dict[str, Any], error: type[Exception]) -> None:
    for key, (accepted, remedy) in table.items():
        value = arguments.get(key, accepted)
        if value is not accepted:
            raise error(f"fsdp_ext does not take {key}={value!r}. {remedy}")


def _mark_as_unit(module: nn.Module, **options: Any) -> nn.Module:
    if options:
        raise ValueError(f"wrap() takes no options under fsdp_ext. Give {', '.join(options)} to FSDPExtStrategy.")
    setattr(module, _WRAPPED, True)
    return module
