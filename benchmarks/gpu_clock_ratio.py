"""One clock's times against another's, for the same kernels.

kernwatch collect SELECTION --output profiler.jsonl
kernwatch collect SELECTION --clock events --output fallback.jsonl
python benchmarks/gpu_clock_ratio.py profiler.jsonl fallback.jsonl
"""

import argparse
from bisect import bisect
from collections import defaultdict
from pathlib import Path
from statistics import median

from kernwatch.formats.runfile import read_run_file
from kernwatch.ops import kernel_of

LIMITS_US = (20, 200)
SIZES = ("under 20 µs", "20 to 200 µs", "over 200 µs")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("run_files", type=Path, nargs=2)
    first, second = (
        {
            kernel_of(r): r
            for r in read_run_file(path)[-1].measurements
            if r.time_us and not r.suspect
        }
        for path in parser.parse_args().run_files
    )
    pairs = defaultdict(list)
    for kernel in first.keys() & second.keys():
        base, other = first[kernel], second[kernel]
        size = bisect(LIMITS_US, base.time_us)
        pairs[f"{other.clock} over {base.clock}", size].append((base.time_us, other.time_us))
    for (clocks, size), times in sorted(pairs.items()):
        ratio = median(other / base for base, other in times)
        added = median(other - base for base, other in times)
        print(f"{clocks}, {SIZES[size]}: {ratio:.3f}, {added:+.2f} µs, over {len(times)} kernels")


if __name__ == "__main__":
    main()
