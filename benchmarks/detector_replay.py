"""Replays a history night by night, as alerts see it: detector_replay.py HISTORY [LABELS]

Every change counts from the night it is first confirmed, even if later nights withdraw it. Without
labels the history is taken to hold no change, so each one is a false alarm.
"""

import argparse
from collections import defaultdict
from dataclasses import replace
from pathlib import Path

import numpy as np
import pandas as pd
from detector_accuracy import TOLERANCE, match, read

from kernwatch.analysis.detect import detect
from kernwatch.analysis.detect.frames import NamedHistory, to_table


def replay(table: NamedHistory) -> tuple[pd.DataFrame, list[int]]:
    """Each change as first confirmed, and each night's count of new unconfirmed slowdowns."""
    times, machine = np.asarray(table.history.times), table.history.machine
    seen: dict[int, list[int]] = defaultdict(list)
    confirmed, unconfirmed = [], []
    for nights, tonight in enumerate(table.positions, start=1):
        machines = None if machine is None else np.asarray(machine)[:, :nights]
        changes = detect(replace(table.history, times=times[:, :nights], machine=machines)).changes
        unconfirmed.append(sum(c.ratio > 1 and c.position == nights - 1 for c in changes))
        for change in changes:
            first, last = change.position - TOLERANCE, (change.end or change.position) + TOLERANCE
            if change.confirmed and not any(first <= at <= last for at in seen[change.series]):
                seen[change.series].append(change.position)
                position = table.positions[change.position]
                confirmed.append((table.series[change.series], position, change.ratio, tonight))
    return pd.DataFrame(confirmed, columns=["series", "position", "ratio", "night"]), unconfirmed


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("history", type=Path)
    parser.add_argument("labels", type=Path, nargs="?")
    args = parser.parse_args()
    table = to_table(read(args.history))
    found, unconfirmed = replay(table)
    print(f"{len(table.series)} series, {len(table.positions)} nights")
    print(f"confirmed: {len(found)}, of which slowdowns: {(found['ratio'] > 1).sum()}")
    print(f"new unconfirmed slowdowns a night: median {np.median(unconfirmed):.0f}")
    if args.labels:
        result = match(read(args.labels), found)
        delays = [found["night"].iloc[row] - position for row, position in result.hits]
        print(f"real: {result.precision:.1%}, found: {result.recall:.1%}")
        if delays:
            print(f"nights until confirmed: median {np.median(delays):.0f}")


if __name__ == "__main__":
    main()
