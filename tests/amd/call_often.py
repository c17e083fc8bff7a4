"""Calls a gfx942 GEMM with a 1 MiB result through IREE, and prints what is left of the calls."""

import json
import sys
from pathlib import Path

import torch
from torch.multiprocessing.reductions import StorageWeakRef

from kernwatch.backends.hip_library import mapped_hip_libraries
from kernwatch.backends.iree import IreeBackend
from kernwatch.backends.iree.device import open_device
from kernwatch.model.kernel import Kernel
from kernwatch.ops import make_problem
from kernwatch.runner.measure.gpus import list_gpus


def main(folder, calls):
    backend, card = IreeBackend(), list_gpus()[0]
    problem = make_problem("gemm", {"m": 512, "n": 512, "k": 4, "trans_b": 1, "dtype": "f32"})
    kernel = Kernel(problem, "iree")
    backend.compile(kernel, backend.source(kernel, card.target), card.target, folder)
    a, b = (torch.randn(spec.shape, device="cuda") for spec in problem.inputs)
    expected = (a @ b.mT).flatten()
    try:
        open_device(card)
    except RuntimeError as error:
        return {"error": str(error)}
    free = torch.cuda.mem_get_info()[0]
    launch = backend.load(kernel, [a, b], card, folder)
    outputs, errors = [], []
    for _ in range(calls):
        torch.cuda.synchronize()
        result = launch.call()
        expected.abs()  # Leaves torch's stream busy.
        output = launch.output(result)
        errors.append((output - expected).abs().max().item())
        outputs.append(StorageWeakRef(output.untyped_storage()))
    return {
        "error": None,
        "right": max(errors) < 1e-4,
        "held_mib": (free - torch.cuda.mem_get_info()[0]) >> 20,
        "live_outputs": len({output.cdata for output in outputs if not output.expired()}),
        "hip_libraries": mapped_hip_libraries(),
    }


if __name__ == "__main__":
    print(json.dumps(main(Path(sys.argv[1]), int(sys.argv[2]))))
