"""How long `kernwatch import` takes over a bucket of nights, against `pandas.read_csv`.

    python benchmarks/import_speed.py [--nights 365 3650]

Each night is a folder with iree-kernel-benchmark's four files and 1,500 rows in all. The times in
them are made up, and so is the device's name; everything is deleted afterwards. The import runs
as the real command, start-up included. The target is under 10 times pandas' time plus 5 s.
"""

import argparse
import json
import os
import random
import subprocess
import sys
import tempfile
import time
from datetime import UTC, datetime
from pathlib import Path

import pandas as pd

from kernwatch.formats.export_writer import tool_row
from kernwatch.formats.suites import suite_problems
from kernwatch.model.kernel import digest
from kernwatch.ops import Problem

ROWS = 1500
FIRST_NIGHT = 1_400_000_000


def templates() -> dict[str, list[tuple[Problem, str]]]:
    """Each file's rows, with fields for what changes from night to night."""
    suites = suite_problems(["iree-kernel-benchmark", "iree-kernel-benchmark-2025"])
    files: dict[str, list[tuple[Problem, str]]] = {}
    spelled = [(p, row) for p in suites if (row := tool_row(p, 1.0, "suite", "{hash:032x}"))]
    for problem, (op, row) in random.Random(0).sample(spelled, ROWS):
        if op not in files:
            files[op] = [(problem, ",".join(["index", *row]))]
        row |= {"mean_microseconds": "{time}", "tflops": "{tflops:.4f}"}
        files[op].append((problem, ",".join(map(str, [len(files[op]), *row.values()]))))
    return files


def write_nights(folder: Path, nights: int) -> None:
    files, noise = templates(), random.Random(1)
    for night in range(nights):
        epoch = FIRST_NIGHT + night * 86400
        day = datetime.fromtimestamp(epoch, UTC).date()
        place = folder / f"{day}.sha_{digest(night)}.timestamp_{epoch}"
        place.mkdir(parents=True)
        for op, rows in files.items():
            lines = []
            for problem, line in rows:
                flops, code = problem.flops, noise.getrandbits(128)
                time_us = round(40 + flops / 2e8 * noise.uniform(0.98, 1.02), 1)
                lines.append(line.format(hash=code, time=time_us, tflops=flops / time_us / 1e6))
            (place / f"iree_{op}.csv").write_text("\n".join(lines) + "\n")


def time_pandas(folder: Path) -> tuple[float, float]:
    """Seconds on the clock and of the processor."""
    start, used = time.perf_counter(), time.process_time()
    for file in sorted(folder.rglob("*.csv")):
        pd.read_csv(file)
    return time.perf_counter() - start, time.process_time() - used


def time_import(folder: Path, store: Path) -> tuple[float, float, int, int]:
    """Also the peak memory in MiB, and the rows stored."""
    command = [sys.executable, "-m", "kernwatch", "import", str(folder), "--db", str(store)]
    command += ["--device", "Made-up device", "--format", "json"]
    with tempfile.TemporaryFile() as output:
        start = time.perf_counter()
        process = subprocess.Popen(command, stdout=output, stderr=subprocess.DEVNULL)
        _, status, usage = os.wait4(process.pid, 0)
        seconds = time.perf_counter() - start
        if status:
            sys.exit(f"{' '.join(command)} failed.")
        output.seek(0)
        stored = sum(report["stored"] for report in json.load(output))
    return seconds, usage.ru_utime + usage.ru_stime, usage.ru_maxrss >> 10, stored


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--nights", type=int, nargs="+", default=[365, 3650])
    for nights in parser.parse_args().nights:
        with tempfile.TemporaryDirectory() as scratch:
            folder, store = Path(scratch, "nights"), Path(scratch, "store.duckdb")
            write_nights(folder, nights)
            peer, peer_cpu = time_pandas(folder)
            seconds, cpu, memory, stored = time_import(folder, store)
        if stored != nights * ROWS:
            sys.exit(f"{stored:,} rows were stored, not {nights * ROWS:,}.")
        print(f"{nights:,} nights, {stored:,} rows, {memory:,} MiB at most")
        for name, ours, theirs in (("clock", seconds, peer), ("processor", cpu, peer_cpu)):
            print(
                f"  {name:9}  import {ours:.1f} s ({ours / stored * 1e6:.1f} µs a row), pandas "
                f"{theirs:.2f} s, {ours / theirs:.1f}×; the target is {10 * theirs + 5:.1f} s"
            )


if __name__ == "__main__":
    main()
