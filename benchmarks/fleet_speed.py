"""The speed-up of a cold build from one Dask worker to two, on loopback.

    python benchmarks/fleet_speed.py [--kernels 60]

Each worker has one thread, so the machine needs two idle cores. The time runs from the first
contact with the workers until every build is in the collector's cache.
"""

import argparse
import tempfile
import time
from pathlib import Path

from distributed import LocalCluster

from kernwatch.model.kernel import Kernel
from kernwatch.model.selection import Selection
from kernwatch.runner.build.pool import build_kernels
from kernwatch.runner.fleet.services import FleetSettings
from kernwatch.runner.fleet.site import open_fleet
from kernwatch.runner.measure import host
from kernwatch.runner.plan import make_plan
from kernwatch.runner.progress import Progress
from kernwatch.runner.toolchains import Toolchains

TIMEOUT = 300


def build_seconds(kernels: list[Kernel], workers: int, toolchains: Toolchains) -> float:
    settings = FleetSettings({}, TIMEOUT, cold=True, updates={})
    loopback = {"host": "127.0.0.1", "dashboard_address": "127.0.0.1:0", "scheduler_port": 0}
    with (
        LocalCluster(
            n_workers=workers,
            threads_per_worker=1,
            resources={"GPU": 1},
            scheduler_kwargs={"dashboard": False},
            **loopback,
        ) as cluster,
        tempfile.TemporaryDirectory() as root,
        open_fleet(cluster.scheduler_address, settings, on_cpu=True, wait=60, say=print) as fleet,
    ):
        started = time.monotonic()
        fleet.choose_cards(None)
        options = {"timeout": TIMEOUT, "root": Path(root), "make_pool": fleet.pool}
        build = build_kernels(kernels, "cpu", toolchains, Progress(), **options)
        seconds = time.monotonic() - started
    built = sum(entry.status == "built" for entry in build.entries)
    print(f"{workers} of 2 workers: {seconds:.1f} s, {built} of {len(kernels)} kernels built")
    return seconds


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--kernels", type=int, default=60, help="At most this many of `quick`.")
    toolchains = Toolchains({}, print)
    selection = Selection.parse(suite=["quick"], backend=["iree"])
    kernels = make_plan(selection, "cpu", toolchains).kernels
    kernels = kernels[: parser.parse_args().kernels]
    one, two = (build_seconds(kernels, workers, toolchains) for workers in (1, 2))
    print(f"Speed-up {one / two:.2f} on {host.cpu_card().device}")


if __name__ == "__main__":
    main()
