"""Optimizer steps, computed on this rank's pieces."""
