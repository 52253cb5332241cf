"""Callbacks that work on sharded models, under DDP and on one device."""

from .diagnostics.gradient_monitor import GradientMonitor

__all__ = ["GradientMonitor"]

GradientMonitor.__module__ = __name__  # what LightningCLI writes into config.yaml
