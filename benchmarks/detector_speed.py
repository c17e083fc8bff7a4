"""Compares the CPU time of `kernwatch detect` with ruptures and Apache Otava, on one file.

Each runs as a whole process, with its start-up, its imports and its reading of the file. HISTORY is
repeated to fill the size asked for. The peers are not dependencies of kernwatch:
pip install apache-otava ruptures. The exit status is 1 if ruptures takes less.
"""

import argparse
import resource
import subprocess
import sys
from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np
import pandas as pd
from detector_accuracy import read

from kernwatch.analysis.detect.frames import to_table

PEER = """
import json, sys
import numpy as np, pandas as pd
{setup}
history = pd.read_csv(sys.argv[1], usecols=["series", "position", "value"])
found = {{}}
for name, own in history.sort_values("position").groupby("series")["value"]:
    values = np.log(own.to_numpy())
    found[name] = changes(values)
json.dump(found, sys.stdout, default=int)
"""
# The settings that suit these histories best. For PELT, an RBF kernel in units of noise.
RUPTURES = """
import ruptures
def changes(values):
    noise = 1.05 * np.median(np.abs(np.diff(values))) or 1.0
    search = ruptures.KernelCPD("rbf", min_size=3, params={"gamma": 0.1})
    return search.fit(values / noise).predict(pen=1.1 * np.log(len(values)))
"""
OTAVA = """
from otava.analysis import compute_change_points
def changes(values):
    found, _ = compute_change_points(values.tolist(), window_len=30, max_pvalue=1e-5)
    return [change.index for change in found]
"""


def enlarged(frame: pd.DataFrame, series: int, nights: int) -> pd.DataFrame:
    """Plays the nights back and forth, and gives each copy its own families and machines."""
    history = to_table(frame).history
    times, group = np.asarray(history.times), np.asarray(history.group)
    machine = np.zeros(times.shape, int) if history.machine is None else np.asarray(history.machine)
    copy, rows = np.divmod(np.arange(series), len(times))
    columns = np.pad(np.arange(times.shape[1]), (0, nights), mode="symmetric")[:nights]
    row, position = np.nonzero(~np.isnan(times[np.ix_(rows, columns)]))
    cells = rows[row], columns[position]
    return pd.DataFrame(
        {
            "series": pd.Series(row).map("kernel{:05}".format),
            "position": position,
            "value": times[cells],
            "group": group[rows[row]] + copy[row] * (group.max() + 2),
            "machine": machine[cells] + copy[row] * (machine.max() + 2),
        }
    )


def cpu_seconds(*arguments: str | Path) -> float:
    """User and system time, of all threads."""
    before = resource.getrusage(resource.RUSAGE_CHILDREN)
    subprocess.run([sys.executable, *arguments], check=True, capture_output=True)
    after = resource.getrusage(resource.RUSAGE_CHILDREN)
    return after.ru_utime + after.ru_stime - before.ru_utime - before.ru_stime


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("history", type=Path)
    parser.add_argument("--series", type=int, default=6000)
    parser.add_argument("--nights", type=int, default=365)
    parser.add_argument("--otava", action="store_true", help="time Otava too, which takes minutes")
    args = parser.parse_args()
    with TemporaryDirectory() as folder:
        file = Path(folder, "history.csv")
        enlarged(read(args.history), args.series, args.nights).to_csv(file, index=False)
        ours = cpu_seconds("-m", "kernwatch", "detect", file, "--format", "json")
        print(f"{args.series} series by {args.nights} nights, in CPU time\nkernwatch: {ours:.2f} s")
        peers = {"ruptures KernelCPD": RUPTURES} | ({"Otava": OTAVA} if args.otava else {})
        theirs = {name: cpu_seconds("-c", PEER.format(setup=peers[name]), file) for name in peers}
    for name, seconds in theirs.items():
        print(f"{name}: {seconds:.2f} s, {seconds / ours:.2f} times as long")
    sys.exit(ours > theirs["ruptures KernelCPD"])


if __name__ == "__main__":
    main()
