"""Compares CPU time with Apache Otava and ruptures in one run: detector_speed.py HISTORY

The history is repeated to fill the size asked for. The peers are not dependencies of kernwatch:
pip install apache-otava ruptures. Run with OMP_NUM_THREADS=1, as idle threads count as CPU time.
"""

import argparse
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path

import numpy as np
import ruptures
from detector_accuracy import read
from numpy.typing import NDArray
from otava.analysis import compute_change_points

from kernwatch.analysis.detect import detect, to_table
from kernwatch.analysis.detect.types import Timings

Series = NDArray[np.float64]


def enlarged(history: Timings, series: int, nights: int) -> Timings:
    """Plays the nights back and forth, and gives each copy its own families and machines."""
    times = np.asarray(history.times)
    copy, rows = np.divmod(np.arange(series), len(times))
    columns = np.pad(np.arange(times.shape[1]), (0, nights), mode="symmetric")[:nights]
    group = np.asarray(history.group)
    machine = np.zeros(times.shape, int) if history.machine is None else np.asarray(history.machine)
    return Timings(
        times[np.ix_(rows, columns)],
        group[rows] + copy * (group.max() + 2),
        machine[np.ix_(rows, columns)] + copy[:, None] * (machine.max() + 2),
    )


def run_ruptures(values: Series) -> object:
    """PELT with the settings that suit these histories best: an RBF kernel, in units of noise."""
    noise = 1.05 * np.median(np.abs(np.diff(values))) or 1.0
    search = ruptures.KernelCPD("rbf", min_size=3, params={"gamma": 0.1})
    return search.fit(values / noise).predict(pen=1.1 * np.log(len(values)))


def run_otava(values: Series) -> object:
    return compute_change_points(values.tolist(), window_len=30, max_pvalue=1e-5)


def cpu_seconds(work: Callable[[], object]) -> float:
    start = time.process_time()
    work()
    return time.process_time() - start


def each(peer: Callable[[Series], object], rows: list[Series]) -> None:
    for row in rows:
        peer(row)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("history", type=Path)
    parser.add_argument("--series", type=int, default=6000)
    parser.add_argument("--nights", type=int, default=365)
    parser.add_argument("--otava-sample", type=int, help="time Otava on this many series only")
    args = parser.parse_args()
    history = enlarged(to_table(read(args.history)).history, args.series, args.nights)
    rows = [row[~np.isnan(row)] for row in np.log(np.asarray(history.times))]
    ours = cpu_seconds(lambda: detect(history))
    print(f"{args.series} series by {args.nights} nights, in CPU time\nkernwatch: {ours:.2f} s")
    peers = ("ruptures KernelCPD", run_ruptures, None), ("Otava", run_otava, args.otava_sample)
    for name, peer, size in peers:
        sample = rows[:: max(len(rows) // size, 1)] if size else rows
        theirs = cpu_seconds(partial(each, peer, sample)) * len(rows) / len(sample)
        note = f" (scaled up from {len(sample)} series)" if len(sample) < len(rows) else ""
        print(f"{name}: {theirs:.2f} s{note}, {theirs / ours:.2f} times as long")


if __name__ == "__main__":
    main()
