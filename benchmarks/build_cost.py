"""The CPU time of a cold `kernwatch build` over that of bare iree-compile on the same sources.

    python benchmarks/build_cost.py [--target gfx942] [--shard 7/16]

kernwatch's time is that of all its processes. The bare compiler gets the same flags, without the
dumps that kernwatch reads code statistics from. It runs with its default threads, and with one.
"""

import argparse
import gzip
import json
import os
import resource
import subprocess
import sys
import tempfile
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from iree.compiler.tools.binaries import find_tool

from kernwatch.runner.build.cache import RECIPE_FILE


def children_seconds() -> float:
    usage = resource.getrusage(resource.RUSAGE_CHILDREN)
    return usage.ru_utime + usage.ru_stime


def bare_seconds(recipes: list[dict], *more: str) -> float:
    def build(recipe: dict) -> None:
        command = [find_tool("iree-compile"), "-", *recipe["flags"], *more]
        subprocess.run(command, input=recipe["source"].encode(), capture_output=True)

    before = children_seconds()
    with ThreadPoolExecutor(os.cpu_count()) as pool:
        list(pool.map(build, recipes))
    return children_seconds() - before


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--target", default="gfx942")
    parser.add_argument("--shard", default="7/16", help="of the suite nightly")
    given = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch:
        command = [sys.executable, "-m", "kernwatch", "build", "--db", f"{scratch}/store.duckdb"]
        command += ["--suite", "nightly", "--backend", "iree", "--commit", "abcdef1"]
        command += ["--target", given.target, "--shard", given.shard]
        subprocess.run(command, env=os.environ | {"XDG_CACHE_HOME": scratch}, check=True)
        ours = children_seconds()
        files = Path(scratch).rglob(RECIPE_FILE)
        recipes = [json.loads(gzip.decompress(file.read_bytes())) for file in files]
    print(f"{len(recipes)} sources for {given.target}: kernwatch takes {ours:.1f} s of CPU")
    for name, more in {"its defaults": (), "one thread": ("--mlir-disable-threading",)}.items():
        theirs = bare_seconds(recipes, *more)
        print(f"iree-compile with {name} takes {theirs:.1f} s: a ratio of {ours / theirs:.2f}")


if __name__ == "__main__":
    main()
