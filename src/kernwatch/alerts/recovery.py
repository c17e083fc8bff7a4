"""Whether the kernels of an alert have recovered, and which alerts new runs cannot affect."""

import json
from dataclasses import dataclass

import numpy as np
import pandas as pd

from kernwatch.alerts.grouping import NEAR
from kernwatch.analysis.arrays import Array, pick
from kernwatch.analysis.detect import Detection
from kernwatch.analysis.differences import Stats, fault_of
from kernwatch.analysis.grid import BUILT, OK, Grid

REMAINS = 1 / 3
"""A kernel is back once no more than this share of its move remains, and no more than noise."""
NOT_YET = 1 << 30
ABSENT_NIGHTS = 7


@dataclass(frozen=True)
class Recovery:
    back_at: Array
    """For each kernel, the first point at which it was back, or NOT_YET."""
    back: Array
    """Whether it has been back for long enough to count."""
    closed: bool
    carried: Array
    """For each kernel, the log ratio that later shifts of the machine had added at `back_at`."""


def tolerance(kernels: pd.DataFrame, smallest: float) -> Array:
    """How near its old level, as a log ratio, a kernel must be to count as back."""
    size = np.abs(np.log(kernels["ratio"].to_numpy(float)))
    noise = np.maximum(3 * kernels["noise"].to_numpy(float), 2 * smallest)
    return np.asarray(
        np.minimum(np.maximum(REMAINS * size, np.minimum(size / 2, noise / 3)), noise)
    )


def _as_good_as(before: Stats, grid: Grid, stats: Array) -> Array:
    """For each of a kernel's entries in `grid.stats`."""
    known = (code for code in np.unique(stats).tolist() if code)
    return np.isin(stats, [code for code in known if not fault_of(before, grid.stats_of(code))])


def _carried(detection: Detection, rows: Array, after: int) -> Array:
    """By kernel and point, its share of the shifts that the machine has made since `after`."""
    carried = np.zeros((len(rows), detection.levels.shape[1]))
    for shift in (shift for shift in detection.shifts if shift.position > after + NEAR):
        ratios = {change.series: change.ratio for change in shift.changes}
        own = np.log([ratios.get(row, 1.0) for row in rows.tolist()])
        common = np.log(shift.ratio)
        carried[:, shift.position :] += np.where(own / (common or 1) > 0.5, common, 0)[:, None]
    return carried


def recovery(
    grid: Grid,
    detection: Detection,
    kernels: pd.DataFrame,
    after: int,
    smallest: float,
    nights: int = 1,
) -> Recovery:
    """`kernels` is indexed by series, -1 for one that is gone. It takes `nights` to be back."""
    rows, levels = kernels.index.to_numpy(), detection.levels
    status = (
        np.where(rows[:, None] >= 0, grid.status[rows], 0)
        if len(levels)
        else np.zeros((len(rows), 1))
    )
    works = np.isin(status, (OK, BUILT))
    vague, carried = np.zeros(len(rows), bool), np.zeros(works.shape)
    if len(levels) and kernels["ratio"].notna().any():
        move = np.log(kernels["ratio"].to_numpy(float))
        left = np.log(levels[rows] / kernels["base_us"].to_numpy(float)[:, None])
        # A fix cannot take back what the machine has added since.
        carried = _carried(detection, rows, after)
        carried[carried * move[:, None] <= 0] = 0
        works &= (left - carried) * np.sign(move)[:, None] <= tolerance(kernels, smallest)[:, None]
        vague = np.abs(move) < 3 * kernels["noise"].to_numpy(float)
    works[:, : after + 1] = False
    if len(levels) and kernels["verdict"].iloc[0] == "worse":
        for index, (row, before) in enumerate(zip(rows, kernels["base_codegen"], strict=True)):
            works[index] = _as_good_as(json.loads(before), grid, grid.stats[row] * works[index])
    back = works.sum(axis=1) >= nights
    back_at = np.where(works.any(axis=1), works.argmax(axis=1), NOT_YET)
    back |= kernels["recovered"].to_numpy(bool)
    # Once most are back, neither a dropped kernel nor a move near its noise keeps it open.
    gone = ~status[:, -ABSENT_NIGHTS:].any(axis=1)
    closed = (back | gone | vague).all() and back.sum() >= max((~gone).sum() * 0.75, 1)
    return Recovery(back_at, back, bool(closed), pick(carried, works.argmax(axis=1)))


def may_have_recovered(
    grid: Grid, detection: Detection, kernels: pd.DataFrame, smallest: float
) -> Array:
    """Whether each row may have recovered; false positives are allowed.

    `kernels` are the rows of open alerts from before the grid, indexed by series. Years of them
    must not slow each night.
    """
    rows, recovered = kernels.index.to_numpy(), kernels["recovered"].to_numpy(bool)
    if not len(grid.kernels):
        return np.ones(len(rows), bool)
    known, levels = rows >= 0, detection.levels
    extremes = np.array([np.fmin.reduce(levels, axis=1), np.fmax.reduce(levels, axis=1)])[:, rows]
    way = np.sign(np.log(kernels["ratio"].to_numpy(float)))
    nearest = (np.log(extremes / kernels["base_us"].to_numpy(float)) * way).min(axis=0)
    limit = tolerance(kernels, smallest)
    shifted = sum(abs(np.log(shift.ratio)) for shift in detection.shifts)
    works = np.asarray(np.isin(grid.status, (OK, BUILT)).any(axis=1))[rows]
    may_be_back = known & np.where(np.isnan(way), works, nearest <= limit + shifted)
    gone = ~known | ~grid.status[rows, -ABSENT_NIGHTS:].any(axis=1)
    partly_back = kernels.groupby("alert")["recovered"].transform("any").to_numpy(bool)
    return np.asarray((may_be_back & ~recovered) | (gone & partly_back))
