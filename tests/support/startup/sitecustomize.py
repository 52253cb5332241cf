"""Every Python process that a test starts has this folder on PYTHONPATH, and so runs this file first."""

import gc
import importlib
import importlib.util
import os
import sys


class After:
    """Calls `action` as soon as the module `name` has been imported."""

    def __init__(self, name, action):
        self.name = name
        self.action = action

    def find_spec(self, name, path=None, target=None):
        if name != self.name:
            return None
        sys.meta_path.remove(self)  # or the search below would come back here
        spec = importlib.util.find_spec(name)
        sys.meta_path.insert(0, self)  # a library may ask for the spec without importing
        if spec is None:
            return None
        execute = spec.loader.exec_module

        def execute_and_act(module):
            execute(module)
            self.action()

        spec.loader.exec_module = execute_and_act
        return spec


def end_imports():
    gc.freeze()
    gc.set_threshold(*USUAL_THRESHOLDS)


# A third of a short process's time goes to the collector's walks through what it imports, at the start and at exit.
USUAL_THRESHOLDS = gc.get_threshold()
gc.set_threshold(200_000)
sys.meta_path.insert(0, After("lightning_fsdp_ext", end_imports))


def skip_extras_of_torchmetrics():
    """No test needs its plots or its text models. Importing their libraries would take a quarter of a short process."""
    flags = sys.modules["torchmetrics.utilities.imports"]
    flags._MATPLOTLIB_AVAILABLE = False
    flags._TRANSFORMERS_GREATER_EQUAL_4_4 = False


sys.meta_path.insert(0, After("torchmetrics.utilities.imports", skip_extras_of_torchmetrics))

if os.environ.get("SIMULATED_GPU"):
    sys.meta_path.insert(0, After("torch", lambda: importlib.import_module("tests.support.gpu.simulator")))
