"""Whether a stall inside a call fails the gate, and unchanged nights raise no alert on idle time.

    python benchmarks/gpu_idle.py --nights 6 --every 64

Each night collects a kernel of two launches, and a part of the nightly suite on IREE and torch. A
last one has the host wait between the launches. Exits with 1 if either verdict is wrong.
"""

import argparse
import json
import subprocess
import sys
import tempfile
from datetime import UTC, datetime, timedelta
from pathlib import Path

KERNEL = """
import time
import torch

SHAPES = [dict(size=size) for size in (256, 1024, 4096)]

def inputs(size):
    return [torch.randn(size, size, dtype=torch.float16) / size**0.5 for _ in range(2)]

def reference(a, b):
    return a.float() @ b.float() @ b.float()

def run(a, b):
    first = a @ b
    until = time.perf_counter() + {stall_s}
    while time.perf_counter() < until:
        pass
    return first @ b
"""


def kernwatch(*arguments: object) -> subprocess.CompletedProcess[str]:
    command = [sys.executable, "-m", "kernwatch", *map(str, arguments)]
    done = subprocess.run(command, capture_output=True, text=True)
    if done.returncode > 1:
        sys.exit(done.stderr)
    return done


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--nights", type=int, default=6)
    parser.add_argument("--output", type=Path, help="Also write the runs to this run file.")
    parser.add_argument("--every", type=int, default=64, help="Take one problem in so many.")
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as name:
        file, store = Path(name, "two_gemms.py"), ("--db", Path(name, "store.duckdb"))
        output = ("--output", options.output) if options.output else ()

        def collect(night: int, stall_s: float, *selection: str) -> str:
            file.write_text(KERNEL.format(stall_s=stall_s))
            commit = f"{night + 1:x}".ljust(12, "a")
            date = datetime.now(UTC) - timedelta(days=options.nights - night)
            when = "--commit", commit, "--date", date.isoformat(), "--confirm-seconds", 0
            kernwatch("collect", "--kernels", file, *selection, *when, *store, *output)
            return commit

        problems = json.loads(kernwatch("problems", "--format", "json").stdout)[:: options.every]
        listing = Path(name, "problems.csv")
        listing.write_text("\n".join(["problem", *(row["problem"] for row in problems)]))
        suite = "--problems", str(listing), "--backend", "iree,torch", "--timeout", "30"
        nights = [collect(night, 0, *suite) for night in range(options.nights)]
        alerts = json.loads(kernwatch("alerts", "--all", "--format", "json", *store).stdout)
        false = [alert["title"] for alert in alerts if alert["metric"] == "idle_us"]
        results = json.loads(kernwatch("results", "--format", "json", *store).stdout)
        gaps = sum(result["metrics"].get("idle_us", 0) > 0 for result in results)
        print(
            f"{len(nights)} unchanged nights of {len(results)} kernels, {gaps} of them with gaps: "
            f"{len(false)} alerts on idle time. {' '.join(false)}"
        )
        gate = kernwatch(
            "compare", nights[-1], collect(options.nights, 0.0009), "--fail-on-regression", *store
        )
        print(f"With a stall, the gate exits with {gate.returncode}:\n{gate.stdout}")
    sys.exit(bool(false) or gate.returncode != 1)


if __name__ == "__main__":
    main()
