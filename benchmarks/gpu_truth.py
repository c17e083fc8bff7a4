"""kernwatch's times against Nsight Compute's, on an NVIDIA GPU.

    python benchmarks/gpu_truth.py BUILT_FOLDER RUN_FILE [--count 40]

RUN_FILE is a fresh measurement of the folder. Kernels of 20 µs and more are drawn from it at
random and run again under ncu, with its clock control and cache control off and kernwatch's cache
flush before each call.

ncu counts a fixed cost for each launch that the profiler does not. It is measured on a kernel that
does nothing, and the figures are given as they are and net of it. To show which of the two is
nearer the truth, both also time kernels that spin for a known number of the GPU's cycles.
"""

import argparse
import csv
import io
import json
import random
import statistics
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from functools import partial
from itertools import chain, groupby
from pathlib import Path

import torch

from kernwatch.backends.registry import get_backend
from kernwatch.formats.runfile import read_run_file
from kernwatch.model.device import Card
from kernwatch.model.run import Measurement, RunData
from kernwatch.ops import kernel_of
from kernwatch.runner.job import read_folder
from kernwatch.runner.measure.clocks import Call, open_card
from kernwatch.runner.measure.gpus import list_gpus

CALLS = 5
SHORTEST_US = 20
SPINS_US = (0, 20, 50, 200)


def draw(data: RunData, count: int) -> list[Measurement]:
    """ncu does not time fills and copies, so kernels with those are not drawn."""
    eligible = [
        result
        for result in data.measurements
        if (result.time_us or 0) >= SHORTEST_US
        and result.backend in ("iree", "torch")
        and not result.suspect
        and not any(name.startswith(("Memset", "Memcpy")) for name in result.device_kernels)
    ]
    return random.Random(0).sample(eligible, min(count, len(eligible)))


def spinners(data: RunData) -> list[Call]:
    """Kernels whose length is known from the clock rate at which the run ended."""
    cycles_in_us = data.checkpoints[-1].telemetry["clock_mhz"]
    return [partial(torch.cuda._sleep, length * cycles_in_us) for length in SPINS_US]


def loaded(results: list[Measurement], root: Path, card: Card) -> Iterator[Call]:
    for result in results:
        inputs = kernel_of(result).problem.make_inputs(card.torch_device, seed=0)
        torch.cuda.synchronize()
        built = root / result.artifact if result.artifact else None
        call = get_backend(result.backend).load(kernel_of(result), inputs, card, built).call
        for _ in range(3):
            call()
        torch.cuda.synchronize()
        yield call


def show_to_ncu(calls: Iterator[Call], flush: Call) -> None:
    for call in calls:
        torch.cuda.profiler.start()
        for _ in range(CALLS):
            flush()
            call()
            torch.cuda.synchronize()
        torch.cuda.profiler.stop()


def ncu_times_us() -> list[float]:
    """Runs this script again under ncu. The first kernel in its report is the flush."""
    with tempfile.NamedTemporaryFile("r") as log:
        options = [
            *("--clock-control=none", "--cache-control=none", "--profile-from-start=off"),
            *("--metrics=gpu__time_duration.sum", "--csv", "--print-units=base"),
            f"--log-file={log.name}",
        ]
        subprocess.run(["ncu", *options, sys.executable, *sys.argv, "--under-ncu"], check=True)
        report = Path(log.name).read_text()
    rows = list(csv.DictReader(io.StringIO(report[report.index('"ID"') :])))
    parts = groupby(rows, key=lambda row: row["Kernel Name"] == rows[0]["Kernel Name"])
    times = [
        sum(float(row["Metric Value"].replace(",", "")) for row in call) / 1000
        for is_flush, call in parts
        if not is_flush
    ]
    return [statistics.median(times[i : i + CALLS]) for i in range(0, len(times), CALLS)]


def summary(results: list[Measurement], times: list[float], launch_us: float) -> dict:
    raw, net = [], []
    for result, theirs in zip(results, times, strict=True):
        raw.append(result.time_us / theirs - 1)
        net.append(result.time_us / (theirs - launch_us * result.events) - 1)
        figures = f"{result.time_us:9.1f} {theirs:9.1f} {raw[-1]:+7.1%} {net[-1]:+7.1%}"
        print(figures, kernel_of(result))

    def spread(differences: list[float]) -> dict:
        sizes = [abs(difference) for difference in differences]
        return {
            "within_3_percent": sum(size <= 0.03 for size in sizes),
            "median": round(statistics.median(sizes), 4),
            "largest": round(max(sizes), 4),
        }

    facts = {"kernels": len(results), "launch_us": round(launch_us, 2)}
    return facts | {"raw": spread(raw), "net_of_launch": spread(net)}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    parser.add_argument("run_file", type=Path)
    parser.add_argument("--count", type=int, default=40)
    parser.add_argument("--under-ncu", action="store_true", help=argparse.SUPPRESS)
    arguments = parser.parse_args()
    data = read_run_file(arguments.run_file)[-1]
    root, card = read_folder(arguments.folder).build.root, list_gpus()[0]
    drawn = draw(data, arguments.count)
    if arguments.under_ncu:
        show_to_ncu(chain(spinners(data), loaded(drawn, root, card)), open_card(card).flush)
        return

    by_ncu = ncu_times_us()
    clocks = open_card(card)
    clocks.start_profiler()
    ours = [statistics.median(clocks.profiler(spin, range(20)).times_us) for spin in spinners(data)]
    for known, by_us, theirs in zip(SPINS_US, ours, by_ncu, strict=False):
        print(f"A spin of {known} µs: kernwatch {by_us:.2f}, ncu {theirs:.2f}")
    figures = summary(drawn, by_ncu[len(SPINS_US) :], launch_us=by_ncu[0] - ours[0])
    print(json.dumps({"device": card.device, **figures}))


if __name__ == "__main__":
    main()
