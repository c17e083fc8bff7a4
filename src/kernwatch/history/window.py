"""The part of a long history that a chart shows, and the points of it that are drawn."""

from collections.abc import Collection

import numpy as np
import pandas as pd

from kernwatch.analysis.arrays import Array

WINDOW_RUNS = 200
# Of those, how many lie beyond the commits at most, unless the other side has too few.
_MARGIN = 60
MOST_POINTS = 600


def window(runs: pd.DataFrame, around: Collection[str]) -> pd.DataFrame:
    """Of one line's runs, those near the commits `around`; all if there are none.

    A commit that was run on many nights counts by its last.
    """
    if not around or len(runs) <= WINDOW_RUNS:
        return runs
    found = (np.flatnonzero(runs["commit"] == commit) for commit in around)
    places = [int(own[-1]) for own in found if len(own)] or [len(runs) - 1]
    end = min(max(max(places) + 1 + _MARGIN, WINDOW_RUNS), len(runs))
    return runs.iloc[max(min(end - WINDOW_RUNS, min(places) - _MARGIN), 0) : end]


def drawn_points(values: Array, kept: Collection[int] = ()) -> Array:
    """Those in `kept`, and of each stretch its lowest, its highest and its first gap.

    So no step, spike or gap is lost, however many points there are.
    """
    if len(values) <= MOST_POINTS:
        return np.arange(len(values))
    size = -(-2 * len(values) // MOST_POINTS)
    stretches = np.pad(values, (0, -len(values) % size), mode="edge").reshape(-1, size)
    gaps = np.isnan(stretches)
    chosen = (
        np.where(gaps, np.inf, stretches).argmin(axis=1),
        np.where(gaps, -np.inf, stretches).argmax(axis=1),
        np.where(gaps.any(axis=1), gaps.argmax(axis=1), stretches.argmax(axis=1)),
    )
    starts = np.arange(len(stretches)) * size
    return np.unique([0, len(values) - 1, *kept, *np.concatenate([starts + at for at in chosen])])
