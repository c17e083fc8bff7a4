"""Robust statistics along the rows of a matrix with gaps, without a loop over the rows."""

import math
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
    if not np.isnan(ordered[:, -1]).any():
        place = share * (values.shape[1] - 1)
        below, above = ordered[:, math.floor(place)], ordered[:, math.ceil(place)]
        return below.copy() if lower else below + (above - below) * (place % 1)
    rank = share * np.maximum(values.shape[1] - 1 - np.isnan(values).sum(axis=1), 0)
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
        self._packed = np.array_equal(self.used, self.measured)

    def pack(self, cells: Array, fill: float = np.nan) -> Array:
        if self._packed:
            return np.where(self.used, cells, cells.dtype.type(fill))
        packed = np.full(cells.shape, fill, cells.dtype)
        packed[self.used] = cells[self.measured]
        return packed

    def unpack(self, packed: Array, fill: float = np.nan) -> Array:
        if self._packed:
            return self.pack(packed, fill)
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


def running_sum(values: Array, width: int) -> Array:
    """The sum of the `width` cells around each, of which there are fewer at the ends."""
    sums = np.pad(values, ((0, 0), (width // 2 + 1, width // 2))).cumsum(axis=1)
    around: Array = sums[:, width:] - sums[:, :-width]
    return around
