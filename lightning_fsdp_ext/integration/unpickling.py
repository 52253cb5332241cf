"""A strategy that an earlier release pickled, as one among a checkpoint's hyperparameters is."""

from typing import Any

from lightning_fsdp_ext.checkpoint.checkpointer import Checkpointer
from lightning_fsdp_ext.config.config import Config


def upgraded(state: dict[str, Any]) -> dict[str, Any]:
    if "_config" in state:
        return state
    fixed = state.pop("_fixed")
    config = Config.of(
        auto_wrap_policy=state.pop("_units"),
        activation_checkpointing_policy=state.pop("_checkpointed"),
        ignored_modules=state.pop("_ignored"),
        sharding_strategy=state.pop("_sharding"),
        device_mesh=state.pop("_mesh"),
        backward_prefetch=fixed["backward_prefetch"] and f"backward_{fixed['backward_prefetch']}",
        accumulation="local" if fixed["accumulate_locally"] else "sharded",
        **{key: fixed[key] for key in ("forward_prefetch", "gather_budget", "step_in_backward")},
        **{key: state.pop(key) for key in ("mixed_precision", "cpu_offload", "state_dict_type")},
    )
    return {**state, "_config": config, "_checkpointer": Checkpointer(), "_unwound": False}
