"""Tests that reach inside the package, apart from the engine's own. The folders mirror those of `tests/`."""
