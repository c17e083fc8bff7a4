"""Times a function of a kernel file with torch alone.

python benchmark.py FILE FUNCTION DEVICE [KEY=SIZE]...
"""

import importlib.util
import sys
from pathlib import Path
from types import ModuleType

import torch
from torch.utils.benchmark import Timer


def load(path: Path) -> ModuleType:
    """It may import its neighbours by absolute or relative names."""
    sys.path.insert(0, str(path.parent))
    sys.modules.setdefault("kernel_files", ModuleType("kernel_files")).__path__ = [sys.path[0]]
    spec = importlib.util.spec_from_file_location("kernel_files.under_test", path)
    module = sys.modules[spec.name] = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    return module


def main(file: str, function: str, device: str, *sizes: str) -> None:
    with torch.device(device):
        module = load(Path(file).absolute())
    for shape in module.SHAPES:
        if {f"{key}={value}" for key, value in shape.items()}.issuperset(sizes):
            torch.manual_seed(0)
            with torch.device(device):
                made = module.inputs(**shape)
            inputs = [made] if isinstance(made, torch.Tensor) else made
            names = {"run": getattr(module, function), "inputs": inputs}
            timer = Timer("run(*inputs)", globals=names, num_threads=torch.get_num_threads())
            timer.timeit(1)  # The first call compiles.
            seconds = timer.blocked_autorange(min_run_time=0.5).median
            print(f"{function} {shape}: {seconds * 1e6:.1f} us")


if __name__ == "__main__":
    main(*sys.argv[1:])
