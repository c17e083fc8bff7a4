"""Kernels a minute: `kernwatch measure` against iree-benchmark-module, on the same modules.

    python benchmarks/gpu_cost.py BUILT_FOLDER [--count 100]

kernwatch's time is its whole command: start-up, canaries, inputs, checks and timing. Each side
starts with an empty cache of compiled PTX, as on a night with a new compiler.
"""

import argparse
import json
import os
import random
import subprocess
import sys
import tempfile
import time
from dataclasses import replace
from pathlib import Path

import iree._runtime_libs

from kernwatch.backends.iree.compiler import MODULE_FILE
from kernwatch.formats.runfile import read_run_file
from kernwatch.model.run import Measurement
from kernwatch.runner.build.artifacts import benchmark_arguments
from kernwatch.runner.job import read_folder, write_folder

PEER = Path(iree._runtime_libs.__file__).with_name("iree-benchmark-module")


def run_peer(entry: Measurement, root: Path, target: str, cache: str) -> bool:
    module = root / str(entry.artifact) / MODULE_FILE
    command = [PEER, *benchmark_arguments(entry, target, module), "--benchmark_repetitions=3"]
    environment = os.environ | {"CUDA_CACHE_PATH": cache}
    return subprocess.run(command, env=environment, capture_output=True).returncode == 0


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--count", type=int, default=100, help="modules, drawn at random")
    arguments = parser.parse_args()
    job = read_folder(arguments.folder)
    modules = [e for e in job.build.entries if e.backend == "iree" and e.status == "built"]
    chosen = random.Random(0).sample(modules, min(arguments.count, len(modules)))

    with tempfile.TemporaryDirectory() as scratch:
        folder, output = Path(scratch, "built"), Path(scratch, "run.jsonl")
        write_folder(folder, replace(job, build=replace(job.build, entries=chosen)))
        command = [sys.executable, "-m", "kernwatch", "measure", folder, "--output", output]
        started = time.monotonic()
        subprocess.run(command, env=os.environ | {"CUDA_CACHE_PATH": scratch}, check=True)
        ours = time.monotonic() - started
        (data,) = read_run_file(output)

    with tempfile.TemporaryDirectory() as cache:
        started = time.monotonic()
        peer_ok = sum(run_peer(entry, job.build.root, job.build.target, cache) for entry in chosen)
        theirs = time.monotonic() - started

    ok = sum(result.status == "ok" for result in data.measurements)
    figures = {
        "device": data.run.device,
        "modules": len(chosen),
        "kernwatch": {"ok": ok, "seconds": round(ours, 1), "a_minute": round(ok / ours * 60)},
        "peer": {
            "ok": peer_ok,
            "seconds": round(theirs, 1),
            "a_minute": round(peer_ok / theirs * 60),
        },
        "ratio": round((ok / ours) / (peer_ok / theirs), 2),
    }
    print(json.dumps(figures, indent=1))


if __name__ == "__main__":
    main()
