"""bitsandbytes, the same on every CPU."""

from unittest import mock


def cpu_with_avx512_bf16(has_it):
    """A context for building 4-bit layers. With the feature, they repack their weights at the first call in eval mode.

    That rounds them to bf16 and breaks backward, so DDP is an oracle only without it.
    """
    return mock.patch("bitsandbytes.nn.modules.has_avx512bf16", return_value=has_it)
