"""Robust statistics along the rows of a matrix with gaps, without a loop over the rows."""

from collections.abc import Iterator
from typing import Any

import numpy as np
from numpy.typing import NDArray

Array = NDArray[Any]

MAD_TO_SIGMA = 1.4826
CHUNK_CELLS = 800_000


def chunks(rows: int, nights: int) -> Iterator[slice]:
    """Row ranges small enough that work arrays stay modest however long the history is."""
    size = max(CHUNK_CELLS // max(nights, 1), 32)
    return (slice(first, min(first + size, rows)) for first in range(0, rows, size))


def members(codes: Array) -> list[Array]:
    """The indexes that share each distinct code."""
    order = np.argsort(codes, kind="stable")
    return np.split(order, np.flatnonzero(np.diff(codes[order])) + 1) if len(codes) else []


def pick(values: Array, columns: Array) -> Array:
    """One cell of each row."""
    picked: Array = values[np.arange(len(values)), columns]
    return picked


def filled(values: Array, fill: float = 0.0) -> Array:
    """The values with `fill` in the gaps."""
    return np.where(np.isnan(values), values.dtype.type(fill), values)


def quantile(values: Array, share: float, *, lower: bool = False) -> Array:
    """Each row's quantile, NaN for an empty row. Much faster than `np.nanquantile`."""
    if not values.shape[1]:
        return np.full(len(values), np.nan, values.dtype)
    ordered = np.sort(values, axis=1)
    rank = share * np.maximum(np.count_nonzero(~np.isnan(values), axis=1) - 1, 0)
    below = pick(ordered, rank.astype(int))
    if lower:
        return below
    above = pick(ordered, np.ceil(rank).astype(int))
    between: Array = below + (above - below) * (rank % 1).astype(values.dtype)
    return between


def median(values: Array) -> Array:
    """Each row's median."""
    return quantile(values, 0.5)


def median_of_three(a: Array, b: Array, c: Array) -> Array:
    """The middle one of three arrays, cell by cell."""
    middle: Array = np.maximum(np.minimum(a, b), np.minimum(np.maximum(a, b), c))
    return middle


def window(values: Array, first: Array, stop: Array, width: int) -> Array:
    """Each row's columns from `first` up to `stop`, at most `width`, padded with NaN."""
    columns = first[:, None] + np.arange(width)
    cells = np.take_along_axis(values, columns.clip(0, values.shape[1] - 1), axis=1)
    return np.where((columns >= 0) & (columns < stop[:, None]), cells, np.nan)


class Packing:
    """Moves each row's measurements to its front, so that lengths count measurements."""

    def __init__(self, values: Array) -> None:
        self.measured = ~np.isnan(values)
        self.count: Array = self.measured.sum(axis=1)
        self.used: Array = np.arange(values.shape[1]) < self.count[:, None]

    def pack(self, cells: Array, fill: float = np.nan) -> Array:
        packed = np.full(cells.shape, fill, cells.dtype)
        packed[self.used] = cells[self.measured]
        return packed

    def unpack(self, packed: Array, fill: float = np.nan) -> Array:
        cells = np.full(packed.shape, fill, packed.dtype)
        cells[self.measured] = packed[self.used]
        return cells

    def next_cell(self, rows: Array, nights: Array) -> Array:
        """The packed cell of each row's first measurement from that night on."""
        own, index = np.unique(rows, return_inverse=True)
        earlier = self.measured[own].cumsum(axis=1, dtype=np.int32) - self.measured[own]
        cells: Array = earlier[index, nights]
        return cells

    def nights(self) -> Array:
        """The night of each packed cell."""
        every = np.arange(self.used.shape[1], dtype=np.int32)
        return self.pack(np.broadcast_to(every, self.used.shape), 0)


def running_median(values: Array) -> Array:
    """The median of nine measurements: it keeps steps and drops spells of up to four nights.

    At either end three measurements make a level, as they do everywhere in the detector.
    """
    packing = Packing(values)
    packed, count = packing.pack(values), packing.count
    first = np.repeat(median(packed[:, :5])[:, None], 4, axis=1)
    last = median(window(packed, count - 5, count, 5))[:, None]
    padded = np.hstack([first, np.where(packing.used, packed, last), np.repeat(last, 4, axis=1)])
    a, b, c = padded[:, :-2], padded[:, 1:-1], padded[:, 2:]
    low, high = np.minimum(np.minimum(a, b), c), np.maximum(np.maximum(a, b), c)
    middle = median_of_three(a, b, c)
    # Of three sorted triples, the median is among the top low, the mid middle and the bottom high.
    return packing.unpack(
        median_of_three(
            np.maximum(np.maximum(low[:, :-6], low[:, 3:-3]), low[:, 6:]),
            median_of_three(middle[:, :-6], middle[:, 3:-3], middle[:, 6:]),
            np.minimum(np.minimum(high[:, :-6], high[:, 3:-3]), high[:, 6:]),
        )
    )
