"""Scores the detector on labelled histories: detector_accuracy.py HISTORY LABELS [...]

A history has the columns series, position, value, and optionally group and machine. Labels have
series, position and, for a drift, end.
"""

import argparse
from collections import defaultdict
from dataclasses import dataclass
from pathlib import Path

import pandas as pd

from kernwatch.analysis.detect.frames import detect_frame

TOLERANCE = 2


@dataclass(frozen=True)
class Match:
    """How found changes line up with labels. `hits` pairs a found row with its label's position."""

    hits: list[tuple[int, int]]
    false_alarms: int
    labels: int

    @property
    def precision(self) -> float:
        return len(self.hits) / max(len(self.hits) + self.false_alarms, 1)

    @property
    def recall(self) -> float:
        return len(self.hits) / max(self.labels, 1)

    @property
    def f1(self) -> float:
        return 2 * len(self.hits) / max(len(self.hits) + self.false_alarms + self.labels, 1)


def read(path: Path) -> pd.DataFrame:
    return pd.read_csv(path, converters={"series": str})


def match(labels: pd.DataFrame, found: pd.DataFrame) -> Match:
    """Gives each label at most one change within two nights. Extra ones in a drift are ignored."""
    free = defaultdict(list)
    for row, (series, position) in enumerate(zip(found["series"], found["position"], strict=True)):
        free[series].append((position, row))
    ends = labels["end"].fillna(labels["position"]) if "end" in labels else labels["position"]
    spans = sorted(zip(ends, labels["position"], labels["series"], strict=True))
    hits = []
    for end, start, series in spans:
        if near := [item for item in free[series] if _off(item[0], start, end) <= TOLERANCE]:
            free[series].remove(min(near))
            hits.append((min(near)[1], start))
    for end, start, series in spans:
        free[series] = [item for item in free[series] if end == start or _off(item[0], start, end)]
    return Match(hits, sum(map(len, free.values())), len(spans))


def _off(position: int, start: int, end: int) -> int:
    return max(start - position, position - end, 0)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("files", nargs="+", type=Path, metavar="HISTORY LABELS")
    files = parser.parse_args().files
    if len(files) % 2:
        parser.error("give a labels file after each history")
    for history, labels in zip(files[::2], files[1::2], strict=True):
        result = match(read(labels), detect_frame(read(history)))
        print(
            f"{history.name}: F1 {result.f1:.3f}, precision {result.precision:.3f}, "
            f"recall {result.recall:.3f} ({len(result.hits)} of {result.labels} found, "
            f"{result.false_alarms} false)"
        )


if __name__ == "__main__":
    main()
