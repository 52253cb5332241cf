"""Optimizer steps and gradient statistics, computed on this rank's pieces."""
