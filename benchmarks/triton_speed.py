"""Our Triton kernels' speed as a share of torch's, in one run.

Each of torch's variants is a baseline of its own: `default` is what users get.

    kernwatch collect --problems benchmarks/triton_problems.csv --backend triton,torch --sweep \\
        --db scratch.duckdb --output RUN_FILE
    python benchmarks/triton_speed.py RUN_FILE
"""

import argparse
from pathlib import Path
from statistics import geometric_mean

from kernwatch.formats.runfile import read_run_file
from kernwatch.ops import kernel_of


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("run_file", type=Path)
    data = read_run_file(parser.parse_args().run_file)[-1]
    timed = [result for result in data.measurements if result.time_us and not result.suspect]
    shares: dict[str, list[float]] = {}
    for peer in (result for result in timed if result.backend == "torch"):
        ours = [r for r in timed if r.backend == "triton" and r.problem == peer.problem]
        if not ours:
            continue
        best = min(ours, key=lambda result: result.time_us)
        problem = kernel_of(peer).problem
        kind = f"{problem.op} {problem.params.get('scaling', '')}".strip()
        pair = f"{kind} against torch {peer.variant}"
        shares.setdefault(f"{pair}, our best variant", []).append(peer.time_us / best.time_us)
        for default in (result for result in ours if result.variant == "default"):
            shares.setdefault(f"{pair}, our default", []).append(peer.time_us / default.time_us)
        print(f"{peer.time_us / best.time_us:5.0%} {kernel_of(best)}, against torch {peer.variant}")
    for name, values in sorted(shares.items()):
        print(f"{data.run.device}, {name}: {geometric_mean(values):.0%} over {len(values)}")


if __name__ == "__main__":
    main()
