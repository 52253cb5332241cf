"""Turns every fast path off. What is left gathers whole tensors and runs the user's own code on them."""

from contextlib import ExitStack, contextmanager
from unittest import mock

from lightning_fsdp_ext.engine.compat import optimizers as known
from lightning_fsdp_ext.engine.core import unsharded as uses
from lightning_fsdp_ext.engine.optim import step
from lightning_fsdp_ext.engine.tensor import dispatch


@contextmanager
def general_path():
    replacements = [
        (dispatch, "_rows", lambda *args: None),  # elementwise operators on pieces
        (dispatch, "_on_reduction", lambda *args: NotImplemented),
        (known, "author", lambda optimizer: known.UNKNOWN),  # optimizers on pieces
        (step, "author", lambda optimizer: known.UNKNOWN),
        (uses.Forward, "usable", lambda *args: []),  # gathered units, and with them all low weights and gradients
        (uses, "_may_recompute", lambda *args: False),
    ]
    with ExitStack() as stack:
        for owner, name, replacement in replacements:
            stack.enter_context(mock.patch.object(owner, name, replacement))
        yield
