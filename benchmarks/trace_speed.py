"""How fast a profiler trace is read, against `json.load`, and the memory that big files take.

    python benchmarks/trace_speed.py TRACE... [--gigabytes 1]

Each trace is timed as it is. The first is then repeated, with later times and new ids, up to the
given size, and a hipBLASLt log of that size is made up; both are deleted afterwards. `json.load`
takes several times a file's size in memory, so it is compared on a tenth of the size. The targets
are at most twice its time, and under 500 MB for 1 GB.
"""

import argparse
import gzip
import json
import random
import subprocess
import sys
import tempfile
import timeit
from itertools import count
from pathlib import Path
from typing import Any

from kernwatch.formats.problem_lists import read_problem_list

# A child's ru_maxrss starts at its parent's, and VmHWM does not.
READ_ALONE = """
import pathlib, re, sys, time
from kernwatch.formats.problem_lists import read_problem_list
started = time.perf_counter()
calls = sum(row.calls for row in read_problem_list(pathlib.Path(sys.argv[1])).rows)
peak = int(re.search(r"VmHWM:\\s*(\\d+)", pathlib.Path("/proc/self/status").read_text())[1])
print(f"{calls:,} calls in {time.perf_counter() - started:.1f} s, peak RSS {peak * 1024e-6:.0f} MB")
"""


def load(path: Path) -> Any:
    with gzip.open(path) if path.suffix == ".gz" else path.open("rb") as file:
        return json.load(file)


def compare(path: Path, repeats: int) -> None:
    """The best of some turns each, with the garbage collector on as in real use."""
    calls = (lambda: load(path), lambda: read_problem_list(path))
    turns = [[timeit.timeit(c, "gc.enable()", number=1) for c in calls] for _ in range(repeats)]
    plain, ours = map(min, zip(*turns, strict=True))
    print(f"{path.name}: {ours:.3f} s, json.load {plain:.3f} s, ratio {ours / plain:.2f}")


def write_trace(source: Path, path: Path, size: float) -> None:
    events = [event for event in load(source)["traceEvents"] if "ts" in event]
    times = [event["ts"] for event in events]
    keys = ("External id", "correlation")
    ids = [(e["args"], key) for e in events for key in keys if e.get("args", {}).get(key)]
    later, higher = 2 * (max(times) - min(times)), max(args[key] for args, key in ids)
    with path.open("w") as file:
        file.write('{"traceEvents": [')
        while file.tell() < size:
            file.write(json.dumps(events)[1:-1] + ",")
            for event in events:
                event["ts"] += later
            for args, key in ids:
                args[key] += higher
        file.write("{}]}")


def write_log(path: Path, size: float) -> None:
    rng = random.Random(0)
    with path.open("w") as file:
        for line in count():
            m, n, k = (rng.randrange(1, 11) * 512 for _ in range(3))
            size -= file.write(
                f"[{line * 1e-4:.4f}] hipblaslt-bench --api_method c -m {m} -n {n} -k {k} "
                f"--lda {k} --ldb {k} --ldc {m} --ldd {m} --alpha 1.000000 --beta 0.000000 "
                "--transA T --transB N --batch_count 1 --scaleA 0 --scaleB 0 --a_type bf16_r "
                "--b_type bf16_r --c_type bf16_r --d_type bf16_r --scale_type f32_r "
                "--compute_type f32_r --algo_method index --solution_index 7 "
                "--activation_type none\n"
            )
            if size <= 0:
                return


def read_alone(path: Path) -> None:
    print(f"{path.name}, {path.stat().st_size / 1e9:.2f} GB: ", end="", flush=True)
    subprocess.run([sys.executable, "-c", READ_ALONE, path], check=True)
    path.unlink()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("traces", nargs="+", type=Path)
    parser.add_argument("--gigabytes", type=float, default=1)
    arguments = parser.parse_args()
    size = arguments.gigabytes * 1e9
    for trace in arguments.traces:
        compare(trace, 7)
    with tempfile.TemporaryDirectory() as folder:
        write_trace(arguments.traces[0], path := Path(folder, "tenth.json"), size / 10)
        compare(path, 2)
        write_trace(arguments.traces[0], path := Path(folder, "trace.json"), size)
        read_alone(path)
        write_log(path := Path(folder, "hipblaslt.log"), size)
        read_alone(path)


if __name__ == "__main__":
    main()
