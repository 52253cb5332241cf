"""Callbacks that work on sharded models. All but the finder work under DDP too, and all on one device."""

from .diagnostics.gradient_monitor import GradientMonitor
from .integration.finder import BatchSizeFinder
from .integration.resume import ExactResume

__all__ = ["BatchSizeFinder", "ExactResume", "GradientMonitor"]

# The names in pickles and saved configurations.
BatchSizeFinder.__module__ = __name__
ExactResume.__module__ = __name__
GradientMonitor.__module__ = __name__
