"""Callbacks that work on sharded models, under DDP and on one device."""

from .diagnostics.gradient_monitor import GradientMonitor
from .integration.resume import ExactResume

__all__ = ["ExactResume", "GradientMonitor"]

# The names in pickles and saved configurations.
ExactResume.__module__ = __name__
GradientMonitor.__module__ = __name__
