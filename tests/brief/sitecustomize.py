"""With this folder first on PYTHONPATH, a command takes the shortcuts of `brief_measuring`."""

import importlib.machinery
import importlib.util
import os
import sys

_FIND = importlib.machinery.PathFinder.find_spec


class _AfterImport:
    def find_spec(self, name, path, target=None):
        if not name.startswith("kernwatch.runner."):
            return None
        from brief_measuring import BY_MODULE

        if name not in BY_MODULE:
            return None
        spec = _FIND(name, path)
        execute = spec.loader.exec_module

        def execute_and_shorten(module):
            execute(module)
            BY_MODULE[name](module)

        spec.loader.exec_module = execute_and_shorten
        return spec


# Workers do not inherit this variable.
if "TEST_FORK_SERVERS" in os.environ:
    sys.meta_path.insert(0, _AfterImport())
# Python runs only the first module of this name.
_others = [entry for entry in sys.path if f"{entry}/sitecustomize.py" != __file__]
if _hidden := _FIND(__name__, _others):
    _hidden.loader.exec_module(importlib.util.module_from_spec(_hidden))
