"""Load a build and call it twice, through Triton's real launcher onto triton_fake_driver.c.

Usage: triton_launch.py TARGET PROBLEM FOLDER SCRATCH. Needs a Python that has Triton, and gcc.
"""

import ctypes
import json
import os
import subprocess
import sys
from pathlib import Path
from types import SimpleNamespace

import torch
import triton

from kernwatch.backends.triton import TritonBackend
from kernwatch.model.device import Card
from kernwatch.model.kernel import Kernel
from kernwatch.ops import parse_problem

STREAM = 77


def install_driver(vendor, scratch):
    """Loaded before Triton looks for one, as torch's own would be."""
    library = scratch / ("libamdhip64.so.7" if vendor == "amd" else "libcuda.so.1")
    headers = Path(triton.__file__).parent / "backends" / vendor / "include"
    source = Path(__file__).with_name("triton_fake_driver.c")
    command = ["gcc", "-shared", "-fPIC", f"-I{headers}", f"-Wl,-soname,{library.name}"]
    command += ["-D__HIP_PLATFORM_AMD__"] * (vendor == "amd")
    subprocess.run([*command, source, "-o", library], check=True)
    ctypes.CDLL(str(library))
    (scratch / "libcuda.so").symlink_to(library)
    os.environ["TRITON_LIBCUDA_PATH"] = str(scratch)

    torch.version.hip = "7.0" if vendor == "amd" else None
    torch.cuda.is_available = lambda: True
    torch.cuda.set_device = lambda index: None
    torch.cuda.current_device = lambda: 0
    torch.cuda.get_device_capability = lambda index: (9, 0)
    torch.cuda.current_stream = lambda index: SimpleNamespace(cuda_stream=STREAM)
    torch._C._cuda_getCurrentRawStream = lambda index: STREAM


def main(target, problem_id, folder, scratch):
    card, problem = Card("fake", target), parse_problem(problem_id)
    inputs = problem.make_inputs("cpu", seed=1)
    install_driver(card.vendor, Path(scratch))
    launch = TritonBackend().load(Kernel(problem, "triton"), inputs, card, Path(folder))
    launch.call()
    output = launch.output(launch.call())
    pointers = [tensor.data_ptr() for tensor in (*inputs, output)]
    print(json.dumps({"tensors": pointers, "unwritten": bool(output.isnan().all())}))


if __name__ == "__main__":
    main(*sys.argv[1:])
