"""Kernels that a run did not time, because their code was identical to an earlier commit's."""

from dataclasses import replace

import numpy as np
import pandas as pd

from kernwatch.analysis.grid import BUILT, OK, Grid

IDENTICAL = "identical"
_SERIES = ["problem", "backend", "variant", "clock"]


def with_skipped_times(grid: Grid, past: Grid | None) -> Grid:
    """Where the base skipped a kernel that the head timed, the last time of its code stands in."""
    wanted = np.flatnonzero((grid.status[:, 0] == BUILT) & (grid.status[:, 1] == OK))
    if past is None or not len(wanted) or not len(past.kernels):
        return grid
    index = pd.MultiIndex.from_frame(past.kernels[_SERIES])
    rows = index.get_indexer(pd.MultiIndex.from_frame(grid.kernels[_SERIES].iloc[wanted]))
    usable = np.isfinite(past.time[rows]) & (past.code[rows] == grid.code[wanted, :1])
    found = (rows >= 0) & usable.any(axis=1)
    last = usable.shape[1] - 1 - usable[:, ::-1].argmax(axis=1)
    filled = {}
    for name in ("status", "time", "noise", "spread", "repeats", "setup", "card", "reason"):
        filled[name] = getattr(grid, name).copy()
        filled[name][wanted[found], 0] = getattr(past, name)[rows[found], last[found]]
    return replace(grid, **filled)
