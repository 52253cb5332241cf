"""The compiled part of the simulator."""

from contextlib import contextmanager

import torch  # noqa: F401  (the module links against its libraries)

from . import build

native = build.load()


@contextmanager
def bookkeeping():
    """For the simulator's own allocations and waits, which a real GPU would not have. Nothing counts or fails them."""
    before = native.exchange_bookkeeping(True)
    try:
        yield
    finally:
        native.exchange_bookkeeping(before)
