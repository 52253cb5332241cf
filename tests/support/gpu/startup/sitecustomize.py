"""With this folder on PYTHONPATH, Python installs the simulated GPU as soon as torch has been imported."""

import importlib
import importlib.util
import sys


class AfterTorch:
    def find_spec(self, name, path=None, target=None):
        if name != "torch":
            return None
        sys.meta_path.remove(self)  # or the search below would come back here
        spec = importlib.util.find_spec(name)
        sys.meta_path.insert(0, self)  # a library may ask for the spec without importing
        execute = spec.loader.exec_module

        def execute_and_install(module):
            execute(module)
            importlib.import_module("tests.support.gpu.simulator")

        spec.loader.exec_module = execute_and_install
        return spec


sys.meta_path.insert(0, AfterTorch())
