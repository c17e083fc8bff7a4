"""The old alerts that the latest nights cannot change. Years of them must not slow each night."""

import numpy as np
import pandas as pd

from kernwatch.analysis.detect import Detection
from kernwatch.analysis.detect.arrays import Array
from kernwatch.analysis.grid import BUILT, OK, Grid
from kernwatch.analysis.recovery import ABSENT_NIGHTS, tolerance


def stirring(grid: Grid, detection: Detection, kernels: pd.DataFrame, smallest: float) -> Array:
    """Whether `recovery` may find news of each row, erring towards yes.

    `kernels` are the rows of open alerts from before the grid, indexed by series.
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
