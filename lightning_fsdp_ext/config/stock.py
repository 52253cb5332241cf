"""What a program written for Lightning's FSDPStrategy or DDPStrategy expects."""

from contextlib import AbstractContextManager
from typing import Any

import torch
from torch import Tensor, nn
from torch.distributed.algorithms.ddp_comm_hooks.default_hooks import allreduce_hook
from torch.distributed.fsdp.wrap import enable_wrap

from lightning_fsdp_ext.engine import Averaging, Unsupported, models_of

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
# DDP's arguments that only tune its buckets or its search for unused parameters.
_TUNING = (
    *("find_unused_parameters", "gradient_as_bucket_view", "static_graph", "bucket_cap_mb", "bucket_cap_mb_list"),
    *("batched_grad_copy", "skip_all_reduce_unused_params", "delay_all_reduce_named_params"),
    *("param_to_hook_all_reduce", "check_reduction", "dim", "output_device"),
)
_LOCAL_SGD = "Sharded ranks share one copy of the weights, so they cannot take steps of their own. Use DDPStrategy."
_FEWER_BYTES = "To send fewer bytes, use mixed_precision=MixedPrecisionPolicy(reduce_dtype=torch.bfloat16)."
# DDP's arguments that change its numbers: the value that does not, and what to do about any other.
_REFUSED = {
    "init_sync": (True, "Sharded ranks share one copy of the weights, which starts as rank zero's. Remove it."),
    "model_averaging_period": (None, _LOCAL_SGD),
    "ddp_comm_state": (None, f"Gradients do not pass through DDP's buckets, so remove it and its hook. {_FEWER_BYTES}"),
    "ddp_comm_wrapper": (None, f"Gradients do not pass through DDP's buckets, so remove it. {_FEWER_BYTES}"),
}
OF_DDP = (*_TUNING, *_REFUSED, "ddp_comm_hook")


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
    """The notice for those of DDP's arguments that were given. It raises for those that would change DDP's numbers."""
    if unknown := sorted(arguments.keys() - OF_DDP):
        raise TypeError(f"FSDPExtStrategy got an unexpected keyword argument {unknown[0]!r}.")
    check_comm_hook(arguments.get("ddp_comm_hook"))
    for key, (accepted, remedy) in _REFUSED.items():
        if arguments.get(key, accepted) is not accepted:
            raise Unsupported(f"fsdp_ext does not take {key}={arguments[key]!r}. {remedy}")
    given = ", ".join(key for key in _TUNING if arguments.get(key) is not None)
    reason = "it finds unused parameters by itself, and its buckets are its units"
    return f"fsdp_ext does not need {given}, which you can remove: {reason}." if given else None


def check_comm_hook(hook: Any) -> None:
    if hook is not None and hook is not allreduce_hook:
        raise Unsupported(
            f"fsdp_ext cannot run the communication hook {getattr(hook, '__name__', hook)}, since gradients do not "
            f"pass through DDP's buckets. Remove ddp_comm_hook. {_FEWER_BYTES}"
        )


def manual_wrapping() -> AbstractContextManager[Any]:
    """Inside this, torch's `wrap(module)` marks the module as a unit."""
    return enable_wrap(wrapper_cls=_mark)


def wrapped(root: nn.Module) -> tuple[str, ...]:
    return tuple(name for name, module in root.named_modules() if vars(module).get(_WRAPPED))


# A module that an earlier release pickled during `fit` refers to the next two functions by name.


def clip_grad_norm_(module: nn.Module, max_norm: float, norm_type: float = 2.0) -> Tensor:
    return torch.nn.utils.clip_grad_norm_(module.parameters(), max_norm, norm_type)


def no_sync(module: nn.Module) -> AbstractContextManager[None]:
    return models_of(module)[0].reducer.arming.putting_off(Averaging.NO_SYNC)


def _mark(module: nn.Module, **options: Any) -> nn.Module:
    if options:
        raise ValueError(f"wrap() takes no options under fsdp_ext. Give {', '.join(options)} to FSDPExtStrategy.")
    setattr(module, _WRAPPED, True)
    return module
