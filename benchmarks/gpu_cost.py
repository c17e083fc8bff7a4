"""Kernels a minute: `kernwatch measure` against Triton's `do_bench` and iree-benchmark-module.

    python benchmarks/gpu_cost.py BUILT_FOLDER [--modules 100] [--output RUN_FILE]

kernwatch's time has its checks, canaries and changes of worker in it. The peers check nothing, and
get only kernels that work, so kernwatch's time is given for those, and with the failing ones too.
Neither kernwatch's clock nor `do_bench`'s counts the start, up to the first kernel's end.
"""

import argparse
import json
import os
import random
import statistics
import subprocess
import sys
import tempfile
import time
from itertools import pairwise
from pathlib import Path

from kernwatch.backends.iree.compiler import MODULE_FILE
from kernwatch.backends.registry import get_backend
from kernwatch.formats.runfile import read_run_file
from kernwatch.model.kernel import KernelKey
from kernwatch.model.run import Measurement, RunData
from kernwatch.ops import kernel_of
from kernwatch.runner.build.artifacts import benchmark_arguments

Seconds = dict[KernelKey, float]


def run_kernwatch(folder: Path, output: Path) -> tuple[RunData, Seconds]:
    """Each kernel's seconds are from the last result's arrival in the run file to its own."""
    command = [sys.executable, "-m", "kernwatch", "measure", folder, "--output", output]
    arrivals = []
    with output.open("a+b") as file, subprocess.Popen([*command, "--timings"]) as process:
        while process.poll() is None:
            time.sleep(0.001)
            arrivals += [time.monotonic()] * file.read().count(b'"status":')
    data = read_run_file(output)[-1]
    timeline = list(zip(data.measurements, arrivals, strict=True))
    first = next(at for at, (result, _) in enumerate(timeline) if result.status == "ok")
    return data, {b[0].key: b[1] - a[1] for a, b in pairwise(timeline[first:])}


def run_do_bench(results: list[Measurement], root: Path, data: RunData) -> Seconds:
    import torch
    from triton.testing import do_bench

    card, seconds = data.run.cards[0], {}
    for result in results:
        started, kernel = time.monotonic(), kernel_of(result)
        backend = get_backend(result.backend)
        os.environ.update(backend.environment(card.target))
        inputs = kernel.problem.make_inputs(card.torch_device, seed=0)
        torch.cuda.synchronize()
        do_bench(backend.load(kernel, inputs, card, root / (result.artifact or "")).call)
        seconds[result.key] = time.monotonic() - started
    return seconds


def run_iree_benchmark_module(results: list[Measurement], root: Path, target: str) -> Seconds:
    import iree._runtime_libs

    program, seconds = Path(iree._runtime_libs.__file__).with_name("iree-benchmark-module"), {}
    for result in results:
        module, started = root / str(result.artifact) / MODULE_FILE, time.monotonic()
        arguments = [*benchmark_arguments(result, target, module), "--benchmark_repetitions=3"]
        if subprocess.run([program, *arguments], capture_output=True).returncode == 0:
            seconds[result.key] = time.monotonic() - started
    return seconds


def figures(ours: Seconds, theirs: Seconds) -> dict[str, float]:
    ours = {key: ours[key] for key in theirs}
    return {
        "kernels": len(theirs),
        "kernwatch_s": round(sum(ours.values()), 1),
        "peer_s": round(sum(theirs.values()), 1),
        "ratio": round(sum(theirs.values()) / sum(ours.values()), 2),
        "median_ratio": round(statistics.median(theirs[key] / ours[key] for key in theirs), 2),
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--modules", type=int, default=100, help="IREE's, drawn at random")
    parser.add_argument("--output", type=Path, help="keeps kernwatch's run")
    given = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch:
        data, ours = run_kernwatch(given.folder, given.output or Path(scratch, "run.jsonl"))
    root = given.folder / "kernels"
    working = [result for result in data.measurements if result.status == "ok"]
    modules = [result for result in working[1:] if result.backend == "iree"]
    drawn = random.Random(0).sample(modules, min(given.modules, len(modules)))
    by_module = run_iree_benchmark_module(drawn, root, str(data.run.target))
    by_loop = run_do_bench(working, root, data)
    del by_loop[working[0].key]
    with_failing = round(sum(by_loop.values()) / sum(ours.values()), 2)
    against_loop = figures(ours, by_loop) | {"ratio_with_failing_kernels": with_failing}
    found = {"device": data.run.device, "do_bench": against_loop}
    if by_module:
        found["iree-benchmark-module"] = figures(ours, by_module)
    print(json.dumps(found, indent=1))


if __name__ == "__main__":
    main()
