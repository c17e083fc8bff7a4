"""With this folder on PYTHONPATH, a process that imports torch gets `rocm_torch`'s instead."""

import importlib.machinery
import os
import sys
from pathlib import Path


def _in_a_tests_store():
    folder, store = os.environ.get("STAND_IN_FOLDER"), os.environ.get("KERNWATCH_DB")
    in_folder = folder and store and Path(store).resolve().is_relative_to(Path(folder).resolve())
    return in_folder and "PYTEST_CURRENT_TEST" in os.environ


class _AfterTorch:
    def find_spec(self, name, path, target=None):
        if name != "torch":
            return None
        spec = importlib.machinery.PathFinder.find_spec(name, path)
        if folder := os.environ.get("STAND_IN_TORCH"):
            spec.submodule_search_locations.insert(0, folder)
        execute = spec.loader.exec_module

        def execute_and_replace(module):
            execute(module)
            importlib.import_module("rocm_torch").install()

        spec.loader.exec_module = execute_and_replace
        return spec


if not _in_a_tests_store():
    os.write(2, b"The stand-in's times are made up, so it runs only with a test's own store.\n")
    os._exit(1)  # Python would carry on after an exception here.
sys.meta_path.insert(0, _AfterTorch())
