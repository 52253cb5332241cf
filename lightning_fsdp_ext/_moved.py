"""Modules that the pickles and saved configurations of earlier releases name, and where their contents are now."""

import importlib
import sys

_MOVED = {
    "strategy": "integration.strategy",  # FSDPExtStrategy, among a module's hyperparameters
    "options": "config.options",  # MixedPrecisionPolicy, likewise
    "selection": "config.selection",  # inside a pickled strategy
    "launch": "integration.launch",  # likewise
    "heat_map": "diagnostics.heat_map",  # inside a pickled GradientMonitor
    "engine.statistics": "diagnostics.statistics",  # likewise
    "stock": "config.stock",  # the methods that a module pickled during fit was lent
    "companions": "integration.companions",  # in a pickled average of weights
    "engine.hooks": "engine.core.forward",  # the stand-in for a pickled module's hooks
    "engine.runtime": "engine.core",
    "engine.runtime.hooks": "engine.core.forward",
}


def keep_importable(package: str, *names: str) -> None:
    for name in names or _MOVED:
        parent, _, child = f"{package}.{name}".rpartition(".")
        module = sys.modules[f"{parent}.{child}"] = importlib.import_module(f"{package}.{_MOVED[name]}")
        setattr(sys.modules[parent], child, module)
