"""Callbacks that work on sharded models, under DDP and on one device."""

from .diagnostics.gradient_monitor import GradientMonitor
from .integration.resume import ExactResume

__all__ = ["ExactResume", "GradientMonitor"]

ExactResume.__module__ = GradientMonitor.__module__ = __name__  # what LightningCLI writes into config.yaml
