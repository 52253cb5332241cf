"""Strategies that releases aced870 and 3fdcd3d pickled, for example among a checkpoint's hyperparameters.

Those releases pickled all of a strategy's private attributes. This module recovers the constructor's arguments from
them. It reads the old objects only through `vars()`, so it does not matter what has become of their classes.
"""

from typing import Any

# State of a run or of a save, which a copy of a strategy has no use for.
_DROPPED = (
    "_adviser",
    "_backlog",
    "_buffers_due",
    "_checkpointer",
    "_engine",
    "_links",
    "_reported",
    "_setups",
    "_signals",
    "_skipped",
    "_unneeded",
    "_unwound",
)
_POLICIES = ("auto_wrap_policy", "activation_checkpointing_policy", "ignored_modules")


def pop_arguments(state: dict[str, Any]) -> dict[str, Any]:
    """Remove the old release's own attributes from `state`, and return the arguments that they were made from."""
    arguments = dict(vars(state.pop("_config"))) if "_config" in state else _pop_scattered(state)
    for name in _POLICIES:
        selection = vars(arguments[name])
        arguments[name] = selection["_items"] or selection["policy"]
    for name in _DROPPED:
        state.pop(name, None)
    return arguments


def _pop_scattered(state: dict[str, Any]) -> dict[str, Any]:
    """Release aced870 had no `Config`."""
    fixed = state.pop("_fixed")
    prefetch = fixed["backward_prefetch"]
    return {
        "auto_wrap_policy": state.pop("_units"),
        "activation_checkpointing_policy": state.pop("_checkpointed"),
        "ignored_modules": state.pop("_ignored"),
        "sharding_strategy": state.pop("_sharding"),
        "device_mesh": state.pop("_mesh"),
        "mixed_precision": state.pop("mixed_precision"),
        "backward_prefetch": f"backward_{prefetch}" if prefetch else None,
        "forward_prefetch": fixed["forward_prefetch"],
        "accumulation": "local" if fixed["accumulate_locally"] else "sharded",
        "gather_budget": fixed["gather_budget"],
        "step_in_backward": fixed["step_in_backward"],
        "cpu_offload": state.pop("cpu_offload"),
        "state_dict_type": state.pop("state_dict_type"),
    }
