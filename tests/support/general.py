"""Turns every fast path off, so that tests can compare with the general path: the user's own code on full tensors."""

from contextlib import ExitStack, contextmanager
from unittest import mock

from lightning_fsdp_ext.engine.compat import guesses, optimizers
from lightning_fsdp_ext.engine.core import call, layers
from lightning_fsdp_ext.engine.optim import step
from lightning_fsdp_ext.engine.tensor import dispatch, elementwise


@contextmanager
def general_path():
    replacements = [
        # Elementwise operators and reductions gather their operands.
        (elementwise, "find_templates", lambda call: None),
        (dispatch, "_try_reduction", lambda call: NotImplemented),
        # No optimizer is known to be safe on local shards.
        (optimizers, "author", lambda optimizer: optimizers.UNKNOWN),
        (step, "author", lambda optimizer: optimizers.UNKNOWN),
        # Modules see the sharded parameters themselves, so no weight or gradient is held in the compute dtype.
        (call.Forward, "usable", lambda *args: {}),
        (guesses, "may_recompute", lambda *args: False),
    ]
    with ExitStack() as stack:
        for owner, name, replacement in replacements:
            stack.enter_context(mock.patch.object(owner, name, replacement))
        stack.enter_context(mock.patch.dict(layers.FAST_PATHS, clear=True))
        yield
