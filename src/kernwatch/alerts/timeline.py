"""A line's runs by night, and the blocks in which its changes are found."""

import hashlib
from collections.abc import Iterator, Mapping
from functools import cached_property
from itertools import pairwise
from typing import NamedTuple

import numpy as np
import pandas as pd

from kernwatch.analysis.arrays import Array
from kernwatch.history.branches import Line

BLOCK_NIGHTS = 64
"""The most nights in a block."""
BEFORE_NIGHTS, AFTER_NIGHTS = 40, 24
"""The nights on each side of a block that are read too, to know its levels and noise."""
# With a run's checksum, these change whenever anything does that an alert is made of.
_MARKED = ["run", "commit", "date", "kernels", "ok", "state", "selection"]


class NightBlock(NamedTuple):
    """Nights from `start` to before `stop` are judged, and from `first` to before `end` read."""

    first: int
    start: int
    stop: int
    end: int


class Timeline:
    """A night is the runs of one commit on one day. Nights count from 0."""

    def __init__(self, line: Line, checksums: Mapping[str, int]) -> None:
        self.line, self._checksums = line, checksums
        # Not by `run_key`, which is the order of arrival.
        self.runs = runs = line.runs.sort_values(["position", "date", "started", "run"])
        self._days = runs["date"].to_numpy().astype("datetime64[D]").astype(np.int64)
        new = np.diff(runs["position"].to_numpy()) | np.diff(self._days)
        self.nights: Array = np.append(0, np.cumsum(new != 0))
        self.last = int(self.nights[-1])
        self.night_of: dict[str, int] = dict(
            zip(runs["run"].tolist(), self.nights.tolist(), strict=True)
        )
        self.names: Array = runs["run"].to_numpy()
        self.commits: Array = runs["commit"].to_numpy()[self._firsts]
        # The last night that it shares with the branch that it forked from, or -1.
        self.fork = int(self.nights[runs["position"].to_numpy() <= line.fork].max(initial=-1))

    @cached_property
    def _firsts(self) -> Array:
        """Each night's first run."""
        return np.flatnonzero(np.diff(self.nights, prepend=-1))

    @cached_property
    def _marks(self) -> Array:
        checksums = [str(self._checksums.get(run)) for run in self.names]
        marked = self.runs[_MARKED].assign(checksum=checksums)
        return np.asarray(pd.util.hash_pandas_object(marked, index=False))

    def between(self, first: int, end: int) -> slice:
        """The runs of the nights from `first` to before `end`."""
        return slice(*self.nights.searchsorted([first, end]).tolist())

    def mark(self, runs: slice | Array) -> str:
        """A hash of all that these runs hold."""
        return hashlib.sha256(self._marks[runs].tobytes()).hexdigest()

    def run_of(self, night: int, *, last: bool = False) -> str:
        return str(self.names[self.between(night, night + 1)][-1 if last else 0])

    def night_near(self, position: int, date: pd.Timestamp, *, later: bool) -> int:
        """For a run that is not on the line: its night, else the next one or the one before."""
        places = (self.runs["position"].to_numpy(np.int64) << 32 | self._days)[self._firsts]
        place = int(position) << 32 | int(np.datetime64(date, "D").astype(np.int64))
        return int(places.searchsorted(place) if later else places.searchsorted(place + 1) - 1)

    def blocks(self) -> list[NightBlock]:
        """The last one is always as long to read, so that every night's update costs the same."""
        count, width = self.last + 1, BEFORE_NIGHTS + BLOCK_NIGHTS + AFTER_NIGHTS
        dates = self.runs["commit_date"].to_numpy()[self._firsts].astype("datetime64[m]")
        # In 1/2048 of a day, so that a block of one run a day has a round number of them.
        ticks = np.maximum.accumulate(dates.astype(np.int64).clip(0)) * 2048 // 1440
        edges = [0]
        if count > width:
            edges += [edge for edge in _edges(ticks, 0, count) if edge <= count - AFTER_NIGHTS]
        blocks = [
            NightBlock(max(start - BEFORE_NIGHTS, 0), start, stop, stop + AFTER_NIGHTS)
            for start, stop in pairwise(edges)
        ]
        return [*blocks, NightBlock(max(count - width, 0), edges[-1], count, count)]


def _edges(ticks: Array, start: int, stop: int) -> Iterator[int]:
    """Cuts at the roundest date, again and again, as the marks of a ruler do.

    Cutting by count would be simpler, but then hiding one old run would move every later edge, and
    with them the changes that are near the limit of detection.
    """
    if stop - start <= BLOCK_NIGHTS:
        return
    if not (bits := int(ticks[start] ^ ticks[stop - 1]).bit_length()):
        yield from range(start + BLOCK_NIGHTS, stop, BLOCK_NIGHTS)
        return
    edge = int(ticks.searchsorted(ticks[stop - 1] >> bits - 1 << bits - 1))
    yield from (*_edges(ticks, start, edge), edge, *_edges(ticks, edge, stop))
