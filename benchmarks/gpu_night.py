"""How long a shard of `nightly` takes, and how soon its first kernel is timed.

    python benchmarks/gpu_night.py FOLDER [--nights 3] [--shard 7/16] [OTHER OPTIONS OF collect]

With an empty XDG_CACHE_HOME the first night is cold, and the others are cached. FOLDER gets the
store and a run file of each night. A kernel counts as timed when its result is in the journal.
"""

import argparse
import subprocess
import sys
import time
from pathlib import Path

from kernwatch.store.database import Store

OPEN_JOURNALS = "*.open"


def night(store: Store, *options: object) -> tuple[float, float]:
    """The seconds until the first time, and until the end."""
    command = [sys.executable, "-m", "kernwatch", "collect", "--db", store.path, *options]
    earlier, first = set(store.journal_folder.glob(OPEN_JOURNALS)), float("nan")
    started = time.monotonic()
    with subprocess.Popen(list(map(str, command))) as process:
        while process.poll() is None:
            journals = set(store.journal_folder.glob(OPEN_JOURNALS)) - earlier
            if any(b'"status":"ok"' in file.read_bytes() for file in journals):
                first = time.monotonic() - started
                break
            time.sleep(0.05)
    if process.returncode:
        sys.exit(process.returncode)
    return first, time.monotonic() - started


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--nights", type=int, default=3)
    parser.add_argument("--shard", default="7/16")
    given, others = parser.parse_known_args()
    options = "--suite", "nightly", "--shard", given.shard, "--timeout", 30, "--timings", *others
    store = Store(given.folder / "store.duckdb")
    for number in range(1, given.nights + 1):
        first, whole = night(store, *options, "--output", given.folder / f"night{number}.jsonl")
        print(f"Night {number}: the first time after {first:.1f} s, the end after {whole:.1f} s")


if __name__ == "__main__":
    main()
