"""Whether `ab` finds small slowdowns, makes up none, and is quick.

    python benchmarks/gpu_ab.py

It gives examples/kernels/softmax.py 50 shapes, so 100 kernels, and holds that against itself. The
planted slowdown is 2% more rows under the same shape's name. The peer for the duration is two runs
of `collect` and a `compare`. Exits with 1 if a target is missed.
"""

import argparse
import json
import random
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

EXAMPLE = Path(__file__).parents[1] / "examples/kernels/softmax.py"
MORE_ROWS = """

def inputs(rows, cols):
    return [torch.randn(round(rows * 1.02), cols, dtype=torch.float16)]
"""
LARGE_US = 50


def shapes(count: int, seed: int, fewest: int, most: int) -> list[dict[str, int]]:
    """With 2**fewest to 2**most values."""
    draw, found = random.Random(seed), []
    for place in range(count):
        cols = draw.choice([512, 1024, 2048, 4096, 8192])
        values = 2 ** (fewest + (most - fewest) * (place + draw.random()) / count)
        found.append({"rows": round(values / cols) + place, "cols": cols})
    return found


def write(folder: Path, source: str, own_shapes: list[dict[str, int]]) -> Path:
    folder.mkdir()
    (folder / "softmax.py").write_text(f"{source}\nSHAPES = {own_shapes}\n")
    return folder


def kernwatch(*arguments: object) -> tuple[str, float]:
    started = time.monotonic()
    command = [sys.executable, "-m", "kernwatch", *map(str, arguments)]
    done = subprocess.run(command, capture_output=True, text=True)
    if done.returncode:
        sys.exit(done.stderr)
    return done.stdout, time.monotonic() - started


def ab(*arguments: object) -> tuple[list[dict], float]:
    text, seconds = kernwatch("ab", "--format", "json", *arguments)
    return json.loads(text)["rows"], seconds


def against_itself(rows: list[dict]) -> bool:
    changed = sum(row["verdict"] in ("slower", "faster") for row in rows)
    held = sum(row["ratio_low"] <= 1 <= row["ratio_high"] for row in rows)
    width = statistics.median(row["ratio_high"] / row["ratio"] - 1 for row in rows)
    times = sorted(row["base_us"] for row in rows)
    print(
        f"Against itself: {changed} of {len(rows)} kernels are called changed, and {held} "
        f"intervals hold 1.0; the median one is ±{width:.2%}. The kernels take {times[0]:.1f} to "
        f"{times[-1]:.0f} µs."
    )
    return changed <= 0.01 * len(rows) and held >= 0.9 * len(rows)


def planted(rows: list[dict]) -> bool:
    large = [row for row in rows if row["base_us"] >= LARGE_US]
    found = sum(row["verdict"] == "slower" and row["gate"] == "regression" for row in large)
    ratio = statistics.median(row["ratio"] for row in large)
    print(
        f"2% more work: found in {found} of {len(large)} large kernels; median ratio {ratio:.4f}."
    )
    return found == len(large)


def duration(folder: Path) -> bool:
    ab("--kernels", folder, "--time-identical")
    rows, seconds = ab("--kernels", folder, "--time-identical")
    store, commits = ("--db", folder / "store.duckdb"), ("a" * 7, "b" * 7)
    peer = sum(
        kernwatch("collect", "--kernels", folder, "--commit", commit, *store)[1]
        for commit in commits
    )
    peer += kernwatch("compare", *commits, *store)[1]
    print(
        f"{len(rows)} cached kernels take {seconds:.1f} s: {seconds / peer:.2f} of the peer's time."
    )
    return seconds < 20


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seed", type=int, default=0, help="Chooses the shapes.")
    parser.add_argument("--rows", type=Path, help="Write every comparison's rows to this file.")
    options, source = parser.parse_args(), EXAMPLE.read_text()
    with tempfile.TemporaryDirectory() as name:
        every = write(Path(name, "every"), source, shapes(50, options.seed, 17, 28))
        large = shapes(15, options.seed, 25, 28)
        base = write(Path(name, "base"), source, large)
        head = write(Path(name, "head"), source + MORE_ROWS, large)
        rows = {
            "itself": ab("--kernels", every, "--time-identical")[0],
            "planted": ab("--base", f"kernels={base}", "--head", f"kernels={head}")[0],
        }
        if options.rows:
            options.rows.write_text(json.dumps(rows))
        met = [against_itself(rows["itself"]), planted(rows["planted"])]
        met.append(duration(write(Path(name, "twenty"), source, shapes(10, options.seed, 17, 28))))
    sys.exit(not all(met))


if __name__ == "__main__":
    main()
