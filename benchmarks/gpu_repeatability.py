"""How far unchanged kernels move between two fresh runs.

    kernwatch measure BUILT_FOLDER --repeat 2 --output RUN_FILE
    python benchmarks/gpu_repeatability.py RUN_FILE...

The last two runs in the files are compared. If two versions of kernwatch made them, the median
ratios show whether the method has moved.
"""

import argparse
import json
import statistics
from pathlib import Path

from kernwatch.formats.runfile import read_run_file

SIZES_US = {"small": (0, 20), "middle": (20, 200), "large": (200, float("inf"))}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("run_files", type=Path, nargs="+")
    runs = [run for path in parser.parse_args().run_files for run in read_run_file(path)][-2:]
    first, second = (
        {r.key: r.time_us for r in run.measurements if r.time_us and not r.suspect} for run in runs
    )
    moves = {
        kernel: max(time / second[kernel], second[kernel] / time) - 1
        for kernel, time in first.items()
        if kernel in second
    }
    moved = [kernel for kernel, move in moves.items() if move > 0.05]
    for kernel in moved:
        print(f"{first[kernel]:10.1f} {second[kernel]:10.1f} {kernel}")
    figures = {
        "device": runs[0].run.device,
        "kernels": len(moves),
        "moved_over_5_percent": len(moved),
        "share": round(len(moved) / len(moves), 4),
        "median_move": round(statistics.median(moves.values()), 4),
        "within_2_percent": round(statistics.mean(move <= 0.02 for move in moves.values()), 4),
    }
    for name, (low, high) in SIZES_US.items():
        if ratios := [second[key] / first[key] for key in moves if low <= first[key] < high]:
            figures[f"median_ratio_{name}"] = round(statistics.median(ratios), 4)
    print(json.dumps(figures, indent=1))


if __name__ == "__main__":
    main()
